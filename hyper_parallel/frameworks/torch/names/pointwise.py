"""Pointwise ops in PyTorch."""

import torch

from hyper_parallel.frameworks.torch.tensor import FRAMEWORK, ROUTER
from hyper_parallel.ops import pointwise
from hyper_parallel.tensor.dispatch import dispatch

FRAMEWORK.local.where = torch.where
for _name in ("add", "sub", "mul", "div", "neg", "exp"):
    _op = getattr(pointwise, _name)
    ROUTER.local(_op)(getattr(torch, _name))
    ROUTER.route(getattr(torch, _name), getattr(torch.Tensor, _name))(
        lambda func, *args, _op=_op: dispatch(_op, func, args, {})
    )
    ROUTER.route(getattr(torch.Tensor, _name + "_"))(lambda func, *args, _op=_op: dispatch(_op, func, args, {}, (0,)))
