"""Makes distributed tensors shard by shard, so that no rank ever holds the whole.

Each factory takes a shape and a layout, or a shape, a mesh and placements. The framework is that of `dtype`
(``torch.float32``, ``mindspore.int64``), or is named by `framework`, and is otherwise NumPy.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import Array, Framework, dtype_named, framework_named, framework_of
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.layout import DeviceMesh, Layout, Placement, converted, whole_numbers
from hyper_parallel.ops.creation import random, splitmix
from hyper_parallel.tensor import DTensor, Why, chosen_layout, hosted, moved, wrap

Shape = int | Sequence[int]
Where = Layout | DeviceMesh
Placements = Sequence[Placement] | None
TypeLike = Any
"""An element type of NumPy, PyTorch or MindSpore, or its name."""

_DEFAULT_TYPES: dict[Any, str] = {
    (bool, np.bool_): "bool",
    numbers.Integral: "int64",
    numbers.Real: "float32",
    numbers.Complex: "complex64",
}


@recorded(Kind.CALL_OUT)
def zeros(
    shape: Shape, layout: Where, placements: Placements = None, *, dtype: TypeLike = None, framework: str | None = None
) -> DTensor:
    """Zeros, by default of float32."""
    return full(shape, 0.0, layout, placements, dtype=dtype, framework=framework)


@recorded(Kind.CALL_OUT)
def ones(
    shape: Shape, layout: Where, placements: Placements = None, *, dtype: TypeLike = None, framework: str | None = None
) -> DTensor:
    """Ones, by default of float32."""
    return full(shape, 1.0, layout, placements, dtype=dtype, framework=framework)


@recorded(Kind.CALL_OUT)
def full(
    shape: Shape,
    value: complex,
    layout: Where,
    placements: Placements = None,
    *,
    dtype: TypeLike = None,
    framework: str | None = None,
) -> DTensor:
    """`value` everywhere, by default as bool, int64, float32 or complex64."""
    target = _layout(shape, layout, placements)
    like = _example(dtype, framework, target, _default_type("full", value))
    return _made(target, like, lambda xp, rank: xp.full(target.local_shape(rank), value, like))


@recorded(Kind.CALL_OUT)
def empty(
    shape: Shape, layout: Where, placements: Placements = None, *, dtype: TypeLike = None, framework: str | None = None
) -> DTensor:
    """Uninitialised storage, by default of float32. Its replicas differ until it is written."""
    target = _layout(shape, layout, placements)
    like = _example(dtype, framework, target)
    return _made(target, like, lambda xp, rank: xp.empty(target.local_shape(rank), like))


@recorded(Kind.CALL_OUT)
def arange(
    *args: Any,
    layout: Where | None = None,
    placements: Placements = None,
    dtype: TypeLike = None,
    framework: str | None = None,
) -> DTensor:
    """``arange([start,] stop[, step], layout)``: evenly spaced numbers, by default as int64 or float32."""
    count = next((i for i, arg in enumerate(args) if isinstance(converted(arg), (Layout, DeviceMesh))), len(args))
    bounds = args[:count]
    where: list[Any] = [*args[count:], *(arg for arg in (layout, placements) if arg is not None)]
    if not 1 <= count <= 3 or not 1 <= len(where) <= 2 or not all(isinstance(arg, numbers.Real) for arg in bounds):
        raise TypeError(f'arange takes 1 to 3 numbers and a layout, as in arange(8, layout("dp")), but got {args}.')
    start, stop, step = (0, *bounds, 1) if count == 1 else (*bounds, 1)[:3]
    if step == 0 or not all(map(math.isfinite, bounds)):
        raise ValueError(f"arange needs finite bounds and a step other than zero, but got {bounds}.")
    is_whole = all(isinstance(arg, numbers.Integral) for arg in bounds)
    size = len(range(start, stop, step)) if is_whole else max(math.ceil((stop - start) / step), 0)
    target = _layout(size, *where)
    like = _example(dtype, framework, target, "int64" if is_whole else "float32")

    def shard(xp: Framework, rank: int) -> Array:
        values = start + target.local_indices(0, rank) * step
        return xp.cast(xp.from_numpy(values, like), xp.dtype(like)) if values.size else xp.empty((0,), like)

    return _made(target, like, shard)


@recorded(Kind.CALL_OUT)
def rand(
    shape: Shape, layout: Where, placements: Placements = None, *, dtype: TypeLike = None, framework: str | None = None
) -> DTensor:
    """Uniform in [0, 1), by default as float32. After `hp.manual_seed` it is the same in every layout."""
    return _random("rand", _layout(shape, layout, placements), dtype, framework)


@recorded(Kind.CALL_OUT)
def randn(
    shape: Shape, layout: Where, placements: Placements = None, *, dtype: TypeLike = None, framework: str | None = None
) -> DTensor:
    """Standard normal, by default as float32. After `hp.manual_seed` it is the same in every layout."""
    return _random("randn", _layout(shape, layout, placements), dtype, framework)


def _random(name: str, target: Layout, dtype: TypeLike, framework: str | None) -> DTensor:
    like = _example(dtype, framework, target)
    element = framework_of(like).dtype(like)
    if element.kind != "f":
        raise TypeError(f"{name} makes real floats, but got the dtype {element}. Use one such as float32.")
    distribution = splitmix.uniform(0, 1, element) if name == "rand" else splitmix.normal(0, 1)
    return _opened(random.draw(distribution, target.with_pending(()), like), target)


def _layout(shape: Shape, layout: Where, placements: Placements = None) -> Layout:
    sizes = whole_numbers((shape,) if isinstance(shape, numbers.Integral) else shape, "A shape", 0)
    return chosen_layout(layout, placements, len(sizes)).with_shape(sizes)


def _default_type(name: str, value: Any) -> str:
    for kind, default in _DEFAULT_TYPES.items():
        if isinstance(value, kind):
            return default
    raise TypeError(f"{name} takes a shape, a number and a layout, but got {value!r} as the number.")


def _example(dtype: TypeLike, framework: str | None, layout: Layout, default: str = "float32") -> Array:
    """A plain tensor of the wanted framework, element type and device."""
    package = type(dtype).__module__.partition(".")[0]
    owner = package if package in ("torch", "mindspore") else None
    if framework not in (None, *random.FRAMEWORK_NAMES):
        raise ValueError(f"Unknown framework {framework!r}. Use one of {random.FRAMEWORK_NAMES}.")
    if owner and framework not in (None, owner):
        raise TypeError(f"The dtype {dtype} belongs to {owner}, but the framework is {framework!r}. Give only one.")
    if owner or dtype == "bfloat16":
        name = str(dtype).removeprefix("torch.").lower()
    else:
        name = np.dtype(default if dtype is None else dtype).name
    if dtype_named(name).kind == "?":
        raise TypeError(f"A tensor of {dtype} cannot be distributed. Use a type of number.")
    xp = framework_named(owner or framework or "numpy")
    return xp.to_device(xp.cast(xp.from_numpy(np.zeros(1, np.float32)), dtype_named(name)), layout.mesh.device_type)


def _made(target: Layout, like: Array, shard: Callable[[Framework, int], Array]) -> DTensor:
    xp = framework_of(like)
    shards = [shard(xp, rank) for rank in hosted(target.mesh)] or [xp.empty((0,), like)]
    return _opened(wrap(xp, shards, target.with_pending(())), target)


def _opened(tensor: DTensor, target: Layout) -> DTensor:
    """The settled `tensor` with the reductions of `target` pending, which moves nothing."""
    return moved(tensor, target, Why("factory", "a new tensor is made pending", asked=True))
