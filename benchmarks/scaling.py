"""Planning on large meshes, and the memory of the caches."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, medians, race

BOTH = ("x", "y")
MOVES: dict[str, Callable[[hp.Layout], tuple[hp.Layout, hp.Layout]]] = {
    "all-to-all": lambda mesh: (mesh(BOTH, None), mesh(None, BOTH)),
    "all-gather": lambda mesh: (mesh(BOTH, None), mesh(None, None)),
    "reduce-scatter": lambda mesh: (mesh(None, None).with_partial(BOTH), mesh("x", "y")),
    "transpose": lambda mesh: (mesh("x", "y"), mesh("y", "x")),
    "blocked": lambda mesh: (mesh("x", hp.Blocked("y", groups=3)), mesh(None, BOTH)),
}


def planner(move: str, ranks: int) -> Callable[[], int]:
    """Plans the move for a new shape on each call, down to one rank's counts."""
    source, target = MOVES[move](hp.Layout((64, ranks // 64), BOTH))
    rows = itertools.count(8192)

    def plan() -> int:
        routes = [step.route(7) for step in hp.plan_redistribution(source, target, (next(rows), 12288)).steps]
        return sum(sum(route.send_counts) + sum(route.receive_counts) for route in routes)

    return plan


def resident_after(shapes: range) -> int:
    layout = hp.Layout((RANKS,), ("tp",))
    for number in shapes:
        x = hp.distribute_tensor(np.zeros((number % 400 + 1, number // 400 + 1), np.int8), layout("tp", None))
        x + x
    return int(psutil.Process().memory_info().rss)


def measure() -> Iterator[Result]:
    full, last = resident_after(range(20_000)), resident_after(range(20_000, 100_000))
    detail = f"{full / 2**20:.0f} and {last / 2**20:.0f} MiB resident"
    yield Result.of("memory after 100,000 shapes, to that after 20,000", [last / full], 1.05, detail=detail)
    timings = {move: race({f"{n} ranks": planner(move, n) for n in (512, 4096)}, 9, 1, 0) for move in MOVES}
    slowest = max((each["4096 ranks"] for each in timings.values()), key=np.median)
    yield Result.of("slowest plan on 4,096 ranks, to 50 ms", slowest / 0.05, 1.0)
    for move, each in timings.items():
        yield Result.of(move, each["4096 ranks"] / 0.05, detail=medians(each, "ms"))
    growth = max((each["4096 ranks"] / each["512 ranks"] for each in timings.values()), key=np.median)
    yield Result.of("steepest growth from 512 ranks, to linear", growth / 8, 1.0)
