"""Where the operands of attention lie while keys stay split by sequence, and which such way moves the fewest bytes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hyper_parallel.base import cached_property
from hyper_parallel.layout import Axis, Layout, Split, clash, count
from hyper_parallel.layout.split import Factor
from hyper_parallel.ops.attention.patterns import ALL, Pattern
from hyper_parallel.ops.attention.rule import key_heads_for
from hyper_parallel.ops.attention.schedule import Schedule, is_worth_trading, schedule_of
from hyper_parallel.plan.planner import plan_move, settling_cost
from hyper_parallel.tensor import TensorSpec


@dataclass(frozen=True)
class Rings:
    """The layouts of query, key, value and masks, each as (batch, heads, sequence, depth).

    Along the axes that split both sequences, ranks form rings and keys travel. Along those that split the keys alone,
    as in decoding, keys stay and the ranks merge their totals.
    """

    layouts: tuple[Layout, ...]
    pattern: Pattern

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """Those of a ring."""
        query, key = self.layouts[:2]
        return tuple(axis for axis in key.splits[2].axes if clash(axis, query.splits[2].axes))

    @cached_property
    def merged_axes(self) -> tuple[Axis, ...]:
        return () if self.axes else self.layouts[1].splits[2].axes

    @cached_property
    def result(self) -> Layout:
        return self.layouts[0].with_dims({3: self.layouts[2].splits[3]})

    @cached_property
    def zigzag(self) -> bool:
        queries = tuple(dict.fromkeys(self._spans(0, rank) for rank in self._firsts))
        return bool(self.axes) and is_worth_trading(queries, self.layouts[1].sizes[2], self.pattern)

    def schedule(self, rank: int) -> Schedule:
        return schedule_of(self._spans(0, rank), self._spans(1, rank), self.pattern, self.zigzag)

    def key_heads(self, rank: int) -> slice | np.ndarray:
        """Those of its own that the query heads of `rank` use."""
        query, key = self.layouts[:2]
        used = query.local_indices(1, rank) // (query.sizes[1] // key.sizes[1])
        return key_heads_for(key.local_indices(1, rank).searchsorted(used))

    @cached_property
    def step_elements(self) -> list[int]:
        """Those of the keys and values that all ranks receive in each step."""
        _, key, value, *_ = self.layouts
        totals = np.zeros(count(self.axes), np.int64)
        for rank in self._firsts:
            heads = len(np.arange(key.sizes[1])[self.key_heads(rank)])
            lengths = np.array([sum(len(each.keys) for each in step) for step in self.schedule(rank).steps])
            totals += lengths * key.local_shape(rank)[0] * heads * (key.sizes[3] + value.sizes[3])
        return list(map(int, totals))

    def traded_elements(self, layout: Layout) -> int:
        """What the zigzag moves of a tensor whose rows lie as the queries do."""
        shapes = {rank: layout.local_shape(rank) for rank in self._firsts}
        return sum(self.schedule(rank).traded * math.prod(shape[:2]) * shape[3] for rank, shape in shapes.items())

    @cached_property
    def elements(self) -> int:
        """About what the forward pass moves once the operands lie so."""
        traded = sum(map(self.traded_elements, (self.layouts[0], self.result))) if self.zigzag else 0
        pending = self.result.with_pending((axis, "sum") for axis in self.merged_axes)
        return sum(self.step_elements) + traded + settling_cost(pending, self.merged_axes)

    @cached_property
    def _firsts(self) -> list[int]:
        """One rank of each ring."""
        mesh = self.result.mesh
        return [mesh.rank_list[offset] for offset in mesh.offsets(mesh.other_axes(self.axes))]

    def _spans(self, operand: int, rank: int) -> tuple[range, ...]:
        """The positions that each member of the ring of `rank` holds."""
        layout = self.layouts[operand]
        members = layout.mesh.group(self.axes, rank)
        return tuple(layout.splits[2].ranges(layout.part(2, member))[0] for member in members)


@functools.lru_cache(maxsize=256)
def cheapest_rings(specs: tuple[TensorSpec, ...], pattern: Pattern, final: Split | None) -> Rings:
    """For operands of one mesh. The result will go on to the sequence split `final`, if there is one."""

    def price(rings: Rings) -> tuple[int, int]:
        moved = _bytes_to(rings.layouts, specs)
        back = plan_move(rings.result, with_sequence(rings.result, final, specs[0].layout)).elements
        return moved + (rings.elements + back) * specs[0].dtype.itemsize, count(rings.layouts[1].splits[2].axes)

    layouts = [spec.layout for spec in specs]
    return min((Rings(each, pattern) for each in dict.fromkeys(_candidates(layouts))), key=price)


@functools.lru_cache(maxsize=256)
def with_whole_sequences(specs: tuple[TensorSpec, ...]) -> Rings:
    """The cheapest layouts of a query, key and value in which only batch and heads are split."""
    query, key, _ = layouts = [spec.layout for spec in specs]
    batch, sequence = query.splits[0], query.splits[2].axes

    def placed(x: Layout, heads: Split) -> Layout:
        rows = batch if x.sizes[0] == batch.size else Split.whole(1)
        return Layout.of(x.mesh, (rows, heads, *map(Split.whole, x.sizes[2:])))

    candidates = [
        tuple(map(placed, layouts, (heads, key_heads, key_heads)))
        for traded in (sequence, ())
        for heads, key_heads in _head_splits(query, key, (*sequence, *batch.axes), traded)
    ]
    return Rings(min(candidates, key=lambda each: _bytes_to(each, specs)), ALL)


def _bytes_to(layouts: Sequence[Layout], specs: Sequence[TensorSpec]) -> int:
    return sum(plan_move(spec.layout, layout).elements * spec.dtype.itemsize for spec, layout in zip(specs, layouts))


def with_sequence(result: Layout, final: Split | None, query: Layout) -> Layout:
    """The layout in which a result is handed on: as its query lay, unless it has the wanted split of the sequence."""
    if final is None or result.splits[2] == final:
        return result
    return Layout.of(result.mesh, (*query.splits[:3], result.splits[3]))


def _candidates(layouts: Sequence[Layout]) -> Iterator[tuple[Layout, ...]]:
    """Each axis of the keys' sequence either stays there or is traded for heads."""
    query, key, value, *masks = layouts
    axes, mesh = key.splits[2].axes, query.mesh
    tradings = (each for size in range(len(axes) + 1) for each in itertools.combinations(axes, size))
    for traded, anchor in itertools.product(tradings, (query, key)):
        batch, keys = anchor.splits[0].without(axes), _contiguous(key.splits[2].without(traded))
        for heads, key_heads in _head_splits(query, key, (*axes, *batch.axes), traded):
            rest = _contiguous(query.splits[2].without((*traded, *batch.axes, *heads.axes)))
            apart = _contiguous(rest.without(keys.axes))
            in_ring = rest if set(keys.axes) <= set(rest.axes) else apart.subdivided(keys.axes)
            for queries in (in_ring, apart):
                scores = batch, heads, queries, Split.whole(key.sizes[2])
                yield (
                    Layout.of(mesh, (batch, heads, queries, Split.whole(query.sizes[3]))),
                    *(Layout.of(mesh, (batch, key_heads, keys, Split.whole(x.sizes[3]))) for x in (key, value)),
                    *(Layout.of(mesh, map(_broadcast, scores, mask.sizes)) for mask in masks),
                )


