"""Computing across sharded dims: each rank summarises its part of every row, and the summaries are merged."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import Array, DType, Framework, Kernel, dtype_named
from hyper_parallel.dispatch import on_shards
from hyper_parallel.dispatch.executor import is_elsewhere, result_elsewhere
from hyper_parallel.layout import Layout, Split, count
from hyper_parallel.ops.rules.factor import padded
from hyper_parallel.tensor import DTensor, Why, hosted, is_strict, moved, refuse, wrap

INT64, FLOAT32 = dtype_named("int64"), dtype_named("float32")

# The surplus elements that a rank may receive to save the latency of a second collective.
_WORTH_A_COLLECTIVE = 1 << 15


class Span:
    """Some dims of a layout. A row is all the elements that differ only along them."""

    def __init__(self, layout: Layout, dims: tuple[int, ...]) -> None:
        self.layout, self.dims = layout, dims
        self.axes = tuple(axis for dim in dims for axis in layout.dim_axes[dim])
        self.parts = count(self.axes)
        self.size = math.prod(layout.sizes[dim] for dim in dims)
        self.rows = layout.with_dims(dict.fromkeys(dims, Split.whole(1)))
        self.squeezed = layout.with_splits(split for dim, split in enumerate(layout.splits) if dim not in dims)
        self._stacks: dict[int, tuple[Layout, Layout, Layout]] = {}

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """How many elements of a row each part holds."""
        lengths = [self.layout.splits[dim].lengths() for dim in self.dims]
        return functools.reduce(np.multiply.outer, lengths, np.ones(1, np.int64)).ravel()

    def is_empty_here(self) -> bool:
        """Whether the running rank holds nothing of any row."""
        return not self.lengths[self.layout.mesh.part(self.axes)]

    def shaped(self, rows: DTensor, keepdim: bool) -> DTensor:
        """A value for each row, with or without the dims of size 1."""
        return rows if keepdim else viewed(rows, self.squeezed)

    def why(self, name: str) -> Why:
        """The cause of a collective across these dims. Raises under `hp.strict`, in terms of the user's tensor."""
        reason = f"{name} combines the ranks' parts of dims {list(self.dims)} of {self.layout}"
        if self.parts > 1 and is_strict():
            raise refuse(reason, "Make those dims whole first")
        return Why(name, reason)

    def combine(
        self,
        name: str,
        args: Sequence[Any],
        summarise: Kernel,
        neutral: Sequence[float],
        merge: Kernel,
        results: int = 1,
    ) -> list[DTensor]:
        """Values for each row, in the layout `rows`, for the price of one small collective.

        Args:
            summarise: turns a rank's shards of `args` into statistics of one type, each with a value for every row.
            neutral: each statistic's value on a rank that holds nothing of the rows.
            merge: takes each statistic with those of all parts along a new dim 0, and returns `results` tensors.
        """
        xp, why, width = args[0].spec.xp, self.why(name), len(neutral)
        apart, together, merged = self._stacks.get(width) or self._stacks.setdefault(width, self._stacked(width))

        def pack(*shards: Array) -> Array:
            statistics = summarise(*shards)
            if self.is_empty_here():
                statistics = [xp.keep(False, each, value) for each, value in zip(statistics, neutral)]
            return xp.concat([xp.reshape(each, (1, 1, *each.shape)) for each in statistics], 1)

        def unpack(stack: Array) -> Any:
            columns = [xp.read(stack, (slice(0, self.parts), slice(i, i + 1))) for i in range(width)]
            return merge(*(xp.reshape(column, (self.parts, *stack.shape[2:])) for column in columns))

        stack = moved(on_filled(name, pack, args, [apart]), together, why)
        return [moved(each, self.rows, why) for each in on_filled(name, unpack, [stack], [merged] * results)]

    def _stacked(self, width: int) -> tuple[Layout, Layout, Layout]:
        """The layouts of the summaries before and after they travel, and of what is merged from them.

        Every rank merges all its rows if they are few. Otherwise each merges a share, and they exchange the results.
        """
        merged = self.rows
        if (self.parts - 2) * width * int(merged.local_sizes().max()) > _WORTH_A_COLLECTIVE:
            longest = max(range(merged.ndim), key=lambda dim: merged.splits[dim].lengths().max())
            merged = merged.with_dims({longest: merged.splits[longest].subdivided(self.axes)})
        apart = self.rows.with_splits((Split.chunked(self.parts, self.axes), Split.whole(width), *self.rows.splits))
        return apart, merged.with_splits((Split.whole(self.parts), Split.whole(width), *merged.splits)), merged


span_of = functools.lru_cache(1024)(Span)


def on_filled(name: str, kernel: Kernel, args: Sequence[Any], layouts: Sequence[Layout], fill: str = "sum") -> Any:
    """`on_shards` for a kernel that never sees an empty shard: one is padded with the identity of `fill`."""
    xp = args[0].spec.xp

    def run(*shards: Array) -> Any:
        if all(shard is None or all(shard.shape) for shard in shards):
            return kernel(*shards)
        return padded(xp, kernel, fill, [layout.local_shape() for layout in layouts])(*shards)

    with np.errstate(all="ignore"):  # intermediate values may overflow where the result does not
        return on_shards(name, run, args, layouts)


def viewed(x: DTensor, layout: Layout) -> DTensor:
    """An intermediate value in a layout of another shape, in which every rank holds the same elements in order."""
    if is_elsewhere(layout.mesh):
        return result_elsewhere([x], layout)
    xp, ranks = x.spec.xp, hosted(layout.mesh)
    return wrap(xp, [xp.reshape(shard, layout.local_shape(rank)) for shard, rank in zip(x.shards, ranks)], layout)


def is_half(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.itemsize < 4


def widened(xp: Framework, x: Array) -> Array:
    """`x` in the type that one device accumulates it in."""
    return xp.cast(x, FLOAT32) if is_half(xp.dtype(x)) else x


def finite(xp: Framework, x: Array) -> Array:
    """`x` as a shift that cancels out: zero where it is not finite."""
    return xp.keep(xp.local.isfinite(x), x, 0)


def skips_nan(xp: Framework, x: Array) -> bool:
    """Whether the kernels for `x` pass over a NaN unless it comes first in its row, as MindSpore's do on a CPU."""
    return hasattr(xp.local, "skips_nan") and xp.dtype(x).kind == "f" and xp.local.skips_nan(x)
