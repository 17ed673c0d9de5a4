"""What the training layer may ask of a framework's models: `torch.nn.Module` or `mindspore.nn.Cell`."""

import abc
import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from hyper_parallel.base import tree
from hyper_parallel.base.callers import InheritedVar
from hyper_parallel.base.framework import Array, is_array
from hyper_parallel.base.tree import Tree

_ROOT_CLASSES = {("torch", "Module"), ("mindspore", "Cell")}

Module = Any
"""A model or a layer: a `torch.nn.Module` or a `mindspore.nn.Cell`."""

PLAN = "_hyper_parallel_plan"
"""The attribute under which a sharded module keeps its part of the plan."""

Scope = Callable[[], contextlib.AbstractContextManager[object]]
SavingHooks = tuple[Callable[[Array], Any], Callable[[Any], Array]]
"""What autograd calls on a tensor that it saves, and on the result when it needs the tensor back."""

scopes: InheritedVar[tuple[Scope, ...]] = InheritedVar("scopes", default=())
"""What the running layers have set up around themselves. Code that is recomputed later must run in the same."""


def in_current_scopes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which whenever it is called first enters the `scopes` that are in force now."""
    needed = scopes.get()

    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for scope in needed:
                stack.enter_context(scope())
            return function(*args, **kwargs)

    return call if needed else function


def takes_any_tensors(hooks: SavingHooks | None) -> bool:
    """Whether these are known not to care which tensors are saved. Those of a checkpoint match two runs by that."""
    return hooks is None or getattr(getattr(hooks[0], "__self__", None), "takes_any_tensors", False)


class CastObserver(Protocol):
    """Hears of the plain tensors that are copied into another type, and of writes that no version counter may show."""

    def note_cast(self, source: Array, result: Array) -> None: ...

    def note_write(self, x: Array) -> None: ...


class Slot(NamedTuple):
    """A place where a module keeps a parameter or a buffer. Tied weights have several."""

    path: str
    module: Module
    attribute: str
    tensor: Array
    is_parameter: bool


class Memory(NamedTuple):
    """Where a plain tensor's elements are."""

    space: Hashable  # its device, or its storage if that has no address
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class Modules(abc.ABC):
    """One framework's model classes. Both spell their forward hooks alike, so those need nothing here."""

    call_method: str  # the method that runs a module with its hooks
    forward_method: str  # and the one that users write
    tables: tuple[str, ...]  # the attributes in which a module keeps its slots
    containers: tuple[type, ...]  # the classes that only list layers
    parameter_lists: tuple[type, ...] = ()  # and those that only list their parent's parameters

    @abc.abstractmethod
    def children(self, module: Module) -> dict[str, Module]: ...

    @abc.abstractmethod
    def parameters(self, module: Module) -> dict[str, Array]:
        """The module's own parameters, without those of its children."""

    @abc.abstractmethod
    def buffers(self, module: Module) -> dict[str, Array]:
        """The module's own buffers."""

    @abc.abstractmethod
    def replace(self, slot: Slot, tensor: Array) -> None:
        """Change this one slot. `References` reaches the other places where a model keeps the tensor.

        It goes around the framework's checks and hooks, and so around the module's plan.
        """

    @abc.abstractmethod
    def no_grad(self) -> contextlib.AbstractContextManager[object]: ...

    # Models that are declared without storage

    @abc.abstractmethod
    def lacks_storage(self, tensor: Array) -> bool: ...

    @abc.abstractmethod
    def successor(self, declared: Array, value: Array) -> Array:
        """The distributed `value`, made a parameter like `declared` if that is one."""

    @abc.abstractmethod
    def initialize(self, model: Module, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Write to each successor what its declared tensor would start with, if that is known, and to nothing else."""

    # What autograd saves

    @abc.abstractmethod
    def is_recording(self) -> bool:
        """Whether gradients are on."""

    def recording(self) -> contextlib.AbstractContextManager[object]:
        """A block with gradients on, in a framework whose layers can turn them on for themselves."""
        return contextlib.nullcontext()

    def can_hook_saving(self) -> bool:
        """Whether all derivatives stay right if `saving` hooks hand back tensors without their history."""
        return True

    @abc.abstractmethod
    def saving(self, hooks: SavingHooks) -> contextlib.AbstractContextManager[object]: ...

    @abc.abstractmethod
    def saving_hooks(self) -> SavingHooks | None:
        """The hooks that are in force."""

    @abc.abstractmethod
    def noting_casts(self, observer: CastObserver) -> contextlib.AbstractContextManager[object]:
        """A block in which `observer` hears of the casts that the framework's automatic mixed precision makes."""

    @abc.abstractmethod
    def is_recomputed(self, module: Module) -> bool:
        """Whether activation checkpointing sees to it that what this call of `module` saves is not kept for long."""

    @abc.abstractmethod
    def recomputed(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)`` under activation checkpointing."""

    def can_recompute_itself(self, module: Module) -> bool:
        """Whether its class provides for that, and so knows which arguments must not be seen twice."""
        return False

    def recompute_in_own_way(self, module: Module) -> None:
        """Switch that on."""
        raise NotImplementedError

    @abc.abstractmethod
    def origin(self, x: Array) -> Array | None:
        """The computed tensor whose hooks will see the gradient of `x`, even after writes to it. None for a leaf."""

    @abc.abstractmethod
    def detached(self, x: Array) -> Array:
        """The plain `x` without its history."""

    @abc.abstractmethod
    def strided(self, x: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
        """A view of the storage of the plain `x`."""

    def blank(self, kind: type) -> Module:
        """An instance of a class of modules, without attributes."""
        return object.__new__(kind)

    def around_calls(self, module: Module, wrapper: Callable[..., Any]) -> None:
        """Send calls of `module` to ``wrapper(call, *args, **kwargs)``. Unlike a hook, it sees every way out."""
        call = functools.partial(getattr(type(module), self.call_method), module)
        module.__dict__[self.call_method] = functools.partial(wrapper, call)

    # One tensor in the place of another

    @abc.abstractmethod
    def check(self, tensor: Array, name: str) -> None:
        """Raise if no DTensor can take the place of `tensor`."""

    @abc.abstractmethod
    def carry(self, old: Array, new: Array) -> None:
        """Give `new` the attributes and the class of `old`."""

    @abc.abstractmethod
    def inherit(self, old: Array, new: Array) -> None:
        """Called once when `new` takes the place of `old` for good, so that nothing goes on using `old` in silence."""

    def become(self, plain: Array, distributed: Array) -> bool:
        """Turn the object `plain` into `distributed`, which is used up, if that can be done."""
        return False

    @abc.abstractmethod
    def replace_data(self, parameter: Array, data: Array) -> None:
        """Give a distributed parameter the memory and the layout of the distributed `data`."""

    def child_assigned(self, old: Module | None, new: Module | None) -> None:
        if old is not None and new is not None and PLAN in vars(old):
            vars(old)[PLAN].hand_on(old, new)

    # Tensors that share memory

    @abc.abstractmethod
    def memory(self, x: Array) -> Memory | None:
        """None for a tensor that can share none."""

    @abc.abstractmethod
    def sharing(self, old: Array, value: Array) -> Array:
        """As `successor`, with the memory of `value`."""

    def can_share(self, x: Array) -> bool:
        """Whether the successor of `x` works as a view of other memory."""
        return True

    def state_is_live(self, model: Module) -> bool:
        """Whether filling the tensors of ``model.state_dict()`` is all that ``load_state_dict`` would do."""
        return True

    def viewed(self, x: Array) -> Array | None:
        """The tensor that gets the gradient of `x`, if `x` is a view that autograd has recorded."""
        return None

    # A model's parts

    def walk(self, module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
        """The module and all below it, under every path that leads to them."""
        yield path, module
        for name, child in self.children(module).items():
            if child is not None:
                yield from self.walk(child, joined(path, name))

    def current(self, slot: Slot) -> Array:
        """What is in the slot now."""
        return (self.parameters if slot.is_parameter else self.buffers)(slot.module).get(slot.attribute)

    def own_slots(self, module: Module, path: str = "") -> list[Slot]:
        return [
            Slot(joined(path, name), module, name, tensor, is_parameter)
            for is_parameter, tensors in ((True, self.parameters(module)), (False, self.buffers(module)))
            for name, tensor in tensors.items()
            if tensor is not None
        ]

    def slots(self, model: Module) -> list[Slot]:
        return [slot for path, module in self.walk(model) for slot in self.own_slots(module, path)]

    def tied_slots(self, model: Module) -> list[list[Slot]]:
        """The slots of each tensor."""
        tied: dict[int, list[Slot]] = {}
        for slot in self.slots(model):
            tied.setdefault(id(slot.tensor), []).append(slot)
        return list(tied.values())


class References:
    """Where a model keeps tensors: in slots, and in any attribute, list, tuple or dict of a module or a slot's tensor.

    It holds none of the tensors, so each is freed as soon as it is replaced.
    """

    def __init__(self, modules: Modules, model: Module) -> None:
        self._modules = modules
        self._holders: dict[int, list[tuple[Module | Slot, tree.Path]]] = {}
        holders = [module for _, module in modules.walk(model)]
        for holder in (*holders, *(slot._replace(tensor=None) for slot in modules.slots(model))):
            for name, value in self._attributes(holder).items():
                for path, tensor in () if name in modules.tables else _tensors_in(value, (name,)):
                    self._holders.setdefault(id(tensor), []).append((holder, path))

    def _attributes(self, holder: Module | Slot) -> dict[str, Any]:
        attributes: dict[str, Any] = (self._modules.current(holder) if isinstance(holder, Slot) else holder).__dict__
        return attributes

    def redirect(self, slots: Sequence[Slot], old: Array, new: Array) -> None:
        """Put `new` wherever the model has `old`, whose slots these are."""
        for slot in slots:
            self._modules.replace(slot, new)
        self._holders[id(new)] = self._holders.pop(id(old), [])
        for holder, path in self._holders[id(new)]:
            _swapped(self._attributes(holder), path, old, new)


def _tensors_in(value: Tree, path: tree.Path) -> Iterator[tuple[tree.Path, Array]]:
    if is_array(value):
        yield path, value
    elif isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, (*path, key))


def _swapped(value: Tree, path: tree.Path, old: Array, new: Array) -> Tree:
    """`value` with `new` for the `old` at `path`. A list or dict is changed in place, since others may share it."""
    if not path:
        return new if value is old else value
    key = path[0]
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, (tuple, list)) else ()
    if key not in keys or (item := _swapped(value[key], path[1:], old, new)) is value[key]:
        return value
    if isinstance(value, tuple):
        return tree.with_children(value, {**dict(enumerate(value)), key: item})
    value[key] = item
    return value


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_module(value: object) -> bool:
    return is_module_class(type(value))


def is_module_class(kind: type) -> bool:
    return bool(_frameworks_of(kind))


def _frameworks_of(kind: type) -> list[str]:
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    return [framework for framework, _ in _ROOT_CLASSES.intersection(bases)]


def modules_of(model: Module) -> Modules:
    if not is_module(model):
        raise TypeError(f"Expected a mindspore.nn.Cell or a torch.nn.Module, but got {type(model).__name__}.")
    framework = _frameworks_of(type(model))[0]
    modules: Modules = importlib.import_module(f"hyper_parallel.frameworks.{framework}.modules").MODULES
    return modules
