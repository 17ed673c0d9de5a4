"""Boxes of a tensor's elements: what a shard or a stored chunk holds, what two have in common, and its checksum."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import Index
from hyper_parallel.layout import Layout
from hyper_parallel.plan.overlap import as_slice

Digit = tuple[int, int, int]
"""``(size, start, stop)``: one digit of a dim's index, and the range of its values that a box holds."""

Box = tuple[tuple[Digit, ...], ...]
"""The digits of each dim, major first. A plain slice of a dim is a single digit."""

Indices = range | np.ndarray

MODULUS = 2**64
_BLOCK = 1 << 17  # elements summed at once


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(((size, 0, size),) for size in shape)


@functools.lru_cache(maxsize=1024)  # a model has many tensors, in few layouts
def box_of(layout: Layout, rank: int) -> Box:
    """What `rank` holds."""
    return tuple(
        tuple(
            (int(factor.size), int(held.start), int(held.stop))
            for factor, held in zip(split.factors, split.ranges(layout.part(dim, rank)))
        )
        for dim, split in enumerate(layout.splits)
    )


def box_from_json(dims: Sequence[Sequence[Sequence[int]]]) -> Box:
    return tuple(tuple((size, start, stop) for size, start, stop in digits) for digits in dims)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(math.prod(stop - start for _, start, stop in digits) for digits in box)


def box_size(box: Box) -> int:
    return math.prod(box_shape(box))


def global_indices(box: Box) -> list[Indices]:
    """For each dim, the ascending indices that `box` holds."""
    return [_indices(digits) for digits in box]


def _indices(digits: tuple[Digit, ...]) -> Indices:
    if len(digits) == 1:
        return range(*digits[0][1:])
    indices = np.zeros(1, np.int64)
    for size, start, stop in digits:
        indices = np.add.outer(indices * size, np.arange(start, stop)).ravel()
    return indices


class Common(NamedTuple):
    """The elements that two boxes share."""

    indices: list[Indices]
    in_first: Index
    in_second: Index


def common(first: Box, second: Box) -> Common | None:
    indices, in_first, in_second = [], [], []
    for a, b in zip(global_indices(first), global_indices(second)):
        shared: Indices
        if isinstance(a, range) and isinstance(b, range):
            shared = range(max(a.start, b.start), min(a.stop, b.stop))
        else:
            shared = np.intersect1d(_array(a), _array(b), assume_unique=True)
        if not len(shared):
            return None
        indices.append(shared)
        in_first.append(_positions(shared, a))
        in_second.append(_positions(shared, b))
    return Common(indices, tuple(in_first), tuple(in_second))


def _array(indices: Indices) -> np.ndarray:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def _positions(shared: Indices, held: Indices) -> slice | np.ndarray:
    if isinstance(shared, range) and isinstance(held, range):
        return slice(shared.start - held.start, shared.stop - held.start)
    return as_slice(np.searchsorted(_array(held), shared))


def checksum(values: np.ndarray, indices: Sequence[Indices]) -> int:
    """The sum of the words of `values`, each times an odd weight that depends on its place in the whole tensor.

    Sums over parts add up to that of the whole, so ranks can verify a chunk of which each reads only a slice.
    """
    if values.size > _BLOCK:
        dim = int(np.argmax(values.shape))
        middle = values.shape[dim] // 2
        halves = [
            checksum(values[(slice(None),) * dim + (half,)], [*indices[:dim], indices[dim][half], *indices[dim + 1 :]])
            for half in (slice(middle), slice(middle, None))
        ]
        return sum(halves) % MODULUS
    word = np.dtype(f"<u{min(values.itemsize, 4)}")
    per_element = values.itemsize // word.itemsize
    total = np.ascontiguousarray(values).view(word).reshape(*values.shape, per_element).astype(np.uint64)
    for dim, positions in enumerate([*indices, range(per_element)]):
        total = np.einsum("i,i...->...", _weights(dim, positions), total)
    return int(total)


def _weights(dim: int, indices: Indices) -> np.ndarray:
    multiplier = np.uint64(0x9E3779B97F4A7C15)
    mixed = (_array(indices).astype(np.uint64) + np.uint64(1 + (dim << 48))) * multiplier
    return (mixed ^ (mixed >> np.uint64(32))) * multiplier | np.uint64(1)
