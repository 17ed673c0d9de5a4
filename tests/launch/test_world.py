"""Which transport a process gets, and which set-ups are refused."""

import os
import sys
import types

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.launch import settings, world
from hyper_parallel.launch.launchers import find_launcher
from hyper_parallel.transport.errors import LaunchError
from hyper_parallel.transport.process import ProcessTransport
from hyper_parallel.transport.simulated import SimulatedTransport


class Stub(ProcessTransport):
    """Rank 1 of 4, with no engine."""

    name = "stub"

    def __init__(self, job=None):
        super().__init__(1, 4, job or settings.job_settings())

    def engine_for(self, xp, buffer):
        raise AssertionError("nothing should move")


@pytest.fixture
def environ(monkeypatch):
    """A process that has not chosen its transport yet."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(world.FAULTS, "watch", lambda rank: None)
    with world.using_transport(None):
        yield os.environ


@pytest.fixture
def stub_engines(monkeypatch):
    module = types.SimpleNamespace(MpiTransport=Stub, TorchTransport=Stub)
    for name in ("mpi", "torch_distributed"):
        monkeypatch.setitem(sys.modules, f"hyper_parallel.transport.{name}", module)
    for name, engine in world._ENGINES.items():
        monkeypatch.setitem(world._ENGINES, name, engine._replace(package="sys"))


SLURM = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"RANK": "0", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # a batch script is no rank
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, ("mpi", 1, 4)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3", "PMIX_RANK": "2"}, ("mpi", 2, 3)),
        ({"PMIX_RANK": "2"}, ("mpi", 2, None)),
        (SLURM, ("mpi", 1, 2)),
        ({**SLURM, "PMI_SIZE": "2", "TORCHELASTIC_RUN_ID": "x", "RANK": "9", "WORLD_SIZE": "16"}, ("torch", 9, 16)),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, ("torch", 1, 2)),
        ({**SLURM, "MS_ROLE": "MS_WORKER", "MS_NODE_ID": "3", "MS_WORKER_NUM": "8"}, ("mindspore", 3, 8)),
    ],
)
def test_launchers_are_recognised(environ, variables, expected):
    environ.update(variables)
    launcher = find_launcher()
    assert (launcher and launcher[1:]) == expected


def test_only_an_explicit_setting_simulates_under_a_launcher(environ, monkeypatch):
    environ.update(PMI_RANK="0", PMI_SIZE="2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for _ in range(2):
        with pytest.raises(LaunchError, match=r'started by mpiexec.*mpi4py.*pip install "\.\[mpi\]"'):
            hp.init_device_mesh("cpu", (2,))
    environ["HYPER_PARALLEL_TRANSPORT"] = "Simulated"
    assert world.current_transport().name == "simulated"


def test_an_engine_that_sees_another_job_is_refused(environ, stub_engines):
    environ.update(PMI_RANK="0", PMI_SIZE="2")
    with pytest.raises(LaunchError, match=r"mpiexec started 2 ranks.*world size of 4"):
        world.current_transport()


def test_a_transport_can_be_forced(environ, stub_engines):
    environ["HYPER_PARALLEL_TRANSPORT"] = "mpi"
    assert world.current_transport().name == "stub"


def test_a_process_group_that_starts_later_ends_the_simulation(environ, stub_engines, monkeypatch):
    assert world.current_transport().name == "simulated"
    group = types.SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 4
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    assert hp.init_device_mesh("cpu", (4,)).get_local_rank() == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [("TRANSPORT", "nccl"), ("TIMEOUT", "5m"), ("TIMEOUT", "0"), ("TIMEOUT", "nan"), ("CHECK", "maybe")],
)
def test_bad_settings_are_refused_by_name(environ, stub_engines, variable, value):
    environ.update({"PMIX_RANK": "1", f"HYPER_PARALLEL_{variable}": value})
    with pytest.raises(LaunchError, match=f"HYPER_PARALLEL_{variable} is '{value}'"):
        world.current_transport()


def test_settings_take_the_usual_spellings(environ):
    environ.update(HYPER_PARALLEL_CHECK=" True ", HYPER_PARALLEL_TIMEOUT="inf")
    assert settings.checking() and settings.timeout() == float("inf")


@pytest.mark.parametrize(("value", "modes"), [("", (True, False)), ("0", (False, False)), ("1", (False, True))])
def test_plain_operands_are_sampled_unless_the_check_is_set(environ, value, modes):
    environ.update(HYPER_PARALLEL_CHECK=value)
    assert (settings.job_settings().sampling, settings.job_settings().checking) == modes


def test_a_mesh_must_fit_the_job():
    with world.using_transport(Stub()):
        with pytest.raises(hp.LayoutError, match=r"world size of this job is 4.*needs 6 ranks"):
            hp.init_device_mesh("cpu", (2, 3))
        with pytest.raises(hp.LayoutError, match=r"world size of this job is 4.*has 2 ranks.*rank_list"):
            hp.init_device_mesh("cpu", (2,))
        with pytest.raises(hp.LayoutError, match="needs 5 ranks"):
            hp.distribute_tensor(np.zeros(2), hp.Layout((2,), ("x",), (0, 4))("x"))
        assert hp.init_device_mesh("cpu", (2,), rank_list=(3, 1)).get_local_rank() == 1


def test_a_swapped_transport_is_undone_and_leaves_nothing_cached():
    layout, before = hp.Layout((4,), ("x",))("x"), world.current_transport()
    assert len((hp.distribute_tensor(np.arange(8), layout) + 1).shards) == 4
    with world.using_transport(Stub()):
        assert (hp.distribute_tensor(np.arange(8), layout) + 1).to_local().tolist() == [3, 4]
    assert world.current_transport() is before and isinstance(before, SimulatedTransport)
    assert (hp.distribute_tensor(np.arange(8), layout) + 1).full_tensor().tolist() == list(range(1, 9))
