"""Sorts one rank's indices by their owners, without reading the device until all is counted."""

import math
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import Array, dtype_named, framework_of
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Split

INT64 = dtype_named("int64")


class Tally(NamedTuple):
    """The distinct keys among some, in ascending order, which is that of their owners."""

    keys: Array  # one for each row to send
    slots: Array  # for each given key, its place in `keys`
    counts: np.ndarray  # how many of `keys` each owner gets


def is_known(index: Array) -> bool:
    """Whether a route can follow the values of `index`. In a dry run they are missing, or made up."""
    return current_transport().has_peers and framework_of(index).has_values(index)


def workable(index: Array) -> Array:
    """`index` as flat int64, in NumPy unless it lies on a device where its framework can sort it."""
    xp = framework_of(index)
    if is_known(index) and not xp.sorts_on_device(index):
        return xp.to_numpy(index).astype(np.int64, copy=False).reshape(-1)
    return xp.cast(xp.reshape(index, (math.prod(index.shape),)), INT64)


def beside(like: Array, positions: Array) -> Array:
    """The opposite of `workable`: `positions` in the framework and on the device of `like`."""
    return framework_of(like).from_numpy(positions, like) if isinstance(positions, np.ndarray) else positions


def starts_of(split: Split) -> np.ndarray:
    """Where each part would start if the shards lay end to end, and where the last would stop."""
    return np.concatenate([[0], np.cumsum(split.lengths())])


def in_shard_order(split: Split, index: Array) -> Array:
    """Where each index would be if the shards lay end to end. One that is out of range stays as it is."""
    if split.is_contiguous:
        return index
    xp, part, position, stride = framework_of(index), 0, 0, split.size
    for factor in split.factors:
        stride //= factor.size
        bounds = beside(index, np.array(factor.bounds))
        digit = index // stride % factor.size
        own = xp.bucket_of(digit, bounds)
        part = part * (len(factor.bounds) - 1) + own
        position = position * (bounds[own + 1] - bounds[own]) + digit - bounds[own]
    placed = beside(index, starts_of(split))[part] + position
    return index + (placed - index) * ((index >= 0) & (index < split.size))


def numbered(keys: Array) -> Array:
    """Distinct keys that sort as `keys` do in a stable sort. Each, modulo their number, is its own place."""
    return keys * keys.shape[0] + beside(keys, np.arange(keys.shape[0]))


def tallied(keyed: list[tuple[Array, np.ndarray]], checked: Array, size: int) -> tuple[list[Tally], int]:
    """A tally of each array of keys between its owners' bounds, with one read of the device for them all.

    With them comes a flag: zero, or an element of `checked` outside ``range(size)``, plus one unless it is negative.
    """
    xp = framework_of(checked)
    if not checked.shape[0]:
        return [Tally(keys, keys, np.zeros(len(bounds) - 1, np.int64)) for keys, bounds in keyed], 0
    found = [xp.distinct(keys, beside(keys, bounds)) for keys, bounds in keyed]
    extremes = [xp.reshape(checked.min(), (1,)), xp.reshape(checked.max(), (1,))]
    read = xp.to_numpy(xp.concat([*(below for _, _, below in found), *extremes], 0))
    *belows, (low, high) = np.split(read, np.cumsum([len(bounds) for _, bounds in keyed]))
    tallies = [Tally(keys[: below[-1]], slots, np.diff(below)) for (keys, slots, _), below in zip(found, belows)]
    return tallies, int(low) if low < 0 else min(int(high) + 1, 2**63 - 1) if high >= size else 0


def assumed(like: Array, counts: np.ndarray) -> Tally:
    """A tally with these counts for the flat index `like`, whose values are not known."""
    xp = framework_of(like)
    return Tally(xp.full((int(counts.sum()),), 0, like), xp.full(like.shape, 0, like), counts)


def spread(total: int, weights: np.ndarray) -> np.ndarray:
    """`total` in whole parts that follow `weights`."""
    shares = np.cumsum(weights) / max(int(weights.sum()), 1)
    return np.diff(np.ceil(total * shares).astype(np.int64), prepend=0)
