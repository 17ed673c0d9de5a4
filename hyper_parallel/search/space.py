"""All plans for one mesh, and the quickest of them by estimate."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.search.graph import Node, Role
from hyper_parallel.search.solver import Picks, Problem, Total, evaluate
from hyper_parallel.search.tables import NodeTable, Tables
from hyper_parallel.search.totals import Setting, Totals

_GAP = 5e-4  # the share of the time by which an answer may miss the optimum, which is far below an estimate's error
_AT_ONCE = 2  # axes. The tables grow with the power of this
_TIE = 1e-3  # the weight of time where the least memory is sought
_PLAIN, _TOO_CLOSE = 15, 1.03  # how much dearer entries are in a plainer plan, and how much slower it may seem
_ENTRY, _ALL_ENTRIES = 1e-3, 0.02  # the share of the time that one more entry must save, to keep plans readable


class Candidate(NamedTuple):
    space: "Space"
    made: Sequence[NodeTable]
    picks: Picks
    setting: Setting
    seconds: float
    peak: float

    @property
    def cells(self) -> int:
        """The size of the tables that it was picked from."""
        return sum(each.table.size * len(each.table.columns) for each in self.made)

    @property
    def is_data_parallel(self) -> bool:
        return self.setting.pipeline is None and not np.isin(self.picks, _beyond_inputs(self.made)).any()

    @property
    def choices(self) -> np.ndarray:
        """[node, axis]: the number of its strategy."""
        return np.array([each.choices[:, row - each.table.start] for each, row in zip(self.made, self.picks)])


class Space:
    """The plans that split tensors along the axes of `tables`, under a setting of which only `recomputed` varies."""

    def __init__(self, tables: Tables, setting: Setting, entry_price: float = 1) -> None:
        self.tables, self.setting, self._entry_price = tables, setting, entry_price
        self._excluded: list[Candidate] = []
        self._splits_only_inputs = False
        self._unlimited: list[Candidate | None] | None = None  # the quickest of all, once that is known
        self._programs: dict[object, tuple[list[NodeTable], Problem, dict[int, Totals]]] = {}

    def exclude(self, candidate: Candidate) -> None:
        """From now on, pass over all plans that split the matrices and the inputs as this one does."""
        self._excluded.append(candidate)
        self._unlimited = None

    def quickest(self, limit: float, cutoff: float = math.inf) -> Candidate | None:
        """That within `limit` bytes, if one takes under `cutoff` seconds."""
        blocks = len(self.tables.graph.blocks)
        if self._unlimited is None:
            self._unlimited = [self._solved(0, math.inf, math.inf)]
        [best] = self._unlimited
        if best is None or best.seconds >= cutoff or best.peak <= limit:
            return best if best and best.seconds < cutoff else None
        best = self._solved(0, limit, cutoff)
        cutoff = min(cutoff, best.seconds) if best else cutoff
        if not blocks:
            return best
        found = self._solved(blocks, limit, cutoff * 1.4)  # it will be quicker with fewer blocks recomputed
        if found is not None:
            found = self.with_least_recomputation(found, limit)
            if 0 < found.setting.recomputed < blocks:
                other = self._solved(found.setting.recomputed, limit, found.seconds * (1 - _GAP))
                found = self.with_least_recomputation(other, limit) if other else found
        return found if found and found.seconds < cutoff else best

    def smallest(self) -> Candidate | None:
        found = (self._solved(each, None, math.inf) for each in dict.fromkeys((0, len(self.tables.graph.blocks))))
        return min(filter(None, found), key=lambda each: each.peak, default=None)

    def plainer(self, candidate: Candidate, limit: float) -> Candidate | None:
        """A plan of fewer entries whose estimate is too close to tell which is quicker."""
        recomputed = candidate.setting.recomputed
        found = self.without_exclusions(_PLAIN)._solved(recomputed, limit, candidate.seconds * _TOO_CLOSE)
        return found and found._replace(space=self)

    def data_parallel(self, limit: float, cutoff: float) -> Candidate | None:
        """The quickest plan that splits only inputs, and leaves the parameters to full sharding."""
        narrow = self.without_exclusions()
        narrow._splits_only_inputs = True
        return narrow.quickest(limit, cutoff)

    def without_exclusions(self, entry_price: float = 1) -> "Space":
        fresh = Space(self.tables, self.setting, entry_price)
        fresh._programs = self._programs
        return fresh

    def with_least_recomputation(self, candidate: Candidate, limit: float) -> Candidate:
        """The same layouts with as few blocks recomputed as keep them within `limit`, or else with all."""
        low, best, blocks = 0, candidate, len(self.tables.graph.blocks)
        if candidate.peak > limit:
            best = self._candidate(candidate.made, candidate.picks, self._totals(candidate.made, blocks), blocks)
        while low < best.setting.recomputed:
            middle = (low + best.setting.recomputed) // 2
            trial = self._candidate(candidate.made, candidate.picks, self._totals(candidate.made, middle), middle)
            low, best = (low, trial) if trial.peak <= limit else (middle + 1, best)
        return best

    def _totals(self, made: Sequence[NodeTable], recomputed: int) -> Totals:
        known = next(totals for tables, _, totals in self._programs.values() if tables is made)
        if recomputed not in known:
            known[recomputed] = Totals(self.tables, made, self.setting._replace(recomputed=recomputed))
        return known[recomputed]

    def _candidate(self, made: Sequence[NodeTable], picks: Picks, totals: Totals, recomputed: int) -> Candidate:
        setting = self.setting._replace(recomputed=recomputed)
        return Candidate(self, made, picks, setting, evaluate(totals.time, picks), evaluate(totals.memory, picks))

    def _solved(self, recomputed: int, limit: float | None, cutoff: float) -> Candidate | None:
        """The quickest within `limit`, or without one the smallest. Of many axes, each pair in turn is solved anew."""
        axes = range(len(self.tables.axes))
        if len(axes) <= _AT_ONCE:
            return self._solved_with({}, recomputed, limit, cutoff)
        nodes, best = self.tables.graph.nodes, None
        choices = np.zeros((len(nodes), len(axes)), int)  # each node's first strategy replicates all
        pairs, idle = list(itertools.combinations(axes, _AT_ONCE)), 0
        for free in itertools.cycle(pairs):
            fixed = {axis: dict(zip(nodes, choices[:, axis].tolist())) for axis in axes if axis not in free}
            found = self._solved_with(fixed, recomputed, limit, math.inf)
            found = found or (None if limit is None else self._solved_with(fixed, recomputed, None, math.inf))
            idle += 1
            if found and (best is None or _rank(found, limit) < _rank(best, limit, 1 - _GAP)):
                best, choices, idle = found, found.choices, 1
            if idle >= len(pairs):
                break
        return best if best and (limit is None or (best.peak <= limit and best.seconds < cutoff)) else None

    def _solved_with(
        self, fixed: Mapping[int, Mapping[Node, int]], recomputed: int, limit: float | None, cutoff: float
    ) -> Candidate | None:
        key = tuple((axis, *choices.values()) for axis, choices in fixed.items())
        if key not in self._programs:
            made = self.tables.made(fixed)
            self._programs[key] = made, Problem([each.table for each in made]), {}
        made, problem, _ = self._programs[key]
        totals = self._totals(made, recomputed)
        time, memory = (problem.least(total) or 1.0 for total in (totals.time, totals.memory))
        price = time * self._entry_price * min(_ENTRY, _ALL_ENTRIES / max(totals.decisions, 1))
        cost = [*totals.time, [totals.entries * price]]
        cuts = list(self._cuts(made))
        if limit is None:
            found = problem.solve([*totals.memory, *_scaled(cost, _TIE * memory / time)], excluded=cuts, gap=_TIE / 10)
        else:
            margin = price * totals.decisions * 1.1
            found = problem.solve(cost, totals.memory, limit, cuts, cutoff + margin, _GAP)
        candidate = None if found is None else self._candidate(made, found, totals, recomputed)
        return candidate if candidate and candidate.seconds < cutoff else None

    def _cuts(self, made: Sequence[NodeTable]) -> Iterator[list[np.ndarray]]:
        if self._splits_only_inputs:
            yield [_beyond_inputs(made)]
        for candidate in self._excluded:
            rows = []
            for each, old, pick in zip(made, candidate.made, candidate.picks):
                op = each.node.op
                if op.role is Role.INPUT or (op.role is Role.PARAMETER and len(op.results[0].shape) > 1):
                    place = pick - old.table.start
                    is_same = each.table.columns[0].states == old.table.columns[0].states[place]
                    is_same &= each.costs.resting == old.costs.resting[place]
                    rows.append(each.table.start + np.flatnonzero(is_same))
            yield rows


def _beyond_inputs(made: Sequence[NodeTable]) -> np.ndarray:
    """The rows that split a parameter or move an output."""
    others = (each for each in made if each.node.op.role is not Role.INPUT)
    return np.concatenate([each.table.start + np.flatnonzero(each.is_named) for each in others])


def _rank(candidate: Candidate, limit: float | None, factor: float = 1) -> tuple[bool, float]:
    fits = limit is not None and candidate.peak <= limit
    return not fits, factor * (candidate.seconds if fits else candidate.peak)


def _scaled(total: Total, factor: float) -> Total:
    return [[amounts * factor for amounts in group] for group in total]
