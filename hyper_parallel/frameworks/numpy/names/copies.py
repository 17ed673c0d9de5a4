"""Overwriting, and the `*_like` factories, in NumPy."""

from typing import Any

import numpy as np

from hyper_parallel.frameworks.numpy.names.pointwise import as_tensor
from hyper_parallel.frameworks.numpy.tensor import FRAMEWORK, ROUTER
from hyper_parallel.ops import copies, pointwise, views
from hyper_parallel.tensor.dispatch import Kernel, dispatch
from hyper_parallel.tensor.dtensor import DTensor

ROUTER.local(copies.copy_)(FRAMEWORK.assign)
ROUTER.local(copies.fill_)(np.ndarray.fill)
ROUTER.local(copies.full_like)(np.full_like)


@ROUTER.local(copies.new_full)
def _new_full(x: np.ndarray, shape: tuple[int, ...], value: Any, dtype: Any = None) -> np.ndarray:
    return np.full_like(x, value, dtype, shape=shape)


@ROUTER.route(np.copyto)
def _route_copyto(_: Kernel, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = as_tensor(src)
    probe: Any = src if np.isscalar(src) else np.empty(0, source.dtype)
    np.copyto(np.empty(0, dst.dtype), probe, casting)
    if where is not True:
        source = pointwise.where(as_tensor(where), source.astype(dst.dtype, copy=False), dst)
    extra = source.ndim - dst.ndim
    if extra > 0 and set(source.shape[:extra]) == {1}:
        source = views.reshape(source, source.shape[extra:])
    copies.copy_(dst, source)


@ROUTER.route("fill")
def _route_fill(_: Kernel, a: DTensor, value: Any) -> Any:
    if as_tensor(value).ndim:
        return NotImplemented
    copies.fill_with(a, value)
    return None


@ROUTER.route(np.zeros_like, np.ones_like, np.empty_like)
def _route_like(
    func: Kernel, a: DTensor, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    if shape is None:
        return dispatch(copies.full_like, func, (a, dtype, order), {})
    return copies.new_full(a, tuple(np.atleast_1d(shape).tolist()), int(func is np.ones_like), dtype)


@ROUTER.route(np.full_like)
def _route_full_like(_: Kernel, a: DTensor, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    value = fill_value if np.isscalar(fill_value) else as_tensor(fill_value)
    return copies.fill_with(np.empty_like(a, *args, **kwargs), value)
