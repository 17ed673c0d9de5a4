"""MindSpore's DTensor, which intercepts through `__fallback__`, above autograd."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from mindspore import Parameter, Tensor, mint

from hyper_parallel.base import Array, BoundedCache, DType, LayoutError, is_array, tree
from hyper_parallel.base.modules import CastObserver
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import assign, at_rest
from hyper_parallel.frameworks.adapter_table import AdapterTable
from hyper_parallel.frameworks.identity import Identity, dress, user_classes
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.autograd import views
from hyper_parallel.frameworks.mindspore.calls import function_for, same_on_all_ranks
from hyper_parallel.frameworks.mindspore.primitives import NATIVE_DTYPES, MindSporePrimitives
from hyper_parallel.layout import Layout
from hyper_parallel.ops.rules import strides_of
from hyper_parallel.ops.shaping.dim_map import dense_strides
from hyper_parallel.tensor import (
    DTensor,
    Planned,
    TensorSpec,
    Why,
    note_overwrite,
    planned_of,
    set_planned,
    storage_of,
    whole,
    wrap,
)


def intercept(_: Any, native: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
    """Serve a function or method. Legacy primitives are caught before they get here: see `missed_calls`."""
    name = native.name
    func, repeated = function_for(name, native), ADAPTERS.cached.get(name)
    if repeated is None or func.lasts:
        return ADAPTERS.call(name, func, tuple(args), kwargs or {})
    return repeated(*args, **kwargs or {})


class MindSporeDTensor(DTensor, Tensor):
    """A shell of the global shape on the meta device, so that a kernel which slips past every hook raises.

    The adapter table knows a call by the name of its primitive.
    """

    __slots__ = ("shards", "spec")  # so that most results never need a dict
    __fallback__ = intercept
    is_meta = False

    @property
    def device(self) -> str:
        return str(self.shards[0].device)

    @property
    def data(self) -> "MindSporeDTensor":
        """The same memory, unknown to autograd."""
        return alias(self, [shard.data for shard in self.shards])

    @data.setter
    def data(self, value: Tensor) -> None:
        self.assign_value(value)

    def assign_value(self, value: Tensor) -> "MindSporeDTensor":
        note_overwrite(self)
        with private.no_grad():
            assign(self, value, "assign_value")
        return self

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(step * self.itemsize for step in self._steps())

    def stride(self, dim: int | None = None) -> int | list[int]:
        """The strides that this tensor has on one device. Those of the shards would let the ranks disagree."""
        return self._steps() if dim is None else self._steps()[dim]

    def _steps(self) -> list[int]:
        return list(strides_of(self) or dense_strides(self.spec.shape))

    def is_contiguous(self) -> bool:
        return strides_of(self) is None

    def contiguous(self) -> "MindSporeDTensor":
        return self if self.is_contiguous() else copy_of(self)

    def __getitem__(self, index: object) -> Tensor:
        return ADAPTERS.call("__getitem__", operator.getitem, (self, index), {})

    def __setitem__(self, index: object, value: object) -> None:
        ADAPTERS.call("__setitem__", set_item, (self, index, value), {})

    def __str__(self) -> str:
        return repr(self)

    @at_rest
    def __copy__(self) -> "MindSporeDTensor":
        twin = self.clone() if isinstance(self, Parameter) else copy_of(self.data)
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "MindSporeDTensor":
        twin = memo[id(self)] = self.__copy__()
        twin.__dict__.update(copy.deepcopy(IDENTITY.attributes(self), memo))
        return twin

    def __reduce_ex__(self, _: SupportsIndex) -> tuple[object, ...]:
        """Only the hosted shards are pickled, so nothing is communicated."""
        arrays = [FRAMEWORK.to_numpy(shard) for shard in self.shards]
        return _rebuilt, (arrays, self.spec.dtype, self.layout), self.__getstate__()

    def __getstate__(self) -> "State":
        settings = {name: getattr(self, name) for name in _SETTINGS if isinstance(self, Parameter)}
        return IDENTITY.attributes(self), user_classes(self), settings, planned_of(self)

    def __setstate__(self, state: "State") -> None:
        attributes, classes, settings, planned = state
        dress(self, attributes, classes)
        set_planned(self, planned)
        for name, value in settings.items():
            setattr(self, name, value)


State = tuple[dict[str, Any], tuple[type, ...], dict[str, Any], Planned | None]
"""What a copy or a pickle keeps besides the values: attributes, the user's classes, settings and the plan."""


def _rebuilt(arrays: list[np.ndarray], dtype: DType, layout: Layout) -> DTensor:
    return wrap(FRAMEWORK, [FRAMEWORK.from_numpy(array.copy(), dtype=dtype) for array in arrays], layout)


def alias(tensor: DTensor, shards: list[Array]) -> MindSporeDTensor:
    """Another tensor with the memory of `tensor`, which `shards` share."""
    other = FRAMEWORK.wrap(shards, tensor.spec)
    other.whole_strides = strides_of(tensor)
    storage_of(tensor).add(other)
    return other


