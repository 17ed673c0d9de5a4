"""Which keys each query sees, where that follows from positions alone and so needs no mask."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

_EDGE = 256  # the most queries in a tile that needs a mask


class Tile(NamedTuple):
    """A rectangle of the scores, in global positions. A causal one is a square that is seen up to its diagonal."""

    rows: range
    columns: range
    kind: Literal["full", "causal", "masked"]


class Pattern(NamedTuple):
    """Query ``q`` sees the keys from ``q - before`` to ``q + after`` that lie in its own document."""

    before: int | None = None
    after: int | None = None
    ends: tuple[int, ...] = ()  # of the documents that are packed into the sequence, the last included

    def bounds(self, rows: range, columns: range) -> tuple[np.ndarray, np.ndarray]:
        """Where the visible `columns` of each row start and stop. Neither ever falls from one row to the next."""
        queries = np.arange(rows.start, rows.stop)
        starts = np.full(len(rows), columns.start) if self.before is None else queries - self.before
        stops = np.full(len(rows), columns.stop) if self.after is None else queries + self.after + 1
        if self.ends:
            edges = np.array([0, *self.ends])
            documents = edges.searchsorted(queries, "right")
            starts, stops = np.maximum(starts, edges[documents - 1]), np.minimum(stops, edges[documents])
        return starts.clip(columns.start, columns.stop), stops.clip(columns.start, columns.stop)

    def seen(self, rows: range, columns: range) -> range:
        """The part of `columns` from the first to the last key that any of `rows` sees."""
        if not rows:
            return range(0)
        return range(int(self.bounds(rows[:1], columns)[0][0]), int(self.bounds(rows[-1:], columns)[1][0]))

    def work(self, rows: range, columns: range) -> int:
        """The number of visible scores."""
        starts, stops = self.bounds(rows, columns)
        return int((stops - starts).clip(0).sum())

    def mask(self, tile: Tile) -> np.ndarray:
        starts, stops = self.bounds(tile.rows, tile.columns)
        keys = np.arange(tile.columns.start, tile.columns.stop)
        return (starts[:, None] <= keys) & (keys < stops[:, None])

    def tiles(self, rows: range, columns: range, most: float) -> Iterator[Tile]:
        """Tiles of at most `most` scores that cover all the visible ones. Few of them need a mask."""
        starts, stops = self.bounds(rows, columns)
        seeing = np.flatnonzero(starts < stops)
        if not seeing.size:
            return
        kept = slice(int(seeing[0]), int(seeing[-1]) + 1)
        rows, starts, stops = rows[kept], starts[kept], stops[kept]
        columns = range(int(starts[0]), int(stops[-1]))
        kind, row_cuts, column_cuts = _divided(starts - columns.start, stops - columns.start)
        if kind is not None and len(rows) * len(columns) > most:
            is_tall = len(rows) >= len(columns)
            kind, row_cuts, column_cuts = (None, [len(rows) // 2], []) if is_tall else (None, [], [len(columns) // 2])
        if kind is not None:
            yield Tile(rows, columns, kind)
            return
        for part in itertools.product(_cut(rows, row_cuts), _cut(columns, column_cuts)):
            yield from self.tiles(*part, most)


ALL, CAUSAL = Pattern(), Pattern(after=0)


def for_documents(pattern: Pattern, documents: np.ndarray) -> tuple[Pattern, np.ndarray | None]:
    """`pattern` within documents, given the number of each token's, as (batch, sequence) and ascending.

    It has the ends that all rows share. If they have others, the first key of each query's document comes with it.
    """
    length = documents.shape[1]
    begins = np.diff(documents, prepend=documents[:, :1]) != 0
    pattern = pattern._replace(ends=(*np.flatnonzero(begins.all(0)).tolist(), length))
    if (begins == begins[0]).all():
        return pattern, None
    firsts = np.maximum.accumulate(begins * np.arange(length), 1)
    reach = int((np.arange(length) - firsts).max())
    return pattern._replace(before=reach if pattern.before is None else min(reach, pattern.before)), firsts


def _divided(
    starts: np.ndarray, stops: np.ndarray
) -> tuple[Literal["full", "causal", "masked"] | None, list[int], list[int]]:
    """The kind of a tile with these bounds, or else where to cut its rows and its columns to get simpler ones."""
    height, width = len(starts), int(stops[-1])
    if starts[-1] == 0:
        if stops[0] == width:
            return "full", [], []
        if np.array_equal(stops, np.arange(1, height + 1)):
            return "causal", [], []
        if stops[0] > 1:
            return None, [], [int(stops[0]) - 1]
        if (triangle := int(stops.searchsorted(width)) + 1) < height:
            return None, [triangle], []
    if height <= _EDGE:
        return "masked", [], []
    documents = np.flatnonzero(starts[1:] >= stops[:-1]) + 1
    return None, documents.tolist() if 0 < len(documents) <= height // _EDGE else [height // 2], []


def _cut(span: range, cuts: list[int]) -> list[range]:
    return [span[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(span)])]
