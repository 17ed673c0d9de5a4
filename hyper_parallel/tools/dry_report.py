"""What a dry run found."""

import dataclasses
import functools
import json
import os
from collections import Counter
from typing import Any

from hyper_parallel.base.json_files import saved
from hyper_parallel.base.tree import JsonObject
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.tensor.routing import COUNTING
from hyper_parallel.tensor.trace import Record, Trace
from hyper_parallel.tools.dry_tables import Comparison
from hyper_parallel.tools.machine import Machine
from hyper_parallel.tools.timeline import Span


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on one rank. What NumPy cannot measure is None."""

    parameters: int  # with buffers, and any other tensors that `build` returned
    gradients: int | None
    optimizer: int
    activations: int | None  # the most that the forward pass's tensors hold at once
    peak: int | None  # the most that all tensors hold at once, temporaries included


@dataclasses.dataclass(frozen=True)
class RankCost:
    """A step on one rank. Its three times add up to the step's."""

    rank: int
    stages: tuple[int, ...]  # of a pipeline
    memory: Memory
    flops: int
    computation_seconds: float
    exposed_seconds: float  # of communication that computation does not hide
    idle_seconds: float  # of waiting for other stages
    timeline: list[Span] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, repr=False)
class DryRun:
    """The cost of one step. `collectives`, `bytes` and `fallbacks` are those that `hp.trace` gives in a real run."""

    mesh: DeviceMesh
    rank: int
    trace: Trace
    received: list[int]  # the bytes that this rank gets in each of the collectives
    memory: Memory
    bandwidth: dict[str, float] | None
    machine: Machine  # on which the times hold
    flops: int
    computation_seconds: float
    exposed_seconds: float
    idle_seconds: float
    stages: list[RankCost]  # for each rank along a pipeline's axis, and empty without one
    _crossed: list[tuple[str, ...]]  # the axes along which the ranks of each collective differ

    @property
    def step_seconds(self) -> float:
        """The time of the step, with latency and overlap."""
        return self.computation_seconds + self.exposed_seconds + self.idle_seconds

    @property
    def idle_share(self) -> float:
        return self.idle_seconds and self.idle_seconds / self.step_seconds

    @property
    def collectives(self) -> list[Record]:
        return self.trace.collectives

    @property
    def fallbacks(self) -> list[str]:
        return self.trace.fallbacks

    @property
    def bytes(self) -> int:
        """The payload received, summed over all ranks."""
        return self.trace.bytes

    @property
    def bytes_by_axis(self) -> dict[str, int]:
        """`bytes` by mesh axis. A collective over several axes counts once, under a key such as "dp+tp"."""
        return self._by_axis([record.bytes for record in self.collectives])

    @property
    def received_by_axis(self) -> dict[str, int]:
        """The same for what this rank receives."""
        return self._by_axis(self.received)

    @property
    def seconds_by_axis(self) -> dict[str, float] | None:
        """This rank's bytes over the bandwidth. A collective over several axes goes at the pace of the slowest."""
        if self.bandwidth is None:
            return None
        slowest = min(self.bandwidth.values(), default=1.0)
        rates = [min(self.bandwidth.get(axis, slowest) for axis in self._axes(each)) for each in self.collectives]
        return self._by_axis([count / rate for count, rate in zip(self.received, rates)])

    @property
    def seconds(self) -> float | None:
        """The time spent communicating, with no latency and no overlap."""
        by_axis = self.seconds_by_axis
        return None if by_axis is None else sum(by_axis.values())

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        guessed = dict.fromkeys(each.op for each in self.collectives if "share their sizes" in each.reason)
        routed = dict.fromkeys(each.op for each in self.collectives if each.reason == COUNTING)
        return [
            *(f"{op} has no rule, so it runs on whole tensors." for op in dict.fromkeys(self.fallbacks)),
            *(f"The size of {op} depends on each rank's data. All are taken to be like this one." for op in guessed),
            *(
                f"{op} routes rows by index. The indices are taken to spread evenly over their owners and never to "
                "repeat, which bounds the bytes of any even spread."
                for op in routed
            ),
        ]

    def axis_of(self, record: Record) -> str:
        return "+".join(self._axes(record))

    def _axes(self, record: Record) -> list[str]:
        """The axes that a collective crosses. One on another mesh is taken to cross them all."""
        names = [name for name in self.mesh.mesh_dim_names if self.mesh.size(name) > 1]
        if self.stages:  # whose meshes keep the pipeline's axis, with one rank
            names = list(self._crossed_by.get(id(record), ())) or names
        return [name for name in names if name in record.axes] or names or list(self.mesh.mesh_dim_names)

    @functools.cached_property
    def _crossed_by(self) -> dict[int, tuple[str, ...]]:
        return dict(zip(map(id, self.collectives), self._crossed))

    def _by_axis(self, amounts: list[Any]) -> dict[str, Any]:
        totals = Counter(dict.fromkeys(self.mesh.mesh_dim_names, 0))
        for record, amount in zip(self.collectives, amounts):
            totals[self.axis_of(record)] += amount
        return dict(totals)

    def to_dict(self) -> JsonObject:
        figures = ("rank", "bandwidth", "bytes", "bytes_by_axis", "received_by_axis", "seconds", "seconds_by_axis")
        times = ("flops", "step_seconds", "computation_seconds", "exposed_seconds", "idle_seconds", "idle_share")
        fields = ("kind", "axes", "bytes", "op", "reason", "where", "module")
        return {
            "mesh": dict(zip(self.mesh.mesh_dim_names, self.mesh.shape)),
            **{name: getattr(self, name) for name in (*figures, *times, "fallbacks", "notes")},
            "memory": dataclasses.asdict(self.memory),
            "machine": self.machine.to_dict(),
            "stages": [
                {
                    **vars(each),
                    "memory": dataclasses.asdict(each.memory),
                    "timeline": [{**what._asdict(), "start": start, "end": end} for what, start, end in each.timeline],
                }
                for each in self.stages
            ],
            "collectives": [
                {**{name: getattr(record, name) for name in fields}, "received": received}
                for record, received in zip(self.collectives, self.received)
            ],
        }

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as JSON, which is also written to `path` if there is one."""
        return saved(json.dumps(self.to_dict(), indent=1), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as a page that needs no other file, likewise."""
        return saved(Comparison([self]).page(), path)

    def __rich__(self) -> Comparison:
        return Comparison([self])

    def __repr__(self) -> str:
        return str(Comparison([self]))

    def _repr_html_(self) -> str:
        return Comparison([self]).fragment()
