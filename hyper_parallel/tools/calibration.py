"""Measures the machine that a job runs on. All its ranks take part at once, as they do in a step."""

import dataclasses
import functools
import importlib
import math
import socket
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hyper_parallel.base import Array, Framework, dtype_named, framework_named
from hyper_parallel.base.ledger import Work
from hyper_parallel.base.modules import Module
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout
from hyper_parallel.ops.creation.factories import randn
from hyper_parallel.ops.creation.random import manual_seed
from hyper_parallel.tensor import DTensor, Why
from hyper_parallel.tensor.communicate import communicate, share_values, start_collective
from hyper_parallel.tensor.distribute import init_device_mesh
from hyper_parallel.tools.dry_run import counted_work, dry_run
from hyper_parallel.tools.machine import BETWEEN, KINDS, WITHIN, Machine, rounds_of
from hyper_parallel.training.fully_shard.apply import fully_shard
from hyper_parallel.training.plans.shard_module import shard_module
from hyper_parallel.transport.base import Collective, Post

Name = TypeVar("Name")
Probe = Callable[[], Array]
"""Does some work, and returns the last array that it made."""

_WHY = Why("calibrate", "the ranks measure their machine", asked=True)
_ROUNDS = 7
_LONG_ENOUGH = 0.02  # seconds, for a call to be timed alone
_FIRST_BYTES = 2**18
# On the host and on an accelerator: the width of a layer, and the most that a rank receives in a collective.
_WIDTH, _MOST_BYTES = (512, 4096), (2**22, 2**28)
_LAYERS = 6
_ACTIVATIONS = 100


