"""The torch transport in a job of one rank, on loopback. Without a GPU, gloo answers the calls meant for NCCL.

The transport answers a group of one by itself, so these tests enter below that, and count what the backend ran.
"""

import contextlib
import socket
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.base.framework import framework_named
from hyper_parallel.launch.settings import job_settings
from hyper_parallel.launch.world import current_transport, using_transport
from hyper_parallel.transport.composed import _Call
from hyper_parallel.transport.torch_distributed import DeviceEngine, TorchTransport
from tests.device.support import HAS_GPU, assert_same
from tests.device.test_training import INPUTS, LABELS, PLAN, batch, network, one_rank, sgd, train
from tests.support.conformance import DTYPES
from tests.support.processes import Ranks

ALONE = (0,)


@pytest.fixture(scope="module")
def transport(device):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "RANK": "0", "WORLD_SIZE": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**job, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        if not HAS_GPU:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield TorchTransport(job_settings())
        dist.destroy_process_group()


@pytest.fixture(scope="module", params=["the default group", "a group of its own"])
def engine(request, transport):
    engine = transport._devices["cuda"] if HAS_GPU else DeviceEngine(0, "cpu", "nccl", timedelta(seconds=60))
    if request.param == "a group of its own":
        engine._groups.clear()  # so that it makes one, as it does for a part of a larger job
    assert engine._group(ALONE).name() == ("nccl" if HAS_GPU else "gloo")
    return engine


@contextlib.contextmanager
def backend_runs(engine, collectives):
    before = engine._group(ALONE)._get_sequence_number_for_group()
    yield
    assert engine._group(ALONE)._get_sequence_number_for_group() - before == collectives


def strided(dtype, device):
    return torch.arange(14).to(getattr(torch, dtype)).to(device)[1::2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_element_type_is_carried(dtype, engine, device):
    call, x = _Call(engine, framework_named("torch"), ALONE), strided(dtype, device)
    with backend_runs(engine, 2):
        assert_same([call.all_gather(x, [7]).wait(), call.exchange(x, [7], [7]).wait()], [x, x], tolerance=0)


def test_every_reduction_that_is_left_to_the_backend_exists(engine, device):
    call = _Call(engine, framework_named("torch"), ALONE)
    assert ("sum", "bfloat16") in engine.all_reduces
    for reduction, dtype in sorted(engine.all_reduces):
        x = strided(dtype, device)
        with backend_runs(engine, 2):
            assert_same(
                [call.all_reduce(x, reduction).wait(), call.reduce_scatter(x, [7], reduction).wait()],
                [x, x],
                tolerance=0,
            )


@pytest.mark.parametrize(("reduction", "dtype"), [("max", "float32"), ("prod", "int16"), ("sum", "complex64")])
def test_other_reductions_are_an_exchange_and_an_all_gather(reduction, dtype, engine, device):
    x = strided(dtype, device)
    with backend_runs(engine, 2):
        assert_same(_Call(engine, framework_named("torch"), ALONE).all_reduce(x, reduction).wait(), x, tolerance=0)


def test_an_uneven_all_gather_is_made_of_broadcasts(engine, device):
    x = engine.placed(strided("int8", device))
    with backend_runs(engine, 1):
        assert engine.uneven_all_gather(ALONE, x, [7]).wait().tolist() == list(range(1, 14, 2))


def test_empty_buffers_are_exchanged(engine, device):
    x = torch.empty(0, device=device)
    with backend_runs(engine, 1):
        assert_same(_Call(engine, framework_named("torch"), ALONE).exchange(x, [0], [0]).wait(), x)


def test_host_data_travels_by_way_of_the_device(engine):
    x = torch.arange(5.0)
    with backend_runs(engine, 2):
        assert_same(_Call(engine, framework_named("torch"), ALONE).all_reduce(x, "sum").wait(), x)
        found = _Call(engine, framework_named("numpy"), ALONE).all_gather(x.numpy(), [5]).wait()
    np.testing.assert_array_equal(found, x.numpy(), strict=True)


def train_as_a_rank(device):
    layout = one_rank(device)
    assert current_transport().name == "torch"
    model, plain = hp.shard_module(network(), layout, PLAN), network().to(device)
    expected = train(plain, sgd(plain), INPUTS.to(device), LABELS.to(device))
    assert_same(train(model, sgd(model), *batch(layout)), expected)


def test_a_rank_trains(transport, device):
    with using_transport(transport):
        train_as_a_rank(device)


def train_under_torchrun():
    train_as_a_rank("cuda")
    return dist.get_backend_config()


under_torchrun = Ranks(1, "torchrun", alone=True).add(train_under_torchrun)


@pytest.mark.accelerator
@pytest.mark.processes
@pytest.mark.skipif(not HAS_GPU, reason="needs a cuda device")
def test_torchrun_starts_nccl_beside_gloo():
    assert under_torchrun() == ["cpu:gloo,cuda:nccl"]
