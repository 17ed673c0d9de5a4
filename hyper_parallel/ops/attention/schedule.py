"""Who works on which queries, and when each block of keys travels. This is pure, and the same on all ranks.

Under a causal mask late queries have more to do. Each rank then trades the second half of its queries for that of the
rank at the other end, and reads keys in the same zigzag, so that every step has as much work on all ranks::

    halves      0 1 2 3 4 5 6 7
    held by     a a b b c c d d
    worked by   a d b c c b d a

A block goes straight from its owner to a rank that sees some of it, so no rank receives what its mask hides.
"""

import functools
from typing import NamedTuple

from hyper_parallel.ops.attention.patterns import Pattern

_WORTH_TRADING = 0.9  # the share of the longest rank's work that must be left at most


class Transfer(NamedTuple):
    """Keys at these global positions, between two members of a ring."""

    owner: int
    reader: int
    keys: range


class Schedule(NamedTuple):
    """For the members of one ring."""

    keys: tuple[range, ...]  # that each holds
    queries: list[list[range]]  # that each works on, in its local order
    steps: list[list[Transfer]]  # equally many for all rings of one size

    @property
    def traded(self) -> int:
        """The queries that other members than their holders work on."""
        last = len(self.queries) - 1
        return sum(len(own[-1]) for i, own in enumerate(self.queries) if len(own) > 1 and 2 * i != last)


def halves(span: range) -> tuple[range, range]:
    middle = (len(span) + 1) // 2
    return span[:middle], span[middle:]


def _zigzag(spans: tuple[range, ...], member: int) -> list[tuple[int, range]]:
    """The two halves that belong together, each with its holder."""
    partner = len(spans) - 1 - member
    return [(member, halves(spans[member])[0]), (partner, halves(spans[partner])[1])]


@functools.lru_cache(maxsize=256)
def is_worth_trading(rings: tuple[tuple[range, ...], ...], length: int, pattern: Pattern) -> bool:
    """Whether the zigzag shortens the longest work. `rings` has the queries of each member of each ring."""

    def work(spans: list[range]) -> int:
        return sum(pattern.work(span, range(length)) for span in spans)

    plain = max(work([span]) for ring in rings for span in ring)
    traded = max(work([span for _, span in _zigzag(ring, i)]) for ring in rings for i in range(len(ring)))
    return traded < _WORTH_TRADING * plain


@functools.lru_cache(maxsize=256)
def schedule_of(queries: tuple[range, ...], keys: tuple[range, ...], pattern: Pattern, zigzag: bool) -> Schedule:
    """For members that hold these queries and keys. Each begins with its own keys, which are in no step."""
    members, everything = range(len(keys)), range(keys[0].start, keys[-1].stop)
    blocks = [_zigzag(keys, i) if zigzag else [(i, keys[i])] for i in members]
    worked = [[span for _, span in _zigzag(queries, i)] if zigzag else [queries[i]] for i in members]
    seen = [[pattern.seen(span, everything) for span in own] for own in worked]
    steps = [
        [
            Transfer(owner, reader, needed)
            for reader in members
            for owner, block in blocks[reader - step]
            if owner != reader and (needed := _needed(block, seen[reader]))
        ]
        for step in members
    ]
    return Schedule(keys, worked, steps)


def _needed(block: range, seen: list[range]) -> range:
    parts = [part for each in seen if (part := range(max(block.start, each.start), min(block.stop, each.stop)))]
    return range(min(part.start for part in parts), max(part.stop for part in parts)) if parts else range(0)
