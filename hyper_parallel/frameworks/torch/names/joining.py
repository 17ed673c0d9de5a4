"""Joining in PyTorch."""

from typing import Any

import torch

from hyper_parallel.frameworks.torch.tensor import ROUTER
from hyper_parallel.ops import joining

ROUTER.local(joining.cat)(torch.cat)
ROUTER.local(joining.stack)(torch.stack)


@ROUTER.route(torch.cat, torch.concat, torch.concatenate)
def _route_cat(_: Any, tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    return joining.cat(tensors, dim if axis is None else axis)


@ROUTER.route(torch.stack)
def _route_stack(_: Any, tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    return joining.stack(tensors, dim if axis is None else axis)


_STACKS = {
    torch.hstack: joining.hstack,
    torch.vstack: joining.vstack,
    torch.row_stack: joining.vstack,
    torch.dstack: joining.dstack,
    torch.column_stack: joining.column_stack,
}


@ROUTER.route(*_STACKS)
def _route_named_stack(func: Any, tensors: Any) -> Any:
    return _STACKS[func](tensors)
