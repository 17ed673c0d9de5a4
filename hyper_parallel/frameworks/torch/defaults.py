"""Adapters for the functions that are no ops, and for those that are written in terms of other functions."""

import functools
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType
from typing import Any, NoReturn

import torch
from torch import Tensor

from hyper_parallel.base import Kernel, LayoutError, tree
from hyper_parallel.frameworks.adapter_table import Adapter
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.attributes import Attributes
from hyper_parallel.frameworks.torch.autograd import differentiable
from hyper_parallel.frameworks.torch.composites import composites, run_body
from hyper_parallel.frameworks.torch.copying import Copyable
from hyper_parallel.frameworks.torch.tensor import ADAPTERS
from hyper_parallel.tensor import DTensor, Operand, is_dtensor

_WITHHELD: dict[Kernel, str] = {torch.nn.functional.l1_loss: "weight", torch.chain_matmul: "out"}


def add_default_adapters() -> None:
    """Call after the adapters of the ops have been imported, since those come first."""
    for key, adapter in (*_own_members(), *_special_cases(), *((func, run_body) for func in composites())):
        ADAPTERS.adapters.setdefault(key, adapter)
    for key in _WITHHELD:
        ADAPTERS.adapters[key] = functools.partial(_adapt_withheld, ADAPTERS.adapters.get(key))


def with_withheld(func: Kernel, kwargs: dict[str, Any]) -> dict[str, Any]:
    """PyTorch forgets to hand one argument of some functions to the hook, so it is read from the call's frame."""
    if func not in _WITHHELD:
        return kwargs
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is func.__code__)
    value = next(frames).f_locals[_WITHHELD[func]]
    return kwargs if value is None else {**kwargs, _WITHHELD[func]: value}


def _adapt_withheld(adapter: Adapter | None, func: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    completed = with_withheld(func, kwargs)
    if completed is kwargs:
        return adapter(func, *args, **kwargs) if adapter else NotImplemented
    return run_body(func, *args, **completed)


def _own_members() -> Iterator[tuple[Kernel, Adapter]]:
    """``torch.numel(x)`` and ``Tensor.size(x)`` mean the methods that a DTensor defines for itself."""
    for name in {*vars(Attributes), *vars(differentiable.Differentiable), *vars(Copyable)} - {"layout"}:
        member = getattr(Tensor, name, None)
        if callable(member):
            for key in filter(callable, (member, getattr(torch, name, None))):
                yield key, functools.partial(_call_member, name)
        elif isinstance(member, GetSetDescriptorType):
            yield member.__get__, lambda _, tensor, name=name: getattr(tensor, name)
            yield member.__set__, lambda _, tensor, value, name=name: setattr(tensor, name, value)


def _call_member(name: str, _: Kernel, tensor: Operand, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, DTensor):
        return getattr(tensor, name)(*args, **kwargs)
    return getattr(Attributes, name)(tensor, *args, **kwargs) if hasattr(Attributes, name) else NotImplemented


def _special_cases() -> Iterator[tuple[Kernel, Adapter]]:
    yield torch.autograd.backward, differentiable.backward
    yield torch.autograd.grad, differentiable.grad
    yield private.has_compatible_shallow_copy_type, _can_take_data
    yield torch.result_type, _on_shells
    yield Tensor.__repr__, lambda _, tensor, **__: repr(tensor)
    yield Tensor.__dir__, lambda _, tensor: object.__dir__(tensor)
    for name, member in vars(private.TensorBase).items():
        if isinstance(member, GetSetDescriptorType) and name not in ("T", "H", "mT", "mH", "real", "imag"):
            yield from ((member.__get__, _on_wrapper), (member.__set__, _on_wrapper))
    yield Tensor.record_stream, _on_each_shard
    yield private.make_dual, _refuse_forward_mode
    yield private.unpack_dual, lambda _, tensor, *__, **___: (tensor, None)
    for key in (torch.as_strided, Tensor.as_strided, torch.as_strided_, Tensor.as_strided_, Tensor.resize_):
        yield key, _refuse_strided_view


def _on_wrapper(func: Kernel, *args: Any) -> Any:
    with private.without_torch_function():
        return func(*args)


def _can_take_data(func: Kernel, *tensors: Tensor) -> bool:
    return all(map(is_dtensor, tensors)) and func(*(tensor.shards[0] for tensor in tensors))


def _on_shells(func: Kernel, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree.map_leaves(
        lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), (args, kwargs), is_dtensor
    )
    return func(*args, **kwargs)


def _on_each_shard(func: Kernel, tensor: DTensor, *args: Any) -> None:
    for shard in tensor.shards:
        func(shard, *args)


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise LayoutError("Forward-mode gradients of DTensors are not supported. Use backward or differentiable.grad.")


def _refuse_strided_view(func: Kernel, tensor: DTensor, *_: Any, **__: Any) -> Any:
    """These read the memory behind a tensor, which matches its values only if it is no view."""
    if any(private.is_view(shard) or not shard.is_contiguous() for shard in tensor.shards):
        raise LayoutError(
            f"{func.__name__} depends on how one device would lay out the base of this view. Call it on a clone()."
        )
    return NotImplemented
