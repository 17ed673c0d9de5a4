"""How fast a machine computes and communicates. Everything here is pure."""

import dataclasses
import difflib
import itertools
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.base.json_files import loaded, parsed, pop_format, saved
from hyper_parallel.base.ledger import Work
from hyper_parallel.base.tree import JsonObject
from hyper_parallel.layout import DeviceMesh

ByLink = Mapping[str, float] | float
"""A figure for all links, for each mesh axis, or for the links `WITHIN` a node and `BETWEEN` nodes."""

MeshLike = DeviceMesh | Mapping[str, int]

WITHIN, BETWEEN = "within_node", "between_nodes"
KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute")
_FORMAT = 1
_LEAST_RATE = 1e4
_LIKE = {"broadcast": "all_gather", "scatter": "all_to_all", "gather": "all_to_all"}
_RINGS = KINDS[:3]  # between nodes, these spread over the links of all their ranks on a node


@dataclasses.dataclass(frozen=True)
class Machine:
    """The speed of a rank and of its links, in seconds, bytes and FLOPs. `hyper-parallel calibrate` measures one.

    The defaults are round figures for bfloat16 on nodes of eight H100s, with NVLink and 400 Gb/s for each.

    Args:
        bandwidth: the bytes that a rank receives in a second. Like the other figures of links it is one number, one for
            each mesh axis, or one each for "within_node" and "between_nodes".
        latency: the time of one round of empty messages. A collective over n ranks takes log2(n), an all-reduce twice.
        flops: the rate of matrix products.
        memory_bandwidth: the bytes that a kernel reads and writes in a second.
        kernel_overhead: the host's time for each kernel.
        op_overhead: what a call on distributed tensors adds to that.
        collective_overhead: the host's time for each collective, with that of the code which prepares it.
        overlap: the share of a collective's time in which its rank can compute.
        asynchronous: whether the host only queues kernels, so that its time is hidden while the device is busy.
        per_node: how many consecutive ranks share a node.
        bandwidth_of: by kind of collective, such as "all_reduce", a bandwidth that differs from `bandwidth`.
    """

    bandwidth: ByLink = dataclasses.field(default_factory=lambda: {WITHIN: 300e9, BETWEEN: 45e9})
    latency: ByLink = dataclasses.field(default_factory=lambda: {WITHIN: 5e-6, BETWEEN: 15e-6})
    flops: float = 600e12
    memory_bandwidth: float = 2.5e12
    kernel_overhead: float = 8e-6
    op_overhead: float = 10e-6
    collective_overhead: float = 50e-6
    overlap: ByLink = 0.9
    asynchronous: bool = True
    per_node: int = 8
    bandwidth_of: Mapping[str, ByLink] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.bandwidth_of, Mapping) or not set(self.bandwidth_of) <= set(KINDS):
            raise ValueError(f"bandwidth_of gives bandwidths for some of {KINDS}, but is {self.bandwidth_of!r}.")
        if not isinstance(self.asynchronous, bool):
            raise ValueError(f"asynchronous must be true or false, but is {self.asynchronous!r}.")
        if not _is_number(self.per_node) or not self.per_node >= 1 or self.per_node % 1:
            raise ValueError(f"per_node must be a whole number of ranks, such as 8, but is {self.per_node!r}.")
        vars(self).update(
            {name: _checked(name, getattr(self, name), *rule) for name, rule in _RULES.items()},
            bandwidth_of={kind: _checked(f"{kind} bandwidth", x, *_RATES) for kind, x in self.bandwidth_of.items()},
            per_node=int(self.per_node),
        )

    def __hash__(self) -> int:
        return hash((self.flops, self.memory_bandwidth, self.per_node))

    # Prices

    def collective_seconds(self, kind: str, axes: Sequence[str], ranks: int, received_bytes: float) -> float:
        """The time of a collective among so many `ranks` along `axes`, with the host's unless a queue hides that."""
        host = 0.0 if self.asynchronous or ranks < 2 else self.collective_overhead
        return host + self.link_seconds(kind, axes, ranks, received_bytes)

    def link_seconds(self, kind: str, axes: Sequence[str], ranks: int, received_bytes: float) -> float:
        """Its time on the slowest of their links."""
        if ranks < 2:
            return 0.0
        return rounds_of(kind, ranks) * self.latency_along(axes) + received_bytes / self.bandwidth_along(kind, axes)

    def bandwidth_along(self, kind: str, axes: Sequence[str]) -> float:
        return _along(self.bandwidth_of.get(_LIKE.get(kind, kind), self.bandwidth), axes, min)

    def latency_along(self, axes: Sequence[str]) -> float:
        return _along(self.latency, axes, max)

    def overlap_along(self, axes: Sequence[str]) -> float:
        return _along(self.overlap, axes, min)

    def kernel_seconds(self, flops: float, bytes_touched: float) -> float:
        """The time of one kernel in a run of its like."""
        return self.work_seconds(Work(flops, bytes_touched, 1))

    def work_seconds(self, work: Work) -> float:
        """The same for any amount of work, such as a difference of a ledger's totals."""
        host, device = self.host_seconds(work), self.device_seconds(work)
        return max(host, device) if self.asynchronous else host + device

    def host_seconds(self, work: Work) -> float:
        return work.kernels * self.kernel_overhead + work.ops * self.op_overhead

    def device_seconds(self, work: Work) -> float:
        return work.flops / self.flops + work.traffic / self.memory_bandwidth

    # Meshes

    def on(self, mesh: MeshLike, per_node: int | None = None) -> "Machine":
        """The same machine with its links given by the axes of `mesh`, as the prices of collectives need them."""
        machine = self if per_node is None else dataclasses.replace(self, per_node=per_node)
        links = _Links(mesh, machine.per_node)
        bandwidth = links.bandwidth(self.bandwidth, is_ring=True)
        by_kind = {kind: links.bandwidth(self.bandwidth_of.get(kind, self.bandwidth), kind in _RINGS) for kind in KINDS}
        return dataclasses.replace(
            machine,
            bandwidth=bandwidth,
            bandwidth_of={kind: figure for kind, figure in by_kind.items() if figure != bandwidth},
            latency=links.figure(self.latency, max),
            overlap=links.figure(self.overlap, min),
        )

    def overridden(self, bandwidth: ByLink | None = None, flops: float | None = None) -> "Machine":
        """The same machine with whichever of these is given. The bandwidth then holds for all kinds of collective."""
        machine = self if flops is None else dataclasses.replace(self, flops=flops)
        return machine if bandwidth is None else dataclasses.replace(machine, bandwidth=bandwidth, bandwidth_of={})

    # Files

    def to_dict(self) -> JsonObject:
        return dataclasses.asdict(self)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The machine as JSON, which is also written to `path` if there is one."""
        text = json.dumps({"format": _FORMAT, **self.to_dict()}, indent=1) + "\n"
        return saved(text, path)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Machine":
        """The reverse of `to_json`. What the text leaves out has its default."""
        fields = parsed(text)
        names = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(fields, dict):
            raise ValueError(f"A machine is one JSON object with some of {names}, not a {type(fields).__name__}.")
        pop_format(fields, _FORMAT)
        for name in (name for name in fields if name not in names):
            near = difflib.get_close_matches(name.lower(), names, 1)
            raise ValueError(f"A machine has no {name!r}. Use {repr(near[0]) if near else f'some of {names}'}.")
        machine = cls(**fields)
        for name in ("bandwidth", "flops", "memory_bandwidth"):
            check_unit(name, getattr(machine, name))
        for kind, figure in machine.bandwidth_of.items():
            check_unit(f"{kind} bandwidth", figure)
        return machine

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Machine":
        """The machine in a file that `to_json` or `hyper-parallel calibrate` wrote."""
        return loaded(path, cls.from_json, "does not describe a machine", "`hyper-parallel calibrate` writes one")


def machine_for(mesh: MeshLike, machine: Machine | None, bandwidth: ByLink | None, flops: float | None) -> Machine:
    """What the arguments of these names come to on `mesh`."""
    if machine is not None and not isinstance(machine, Machine):
        raise TypeError(f"machine must be an hp.Machine, but is {machine!r}. hp.Machine.load(path) reads a file.")
    return (machine or Machine()).overridden(bandwidth, flops).on(mesh)


def check_unit(name: str, rate: ByLink) -> None:
    """Data sheets and the command line give rates in GB/s or TFLOP/s, and no machine is that slow."""
    least = min(rate.values()) if isinstance(rate, Mapping) else rate
    if least < _LEAST_RATE:
        what, unit, power = ("FLOPs", "TFLOP/s", 12) if name == "flops" else ("bytes", "GB/s", 9)
        raise ValueError(f"The {name} is {least:g} {what} a second. For {least:g} {unit}, write {least:g}e{power}.")


def rounds_of(kind: str, ranks: int) -> int:
    """How many times a collective pays the latency."""
    return 1 if kind == "permute" else (ranks - 1).bit_length() * (2 if kind == "all_reduce" else 1)


def _along(figure: ByLink, axes: Sequence[str], worst: Callable[..., float]) -> float:
    """The figure for these axes together, or else the worst of theirs. An axis without one has the worst of all."""
    if not isinstance(figure, Mapping):
        return figure
    found = figure.get("+".join(sorted(axes)))
    if found is not None:
        return found
    return worst(figure[axis] for axis in axes) if axes and set(axes) <= set(figure) else worst(figure.values())


class _Links:
    """How the axes of a mesh lie on nodes."""

    def __init__(self, mesh: MeshLike, per_node: int) -> None:
        self._mesh = mesh = mesh if isinstance(mesh, DeviceMesh) else DeviceMesh(list(mesh.values()), list(mesh))
        self._per_node, self._nodes = per_node, np.reshape(mesh.rank_list, mesh.shape) // per_node
        self._axes = [name for name in mesh.mesh_dim_names if mesh.size(name) > 1]
        groups = (each for n in range(len(self._axes)) for each in itertools.combinations(self._axes, n + 1))
        self._spreads = {axes: self._spread(axes) for axes in groups}

    def _spread(self, axes: Sequence[str]) -> tuple[int, int]:
        """The ranks of a group along `axes`, and the most nodes that one lies on."""
        dims, ranks = list(map(self._mesh.mesh_dim_names.index, axes)), math.prod(map(self._mesh.size, axes))
        groups = np.sort(np.moveaxis(self._nodes, dims, range(len(dims))).reshape(ranks, -1), 0)
        return ranks, 1 + int((groups[1:] != groups[:-1]).sum(0).max())

    def figure(self, figure: ByLink, worst: Callable[..., float]) -> ByLink:
        if not isinstance(figure, Mapping) or not _is_by_node(figure):
            return figure
        links = {axis: BETWEEN if self._spreads[axis,][1] > 1 else WITHIN for axis in self._axes}
        return {axis: figure.get(link, worst(figure.values())) for axis, link in links.items()} or figure

    def bandwidth(self, figure: ByLink, is_ring: bool) -> ByLink:
        if not isinstance(figure, Mapping):
            return figure
        if not _is_by_node(figure):
            if missing := [axis for axis in self._axes if axis not in figure]:
                raise ValueError(
                    f"There are bandwidths for {list(figure)}, but {self._mesh} also needs one for {missing}."
                )
            return figure
        found: dict[str, float] = {}
        for axes, (ranks, nodes) in self._spreads.items():
            link = WITHIN if nodes == 1 else BETWEEN
            if link not in figure:
                raise ValueError(
                    f"With {self._per_node} ranks on a node, {'+'.join(axes)} of {self._mesh} needs the bandwidth "
                    f"{link!r}, which the machine lacks. Give one, or calibrate on a job that has such links."
                )
            rate = figure[link]
            if is_ring and nodes > 1:
                rate = max(rate, min(rate * (ranks // nodes), figure.get(WITHIN, rate)))
            if len(axes) == 1 or rate != _along(found, axes, min):
                found["+".join(sorted(axes))] = rate
        return found or figure


def _is_by_node(figure: Mapping[str, float]) -> bool:
    return set(figure) <= {WITHIN, BETWEEN}


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


_Rule = tuple[bool, Callable[[float], bool], str]  # whether it is a figure of links, a test, and that test in words
_RATES: _Rule = True, lambda x: 0 < x < math.inf, "a positive number, such as 50e9"
_TIMES: _Rule = True, lambda x: 0 <= x < math.inf, "a number of seconds, such as 5e-6"
_RULES: dict[str, _Rule] = {
    "bandwidth": _RATES,
    "latency": _TIMES,
    "overlap": (True, lambda x: 0 <= x <= 1, "a share from 0 to 1"),
    **dict.fromkeys(("flops", "memory_bandwidth"), (False, *_RATES[1:])),
    **dict.fromkeys(("kernel_overhead", "op_overhead", "collective_overhead"), (False, *_TIMES[1:])),
}


def _checked(name: str, value: Any, is_of_links: bool, fits: Callable[[float], bool], wanted: str) -> ByLink:
    if is_of_links and isinstance(value, Mapping) and value:
        if not _is_by_node(value) and {WITHIN, BETWEEN} & set(value):
            raise ValueError(
                f"The {name} is given for {list(value)}. Name either mesh axes, or {WITHIN} and {BETWEEN}."
            )
        return {_link(name, link): _number(f"{name} of {link}", each, fits, wanted) for link, each in value.items()}
    return _number(name, value, fits, wanted)


def _link(name: str, link: str) -> str:
    """Axes together are looked up in sorted order. A slip in the name of a node's link would pass for an axis."""
    near = difflib.get_close_matches(str(link).lower(), (WITHIN, BETWEEN), 1, cutoff=0.8)
    if near and near != [link]:
        raise ValueError(f"The {name} is given for {link!r}. Write {near[0]!r}.")
    return "+".join(sorted(str(link).split("+")))


def _number(name: str, value: Any, fits: Callable[[float], bool], wanted: str) -> float:
    if not _is_number(value) or not fits(value):
        raise ValueError(f"The {name} must be {wanted}, but is {value!r}.")
    return float(value)
