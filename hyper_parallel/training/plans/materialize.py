"""Gives storage and initial values, shard by shard, to the tensors that a model declared without any."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hyper_parallel.base import Array, LayoutError, framework_of
from hyper_parallel.base.modules import Module, Modules, References, Slot, modules_of
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout
from hyper_parallel.ops.creation.factories import full
from hyper_parallel.tensor import DTensor, Operand, Why, share_values, storage_of
from hyper_parallel.tensor.stages import in_step


class Declared(NamedTuple):
    """A tensor without storage, which `slots` still name, and the blank one that has taken its place."""

    slots: list[Slot]
    new: DTensor
    ends_plain: bool = False
    is_covered: bool = False  # whether its memory is part of another's, whose initialiser counts


def blank(declared: Array, layout: Layout) -> DTensor:
    filler = math.nan if framework_of(declared).dtype(declared).is_inexact else 0
    return full(declared.shape, filler, layout, dtype=declared.dtype)


def materialize(
    modules: Modules, model: Module, mesh: DeviceMesh, tensors: Sequence[Declared], initialize: bool
) -> None:
    """Run the initialisers. What gets no value stops the forward pass."""
    before = [writes_to(each.new) for each in tensors]
    wanted = [each for each in tensors if not each.is_covered and (initialize or not each.slots[0].is_parameter)]
    if wanted:
        modules.initialize(model, [(each.slots[0].tensor, each.new) for each in wanted])
    unwritten, references = [], References(modules, model)
    for (slots, new, ends_plain, _), writes in zip(tensors, before):
        is_unwritten = writes_to(new) == writes
        if ends_plain:
            modules.carry(new, new.shards[0])
            references.redirect(slots, new, new.shards[0])
        current = modules.current(slots[0])
        unwritten.append((slots[0]._replace(tensor=current), writes_to(current) if is_unwritten else None))
    _Guard(mesh, unwritten).install(model)


def _shards(tensor: Operand) -> list[Array]:
    return tensor.shards if isinstance(tensor, DTensor) else [tensor]


def writes_to(tensor: Operand) -> Hashable:
    """A value that changes when `tensor` is written."""
    first = _shards(tensor)[0]
    return storage_of(tensor).version if isinstance(tensor, DTensor) else 0, framework_of(first).version(first)


class _Guard:
    """A forward hook that raises while any of the tensors has no values. Floats have NaN until they get them."""

    def __init__(self, mesh: DeviceMesh, watched: list[tuple[Slot, Hashable]]) -> None:
        self._mesh, self._watched = mesh, watched

    def install(self, model: Module) -> None:
        self._forget_those_with_values()
        owners = {id(module): module for module in (model, *(slot.module for slot, _ in self._watched))}
        for module in owners.values() if self._watched else ():
            module.register_forward_pre_hook(self.check)

    def check(self, module: Module, args: tuple[object, ...]) -> None:
        self._forget_those_with_values()
        if self._watched:
            names = [slot.path for slot, _ in self._watched]
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            raise LayoutError(
                f"These tensors were declared without storage, and have no values yet: {listed}. Fill them with "
                "hp.load or in place, or initialise them in their module's reset_parameters()."
            )

    def _forget_those_with_values(self) -> None:
        if not self._watched:
            return
        blank = [i for i, (slot, writes) in enumerate(self._watched) if _is_blank(slot, writes)]
        if current_transport().rank in (mesh := in_step(self._mesh)):
            why = Why("shard_module", "ranks agree on which tensors have no values")
            blank = sorted({i for row in share_values(tuple(sorted(mesh.rank_list)), blank, why) for i in row})
        self._watched = [self._watched[i] for i in blank]


def _is_blank(slot: Slot, writes: Hashable) -> bool:
    modules = modules_of(slot.module)
    tensor = modules.current(slot)
    if tensor is None:
        return False
    shards = [shard for shard in _shards(tensor) if all(shard.shape) and framework_of(shard).has_values(shard)]
    if shards and framework_of(shards[0]).dtype(shards[0]).is_inexact:
        with modules.no_grad():
            return any(bool((shard != shard).any()) for shard in shards)
    return bool(shards) and tensor is slot.tensor and writes_to(tensor) == writes
