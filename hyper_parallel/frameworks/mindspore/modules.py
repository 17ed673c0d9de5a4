"""Access to the parts of a `mindspore.nn.Cell`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore as ms
from mindspore import nn

from hyper_parallel.base import Array, is_array
from hyper_parallel.base.modules import PLAN, CastObserver, Memory, Modules, SavingHooks, Slot
from hyper_parallel.frameworks.mindspore import initializers, private, stale_parameters
from hyper_parallel.frameworks.mindspore.autograd.gradients import is_higher_order
from hyper_parallel.frameworks.mindspore.hollow import is_hollow
from hyper_parallel.frameworks.mindspore.parameter import is_trainable, replace_data
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK, IDENTITY, check_parameter, parameter_like
from hyper_parallel.tensor import DTensor

_hooks: list[SavingHooks] = []  # MindSpore's own stack cannot be read


def _push(
    original: Original, executor: private.Executor, pack: Callable[[Array], object], unpack: Callable[[object], Array]
) -> None:
    original(executor, pack, unpack)
    _hooks.append((pack, unpack))


def _pop(original: Original, executor: private.Executor) -> None:
    original(executor)
    del _hooks[-1:]


private.around("push saving hooks", _push)
private.around("pop saving hooks", _pop)


def _no_change(cell: nn.Cell, args: tuple[object, ...]) -> None:
    """A cell that has no hook skips the method that runs them."""


class MindSporeModules(Modules):
    call_method = private.HOOKED_CALL
    forward_method = "construct"
    tables = private.SLOT_TABLES
    containers = (nn.SequentialCell, nn.CellList, nn.CellDict)

    def children(self, module: nn.Cell) -> dict[str, nn.Cell]:
        return private.children_of(module)

    def parameters(self, module: nn.Cell) -> dict[str, Array]:
        return private.parameters_of(module)

    def buffers(self, module: nn.Cell) -> dict[str, Array]:
        return dict(module.named_buffers(recurse=False, remove_duplicate=False))

    def blank(self, kind: type[nn.Cell]) -> nn.Cell:
        return private.blank_cell(kind)

    def replace(self, slot: Slot, tensor: Array) -> None:
        private.set_slot(slot.module, slot.attribute, tensor, slot.is_parameter)

    def check(self, tensor: Array, name: str) -> None:
        if isinstance(tensor, ms.Parameter):
            check_parameter(tensor, name)
        else:
            IDENTITY.check(tensor, name, is_parameter=False)

    def carry(self, old: Array, new: Array) -> None:
        IDENTITY.carry(old, new)

    def inherit(self, old: Array, new: Array) -> None:
        self.carry(old, new)
        stale_parameters.note(old)

    def replace_data(self, parameter: Array, data: Array) -> None:
        replace_data(parameter, data)

    def memory(self, x: Array) -> Memory | None:
        if not isinstance(x, ms.Tensor) or x.has_init or x.is_meta or not x.size:
            return None
        return Memory(x.device, x.data_ptr(), x.shape, tuple(x.stride()), x.itemsize)

    def can_share(self, x: Array) -> bool:
        return not isinstance(x, ms.Parameter) or isinstance(x, DTensor) or is_trainable(x)

    def sharing(self, old: Array, value: Array) -> Array:
        new = self.successor(old, value)
        if new is not value:
            replace_data(new, value)
        return new

    def no_grad(self) -> contextlib.AbstractContextManager[object]:
        return private.no_grad()

    def is_recording(self) -> bool:
        return private.is_recording()

    def lacks_storage(self, tensor: Array) -> bool:
        return bool(tensor.has_init or (tensor.is_meta and not is_hollow(tensor)))

    def successor(self, declared: Array, value: Array) -> Array:
        return parameter_like(declared, value) if isinstance(declared, ms.Parameter) else value

    def initialize(self, model: nn.Cell, pairs: Sequence[tuple[Array, Array]]) -> None:
        for declared, new in pairs:
            if declared.has_init:
                initializers.initialize(new, declared)

    def can_hook_saving(self) -> bool:
        return not is_higher_order.get()

    def saving(self, hooks: SavingHooks) -> contextlib.AbstractContextManager[object]:
        return ms.saved_tensors_hooks(*hooks)

    def saving_hooks(self) -> SavingHooks | None:
        return _hooks[-1] if _hooks else None

    @contextlib.contextmanager
    def noting_casts(self, observer: CastObserver) -> Iterator[None]:
        FRAMEWORK.cast_observers.append(observer)
        try:
            yield
        finally:
            FRAMEWORK.cast_observers.remove(observer)

    def is_recomputed(self, module: nn.Cell) -> bool:
        return (bool(_hooks) and private.is_recompute_hook(_hooks[-1][0])) or private.recomputes_itself(module)

    def recomputed(self, function: Callable[..., Any], *args: Any) -> Any:
        return ms.recompute(function, *args, use_reentrant=False)

    def origin(self, x: Array) -> Array | None:
        return None if isinstance(x, ms.Parameter) else x

    def detached(self, x: Array) -> Array:
        return x.data

    def strided(self, x: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
        return private.as_strided(x, tuple(shape), tuple(strides), offset)

    def around_calls(self, module: nn.Cell, wrapper: Callable[..., Any]) -> None:
        super().around_calls(module, wrapper)
        module.register_forward_pre_hook(_no_change)


MODULES = MindSporeModules()


def _assigning_parameter(
    original: Original, cell: nn.Cell, param_name: str, param: Array, check_name_contain_dot: bool = True
) -> None:
    if PLAN in vars(cell) and isinstance(param, ms.Parameter):
        param = vars(cell)[PLAN].placed_parameter(param_name, param)
    original(cell, param_name, param, check_name_contain_dot)


def _assigning_buffer(original: Original, cell: nn.Cell, name: str, tensor: Array, persistent: bool = True) -> None:
    plan = vars(cell).get(PLAN)
    original(cell, name, plan.placed_buffer(name, tensor) if plan and is_array(tensor) else tensor, persistent)


def _assigning_child(original: Original, cell: nn.Cell, *args: Any, **kwargs: Any) -> None:
    before = MODULES.children(cell) if PLAN in vars(cell) else {}
    original(cell, *args, **kwargs)
    after = MODULES.children(cell) if before else {}
    for name, old in before.items():
        MODULES.child_assigned(old, after.get(name))


private.around("parameter assignment", _assigning_parameter)
private.around("buffer registration", _assigning_buffer)
for _seam in ("child assignment", "list item assignment", "sequence item assignment"):
    private.around(_seam, _assigning_child)
