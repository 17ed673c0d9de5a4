"""Overwriting, and the `*_like` and `new_*` factories, in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.frameworks.torch.tensor import ROUTER
from hyper_parallel.ops import copies
from hyper_parallel.tensor.dispatch import Kernel, dispatch

ROUTER.local(copies.copy_)(Tensor.copy_)
ROUTER.local(copies.fill_)(Tensor.fill_)
ROUTER.local(copies.full_like)(torch.full_like)
ROUTER.local(copies.new_full)(Tensor.new_full)


@ROUTER.route(Tensor.copy_)
def _route_copy(_: Kernel, x: Tensor, other: Any, non_blocking: bool = False) -> Any:
    return copies.fill_with(x, other)


@ROUTER.route(Tensor.fill_, torch.fill_)
def _route_fill_in_place(_: Kernel, input: Tensor, value: Any) -> Any:
    return NotImplemented if isinstance(value, Tensor) and value.ndim else copies.fill_with(input, value)


@ROUTER.route(torch.fill)
def _route_fill(_: Kernel, input: Tensor, value: Any) -> Any:
    return input.clone().fill_(value)


@ROUTER.route(Tensor.zero_, torch.zero_)
def _route_zero(_: Kernel, input: Tensor) -> Any:
    return copies.fill_(input, 0)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


@ROUTER.route(torch.zeros_like, torch.ones_like, torch.empty_like)
def _route_like(func: Kernel, input: Tensor, **kwargs: Any) -> Any:
    return dispatch(copies.full_like, func, (input,), kwargs)


@ROUTER.route(torch.full_like)
def _route_full_like(func: Kernel, input: Tensor, fill_value: Any, **kwargs: Any) -> Any:
    return dispatch(copies.full_like, func, (input, _number(fill_value)), kwargs)


@ROUTER.route(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty)
def _route_new(func: Kernel, x: Tensor, *sizes: Any, size: Any = None, **kwargs: Any) -> Any:
    if size is None:
        size = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes
    return dispatch(copies.new_full, func, (x, tuple(map(_number, size))), kwargs)


@ROUTER.route(Tensor.new_full)
def _route_new_full(func: Kernel, x: Tensor, size: Any, fill_value: Any, **kwargs: Any) -> Any:
    return dispatch(copies.new_full, func, (x, tuple(map(_number, size)), _number(fill_value)), kwargs)


@ROUTER.route(Tensor.new_tensor)
def _route_new_tensor(func: Kernel, x: Any, data: Any, **kwargs: Any) -> Any:
    """Numbers that every rank knows become a plain tensor, which counts as replicated."""
    if not isinstance(data, Tensor):
        return func(x._shards[0], data, **kwargs)
    return data.detach().to(kwargs.get("device") or x.device, kwargs.get("dtype") or x.dtype, copy=True)
