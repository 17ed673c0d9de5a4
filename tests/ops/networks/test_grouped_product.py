"""MindSpore's samples of the ops behind an expert layer. Its fused forms are tested with its adapters."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.borrowed import against_torch
from tests.support.frameworks import Tensors, floats, ops, to_numpy, torch
from tests.support.samples import Sample, verified


def grouped(x, matrices, ends):
    return ops.auto_generate.GroupedMatmul(3, 0)([x], [matrices], group_list=ends)[0]


def row_by_row(x, matrices, _):
    return torch.stack([row @ matrices[expert] for row, expert in zip(x, (0, 0, 0, 2, 2))])


EXPERTS = floats(5, 2), floats(3, 2, 4), np.array([3, 3, 5])
SAMPLES = [
    Sample("grouped_mm", *EXPERTS, mindspore=against_torch(grouped, row_by_row), non_finite=False, limit=30),
    Sample(
        "histc",
        floats(5, 2),
        mindspore=lambda x: (ops.histc(x, 3, -1, 1), ops.histc(x, 4)),
        gradients=False,
        non_finite=False,
    ),
]
test_matches_one_device = verified(SAMPLES)


@pytest.mark.parametrize("framework", ["torch", "mindspore"])
def test_split_tokens_in_their_experts_order_are_each_multiplied_once(framework):
    tensors, line = Tensors(framework), hp.Layout((2,), ("dp",))
    x, matrices, ends = EXPERTS
    order, product = np.array([3, 0, 4, 2, 1]), torch._grouped_mm if framework == "torch" else grouped
    rows = tensors.distribute(x, line("dp", None))[tensors(order)]
    with hp.strict(), hp.trace() as traced:
        result = product(rows, tensors.distribute(matrices, line(None, None, None)), tensors(ends, np.int32))
    assert result.layout == line("dp", None).with_shape((5, 4))
    assert [record.kind for record in traced.collectives] == ["reduce_scatter"]
    np.testing.assert_allclose(to_numpy(result), np.einsum("mk,mkn->mn", x[order], matrices[[0, 0, 0, 2, 2]]), 1e-5)
