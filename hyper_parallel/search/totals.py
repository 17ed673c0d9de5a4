"""A step's time and a rank's peak memory, as sums over the rows of the nodes' tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.search.graph import Call, Role, Value
from hyper_parallel.search.solver import Total
from hyper_parallel.search.tables import NodeTable, Tables

_LEAST_EXPOSED = 0.1  # of communication that runs beside computation, so that of two hidden plans the leaner wins
_LARGEST = 12  # how many nodes are watched for the temporaries of the backward pass
_IN_FLIGHT = 2  # a fully sharded block and the next one, and as many gradients


Amount = tuple[NodeTable, np.ndarray]


class Setting(NamedTuple):
    """What is fixed outside the tables."""

    micro_batches: int = 1
    pipeline: str | None = None
    stages: Mapping[str, int] | None = None  # of each module, if there is a pipeline
    recomputed: int = 0  # how many of the blocks, from the first


class Totals:
    def __init__(self, tables: Tables, made: Sequence[NodeTable], setting: Setting) -> None:
        self._graph, self._made, self._setting = tables.graph, made, setting
        self._machine, self._axes = tables.machine, tables.axes
        self._stages = self._stages_of_calls()
        self._count = max(self._stages.values()) + 1
        decided = [each for each in made if each.node.op.role in (Role.PARAMETER, Role.PIN, Role.INPUT)]
        self.decisions, self.entries = len(decided), self._sum((each, _entries(each)) for each in decided)
        self.time, self.memory = self._time(), self._memory()

    def _stages_of_calls(self) -> dict[int, int]:
        """By the id of each call. What lies outside all modules runs where the last one did."""
        stages, stage, numbers = {}, 0, self._setting.stages or {}
        for call in self._graph.recording.calls:
            own = numbers.get(call.owner or "", 0)
            stage = max(stage, own) if call.op.role is not Role.PARAMETER else 0
            stages[id(call)] = max(stage, own)
        return stages

    def _sum(self, amounts: Iterable[Amount]) -> np.ndarray:
        total = np.zeros(self._made[-1].table.rows.stop)
        for each, amount in amounts:
            total[each.table.rows] += amount
        return total

    def _is_recomputed(self, call: Call) -> bool:
        return self._graph.block_of(call.owner) < self._setting.recomputed

    def _parameter_bytes(self, each: NodeTable, stage: int | None = None, trained: bool = False) -> int:
        op = each.node.op
        if op.role is not Role.PARAMETER or (trained and not op.is_differentiated):
            return 0
        return op.results[0].nbytes * sum(stage in (None, self._stages[id(call)]) for call in each.node.calls)

    # Time

    def _time(self) -> Total:
        made, machine, recording = self._made, self._machine, self._graph.recording

        def summed(name: str, weights: Sequence[float]) -> np.ndarray:
            return self._sum((each, getattr(each.costs, name) * weight) for each, weight in zip(made, weights))

        once = [len(each.node.calls) for each in made]
        again = [
            sum(map(self._is_recomputed, each.node.calls)) * (each.node.op.role is not Role.PARAMETER) for each in made
        ]
        forward, backward = summed("forward", once), summed("backward", once) + summed("forward", again)
        blocking = (
            summed("blocking_forward", once) + summed("blocking_forward", again) + summed("blocking_backward", once)
        )
        turns, slowest = self._turns()
        gathers, scatters = turns * summed("beside_forward", once), turns * summed("beside_backward", once)
        sums = slowest * summed("summing", once)
        first = self._first_parameters()  # nothing runs beside their gather, nor beside their gradients' sum
        ends = summed("beside_forward", first) + summed("beside_backward", first) + summed("summing", first)
        exposed = max(1 - machine.overlap_along(self._axes), _LEAST_EXPOSED) if self._axes else 0
        hidden = 1 - exposed
        trained = self._sum((each, each.costs.resting * self._parameter_bytes(each, trained=True)) for each in made)
        update = slowest * trained * recording.traffic_ratio / machine.memory_bandwidth
        return [
            [turns * blocking + exposed * (gathers + scatters + sums) + hidden * ends + update + self._crossings()],
            [turns * forward, hidden * gathers],
            [turns * backward, hidden * scatters, (turns - slowest) * backward + hidden * sums],  # on other links
        ]

    def _turns(self) -> tuple[float, float]:
        """How many passes through the whole model a step lasts, and the slowest stage's share of one."""
        seconds = np.zeros(self._count)
        for call in self._graph.recording.calls if self._count > 1 else ():
            seconds[self._stages[id(call)]] += self._machine.device_seconds(call.op.work)
        slowest = seconds.max() / seconds.sum() if seconds.any() else 1.0
        return 1 + (self._setting.micro_batches - 1) * slowest, slowest

    def _first_parameters(self) -> list[float]:
        calls = self._graph.recording.calls
        parameters = {call.results[0] for call in calls if call.op.role is Role.PARAMETER}
        first = next(found for call in calls if (found := parameters.intersection(call.operands)))
        return [sum(call.results[0] in first for call in each.node.calls) for each in self._made]

    def _crossings(self) -> np.ndarray:
        """The time of what goes from stage to stage and back. That of later micro-batches is taken to be hidden."""
        axis, homes, crossing = self._setting.pipeline or "", dict[Value, int](), set[Value]()
        for call in self._graph.recording.calls if axis else ():
            stage = self._stages[id(call)]
            homes.update(dict.fromkeys(call.results, stage))
            crossing.update(value for value in call.operands if homes[value] != stage)
        latency, bandwidth = self._machine.latency_along([axis]), self._machine.bandwidth_along("permute", [axis])
        return self._sum(
            (each, 2 * (latency + value.form.nbytes * each.costs.shares[:, place] / bandwidth))
            for each in (self._made if crossing else ())
            for call in each.node.calls
            for place, value in enumerate(call.results, len(call.operands))
            if value in crossing
        )

    # Memory

    def _memory(self) -> Total:
        """The peak comes as the backward pass begins or as it ends, with one node's temporaries on top."""
        made, setting, ratio = self._made, self._setting, self._graph.recording.state_ratio
        moments = []
        for stage in range(self._count):
            held, trained = (
                self._sum((each, each.costs.resting * self._parameter_bytes(each, stage, only)) for each in made)
                for only in (False, True)
            )
            kept, inside = self._activations(stage)
            waiting = min(self._count - stage, setting.micro_batches)
            lasting = held + trained * ratio + kept * (waiting - 1)
            moments.append(lasting + kept + trained * (setting.micro_batches > 1))
            moments.append(lasting + trained + inside)
        return [moments, self._temporaries(), self._in_flight()]

    def _activations(self, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """What a stage's forward pass leaves for the backward pass, and what is there late in that pass."""
        block_of, recomputed = self._graph.block_of, self._setting.recomputed
        last, kept, inside = max(recomputed - 1, 0), list[Amount](), list[Amount]()
        for each in self._made:
            weights: list[Counter[int | None]] = [Counter(), Counter()]  # bytes by tensor, and calls under None
            for call in each.node.calls if each.node.op.role is not Role.PARAMETER else ():
                if self._stages[id(call)] != stage:
                    continue
                block = block_of(call.owner)
                weights[0][None] += block >= recomputed
                weights[1][None] += block == last < len(self._graph.blocks)
                for place, value in enumerate(call.results, len(call.operands)):
                    savers = set(map(block_of, value.savers))
                    is_input = any(block != reader < recomputed for reader in map(block_of, value.readers))
                    weights[0][place] += value.form.nbytes * (is_input or max(savers, default=-1) >= recomputed)
                    weights[1][place] += value.form.nbytes * (last in savers and bool(self._graph.blocks))
            for found, counted in zip((kept, inside), weights):
                found += [
                    (each, weight * (each.costs.private if place is None else each.costs.shares[:, place]))
                    for place, weight in counted.items()
                    if weight
                ]
        return self._sum(kept), self._sum(inside)

    def _temporaries(self) -> list[np.ndarray]:
        """The gradients of a call's operands and results."""
        amounts = [
            (each, each.costs.shares @ [form.nbytes * form.needs_grad for form in op.forms] + each.costs.private)
            for each in self._made
            if (op := each.node.op).role in (Role.CALL, Role.PIN) and not op.is_view
        ]
        return [self._sum([each]) for each in sorted(amounts, key=lambda each: -each[1].max())[:_LARGEST]]

    def _in_flight(self) -> list[np.ndarray]:
        """Gathered parameters, or else the temporaries of the optimizer's step."""
        blocks, units, updates = len(self._graph.blocks), dict[object, list[Amount]](), []
        for each in (each for each in self._made if each.node.op.role is Role.PARAMETER):
            [form], costs, block = each.node.op.results, each.costs, self._graph.block_of(each.node.calls[0].owner)
            gathered = form.nbytes * costs.shares[:, 0] * (costs.resting < costs.shares[:, 0])
            units.setdefault(block if block < blocks else each.node, []).append(
                (each, gathered * (_IN_FLIGHT * (1 + form.needs_grad) if block < blocks else 1))
            )
            updates.append([(each, 2 * form.nbytes * form.needs_grad * costs.resting)])
        largest = sorted([*units.values(), *updates], key=lambda unit: -sum(amount.max() for _, amount in unit))
        return list(map(self._sum, largest[:_LARGEST]))


def _entries(each: NodeTable) -> np.ndarray:
    """What a row adds to the length of a plan. An input's entry counts for little, since it spares others."""
    return each.is_named * (0.01 if each.node.op.role is Role.INPUT else 1) + 0.1 * (each.full > 0)
