"""Picks one row from each of many tables, so that they agree and a cost is least. It knows nothing of tensors."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_ZERO = 1e-6
_PROMISING = 500  # where the relaxation is fractional, so many more rows compete, those of least reduced cost
_NEAR = 1.02  # an answer so near the relaxation's cost is not worth looking further
_BRANCHINGS = 24
_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_abs_gap": 0.0,
    "mip_max_nodes": 200,
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
}

Total = Sequence[Sequence[np.ndarray]]
"""A sum of maxima of sums: each array has an amount for every row of every table, of which the picked ones add up."""

Picks = np.ndarray
"""The row that is picked from each table, numbered among all rows."""


class Column(NamedTuple):
    """What each row of a table says of one variable."""

    variable: int
    states: np.ndarray  # all tables must pick rows with the same
    flags: np.ndarray  # bits. Those that a reader's row sets, each maker's row must set too
    is_maker: bool


class Table(NamedTuple):
    start: int  # the number of its first row
    size: int
    columns: list[Column]

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.size)


def evaluate(total: Total, picks: Picks) -> float:
    return float(sum(max(amounts[picks].sum() for amounts in group) for group in total))


class _Constraint(NamedTuple):
    indices: np.ndarray
    values: np.ndarray
    low: float
    high: float


class _Branch(NamedTuple):
    """The rows of a table in which a variable has one state, and all its rows."""

    rows: np.ndarray
    table: np.ndarray


class _Answer(NamedTuple):
    values: np.ndarray
    cost: float


class Problem:
    """Tables that share variables. It is solved as an integer program, whose relaxation is often integral.

    If that is not, the answer is the optimum of a small problem, and of a large one among its most promising rows.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._uses: dict[int, list[tuple[Table, Column]]] = {}
        for table in tables:
            for column in table.columns:
                self._uses.setdefault(column.variable, []).append((table, column))
        self._allowed = self._supported(np.ones(tables[-1].rows.stop, bool))
        self._rows = np.flatnonzero(self._allowed)
        self._numbers = np.cumsum(self._allowed) - 1  # of each allowed row's variable in the program
        self._branches: list[_Branch] = []
        self._agreement = list(self._agreeing())

    def _supported(self, allowed: np.ndarray) -> np.ndarray:
        """Without the rows that have a state which another table lacks."""
        count = -1
        while count != (count := int(allowed.sum())):
            for uses in self._uses.values():
                states = [set(column.states[allowed[table.rows]].tolist()) for table, column in uses]
                common = set.intersection(*states)
                for (table, column), own in zip(uses, states):
                    if own != common:
                        allowed[table.rows] &= np.isin(column.states, list(common))
        return allowed

    def _agreeing(self) -> Iterator[_Constraint]:
        for table in self._tables:
            own = self._numbers[table.rows][self._allowed[table.rows]]
            yield _Constraint(own, np.ones(len(own)), 1, 1)
        for uses in self._uses.values():
            groups = [self._by_state(*use) for use in uses]
            for group in groups:
                everything = np.concatenate([rows for rows, _ in group.values()] or [np.zeros(0, int)])
                self._branches += [_Branch(rows, everything) for rows, _ in group.values()]
            for other in groups[1:]:
                yield from (_difference(rows, groups[0][state][0], 0) for state, (rows, _) in other.items())
            makers = [group for group, (_, column) in zip(groups, uses) if column.is_maker]
            readers = [group for group, (_, column) in zip(groups, uses) if not column.is_maker]
            for reader, maker in itertools.product(readers, makers):
                for state, (rows, flags) in reader.items():
                    made, offered = maker[state]
                    for bit in (1 << place for place in range(int(flags.max()).bit_length())):
                        if (flags & bit).any() and not (offered & bit).all():
                            yield _difference(rows[flags & bit > 0], made[offered & bit > 0], -math.inf)

    def _by_state(self, table: Table, column: Column) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        allowed = self._allowed[table.rows]
        numbers, states, flags = self._numbers[table.rows][allowed], column.states[allowed], column.flags[allowed]
        return {state: (numbers[states == state], flags[states == state]) for state in np.unique(states).tolist()}

    def solve(
        self,
        cost: Total,
        bounded: Total = (),
        limit: float = math.inf,
        excluded: Sequence[Sequence[np.ndarray]] = (),
        cutoff: float = math.inf,
        gap: float = 1e-9,
    ) -> Picks | None:
        """The picks of least `cost`, to within the share `gap`, among those for which `bounded` is within `limit`.

        None if none costs less than `cutoff`. Each of `excluded` has some rows of each of several tables, and the picks
        avoid those in at least one table.
        """
        if not all(self._allowed[table.rows].any() for table in self._tables):
            return None
        program = _Program(len(self._rows), list(self._agreement), self._branches)
        unit = self.least(cost) or 1.0
        objective = program.linear([[amounts[self._rows] / unit for amounts in group] for group in cost])
        if limit < math.inf:
            scale = max(abs(limit), 1.0)
            indices, values = program.linear([[each[self._rows] / scale for each in group] for group in bounded])
            program.constraints.append(_Constraint(indices, values, -math.inf, limit / scale))
        for parts in filter(None, excluded):
            rows = np.concatenate(parts)
            numbers = self._numbers[rows[self._allowed[rows]]]
            program.constraints.append(_Constraint(numbers, np.ones(len(numbers)), -math.inf, len(parts) - 1))
        chosen = program.run(*objective, cutoff / unit, gap)
        return None if chosen is None else self._rows[chosen]

    def least(self, total: Total) -> float:
        """A lower bound, which sets the scale of the solver's tolerances."""
        starts = [table.start for table in self._tables]
        return float(sum(max(np.minimum.reduceat(amounts, starts).sum() for amounts in group) for group in total))


