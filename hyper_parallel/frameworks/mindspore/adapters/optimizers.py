"""The primitives with which MindSpore's optimizers update a Parameter.

Fused kernels that are not elementwise, like Lamb's, must not be listed.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor, ops

from hyper_parallel.dispatch import assign
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS
from hyper_parallel.ops.elementwise.updates import optimizer_update


class _Places(NamedTuple):
    written: tuple[int, ...]
    gradient: int
    returns_state: bool = True  # or else the parameter alone


_KERNELS = {
    "Adam": _Places((0, 1, 2), 9),
    "AdamWeightDecay": _Places((0, 1, 2), 8),
    "ApplyAdaMax": _Places((0, 1, 2), 8),
    "ApplyAdadelta": _Places((0, 1, 2), 6),
    "ApplyAdagrad": _Places((0, 1), 3),
    "ApplyAdagradV2": _Places((0, 1), 3),
    "ApplyAdamWithAmsgradV2": _Places((0, 1, 2, 3), 10),
    "ApplyCenteredRMSProp": _Places((0, 1, 2, 3), 4, False),
    "ApplyFtrl": _Places((0, 1, 2), 3, False),
    "ApplyGradientDescent": _Places((0,), 2, False),
    "ApplyMomentum": _Places((0, 1), 3, False),
    "ApplyProximalAdagrad": _Places((0, 1), 5),
    "ApplyRMSProp": _Places((0, 1, 2), 4, False),
    "SGD": _Places((0, 3, 5), 1, False),
}

ADAPTERS.local(optimizer_update)(ops.ApplyGradientDescent)


@ADAPTERS.serve(*_KERNELS)
def _adapt_update(func: Function, *args: Any) -> Result:
    written, gradient, returns_state = _KERNELS[func.name]

    def kernel(*local: Any) -> None:
        prepared = list(local)
        prepared[gradient] = _dense(local[gradient])
        for place in written:
            prepared[place] = _with_dims(host.without_view(local[place]))
        func.as_given(*prepared)

    with _unrecorded():
        optimizer_update.apply(func.name, kernel, args, written, gradient)
    return tuple(args[place] for place in written) if returns_state else args[0]


def _unrecorded() -> contextlib.AbstractContextManager[object]:
    """`no_grad`, only where it matters: `hp.compile` keeps no kernels of a call that changes a mode."""
    return private.no_grad() if private.is_recording() else contextlib.nullcontext()


def _dense(gradient: Tensor) -> Tensor:
    """These kernels refuse part of a storage, as a reduced gradient is of its bucket. This seldom needs a copy."""
    if not host.on_host(gradient):
        return gradient.contiguous()
    if gradient.ndim and host.fills_storage(gradient):
        return gradient
    return host.from_bits(np.ascontiguousarray(host.memory_of(gradient)), gradient)


def _with_dims(x: Tensor) -> Tensor:
    """Some CPU kernels refuse a tensor without dims, so they get its memory as a vector. `_dense` gives one too."""
    return x if x.ndim or not host.on_host(x) else host.from_bits(host.memory_of(x).reshape(1), x)


_NEW_VALUES = {"Assign": lambda _, value: value, "AssignAdd": ops.add, "AssignSub": ops.sub}


@ADAPTERS.serve(*_NEW_VALUES)
def _adapt_assign(func: Function, variable: Tensor, value: Tensor | float) -> Result:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (variable.shape, variable.dtype):
        return NotImplemented
    with _unrecorded():
        return assign(variable, _NEW_VALUES[func.name](variable, value), func.name)


@ADAPTERS.serve("Load", "Depend")
def _adapt_ordering(_: Function, value: Any, __: object) -> Result:
    return value


@ADAPTERS.serve("Size")
def _adapt_size(_: Function, x: Tensor) -> Result:
    return x.size


@ADAPTERS.serve("TensorShape")
def _adapt_tensor_shape(func: Function, x: Tensor) -> Result:
    return Tensor(x.shape, func(Tensor([0])).dtype)
