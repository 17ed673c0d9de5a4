"""Three moves of a square float32 matrix, from 4 KiB to 64 MiB."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed.tensor as dt

import hyper_parallel as hp
from benchmarks.harness import ENGINES, RANKS, Result, Timings, check_agreement, geometric_mean, medians, meshes, race
from hyper_parallel.base.display import readable_bytes

SIDES = (32, 128, 512, 2048, 4096)
MOVES = {
    "shard to shard": lambda api: (api.Shard(0), api.Shard(1)),
    "shard to replica": lambda api: (api.Shard(0), api.Replicate()),
    "pending to shard": lambda api: (api.Partial(), api.Shard(0)),
}


def timed(move: str, side: int) -> Timings:
    ours, theirs = MESHES
    torch.manual_seed(0)
    whole = torch.randn(side, side)
    (source, target), (their_source, their_target) = MOVES[move](hp), MOVES[move](dt)
    local = whole / RANKS if source.is_partial() else whole.chunk(RANKS)[ours.get_local_rank()].clone()
    x = hp.DTensor.from_local(local, ours, [source], shape=whole.shape)
    their_x = dt.DTensor.from_local(local, theirs, [their_source], run_check=False)
    calls = {"DTensor": lambda: their_x.redistribute(theirs, [their_target])}
    calls |= {engine: lambda: x.redistribute(ours, [target]) for engine in ENGINES}
    check_agreement(calls, whole)
    return race(calls, 9, int(np.clip(2**22 // side**2, 2, 60)), warm_up=1)


def measure() -> Iterator[Result]:
    timings = {f"{move}, {readable_bytes(4 * side**2)}": timed(move, side) for move in MOVES for side in SIDES}
    ratios = {engine: [each[engine] / each["DTensor"] for each in timings.values()] for engine in ENGINES}
    yield Result.of("redistribution on gloo, to DTensor's", geometric_mean(ratios["gloo"]), 0.8)
    for (name, each), ratio in zip(timings.items(), ratios["gloo"]):
        yield Result.of(name, ratio, detail=medians(each, "ms"))
    yield Result.of("the worst of those moves", max(ratios["gloo"], key=np.median), 1.0)
    yield Result.of("redistribution on MPI, to DTensor's on gloo", geometric_mean(ratios["MPI"]), 0.5)


MESHES = meshes()
