"""Runs a function that needs whole tensors on many of them, each on one rank."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

from hyper_parallel.base import Array
from hyper_parallel.layout import Layout, Split
from hyper_parallel.plan.planner import plan_move
from hyper_parallel.tensor.dtensor import DTensor, wrap
from hyper_parallel.tensor.moves.together import move_together
from hyper_parallel.tensor.strict import Why

ROUND_BYTES = 1 << 28  # of whole tensors on a rank at once, unless a single one is larger


def map_on_owners(
    function: Callable[[Array], Array], tensors: Sequence[DTensor], costs: Sequence[float], why: Why
) -> Iterator[tuple[int, DTensor]]:
    """The place and ``function(whole)`` of each tensor, in its own layout and outside autograd.

    The tensors share a mesh and a type, and have dims and elements. `function` keeps shape and type, and takes a time
    that follows `costs`. A round has two collectives, and its results come before the next one begins.
    """
    xp = tensors[0].spec.xp
    for owners in _rounds(tensors, costs):
        there = {place: _held_by(tensors[place].layout, owner) for place, owner in owners.items()}
        going = [(tensors[place].shards, plan_move(tensors[place].layout, there[place])) for place in owners]
        results = [
            [function(shard) if shard.shape[0] else shard for shard in shards]
            for shards in move_together(xp, going, why)
        ]
        plans = [plan_move(there[place], tensors[place].layout) for place in owners]
        for place, shards in zip(owners, move_together(xp, list(zip(results, plans)), why)):
            yield place, wrap(xp, shards, tensors[place].layout)


def _rounds(tensors: Sequence[DTensor], costs: Sequence[float]) -> Iterator[dict[int, int]]:
    """For each round, its tensors' owners. The dearest tensor goes first, to the rank that has the least to do."""
    idle = [(0.0, 0, owner) for owner in range(tensors[0].layout.mesh.size())]
    ranks, owners = list(idle), dict[int, int]()
    for place in sorted(range(len(tensors)), key=lambda place: -costs[place]):
        nbytes = math.prod(tensors[place].spec.shape) * tensors[place].spec.dtype.itemsize
        if ranks[0][1] and ranks[0][1] + nbytes > ROUND_BYTES:
            yield owners
            ranks, owners = list(idle), {}
        work, held, owners[place] = ranks[0]
        heapq.heapreplace(ranks, (work + costs[place], held + nbytes, owners[place]))
    yield owners


def _held_by(layout: Layout, owner: int) -> Layout:
    """The layout in which the rank at this position has all rows, and the others have none."""
    rows, *others = layout.sizes
    lengths = [rows * (position == owner) for position in range(layout.mesh.size())]
    return Layout.of(layout.mesh, [Split.sized(lengths, layout.mesh.axes), *map(Split.whole, others)])
