"""Times contestants in turn within one run, on two ranks that have both MPI and gloo."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import hyper_parallel as hp
from hyper_parallel.launch.world import current_transport, using_transport
from hyper_parallel.transport.base import Transport

RANKS = 2
ENGINES = ("gloo", "MPI")
Timings = dict[str, np.ndarray]


@dataclass
class Result:
    """A ratio over all rounds: its median and its quartiles, and the bound that it should keep."""

    measure: str
    ratio: float
    low: float
    high: float
    target: float | None = None
    at_least: bool = False
    detail: str = ""

    @classmethod
    def of(cls, measure: str, ratios: Any, target: float | None = None, **more: Any) -> "Result":
        low, ratio, high = np.percentile(ratios, [25, 50, 75]).tolist()
        return cls(measure, ratio, low, high, target, **more)

    @property
    def is_met(self) -> bool:
        return self.target is None or (self.ratio >= self.target if self.at_least else self.ratio <= self.target)


@functools.cache
def _transports() -> dict[str, Transport]:
    """Our transports. The gloo one uses the process group that DTensor uses too."""
    import torch
    import torch.distributed as dist

    from hyper_parallel.transport.torch_distributed import TorchTransport

    mpi = current_transport()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("gloo", f"file://{os.environ['BENCH_FOLDER']}/store", rank=mpi.rank, world_size=RANKS)
    return {"MPI": mpi, "gloo": TorchTransport(mpi.settings)}


def meshes() -> tuple[hp.DeviceMesh, Any]:
    """The two ranks as our mesh, and as DTensor's."""
    from torch.distributed.device_mesh import init_device_mesh

    _transports()
    return hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",)), init_device_mesh("cpu", (RANKS,))


@contextlib.contextmanager
def engine_of(name: str) -> Iterator[None]:
    """Our collectives go over gloo for a contestant with that word in its name, and over MPI otherwise.

    Both host the same rank, so the dispatcher's caches stay warm, as they do in a job.
    """
    with using_transport(_transports()["gloo"], keeps_caches=True) if "gloo" in name else contextlib.nullcontext():
        yield


def world() -> Any:
    from mpi4py import MPI

    return MPI.COMM_WORLD


def race(contestants: Mapping[str, Callable[[], Any]], rounds: int, calls: int, warm_up: int = 2) -> Timings:
    """For each contestant and round, the seconds that a call takes on the slower rank. The order rotates."""
    names = list(contestants)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            call = contestants[name]
            with engine_of(name):
                for _ in range(warm_up):
                    call()
                world().Barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    call()
                elapsed = time.perf_counter() - start
            seconds[name].append(max(world().allgather(elapsed)) / calls)
    return {name: np.array(times) for name, times in seconds.items()}


def check_agreement(contestants: Mapping[str, Callable[[], Any]], expected: Any, tolerance: float = 1e-4) -> None:
    """Raise unless every contestant computes `expected`."""
    import torch

    for name, call in contestants.items():
        with engine_of(name):
            result = call()
            whole = result.full_tensor() if hasattr(result, "full_tensor") else result
        torch.testing.assert_close(
            whole, expected, rtol=tolerance, atol=tolerance, msg=f"{name} computes another result"
        )


def geometric_mean(ratios: list[np.ndarray]) -> np.ndarray:
    return np.exp(np.log(ratios).mean(0))


def medians(timings: Timings, unit: str) -> str:
    scale = {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
    return (
        ", ".join(f"{name} {np.median(times) * scale:.{1 if unit == 'µs' else 2}f}" for name, times in timings.items())
        + f" {unit}"
    )
