"""Sends the commonest method calls straight to their adapters, since PyTorch takes a microsecond to find the hook.

While a `TorchFunctionMode` is active they take PyTorch's own way, on which the mode sees them first.
"""

from numbers import Number
from types import MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.base import Kernel
from hyper_parallel.dispatch.call_cache import cached, cached_operator
from hyper_parallel.frameworks.torch.private import is_mode_active
from hyper_parallel.frameworks.torch.tensor import ADAPTERS, TorchDTensor
from hyper_parallel.ops.elementwise.pointwise import NONLINEAR_OPS

# The method that PyTorch reports to the hook for each operator.
_OPERATORS = {
    "__add__": "add",
    "__sub__": "sub",
    "__mul__": "mul",
    "__truediv__": "div",
    "__matmul__": "matmul",
    "__iadd__": "add_",
    "__isub__": "sub_",
    "__imul__": "mul_",
    "__radd__": "add",
    "__rmul__": "mul",
    "__neg__": "neg",
}
_CACHED = (  # functions and methods whose other arguments are settings
    *("view", "reshape", "flatten", "unflatten", "permute", "transpose", "t", "unsqueeze", "squeeze"),
    *("sum", "mean", "softmax", "log_softmax", "index_select"),
)
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "matmul", "add_", "sub_", "mul_", *NONLINEAR_OPS)
_FACTORS = {"add_": "alpha", "sub_": "alpha", "addcmul_": "value", "addcdiv_": "value"}  # as optimizers pass them


def add_direct_methods() -> None:
    """Call once the adapters are loaded."""
    operands: dict[str, tuple[type, ...]] = dict.fromkeys(_CACHED, (Tensor,)) | dict.fromkeys(
        _ARITHMETIC, (Tensor, int, float)
    )
    for key in (functional.linear, Tensor.T.__get__, Tensor.mT.__get__):
        ADAPTERS.cache(key, key, (Tensor,))
    for name in operands:
        if (function := vars(torch).get(name)) in ADAPTERS.adapters:
            ADAPTERS.cache(function, function, operands[name])
    methods = {key.__name__: key for key in ADAPTERS.adapters if isinstance(key, MethodDescriptorType)}
    methods = {name: key for name, key in methods.items() if name[0] != "_" and getattr(TorchDTensor, name) is key}
    for name, key in (methods | {operator: methods[name] for operator, name in _OPERATORS.items()}).items():
        kinds = {TorchDTensor, Tensor, int, float} if name in _OPERATORS else {TorchDTensor, int}
        method = _direct(getattr(Tensor, name), key, kinds - {int, float} if "matmul" in name else kinds)
        if key.__name__ in operands:
            cache = cached_operator if name in _OPERATORS and name != "__neg__" else cached
            method = cache(method, key.__name__, operands[key.__name__], unless=is_mode_active)
        setattr(TorchDTensor, name, method)
    # No `__getitem__`: defining it in Python would make `torch.tensor([loss])` take a DTensor for a sequence.
    for operator in ("__eq__", "__ne__"):
        setattr(TorchDTensor, operator, _equality(getattr(Tensor, operator)))


def _equality(native: Kernel) -> Kernel:
    """PyTorch consults the hook before it looks at the other operand, which may be None or any object."""
    return lambda self, other: native(self, other) if isinstance(other, (Tensor, Number, np.bool_)) else NotImplemented


def _direct(native: Kernel, key: Kernel, kinds: set[type]) -> Kernel:
    """Other kinds of arguments are left to PyTorch's parser, for its checks."""
    call, takes, factor = ADAPTERS.call, kinds.issuperset, _FACTORS.get(native.__name__)

    def is_factor(kwargs: dict[str, Any]) -> bool:
        return len(kwargs) == 1 and type(kwargs.get(factor or "")) is float

    def method(*args: Any, **kwargs: Any) -> Any:
        if (kwargs and not is_factor(kwargs)) or is_mode_active() or not takes(map(type, args)):
            return native(*args, **kwargs)
        return call(key, key, args, kwargs)

    method.__name__, method.__doc__ = native.__name__, native.__doc__
    return method
