"""Measures the machine that a job runs on. All its ranks take part at once, as they do in a step."""

import functools
import socket
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from hyper_parallel.base import Array, Framework, dtype_named, framework_named
from hyper_parallel.base.ledger import Work
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout
from hyper_parallel.tensor import Why, wrap
from hyper_parallel.tensor.communicate import communicate, share_values, start_collective
from hyper_parallel.tensor.distribute import init_device_mesh
from hyper_parallel.tools.dry_run import counted_work
from hyper_parallel.tools.machine import BETWEEN, KINDS, WITHIN, Machine, rounds_of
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
    kernels = _kernels(bench)
    latency, overlap, bandwidths = {}, {}, {kind: dict[str, float]() for kind in KINDS}
    for axis in (name for name in mesh.mesh_dim_names if mesh.size(name) > 1):
        progress(f"Measuring the links of {axis}")
        link = _Link(bench, axis)
        latency[axis] = link.latency()
        for kind, rate in link.bandwidths(latency[axis]).items():
            bandwidths[kind][axis] = rate
        overlap[axis] = link.overlap()
    nodes: dict[str, Any] = {"per_node": mesh.size(WITHIN)} if WITHIN in mesh.mesh_dim_names else {}
    figures = {"bandwidth": bandwidths.pop("all_gather"), "latency": latency, "overlap": overlap, **kernels}
    return Machine(**_rounded({**figures, "bandwidth_of": bandwidths}), asynchronous=bench.is_queued, **nodes)


def _rounded(figure: Any) -> Any:
    return {name: _rounded(x) for name, x in figure.items()} if isinstance(figure, dict) else float(f"{figure:.3g}")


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
        """The median time of each. They take turns, so that a slow moment falls on all alike."""
        for probe in probes.values():
            self._timed(probe, 1)
        calls = {name: round(_LONG_ENOUGH / self._timed(probe, 1)) or 1 for name, probe in probes.items()}
        table = [[self._timed(probe, calls[name]) for name, probe in probes.items()] for _ in range(rounds)]
        return dict(zip(probes, map(statistics.median, zip(*table))))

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


def _sums(x: Array) -> Array:
    y = x
    for _ in range(_LAYERS):
        y = (y * x + x) @ x
    return y


def _kernels(bench: _Bench) -> dict[str, float]:
    xp, width = bench.xp, bench.width

    def training(layers: Callable[..., Array], x: Array, parameters: list[Array]) -> Probe:
        def loss(inputs: list[Array]) -> Array:
            result = layers(*inputs)
            return (result * result).sum()

        return lambda: (xp.gradients(loss, [x, *parameters]) or [x])[0]

    pointwise, small = functools.partial(_pointwise, xp), bench.array(4, 4, scale=0.5)
    weights = [bench.array(width, 2 * width, scale=width**-0.5), bench.array(2 * width, width, scale=width**-0.5)]
    probes = {
        "small": training(pointwise, small, [bench.array(4)] * _LAYERS),
        "pointwise": training(pointwise, bench.array(2 * width, width), [bench.array(width)] * _LAYERS),
        "products": training(_products, bench.array(width, width), weights * (_LAYERS // 2)),
    }
    work = {name: counted_work(probe, xp.name) for name, probe in probes.items()}
    distributed = wrap(xp, [small], Layout.replicated(bench.mesh, small.shape))
    seconds = bench.seconds({**probes, "plain": lambda: _sums(small), "ops": lambda: _sums(distributed).shards[0]})

    def rest(name: str, known: Callable[[Work], float]) -> float:
        """What is left of a probe's time, which on a noisy machine might otherwise be nothing."""
        return max(seconds[name] - known(work[name]), seconds[name] / 10)

    overhead = seconds["small"] / work["small"].kernels
    exposed = 0.0 if bench.is_queued else overhead
    bandwidth = work["pointwise"].traffic / rest("pointwise", lambda each: each.kernels * exposed)
    flops = work["products"].flops / rest("products", lambda each: each.kernels * exposed + each.traffic / bandwidth)
    return {
        "flops": flops,
        "memory_bandwidth": bandwidth,
        "kernel_overhead": overhead,
        "op_overhead": max(seconds["ops"] - seconds["plain"], 0.0) / (3 * _LAYERS),
    }


class _Link:
    """Collectives along one axis, in all its groups at once."""

    def __init__(self, bench: _Bench, axis: str) -> None:
        self._bench, self._axis = bench, axis
        self._group = bench.mesh.group([bench.mesh.axis(axis)])
        self._part = self._part_for_timing()

    def latency(self) -> float:
        """That of a redistribution, which includes the library's own time."""
        bench, ranks = self._bench, len(self._group)
        layout = Layout.from_device_mesh(bench.mesh)
        x, whole = wrap(bench.xp, [bench.array(1)], layout(self._axis).with_shape((ranks,))), layout(None)
        return bench.seconds({"": lambda: x.redistribute(whole).shards[0]})[""] / rounds_of("all_gather", ranks)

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
        calls = [self._call(kind, self._part) for kind in ("all_gather", "reduce_scatter")]

        def both(products: int, collectives: list[tuple[Collective, list[Post]]]) -> Array:
            handles = [start_collective(collective, xp, posts) for collective, posts in collectives]
            last = x
            for _ in range(products):
                last = x @ x
            return [last, *(handle.wait()[0] for handle in handles)][-1]

        alone = bench.seconds({"product": lambda: both(1, []), "link": lambda: both(0, calls)}, 3)
        products = round(1.5 * alone["link"] / alone["product"]) + 1
        seconds = bench.seconds({"products": lambda: both(products, []), "both": lambda: both(products, calls)})
        return min(max(1 - (seconds["both"] - seconds["products"]) / alone["link"], 0.0), 1.0)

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
