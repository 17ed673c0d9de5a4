"""Keeps a plan in force when a sharded model is given a new parameter, buffer or layer."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from hyper_parallel.base.modules import PLAN, Module, Modules, Slot, joined
from hyper_parallel.dispatch import at_rest
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor import DTensor, Operand, Planned, blocks_of, set_planned
from hyper_parallel.tensor.distribute import distribute_tensor
from hyper_parallel.training.plans.wrappers import lora_layouts, wrapped_by

_successors: dict[int, DTensor] = {}
"""By its id, what stands for a plain parameter that was assigned, so that assigning it again makes a tie."""


@dataclass
class ModulePlan:
    """What a plan said of one module, which keeps this under `PLAN`. Only assignments consult it."""

    modules: Modules
    tensors: dict[str, Planned] = field(default_factory=dict)
    setups: list[Callable[[Module], object]] = field(default_factory=list)
    weight: Layout | None = None  # of the module's matrix as the plan wrote it, for a LoRA layer that comes later
    stage: Stage | None = None  # of a pipeline, on which the tensors of a wrapper must lie too

    def set_up(self, module: Module, setup: Callable[[Module], object]) -> None:
        """Call `setup` on the module, and on any that takes its place."""
        self.setups.append(setup)
        setup(module)

    @at_rest
    def placed_parameter(self, attribute: str, parameter: Operand) -> Operand:
        """`parameter` in its layout: the same object, if the framework allows."""
        planned, parameter = self.tensors.get(attribute), _successors.get(id(parameter), parameter)
        if planned is None:
            return parameter
        if not isinstance(parameter, DTensor):
            parameter = self._distributed(parameter, planned)
        elif planned.is_tie(parameter, movable=True):
            return parameter
        layout = planned.layout_for(parameter.shape)
        if parameter.layout != layout:
            self.modules.replace_data(parameter, parameter.data.redistribute(layout))
        set_planned(parameter, planned)
        return parameter

    def _distributed(self, parameter: Operand, planned: Planned) -> DTensor:
        self.modules.check(parameter, planned.name)
        new = distribute_tensor(parameter, planned.layout_for(parameter.shape))
        self.modules.inherit(parameter, new)
        if self.modules.become(parameter, new):
            return parameter
        _successors[id(parameter)] = new
        weakref.finalize(parameter, _successors.pop, id(parameter))
        return new

    def placed_buffer(self, attribute: str, buffer: Operand) -> Operand:
        planned = self.tensors.get(attribute)
        if planned is None:
            return buffer
        layout = planned.layout_for(buffer.shape)
        if isinstance(buffer, DTensor) and buffer.layout == layout:
            return buffer
        self.modules.check(buffer, planned.name)
        new = distribute_tensor(buffer, layout)
        self.modules.carry(buffer, new)
        set_planned(new, planned)
        return new

    def hand_on(self, old: Module, new: Module) -> None:
        """Shard `new`, which takes the place of this plan's module, as far as it is of the same kind."""
        modules = self.modules
        if PLAN not in vars(new) and any(layer is old for layer in wrapped_by(modules, new).values()):
            self._extend_to(new)
            return
        if PLAN in vars(new) or not (isinstance(new, type(old)) or isinstance(old, type(new))):
            return
        plan = plan_of(modules, new)
        plan.tensors.update(self.tensors)
        plan.weight, plan.stage = self.weight, self.stage
        for slot in modules.own_slots(new):
            place = plan.placed_parameter if slot.is_parameter else plan.placed_buffer
            modules.replace(slot, place(slot.attribute, slot.tensor))
        before = modules.children(old)
        for name, child in modules.children(new).items():
            modules.child_assigned(before.get(name), child)
        for setup in self.setups:
            plan.set_up(new, setup)

    def _extend_to(self, wrapper: Module) -> None:
        """Set up a layer of PEFT that has been put around this plan's module, and split its LoRA tensors."""
        for setup in self.setups:
            plan_of(self.modules, wrapper).set_up(wrapper, setup)
        name = self.tensors["weight"].name.rpartition(".")[0] if "weight" in self.tensors else ""
        for slot, layout in lora_layouts(self.modules, wrapper, name, self.weight) if self.weight is not None else ():
            self._add(slot, layout)
        if self.stage is not None:
            plan_of(self.modules, wrapper).stage = self.stage
            for slot in self.modules.slots(wrapper):
                if slot.is_parameter and slot.attribute not in plan_of(self.modules, slot.module).tensors:
                    whole = Layout.replicated(self.stage.parent, slot.tensor.shape)
                    self._add(slot._replace(path=joined(name, slot.path)), whole)

    def _add(self, slot: Slot, written: Layout) -> None:
        plan, layout = plan_of(self.modules, slot.module), written.with_shape(slot.tensor.shape)
        layout = layout if self.stage is None else self.stage.adopted(layout)
        plan.tensors[slot.attribute] = Planned(layout, slot.path, blocks_of(written))
        if not self.modules.lacks_storage(slot.tensor):  # else it is placed when its values are assigned
            self.modules.replace(slot, plan.placed_parameter(slot.attribute, slot.tensor))


def plan_of(modules: Modules, module: Module) -> ModulePlan:
    plan: ModulePlan = module.__dict__.setdefault(PLAN, ModulePlan(modules))
    return plan
