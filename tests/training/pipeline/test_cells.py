"""Pipelined MindSpore cells against the same cells on one device."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, integers, mint, ms, nn, ops, to_numpy
from tests.support.processes import Ranks

RANKS = Ranks(4, "mpiexec")
PLAN = {"blocks.*.up": hp.ColumnParallel("tp"), "blocks.*.down": hp.RowParallel("tp")}


def build():
    class Block(nn.Cell):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Dense(6, 9), mint.nn.Linear(9, 6)

        def construct(self, x):
            return x + self.down(self.up(x).tanh())

    class Model(nn.Cell):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = nn.Embedding(11, 6), nn.CellList([Block() for _ in range(4)])
            self.head = nn.Dense(6, 11, has_bias=False)
            self.head.weight = self.embed.embedding_table

        def construct(self, ids):
            x = first = self.embed(ids)
            for block in self.blocks:
                x = block(x)
            return self.head(x + first).square().mean()

    model = Model()
    for seed, parameter in enumerate(model.trainable_params()):
        parameter.set_data(ms.Tensor(floats(*parameter.shape, low=-0.5, high=0.5, seed=seed)))
    return model


def assert_close(found, expected):
    for each, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(to_numpy(each), to_numpy(other), atol=2e-5, rtol=1e-4)


def assert_trains(sizes, schedule, stages=None, **options):
    mesh = hp.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    model, reference, ids = (
        hp.pipeline(build(), mesh, "pp", stages, **options),
        build(),
        ms.Tensor(integers(5, 3, high=11)),
    )
    batch = hp.distribute_tensor(ids, hp.Layout.from_device_mesh(mesh)("dp", "None")) if "dp" in sizes else ids
    optimizers = [nn.AdamWeightDecay(each.trainable_params(), 0.01, eps=1e-3) for each in (model, reference)]
    if schedule is None:
        loss, grads = hp.value_and_grad(model, model.trainable_params())(batch)
    else:
        loss, grads = hp.pipeline_step(model, batch, 2, schedule, params=model.trainable_params())
    whole = reference if schedule is None else lambda ids: reference(ids[:3]) + reference(ids[3:])
    expected, expected_grads = ms.value_and_grad(whole, None, reference.trainable_params())(ids)
    assert_close([loss, *grads], [expected, *expected_grads])
    for optimizer, each in zip(optimizers, (grads, expected_grads)):
        optimizer(ops.clip_by_global_norm(each, 0.5))
    assert_close([model(ids), hp.pipeline_step(model, [ids])], [reference(ids)] * 2)


@RANKS.everywhere
def test_no_schedule():
    assert_trains({"pp": 2, "tp": 2}, None, plan=PLAN)


@RANKS.everywhere
def test_schedules():
    assert_trains({"pp": 4}, "1f1b")
    assert_trains({"dp": 2, "pp": 2}, "zero_bubble", 4)


@RANKS.everywhere
def test_fully_sharded_stages():
    assert_trains({"pp": 2, "dp": 2}, "1f1b", fully_shard="dp")


def test_every_kind_of_dense_layer_puts_off_its_weight_gradient(monkeypatch):
    from hyper_parallel.base.passes import Passes

    put_off, native = [], Passes.add_product
    monkeypatch.setattr(Passes, "add_product", lambda *args: put_off.append(args[1].shape) or native(*args))
    assert_trains({"pp": 2}, "zero_bubble")
    assert put_off.count((9, 6)) == put_off.count((6, 9)) == 4 * 2


def test_deferred_gradients_and_foreign_parameters():
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    model, ids = hp.pipeline(build(), mesh), ms.Tensor(integers(4, 3, high=11))
    with hp.deferred_reduction():
        _, pending = hp.pipeline_step(model, ids, 2, params=model.trainable_params())
    assert all(grad.layout.pending for grad in pending)
    assert_close(hp.reduce_gradients(pending), hp.pipeline_step(model, ids, 2, params=model.trainable_params())[1])
    with pytest.raises(hp.LayoutError, match="lies on no stage"):
        hp.pipeline_step(model, ids, 2, params=build().trainable_params())
