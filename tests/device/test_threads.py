"""A device runs the backward pass on a thread of its own, which must see what the user's thread has set up."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.base.callers import user_thread
from hyper_parallel.layout import current_rank
from hyper_parallel.tensor import is_strict
from tests.device.test_training import PLAN, SHARDINGS, batch, network


def loss_with_hook(layout, hook, nested=False):
    """With `nested`, the hook runs in a backward pass within the backward pass."""

    def layer(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(hook)
        return y * 3

    x = hp.distribute_tensor(torch.ones(4, 3), layout("dp", None)).requires_grad_()
    return (checkpoint(layer, x, use_reentrant=True) if nested else layer(x)).sum()


@pytest.mark.parametrize("nested", [False, True])
def test_strict_holds_in_the_backward_pass_and_ends_with_it(nested, layout):
    def hook(grad):
        with hp.strict(False):
            grad.sort(0)
        try:
            grad.sort(0)
        except hp.LayoutError as error:
            errors.append(str(error))

    errors, (first, second) = [], [loss_with_hook(layout, hook, nested) for _ in range(2)]
    with hp.strict():
        first.backward()
    assert len(errors) == 1 and "leave hp.strict()" in errors[0]
    second.backward()
    assert len(errors) == 1


def test_threads_that_run_backward_passes_at_once_keep_their_own_modes(layout):
    def other():
        with hp.strict():
            held.backward()

    def hold(_):
        started.set()
        assert finished.wait(20)

    started, finished, seen = threading.Event(), threading.Event(), []
    held = torch.ones((), requires_grad=True) * 2  # on the host, so that it leaves the device's thread free
    held.register_hook(hold)
    thread = threading.Thread(target=other)
    thread.start()
    assert started.wait(20)
    try:
        loss_with_hook(layout, lambda grad: seen.append((is_strict(), user_thread()))).backward()
    finally:
        finished.set()
        thread.join()
    assert seen == [(False, threading.current_thread())]


def test_a_backward_pass_within_a_kernel_speaks_for_its_rank(layout):
    def kernel(x):
        y = x.detach().requires_grad_() * 2
        y.register_hook(lambda _: ranks.append(current_rank()))
        y.sum().backward()
        return x * 1

    ranks = []
    hp.custom_shard(kernel, [layout("dp", None)], layout("dp", None))(batch(layout)[0])
    assert ranks == list(range(6))


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_the_trace_names_the_lines_and_layers_that_it_does_on_the_host(sharding, layout):
    def places(layout):
        model = SHARDINGS[sharding](network(), layout, PLAN)
        with hp.trace() as traced:
            checkpoint(model, batch(layout)[0], use_reentrant=False).full_tensor().square().sum().backward()
        return sorted((record.reason, record.where, record.module) for record in traced.collectives)

    found, on_host = map(places, [layout, hp.Layout(layout.mesh_shape, layout.alias_name)])
    assert found == on_host
    assert {where.rpartition(":")[0] for _, where, _ in found} == {__file__}
