"""A call's arguments as a rule sees them, and as the cache tells them apart."""

import cmath
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import tree
from hyper_parallel.base.framework import find_framework
from hyper_parallel.tensor.dtensor import DTensor
from hyper_parallel.tensor.spec import TensorSpec


class Number(NamedTuple):
    """All that a rule learns of a scalar operand, so that one which changes each step adds no cache entries."""

    kind: type
    sign: int  # -1, 0 or 1; a complex number other than zero counts as -1
    is_finite: bool

    @classmethod
    def of(cls, value: Any) -> "Number":
        if isinstance(value, (complex, np.complexfloating)):
            return cls(type(value), -int(value != 0), cmath.isfinite(value))
        return cls(type(value), int(value > 0) - int(value < 0), isinstance(value, int) or cmath.isfinite(value))


class Call(list):
    """The default `cache_values`: the arguments, with a `TensorSpec` for a tensor and a `Number` for a float."""

    def __init__(self, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> None:
        super().__init__(args)
        self.kwargs = kwargs or {}

    @property
    def tensors(self) -> list[TensorSpec]:
        """The tensor operands in order, wherever they stand."""
        return tree.leaves((self[:], self.kwargs), is_spec)

    def with_tensors(self, specs: Iterable[TensorSpec]) -> "Call":
        return Call(*tree.replace_leaves((self[:], self.kwargs), specs, is_spec))


def is_spec(value: Any) -> bool:
    return isinstance(value, TensorSpec)


def is_tensor(value: Any) -> bool:
    return isinstance(value, DTensor) or find_framework(value) is not None


FRACTIONAL = (float, complex, np.inexact)
NUMERIC = (*FRACTIONAL, int, np.integer, np.bool_)


def describe(args: tuple[Any, ...], kwargs: dict[str, Any], scalars: tuple[type, ...]) -> Call:
    """The `Call` for these arguments. `scalars` are the types whose values a rule must not see."""
    described = tree.map_leaves(
        lambda value: value._spec if isinstance(value, DTensor) else Number.of(value),
        (args, kwargs),
        lambda value: isinstance(value, (DTensor, *scalars)),
    )
    return Call(*described)


def cache_key(value: Any) -> Hashable:
    """`cache_values` in hashable form, with 1, 1.0 and True (and 0.0 and -0.0) apart."""
    kind = type(value)
    if kind is int or kind is TensorSpec or kind is Number or kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if kind is Call:
        return kind, cache_key(value[:]), cache_key(value.kwargs) if value.kwargs else None
    if isinstance(value, (tuple, list)):
        return kind, *map(cache_key, value)
    if isinstance(value, dict):
        return kind, *value, *map(cache_key, value.values())
    if kind is slice:
        return kind, *map(cache_key, (value.start, value.stop, value.step))
    if isinstance(value, FRACTIONAL):
        return kind, repr(value)
    if not is_tensor(value) and isinstance(value, Hashable):
        return kind, value
    raise TypeError(
        f"cache_values holds a {kind.__name__}, which cannot be part of a cache key. Use layouts, shapes and other "
        "plain values that are equal on all ranks."
    )
