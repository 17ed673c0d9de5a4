"""A counter-based generator: each random number is a function of a key and of its element's global position.

Element ``i`` gets the ``i``-th output of SplitMix64 started at the key. The code uses only operators, and functions
that NumPy and PyTorch name alike, so it runs in either: `math` is one of those two modules.
"""

import functools
from collections.abc import Callable, Sequence
from math import pi, prod
from types import ModuleType
from typing import Any

import numpy as np

from hyper_parallel.base import Array, DType, framework_of

Distribution = Callable[[Array, Any], Array]
"""Turns 64 random bits for each element into its value, given the `math` module."""

_MANTISSA_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


_GAMMA = _signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))


def top_bits(words: Array, count: int) -> Array:
    """The highest bits as a number. Words are signed, since PyTorch can do little with unsigned ones."""
    bits = words >> (64 - count)
    bits &= 2**count - 1
    return bits


def mixed(words: Array) -> Array:
    """The random bits for these states, which are overwritten."""
    for shift, multiplier in _ROUNDS:
        words ^= top_bits(words, 64 - shift)
        words *= multiplier
    words ^= top_bits(words, 33)
    return words


def key_from(*numbers: int) -> int:
    """A key that depends on every bit of `numbers`."""
    key = np.zeros(1, np.int64)
    for number in numbers:
        key = mixed((key ^ _signed(number)) + _GAMMA)
    return int(key[0])


def counters(key: int, shape: Sequence[int], indices: Sequence[np.ndarray], block: int) -> list[np.ndarray]:
    """Rows and columns, whose outer sum is the state of each element at the product of `indices` within `shape`.

    The columns are the last dim, and the dims before it for as long as they make at most `block` elements.
    """
    steps = [each * _signed(prod(shape[dim + 1 :]) * _GAMMA) for dim, each in enumerate(indices)]
    inner = len(steps)
    while inner and prod(map(len, steps[inner - 1 :])) <= block:
        inner -= 1
    inner = max(min(inner, len(steps) - 1), 0)
    return [
        functools.reduce(np.add.outer, part, np.array([start], np.int64)).ravel()
        for part, start in ((steps[:inner], _signed(key + _GAMMA)), (steps[inner:], 0))
    ]


def generate(
    key: int,
    shape: Sequence[int],
    indices: Sequence[np.ndarray],
    distribution: Distribution,
    like: Array,
    math: ModuleType,
    block: int,
) -> Array:
    """The elements at the product of `indices` of a random tensor of `shape`, in the type and place of `like`.

    It works through `block` elements at a time, so its temporaries stay small.
    """
    xp, local_shape = framework_of(like), [len(each) for each in indices]
    rows, columns = (xp.from_numpy(each, like) for each in counters(key, shape, indices, block))
    result, height = xp.empty((len(rows), len(columns)), like), max(block // max(len(columns), 1), 1)
    for top in range(0, len(rows), height):
        for left in range(0, len(columns), block):
            words = rows[top : top + height, None] + columns[left : left + block]
            result[top : top + height, left : left + block] = distribution(mixed(words), math)
    return xp.reshape(result, local_shape)


def _fraction(bits: Array, count: int, math: ModuleType) -> Array:
    return math.asarray(bits, dtype=math.float64) * 2.0**-count


def _open_unit(words: Array, math: ModuleType) -> Array:
    """Uniform in (0, 1), with neither end, for a logarithm or a tangent to take."""
    return _fraction(top_bits(words, 52), 52, math) + 2.0**-53


def uniform(low: float, high: float, dtype: DType) -> Distribution:
    """It takes no more bits than `dtype` holds, so that a number below 1 never rounds up to it."""
    count = _MANTISSA_BITS.get(dtype.name, 53)
    return lambda words, math: _fraction(top_bits(words, count), count, math) * (high - low) + low


def normal(mean: float, std: float) -> Distribution:
    """By the Box-Muller transform, with 40 bits for the radius and 24 for the angle."""

    def distribution(words: Array, math: ModuleType) -> Array:
        radius = math.sqrt(-2.0 * math.log(_fraction(top_bits(words, 40), 40, math) + 2.0**-41))
        return radius * math.cos(_fraction(words & (2**24 - 1), 24, math) * (2 * pi)) * std + mean

    return distribution


def threshold(p: float) -> int:
    """The number that a word is below with probability `p`."""
    return int(p * 2**64) - 2**63


def bernoulli(p: float) -> Distribution:
    if p >= 1:
        return lambda words, _: words == words
    bound = threshold(p)
    return lambda words, _: words < bound


def integers(low: int, high: int) -> Distribution:
    """Uniform in [low, high), for a range of at most 2**62."""
    return lambda words, _: top_bits(words, 63) % (high - low) + low


def exponential(rate: float) -> Distribution:
    return lambda words, math: math.log(_open_unit(words, math)) / -rate


def geometric(p: float) -> Distribution:
    return lambda words, math: math.ceil(math.log(_open_unit(words, math)) / float(np.log1p(-p)))


def cauchy(median: float, sigma: float) -> Distribution:
    return lambda words, math: math.tan((_open_unit(words, math) - 0.5) * pi) * sigma + median


def log_normal(mean: float, std: float) -> Distribution:
    return lambda words, math: math.exp(normal(mean, std)(words, math))
