"""Puts a model on the stages of a pipeline."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from hyper_parallel.base import LayoutError, tree
from hyper_parallel.base.modules import Module, Modules, Slot, joined, modules_of
from hyper_parallel.base.tree import Tree
from hyper_parallel.layout import DeviceMesh, Layout, Stage
from hyper_parallel.tensor import DTensor, handed_over, is_dtensor
from hyper_parallel.tensor.stages import running
from hyper_parallel.training.fully_shard.apply import is_fully_sharded, shard_fully
from hyper_parallel.training.pipeline.cuts import Stages, stage_numbers
from hyper_parallel.training.plans.replacing import plan_of
from hyper_parallel.training.plans.resolve import Plan, ResolvedPlan, mesh_of, resolve_plan
from hyper_parallel.training.plans.shard_module import Model, apply_plan

_NAME = "_hyper_parallel_pipeline"

on_entry: ContextVar[Callable[["Pipeline"], None] | None] = ContextVar("on_entry", default=None)
"""Is told of each call of a pipelined model, or of a part of one."""


def pipeline(
    model: Model,
    mesh: DeviceMesh | Layout,
    axis: str = "pp",
    stages: Stages = None,
    *,
    plan: Plan | None = None,
    fully_shard: str | Sequence[str] | None = None,
    initialize: bool = True,
    **options: Any,
) -> Model:
    """Put a model's layers on stages along `axis`, in place, and return it. `hp.pipeline_step` trains it.

    Args:
        stages: by default each rank along `axis` gets one, of about equal cost. A multiple of that number gives each
            several, which go round. Glob patterns instead name the modules with which all but the first begin.
        plan: as for `hp.shard_module`, within each stage.
        fully_shard: the axis over which each stage is then split, as by `hp.fully_shard`, which gets the `options`.
        initialize: as for `hp.shard_module`.
    """
    mesh, modules = mesh_of(mesh), modules_of(model)
    axis = mesh.axis(axis).name
    _check(modules, model, mesh, axis, fully_shard, options)
    numbers = stage_numbers(modules, model, stages, mesh.size(axis))
    line = Pipeline(model, Stage(mesh, axis, 0, max(numbers.values()) + 1).siblings(), numbers)
    resolved = resolve_plan(modules, model, mesh, {} if plan is None else plan)
    parts = dict(_parts(modules, model, "", numbers))
    _place(resolved, line, parts)
    if fully_shard is None:
        apply_plan(modules, model, mesh, resolved, initialize)
    else:
        shard_fully(model, mesh, fully_shard, resolved, initialize, **options)
    vars(model)[_NAME] = line
    for path, module in modules.walk(model):
        plan_of(modules, module).stage = line.stages[numbers[path]]
    for path, module in {"": model, **parts}.items():
        plan_of(modules, module).set_up(module, _Entrance(line, line.stages[numbers[path]], path).install)
    return model


class Pipeline:
    """A model and its stages."""

    def __init__(self, model: Module, stages: list[Stage], numbers: Mapping[str, int]) -> None:
        self.model, self.stages, self._numbers = model, stages, numbers

    def stage_of(self, slot: Slot) -> Stage:
        """That of the slot's module. One that was added later is on the stage of the module around it."""
        path = slot.path.rpartition(".")[0]
        while path not in self._numbers:
            path = path.rpartition(".")[0]
        return self.stages[self._numbers[path]]

    def parameters(self) -> list[DTensor]:
        return [slots[0].tensor for slots in self._tensors() if slots[0].is_parameter]

    def ties(self) -> list[tuple[DTensor, Stage]]:
        """The parameters that a later stage has too, each with that stage."""
        return [
            (slots[0].tensor, stage)
            for slots in ([] if is_fully_sharded(self.model) else self._tensors())  # it sends what it has gathered
            for stage in dict.fromkeys(map(self.stage_of, slots))
            if slots[0].is_parameter and stage.number > slots[0].tensor.device_mesh.number
        ]

    def plain_buffers(self) -> list[Slot]:
        slots = modules_of(self.model).slots(self.model)
        return [slot for slot in slots if not slot.is_parameter and not is_dtensor(slot.tensor)]

    def _tensors(self) -> list[list[Slot]]:
        groups = modules_of(self.model).tied_slots(self.model)
        return [slots for slots in groups if is_dtensor(x := slots[0].tensor) and isinstance(x.device_mesh, Stage)]


