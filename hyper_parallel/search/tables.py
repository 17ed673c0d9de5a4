"""Combines the strategies along each axis into a table for each node, with what every row costs on a machine."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base.ledger import Work
from hyper_parallel.layout import Blocked, DeviceMesh, Layout, resolve
from hyper_parallel.search.graph import Graph, Node, Role
from hyper_parallel.search.solver import Column, Table
from hyper_parallel.search.strategies import AxisStrategies, Strategy, is_replicated, share_of
from hyper_parallel.tools.machine import Machine

_FULL_SHARDING = -1  # the variable that says over which axes, which all parameters share
_BUCKET = 2**21  # smaller parameters travel with others, and share a collective's latency


class Costs(NamedTuple):
    """Seconds and shares for each row of a node's table, and for one of its calls."""

    forward: np.ndarray  # computation
    backward: np.ndarray
    blocking_forward: np.ndarray  # communication that the rank waits for
    blocking_backward: np.ndarray
    beside_forward: np.ndarray  # and that which runs beside computation
    beside_backward: np.ndarray
    summing: np.ndarray  # of a parameter's replicas, once in a step
    shares: np.ndarray  # [row, tensor]: the part that the busiest rank holds
    resting: np.ndarray  # the same for a parameter outside its layer's call
    private: np.ndarray  # the bytes that a call saves, besides its operands and results


class NodeTable(NamedTuple):
    node: Node
    table: Table
    choices: np.ndarray  # [axis, row]: which of the node's strategies
    full: np.ndarray  # for a parameter, a bit for each axis of full sharding
    costs: Costs
    is_named: np.ndarray  # whether a plan must name it: a parameter or an input that is split, or a pin that moves


class _Along(NamedTuple):
    """A node's strategies along one axis as arrays, by [strategy] or by [strategy, tensor]."""

    states: np.ndarray
    unequal: np.ndarray
    shares: np.ndarray
    dims: np.ndarray  # the dim that is split as a plan could say, else -1
    is_sayable: np.ndarray  # whether a plan can name the layout
    is_replicated: np.ndarray
    stays: np.ndarray  # whether the first and the last tensor have one layout. States are numbered for each variable
    work: np.ndarray  # [strategy, field of `Work`]
    latency: np.ndarray  # [strategy, pass]
    wire: np.ndarray  # [strategy, pass, tensor]: the seconds that the bytes take, if no other axis splits the tensor
    gathered: np.ndarray  # the bytes of an operand that had to be gathered
    travelling: np.ndarray  # the share of a tensor that other axes' collectives meet, since one serves all axes


