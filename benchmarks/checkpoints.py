"""How saving and loading grow with the number of tensors, and how long a save in the background holds training up."""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, medians, race, world

LAYOUT = hp.Layout((RANKS,), ("tp",))
FEW, MANY = 300, 3000


def model_of(layers: int, width: int) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(width, width, bias=False) for _ in range(layers))
    return hp.shard_module(model, LAYOUT, {"*.weight": ("tp", None)})


def pause(model: torch.nn.Module, folder: Path, wait: bool) -> float:
    """The seconds until `hp.save` returns on the slower rank."""
    world().Barrier()
    start = time.perf_counter()
    pending = hp.save(model, folder, wait=wait)
    seconds = time.perf_counter() - start
    if pending is not None:
        pending.wait()
    return float(max(world().allgather(seconds)))


def measure() -> Iterator[Result]:
    folder, models = Path(os.environ["BENCH_FOLDER"]), {count: model_of(count, 8) for count in (FEW, MANY)}
    for verb, call in (("saving", hp.save), ("loading", hp.load)):
        contestants = {f"{n} tensors": functools.partial(call, each, folder / str(n)) for n, each in models.items()}
        timings = race(contestants, 5, 1, 0)
        ratios = timings[f"{MANY} tensors"] / timings[f"{FEW} tensors"]
        yield Result.of(f"{verb} {MANY:,} tensors, to {FEW}", ratios, 12, detail=medians(timings, "ms"))
    large = model_of(8, 2048)
    background, blocking = np.array(
        [[pause(large, folder / "large", wait) for wait in (False, True)] for _ in range(3)]
    ).T
    detail = medians({"wait=False": background, "blocking": blocking}, "ms")
    yield Result.of("pause for saving 128 MiB in the background, to blocking", background / blocking, detail=detail)
