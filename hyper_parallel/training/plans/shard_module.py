"""Shards a model in place, by a plan."""

import itertools
from collections.abc import Mapping
from typing import TypeVar

from hyper_parallel.base import Array, framework_of
from hyper_parallel.base.modules import Module, Modules, References, Slot, modules_of
from hyper_parallel.layout import DeviceMesh, Layout
from hyper_parallel.tensor import DTensor, Operand, Planned, blocks_of, check_replicas, set_planned
from hyper_parallel.tensor.distribute import distribute_tensor
from hyper_parallel.training.plans.hooks import LayoutHook, arguments_of, is_composite_norm, settle_before
from hyper_parallel.training.plans.materialize import Declared, blank, materialize
from hyper_parallel.training.plans.replacing import plan_of
from hyper_parallel.training.plans.resolve import Plan, ResolvedPlan, mesh_of, resolve_plan
from hyper_parallel.training.plans.ties import Tie, find_ties

Model = TypeVar("Model")

_models = itertools.count()


def shard_module(model: Model, mesh: DeviceMesh | Layout, plan: Plan, *, initialize: bool = True) -> Model:
    """Distribute a model's parameters in place, and return it. A plan that does not fit changes nothing.

    Args:
        plan: maps glob patterns to layouts (a tuple of entries, a `Layout` or placements). A pattern matches the names
            of parameters and buffers; with ``:input`` or ``:output`` after it, or a shorthand such as
            `hp.ColumnParallel` as its value, it matches those of modules. An ``:input`` may be a dict by argument name.
            Other parameters become replicated, other buffers stay plain, on the mesh's device, and ties are kept.
        initialize: whether parameters that were declared without storage get values from the model's initialisers.
            Say False if `hp.load` will fill them.
    """
    mesh, modules = mesh_of(mesh), modules_of(model)
    apply_plan(modules, model, mesh, resolve_plan(modules, model, mesh, plan), initialize)
    return model


def apply_plan(modules: Modules, model: Module, mesh: DeviceMesh, resolved: ResolvedPlan, initialize: bool) -> None:
    """Distribute the tensors, which empties `resolved`, and add the hooks."""
    layers = dict(modules.walk(model))
    hooks = [
        (layers[path], LayoutHook(f"{path}:{end}", spec, mesh, arguments_of(modules, layers[path])))
        for (path, end), spec in resolved.ends.items()
    ]
    groups = [[slot._replace(tensor=None) for slot in slots] for slots, _ in resolved.tensors]
    resolved.tensors = [(slots, layout or _default_layout(slots, mesh)) for slots, layout in resolved.tensors]
    ties = find_ties(modules, model, mesh, resolved.tensors, resolved.written)
    _check(modules, mesh, resolved, ties)
    _distribute(modules, model, mesh, resolved, ties, initialize)
    _record(modules, groups, resolved.written)

    for layer, hook in hooks:
        plan_of(modules, layer).set_up(layer, hook.install)
    for path, setup in resolved.setups:
        plan_of(modules, layers[path]).set_up(layers[path], setup)
    for layer in {id(layer): layer for layer in layers.values()}.values():
        plan = plan_of(modules, layer)
        if is_composite_norm(layer) and not modules.children(layer) and settle_before not in plan.setups:
            plan.set_up(layer, settle_before)


def _default_layout(slots: list[Slot], mesh: DeviceMesh) -> Layout | None:
    is_plain_parameter = any(slot.is_parameter for slot in slots) and not isinstance(slots[0].tensor, DTensor)
    return Layout.replicated(mesh, slots[0].tensor.shape) if is_plain_parameter else None


def _check(modules: Modules, mesh: DeviceMesh, resolved: ResolvedPlan, ties: list[Tie]) -> None:
    for slots, layout in resolved.tensors:
        if layout is not None:
            modules.check(slots[0].tensor, slots[0].path)
    for member in (member for tie in ties for member in tie.members):
        modules.check(member.tensor, member.name)
    plain = {slots[0].path: slots[0].tensor for slots, _ in resolved.tensors if _is_whole(modules, slots[0].tensor)}
    check_replicas(mesh, plain, "shard_module")


