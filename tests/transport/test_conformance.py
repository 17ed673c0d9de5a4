"""One suite for all four transports. Each engine is started once."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hyper_parallel.launch.world import current_transport
from tests.support import conformance, small_gpt2
from tests.support.conformance import CHECKS, check_beyond_2_gib, check_dtypes, check_groups
from tests.support.frameworks import FRAMEWORKS
from tests.support.processes import Ranks
from tests.support.stand_in import gloo_in_place_of_nccl
from tests.support.sweeps import EXHAUSTIVE

MPI, GLOO, MCCL = Ranks(4, "mpiexec"), Ranks(4, "torchrun"), Ranks(4, "msrun")
JOBS = {"mpi": MPI, "gloo": GLOO, "mccl": MCCL}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_simulated(framework, check):
    check(framework)


def on_device_path(check, framework):
    with gloo_in_place_of_nccl():
        check(framework)


def on_gpu_path():
    """The primitives that NCCL is called through, as far as mccl answers them."""
    from hyper_parallel.transport.mindspore_distributed import Nccl

    transport = current_transport()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "_engine", Nccl(transport._engine.xp, transport.rank, transport.world_size))
        conformance.check_whole_job("mindspore")


def _cases():
    for name, framework, checks in [
        ("mpi", "numpy", CHECKS),
        ("mpi", "torch", [check_dtypes, conformance.check_started, conformance.check_calls]),
        ("mpi", "mindspore", [check_dtypes, conformance.check_started, conformance.check_calls]),
        ("gloo", "torch", CHECKS),
        ("gloo", "numpy", [check_dtypes]),
        ("mccl", "mindspore", CHECKS),
        ("mccl", "numpy", [conformance.check_whole_job]),
    ]:
        for check in checks:
            yield pytest.param(JOBS[name].add(check, framework), id=f"{name}-{framework}-{check.__name__}")
    yield pytest.param(MCCL.add(on_gpu_path), id="mccl-gpu_path")
    for check, framework in [*((check, "torch") for check in CHECKS), (check_groups, "numpy"), (check_dtypes, "numpy")]:
        yield pytest.param(GLOO.add(on_device_path, check, framework), id=f"device_path-{framework}-{check.__name__}")


@pytest.mark.processes
@pytest.mark.parametrize("result", list(_cases()))
def test_real_ranks(result):
    result()


@pytest.mark.processes
@pytest.mark.skipif(not EXHAUSTIVE, reason="takes 9 GiB of memory; set HYPER_PARALLEL_EXHAUSTIVE=1")
@pytest.mark.parametrize(
    "result",
    [pytest.param(EXHAUSTIVE and JOBS[name].add(check_beyond_2_gib, "numpy"), id=name) for name in ("mpi", "gloo")],
)
def test_messages_beyond_2_gib(result):
    result()


@pytest.fixture(scope="module")
def one_device_tokens():
    tokens = small_gpt2.in_transformers()
    assert len({token for row in tokens for token in row}) > 2  # or agreement would prove little
    return tokens


@pytest.mark.processes
@pytest.mark.parametrize(
    "result",
    [
        pytest.param(JOBS[name].add(small_gpt2.on_two_ranks, generate), id=f"{name}-{generate.__name__}")
        for name, generate in [
            ("mpi", small_gpt2.in_transformers),
            ("mpi", small_gpt2.in_mindspore),
            ("gloo", small_gpt2.in_transformers),
            ("mccl", small_gpt2.in_mindspore),
        ]
    ],
)
def test_gpt2_gives_the_same_tokens_under_every_launcher(result, one_device_tokens):
    assert result() == [None, one_device_tokens, one_device_tokens, None]


def listening_addresses():
    """The hexadecimal addresses of this process's listening TCP sockets."""
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


@pytest.mark.processes
@pytest.mark.parametrize("result", [pytest.param(job.add(listening_addresses), id=name) for name, job in JOBS.items()])
def test_ranks_listen_on_loopback_only(result):
    assert set().union(*result()) <= {"0100007F", "00000000000000000000000001000000"}


# The same suite on devices

NCCL, MS_NCCL, HCCL, MS_HCCL = [Ranks(4, launcher, alone=True) for launcher in ("torchrun", "msrun") * 2]
_LISTINGS = {"cuda": (["nvidia-smi", "-L"], r"^GPU \d"), "npu": (["npu-smi", "info", "-l"], r"NPU ID")}


def _device_count(device):
    command, pattern = _LISTINGS[device]
    if shutil.which(command[0]) is None:
        return 0
    return len(re.findall(pattern, subprocess.run(command, capture_output=True, text=True).stdout, re.MULTILINE))


def _device_cases():
    for job, framework, device in [
        (NCCL, "torch", "cuda"),
        (MS_NCCL, "mindspore", "cuda"),
        (HCCL, "torch", "npu"),
        (MS_HCCL, "mindspore", "npu"),
    ]:
        for check in [*CHECKS, *[conformance.check_beyond_2_gib] * EXHAUSTIVE]:
            result = job.add(check, framework, device)
            yield pytest.param(framework, device, result, id=f"{device}-{framework}-{check.__name__}")


@pytest.mark.accelerator
@pytest.mark.processes
@pytest.mark.parametrize(("framework", "device", "result"), list(_device_cases()))
def test_accelerators(framework, device, result):
    if _device_count(device) < 4:
        pytest.skip(f"needs 4 {device} devices, and this machine has {_device_count(device)}")
    if (framework, device) == ("torch", "npu") and importlib.util.find_spec("torch_npu") is None:
        pytest.skip("needs torch_npu")
    result()
