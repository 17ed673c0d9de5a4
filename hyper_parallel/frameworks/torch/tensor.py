"""PyTorch's DTensor, which intercepts through `__torch_function__`, above autograd."""

from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.base import Array, LayoutError
from hyper_parallel.frameworks.adapter_table import AdapterTable
from hyper_parallel.frameworks.identity import Identity, user_classes
from hyper_parallel.frameworks.torch import keywords
from hyper_parallel.frameworks.torch.attributes import Attributes
from hyper_parallel.frameworks.torch.autograd.custom_functions import alias_of
from hyper_parallel.frameworks.torch.copying import Copyable
from hyper_parallel.frameworks.torch.primitives import TorchPrimitives
from hyper_parallel.frameworks.torch.private import has_own_memory, make_sparse, make_wrapper, mark_as_parameter
from hyper_parallel.frameworks.torch.sparse import SparseDTensor, from_entries
from hyper_parallel.tensor import TensorSpec

_aten, _STRIDED = torch.ops.aten, torch.strided
_lacks_shared_keywords = keywords.SHARED.isdisjoint


class TorchDTensor(Attributes, Copyable, torch.Tensor):
    """A tensor of the global shape with no storage. The adapter table knows a call by PyTorch's own function object."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if SparseDTensor in types:
            return NotImplemented
        if not kwargs:
            repeated = _cached(func)
            return ADAPTERS.call(func, func, args, {}) if repeated is None else repeated(*args)
        if _lacks_shared_keywords(kwargs):
            return ADAPTERS.call(func, func, args, kwargs)
        return keywords.call_with_keywords(ADAPTERS, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd takes such aliases of the tensors that a user's autograd.Function saves or returns.
        if func is _aten.detach.default or (func is _aten.view.default and tuple(args[1]) == args[0].shape):
            return alias_of(args[0])
        if func is make_sparse:
            return from_entries(args[3], args[4], size=args[2])
        raise LayoutError(
            f"{func} reached a DTensor without passing through __torch_function__, as happens in torch.func "
            "transforms, TorchScript and C++ code. Run that code on full_tensor(), or inside hp.custom_shard."
        )


class TorchFramework(TorchPrimitives):
    def wrap(self, shards: list[Array], spec: TensorSpec) -> TorchDTensor:
        first = shards[0]
        tensor = make_wrapper(TorchDTensor, spec.shape, None, None, None, first.dtype, _STRIDED, first.device)
        tensor.shards = shards
        tensor.spec = spec
        return tensor

    def become(self, plain: Array, distributed: TorchDTensor) -> bool:
        if type(plain) is not torch.Tensor or plain.requires_grad or not has_own_memory(plain):
            return False
        try:
            torch.utils.swap_tensors(plain, distributed)
        except RuntimeError:  # a graph or a weak reference holds on to it
            return False
        return True

    def distributed(self, x: Array, distribute: Callable[[Array], Any]) -> Any:
        if not x.is_leaf:
            return distribute(x)
        is_parameter, data = isinstance(x, torch.nn.Parameter), x.detach()
        if not is_parameter and (not user_classes(x) or IDENTITY.overrides(x)):
            return distribute(data).requires_grad_(x.requires_grad)
        IDENTITY.check(x, f"This {type(x).__name__}", is_parameter)
        tensor = distribute(data.as_subclass(torch.Tensor) if user_classes(data) else data)
        if is_parameter:
            mark_as_parameter(tensor)
        IDENTITY.carry(x, tensor.requires_grad_(x.requires_grad))
        return tensor


def _name(func: Any) -> str:
    return str(func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__)


IDENTITY = Identity((TorchDTensor,), internal=("_accumulator", "_is_superseded"))
FRAMEWORK = TorchFramework()
ADAPTERS = AdapterTable(FRAMEWORK, _name, homes=(torch, torch.Tensor))
_cached = ADAPTERS.cached.get
