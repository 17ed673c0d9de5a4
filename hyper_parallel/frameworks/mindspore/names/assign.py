"""MindSpore's primitives that overwrite a Parameter, or that need none of its values."""

from typing import Any

from mindspore import Tensor, ops

from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.tensor import ROUTER
from hyper_parallel.tensor.write import assign

_NEW_VALUES = {"Assign": lambda _, value: value, "AssignAdd": ops.add, "AssignSub": ops.sub}


@ROUTER.route(*_NEW_VALUES)
def _route_assign(func: Any, variable: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (variable.shape, variable.dtype):
        return NotImplemented
    with private.no_grad():
        return assign(variable, _NEW_VALUES[func.name](variable, value), func.name)


@ROUTER.route("Load", "Depend")
def _route_ordering(_: Any, value: Any, __: Any) -> Any:
    return value


@ROUTER.route("Size")
def _route_size(_: Any, x: Tensor) -> Any:
    return x.size


@ROUTER.route("TensorShape")
def _route_tensor_shape(func: Any, x: Tensor) -> Any:
    return Tensor(x.shape, func(Tensor([0])).dtype)
