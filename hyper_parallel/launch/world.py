"""Chooses the transport that this process uses, when it is first needed."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from hyper_parallel.base import install_command
from hyper_parallel.base.imports import when_imported
from hyper_parallel.launch import settings
from hyper_parallel.launch.accelerate import hide_mpi
from hyper_parallel.launch.faults import FAULTS, time_limit
from hyper_parallel.launch.launchers import Launcher, find_launcher, find_process_group, tell_mindspore
from hyper_parallel.layout import set_process_rank_source
from hyper_parallel.transport.base import Transport
from hyper_parallel.transport.errors import LaunchError
from hyper_parallel.transport.simulated import SimulatedTransport

T = TypeVar("T", bound=Transport | None)


class _Engine(NamedTuple):
    package: str
    module: str
    transport: str


# Each name is also that of the extra which installs the engine.
_ENGINES = {
    "mpi": _Engine("mpi4py", "mpi", "MpiTransport"),
    "torch": _Engine("torch", "torch_distributed", "TorchTransport"),
    "mindspore": _Engine("mindspore", "mindspore_distributed", "MindSporeTransport"),
}
_START_ALLOWANCE = 60.0  # seconds by which ranks may start apart, however short the timeout
_ALONE = SimulatedTransport()  # stands in for as long as nothing says that this process is a rank

_current: Transport | None = None
_choosing = threading.RLock()
_listeners: list[Callable[[], None]] = []


def current_transport() -> Transport:
    return _current or refreshed_transport()


def refreshed_transport() -> Transport:
    """The current transport, after another look for a process group if the process has been alone so far."""
    with _choosing:
        return _switch(_chosen()) if _current is None or _current is _ALONE else _current


def on_transport_change(listener: Callable[[], None]) -> None:
    """Have `listener` called whenever the transport changes, to drop what was cached about the hosted ranks."""
    _listeners.append(listener)


@contextlib.contextmanager
def using_transport(transport: T, keeps_caches: bool = False) -> Iterator[T]:
    """Within this block the whole process uses `transport`. Tensors must not cross the block's border.

    A caller that `keeps_caches` uses only those which tell hosted ranks apart.
    """
    previous = _current
    try:
        yield _switch(transport, keeps_caches)
    finally:
        _switch(previous, keeps_caches)


def _switch(transport: T, keeps_caches: bool = False) -> T:
    global _current
    if transport is not _current:
        _current = transport
        for listener in () if keeps_caches else _listeners:
            listener()
    return transport


def _chosen() -> Transport:
    launcher = find_process_group() or find_launcher()
    forced = settings.forced_transport(("simulated", *_ENGINES))
    name = forced or (launcher.transport if launcher else "simulated")
    if name == "simulated":
        return _ALONE
    by_launcher = launcher and not forced and f"This process was started by {launcher.name}"
    transport = _started(name, by_launcher or f"HYPER_PARALLEL_TRANSPORT is {name}")
    FAULTS.watch(transport.rank)
    if launcher is not None:
        _check_same_job(launcher, transport)
    return transport


def _started(name: str, cause: str) -> Transport:
    engine, limit = _ENGINES[name], settings.timeout() + _START_ALLOWANCE
    try:
        importlib.import_module(engine.package)
        with time_limit(limit):  # importing mpi4py.MPI waits for all ranks
            module = importlib.import_module(f"hyper_parallel.transport.{engine.module}")
    except (ImportError, RuntimeError) as error:  # mpi4py raises the latter when it finds no MPI library
        raise LaunchError(
            f"{cause}, but its engine, {engine.package}, cannot be loaded ({error}). Run "
            f"{install_command(name)}, or set HYPER_PARALLEL_TRANSPORT=simulated to run each "
            "process on its own."
        ) from error
    transport: Transport = getattr(module, engine.transport)(settings.job_settings())
    return transport


def _check_same_job(launcher: Launcher, transport: Transport) -> None:
    if launcher.world_size not in (None, transport.world_size):
        raise LaunchError(
            f"{launcher.name} started {launcher.world_size} ranks, but the {transport.name} transport sees a world "
            f"size of {transport.world_size}. The launcher and the engine do not belong together: use the mpiexec "
            "of the MPI library that mpi4py loads, srun --mpi=pmi2 or --mpi=pmix, or `hyper-parallel run`."
        )


def _watch_from_the_start() -> None:
    """Before it makes a mesh, a rank may fail while the others already wait for it, or may set up `accelerate`."""
    launcher = find_launcher()
    if launcher is not None:
        FAULTS.watch(launcher.rank)
        tell_mindspore(launcher)
        when_imported("accelerate.state", hide_mpi)


set_process_rank_source(lambda: current_transport().rank)
_watch_from_the_start()
