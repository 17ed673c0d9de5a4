import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.ops.creation import copies
from tests.support.frameworks import Tensors, floats, integers, mint, ms, ops, to_numpy, torch
from tests.support.samples import Sample, verified

LINE = hp.Layout((4,), ("x",))
COPY = {
    "numpy": lambda x, y: np.copyto(x, y, "unsafe"),
    "torch": lambda x, y: x.clone().copy_(y),
    "mindspore": lambda x, y: (x * 1).copy_(y),
}


def fill_in_torch(x, value):
    return (
        x.clone().fill_(2),
        x.clone().zero_(),
        x.clone().fill_(value),
        torch.fill(x, 3),
        torch.nn.init.constant_(x + 1, 4),
    )


def like_in_numpy(x):
    shaped = np.ones_like(x, shape=4), np.zeros_like(x, shape=(5, 3)), np.full_like(x, [1, 2, 3], int)
    return np.zeros_like(x), np.ones_like(x, np.int8), np.full_like(x, 2.5), np.empty_like(x).shape, *shaped


def like_in_torch(x):
    return torch.zeros_like(x), torch.ones_like(x, dtype=torch.int8), torch.full_like(x, x.max().detach())


def new_in_torch(x):
    made = x.new_zeros(5, 3), x.new_ones((2,), dtype=torch.int8), x.new_full([], 3), x.new_zeros(size=(0, 2))
    return *made, x.new_empty(4).shape, x.new_tensor([1, 2])


SAMPLES = [
    Sample("copy_", floats(5, 3), floats(5, 3, seed=1), **COPY),
    Sample("copy_", floats(5, 3), floats(3, seed=1), note="broadcast", **COPY),
    Sample("copy_", integers(5), floats(5, high=9), note="to-integers", limit=12, **COPY),
    Sample("copy_", floats(5), integers(5), note="from-integers", limit=12, **COPY),
    Sample("copy_", floats(3), floats(1, 3), numpy=np.copyto, note="leading-ones", limit=6),
    Sample(
        "copy_", floats(5), floats(5) > 0, numpy=lambda x, mask: np.copyto(x, 2.0, where=mask), note="where", limit=6
    ),
    Sample(
        "fill_",
        floats(5, 3),
        floats(),
        numpy=lambda x, value: (x.copy().fill(value), x.fill(2)),
        torch=fill_in_torch,
        mindspore=lambda x, _: copies.fill_with(x * 1, 2) if isinstance(x, hp.DTensor) else x * 0 + 2,
        non_finite=False,
        limit=12,
    ),
    Sample(
        "full_like",
        floats(5, 3),
        numpy=like_in_numpy,
        torch=like_in_torch,
        mindspore=lambda x: (ops.zeros_like(x), ops.ones_like(x, dtype=ms.int32)),
        limit=8,
    ),
    Sample(
        "new_full",
        floats(5, 3),
        numpy=lambda x: copies.new_full(x, (2,), 3),
        torch=new_in_torch,
        mindspore=lambda x: (x.new_zeros((5, 3)), x.new_ones((2,), dtype=ms.int32)),
        limit=8,
    ),
]
test_matches_one_device = verified(SAMPLES)


@pytest.mark.parametrize("reduction", ["sum", "avg", "max", "min", "prod"])
def test_a_pending_destination_keeps_its_layout_and_nothing_moves(fw, reduction):
    p = fw.distribute(floats(3), LINE(None).with_partial("x", reduction))
    layout = p.layout
    with hp.strict():
        copies.fill_(p, -2)
    assert to_numpy(p).tolist() == [-2, -2, -2]
    with hp.strict():
        copies.copy_(p, fw([1, 2, 3], np.int32))
    assert to_numpy(p).tolist() == [1, 2, 3]
    assert p.layout == layout


def test_rows_of_a_sharded_dim_can_be_zeroed():
    x = Tensors("torch").distribute(np.ones((8, 2)), LINE("x", None))
    x[:3].zero_()
    assert to_numpy(x)[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 1, 1]


def test_new_tensors_are_sharded_like_a_tensor_of_their_shape():
    x = Tensors("torch").distribute(floats(5, 3), LINE("x", None))
    assert x.new_zeros(x.shape).layout == torch.zeros_like(x).layout == x.layout
    assert x.new_zeros(5).layout.alias_tensor_map == ("None",)
    assert x.new_tensor(x, dtype=torch.float64).layout == x.layout
    assert torch.zeros_like(x, requires_grad=True).requires_grad


def test_mindspore_calls_that_have_no_kernel_on_cpu():
    x = Tensors("mindspore").distribute(floats(5), LINE("x"))
    made = (
        mint.zeros_like(x),
        mint.full_like(x, 2, dtype=ms.int32),
        x.new_full((5,), 3),
        (x * 1).fill_(4),
        (x * 1).zero_(),
    )
    assert [to_numpy(each).tolist() for each in made] == [[value] * 5 for value in (0, 2, 3, 4, 0)]
    for name in (
        "bool",
        "int8",
        "int64",
        "uint8",
        "uint64",
        "float16",
        "float64",
        "bfloat16",
        "complex64",
        "complex128",
    ):
        assert mint.ones_like(x, dtype=getattr(ms, name)).dtype == getattr(ms, name)


def test_bad_shapes_raise_as_on_one_device():
    x = Tensors("torch").distribute(floats(5, 3), LINE("x", None))
    for call in (lambda: x.copy_(torch.ones(5)), lambda: x.new_zeros(-1)):
        with pytest.raises(RuntimeError):
            call()
    y = Tensors("numpy").distribute(integers(5), LINE("x"))
    with pytest.raises(TypeError, match="same_kind"):
        np.copyto(y, floats(5))
    with pytest.raises((ValueError, TypeError)) as on_one_device:  # the second in NumPy 2
        integers(5).fill([1, 2])
    with pytest.raises(on_one_device.type), pytest.warns(hp.FallbackWarning):
        y.fill([1, 2])