def copy_of(tensor: DTensor) -> MindSporeDTensor:
    return FRAMEWORK.wrap([FRAMEWORK.clone(shard) for shard in tensor.shards], tensor.spec)


def set_item(x: Array, index: object, value: object) -> None:
    x[index] = value


def value_of(tensor: DTensor, name: str) -> Array:
    """The whole value, for a reader that autograd does not follow."""
    with private.no_grad():
        return whole(tensor, Why(name, f"{name} reads the whole value of {tensor.spec!r}", asked=True))


def _reader(name: str) -> Callable[..., Any]:
    def read(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(value_of(self, name.strip("_")), name)(*args, **kwargs)

    read.__name__ = name
    return read


def _refusal(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(self: DTensor, *_: Any, **__: Any) -> NoReturn:
        raise LayoutError(f"{name} works on one block of memory, but {self.spec!r} is distributed. {remedy}")

    return refuse


READERS = ("asnumpy", "item", "tolist", "get_bytes", "__bool__", "__int__", "__float__", "__index__")
_REFUSED = {
    "Call it on to_local() or full_tensor().": (
        *("data_ptr", "storage", "untyped_storage", "storage_offset", "to_dlpack", "pin_memory"),
        *("move_to", "to_", "set_", "delete_", "offload", "set_device_address"),
    ),
    "Use astype, which returns a new tensor.": ("set_dtype",),
    "Ask hp.value_and_grad for the gradient, or use ops.InsertGradientOf.": ("register_hook", "requires_grad_"),
}
for _each in (*READERS, *private.INTERNAL_READERS):
    setattr(MindSporeDTensor, _each, _reader(_each))
setattr(MindSporeDTensor, private.SEAMS["assign value"].name, MindSporeDTensor.assign_value)
for _remedy, _names in _REFUSED.items():
    for _each in _names:
        setattr(MindSporeDTensor, _each, _refusal(_each, _remedy))


def new_shell(spec: TensorSpec) -> Array:
    with private.no_grad():
        return mint.empty(spec.shape, dtype=NATIVE_DTYPES[spec.dtype], device="meta")


_shells: BoundedCache[Array] = BoundedCache(8192)
_recent_shells, _make_subclass = _shells.recent, private.make_subclass


IDENTITY = Identity((MindSporeDTensor, Parameter), private.PARAMETER_INTERNALS)
_SETTINGS = ("layerwise_parallel", "parallel_optimizer", "parallel_optimizer_comm_recompute", "comm_fusion", "key")
"""What a Parameter keeps outside its dict."""


def check_parameter(parameter: Parameter, name: str) -> None:
    IDENTITY.check(parameter, name, is_parameter=True)
    if not isinstance(parameter, DTensor) and parameter.hooks():
        raise LayoutError(f"{name} has a hook, which a DTensor cannot have. Use ops.InsertGradientOf in its cell.")


def parameter_like(old: Parameter, value: DTensor) -> Parameter:
    """A copy of `value` with the name, settings, attributes and class of `old`."""
    new = Parameter(value, old.name, old.requires_grad)
    for name in _SETTINGS:
        setattr(new, name, getattr(old, name))
    IDENTITY.carry(old, new)
    return new


class MindSporeFramework(MindSporePrimitives):
    unlinks_views = True

    def __init__(self) -> None:
        super().__init__()
        self.cast_observers: list[CastObserver] = []  # see `Modules.noting_casts`

    def wrap(self, shards: list[Array], spec: TensorSpec) -> MindSporeDTensor:
        shell = _recent_shells.get(spec)
        if shell is None:
            shell = _shells.put(spec, new_shell(spec))
        tensor: MindSporeDTensor = _make_subclass(MindSporeDTensor, shell)
        tensor.shards, tensor.spec = shards, spec
        return tensor

    def before_write(self, tensor: DTensor) -> None:
        views.renew_memory(tensor)

    def after_write(self, tensor: DTensor) -> None:
        views.refuse_gradients_of_aliases(tensor)

    def distributed(self, x: Array, distribute: Callable[[Array], Tensor]) -> Tensor:
        if not isinstance(x, Parameter):
            return distribute(x)
        check_parameter(x, f"The parameter {x.name!r}")
        with private.no_grad():
            value = distribute((x.init_data() if x.has_init else x).data)
        return parameter_like(x, value)

    def call_whole(self, call: Callable[[], Tree], agree: Callable[[int], int]) -> Tree:
        """A random kernel keeps a generator of its own, which cannot be seeded from here. So ranks compare draws."""

        def check(name: str, result: Tree) -> None:
            ours = hash(tuple(map(self.checksum, tree.leaves(result, is_array))))
            if agree(ours) != ours:
                raise LayoutError(
                    f"{name} has no distributed rule, and drew different random numbers on different ranks. Call "
                    "hp.manual_seed with one number on all ranks before building the model."
                )

        token = same_on_all_ranks.set(check)
        try:
            return call()
        finally:
            same_on_all_ranks.reset(token)


FRAMEWORK = MindSporeFramework()
ADAPTERS = AdapterTable(FRAMEWORK, str)
