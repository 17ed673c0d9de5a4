"""Where a backward pass sums, and what it overlaps, in MindSpore."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import hyper_parallel as hp
from tests.support.frameworks import to_numpy
from tests.support.overlap import at_small_scale, without_overlap
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

RANKS = Ranks(4, "mpiexec")
L = hp.Layout((2, 2), ("dp", "tp"))


class Block(nn.Cell):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm((8,)), nn.Dense(8, hidden), nn.Dense(hidden, 8)
        self.gate = ms.Parameter(ops.zeros((8, hidden)))

    def construct(self, x):
        y = self.norm(x)
        return x + self.down(ops.tanh(self.up(y)) * (y @ self.gate))


class Model(nn.Cell):
    def __init__(self, hidden):
        super().__init__()
        self.embed, self.unused, self.norm = nn.Embedding(99, 8), nn.Dense(8, 8), nn.LayerNorm((8,))
        self.blocks = nn.CellList([Block(hidden) for _ in range(2)])
        for seed, parameter in enumerate(self.trainable_params()):
            parameter.set_data(ms.Tensor(np.random.default_rng(seed).normal(0, 0.4, parameter.shape), ms.float32))

    def construct(self, ids, call=lambda block, x: block(x)):
        x = self.embed(ids)
        for block in self.blocks:
            x = call(block, x)
        return ops.sin(self.norm(x)).sum()


PLAN = {"blocks.*.up": hp.ColumnParallel("tp"), "blocks.*.gate": (None, "tp"), "blocks.*.down": hp.RowParallel("tp")}


def plain(hidden=5, rows=3):
    return Model(hidden), ms.Tensor(np.arange(2 * rows).reshape(rows, 2) * 4 % 11)


def spread(*sizes):
    model, ids = plain(*sizes)
    return hp.shard_module(model, L.mesh, PLAN), hp.distribute_tensor(ids, L("dp", None))


def once(model, ids):
    return hp.value_and_grad(model, model.trainable_params())(ids)[1]


def deferring(model, ids):
    with hp.deferred_reduction():
        terms = once(model, ids), once(model, (ids + 1) % 11)
    return hp.reduce_gradients([a + b for a, b in zip(*terms)])


def recomputing(model, ids):
    return hp.value_and_grad(lambda: model(ids, ms.recompute), model.trainable_params())()[1]


def with_a_hook(model, ids):
    model.blocks[1].register_backward_hook(lambda _, inputs, __: (inputs[0] * 2,))
    return once(model, ids)


def for_the_input(model, ids):
    block, x = model.blocks[0], model.embed(ids)
    weights = [*block.trainable_params(), block.gate]
    by_input, by_weight = hp.value_and_grad(lambda x: ops.sin(block(x)).sum(), weights, grad_position=0)(x)[1]
    return by_input, *by_weight


def penalising(model, ids):
    up, x = model.blocks[0].up, model.embed(ids)[:, 0]

    def penalty():
        slope = hp.value_and_grad(lambda x: ops.sin(up(x)).sum(), None, grad_position=0)(x)[1]
        return (slope * slope).sum()

    return hp.value_and_grad(penalty, up.trainable_params())()[1]


def gradients(program, model, ids):
    return list(map(to_numpy, program(model, ids)))


@RANKS.everywhere
@at_small_scale()
def test_a_planned_pass_gives_the_gradients_of_one_device():
    cases = [(once, (1, 1)), (for_the_input, ()), (penalising, ())]  # the first has empty shards along both axes
    cases += [(program, ()) for program in (deferring, recomputing, with_a_hook) if EXHAUSTIVE]
    for program, sizes in cases:
        for found, wanted in zip(gradients(program, *spread(*sizes)), gradients(program, *plain(*sizes)), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4, err_msg=program.__name__)


@at_small_scale()
def test_overlap_changes_no_bit_and_the_simulator_catches_a_wait_that_is_removed(spoiler):
    with without_overlap():
        expected = gradients(once, *spread())
    assert not spoiler.started
    np.testing.assert_equal(gradients(once, *spread()), expected)
    assert [each.axes for each in spoiler.started].count(("tp",)) == 2 and spoiler.most_unfinished > 1
    for axes in (("dp",), ("tp",)):
        spoiler.skips = lambda collective, axes=axes: collective.axes == axes
        assert np.isnan(gradients(once, *spread())[0]).any()


@at_small_scale()
def test_fully_sharded_norms_and_biases_are_not_summed_over_the_tensor_parallel_axis():
    model, ids = spread()
    for unused in model.unused.get_parameters():
        unused.requires_grad = False
    hp.fully_shard(model, ids.device_mesh, "dp")
    with hp.trace() as traced:
        found = once(model, ids)
    assert not [each for each in traced.collectives if each.reason == "the gradients of replicas are summed"]
    reference, ids = plain()
    for unused in reference.unused.get_parameters():
        unused.requires_grad = False
    for grad, wanted in zip(found, once(reference, ids), strict=True):
        np.testing.assert_allclose(to_numpy(grad), to_numpy(wanted), rtol=1e-3, atol=1e-4)


@at_small_scale()
@pytest.mark.parametrize(("program", "passes"), [(once, 1), (deferring, 2)])
def test_the_tensor_parallel_axis_carries_the_bytes_of_megatron(program, passes):
    model, ids = spread()
    for unused in model.unused.get_parameters():
        unused.requires_grad = False  # or its zeros are summed
    with hp.trace() as traced:
        program(model, ids)
    assert [each.bytes for each in traced.collectives if "tp" in each.axes] == [2 * 3 * 2 * 8 * 4] * 4 * passes
