"""One rank's attention, a block of keys at a time and outside autograd. Arrays are (batch, heads, sequence, depth).

Each query keeps its highest score so far, and the sums of its weights and its weighted values relative to that. The
backward pass computes each tile's weights again from the final ones, so it needs nothing of the forward's blocks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hyper_parallel.base import Array, Framework
from hyper_parallel.base.ledger import counted
from hyper_parallel.ops.attention.patterns import Pattern, Tile
from hyper_parallel.ops.rules import finite, widened

_MOST_SCORES = {True: 2**21, False: 2**26}  # held at once, by whether they are on the host
_SMALLEST_TILE = 2**14  # however many heads there are

Noise = Callable[[Tile, Array], Array]
"""What dropout multiplies a tile's weights by, in the type and place of an array."""


class FusedAttention(Protocol):
    """A framework's kernel that also tells each query's log-sum-exp, as ``xp.local.fused_attention``."""

    def takes(self, query: Array, value: Array, masked: bool) -> bool: ...

    def forward(self, operands: Sequence[Array], mask: Array | None, is_causal: bool, scale: float) -> list[Array]:
        """The result, and the log-sum-exp with a last dim of 1. A query that sees nothing gets zeros and -inf."""

    def backward(self, operands: Sequence[Array], mask: Array | None, is_causal: bool, scale: float) -> list[Array]:
        """The three gradients. The operands go on with the whole row's result, its log-sum-exp and its gradient."""


class Totals(NamedTuple):
    """What queries know of the keys so far."""

    peak: Array
    mass: Array
    values: Array