class Tables:
    """The tables of all nodes for the mesh axes in `along`. The `machine` knows their links."""

    def __init__(self, graph: Graph, along: Mapping[str, AxisStrategies], machine: Machine) -> None:
        self.graph, self.along, self.machine = graph, dict(along), machine
        self.axes = list(along)
        self._states: list[dict[Layout, int]] = [{} for _ in graph.shapes]
        self._mesh = DeviceMesh([each.size for each in along.values()] or [1], self.axes or ["ranks"])
        ranks, work = self._mesh.size(), graph.work
        # The host's time is hidden if the devices have more to do in a step.
        self._hides_host = machine.asynchronous and machine.device_seconds(work) > machine.host_seconds(work) * ranks
        self._arrays = {node: [self._along(node, axis) for axis in self.axes] for node in graph.nodes}

    def made(self, fixed: Mapping[int, Mapping[Node, int]] | None = None) -> list[NodeTable]:
        """The tables. Along the axes whose numbers are in `fixed`, each node has only the given strategy."""
        tables, start = list[NodeTable](), 0
        for node in self.graph.nodes:
            ranges = [
                [fixed[number][node]] if fixed and number in fixed else range(len(each.states))
                for number, each in enumerate(self._arrays[node])
            ]
            tables.append(self._table(node, ranges, start))
            start += tables[-1].table.size
        return tables

    def strategies(self, table: NodeTable, row: int) -> dict[str, Strategy]:
        """What a row, numbered among all, does along each axis."""
        choices = table.choices[:, row - table.table.start]
        return {axis: self.along[axis].of[table.node][choice] for axis, choice in zip(self.axes, choices)}

    def _along(self, node: Node, axis: str) -> _Along:
        along, strategies = self.along[axis], self.along[axis].of[node]
        facts: dict[tuple[int, Layout], tuple[int, float, int, bool, bool]] = {}
        for variable, layout in (pair for each in strategies for pair in zip(node.variables, each.layouts)):
            if (variable, layout) not in facts:
                state = self._states[variable].setdefault(layout, len(self._states[variable]))
                dim, is_whole = along.split_dim(variable, layout), is_replicated(layout)
                facts[variable, layout] = state, share_of(layout), dim, is_whole or dim >= 0, is_whole
        known = np.array([[facts[pair] for pair in zip(node.variables, each.layouts)] for each in strategies])
        states, shares, dims, is_sayable, is_whole = np.moveaxis(known, 2, 0)
        latency, wire = np.zeros((len(strategies), 2)), np.zeros((len(strategies), 2, len(node.variables)))
        gathered, travelling = np.zeros(states.shape), shares.copy()
        for row, strategy in enumerate(strategies):
            for kind, nbytes, is_backward, tensors in strategy.collectives:
                fixed, total = (self._collective_seconds(kind, [axis], n) for n in (0, nbytes))
                latency[row, int(is_backward)] += fixed
                wire[row, int(is_backward), tensors] += (total - fixed) / len(tensors)
                if kind in ("all_gather", "reduce_scatter"):
                    travelling[row, tensors] = 1
                if kind == "all_gather" and not is_backward:
                    gathered[row, tensors] += nbytes / len(tensors)
        unequal, work = (np.array(each) for each in zip(*((each.unequal, each.work) for each in strategies)))
        stays = np.array([each.layouts[0] == each.layouts[-1] for each in strategies])
        layouts = states.astype(int), unequal, shares, dims.astype(int), is_sayable > 0, is_whole > 0, stays
        return _Along(*layouts, work, latency, wire, gathered, travelling)

    def _table(self, node: Node, ranges: Sequence[Sequence[int]], start: int) -> NodeTable:
        if node.op.role is Role.PARAMETER:
            ranges = [*ranges, range(2 ** len(self.axes))]
        grid = np.array(list(itertools.product(*ranges)), int).reshape(math.prod(map(len, ranges)), -1).T
        choices, full = (
            (grid[:-1], grid[-1]) if node.op.role is Role.PARAMETER else (grid, np.zeros(grid.shape[1], int))
        )
        axes = [_Along(*(array[chosen] for array in each)) for each, chosen in zip(self._arrays[node], choices)]
        shares = np.stack([self._shares(node, place, axes, len(full)) for place in range(len(node.variables))], 1)
        kept = np.isfinite(shares).all(1) & (_can_be_said(axes) if node.op.role is Role.PIN else True)
        kept &= ~_is_upset(node, axes, len(full))
        axes, shares, full = [_Along(*(array[kept] for array in each)) for each in axes], shares[kept], full[kept]
        states, flags = np.zeros(shares.shape, int), np.zeros(shares.shape, int)
        for number, each in enumerate(axes):
            states = states * [len(self._states[variable]) for variable in node.variables] + each.states
            flags |= each.unequal << number
        columns = [
            Column(variable, states[:, place], flags[:, place], place >= len(node.operands))
            for place, variable in enumerate(node.variables)
        ]
        if node.op.role is Role.PARAMETER:
            columns.append(Column(_FULL_SHARDING, full, 0 * full, False))
            costs = self._parameter_costs(node, axes, shares, full)
        else:
            costs = self._call_costs(node, axes, shares)
        is_named = (shares[:, 0] < 1) & (node.op.role in (Role.PARAMETER, Role.INPUT))
        for each in axes if node.op.role is Role.PIN else ():
            is_named |= ~each.stays
        return NodeTable(node, Table(start, len(shares), columns), choices[:, kept], full, costs, is_named)

    def _shares(self, node: Node, place: int, axes: Sequence[_Along], rows: int) -> np.ndarray:
        """The busiest rank's part of a tensor. It is infinite where several axes share a dim of too few pieces."""
        variable, shares = node.variables[place], np.ones(rows)
        for each in axes:
            shares *= np.where(each.dims[:, place] < 0, each.shares[:, place], 1)
        for dim in range(len(self.graph.shapes[variable])) if axes else ():
            bits = sum((each.dims[:, place] == dim) << number for number, each in enumerate(axes))
            for found in np.unique(bits).tolist():
                shares[bits == found] *= self._share((variable, dim), self.named(found)) if found else 1
        return shares

    def _share(self, dim: tuple[int, int], axes: Sequence[str]) -> float:
        dims = self.along[axes[0]].dims
        if len(axes) > 1 and dims.pieces(dim) < self._ranks(axes):
            return math.inf
        return int(resolve(Blocked(axes, *dims.cut(dim)), dims.size(dim), self._mesh).lengths().max()) / dims.size(dim)

    def named(self, bits: int) -> tuple[str, ...]:
        return tuple(axis for number, axis in enumerate(self.axes) if bits >> number & 1)

    def _ranks(self, axes: Sequence[str]) -> int:
        return math.prod(self.along[axis].size for axis in axes)

    def _seconds(self, work: Work) -> Any:
        """Of work whose fields are arrays."""
        return self.machine.device_seconds(work) + (0 if self._hides_host else self.machine.host_seconds(work))

    def _collective_seconds(self, kind: str, axes: Sequence[str], nbytes: float) -> float:
        ranks = self._ranks(axes)
        host = 0 if self._hides_host or ranks < 2 else self.machine.collective_overhead
        return host + self.machine.link_seconds(kind, axes, ranks, nbytes)

    def _call_costs(self, node: Node, axes: Sequence[_Along], shares: np.ndarray) -> Costs:
        op, zero = node.op, np.zeros(len(shares))
        even = math.prod((each.shares for each in axes), start=np.ones(shares.shape))
        travelling = math.prod((each.travelling for each in axes), start=np.ones(shares.shape))
        imbalance = (shares / even).max(1)
        start: list[Any] = [zero + amount for amount in op.work]
        flops, traffic, kernels, ops = start
        blocking, gathered = np.zeros((len(shares), 2)), zero.copy()
        for each in axes:
            others = travelling / each.travelling
            blocking += each.latency + (each.wire * others[:, None]).sum(2)
            gathered += (each.gathered * others).sum(1)
            if op.role is Role.PIN:
                traffic = np.maximum(traffic, each.work[:, 1] * others[:, 1])
                kernels, ops = np.maximum(kernels, each.work[:, 2]), np.maximum(ops, each.work[:, 3])
            else:
                flops = flops * (each.work[:, 0] / op.work.flops if op.work.flops else 1)
                traffic = traffic * (each.work[:, 1] / op.work.traffic if op.work.traffic else 1)
                kernels = kernels + np.maximum(each.work[:, 2] - op.work.kernels, 0)
        work = Work(flops * imbalance, traffic * imbalance, kernels, ops)
        forward, backward = self._seconds(work), self._seconds(op.backward(work))
        is_saving = op.role is Role.CALL and op.is_differentiated and not op.is_view
        part = work.flops / op.work.flops if op.work.flops else shares[:, _nearest_in_size(node)]
        private = op.private_bytes * part + gathered * is_saving
        return Costs(forward, backward, blocking[:, 0], blocking[:, 1], zero, zero, zero, shares, zero, private)

    def _parameter_costs(self, node: Node, axes: Sequence[_Along], shares: np.ndarray, full: np.ndarray) -> Costs:
        [form], zero = node.op.results, np.zeros(len(full))
        whole = sum((each.is_replicated[:, 0] << number for number, each in enumerate(axes)), 0 * full)
        unequal = sum((each.unequal[:, 0] << number for number, each in enumerate(axes)), 0 * full)
        # As in `fully_shard`, which leaves alone what a plan splits over any of its axes.
        is_split = (full & whole == full) & (len(form.shape) >= (1 if form.needs_grad else 2))
        figures = [
            self._travels(form.nbytes * share, self.named(gathered), self.named(summed & ~gathered), summed & gathered)
            for share, gathered, summed in zip(shares[:, 0], (full * is_split).tolist(), unequal.tolist())
        ]
        columns: Any = np.array(figures).T
        ranks, gather, scatter, summing, copies = columns
        resting, passes = shares[:, 0] / ranks, 1 + form.needs_grad
        copying = self._seconds(Work(0, 4 * copies * form.nbytes * shares[:, 0], 4 * copies, copies))
        return Costs(copying, copying * passes, zero, zero, gather, gather + scatter, summing, shares, resting, zero)

    def _travels(
        self, nbytes: float, gathered: Sequence[str], summed: Sequence[str], is_scattered: int
    ) -> tuple[float, ...]:
        """Among how many ranks a parameter rests, its seconds to be gathered, scattered and summed, and its copies."""

        def seconds(kind: str, axes: Sequence[str], size: float) -> float:
            fixed, total = (self._collective_seconds(kind, axes, n) for n in (0, size - size / self._ranks(axes)))
            return total - fixed * (1 - min(max(nbytes / _BUCKET, 0.25), 1))

        ranks = self._ranks(gathered)
        scatter = seconds("reduce_scatter", gathered, nbytes) if is_scattered else 0
        summing = seconds("all_reduce", summed, 2 * nbytes / ranks)
        return ranks, seconds("all_gather", gathered, nbytes), scatter, summing, float(ranks > 1) / 2


