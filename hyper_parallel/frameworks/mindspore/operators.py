"""Short ways for the commonest operators and methods, since MindSpore's way to the hook costs as much as ours."""

import contextlib
import operator
from collections.abc import Callable

from mindspore import Tensor

from hyper_parallel.base import ArgumentError, Kernel
from hyper_parallel.dispatch import DistributedOp, dispatch
from hyper_parallel.dispatch.call_cache import cached, cached_operator, exempt
from hyper_parallel.dispatch.registry import user_ops
from hyper_parallel.frameworks.mindspore.calls import function_for
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK, MindSporeDTensor
from hyper_parallel.ops import contractions
from hyper_parallel.ops.elementwise import pointwise

_CACHED_METHODS = (
    *("sum", "mean", "prod", "reshape", "view", "flatten", "transpose", "permute", "t"),
    *("unsqueeze", "expand_dims", "squeeze"),
)
_CACHED_FUNCTIONS = (
    *("SumExt", "ReduceSum", "MeanExt", "ReduceMean", "ProdExt", "ReduceProd", "Softmax", "LogSoftmax", "Reshape"),
    *("Transpose", "TransposeView", "TransposeExtView", "ExpandDims", "ExpandDimsView", "Squeeze"),
)

SHORTCUTS = (*_CACHED_METHODS, "__add__", "__sub__", "__mul__", "__truediv__", "__matmul__")
"""The methods that do not go through those of `Tensor`."""


def install() -> None:
    """Call once the adapters are loaded."""
    _serve("__add__", pointwise.add, operator.add, {MindSporeDTensor: "AddExt", int: "AddScalar", float: "AddScalar"})
    _serve("__sub__", pointwise.sub, operator.sub, {MindSporeDTensor: "SubExt", int: "SubScalar", float: "SubScalar"})
    _serve("__mul__", pointwise.mul, operator.mul, {MindSporeDTensor: "Mul", int: "Muls", float: "Muls"})
    _serve("__truediv__", pointwise.div, operator.truediv, {MindSporeDTensor: "Div", int: "Divs", float: "Divs"})
    _serve("__matmul__", contractions.matmul, FRAMEWORK.local.matmul, {MindSporeDTensor: "MatMulExt"})
    for name in _CACHED_FUNCTIONS:
        ADAPTERS.cache(name, function_for(name, None))
    for name in _CACHED_METHODS:
        setattr(MindSporeDTensor, name, cached(getattr(Tensor, name), name))


def _serve(name: str, op: DistributedOp, func: Kernel, primitives: dict[type, str]) -> None:
    """`primitives` names what MindSpore would report to the hook for each type of the other operand.

    Other operands, bad shapes and primitives that a user's op has taken over are left to MindSpore.
    """
    native: Callable[[Tensor, object], Tensor] = getattr(Tensor, name)

    def method(self: MindSporeDTensor, other: object) -> Tensor:
        if type(other) in primitives and primitives[type(other)] not in user_ops:
            with contextlib.suppress(ArgumentError):
                return dispatch(op, func, (self, other), {})
        exempt()  # MindSpore may look at a scalar's value
        return native(self, other)

    setattr(MindSporeDTensor, name, cached_operator(method, name, (int, float)))