class Queries:
    """The queries that a rank works on, which lie at `spans` of the sequence, with their masks over all keys."""

    def __init__(
        self,
        xp: Framework,
        query: Array,
        masks: Sequence[Array],
        spans: Sequence[range],
        pattern: Pattern,
        scale: float,
        noise: Noise | None,
    ) -> None:
        self._xp, self._query, self._masks, self._spans = xp, query, masks, spans
        self._pattern, self._scale, self._noise = pattern, scale, noise
        self._wide = widened(xp, xp.empty((1,), query))  # an array of the type in which sums are kept

    def zeros(self, shape: Sequence[int]) -> Array:
        return self._xp.full(shape, 0, self._wide)

    def no_totals(self, width: int) -> Totals:
        rows = self._query.shape[:-1]
        peak = self._xp.full((*rows, 1), -math.inf, self._wide)
        return Totals(peak, self.zeros((*rows, 1)), self.zeros((*rows, width)))

    def absorb(self, totals: Totals, block: Sequence[Array], positions: range) -> None:
        """Add a block of keys and values to `totals`."""
        xp, (key, value) = self._xp, block
        for tile, rows, columns, fused in self._tiles(value, positions):
            operands = [xp.read(self._query, rows), xp.read(key, columns), xp.read(value, columns)]
            if fused is None:
                new = self._by_formula(tile, rows, *operands)
            else:
                result, log_mass = fused.forward(operands, *self._fused_masking(tile, rows), self._scale)
                new = Totals(log_mass, 1, widened(xp, result))
            old = Totals(*(xp.read(each, rows) for each in totals))
            peak = xp.local.maximum(old.peak, new.peak)
            old, new = rescaled(xp, old, peak), rescaled(xp, new, peak)
            for total, part in zip(totals, (peak, old.mass + new.mass, old.values + new.values)):
                xp.write(total, rows, part)

    def _by_formula(self, tile: Tile, rows: tuple[slice, ...], query: Array, key: Array, value: Array) -> Totals:
        xp = self._xp
        scores = self._scores(tile, rows, query, key)
        peak = xp.local.amax(scores, (3,), True)
        weights = xp.local.exp(scores - finite(xp, peak))
        kept = weights if self._noise is None else weights * self._noise(tile, weights)
        return Totals(peak, xp.local.sum(weights, (3,), True), self._by_key_heads(kept, widened(xp, value)))

    def differentiate(
        self, totals: Totals, gradient: Array, sums: Sequence[Array | None], block: Sequence[Array], positions: range
    ) -> list[Array]:
        """The gradients of a block of keys and values. Those of the query and the masks are added to `sums`.

        `totals` are the final ones, with the result for `values`.
        """
        xp, (key, value), found = self._xp, block, [self.zeros(x.shape) for x in block]
        for tile, rows, columns, fused in self._tiles(value, positions):
            operands = [xp.read(self._query, rows), xp.read(key, columns), xp.read(value, columns)]
            peak, mass, result, given = (xp.read(each, rows) for each in (*totals, gradient))
            if fused is None:
                parts = self._formula_gradients(tile, rows, operands, Totals(peak, mass, result), given, sums[1:])
            else:
                operands += result, peak + xp.local.log(mass), given
                parts = fused.backward(operands, *self._fused_masking(tile, rows), self._scale)
            for total, where, part in zip((sums[0], *found), (rows, columns, columns), parts):
                add_to(xp, total, where, part)
        return found

    def _formula_gradients(
        self,
        tile: Tile,
        rows: tuple[slice, ...],
        operands: list[Array],
        totals: Totals,
        gradient: Array,
        of_masks: Sequence[Array | None],
    ) -> list[Array]:
        xp = self._xp
        query, key, value, result, gradient = (widened(xp, x) for x in (*operands, totals.values, gradient))
        kept = weights = xp.local.exp(self._scores(tile, rows, query, key) - totals.peak) / totals.mass
        of_weights = self._by_key_heads(gradient, _transposed(xp, value))
        if self._noise is not None:
            noise = self._noise(tile, weights)
            kept, of_weights = weights * noise, of_weights * noise
        of_scores = weights * (of_weights - xp.local.sum(gradient * result, (3,), True))
        for total in [each for each in of_masks if each is not None]:
            broadcast = tuple(dim for dim, size in enumerate(total.shape) if size == 1)
            part = xp.local.sum(of_scores, broadcast, True) if broadcast else of_scores
            add_to(xp, total, _within(total, rows, tile), part)
        of_scores = of_scores * self._scale

        def summed_over_queries(left: Array, right: Array) -> Array:
            left, right = (_grouped(xp, x, key.shape[1]) for x in (left, right))
            return xp.local.matmul(_transposed(xp, left), right)

        of_query = self._by_key_heads(of_scores, key)
        return [of_query, summed_over_queries(of_scores, query), summed_over_queries(kept, gradient)]

    def _tiles(
        self, value: Array, positions: range
    ) -> Iterator[tuple[Tile, tuple[slice, ...], tuple[slice, ...], FusedAttention | None]]:
        """Each tile of a block, its places among the queries and in the block, and the kernel for it if there is one.

        A mask of floats goes by the formula: it may have a gradient, and values so low that a log-sum-exp is lost.
        """
        xp, heads, start = self._xp, math.prod(self._query.shape[:2]), 0
        fused: FusedAttention | None = getattr(xp.local, "fused_attention", None)
        if self._noise is not None or any(xp.dtype(mask).kind == "f" for mask in self._masks):
            fused = None
        plain, masked = (fused if fused and fused.takes(self._query, value, each) else None for each in (False, True))
        few = max(_MOST_SCORES[xp.accelerator(value) is None] // max(heads, 1), _SMALLEST_TILE)
        for span in self._spans if heads else ():
            tiles = list(self._pattern.tiles(span, positions, math.inf if plain and not self._masks else few))
            for tile in tiles if xp.has_values(self._query) else _largest_of_each_kind(tiles):
                rows, columns = place(tile.rows, span.start - start), place(tile.columns, positions.start)
                yield tile, rows, columns, masked if self._masks or tile.kind == "masked" else plain
            start += len(span)

    def _masks_of(self, tile: Tile, rows: tuple[slice, ...], with_pattern: bool) -> list[Array]:
        xp = self._xp
        masks = [self._as_mask(xp.read(mask, _within(mask, rows, tile)), tile) for mask in self._masks]
        return [*masks, xp.from_numpy(self._pattern.mask(tile)[None, None], self._query)] if with_pattern else masks

    def _as_mask(self, part: Array, tile: Tile) -> Array:
        """Integers name the first key that each query sees."""
        if self._xp.dtype(part).kind != "i":
            return part
        return part <= self._xp.from_numpy(np.arange(tile.columns.start, tile.columns.stop), self._query)

    def _fused_masking(self, tile: Tile, rows: tuple[slice, ...]) -> tuple[Array | None, bool]:
        if not self._masks and tile.kind != "masked":
            return None, tile.kind == "causal"
        mask, *others = self._masks_of(tile, rows, tile.kind != "full")
        for other in others:
            mask = self._xp.local.logical_and(mask, other)
        return mask, False

    def _scores(self, tile: Tile, rows: tuple[slice, ...], query: Array, key: Array) -> Array:
        xp = self._xp
        scores = self._by_key_heads(widened(xp, query) * self._scale, _transposed(xp, widened(xp, key)))
        for mask in self._masks_of(tile, rows, tile.kind != "full"):
            scores = xp.keep(mask, scores, -math.inf) if xp.dtype(mask).kind == "b" else scores + widened(xp, mask)
        return scores

    def _by_key_heads(self, left: Array, right: Array) -> Array:
        """The product of each query head's matrix with that of its key head."""
        product = self._xp.local.matmul(_grouped(self._xp, left, right.shape[1]), right)
        return self._xp.reshape(product, (*left.shape[:3], right.shape[3]))


def rescaled(xp: Framework, totals: Totals, peak: Array) -> Totals:
    """The same totals, relative to a peak that is no lower."""
    factor = xp.local.exp(totals.peak - finite(xp, peak))
    return Totals(peak, totals.mass * factor, totals.values * factor)


def finished(xp: Framework, totals: Totals, like: Array) -> Totals:
    """With the result, in the type of `like`, for `values`. A query that saw nothing gets zeros."""
    if not math.prod(totals.values.shape):
        return totals._replace(values=xp.empty(totals.values.shape, like))
    mass = xp.keep(totals.mass != 0, totals.mass, 1)
    return Totals(finite(xp, totals.peak), mass, xp.cast(totals.values / mass, xp.dtype(like)))


def place(positions: range, offset: int) -> tuple[slice, ...]:
    """The index of these positions in an array whose sequence starts at `offset`."""
    return np.s_[:, :, positions.start - offset : positions.stop - offset]


def add_to(xp: Framework, total: Array, where: tuple[slice, ...], part: Array) -> None:
    xp.write(total, where, xp.read(total, where) + widened(xp, part))


def _largest_of_each_kind(tiles: list[Tile]) -> Iterator[Tile]:
    """All that a dry run needs to find the peak of memory. Each counts for the others, which may be thousands."""
    for kind in dict.fromkeys(tile.kind for tile in tiles):
        sizes = {len(tile.rows) * len(tile.columns): tile for tile in tiles if tile.kind == kind}
        total = sum(len(tile.rows) * len(tile.columns) for tile in tiles if tile.kind == kind)
        with counted(total / max(*sizes, 1)):
            yield sizes[max(sizes)]


def _within(mask: Array, rows: tuple[slice, ...], tile: Tile) -> tuple[slice, ...]:
    """The index of a tile in a mask, which may be broadcast."""
    where = *rows, slice(tile.columns.start, tile.columns.stop)
    return tuple(slice(None) if size == 1 else each for each, size in zip(where, mask.shape))


def _grouped(xp: Framework, x: Array, key_heads: int) -> Array:
    """`x` with the rows of the query heads that share a key head end to end."""
    batch, heads, rows, columns = x.shape
    return xp.reshape(x, (batch, key_heads, heads // key_heads * rows, columns))


def _transposed(xp: Framework, x: Array) -> Array:
    return xp.local.permute(x, (0, 1, 3, 2))
