"""Which parameters `fully_shard` gathers around the call of each module."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hyper_parallel.base import Array, Framework, LayoutError, tree
from hyper_parallel.base.modules import Module, Modules, Slot, modules_of, scopes
from hyper_parallel.base.recording import Kind, listener, under_way
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import GatheredCopy
from hyper_parallel.dispatch.executor import is_elsewhere
from hyper_parallel.layout import Axis, clash
from hyper_parallel.tensor import TensorSpec, is_dtensor, spec_of
from hyper_parallel.tensor.stages import placeholder
from hyper_parallel.tensor.trace import traced_from_here
from hyper_parallel.training.fully_shard.bundles import Shards, converted
from hyper_parallel.training.fully_shard.gathering import Gathering, Regathered, grouped
from hyper_parallel.training.fully_shard.precision import Precision, Types
from hyper_parallel.training.fully_shard.saving import Saver
from hyper_parallel.training.fully_shard.schedule import Schedule

Wanted = tuple[Slot, tuple[Axis, ...], Types]
"""A parameter, the axes to gather it over, and its types."""


def default_layers(modules: Modules, module: Module) -> Iterator[Module]:
    """The items of the outermost lists of layers, which in a transformer are its blocks."""
    for child in modules.children(module).values():
        if child is None:
            continue
        if isinstance(module, modules.containers) and not isinstance(child, modules.containers):
            yield child
        else:
            yield from default_layers(modules, child)


def slots_around(modules: Modules, module: Module, is_layer: bool, layers: set[int]) -> list[Slot]:
    """A layer gathers all below it, except other layers. Any other module gathers what it reads itself."""
    own = modules.parameters(module)
    # The frameworks' attention and parametrised layers read their children's weights without calling them.
    takes_all = is_layer or (bool(own) and type(module).__module__.startswith(("torch.", "mindspore.")))
    slots = [Slot(name, module, name, tensor, True) for name, tensor in own.items() if tensor is not None]
    for child in modules.children(module).values():
        if isinstance(child, modules.parameter_lists) or (takes_all and child is not None and id(child) not in layers):
            slots += slots_around(modules, child, True, layers)
    return slots


class Policy(NamedTuple):
    """What all layers of a model share."""

    precision: Precision
    schedule: Schedule

    @classmethod
    def of_old_pickles(cls) -> "Policy":
        return cls(Precision(), Schedule(reshard_after_forward=True))


class Layer:
    """Has a module's parameters gathered while it is called. Those that an outer layer has gathered are left alone.

    Those in `unsplit` only get their type for the call. A module with none at all just tells the schedule of its calls.
    """

    def __init__(
        self,
        module: Module,
        slots: Sequence[Slot],
        unsplit: Sequence[Slot],
        axes: tuple[Axis, ...],
        policy: Policy,
        casts_inputs: bool,
    ) -> None:
        self._module, self._axes, self.policy, self._casts_inputs = module, axes, policy, casts_inputs
        self._slots, self._unsplit = ([slot._replace(tensor=None) for slot in each] for each in (slots, unsplit))
        # The backward pass of a lookup does not need the table.
        self._is_lookup = type(module).__name__ == "Embedding" and len(slots) + len(unsplit) == 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"policy": Policy.of_old_pickles(), "_unsplit": [], "_casts_inputs": False} | state)

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tree:
        if self._casts_inputs:
            args, kwargs = self.policy.precision.cast_inputs((args, kwargs))
        wanted = self._wanted()
        if elsewhere := list(filter(_is_elsewhere, wanted)):
            with _gathered_elsewhere(modules_of(self._module), elsewhere):
                return self.call(forward, *args, **kwargs)
        if not wanted and self._slots:
            return forward(*args, **kwargs)
        if under_way and (recorder := listener.get()) is not None:  # a replay finds its own gatherings
            return recorder.call(Kind.WRAPS, Layer.call, (self, forward, *args), kwargs)
        gatherings = grouped(modules_of(self._module), wanted)
        with self.policy.schedule.calling(self):
            return self._run(gatherings, forward, args, kwargs) if gatherings else forward(*args, **kwargs)

    def _run(self, gatherings: list[Gathering], forward: Callable[..., Any], args: Tree, kwargs: Tree) -> Tree:
        modules = gatherings[0].modules
        if not modules.can_hook_saving():
            _refuse_empty_shards(self._module, (args, kwargs))
        drops = modules.is_recording() and modules.can_hook_saving() and not modules.is_recomputed(self._module)
        run = _Run(self, modules, is_needed_again=modules.is_recording() and not self._is_lookup)
        with run.scope(gatherings, Saver(modules, gatherings[0].xp) if drops else None):
            result = forward(*args, **kwargs)
        if drops and not self._is_lookup:
            hook = functools.partial(self.gather_again, list(run.gatherings))
            _hook_results(modules, gatherings[0].xp, result, (args, kwargs), traced_from_here(hook))
        return result

    def gatherings(self) -> list[Gathering]:
        """For what the slots hold now, if that is split or of another type. A tied parameter is there once."""
        return grouped(modules_of(self._module), [each for each in self._wanted() if not _is_elsewhere(each)])

    def _wanted(self) -> list[Wanted]:
        modules, wanted = modules_of(self._module), {}
        for slots, axes in (self._unsplit, ()), (self._slots, self._axes):
            for slot in slots:
                if is_dtensor(x := modules.current(slot)):
                    over = axes if _is_split(x.spec, axes) else ()
                    types = self.policy.precision.types(modules, slot.module, x.spec.dtype)
                    if over or types.gathered != types.master:
                        wanted[id(x)] = slot._replace(tensor=x), over, types
        return list(wanted.values())

    def gather_again(self, gatherings: list[Gathering], _: Array = None) -> None:
        """For the backward pass, or for code that it recomputes."""
        missing = [each for each in gatherings if not each.is_back]
        with self.policy.schedule.turn(self, missing, again=True):
            for gathering in missing:
                gathering.gather_again()


def _refuse_empty_shards(module: Module, inputs: Tree) -> None:
    """On a rank without rows, the first gradient would not depend on the weights, and it would skip their sum."""
    for spec in (x.spec for x in tree.leaves(inputs, is_dtensor)):
        if not spec.layout.local_sizes().all():
            raise LayoutError(
                f"MindSpore cannot take a gradient within a gradient through the fully sharded {type(module).__name__}"
                f" while its input {spec!r} leaves a rank empty. Give every rank a row, or use hp.shard_module."
            )


def _is_elsewhere(wanted: Wanted) -> bool:
    """Whether a parameter lies on other ranks only, as on another stage of a pipeline."""
    return is_elsewhere(wanted[0].tensor.spec.layout.mesh)


@contextlib.contextmanager
def _gathered_elsewhere(modules: Modules, wanted: list[Wanted]) -> Iterator[None]:
    """A block in which parameters of other ranks have the specs that they have there, so that ops infer the same."""
    with contextlib.ExitStack() as stack:
        for slot, axes, types in wanted:
            x, xp = slot.tensor, slot.tensor.spec.xp
            [like] = converted(xp, [xp.empty((0,), x.shards[0])], types.gathered)
            spec = spec_of(x.spec.layout.without(axes), types.gathered, xp)
            with modules.recording():
                shards = [placeholder(xp, like, x.shards[:1])]
            stack.callback(GatheredCopy(x, slot.path, shards, spec, modules.no_grad, lambda: None).release)
        yield


@functools.lru_cache(maxsize=4096)
def _is_split(spec: TensorSpec, axes: tuple[Axis, ...]) -> bool:
    return all(clash(axis, spec.layout.sharded_axes) for axis in axes)


class _Run:
    """One call of a layer. Code that was checkpointed in it keeps it alive, and enters its `scope` again."""

    def __init__(self, layer: Layer, modules: Modules, is_needed_again: bool) -> None:
        self._layer, self._modules, self._is_needed_again = layer, modules, is_needed_again
        self._is_recording = modules.is_recording()
        self.gatherings: dict[Gathering, Regathered] = {}

    @contextlib.contextmanager
    def scope(self, first: Sequence[Gathering] = (), saver: Saver | None = None) -> Iterator[None]:
        """A block in which the parameters are gathered. Without `first`, it reuses the gather of the backward pass."""
        with contextlib.ExitStack() as stack:
            stack.callback(scopes.reset, scopes.set((*scopes.get(), self.scope)))
            if saver is not None:
                stack.enter_context(saver.saving())
            if first:
                self._take_turn(list(first), stack, saver)
            else:
                current = [each for each in self.gatherings if each.is_current()]
                self._layer.gather_again(current)
                for gathering in current:
                    if gathering.is_current():  # a parameter that was gathered anew in the call may be in two
                        self._hold(gathering, gathering.gather(again=True), stack, saver)
                self._gather_rest(stack, saver)
            yield

    def _take_turn(self, gatherings: list[Gathering], stack: contextlib.ExitStack, saver: Saver | None) -> None:
        schedule = self._layer.policy.schedule
        with schedule.turn(self._layer, gatherings):
            gathered = [gathering.gather() for gathering in gatherings]
        if self._is_needed_again and any(each.nbytes for each in gatherings) and schedule.keeps():
            schedule.keep(self._layer, [each.kept(shards) for each, shards in zip(gatherings, gathered) if each.nbytes])
        for gathering, shards in zip(gatherings, gathered):
            self._hold(gathering, shards, stack, saver)

    def _gather_rest(self, stack: contextlib.ExitStack, saver: Saver | None) -> None:
        """Gather the parameters that have changed since the call began."""
        for gathering in self._layer.gatherings():
            self._hold(gathering, gathering.gather(), stack, saver)

    def _hold(self, gathering: Gathering, gathered: Shards, stack: contextlib.ExitStack, saver: Saver | None) -> None:
        def regather(member: int) -> None:
            if self._is_recording:
                gathering.check_layout(member)
            self._gather_rest(stack, saver)

        self.gatherings[gathering] = gathering.regathered()
        for member, (slot, shards, spec) in enumerate(zip(gathering.slots, gathered, gathering.specs)):
            again = functools.partial(regather, member)
            stack.callback(GatheredCopy(slot.tensor, slot.path, shards, spec, self._modules.no_grad, again).release)
        if saver is not None:
            saver.watch(gathering, gathered)


def _hook_results(modules: Modules, xp: Framework, result: Tree, inputs: Tree, hook: Callable[[Array], None]) -> None:
    """Have `hook` called when a gradient reaches what a layer has computed."""

    def origins(values: Tree) -> dict[int, Array]:
        shards = [shard for x in tree.leaves(values, is_dtensor) if x.spec.dtype.is_inexact for shard in x.shards]
        return {id(each): each for each in map(modules.origin, filter(xp.needs_grad, shards)) if each is not None}

    passed_on = origins(inputs)
    for key, origin in origins(result).items():
        if key not in passed_on:
            origin.register_hook(hook)
