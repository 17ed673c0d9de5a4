"""A CPU tensor's memory as NumPy sees it.

On CPU, MindSpore drops a write to a strided view without an error, and `asnumpy` copies one. So the library reads
and writes its buffers through their addresses, which is also several times quicker than launching a kernel.
"""

import functools

import mindspore as ms
import numpy as np
from mindspore import Tensor

from hyper_parallel.base import Array
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.mindspore import hollow, private


def on_host(x: Array) -> bool:
    """Whether NumPy can reach the values of `x`."""
    return x.device == "CPU" and not (hollow.running and hollow.is_hollow(x))


def uses_cpu_kernels(x: Array) -> bool:
    """The same, but a dry run takes the kernels that a real run on the host would."""
    return x.device in ("CPU", "meta")


@functools.cache
def value_type(dtype: ms.Type) -> np.dtype:
    """NumPy's element type for one of MindSpore's."""
    found: np.dtype = Tensor(0, dtype).asnumpy().dtype
    return found


@functools.cache
def bits_type(dtype: ms.Type) -> np.dtype:
    """The same, but with unsigned integers for bfloat16, which is not one of NumPy's own."""
    return np.dtype(np.uint16) if dtype == ms.bfloat16 else value_type(dtype)


class _Memory:
    """Describes a tensor to NumPy, and keeps its storage alive for as long as the array is."""

    def __init__(self, x: Array, dtype: np.dtype) -> None:
        self._tensor, self._storage = x, x.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "typestr": dtype.str,
            "shape": x.shape,
            "strides": tuple([step * dtype.itemsize for step in x.stride()]),
            "data": (self._storage.data_ptr() + x.storage_offset() * dtype.itemsize, False),
        }


def memory_of(x: Array) -> np.ndarray:
    """A writable array that shares the memory of `x`, a tensor on the host."""
    dtype = bits_type(x.dtype)
    if x.has_init:
        x.init_data()
    return np.asarray(_Memory(x, dtype)) if x.size else np.empty(x.shape, dtype)


def from_bits(array: np.ndarray, like: Array) -> Array:
    """The opposite, for a contiguous array and the element type of `like`."""
    return Tensor.from_numpy(array.view(value_type(like.dtype)))


def fills_storage(x: Array) -> bool:
    """Whether `x` is all of its storage, in order. These are the only tensors that CPU kernels can write."""
    return bool(x.is_contiguous() and not x.storage_offset() and x.nbytes == x.untyped_storage().nbytes())


def without_view(x: Tree) -> Tree:
    """`x`, or a tensor with the same memory that MindSpore does not know to be a view, where there can be one."""
    if type(x) is Tensor and on_host(x) and x.size and not private.is_tracked(x) and fills_storage(x):
        return from_bits(memory_of(x), x)
    return x
