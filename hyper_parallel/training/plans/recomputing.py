"""A plan's ``:recompute``, which refuses a module that would do anything twice."""

import functools
import numbers
import types
from collections.abc import Hashable
from typing import Any

from hyper_parallel.base import Kernel, LayoutError, tree
from hyper_parallel.base.modules import Module, is_module, modules_of
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.training.plans.materialize import writes_to

_CONSTANTS = (numbers.Number, str, bytes, slice, type, types.NoneType, types.FunctionType, types.BuiltinFunctionType)
_FRAMEWORKS = ("torch", "mindspore")  # whose other objects are types, devices and the like


def recompute(path: str, module: Module) -> None:
    modules = modules_of(module)
    own = vars(module).get(modules.forward_method)
    if isinstance(own, _Recomputed):
        return
    if modules.can_recompute_itself(module):
        modules.recompute_in_own_way(module)
    else:
        module.__dict__[modules.forward_method] = _Recomputed(module, own)
    guard = _Guard(path)
    module.register_forward_pre_hook(guard.before, with_kwargs=True)
    module.register_forward_hook(guard.after)


class _Recomputed:
    """Stands for a module's forward method, which is its class's unless it had its `own`. Its hooks run only once."""

    def __init__(self, module: Module, own: Kernel | None) -> None:
        self._module, self._own, self._modules = module, own, modules_of(module)

    @property
    def __wrapped__(self) -> Kernel:
        return self._own or getattr(type(self._module), self._modules.forward_method).__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._modules.is_recording():
            return self.__wrapped__(*args, **kwargs)
        return self._modules.recomputed(functools.partial(self._with_names, tuple(kwargs)), *args, *kwargs.values())

    def _with_names(self, names: tuple[str, ...], *values: Any) -> Any:
        """Keywords pass the framework by position, so that it sees their tensors and takes none for its own."""
        count = len(values) - len(names)
        return self.__wrapped__(*values[:count], **dict(zip(names, values[count:])))


def obstacle_in(module: Module, args: Tree, kwargs: Tree) -> object | None:
    """An argument that the module might change, as it would a cache."""
    if modules_of(module).can_recompute_itself(module):
        return None
    return next(iter(tree.leaves((args, kwargs), _may_change)), None)


def _may_change(value: object) -> bool:
    if isinstance(value, (*_CONSTANTS, tuple, list, dict)) or is_tensor(value) or is_module(value):
        return False
    return type(value).__module__.partition(".")[0] not in _FRAMEWORKS


def state_of(module: Module) -> dict[str, Hashable]:
    """For each of its buffers and untrained parameters, something that changes when that is written."""
    slots = modules_of(module).slots(module)
    return {
        slot.path: writes_to(slot.tensor) for slot in slots if not (slot.is_parameter and slot.tensor.requires_grad)
    }


class _Guard:
    """Looks at a module's calls with gradients on, until one has passed in training mode."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._state: dict[str, Hashable] | None = None
        self._has_passed = False

    def before(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._state = None
        if not modules_of(module).is_recording():
            return
        if (obstacle := obstacle_in(module, args, kwargs)) is not None:
            raise self._refusal(f"gets a {type(obstacle).__name__}, which it might change")
        self._state = None if self._has_passed else state_of(module)

    def after(self, module: Module, args: Tree, output: Tree) -> None:
        if self._state is not None:
            for name in (name for name, state in state_of(module).items() if self._state.get(name) != state):
                raise self._refusal(f"writes {name}")
            self._has_passed = module.training

    def _refusal(self, cause: str) -> LayoutError:
        return LayoutError(
            f"The plan recomputes {self._path!r}, but that {cause}, and would do so twice. Leave it out, or recompute "
            "the modules inside it that only compute."
        )