def pipeline_of(model: Module) -> Pipeline | None:
    """That of `model` or of any part of it."""
    return next((vars(each)[_NAME] for _, each in modules_of(model).walk(model) if _NAME in vars(each)), None)


def _check(
    modules: Modules, model: Module, mesh: DeviceMesh, axis: str, fully_shard: Any, options: Mapping[str, Any]
) -> None:
    if distributed := [slot.path for slot in modules.slots(model) if is_dtensor(slot.tensor)]:
        raise LayoutError(
            f"hp.pipeline needs a model that is not sharded yet, but {distributed[0]} is distributed. Call it first, "
            "and give it the rest as plan= and fully_shard=."
        )
    if mesh.root != mesh:
        raise LayoutError(f"hp.pipeline got the sub-mesh {mesh}. Pass all of {mesh.root}, and name the axis.")
    if fully_shard is None and options:
        raise TypeError(
            f"hp.pipeline got {', '.join(options)}, which only hp.fully_shard takes. Pass fully_shard= too."
        )
    if fully_shard is not None and mesh.axis(axis) in mesh.axes_named(fully_shard):
        raise LayoutError(f"The stages lie along {axis!r}, so fully_shard={fully_shard!r} cannot use it. Name another.")


def _parts(modules: Modules, module: Module, path: str, numbers: Mapping[str, int]) -> Iterator[tuple[str, Module]]:
    """The largest modules with parameters or running statistics that can be called, and that lie on one stage."""
    below = dict(modules.walk(module, path))
    is_whole = len({numbers[each] for each in below}) == 1 and not isinstance(module, modules.containers)
    if is_whole and any(modules.parameters(each) or "running_mean" in modules.buffers(each) for each in below.values()):
        yield path, module
    elif not is_whole:
        for name, child in modules.children(module).items():
            if child is not None:
                yield from _parts(modules, child, joined(path, name), numbers)


def _place(resolved: ResolvedPlan, line: Pipeline, parts: Mapping[str, Module]) -> None:
    """Put each tensor on the first stage that has it. A buffer that belongs to no part stays plain, on all ranks."""
    for position, (slots, layout) in enumerate(resolved.tensors):
        first, stage = slots[0], min(map(line.stage_of, slots), key=lambda each: each.number)
        if layout is not None:
            _check_layout(first.path, layout, stage)
        elif first.is_parameter or any(not path or first.path.startswith(f"{path}.") for path in parts):
            layout = Layout.replicated(stage.parent, first.tensor.shape)
        else:
            continue
        resolved.tensors[position] = slots, stage.adopted(layout)
        if not first.is_parameter:
            resolved.written.setdefault(first.path, layout)


def _check_layout(path: str, layout: Layout, stage: Stage) -> None:
    if layout.mesh.root != stage.parent or any(axis.name == stage.pipeline_axis for axis in layout.sharded_axes):
        raise LayoutError(
            f"The plan gives {path} the layout {layout} on {layout.mesh}, but it must lie within {stage}. Split it "
            f"only over the axes of that mesh other than {stage.pipeline_axis!r}."
        )


class _Entrance:
    """A forward hook that brings a module's inputs from other stages, so that all its work is done on its own.

    Without a schedule they may come from later ones, as the token that `generate` has picked does. A model that spans
    several stages leaves that to its parts.
    """

    def __init__(self, line: Pipeline, stage: Stage, path: str) -> None:
        self._line, self._stage, self._name = line, stage, f"{path}:input"
        self._is_part = bool(path)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Entrance":
        """The copy of one layer stays in the pipeline, and must not drag a copy of the model along."""
        twin = copy.copy(self)
        if id(self._line.model) in memo:
            twin._line = copy.deepcopy(self._line, memo)
        return twin

    def install(self, module: Module) -> None:
        module.register_forward_pre_hook(self.on_inputs, with_kwargs=True)

    def on_inputs(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if (listener := on_entry.get()) is not None:
            listener(self._line)
        return tree.map_with_paths(lambda _, x: self._entered(x), (args, kwargs), is_dtensor)

    def _entered(self, x: DTensor) -> DTensor:
        mesh, stage = x.spec.layout.mesh, self._stage
        if not isinstance(mesh, Stage) or mesh == stage:
            return x
        comes = mesh.number < stage.number or (self._is_part and running.turn is None)
        return handed_over(x, stage, self._name) if comes else x
