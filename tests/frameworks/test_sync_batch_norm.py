"""`SyncBatchNorm` on DTensors against the same layer, or an ordinary batch norm, on the whole batch."""

import copy

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, mint, ms, nn, to_numpy, torch
from tests.support.processes import Ranks

MPI, GLOO, MCCL = Ranks(4, "mpiexec"), Ranks(4, "torchrun"), Ranks(4, "msrun")
BATCH, WEIGHTS = floats(5, 3, 2, 2), floats(5, 3, 2, 2, seed=1)  # five rows leave one of four ranks without any


def shardings():
    """A function that shards a model, and the layout of its input."""
    line, grid = (hp.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")) for shape in ((4, 1), (2, 2)))
    rows, channels = hp.Layout.from_device_mesh(line)("dp", *[None] * 3), hp.Layout.from_device_mesh(grid)
    yield (lambda model: model), rows
    yield (lambda model: hp.shard_module(model, line, {})), rows
    yield (lambda model: hp.fully_shard(model, grid)), channels("dp", "tp", None, None)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(to_numpy(ours), to_numpy(theirs), rtol=1e-4, atol=1e-4)


def check_torch():
    def run(model, x):
        for _ in range(2):
            y = model(x.requires_grad_())
            (y * torch.tensor(WEIGHTS)).sum().backward()
        return [y, x.grad, *(each.grad for each in model.parameters()), *model.buffers(), model.eval()(x)]

    for options in {}, {"momentum": None, "affine": False}, {"track_running_stats": False}:
        for shard, layout in shardings():
            reference = torch.nn.BatchNorm2d(3, **options)
            model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
            found = run(shard(model), hp.distribute_tensor(torch.tensor(BATCH), layout))
            assert_same(found, run(reference, torch.tensor(BATCH)))


def check_mindspore(groups=None):
    def run(model, x):
        loss = hp.value_and_grad(lambda x: (model(x) * ms.Tensor(WEIGHTS)).sum(), model.trainable_params())
        value, grads = loss(x)
        statistics = [each for each in model.get_parameters() if not each.requires_grad and each.ndim]
        return [value, *grads, *statistics, model.set_train(False)(x)]

    for shard, layout in list(shardings())[1:]:
        x = hp.distribute_tensor(ms.Tensor(BATCH), layout)
        expected = run(nn.BatchNorm2d(3).set_train(), ms.Tensor(BATCH))
        model = nn.SyncBatchNorm(3, process_groups=groups)
        assert model.is_global == (hp.current_rank() is not None)
        assert_same(run(shard(model).set_train(), x), expected)

        # The CPU has no kernel for `mint`'s batch norm on plain tensors, and its statistics are those of `nn`'s.
        assert_same(run(shard(mint.nn.SyncBatchNorm(3)).set_train(), x), expected)


@MPI.everywhere
def test_pytorch():
    check_torch()


@MPI.everywhere
def test_mindspore():
    check_mindspore()


@GLOO.test
def test_under_torchrun_only_plain_tensors_take_the_process_group():
    check_torch()
    with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
        torch.nn.SyncBatchNorm(3)(torch.tensor(BATCH))


@MCCL.test
def test_under_msrun():
    check_mindspore(groups=[[0, 1, 2, 3]])


def test_a_model_may_be_converted_once_it_is_sharded():
    mesh, reference = hp.DeviceMesh((4,), ("dp",)), torch.nn.BatchNorm2d(3)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(hp.fully_shard(copy.deepcopy(reference), mesh))
    x = torch.tensor(BATCH)
    assert_same([model(x), model.running_var], [reference(x), reference.running_var])


def test_a_plain_layer_still_compiles_in_mindspore():
    layer, x = nn.SyncBatchNorm(3), ms.Tensor(BATCH)

    @ms.jit
    def compiled(x):
        return layer(x)

    assert_same([compiled(x)], [nn.BatchNorm2d(3)(x)])
