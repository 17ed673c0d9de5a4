"""Sends the commonest operators straight to their ops, since MindSpore's way to the hook costs as much as ours."""

import operator
from collections.abc import Callable
from typing import Any

from mindspore import Tensor

from hyper_parallel.base.errors import ArgumentError
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK, MindSporeDTensor
from hyper_parallel.ops import contractions, pointwise
from hyper_parallel.tensor.dispatch import Kernel, dispatch
from hyper_parallel.tensor.registry import user_ops


def install() -> None:
    """Call once the name table is loaded."""
    for name, op in {
        "add": pointwise.add,
        "sub": pointwise.sub,
        "mul": pointwise.mul,
        "truediv": pointwise.div,
    }.items():
        _serve(f"__{name}__", op, getattr(operator, name), {MindSporeDTensor, int, float})
    _serve("__matmul__", contractions.matmul, FRAMEWORK.local.matmul, {MindSporeDTensor})


def _serve(name: str, op: Any, func: Kernel, kinds: set[type]) -> None:
    """Other operands, bad shapes and users' own ops are left to MindSpore and the router."""
    native: Callable[[Any, Any], Any] = getattr(Tensor, name)

    def method(self: MindSporeDTensor, other: Any) -> Any:
        if type(other) in kinds and not user_ops:
            try:
                return dispatch(op, func, (self, other), {})
            except ArgumentError:
                pass
        return native(self, other)

    setattr(MindSporeDTensor, name, method)