def node_mesh(device: str, per_node: int | None) -> DeviceMesh:
    """The job's ranks as nodes. By default those with the same host name share one."""
    ranks = current_transport().world_size or 1
    if per_node is None:
        hosts = share_values(tuple(range(ranks)), socket.gethostname(), _WHY)
        per_node = hosts.count(hosts[0])
        if hosts != [host for host in dict.fromkeys(hosts) for _ in range(per_node)]:
            raise ValueError(
                f"The ranks lie on the hosts {hosts}, not in equal runs of consecutive ones. Give --per-node or --mesh."
            )
    return init_device_mesh(device, (ranks // per_node, per_node), mesh_dim_names=(BETWEEN, WITHIN))


def calibrate(mesh: DeviceMesh, framework: str, dtype: str, progress: Callable[[str], object] = str) -> Machine:
    """The machine under `mesh`, with a link for each of its axes. All ranks get the same one."""
    bench = _Bench(mesh, framework_named(framework), dtype)
    progress("Measuring kernels")
    kernels = _Kernels(bench)
    latency, overlap, bandwidths = {}, {}, {kind: dict[str, float]() for kind in KINDS}
    for axis in (name for name in mesh.mesh_dim_names if mesh.size(name) > 1):
        progress(f"Measuring the links of {axis}")
        link = _Link(bench, axis)
        latency[axis] = link.latency()
        for kind, rate in link.bandwidths(latency[axis]).items():
            bandwidths[kind][axis] = rate
        kernels.measure()
        progress(f"Measuring how far those of {axis} overlap with kernels")
        overlap[axis] = link.overlap()
    kernels.measure()
    nodes: dict[str, Any] = {"per_node": mesh.size(WITHIN)} if WITHIN in mesh.mesh_dim_names else {}
    links = {
        "bandwidth": bandwidths.pop("all_gather"),
        "bandwidth_of": bandwidths,
        "latency": latency,
        "overlap": overlap,
    }
    machine = Machine(**_rounded(links | kernels.figures()), asynchronous=bench.is_queued, **nodes)
    progress("Measuring the host's time")
    overheads = _overheads(bench, machine)
    kernels.measure()
    return dataclasses.replace(machine, **_rounded(overheads | kernels.figures()))


def _rounded(figure: Any) -> Any:
    return {name: _rounded(x) for name, x in figure.items()} if isinstance(figure, dict) else float(f"{figure:.3g}")


def _medians(samples: list[dict[Name, float]]) -> dict[Name, float]:
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


class _Bench:
    """Makes arrays, and times probes on all ranks."""

    def __init__(self, mesh: DeviceMesh, xp: Framework, dtype: str) -> None:
        self.mesh, self.xp, self.dtype = mesh, xp, dtype_named(dtype)
        self.is_queued = mesh.device_type != "cpu"
        self.width = _WIDTH[self.is_queued]

    def array(self, *shape: int, scale: float = 1.0) -> Array:
        values = np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(scale)
        return self.xp.cast(self.xp.to_device(self.xp.from_numpy(values), self.mesh.device_type), self.dtype)

    def seconds(self, probes: Mapping[Name, Probe], rounds: int = _ROUNDS) -> dict[Name, float]:
        return _medians(self.samples(probes, self.calls(probes), rounds))

    def calls(self, probes: Mapping[Name, Probe]) -> dict[Name, int]:
        """Warm them up, and find how many calls of each are long enough to time."""
        for probe in probes.values():
            self._timed(probe, 1)
        return {name: round(_LONG_ENOUGH / self._timed(probe, 1)) or 1 for name, probe in probes.items()}

    def samples(self, probes: Mapping[Name, Probe], calls: Mapping[Name, int], rounds: int) -> list[dict[Name, float]]:
        """They take turns, so that a slow moment falls on all alike."""
        return [{name: self._timed(probe, calls[name]) for name, probe in probes.items()} for _ in range(rounds)]

    def _timed(self, probe: Probe, calls: int) -> float:
        """The time of a call on the slowest rank. Telling each other also makes the ranks start the next together."""
        xp, start = self.xp, time.perf_counter()
        for _ in range(calls):
            last = probe()
        if self.is_queued:
            xp.to_numpy(xp.read(last, (slice(0, 1),) * len(last.shape)))
        seconds = (time.perf_counter() - start) / calls
        return float(max(share_values(tuple(sorted(self.mesh.rank_list)), seconds, _WHY)))


# Kernels. Each probe is a few layers, forward and backward, and a dry run of it tells how much work that is.


def _products(x: Array, *weights: Array) -> Array:
    for weight in weights:
        x = x @ weight
    return x


def _pointwise(xp: Framework, x: Array, *gains: Array) -> Array:
    for gain in gains:
        x = x + xp.local.exp(x * x * -0.5) * gain
        x = x - xp.local.sum(x, (1,), True) * (1 / x.shape[1])
    return x


class _Kernels:
    """They are measured again and again between the other probes, since a machine's speed wanders."""

    def __init__(self, bench: _Bench) -> None:
        width, pointwise = bench.width, functools.partial(_pointwise, bench.xp)
        weights = [bench.array(width, 2 * width, scale=width**-0.5), bench.array(2 * width, width, scale=width**-0.5)]
        self._bench, self._samples = bench, list[dict[str, float]]()
        layers: dict[str, tuple[Callable[..., Array], list[Array]]] = {
            "small": (pointwise, [bench.array(4, 4), *[bench.array(4)] * _LAYERS]),
            "pointwise": (pointwise, [bench.array(2 * width, width), *[bench.array(width)] * _LAYERS]),
            "products": (_products, [bench.array(width, width), *weights * (_LAYERS // 2)]),
        }
        self._probes = {name: functools.partial(self._train, *each) for name, each in layers.items()}
        self._work = {name: self._counted(*each) for name, each in layers.items()}
        self._calls = bench.calls(self._probes)
        self.measure()

    def _train(self, layers: Callable[..., Array], inputs: list[Array]) -> Array:
        def loss(inputs: list[Array]) -> Array:
            result = layers(*inputs)
            return (result * result).sum()

        return (self._bench.xp.gradients(loss, inputs) or inputs)[0]

    def _counted(self, layers: Callable[..., Array], inputs: list[Array]) -> Work:
        """A dry run takes place on the host."""
        xp = self._bench.xp
        like = xp.blank((1,), inputs[0])
        return counted_work(lambda: self._train(layers, [xp.empty(x.shape, like) for x in inputs]), xp.name)

    def measure(self) -> None:
        self._samples += self._bench.samples(self._probes, self._calls, _ROUNDS // 2)

    def figures(self) -> dict[str, float]:
        seconds, work = _medians(self._samples), self._work
        overhead = seconds["small"] / work["small"].kernels

        def rest(name: str, bandwidth: float) -> float:
            """What is left of a probe's time, which on a noisy machine might otherwise be nothing."""
            known = work[name].traffic / bandwidth + (0 if self._bench.is_queued else work[name].kernels * overhead)
            return max(seconds[name] - known, seconds[name] / 10)

        bandwidth = work["pointwise"].traffic / rest("pointwise", math.inf)
        flops = work["products"].flops / rest("products", bandwidth)
        return {"flops": flops, "memory_bandwidth": bandwidth, "kernel_overhead": overhead}


class _Model(NamedTuple):
    rows: int  # on a rank
    width: int
    layers: int
    activations: int = 1
    is_sharded: bool = False


def _overheads(bench: _Bench, machine: Machine) -> dict[str, float]:
    """The library's own time, from what a small model takes beyond its dry run with more ops, and with collectives.

    Where the host runs the kernels too, they take the caches from the code around a collective, so it needs real ones.
    """
    framework, mesh = bench.xp.name, bench.mesh
    if WITHIN in mesh.mesh_dim_names:  # which names a machine's links, and so cannot name an axis of a dry run
        mesh = init_device_mesh(mesh.device_type, mesh.shape, rank_list=mesh.rank_list)
    probes = importlib.import_module(f"hyper_parallel.frameworks.{framework}.probes")
    axis = [name for name in mesh.mesh_dim_names if mesh.size(name) > 1][-1]
    few = _Model(2, 16, 1)
    whole = few._replace(layers=_LAYERS) if bench.is_queued else _Model(bench.width, bench.width // 2, _LAYERS)
    many, sharded = few._replace(activations=_ACTIVATIONS), whole._replace(is_sharded=True)

    def build(kind: _Model, mesh: DeviceMesh) -> tuple[Module, DTensor]:
        manual_seed(0)
        model, layout = probes.small_model(kind.width, kind.layers, kind.activations), Layout.from_device_mesh(mesh)
        rows, split = (kind.rows * mesh.size(axis), axis) if kind.is_sharded else (kind.rows, None)
        x = randn((rows, kind.width), layout(split, None), dtype="float32", framework=framework)
        return fully_shard(model, mesh, axis) if kind.is_sharded else shard_module(model, mesh, {}), x

    def probe(model: Module, x: DTensor) -> Array:
        return probes.gradient(model, x).shards[0]

    def unexplained(kind: _Model, op: float, collective: float) -> float:
        trial = dataclasses.replace(machine, op_overhead=op, collective_overhead=collective)
        report = dry_run(functools.partial(build, kind), probe, mesh, framework=framework, machine=trial)
        return seconds[kind] - report.step_seconds

    seconds = bench.seconds(
        {each: functools.partial(probe, *build(each, mesh)) for each in (few, many, whole, sharded)}
    )
    op = _root(lambda each: unexplained(many, each, 0) - unexplained(few, each, 0))
    unsharded = unexplained(whole, op, 0)
    return {"op_overhead": op, "collective_overhead": _root(lambda each: unexplained(sharded, op, each) - unsharded)}


def _root(falling: Callable[[float], float]) -> float:
    """The seconds at which a straight line comes to nothing, or none if it starts below that."""
    first = falling(0.0)
    return max(first, 0.0) / (first - falling(1.0))


class _Link:
    """Collectives along one axis, in all its groups at once."""

    def __init__(self, bench: _Bench, axis: str) -> None:
        self._bench, self._axis = bench, axis
        self._group = bench.mesh.group([bench.mesh.axis(axis)])
        self._part = self._part_for_timing()

    def latency(self) -> float:
        return self._bench.seconds({"": self._blocking("all_gather", 1)})[""] / rounds_of(
            "all_gather", len(self._group)
        )

    def bandwidths(self, latency: float) -> dict[str, float]:
        ranks, nbytes, rates = len(self._group), self._part * self._bench.dtype.itemsize, {}
        probes = {kind: self._blocking(kind, self._part) for kind in KINDS}
        for kind, seconds in self._bench.seconds(probes, _ROUNDS - 2).items():
            parts = {"permute": 1, "all_reduce": 2 * (ranks - 1)}.get(kind, ranks - 1)
            rates[kind] = parts * nbytes / max(seconds - latency * rounds_of(kind, ranks), seconds / 2)
        return rates

    def overlap(self) -> float:
        """How much of a gather and a reduction is hidden by products that take longer than they do."""
        bench, xp = self._bench, self._bench.xp
        x = bench.array(bench.width, bench.width)
        calls = [self._call(kind, -(-self._part // 2)) for kind in ("all_gather", "reduce_scatter")]

        def both(products: int, collectives: list[tuple[Collective, list[Post]]]) -> Array:
            handles = [start_collective(collective, xp, posts) for collective, posts in collectives]
            last = x
            for _ in range(products):
                last = x @ x
            return [last, *(handle.wait()[0] for handle in handles)][-1]

        alone = bench.seconds({"product": lambda: both(1, []), "link": lambda: both(0, calls)}, 3)
        products = round(1.5 * alone["link"] / alone["product"]) + 1
        probes = {"products": lambda: both(products, []), "both": lambda: both(products, calls)}
        samples = bench.samples(probes, bench.calls(probes), 2 * _ROUNDS)
        lost = statistics.median(sample["both"] - sample["products"] for sample in samples)
        return min(max(1 - lost / alone["link"], 0.0), 1.0)

    def _part_for_timing(self) -> int:
        """The elements that one member has for another: enough to time, and no more than a slow link can bear."""
        bench = self._bench
        part, most = (
            max(nbytes // bench.dtype.itemsize // (len(self._group) - 1), 1)
            for nbytes in (_FIRST_BYTES, _MOST_BYTES[bench.is_queued])
        )
        while part < most and bench.seconds({"": self._blocking("all_gather", part)}, 1)[""] < _LONG_ENOUGH / 2:
            part = min(4 * part, most)
        return part

    def _blocking(self, kind: str, part: int) -> Probe:
        collective, posts = self._call(kind, part)
        return lambda: communicate(collective, self._bench.xp, posts)[0]

    def _call(self, kind: str, part: int) -> tuple[Collective, list[Post]]:
        bench, group = self._bench, self._group
        ranks, place = len(group), bench.mesh.get_local_rank(self._axis)
        sends = receives = [part] * ranks
        if kind == "permute":  # to the next member
            sends, receives = ([part * (i == (place + way) % ranks) for i in range(ranks)] for way in (1, -1))
        buffer = bench.xp.full((part if kind == "all_gather" else sum(sends),), 1, bench.array(1))
        reduction = "sum" if "reduce" in kind else None
        post = Post(group[place], group, buffer, *(() if kind == "all_reduce" else (sends, receives)))
        return Collective(kind, (self._axis,), bench.mesh.size() * sum(receives), _WHY.op, _WHY.reason, reduction), [
            post
        ]
