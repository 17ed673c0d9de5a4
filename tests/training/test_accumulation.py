import copy

import numpy as np

import hyper_parallel as hp
from tests.support.frameworks import floats, ms, nn, to_numpy, torch

GRID = hp.Layout((2, 2), ("dp", "tp"))
PLAN = {"0": hp.ColumnParallel("tp"), "1": hp.ColumnParallel("tp"), ":input": ("dp", None)}
BATCHES = floats(3, 5, 4)


def over_dp(traced):
    return [record.kind for record in traced.collectives if record.axes == ("dp",)]


def test_pytorch_reduces_with_the_last_micro_batch():
    reference = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
    model = hp.shard_module(copy.deepcopy(reference), GRID, PLAN)
    with hp.trace() as traced:
        for number, x in enumerate(torch.tensor(BATCHES)):
            reference(x).square().sum().backward()
            with hp.deferred_reduction(number < 2):
                model(x).square().sum().backward()
    assert over_dp(traced) == ["all_reduce"]
    for sharded, whole in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad)


def test_mindspore_adds_pending_gradients_and_reduces_the_total():
    model = nn.SequentialCell(nn.Dense(4, 6), nn.Dense(6, 2))

    def loss(x):
        return (model(x) ** 2).sum()

    expected = ms.grad(loss, None, model.trainable_params())(ms.Tensor(BATCHES.reshape(15, 4)))
    step = hp.value_and_grad(loss, hp.shard_module(model, GRID, PLAN).trainable_params())
    with hp.trace() as traced:
        with hp.deferred_reduction():
            terms = [step(ms.Tensor(x))[1] for x in BATCHES]
        grads = hp.reduce_gradients([a + b + c for a, b, c in zip(*terms)])
    assert over_dp(traced) == ["all_reduce"]
    assert hp.reduce_gradients(grads) is grads
    for grad, parameter, whole in zip(grads, model.trainable_params(), expected):
        assert grad.layout == parameter.layout
        np.testing.assert_allclose(to_numpy(grad), whole.asnumpy(), rtol=1e-4, atol=1e-5)
