"""`hp.find_plan`: takes the quickest plans by estimate, and holds them against dry runs."""

import functools
import math
import numbers
from collections.abc import Iterator, Mapping

from hyper_parallel.base import LayoutError
from hyper_parallel.base.display import readable_bytes, readable_mesh
from hyper_parallel.base.dry import DataDependentError
from hyper_parallel.base.garbage import collecting_new_garbage
from hyper_parallel.base.modules import Module, modules_of
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.search.copies import (
    OptimizerFactory,
    Step,
)
from hyper_parallel.search.patterns import Writer
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.search.space import Candidate, Space
from hyper_parallel.search.subject import Subject
from hyper_parallel.search.tables import Tables
from hyper_parallel.search.totals import Setting
from hyper_parallel.tools.dry_run import checked_bandwidths, host_mesh
from hyper_parallel.tools.machine import Machine, check_unit, machine_for
from hyper_parallel.training.pipeline.cuts import stage_numbers

_CALLS_TO_TRY = 300  # a step of few calls is cheap to dry-run, so more of its plans are
_CELLS_TO_TRY = 300_000  # unless their tables are so large that each is dear to find
_MOST_TRIALS = 8
_SECOND_TRIES = 2  # for a larger step, whose first plan is much slower than its estimate
_MANY_CALLS, _CLEAR_GAIN = 1000, 0.95  # a step whose dry run takes seconds gets one more only for such an estimate
_FEW_ENTRIES = 4
_UNSCHEDULED = 1.5
_CLOSE = 1.25  # a plan whose estimate is so much slower than the best may still be quicker


@collecting_new_garbage()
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
    if links := checked_bandwidths(bandwidth, mesh):
        check_unit("bandwidth", links)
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


