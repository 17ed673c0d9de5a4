"""Gradients around a write to memory that has views, which MindSpore on CPU does not follow. PyTorch is the judge."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, ms, to_numpy, torch

DATA, LINE = floats(4, 3), hp.Layout((2,), ("x",))
LAYOUTS = LINE("x", None), LINE(None, "x")
VIEWS = {
    "rows": lambda h: h[1:3],
    "columns": lambda h: h[:, 1:],
    "transposed": lambda h: h.T,
    "all": lambda h: h[None],
}
for_each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def differentiated(function, layout):
    """The gradient, and the other results."""
    gradient, others = ms.grad(function, has_aux=True)(hp.distribute_tensor(ms.Tensor(DATA), layout))
    return [gradient, *others]


def assert_like_torch(function):
    x = torch.tensor(DATA, requires_grad=True)
    loss, *others = function(x)
    loss.backward()
    for layout in LAYOUTS:
        for ours, theirs in zip(differentiated(function, layout), [x.grad, *others], strict=True):
            np.testing.assert_allclose(to_numpy(ours), theirs.detach(), rtol=1e-5)


@for_each_view
def test_a_view_that_was_used_before_a_write_gets_its_gradient(view):
    def function(x):
        h = x * 2
        y = view(h) * 3
        h[1:3] += 1
        h[0] = h[3] * 5
        return (y * y).sum() + (h * h).sum(), h

    assert_like_torch(function)


@for_each_view
def test_a_view_that_is_used_after_a_write_has_the_new_values_but_no_gradient(view):
    def function(x, differentiates_view=False):
        h = x * 2
        kept = view(h)
        h[:2] = x[2:] * 5
        return (kept if differentiates_view else h).square().sum(), kept

    assert_like_torch(function)
    for layout in LAYOUTS:
        with pytest.raises(hp.LayoutError, match=r"used after the write at .*test_views\.py"):
            differentiated(lambda x: function(x, True), layout)


def test_a_constant_with_the_same_memory_may_be_used_after_a_write():
    def function(x):
        h = x * 2
        constant = h.detach() if isinstance(x, torch.Tensor) else ms.ops.stop_gradient(h)
        h.copy_(x * 5)
        return (constant * h).sum(), h

    assert_like_torch(function)


def test_a_base_has_no_gradient_after_a_write_to_its_view():
    def function(x):
        h = x * 2
        h[None].copy_(x[None] * 7)
        return h.square().sum(), h

    with pytest.raises(hp.LayoutError, match="used after the write"):
        differentiated(function, LAYOUTS[0])


def test_a_second_write_leaves_no_view_with_old_values():
    def function(x, view):
        h = x * 2
        kept = view(h)
        h[:2] = x[2:] * 5
        h[1:] = x[1:] * 7
        return h.square().sum(), kept * 1

    assert_like_torch(lambda x: function(x, VIEWS["all"]))
    with pytest.raises(hp.LayoutError, match=r"copied at the differentiated write.*stale"):
        differentiated(lambda x: function(x, VIEWS["columns"]), LAYOUTS[0])


def test_a_view_of_a_buffer_is_known_however_many_came_and_went():
    def function(x):
        buffer = hp.distribute_tensor(ms.Tensor(DATA), LAYOUTS[0])
        kept = buffer[None]
        assert all(buffer.T.shape == (3, 4) for _ in range(70))
        buffer[0] = x[0] * 2
        return kept.sum(), x

    with pytest.raises(hp.LayoutError, match="used after the write"):
        differentiated(function, LAYOUTS[0])


@pytest.mark.parametrize("write", [lambda h: h.fill_(2.0), lambda h: h.copy_(ms.Tensor(DATA))], ids=["fill", "copy"])
def test_a_constant_that_a_gradient_needs_must_not_be_overwritten(write):
    def function(x, combine):
        constant = ms.ops.stop_gradient(x * 0) + 1
        y = combine(x, constant)
        write(constant)
        return y.sum(), constant

    gradient, _ = differentiated(lambda x: function(x, ms.mint.add), LAYOUTS[0])
    np.testing.assert_array_equal(to_numpy(gradient), np.ones_like(DATA))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiated(lambda x: function(x, ms.mint.mul), LAYOUTS[0])
