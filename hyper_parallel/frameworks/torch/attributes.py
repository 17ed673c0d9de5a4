"""What a PyTorch DTensor says about itself, and how its values are read. None of this passes the dispatcher."""

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import DTypeLike

from hyper_parallel.base import LayoutError
from hyper_parallel.dispatch import at_rest
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.primitives import NATIVE_DTYPES
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor import DTensor, Why, whole


class Attributes(DTensor):
    """The metadata of the whole tensor, which counts as dense and row-major however its shards are strided."""

    @property
    def layout(self) -> Layout:
        """The distributed layout. PyTorch's own code means something else by this name, and is told `strided`."""
        return torch.strided if sys._getframe(1).f_globals.get("__name__", "")[:6] == "torch." else self.spec.layout

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.spec.shape)

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def dtype(self) -> torch.dtype:
        return NATIVE_DTYPES[self.spec.dtype.name]

    @property
    def nbytes(self) -> int:
        return self.numel() * self.spec.dtype.itemsize

    def size(self, dim: int | None = None) -> torch.Size | int:
        return torch.Size(self.spec.shape) if dim is None else self.spec.shape[self._checked(dim)]

    def dim(self) -> int:
        return self.spec.ndim

    def numel(self) -> int:
        return math.prod(self.spec.shape)

    ndimension, nelement = dim, numel

    def __len__(self) -> int:
        if not self.spec.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.spec.shape[0]

    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        strides = self._shell().stride()
        return strides if dim is None else strides[self._checked(dim)]

    def storage_offset(self) -> int:
        return 0

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return memory_format == torch.contiguous_format or self._shell().is_contiguous(memory_format=memory_format)

    def dim_order(self, **options: Any) -> tuple[int, ...]:
        return tuple(self._shell().dim_order(**options))

    def is_same_size(self, other: torch.Tensor) -> bool:
        return bool(self.shape == other.shape)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The whole value. It is read-only, because a write to it could not reach the shards."""
        array: np.ndarray = _whole(self, "numpy").numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DTensor cannot become an ndarray without a copy. Allow one, or use to_local().")
        return np.array(self.numpy(), dtype, copy=True) if copy else np.asarray(self.numpy(), dtype)

    def __format__(self, spec: str) -> str:
        return format(_readable(self, "format"), spec) if spec or not self.spec.ndim else repr(self)

    def __contains__(self, element: Any) -> bool:
        return bool((self == element).any())

    def _checked(self, dim: int) -> int:
        if not -self.spec.ndim <= dim < self.spec.ndim:
            raise IndexError(f"Dimension {dim} is out of range for a tensor of {self.spec.ndim} dims.")
        return dim

    def _shell(self) -> torch.Tensor:
        return torch.empty(self.spec.shape, device="meta")


def _whole(tensor: DTensor, name: str) -> torch.Tensor:
    return whole(tensor, Why(name, f"{name} reads the whole value of {tensor.spec!r}", asked=True))


def _readable(tensor: DTensor, name: str) -> torch.Tensor:
    """The whole value, which may be a shard itself and so must not be handed out."""
    layout, shard = tensor.spec.layout, tensor.shards[0]
    is_whole = not layout.pending and not layout.sharded_axes and shard.shape == tensor.spec.shape
    is_whole &= not isinstance(layout.mesh, Stage)  # whose values the other stages ask for too
    return (shard if is_whole else _whole(tensor, name)).detach()


def _reader(name: str) -> Callable[[DTensor], Any]:
    def read(self: DTensor) -> Any:
        return getattr(_readable(self, name), name)()

    read.__name__ = name
    return read


def _shard_attribute(name: str) -> property:
    return property(lambda self: getattr(self.shards[0], name))


def _shard_method(name: str) -> Callable[[DTensor], Any]:
    return lambda self: getattr(self.shards[0], name)()


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise LayoutError(f"A DTensor has no one block of memory for {name}. Call that on its to_local() instead.")

    return refuse


_READERS = ("item", "tolist", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__")
_KINDS = ("cpu", "cuda", "npu", "xpu", "mps", "xla", "ipu", "mtia", "maia", "vulkan", "meta")
_FORMATS = ("sparse", "sparse_csr", "mkldnn", "nested", "quantized")
_SHARD_ATTRIBUTES = ("device", "itemsize", *(f"is_{each}" for each in (*_KINDS, *_FORMATS)))
_SHARD_METHODS = (
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "is_pinned", "is_shared"),
    *("element_size", "get_device", *private.TENSOR_METHODS),
)
_OF_MEMORY = ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "is_set_to", "__dlpack__")

for _names, _make in (
    (_READERS, _reader),
    (_SHARD_ATTRIBUTES, _shard_attribute),
    (private.TENSOR_ATTRIBUTES, lambda name: property(at_rest(_shard_attribute(name).__get__))),
    (_SHARD_METHODS, _shard_method),
    (_OF_MEMORY, _refusal),
):
    for _name in _names:
        setattr(Attributes, _name, _make(_name))
