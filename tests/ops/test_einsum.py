import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.borrowed import against_torch
from tests.support.frameworks import Tensors, floats, mint, ops, to_numpy, torch
from tests.support.samples import Sample, verified


def einsum(equation, *shapes, op="einsum"):
    return Sample(
        op,
        *(floats(*shape, seed=i) for i, shape in enumerate(shapes)),
        note=equation,
        limit=8,
        numpy=lambda *operands: np.einsum(equation, *operands),
        torch=lambda *operands: torch.einsum(equation, operands),
        mindspore=against_torch(lambda *xs: mint.einsum(equation, *xs), lambda *xs: torch.einsum(equation, xs)),
    )


SAMPLES = [
    einsum("bhqd, bhkd -> bhqk", (2, 3, 4, 5), (2, 3, 2, 5)),
    einsum("...jb,Aj", (3, 5, 2), (4, 5)),
    einsum("a...j,...j->...a", (2, 3, 1, 5), (4, 5)),
    einsum("ij,jk,kl->li", (3, 5), (5, 2), (2, 4)),
    einsum("iij,j->i", (3, 3, 5), (5,)),
    einsum("ij,ij->", (3, 5), (3, 1)),
    einsum("ii", (5, 5)),
    einsum("ij->j", (3, 5)),
    einsum("ji", (3, 5), op="einsum_view"),
    einsum("iij->ji", (3, 3, 5), op="einsum_view"),
    Sample(
        "einsum",
        floats(3, 5),
        floats(5, 2),
        note="numbered",
        limit=4,
        numpy=lambda a, b: (np.einsum(a, [..., 27], b, [27, 1]), np.einsum(a, [0, 1], b, [1, 2], [2, 0])),
        mindspore=against_torch(lambda a, b: ops.einsum(a, [0, 1], b, [1, 2], [2, 0]), lambda a, b: (a @ b).T),
    ),
]
test_matches_one_device = verified(SAMPLES)

LINE = hp.Layout((2,), ("tp",))


def test_a_write_to_a_diagonal_reaches_the_matrix():
    x = Tensors("numpy").distribute(np.zeros((3, 3)), LINE("tp", None))
    diagonal = np.einsum("ii->i", x)
    diagonal += 1
    np.testing.assert_array_equal(to_numpy(x), np.eye(3))


@pytest.mark.parametrize("equation", ["ij,jk", "i", "ijk", "ij->ii", "ij->k", "i1", "ii"])
def test_a_bad_equation_raises_as_on_one_device(equation):
    with pytest.raises(RuntimeError):
        torch.einsum(equation, Tensors("torch").distribute(floats(4, 2), LINE("tp", None)))
