"""Subscripts, masks and index updates in NumPy."""

from typing import Any

import numpy as np

from hyper_parallel.frameworks.numpy.names.pointwise import as_tensor
from hyper_parallel.frameworks.numpy.tensor import FRAMEWORK, ROUTER
from hyper_parallel.ops import indexing, masks, pointwise, scatter, slicing, subscripts
from hyper_parallel.ops.keys import Dialect
from hyper_parallel.ops.notation import checked_dim
from hyper_parallel.tensor.dispatch import dispatch
from hyper_parallel.tensor.dtensor import DTensor

_DIALECT = Dialect(FRAMEWORK, empty_ellipsis_parts=True, index_types=())

ROUTER.local(indexing.take_along_dim)(np.take_along_axis)
ROUTER.local(masks.nonzero)(np.argwhere)


@ROUTER.local(indexing.index)
def _index(x: np.ndarray, indices: tuple[Any, ...]) -> Any:
    return x[subscripts.native_key(indices)]


@ROUTER.local(masks.masked_select)
def _masked_select(x: np.ndarray, mask: np.ndarray, dim: int) -> Any:
    return _index(x, (*[None] * dim, mask))


@ROUTER.local(scatter.index_put)
def _index_put(x: np.ndarray, indices: tuple[Any, ...], values: np.ndarray, accumulate: bool) -> np.ndarray:
    if accumulate:
        np.add.at(x, subscripts.native_key(indices), values)
    else:
        x[subscripts.native_key(indices)] = values
    return x


def _as_values(values: Any, x: Any) -> Any:
    if isinstance(values, DTensor):
        return pointwise.cast(values, FRAMEWORK.dtype(x))
    return np.asarray(values, x.dtype)


@ROUTER.route("__getitem__")
def _route_get_item(_: Any, x: Any, key: Any) -> Any:
    result = subscripts.get_item(_DIALECT, x, key)
    is_scalar = not result.ndim and not any(item is ... for item in _items(key))
    return pointwise.clone(result) if is_scalar else result


@ROUTER.route("__setitem__")
def _route_set_item(_: Any, x: Any, key: Any, value: Any) -> None:
    subscripts.set_item(_DIALECT, x, key, _as_values(value, x))


@ROUTER.route(np.add.at)
def _route_add_at(_: Any, a: Any, indices: Any, b: Any) -> Any:
    *found, b = (x if isinstance(x, DTensor) else np.asarray(x) for x in (*_items(indices), b))
    if not all(_DIALECT.dtype(each).is_integer for each in found):
        return NotImplemented
    dispatch(scatter.index_put, _index_put, (a, tuple(found), b, True), {}, (0,))
    return None


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


@ROUTER.route(np.take_along_axis)
def _route_take_along_axis(_: Any, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    return indexing.take_along_dim(*((arr.reshape(-1), indices, 0) if axis is None else (arr, indices, axis)))


@ROUTER.local(scatter.scatter)
def _put_along_axis(x: np.ndarray, dim: int, index: np.ndarray, source: np.ndarray) -> np.ndarray:
    np.put_along_axis(x, index, source, dim)
    return x


@ROUTER.route(np.put_along_axis)
def _route_put_along_axis(_: Any, arr: Any, indices: Any, values: Any, axis: int | None) -> Any:
    if axis is None or not -arr.ndim <= axis < arr.ndim or indices.ndim != arr.ndim:
        return NotImplemented
    shape = tuple(indices.shape[dim] if dim == axis % arr.ndim else size for dim, size in enumerate(arr.shape))
    if any(size not in (1, wanted) for size, wanted in zip(indices.shape, shape)):
        return NotImplemented
    index, source = (np.broadcast_to(each, shape) for each in (indices, _as_values(values, arr)))
    dispatch(scatter.scatter, _put_along_axis, (arr, axis, index, source), {}, (0,))
    return None


@ROUTER.route(np.nonzero, "nonzero")
def _route_nonzero(_: Any, a: Any) -> Any:
    return subscripts.nonzero_columns(a)


@ROUTER.route(np.argwhere)
def _route_argwhere(_: Any, a: Any) -> Any:
    return masks.nonzero(a)


@ROUTER.route(np.flatnonzero)
def _route_flatnonzero(_: Any, a: Any) -> Any:
    return subscripts.nonzero_columns(a.reshape(-1))[0]


@ROUTER.route(np.compress)
def _route_compress(_: Any, condition: Any, a: Any, axis: int | None = None, out: None = None) -> Any:
    condition, a = as_tensor(condition), as_tensor(a)
    a, dim = (a.reshape(-1), 0) if axis is None else (a, checked_dim("compress", axis, a.ndim))
    if out is not None or condition.ndim != 1 or len(condition) > a.shape[dim]:
        return NotImplemented
    return masks.masked_select(slicing.narrow(a, dim, 0, len(condition)), condition.astype(bool, copy=False), dim)


@ROUTER.route("compress")
def _route_compress_method(func: Any, a: Any, condition: Any, axis: int | None = None, out: None = None) -> Any:
    return _route_compress(func, condition, a, axis, out)


@ROUTER.route(np.extract)
def _route_extract(func: Any, condition: Any, arr: Any) -> Any:
    return _route_compress(func, as_tensor(condition).reshape(-1), arr)
