"""Views in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hyper_parallel.frameworks.numpy.tensor import ROUTER
from hyper_parallel.ops import views
from hyper_parallel.ops.aliasing import unpacked, whole_numbers
from hyper_parallel.tensor.dtensor import DTensor

for _op in (views.reshape, views.view, views.reshape_copy):
    ROUTER.local(_op)(ROUTER.xp.reshape)
ROUTER.local(views.permute)(np.transpose)
ROUTER.local(views.view_dtype)(np.ndarray.view)
ROUTER.local(views.unsqueeze)(np.expand_dims)


@ROUTER.local(views.contiguous)
def _contiguous(x: np.ndarray, _: Any) -> np.ndarray:
    return np.asarray(x, order="C")


@ROUTER.local(views.squeeze)
def _squeeze(x: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
    return np.squeeze(x, tuple(dim for dim in dims if x.shape[dim] == 1))


@ROUTER.local(views.broadcast_to)
def _broadcast_to(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(x, [x.shape[dim] if size == -1 else size for dim, size in enumerate(shape, -len(shape))])


def operand(x: Any) -> Any:
    """An argument that NumPy would convert to an array."""
    return x if isinstance(x, DTensor) else np.asarray(x)


def _reshaped(op: Callable[..., Any], a: Any, shape: Any, order: str) -> Any:
    if order == "F":
        return views.reverse_dims(op(views.reverse_dims(a), whole_numbers("reshape", shape)[::-1]))
    return op(a, shape) if order == "C" else NotImplemented


@ROUTER.route(np.reshape)
def _route_reshape(
    _: Any, a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: bool | None = None
) -> Any:
    return _reshaped(views.reshape_copy if copy else views.reshape, a, newshape if shape is None else shape, order)


@ROUTER.route("reshape")
def _route_reshape_method(_: Any, a: Any, first: Any, *rest: Any, order: str = "C", copy: bool | None = None) -> Any:
    return _reshaped(views.reshape_copy if copy else views.reshape, a, unpacked((first, *rest)), order)


@ROUTER.route("view")
def _route_view(_: Any, a: Any, dtype: Any = None) -> Any:
    dtype = np.dtype(a.dtype if dtype is None else dtype)
    return views.view_dtype(a, dtype) if dtype.kind in "biufc" and dtype.itemsize == a.itemsize else NotImplemented


@ROUTER.route(np.ravel, "ravel")
def _route_ravel(_: Any, a: Any, order: str = "C") -> Any:
    return _reshaped(lambda x, shape: views.reshape(views.contiguous(x), shape), a, a.size, order)


@ROUTER.route("flatten")
def _route_flatten(_: Any, a: Any, order: str = "C") -> Any:
    return _reshaped(views.reshape_copy, a, a.size, order)


@ROUTER.route(np.transpose, "T")
def _route_transpose(_: Any, a: Any, axes: Any = None) -> Any:
    return views.reverse_dims(a) if axes is None else views.permute(a, axes)


@ROUTER.route("transpose")
def _route_transpose_method(func: Any, a: Any, *axes: Any) -> Any:
    return _route_transpose(func, a, unpacked(axes) if axes else None)


@ROUTER.route(np.swapaxes, "swapaxes")
def _route_swapaxes(_: Any, a: Any, axis1: int, axis2: int) -> Any:
    return views.transpose(a, axis1, axis2) if a.ndim else NotImplemented


@ROUTER.route("mT", *filter(None, (getattr(home, "matrix_transpose", None) for home in (np, np.linalg))))
def _route_matrix_transpose(_: Any, a: Any) -> Any:
    return views.transpose(a, -2, -1)


@ROUTER.route(np.moveaxis)
def _route_moveaxis(_: Any, a: Any, source: Any, destination: Any) -> Any:
    return views.movedim(a, source, destination) if a.ndim else NotImplemented


@ROUTER.route(np.expand_dims)
def _route_expand_dims(_: Any, a: Any, axis: Any) -> Any:
    return views.expand_dims(a, axis)


@ROUTER.route(np.squeeze, "squeeze")
def _route_squeeze(_: Any, a: Any, axis: Any = None) -> Any:
    return views.squeeze_exactly(a, axis)


@ROUTER.route(np.broadcast_to)
def _route_broadcast_to(_: Any, array: Any, shape: Any, subok: bool = False) -> Any:
    shape = whole_numbers("broadcast_to", shape)
    return NotImplemented if -1 in shape else views.broadcast_to(array, shape)


@ROUTER.route(np.broadcast_arrays)
def _route_broadcast_arrays(func: Any, *args: Any, subok: bool = False) -> Any:
    arrays = list(map(operand, args))
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return type(func())(x if x.shape == shape else views.broadcast_to(x, shape) for x in arrays)


@ROUTER.route(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def _route_atleast(func: Any, *arys: Any) -> Any:
    results = [views.at_least(operand(x), func(0).ndim) for x in arys]
    return results[0] if len(results) == 1 else type(func())(results)
