"""4,096 rows from a row-sharded table of 1,000,000 x 64, summed to a replicated result."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor as dt
import torch.nn.functional as F

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, check_agreement, medians, meshes, race

ROWS = 1_000_000
LOOKUPS: dict[str, Callable[..., Any]] = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index select": lambda table, index: table.index_select(0, index),
}


def by_hand(lookup: Callable[..., Any], shard: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    local = index - dist.get_rank() * len(shard)
    elsewhere = (local < 0) | (local >= len(shard))
    rows = lookup(shard, local.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere[:, None], 0)
    dist.all_reduce(rows)
    return rows


def measure() -> Iterator[Result]:
    ours, theirs = meshes()
    torch.manual_seed(0)
    whole, index = torch.randn(ROWS, 64), torch.randint(ROWS, (4096,))
    shard = whole.chunk(RANKS)[dist.get_rank()]
    table = hp.DTensor.from_local(shard, ours, [hp.Shard(0)], shape=whole.shape)
    their_table, their_index = dt.DTensor.from_local(shard, theirs, [dt.Shard(0)]), dt.DTensor.from_local(index, theirs)
    for name, lookup in LOOKUPS.items():
        calls = {
            "DTensor": lambda f=lookup: f(their_table, their_index).redistribute(theirs, [dt.Replicate()]),
            "by hand": lambda f=lookup: by_hand(f, shard, index),
            "ours on gloo": lambda f=lookup: f(table, index).redistribute(ours, [hp.Replicate()]),
        }
        check_agreement(calls, lookup(whole, index), 0)
        for rival, measure, target in (("DTensor", "DTensor's", 1.0), ("by hand", "a masked lookup by hand", 1.15)):
            slow = (name, rival) == ("index select", "DTensor")  # it moves the table
            timings = race({each: calls[each] for each in (rival, "ours on gloo")}, *((3, 1) if slow else (15, 40)))
            ratios = timings["ours on gloo"] / timings[rival]
            yield Result.of(f"{name}, to {measure}", ratios, target, detail=medians(timings, "ms"))
