"""Dry runs of MindSpore, against real runs of the same code."""

import contextlib

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, integers, mint, ms, nn, ops

MESH = {"dp": 2, "tp": 3}
PLAN = {"0": hp.ColumnParallel("tp"), "2": hp.RowParallel("tp")}


def dry_run(build, step, mesh=MESH):
    return hp.dry_run(build, step, mesh, framework="mindspore")


def within_dry_run(function):
    found = []
    dry_run(lambda mesh: mesh, lambda mesh: found.append(function(hp.Layout.from_device_mesh(mesh))))
    return found[0]


def assert_same_collectives(build, step):
    report = dry_run(build, step)
    built = build(report.mesh)
    step(*built)
    with hp.trace() as real:
        step(*built)
    assert report.collectives == real.collectives != []
    return report


def batch(model, *shape, dtype=None):
    layout = hp.Layout.from_device_mesh(model.trainable_params()[0].device_mesh)
    return hp.ones(shape, layout("dp", *[None] * (len(shape) - 1)), dtype=dtype or ms.float32)


def mlp(width=4, hidden=7):
    return nn.SequentialCell(nn.Dense(width, hidden), nn.ReLU(), nn.Dense(hidden, width))


def trained_mlp(mesh):
    model = hp.shard_module(mlp(), mesh, PLAN)
    return model, nn.SGD(model.trainable_params())


def train(model, optimizer, rows=5):
    x = batch(model, rows, model[0].in_channels)
    _, gradients = hp.value_and_grad(lambda: model(x).square().mean(), model.trainable_params())()
    optimizer(ops.clip_by_global_norm(gradients, 1.0))


@pytest.mark.parametrize("is_fully_sharded", [False, True])
def test_gpt2_has_the_collectives_of_a_real_run(is_fully_sharded):
    def build(mesh):
        from hyper_parallel.demo import files, gpt2, sharding

        model = gpt2.GPT2(files.Config(11, 8, 1, 3, 12, 20, 1e-5, 0.1, 0.1, 0.1)).set_train()
        sharding.shard(model, mesh)
        if is_fully_sharded:
            hp.fully_shard(model, mesh, "dp")
            model.h[0].mlp.recompute()
        return model, nn.AdamWeightDecay(model.trainable_params())

    def step(model, optimizer):
        ids = batch(model, 3, 5, dtype=ms.int64)
        optimizer(ms.value_and_grad(model.loss, None, optimizer.parameters)(ids)[1])

    assert_same_collectives(build, step)


def test_mindspores_own_loop_with_a_loss_scale():
    def build(mesh):
        model = hp.fully_shard(mlp(), mesh, "dp", plan=PLAN)
        optimizer = nn.Momentum(model.trainable_params(), nn.ExponentialDecayLR(0.1, 0.9, 10), 0.9)
        network = nn.WithLossCell(model, nn.MSELoss())
        return nn.TrainOneStepWithLossScaleCell(network, optimizer, ms.Tensor(8.0)), model

    assert_same_collectives(build, lambda step, model: step(batch(model, 5, 4), batch(model, 5, 4)))


def test_a_second_derivative():
    def step(model, optimizer):
        first = hp.value_and_grad(lambda x: model(x).tanh().sum(), grad_position=0)
        hp.value_and_grad(lambda x: first(x)[1].square().sum(), optimizer.parameters)(batch(model, 6, 4))

    assert_same_collectives(trained_mlp, step)


def test_routed_lookups_read_no_index():
    def build(mesh):
        return hp.shard_module(nn.Embedding(2**30, 64), mesh, {"embedding_table": ("dp", None)})

    def step(table):
        hp.value_and_grad(lambda: table(batch(table, 6, 3, dtype=ms.int32)).sum(), table.trainable_params())()

    report = dry_run(build, step)
    assert "routes rows by index" in report.notes[0]
    assert report.memory.gradients == report.memory.parameters == 4 * 64 * 2**29