def _difference(plus: np.ndarray, minus: np.ndarray, low: float) -> _Constraint:
    signs = np.concatenate([np.ones(len(plus)), -np.ones(len(minus))])
    indices, places = np.unique(np.concatenate([plus, minus]), return_inverse=True)  # a table may name a variable twice
    return _Constraint(indices, np.bincount(places, signs), low, 0)


class _Program:
    """A linear program in so many binary variables, and after them a continuous one for each maximum."""

    def __init__(self, binaries: int, constraints: list[_Constraint], branches: Sequence[_Branch]) -> None:
        self._branches, self._weights = branches, np.zeros(binaries)
        self._binaries = self._width = binaries
        self.constraints = constraints

    def linear(self, total: Total) -> tuple[np.ndarray, np.ndarray]:
        """The variables and coefficients of what is at least `total`, and no more if that is better."""
        plain, maxima = np.zeros(self._binaries), []
        for group in total:
            shared = np.minimum.reduce(group)
            plain += shared
            self._weights += np.maximum.reduce(group)
            if rests := [amounts - shared for amounts in group if (amounts != shared).any()]:
                maxima.append(self._width)
                self._width += 1
            for rest in rests:
                indices = np.flatnonzero(rest)
                self.constraints.append(
                    _Constraint(np.append(indices, maxima[-1]), np.append(rest[indices], -1), -math.inf, 0)
                )
        indices = np.flatnonzero(plain)
        return np.append(indices, maxima).astype(int), np.append(plain[indices], np.ones(len(maxima)))

    def run(self, indices: np.ndarray, costs: np.ndarray, cutoff: float, gap: float) -> np.ndarray | None:
        """The binaries that are 1. Nothing depends on the clock, so all ranks get the same."""
        self._load(indices, costs, gap)
        everything = np.ones(self._binaries, bool)
        if (relaxed := self._solved(everything, cutoff)) is None or _is_integral(relaxed.values):
            return relaxed and np.flatnonzero(relaxed.values > 0.5)
        # An answer with a row costs at least the relaxation and that row's reduced cost.
        least = relaxed.cost + np.array(self._solver.getSolution().col_dual[: self._binaries])
        is_open = relaxed.values > _ZERO
        is_open[np.argsort(np.where(is_open, math.inf, least), kind="stable")[:_PROMISING]] = True
        best = self._solved(is_open & (least < cutoff), cutoff, is_integer=True)
        cutoff = best.cost if best else cutoff
        if cutoff > relaxed.cost * _NEAR and (~is_open & (least < cutoff)).any():
            is_open |= self._explored(relaxed, least < cutoff, cutoff)
            best = self._solved(is_open & (least < cutoff), cutoff, is_integer=True) or best
        return best and np.flatnonzero(best.values > 0.5)

    def _explored(self, root: _Answer, is_open: np.ndarray, cutoff: float) -> np.ndarray:
        """The rows that the relaxations use in the first steps of a branch and bound on whole states."""
        used, waiting = root.values > _ZERO, [(root, is_open)]
        for _ in range(_BRANCHINGS):
            if not (
                waiting := sorted((each for each in waiting if each[0].cost < cutoff), key=lambda each: each[0].cost)
            ):
                break
            answer, is_open = waiting.pop(0)
            shares = np.array([answer.values[branch.rows].sum() for branch in self._branches])
            undecided = [self._branches[i] for i in np.flatnonzero((shares > _ZERO) & (shares < 1 - _ZERO))]
            branch = max(undecided, key=lambda each: self._weights[each.rows].max(), default=None)
            for closed in (branch.rows, np.setdiff1d(branch.table, branch.rows)) if branch else ():
                narrower = is_open.copy()
                narrower[closed] = False
                if (found := self._solved(narrower, cutoff)) is not None:
                    used |= found.values > _ZERO
                    if _is_integral(found.values):
                        cutoff = found.cost
                    waiting.append((found, narrower))
        return used

    def _load(self, indices: np.ndarray, costs: np.ndarray, gap: float) -> None:
        import highspy  # seldom needed

        solver, width = highspy.Highs(), self._width
        self._solver, self._feasible = solver, highspy.kSolutionStatusFeasible
        for name, value in {**_OPTIONS, "mip_rel_gap": gap}.items():
            solver.setOptionValue(name, value)
        solver.addVars(width, np.zeros(width), np.full(width, math.inf))
        solver.changeColsCost(len(indices), indices, costs)
        members, values, lows, highs = zip(*self.constraints)
        starts = np.cumsum([0, *map(len, members)])
        solver.addRows(len(lows), lows, highs, starts[-1], starts[:-1], np.concatenate(members), np.concatenate(values))

    def _solved(self, is_open: np.ndarray, cutoff: float, is_integer: bool = False) -> _Answer | None:
        """With only these rows, if that costs less than `cutoff`."""
        solver, count = self._solver, self._binaries
        solver.changeColsBounds(count, np.arange(count), np.zeros(count), is_open.astype(float))
        solver.changeColsIntegrality(count, np.arange(count), np.full(count, is_integer, np.uint8))
        solver.setOptionValue("objective_bound", cutoff if is_integer else math.inf)
        solver.run()
        if solver.getInfo().primal_solution_status != self._feasible or solver.getObjectiveValue() >= cutoff:
            return None
        return _Answer(np.array(solver.getSolution().col_value)[:count], solver.getObjectiveValue())


def _is_integral(values: np.ndarray) -> bool:
    return bool(np.abs(values - values.round()).max() < _ZERO)
