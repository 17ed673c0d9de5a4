"""Searches the shape of the mesh and the number of micro-batches too."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hyper_parallel.base import Array, LayoutError
from hyper_parallel.base.display import readable_bytes, readable_mesh, readable_seconds
from hyper_parallel.base.modules import Module
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.search.find import Search, peak_of, seconds_of, too_little
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.search.subject import Subject
from hyper_parallel.tools.dry_run import host_mesh
from hyper_parallel.tools.machine import BETWEEN, WITHIN, Machine

_SHOWN = 3  # plans, which are dry-run
_TURNS = 8  # micro-batches for each stage of a pipeline, which is then idle for under an eighth of a step
_GAIN = 0.97  # of the best time so far, below which a kind of plan must be able to get to be worth a search


class Point(NamedTuple):
    """The quickest plan of one search, by estimate."""

    label: str
    seconds: float
    peak: float
    search: Search
    plan: FoundPlan


class Survey:
    """``loss(model, micro_batches)`` is the step on one of so many parts of a `batch`. `tell` hears of the progress."""

    def __init__(
        self,
        model: Module,
        loss: Callable[[Module, int], Array],
        batch: int,
        machine: Machine,
        limit: float,
        tell: Callable[[str], None],
    ) -> None:
        self._batch, self._machine, self.limit, self._tell = batch, machine, limit, tell
        self._subject = functools.cache(lambda parts: Subject(model, lambda copy: loss(copy, parts)))
        self._searches: list[Search] = []
        self._recomputes = True  # whether the best plan so far does, or there is none
        self.points: list[Point] = []
        self.best: list[FoundPlan] = []

    def run(self, where: int | Sequence[DeviceMesh], micro_batches: int | None) -> None:
        """Search these meshes, or all of so many ranks. More micro-batches are tried while memory is short."""
        is_free = isinstance(where, int)
        meshes = list(self._flat_meshes(where)) if isinstance(where, int) else where
        for parts in [micro_batches] if micro_batches else self._accumulations():
            for mesh in meshes if self._recomputes else ():
                self._estimate(mesh, parts, [None] if is_free else None)
        for stages in _divisors(where)[1:] if isinstance(where, int) else ():
            parts = micro_batches or max(each for each in _divisors(self._batch) if each <= _TURNS * stages)
            if parts >= stages:
                inner = next(self._flat_meshes(meshes[0].size() // stages))
                self._estimate(host_mesh({"pp": stages, **(_sizes(inner) if inner.size() > 1 else {})}), parts, ["pp"])
        self._try_the_best()

    def _flat_meshes(self, ranks: int) -> Iterator[DeviceMesh]:
        """An axis within a node and one across the rest, the widest first. Either may serve for anything."""
        per_node = self._machine.per_node
        widths = [
            each for each in _divisors(math.gcd(ranks, per_node) if ranks > per_node else ranks) if 1 < each < ranks
        ]
        for width in reversed([each for each in widths if ranks > per_node or each * each >= ranks]):
            yield host_mesh({"dp": ranks // width, "tp": width})
        if not widths:
            yield host_mesh({"dp": ranks})

    def _accumulations(self) -> list[int]:
        """Each number of micro-batches is up to four times the last."""
        counts, divisors = [1], _divisors(self._batch)
        while larger := [each for each in divisors if each > counts[-1]]:
            counts.append(max([each for each in larger if each <= 4 * counts[-1]] or larger[:1]))
        return counts

    def _estimate(self, mesh: DeviceMesh, parts: int, pipelines: list[str | None] | None) -> None:
        label = readable_mesh(_sizes(mesh))
        label += f", {parts} micro-batches" * (parts > 1)
        record = min((point.seconds for point in self.points), default=math.inf)
        if pipelines == ["pp"] and self._searches:  # all searches have the same work, so spare this one's recording
            whole = self._searches[0]
            if whole.least_seconds(None) * (parts + mesh.size("pp") - 1) / parts > _GAIN * record:
                return
        search = Search(self._subject(parts), mesh, self._on(mesh), parts, pipelines)
        if not search.is_possible:
            return
        self._searches.append(search)
        if (found := search.estimate(self.limit)) is None:
            self._tell(f"{label}: nothing fits")
            return
        self._tell(f"{label}: about {readable_seconds(found.seconds)} a step, in {readable_bytes(found.peak)}")
        self.points.append(Point(label, found.seconds, found.peak, search, search.written(found)))
        if found.seconds < record:
            self._recomputes = found.setting.recomputed > 0
        elif parts > 1 and pipelines != ["pp"] and found.setting.recomputed == 0:
            self._recomputes = False  # there is room now, and it has not paid

    def _on(self, mesh: DeviceMesh) -> Machine:
        """Where links are known by axis, a pipeline's has the slowest."""
        links = self._machine.bandwidth
        if isinstance(links, Mapping) and "pp" in mesh.mesh_dim_names and not set(links) <= {WITHIN, BETWEEN}:
            return dataclasses.replace(self._machine, bandwidth={"pp": min(links.values()), **links}).on(mesh)
        return self._machine.on(mesh)

    def _try_the_best(self) -> None:
        """Of plans that read the same on several meshes, only the quickest is tried."""
        seen = []
        for point in sorted(self.points, key=lambda point: point.seconds):
            text = dataclasses.replace(point.plan, mesh={})
            if len(self.best) < _SHOWN and text not in seen:
                seen.append(text)
                self._tell(f"Dry-running the plan for {point.label}")
                try:
                    self.best.append(point.search.best(self.limit))
                except LayoutError:
                    self._tell("It does not fit after all")
        self.best.sort(key=seconds_of)
        if not self.best:
            self._tell("Looking for the least memory that would do")
            smallest = min(self._searches, key=lambda search: search.least_bytes).smallest
            if peak_of(smallest) > self.limit:
                raise too_little(smallest, self.limit)
            self.best.append(smallest)

    def leaner(self) -> list[Point]:
        """By estimate, the quickest plans on the winner's mesh under ever tighter limits."""
        winner, points = self.best[0], list[Point]()
        search = next(each for each in self._searches if each.has_found(winner))
        peak = float(peak_of(winner))
        while len(points) < 4 and (found := search.estimate(0.7 * peak)) is not None:
            label = f"the winner's mesh, within {readable_bytes(0.7 * peak)}"
            points.append(Point(label, found.seconds, found.peak, search, search.written(found)))
            peak = min(found.peak, 0.7 * peak)
        return points


def _sizes(mesh: DeviceMesh) -> dict[str, int]:
    return dict(zip(mesh.mesh_dim_names, mesh.shape))


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})
