"""Slices in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.frameworks.torch.tensor import ROUTER
from hyper_parallel.ops import slicing
from hyper_parallel.ops.aliasing import whole_number

ROUTER.local(slicing.select)(torch.select)
ROUTER.local(slicing.split_sizes)(torch.split_with_sizes)
ROUTER.local(slicing.unbind)(torch.unbind)


@ROUTER.local(slicing.slice_)
def _slice(x: Tensor, ranges: tuple[range, ...]) -> Tensor:
    return x[tuple([slice(each.start, each.stop, each.step) for each in ranges])]


@ROUTER.route(torch.narrow, Tensor.narrow)
def _route_narrow(_: Any, input: Tensor, dim: int, start: Any, length: int) -> Any:
    return slicing.narrow(input, dim, start, length)


@ROUTER.route(torch.select, Tensor.select)
def _route_select(_: Any, input: Tensor, dim: int, index: int) -> Any:
    return slicing.select(input, dim, whole_number("select", index))


@ROUTER.route(torch.unbind, Tensor.unbind)
def _route_unbind(_: Any, input: Tensor, dim: int = 0) -> Any:
    return slicing.unbind(input, dim)


@ROUTER.route(torch.split, Tensor.split)
def _route_split(_: Any, tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    return slicing.split(tensor, split_size_or_sections, dim)


@ROUTER.route(torch.split_with_sizes, Tensor.split_with_sizes)
def _route_split_with_sizes(_: Any, input: Tensor, split_sizes: Any, dim: int = 0) -> Any:
    return slicing.split(input, split_sizes, dim)


@ROUTER.route(torch.chunk, Tensor.chunk)
def _route_chunk(_: Any, input: Tensor, chunks: int, dim: int = 0) -> Any:
    return slicing.chunk(input, chunks, dim)


@ROUTER.route(torch.tensor_split, Tensor.tensor_split)
def _route_tensor_split(_: Any, input: Tensor, indices_or_sections: Any, dim: int = 0) -> Any:
    given = indices_or_sections
    return slicing.tensor_split(input, given.tolist() if isinstance(given, Tensor) else given, dim)


_DIMS = {getattr(home, f"{letter}split"): dim for home in (torch, Tensor) for dim, letter in enumerate("vhd")}


@ROUTER.route(*_DIMS)
def _route_split_along(func: Any, input: Tensor, indices_or_sections: Any) -> Any:
    return slicing.split_along(input, indices_or_sections, _DIMS[func])
