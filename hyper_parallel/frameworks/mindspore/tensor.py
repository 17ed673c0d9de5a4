"""MindSpore's DTensor, which intercepts through `__fallback__`, above autograd."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from hyper_parallel.base.cache import BoundedCache
from hyper_parallel.base.framework import Array
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.calls import function_for
from hyper_parallel.frameworks.mindspore.primitives import NATIVE_DTYPES, MindSporePrimitives
from hyper_parallel.frameworks.routing import Router
from hyper_parallel.tensor.dtensor import DTensor, whole
from hyper_parallel.tensor.spec import TensorSpec
from hyper_parallel.tensor.strict import Why


def intercept(_: Any, native: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
    """Route a function or method. Legacy primitives are caught before they get here: see `guards`."""
    name = native.name
    return ROUTER.call(name, function_for(name, native), tuple(args), kwargs or {})


class MindSporeDTensor(DTensor, Tensor):
    """A shell of the global shape with no storage. The router knows a call by the name of its primitive."""

    __fallback__ = intercept

    @property
    def device(self) -> str:
        return str(self._shards[0].device)

    def __getitem__(self, index: Any) -> Any:
        return ROUTER.call("__getitem__", operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        ROUTER.call("__setitem__", set_item, (self, index, value), {})

    def __str__(self) -> str:
        return repr(self)


def set_item(x: Array, index: Any, value: Any) -> None:
    x[index] = value


def value_of(tensor: DTensor, name: str) -> Array:
    return whole(tensor, Why(name, f"{name} reads the whole value of {tensor._spec!r}", asked=True))


def _reader(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(value_of(self, name), name)(*args, **kwargs)


for _each in ("asnumpy", "item", "tolist", "get_bytes", "__bool__", "__int__", "__float__", "__index__"):
    setattr(MindSporeDTensor, _each, _reader(_each))


def new_shell(spec: TensorSpec) -> Array:
    """One element, broadcast. An op that slipped past every hook would give NaN, or an index out of any range."""
    dtype = spec.dtype
    poison = np.nan if dtype.is_inexact else dtype.identity("min")
    return Tensor(np.array(poison), NATIVE_DTYPES[dtype]).broadcast_to(spec.shape)


_shells: BoundedCache[Array] = BoundedCache(8192)


class MindSporeFramework(MindSporePrimitives):
    def wrap(self, shards: list[Array], spec: TensorSpec) -> MindSporeDTensor:
        shell = _shells.get(spec)
        if shell is None:
            shell = _shells.put(spec, new_shell(spec))
        tensor: MindSporeDTensor = private.make_subclass(MindSporeDTensor, shell)
        tensor._shards, tensor._spec = shards, spec
        return tensor


FRAMEWORK = MindSporeFramework()
ROUTER = Router(FRAMEWORK, str)