@pytest.mark.parametrize("declared", [contextlib.nullcontext, lambda: ms.DeviceCtx("meta")])
def test_terabytes_on_more_ranks_than_a_simulation_takes(declared):
    width, hidden = 2**18, 2**22

    def build(mesh):
        with declared():
            model = mlp(width, hidden)
        hp.shard_module(model, mesh, PLAN)
        return model, nn.Adam(model.trainable_params())

    report = dry_run(build, lambda *built: train(*built, 256), {"dp": 256, "tp": 8})
    held, memory = 4 * ((2 * width + 1) * hidden // 8 + width), report.memory
    assert (memory.parameters, memory.gradients) == (held, held)
    assert 0 <= memory.optimizer - 2 * held < 64
    assert 4 * hidden // 8 < memory.activations < 10 * 4 * hidden // 8
    assert 4 * held < memory.peak < 7 * held
    assert report.received_by_axis["dp"] == pytest.approx(2 * held * 255 / 256, rel=1e-4)


def test_activations_are_what_autograd_keeps_and_recomputation_drops_them():
    size = 2**30

    def layer(x):  # it saves four results
        return x.reshape(2, -1).tanh().T.tanh().tanh().tanh()[:, 0].sum()

    def activations(call):
        def step(x):
            ms.grad(lambda x: call(layer, x) + call(layer, x) + call(layer, x))(x)

        return dry_run(lambda mesh: ops.ones(size // 4), step).memory.activations / size

    assert activations(lambda f, x: f(x)) == pytest.approx(12, abs=1e-3)
    assert activations(lambda f, x: ms.recompute(f, x, use_reentrant=False)) == pytest.approx(4, abs=1e-3)


def test_fully_shard_drops_gathered_weights_and_keeps_activations():
    rows, width, depth = 2**20, 2**10, 8

    def build(mesh):
        layers = [nn.SequentialCell(nn.Dense(width, width, has_bias=False), nn.Tanh()) for _ in range(depth)]
        return hp.fully_shard(nn.SequentialCell(layers), mesh, "dp")

    def step(model):
        hp.value_and_grad(lambda: model(batch(model, 2 * rows, width)).sum(), model.trainable_params())()

    assert depth < dry_run(build, step, {"dp": 2}).memory.activations / (4 * rows * width) < depth + 3


def test_small_constants_keep_their_values():
    def compute(layout):
        mask = ops.zeros(5, ms.int32)
        mask[1:3] = 1
        positions = hp.distribute_tensor(ops.arange(5) * mask, layout(None))
        counter = ms.Parameter(ms.common.initializer.initializer(0, [1], ms.int32), "counter")
        ops.assign_add(counter, ms.Tensor([2], ms.int32))
        return (positions + 1).tolist(), ops.nonzero(mask).shape, int(counter), ops.ones((0, 2**20)).asnumpy().shape

    assert within_dry_run(compute) == ([1, 2, 3, 1, 1], (2, 1), 2, (0, 2**20))


def written(x):
    target = ops.zeros(3)
    target[0] = x.to_local()[0]
    return target


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda x: x.sum().item(), "item"),
        (lambda x: bool(x.max() > 0), "bool"),
        (lambda x: x.to_local().asnumpy(), "asnumpy"),
        (lambda x: ops.nonzero(x), "NonZero"),
        (lambda x: ops.unique(x.to_local()), "Unique"),
        (lambda x: ops.ones(4)[x.full_tensor() > 0], "a selection by mask"),
        (lambda x: written(x).tolist(), "tolist"),
        (lambda x: float(ops.rand(1)), "float"),
    ],
)
def test_reading_a_value_raises_with_the_line(read, name):
    with pytest.raises(hp.DataDependentError, match=rf"{name} at .*test_dry.py:{read.__code__.co_firstlineno} "):
        within_dry_run(lambda layout: read(hp.randn(4, layout("dp"), dtype=ms.float32)))
    assert ms.get_context("device_target") == "CPU"
    assert (ms.Tensor([1.0]) + 1).tolist() == [2]


def test_older_tensors_and_the_generator_stay_unchanged():
    data, ids = floats(3, 4), integers(3, high=3)
    x, index, model = ms.Tensor(data), ms.Tensor(ids), mlp()
    weights = [each.asnumpy().copy() for each in model.trainable_params()]
    optimizer, state = nn.SGD(model.trainable_params()), hp.get_rng_state()["mindspore"]

    def step(layout):
        noise = hp.randn((3, 4), layout(None, None), dtype=ms.float32).to_local()
        optimizer(ms.grad(lambda: model(noise[index] + x).sum(), None, optimizer.parameters)())
        x[0] = 0
        x.assign_value(noise)
        index.copy_(index * 0)

    within_dry_run(step)
    np.testing.assert_equal([x.asnumpy(), index.asnumpy()], [data, ids])
    np.testing.assert_equal([each.asnumpy() for each in model.trainable_params()], weights)
    np.testing.assert_equal(hp.get_rng_state()["mindspore"], state)


def test_gradients_pass_through_a_write_to_a_constant():
    def step(model, optimizer):
        def loss():
            total = ms.Tensor(np.zeros((2, 4), np.float32))
            total[0] = model(batch(model, 5, 4)).full_tensor()[0]
            return total.sum()

        hp.value_and_grad(loss, optimizer.parameters)()

    assert_same_collectives(trained_mlp, step)


def test_ops_that_only_ascend_has_and_bad_arguments():
    assert within_dry_run(lambda _: mint.cumsum(mint.arange(5), 0).shape) == (5,)
    with pytest.raises((ValueError, RuntimeError), match="MatMul"):
        within_dry_run(lambda _: ops.matmul(ops.randn(2, 3), ops.randn(2, 3)))
    with pytest.raises(TypeError, match=r"cannot follow ms\.vmap"):
        within_dry_run(lambda _: ms.vmap(ops.abs)(ops.randn(2, 3)))