def _distribute(
    modules: Modules, model: Module, mesh: DeviceMesh, resolved: ResolvedPlan, ties: list[Tie], initialize: bool
) -> None:
    """Each whole tensor is freed before the next is copied."""
    references = References(modules, model)
    tied = {id(member.tensor) for tie in ties for member in tie.members}
    order = {slots[0].path: position for position, (slots, _) in enumerate(resolved.tensors)}
    resolved.tensors = [each for each in resolved.tensors if id(each[0][0].tensor) not in tied]
    declared: list[Declared] = []

    def put(slots: list[Slot], old: Operand, new: Operand) -> None:
        modules.inherit(old, new)
        references.redirect(slots, old, new)

    def values(tensor: Operand, layout: Layout) -> DTensor:
        return blank(tensor, layout) if _is_declared(modules, tensor) else distribute_tensor(tensor.data, layout)

    while ties:
        tie = ties.pop()
        covered = set(map(id, tie.covered()))
        for member, new in zip(tie.members, tie.successors(modules, values)):
            put(member.slots, member.tensor, new)
            if member.slots and _is_declared(modules, member.tensor):
                declared.append(Declared(member.slots, new, is_covered=id(member.tensor) in covered))
    while resolved.tensors:
        slots, layout = resolved.tensors.pop()
        tensor = slots[0].tensor
        if _is_declared(modules, tensor):
            # A plain buffer is made replicated at first, so that its random numbers do not depend on the plan.
            new = modules.successor(tensor, blank(tensor, layout or Layout.replicated(mesh, tensor.shape)))
            declared.append(Declared(slots, new, ends_plain=layout is None))
        else:
            new = _placed(tensor, layout, mesh)
        if new is not tensor:
            put(slots, tensor, new)
    if declared:
        materialize(modules, model, mesh, sorted(declared, key=lambda each: order[each.slots[0].path]), initialize)


def _record(modules: Modules, groups: list[list[Slot]], written: Mapping[str, Layout]) -> None:
    """Tell each distributed tensor, and each module that has it, what is to stay when it is replaced."""
    model = next(_models)
    for slots in groups:
        tensor, first = modules.current(slots[0]), slots[0]
        if not isinstance(tensor, DTensor):
            continue
        before = plan_of(modules, first.module).tensors.get(first.attribute)
        if first.path in written:
            blocks = blocks_of(written[first.path])
        elif before is not None or first.is_parameter:
            blocks = before.blocks if before else ()
        else:
            continue  # a buffer that the model's own code has distributed
        set_planned(tensor, Planned(tensor.layout, first.path, blocks, model))
        for slot in slots:
            plan = plan_of(modules, slot.module)
            plan.tensors[slot.attribute] = Planned(tensor.layout, slot.path, blocks, model)
            if slot.attribute == "weight" and first.path in written:
                plan.weight = written[first.path]


def _is_declared(modules: Modules, tensor: Operand) -> bool:
    return not isinstance(tensor, DTensor) and modules.lacks_storage(tensor)


def _is_whole(modules: Modules, tensor: Array) -> bool:
    return not isinstance(tensor, DTensor) and not modules.lacks_storage(tensor)


def _placed(tensor: Operand, layout: Layout | None, mesh: DeviceMesh) -> Operand:
    """`tensor` in `layout`. Without one, a plain tensor stays plain, but joins the shards on their device."""
    if not isinstance(tensor, DTensor):
        if layout is None:
            return framework_of(tensor).to_device(tensor, mesh.device_type)
        return distribute_tensor(tensor, layout)
    if layout is None or tensor.layout == layout:
        return tensor
    return tensor.spec.xp.distributed(tensor, lambda value: value.redistribute(layout))