class _NoPipeline(LayoutError):
    """The step cannot run on stages, as when it writes a buffer that lies on none."""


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
        self._calls = len(subject.graph.recording.calls) * micro_batches
        self._trials = min(max(_CALLS_TO_TRY // self._calls, 1), _MOST_TRIALS)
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

    @property
    def is_possible(self) -> bool:
        """False if it is for pipelines alone, and the model has too few layers."""
        return any(map(self._space, self._pipelines))

    @property
    def least_bytes(self) -> float:
        """By estimate."""
        found = (space.without_exclusions().smallest() for space in filter(None, map(self._space, self._pipelines)))
        return min(each.peak for each in found if each)

    def has_found(self, plan: FoundPlan) -> bool:
        return any(plan is each for each in self._tried.values())

    def least_seconds(self, pipeline: str | None) -> float:
        """A bound: all ranks share the work evenly, and only a pipeline's filling and emptying is added."""
        stages = 1 if pipeline is None else self.mesh.size(pipeline)
        seconds = self._machine.device_seconds(self.subject.graph.work)
        return seconds / self.mesh.size() * (self._micro_batches + stages - 1)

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

    def written(self, candidate: Candidate) -> FoundPlan:
        modules, model = modules_of(self.subject.model), self.subject.model
        names = [path for path, _ in modules.walk(model)], [slot.path for slot in modules.slots(model)]
        writer = Writer(candidate.space.tables, self.mesh, *names)
        return writer.written(candidate.made, candidate.picks, candidate.setting)

    def tried(self, candidate: Candidate) -> FoundPlan:
        """The plan, with the report of its dry run."""
        found = self.written(candidate)
        key = repr((found.plan, found.fully_shard, found.pipeline))
        if key not in self._tried:
            try:
                found.report = self.subject.dry_run(found, self.mesh, self._machine)
            except (LayoutError, DataDependentError) as error:
                if found.pipeline is None or None not in self._pipelines:
                    raise
                raise _NoPipeline(str(error)) from error
            self._tried[key] = found
        self._error = peak_of(self._tried[key]) - candidate.peak
        return self._tried[key]

    def best(self, limit: float) -> FoundPlan:
        try:
            return self._best(limit)
        except _NoPipeline:
            self._pipelines, self._error = [None], 0.0
            return self._best(limit)

    def _best(self, limit: float) -> FoundPlan:
        fitting = list(self._fitting(limit))
        if not fitting:
            if peak_of(self.smallest) > limit:
                raise too_little(self.smallest, limit)
            return self.smallest
        if not any(each.is_data_parallel for _, each in fitting):
            fitting += self._data_parallel(limit, min(max(seconds_of(found), each.seconds) for found, each in fitting))
        fitting += self._daring(limit, min(candidate.seconds for _, candidate in fitting))
        found, candidate = min(fitting, key=lambda each: seconds_of(each[0]) * self._handicap(each[0].pipeline))
        room = limit - peak_of(found)
        for share in (0.97, 0.6):  # what the dry run shows to be left can spare more blocks their recomputation
            lighter = candidate.space.with_least_recomputation(candidate, candidate.peak + room * share)
            if lighter.seconds > candidate.seconds * 0.995:
                break
            if peak_of(other := self.tried(lighter)) <= limit:
                return min(found, other, key=seconds_of)
        return found

    def _fitting(self, limit: float) -> Iterator[tuple[FoundPlan, Candidate]]:
        """Plans that truly fit. Each dry run corrects the estimate of memory for the next."""
        trials, cutoff, misses = self._trials, math.inf, 0
        for attempt in range(_MOST_TRIALS + 4):
            if (candidate := self.estimate(limit, cutoff)) is None:
                if attempt or peak_of(self.smallest) > limit:
                    return
                continue  # the estimates are too high, as those dry runs have now shown
            found = self.tried(candidate)
            if peak_of(found) > limit:
                self._error += limit * 0.002 * 2**misses
                misses += 1
                continue
            yield found, candidate
            if trials == self._trials and len(found.plan) > _FEW_ENTRIES:
                yield from self._plainer(candidate, limit)
            trials = min(trials, max(_CELLS_TO_TRY // candidate.cells, 1)) - 1
            surprise = seconds_of(found) / candidate.seconds
            if trials > 0 or (trials > -_SECOND_TRIES and surprise > _CLOSE):
                candidate.space.exclude(candidate)
                cutoff = min(cutoff, candidate.seconds * max(surprise, _CLOSE))
            elif trials < 0 or self._error > 0 or limit == math.inf:
                return
            else:  # there is more room than was thought
                cutoff = candidate.seconds * 0.98

    def _data_parallel(self, limit: float, seconds: float) -> Iterator[tuple[FoundPlan, Candidate]]:
        """The plan that people try first, if its estimate leaves it a chance against so many `seconds`."""
        space = self._space(None) if None in self._pipelines else None
        cutoff = seconds * (_CLEAR_GAIN if self._calls > _MANY_CALLS else 1)
        candidate = None if space is None else space.data_parallel(limit - self._error, cutoff)
        if candidate is not None and peak_of(found := self.tried(candidate)) <= limit:
            yield found, candidate

    def _daring(self, limit: float, seconds: float) -> Iterator[tuple[FoundPlan, Candidate]]:
        """A quicker plan that seems just too large, since an estimate adds temporaries that may never meet."""
        self._error, cutoff = 0.0, seconds * 0.98
        if (candidate := self.estimate(limit * _CLOSE, cutoff)) is not None:
            candidate = candidate.space.with_least_recomputation(candidate, limit)
            if candidate.seconds < cutoff and peak_of(found := self.tried(candidate)) <= limit:
                yield found, candidate

    def _plainer(self, candidate: Candidate, limit: float) -> Iterator[tuple[FoundPlan, Candidate]]:
        error = self._error
        if (plainer := candidate.space.plainer(candidate, limit - error)) is not None:
            found, self._error = self.tried(plainer), error
            if peak_of(found) <= limit:
                yield found, plainer

    @functools.cached_property
    def smallest(self) -> FoundPlan:
        """The plan of the least true peak. It does not depend on the limit, so asking for that much succeeds."""
        spaces = [space.without_exclusions() for space in map(self._space, self._pipelines) if space is not None]
        heads = sorted(filter(None, (space.smallest() for space in spaces)), key=lambda each: each.peak)
        bar = heads[0].peak * _CLOSE
        quickest = [] if self._trials == 1 else [space.quickest(math.inf) for space in spaces]
        found = [self.tried(each) for each in quickest if each]
        for trial in range(self._trials):
            found.append(self.tried(head := heads.pop(0)))
            if trial + 1 < self._trials:
                head.space.exclude(head)
                heads = sorted(filter(None, [*heads, head.space.smallest()]), key=lambda each: each.peak)
            if not heads or heads[0].peak > bar:
                break
        return min(found, key=lambda each: (peak_of(each), seconds_of(each)))


def seconds_of(found: FoundPlan) -> float:
    assert found.report is not None
    return found.report.step_seconds


def peak_of(found: FoundPlan) -> int:
    assert found.report is not None and found.report.memory.peak is not None
    return found.report.memory.peak


def too_little(smallest: FoundPlan, limit: float) -> LayoutError:
    assert smallest.report is not None
    memory, peak = smallest.report.memory, peak_of(smallest)
    parts = {
        "parameters": memory.parameters,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "activations": memory.activations,
    }
    listed = ", ".join(f"{readable_bytes(size or 0)} of {name}" for name, size in parts.items())
    mesh = readable_mesh(smallest.mesh)
    return LayoutError(
        f"No plan fits in {readable_bytes(limit)} a rank on {mesh}. The least that would do is {peak} bytes "
        f"({readable_bytes(peak)}), which at one time or another hold {listed}, and temporaries. Give it that much, "
        "more ranks, or a smaller batch in more micro_batches."
    )
