"""`hp.find_plan`: takes the quickest plans by estimate, and holds them against dry runs."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from hyper_parallel.base import LayoutError
from hyper_parallel.base.display import readable_bytes
from hyper_parallel.base.ledger import ledgers
from hyper_parallel.base.modules import Module, is_module, modules_of
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.search.copies import (
    OptimizerFactory,
    Step,
    framework_name,
    hollow_copy,
    stepping,
    trained_parameters,
    without_fallback_warnings,
)
from hyper_parallel.search.graph import Graph
from hyper_parallel.search.patterns import Writer
from hyper_parallel.search.recording import record
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.search.space import Candidate, Space
from hyper_parallel.search.strategies import AxisStrategies
from hyper_parallel.search.tables import Tables
from hyper_parallel.search.totals import Setting
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.tools.dry_report import DryRun
from hyper_parallel.tools.dry_run import checked_bandwidths, dry_run, host_mesh
from hyper_parallel.tools.machine import Machine, machine_for
from hyper_parallel.training.pipeline.cuts import stage_numbers

_CALLS_TO_TRY = 300  # a step of few calls is cheap to dry-run, so more of its plans are
_MOST_TRIALS = 8
_SECOND_TRIES = 2  # for a larger step, whose first plan is much slower than its estimate
_UNSCHEDULED = 1.5
_CLOSE = 1.25  # a plan whose estimate is so much slower than the best may still be quicker


def find_plan(
    model: Module,
    step: Step,
    mesh_or_axes: DeviceMesh | Mapping[str, int],
    *,
    memory: float | None = None,
    bandwidth: Mapping[str, float] | float | None = None,
    flops: float | None = None,
    machine: Machine | None = None,
    optimizer: OptimizerFactory | None = None,
    micro_batches: int = 1,
) -> FoundPlan:
    """The quickest way to train `model` on a mesh within `memory`. The model is not changed, and needs no storage.

    Args:
        step: takes a copy of the model, makes a whole batch of plain tensors, and returns the loss.
        mesh_or_axes: a mesh, or its axes as in ``{"dp": 8, "tp": 4}``. Their names mean nothing.
        memory: the most bytes that a rank may hold at once, with gradients, activations and the optimizer's state.
        bandwidth, flops, machine: as for `hp.dry_run`.
        optimizer: makes the optimizer from a list of parameters. By default that is AdamW.
        micro_batches: how many calls of `step` make one step of the optimizer. A pipeline needs several to pay.
    """
    mesh, limit = host_mesh(mesh_or_axes), checked_memory(memory)
    checked_bandwidths(bandwidth, mesh)
    if type(micro_batches) is not int or micro_batches < 1:
        raise ValueError(f"micro_batches must be a positive whole number, but is {micro_batches!r}.")
    machine = machine_for(mesh, machine, bandwidth, flops)
    search = Search(Subject(model, step, optimizer), mesh, machine, micro_batches)
    return search.best(limit)


def checked_memory(memory: object) -> float:
    if memory is None:
        return math.inf
    if not isinstance(memory, numbers.Real) or isinstance(memory, bool) or not float(memory) > 0:
        raise ValueError(f"memory is the bytes that a rank may hold, such as 80e9, but is {memory!r}.")
    return float(memory)


class Subject:
    """A model and its step, with what is known of them on any mesh."""

    def __init__(self, model: Module, step: Step, optimizer: OptimizerFactory | None = None) -> None:
        _check_arguments(model, step, optimizer)
        self.model, self.step, self.framework = model, step, framework_name(model)
        self.optimizer = optimizer or stepping(self.framework).adamw
        with without_fallback_warnings():
            self.graph = Graph(record(model, step, self.optimizer))
        self._strategies: dict[int, AxisStrategies] = {}

    def along(self, size: int) -> AxisStrategies:
        if size not in self._strategies:
            dims = next((each.dims for each in self._strategies.values()), None)
            with without_fallback_warnings():
                self._strategies[size] = AxisStrategies(self.graph, self.framework, size, dims)
        return self._strategies[size]

    def dry_run(self, found: FoundPlan, mesh: DeviceMesh, machine: Machine) -> DryRun:
        """That of a whole step with the optimizer, on a machine that knows the links of this mesh."""
        steps = stepping(self.framework)

        def build(mesh: DeviceMesh) -> tuple[Module, Any]:
            model = found.apply(hollow_copy(self.model), mesh)
            ledgers[-1].counts_meta = True
            return model, self.optimizer(trained_parameters(model))

        def train(model: Module, optimizer: Any) -> None:
            if found.micro_batches == 1:
                result = steps.differentiate(functools.partial(self.step, model), trained_parameters(model))
            else:
                result = found.accumulate(model, lambda _: self.step(model), [()] * found.micro_batches)
            steps.update(optimizer, result[1] if isinstance(result, tuple) else None)

        with without_fallback_warnings():
            report = dry_run(build, train, mesh, framework=self.framework, machine=machine)
        links = {axis: machine.bandwidth_along("all_gather", [axis]) for axis in mesh.mesh_dim_names}
        return dataclasses.replace(report, bandwidth=links)


def _check_arguments(model: Module, step: Step, optimizer: OptimizerFactory | None) -> None:
    slots = modules_of(model).slots(model)
    if not callable(step) or is_module(step):
        raise TypeError(f"step must be a function from the model to its loss, but is a {type(step).__name__}.")
    if optimizer is not None and (not callable(optimizer) or is_module(optimizer)):
        raise TypeError(
            f"optimizer must make one from a list of parameters, as `lambda parameters: SGD(parameters, 0.1)` does, "
            f"but is a {type(optimizer).__name__}."
        )
    if sharded := [slot.path for slot in slots if is_dtensor(slot.tensor)]:
        raise LayoutError(f"find_plan needs a model that is not sharded yet, but {sharded[0]} is distributed.")
    if not trained_parameters(model):
        raise ValueError(f"This {type(model).__name__} has no parameter that requires a gradient, so nothing to train.")


class Search:
    """The search on one mesh. `machine` knows its links."""

    def __init__(
        self,
        subject: Subject,
        mesh: DeviceMesh,
        machine: Machine,
        micro_batches: int,
        pipelines: list[str | None] | None = None,
    ) -> None:
        self.subject, self.mesh, self._machine, self._micro_batches = subject, mesh, machine, micro_batches
        self._axes = [name for name in mesh.mesh_dim_names if mesh.size(name) > 1]
        self._pipelines = [None, *self._axes] if pipelines is None else pipelines
        self._spaces: dict[str | None, Space | None] = {}
        self._tried: dict[str, FoundPlan] = {}
        calls = len(subject.graph.recording.calls) * micro_batches
        self._trials = min(max(_CALLS_TO_TRY // calls, 1), _MOST_TRIALS)
        self._error = 0.0  # the bytes by which the last estimate was short of the true peak

    def _space(self, pipeline: str | None) -> Space | None:
        if pipeline not in self._spaces:
            subject, stages = self.subject, None
            try:
                if pipeline is not None:
                    stages = stage_numbers(modules_of(subject.model), subject.model, None, self.mesh.size(pipeline))
            except LayoutError:  # too few layers
                return self._spaces.setdefault(pipeline, None)
            along = {axis: subject.along(self.mesh.size(axis)) for axis in self._axes if axis != pipeline}
            setting = Setting(self._micro_batches, pipeline, stages)
            self._spaces[pipeline] = Space(Tables(subject.graph, along, self._machine), setting)
        return self._spaces[pipeline]

    def least_seconds(self, pipeline: str | None) -> float:
        """A bound, from the products of the forward pass and those for the gradients of activations."""
        stages = 1 if pipeline is None else self.mesh.size(pipeline)
        flops = self.subject.graph.work.flops + self.subject.graph.backward_flops
        return flops / self._machine.flops / self.mesh.size() * (self._micro_batches + stages - 1)

    def estimate(self, limit: float, cutoff: float = math.inf) -> Candidate | None:
        """The quickest plan by estimate."""
        best = None
        for pipeline in self._pipelines:
            bar = cutoff / self._handicap(pipeline)
            if self.least_seconds(pipeline) < bar and (space := self._space(pipeline)) is not None:
                best = space.quickest(limit - self._error, bar) or best
                cutoff = best.seconds * self._handicap(best.setting.pipeline) if best else cutoff
        return best

    def _handicap(self, pipeline: str | None) -> float:
        """Stages that only take turns leave most ranks idle, and are worth their limits only if they win clearly."""
        return _UNSCHEDULED if pipeline is not None and self._micro_batches == 1 else 1.0

    def tried(self, candidate: Candidate) -> FoundPlan:
        """The plan, with the report of its dry run."""
        modules, model = modules_of(self.subject.model), self.subject.model
        names = [path for path, _ in modules.walk(model)], [slot.path for slot in modules.slots(model)]
        found = Writer(candidate.space.tables, self.mesh, *names).written(*candidate[1:4])
        key = repr((found.plan, found.fully_shard, found.pipeline))
        if key not in self._tried:
            found.report = self.subject.dry_run(found, self.mesh, self._machine)
            self._tried[key] = found
        self._error = _peak(self._tried[key]) - candidate.peak
        return self._tried[key]

    def best(self, limit: float) -> FoundPlan:
        fitting = list(self._fitting(limit))
        if not fitting:
            if _peak(self.smallest) > limit:
                raise _too_little(self.smallest, limit)
            return self.smallest
        return min(fitting, key=lambda found: _seconds(found) * self._handicap(found.pipeline))

    def _fitting(self, limit: float) -> Iterator[FoundPlan]:
        """Plans that truly fit. Each dry run corrects the estimate of memory for the next."""
        trials, cutoff, misses = self._trials, math.inf, 0
        for attempt in range(_MOST_TRIALS + 4):
            if (candidate := self.estimate(limit, cutoff)) is None:
                if attempt or _peak(self.smallest) > limit:
                    return
                yield self.smallest  # so the estimates are too high, as the last dry run has now shown
                continue
            found = self.tried(candidate)
            if _peak(found) > limit:
                self._error += limit * 0.002 * 2**misses
                misses += 1
                continue
            yield found
            trials -= 1
            surprise = _seconds(found) / candidate.seconds
            if trials > 0 or (trials > -_SECOND_TRIES and surprise > _CLOSE):
                candidate.space.exclude(candidate)
                cutoff = min(cutoff, candidate.seconds * max(surprise, _CLOSE))
            elif trials < 0 or self._error > 0 or limit == math.inf:
                return
            else:  # there is more room than was thought
                cutoff = candidate.seconds * 0.99

    @functools.cached_property
    def smallest(self) -> FoundPlan:
        """The plan of the least true peak. It does not depend on the limit, so asking for that much succeeds."""
        spaces = [space.without_exclusions() for space in map(self._space, self._pipelines) if space is not None]
        heads = sorted(filter(None, (space.smallest() for space in spaces)), key=lambda each: each.peak)
        bar = heads[0].peak * _CLOSE
        quickest = [] if self._trials == 1 else [space.quickest(math.inf) for space in spaces]
        found = [self.tried(each) for each in quickest if each and each.peak < bar]
        for trial in range(self._trials):
            found.append(self.tried(head := heads.pop(0)))
            if trial + 1 < self._trials:
                head.space.exclude(head)
                heads = sorted(filter(None, [*heads, head.space.smallest()]), key=lambda each: each.peak)
            if not heads or heads[0].peak > bar:
                break
        return min(found, key=lambda each: (_peak(each), _seconds(each)))


def _seconds(found: FoundPlan) -> float:
    assert found.report is not None
    return found.report.step_seconds


def _peak(found: FoundPlan) -> int:
    assert found.report is not None and found.report.memory.peak is not None
    return found.report.memory.peak


def _too_little(smallest: FoundPlan, limit: float) -> LayoutError:
    assert smallest.report is not None
    memory, peak = smallest.report.memory, _peak(smallest)
    parts = {
        "parameters": memory.parameters,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "activations": memory.activations,
    }
    listed = ", ".join(f"{readable_bytes(size or 0)} of {name}" for name, size in parts.items())
    mesh = ",".join(f"{name}={size}" for name, size in smallest.mesh.items())
    return LayoutError(
        f"No plan fits in {readable_bytes(limit)} a rank on {mesh}. The least that would do is {peak} bytes "
        f"({readable_bytes(peak)}), which at one time or another hold {listed}, and temporaries. Give it that much, "
        "more ranks, or a smaller batch in more micro_batches."
    )
