"""How one tensor dim is divided, and so which of its indices each rank holds."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.layout.axis import Axis, clash, count, joined


class Factor(NamedTuple):
    """One digit of a dim's index. Part ``i`` over `axes` holds the values from ``bounds[i]`` to ``bounds[i + 1]``."""

    axes: tuple[Axis, ...]
    bounds: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.bounds[-1]

    def subdivided(self, axes: Sequence[Axis]) -> "Factor":
        """Each part cut further, as `torch.chunk` does, along one axis after another."""
        bounds = self.bounds
        for axis in axes:
            cuts: list[int] = []
            for start, stop in itertools.pairwise(bounds):
                filled = range(start, stop, -((start - stop) // axis.size) or 1)
                cuts += (*filled, *[stop] * (axis.size - len(filled)))
            bounds = (*cuts, self.size)
        return Factor(joined((*self.axes, *axes)), bounds)

    def without(self, dropped: Sequence[Axis]) -> "Factor":
        """The factor with `dropped` unsharded. The bounds of the axes that are major to them survive."""
        first = next((i for i, axis in enumerate(self.axes) if clash(axis, dropped)), len(self.axes))
        coarse = Factor(self.axes[:first], self.bounds[:: count(self.axes[first:])])
        return coarse.subdivided([axis for axis in self.axes[first:] if not clash(axis, dropped)])


class Split(NamedTuple):
    """A dim as a row-major product of factors. A rank holds the product of its ranges, in ascending order.

    Fused QKV weights of width 12 over two ranks have a whole factor of 3 and a factor of 4 cut at (0, 2, 4):
    rank 0 holds 0-1, 4-5 and 8-9. Build splits through the class methods, which keep them canonical.
    """

    factors: tuple[Factor, ...]

    @classmethod
    def whole(cls, size: int) -> "Split":
        return cls((Factor((), (0, size)),))

    @classmethod
    def chunked(cls, size: int, axes: Sequence[Axis]) -> "Split":
        """The default split."""
        return cls((Factor((), (0, size)).subdivided(axes),))

    @classmethod
    def sized(cls, lengths: Iterable[int], axes: Sequence[Axis]) -> "Split":
        """Contiguous parts of the given lengths."""
        return cls((Factor(joined(axes), (0, *itertools.accumulate(lengths))),))

    @classmethod
    def of(cls, factors: Iterable[Factor]) -> "Split":
        """The product of `factors`, with neighbours merged wherever every part stays one range."""
        merged = [Factor((), (0, 1))]
        for factor in factors:
            both = _merged(merged[-1], factor)
            merged[-1:] = [both] if both else [merged[-1], factor]
        split = cls(tuple(merged))
        return split if split.size else cls.chunked(0, split.axes)

    @property
    def size(self) -> int:
        factors = self.factors
        return factors[0].bounds[-1] if len(factors) == 1 else math.prod(factor.size for factor in factors)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that cut this dim, major first. A part is a coordinate over them."""
        factors = self.factors
        return factors[0].axes if len(factors) == 1 else tuple(axis for factor in factors for axis in factor.axes)

    @property
    def is_contiguous(self) -> bool:
        """Whether each part is a single range, and the parts follow each other in order."""
        return len(self.factors) == 1

    @property
    def is_default(self) -> bool:
        return all(axis.is_whole for axis in self.axes) and self == Split.chunked(self.size, self.axes)

    def ranges(self, part: int) -> list[range]:
        """The range of each factor that `part` holds. Every other answer about ownership derives from this one."""
        ranges = []
        for factor in reversed(self.factors):
            part, i = divmod(part, len(factor.bounds) - 1)
            ranges.append(range(factor.bounds[i], factor.bounds[i + 1]))
        return ranges[::-1]

    def length(self, part: int) -> int:
        return math.prod(map(len, self.ranges(part)))

    def indices(self, part: int) -> np.ndarray:
        """The global indices that `part` holds, in local order."""
        indices = np.zeros(1, np.int64)
        for factor, held in zip(self.factors, self.ranges(part)):
            indices = np.add.outer(indices * factor.size, np.arange(held.start, held.stop)).ravel()
        return indices

    def lengths(self) -> np.ndarray:
        """`length` for every part."""
        return _lengths(self)

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The dim as consecutive non-empty runs: where each starts, and the part that holds it."""
        *outer, last = self.factors
        owners = np.zeros(1, np.int64)
        for factor in outer:
            lengths = np.diff(factor.bounds)
            owners = np.add.outer(owners * len(lengths), np.repeat(np.arange(len(lengths)), lengths)).ravel()
        bounds = np.array(last.bounds)
        filled = np.flatnonzero(bounds[1:] > bounds[:-1])
        starts = np.add.outer(np.arange(len(owners)) * last.size, bounds[filled])
        return starts.ravel(), np.add.outer(owners * (len(bounds) - 1), filled).ravel()

    def subdivided(self, axes: Sequence[Axis]) -> "Split":
        """Each part cut further along `axes`."""
        return Split.of((*self.factors[:-1], self.factors[-1].subdivided(axes))) if axes else self

    def without(self, dropped: Sequence[Axis]) -> "Split":
        """The split with `dropped` unsharded."""
        return Split.of(factor.without(dropped) for factor in self.factors)

    def __str__(self) -> str:
        texts = []
        for factor in self.factors:
            text = f"{factor.size}@{'+'.join(map(str, factor.axes))}" if factor.axes else str(factor.size)
            if factor != Factor((), (0, factor.size)).subdivided(factor.axes):
                text += f"({','.join(str(stop - start) for start, stop in itertools.pairwise(factor.bounds))})"
            texts.append(text)
        return "*".join(texts)


@functools.lru_cache(512)
def _lengths(split: Split) -> np.ndarray:
    lengths = np.ones(1, np.int64)
    for factor in split.factors:
        lengths = np.multiply.outer(lengths, np.diff(factor.bounds)).ravel()
    lengths.flags.writeable = False
    return lengths


def _merged(major: Factor, minor: Factor) -> Factor | None:
    """The two factors as one, if every rank's share of their product is a single range."""
    axes, size = joined(major.axes + minor.axes), minor.size
    if len(minor.bounds) == 2:
        return Factor(axes, tuple(bound * size for bound in major.bounds))
    spans = list(itertools.pairwise(major.bounds))
    if any(stop - start > 1 for start, stop in spans):
        return None
    cuts = [start * size + bound * (stop - start) for start, stop in spans for bound in minor.bounds[:-1]]
    return Factor(axes, (*cuts, major.size * size))
