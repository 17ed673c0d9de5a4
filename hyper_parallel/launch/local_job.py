"""Starts local ranks under MPICH's launcher, and sees that none outlives the job."""

import contextlib
import importlib.util
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from hyper_parallel.base import install_command
from hyper_parallel.launch.settings import MONITORED
from hyper_parallel.transport import mpich_memory
from hyper_parallel.transport.errors import JobFailed, LaunchError

MAX_LOCAL_RANKS = 256
RUNNER = str(Path(__file__).with_name("runner.py"))  # goes before a program that may fail by a bare SystemExit
_LAUNCHER = "mpiexec.gforker"  # MPICH's default mpiexec would listen on every interface
_GRACE = 3.0  # seconds between asking the ranks to end and killing them
_POLL = 0.05


def launch(
    ranks: int,
    arguments: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    stdout: IO[Any] | None = None,
    stderr: IO[Any] | None = None,
) -> None:
    """Run ``python ARGUMENTS...`` as `ranks` MPI processes, with `env` added to their environment.

    Returns when all have succeeded, and raises `JobFailed` when one has not. Either way, none is left running.
    """
    if not 1 <= ranks <= MAX_LOCAL_RANKS:
        raise LaunchError(f"Cannot start {ranks} ranks on this machine. Use a number from 1 to {MAX_LOCAL_RANKS}.")
    launcher = _find_launcher()
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_caught_signals())
        ours, theirs = map(stack.enter_context, socket.socketpair())
        gate, opener = map(stack.enter_context, socket.socketpair())
        streams = [os.dup(default if file is None else file.fileno()) for file, default in ((stdout, 1), (stderr, 2))]
        for stream in streams:
            stack.callback(os.close, stream)
        passed = [theirs.fileno(), gate.fileno(), *streams]
        monitor = [sys.executable, "-I", str(Path(__file__).with_name("rank_monitor.py")), *map(str, passed)]
        log = stack.enter_context(tempfile.TemporaryFile())  # the launcher's own output; the ranks write past it
        job = subprocess.Popen(
            [launcher, "-n", str(ranks), *monitor, sys.executable, *arguments],
            env={**_defaults(ranks), **os.environ, **(env or {})},
            stdout=log,
            stderr=log,
            pass_fds=passed,
            start_new_session=True,
        )
        theirs.close()
        stack.callback(_end, job, ours)
        mpich_memory.unlink_of_launcher(job.pid)
        opener.close()  # which lets the ranks start
        _supervise(job, ours, signals, log)


def _find_launcher() -> str:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    launcher = shutil.which(_LAUNCHER, path=path)
    missing = _LAUNCHER if launcher is None else "mpi4py"
    if launcher is None or importlib.util.find_spec("mpi4py") is None:
        raise LaunchError(f"Starting ranks needs {missing}. Run {install_command('mpi')}.")
    return launcher


def _defaults(ranks: int) -> dict[str, str]:
    """Share the cores, and keep MPI's network layers to shared memory, where they open no port."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shared_memory = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"} if sys.platform == "linux" else {}
    return {"OMP_NUM_THREADS": str(max(cores // ranks, 1)), MONITORED: "1", **shared_memory}


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect the signals that ask this process to end. The ranks are in a session of their own, and get none."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if in_main and signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _supervise(job: "subprocess.Popen[bytes]", reports: socket.socket, signals: list[int], log: IO[bytes]) -> None:
    """Wait for the job, and raise at the first sign that it cannot succeed."""
    while not signals:
        finished = job.poll() is not None
        for line in (_receive(reports) or b"").splitlines():
            rank, status = map(int, line.split())
            if status < 0:
                hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
                raise JobFailed(f"Rank {rank} was killed by {_signal_name(-status)}{hint}.", 128 - status)
            if status > 0:
                raise JobFailed(f"Rank {rank} exited with status {status}.", status)
        if finished and job.returncode:
            log.seek(0)
            said = " ".join(log.read().decode(errors="replace").split())
            raise JobFailed(f"{_LAUNCHER} ended the job with status {job.returncode}. {said}", max(job.returncode, 1))
        if finished:
            return
    raise JobFailed(f"The job was stopped by {_signal_name(signals[0])}.", 128 + signals[0])


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _receive(reports: socket.socket) -> bytes | None:
    """What the monitors have reported within a moment, and None once they have all gone."""
    if not select.select([reports], [], [], _POLL)[0]:
        return b""
    return reports.recv(1 << 16) or None


def _end(job: "subprocess.Popen[bytes]", reports: socket.socket) -> None:
    """End whatever is left of the job's process group, which includes the children of ranks."""
    job.kill()  # it would answer a signal with signals of its own, after a delay
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(job.pid, number)
        deadline = time.monotonic() + _GRACE
        while _receive(reports) is not None and time.monotonic() < deadline:
            pass
    mpich_memory.unlink_of_launcher(job.pid)  # the ranks do it too, but only once they have all started
    job.wait()
