"""Reordering, repeating and padding in NumPy."""

from typing import Any

import numpy as np

from hyper_parallel.frameworks.numpy.names.views import operand
from hyper_parallel.frameworks.numpy.tensor import ROUTER
from hyper_parallel.ops import padding, reordering, repeating

ROUTER.local(reordering.roll)(np.roll)
ROUTER.local(reordering.tril)(np.tril)
ROUTER.local(reordering.triu)(np.triu)
ROUTER.local(repeating.tile)(np.tile)
ROUTER.local(repeating.repeat_each)(np.repeat)
ROUTER.local(repeating.repeat_by_counts)(np.repeat)


@ROUTER.local(reordering.flip)
def _flip(x: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
    return np.array(np.flip(x, dims), order="C")


@ROUTER.local(padding.pad)
def _pad(x: np.ndarray, widths: padding.Widths, mode: Any, value: Any) -> np.ndarray:
    return np.pad(x, widths, constant_values=value) if mode == "constant" else np.pad(x, widths, mode)


@ROUTER.route(np.flip)
def _route_flip(_: Any, m: Any, axis: Any = None) -> Any:
    return reordering.flip_view(m, range(m.ndim) if axis is None else axis) if m.ndim else NotImplemented


@ROUTER.route(np.flipud, np.fliplr)
def _route_named_flip(func: Any, m: Any) -> Any:
    return _route_flip(func, m, int(func is np.fliplr))


@ROUTER.route(np.roll)
def _route_roll(_: Any, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reordering.roll(a, np.sum(shift))
    return reordering.roll(a, *np.broadcast_arrays(shift, axis))


@ROUTER.route(np.tril, np.triu)
def _route_triangle(func: Any, m: Any, k: int = 0) -> Any:
    m = np.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m
    return reordering.tril(m, k) if func is np.tril else reordering.triu(m, k)


@ROUTER.route(np.tile)
def _route_tile(_: Any, A: Any, reps: Any) -> Any:
    return repeating.tile(operand(A), reps)


@ROUTER.route(np.repeat, "repeat")
def _route_repeat(_: Any, a: Any, repeats: Any, axis: int | None = None) -> Any:
    return repeating.repeat_interleave(operand(a), operand(repeats), axis)


@ROUTER.route(np.pad)
def _route_pad(_: Any, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Any:
    given = np.asarray(pad_width)
    if given.dtype.kind != "i" or given.size == 0 or given.min() < 0 or not array.ndim or not isinstance(mode, str):
        return NotImplemented
    if constant_values is not None and (mode != "constant" or not np.isscalar(constant_values)):
        return NotImplemented
    widths = tuple(map(tuple, np.broadcast_to(given, (array.ndim, 2)).tolist()))
    return padding.pad(array, widths, mode, 0 if constant_values is None else constant_values)
