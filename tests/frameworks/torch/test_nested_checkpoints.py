"""A DTensor that is saved whole inside a checkpoint comes back needing its gradient."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hyper_parallel as hp

ROWS = hp.Layout((2,), ("x",))("x", None)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        [x] = ctx.saved_tensors
        return 3 * x**2 * grad


def inputs():
    x = torch.linspace(-1, 1, 6).reshape(3, 2).requires_grad_()
    return x, hp.distribute_tensor(x, ROWS)


@pytest.mark.parametrize(("outer", "inner", "fully"), list(itertools.product((False, True), repeat=3)))
def test_nested_checkpoints_give_the_gradients_of_one_device(outer, inner, fully):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    sharded = copy.deepcopy(plain)
    hp.fully_shard(sharded, ROWS.mesh, "x") if fully else hp.shard_module(sharded, ROWS.mesh, {})

    def gradients(model, x):
        def segment(y):
            return checkpoint(model, y.cos(), use_reentrant=inner).exp() + y.sum()

        checkpoint(segment, x, use_reentrant=outer).sum().backward()
        return [each.grad for each in (x, *model.parameters())]

    for expected, found in zip(*map(gradients, (plain, sharded), inputs())):
        torch.testing.assert_close(found.full_tensor(), expected)


def test_a_function_inside_a_checkpoint_is_differentiated_twice():
    whole, split = inputs()
    for x in (whole, split):
        loss = checkpoint(lambda y: Cube.apply(y.sin()).exp(), x, use_reentrant=False).sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
    torch.testing.assert_close(split.grad.full_tensor(), whole.grad)


@pytest.mark.filterwarnings("error::FutureWarning")  # of 2.14, where it takes our hooks for the user's
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_selective_checkpoint(is_nested):
    keeping_products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def segment(y):
        return checkpoint(lambda z: (z @ torch.ones(2, 2)).sin(), y, use_reentrant=False, context_fn=keeping_products)

    whole, split = inputs()
    for x in (whole, split):
        result = checkpoint(lambda y: segment(y).exp(), x, use_reentrant=False) if is_nested else segment(x)
        result.sum().backward()
    torch.testing.assert_close(split.grad.full_tensor(), whole.grad)