def _can_be_said(axes: Sequence[_Along]) -> np.ndarray | bool:
    """Whether a pin leaves its tensor alone, or gives it a layout that a plan can name and that these moves reach.

    An axis can join or leave a dim for the price that it has alone only if no later axis stays on that dim.
    """
    stays = [each.stays for each in axes]
    is_sayable = np.logical_and.reduce([each.is_sayable[:, 1] for each in axes])
    for (major, is_staying), (minor, is_also_staying) in itertools.combinations(zip(axes, stays), 2):
        is_shared = (minor.dims[:, :1] >= 0) & (major.dims == minor.dims[:, :1])
        is_sayable &= is_staying | ~is_also_staying | ~is_shared.any(1)
    return np.logical_and.reduce(stays) | is_sayable if axes else True


def _is_upset(node: Node, axes: Sequence[_Along], rows: int) -> np.ndarray:
    """Whether a call that gathers the smaller of two operands would gather the other, once other axes have shrunk that.

    A strategy was found with all other axes whole, so such a row is not what the dispatcher would do.
    """
    upset, sizes = np.zeros(rows, bool), [form.nbytes for form in node.op.operands]
    for each in (each for each in axes if len(axes) > 1 and node.op.work.flops and each.gathered.any()):
        shrunk = math.prod(other.shares[:, : len(sizes)] for other in axes if other is not each) * np.array(sizes)
        stays = (each.shares < 1) & (each.gathered == 0)
        for small, large in itertools.permutations(range(len(sizes)), 2):
            if sizes[small] <= sizes[large]:
                upset |= (each.gathered[:, small] > 0) & stays[:, large] & (shrunk[:, large] < shrunk[:, small])
    return upset


def _nearest_in_size(node: Node) -> int:
    """The tensor that is likeliest to be split as what a call saves for itself."""
    forms, nbytes = node.op.forms, max(node.op.private_bytes, 1)
    return min(reversed(range(len(forms))), key=lambda place: abs(math.log(max(forms[place].nbytes, 1) / nbytes)))