def _head_splits(
    query: Layout, key: Layout, taken: Sequence[Axis], traded: Sequence[Axis]
) -> Iterator[tuple[Split, Split]]:
    """Splits of the query's and the key's heads. A trade must leave no rank without a head."""
    own, count_of_keys = query.splits[1].without(taken), key.sizes[1]
    width = query.sizes[1] // count_of_keys
    if not traded:
        yield own, Split.whole(count_of_keys)
        if _serves(key_heads := key.splits[1].without(taken), own, width):
            yield own, key_heads
    for split in (key.splits[1].without(taken), own if width == 1 else Split.whole(count_of_keys).subdivided(own.axes)):
        split = split.subdivided(traded)
        if not traded or split.lengths().all():
            yield Split.of((*split.factors, Factor((), (0, width)))), split


def _serves(key_heads: Split, heads: Split, width: int) -> bool:
    """Whether the query heads are cut as their key heads are, and perhaps further."""
    within = Split.chunked(width, [digit for axis in heads.axes for digit in axis.minus(key_heads.axes)])
    return heads == Split.of(key_heads.factors + within.factors)


def _contiguous(split: Split) -> Split:
    return split if split.is_contiguous else Split.chunked(split.size, split.axes)


def _broadcast(split: Split, size: int) -> Split:
    return split if size > 1 else Split.whole(1)
