"""PyTorch's DTensor, which intercepts through `__torch_function__`, above autograd."""

from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.base.errors import LayoutError
from hyper_parallel.base.framework import Array
from hyper_parallel.frameworks.routing import Router
from hyper_parallel.frameworks.torch.primitives import TorchPrimitives
from hyper_parallel.tensor.dtensor import DTensor
from hyper_parallel.tensor.spec import TensorSpec
from hyper_parallel.tensor.write import assign


class TorchDTensor(DTensor, torch.Tensor):
    """A tensor of the global shape with no storage. The router knows a call by PyTorch's own function object."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if kwargs and isinstance(kwargs.get("out"), torch.Tensor):
            rest = {name: value for name, value in kwargs.items() if name != "out"}
            return assign(kwargs["out"], func(*args, **rest), func.__name__)
        return ROUTER.call(func, func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise LayoutError(f"{func} reached a DTensor without passing through __torch_function__.")


_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point", "is_complex")),
}


class TorchFramework(TorchPrimitives):
    def wrap(self, shards: list[Array], spec: TensorSpec) -> TorchDTensor:
        first = shards[0]
        tensor = torch.Tensor._make_wrapper_subclass(TorchDTensor, spec.shape, dtype=first.dtype, device=first.device)
        tensor._shards, tensor._spec = shards, spec
        return tensor


def _name(func: Any) -> str:
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


FRAMEWORK = TorchFramework()
ROUTER = Router(FRAMEWORK, _name)
