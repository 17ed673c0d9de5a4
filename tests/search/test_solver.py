"""The solver against trying every combination of rows."""

import itertools
import math

import numpy as np
import pytest

from hyper_parallel.search import solver
from hyper_parallel.search.solver import Column, Problem, Table, evaluate


def agree(tables, picks):
    uses = [(column, row - table.start) for table, row in zip(tables, picks) for column in table.columns]
    return all(
        a.states[i] == b.states[j] and not (a.is_maker and not b.is_maker and b.flags[j] & ~a.flags[i])
        for (a, i), (b, j) in itertools.permutations(uses, 2)
        if a.variable == b.variable
    )


def exhaustive(tables, cost, bounded=(), limit=math.inf):
    everything = map(np.array, itertools.product(*(range(table.start, table.rows.stop) for table in tables)))
    allowed = (picks for picks in everything if evaluate(bounded, picks) <= limit and agree(tables, picks))
    return min((evaluate(cost, picks) for picks in allowed), default=None)


@pytest.mark.parametrize("seed", range(25))
def test_the_optimum_is_that_of_exhaustive_search(seed):
    rng, tables, rows = np.random.default_rng(seed), [], 6
    for number in range(4):  # a ring, with one more variable across it that may be named twice
        variables = [(number - 1) % 4, int(rng.integers(4)), number]
        columns = [
            Column(variable, rng.integers(2, size=rows), rng.choice(4, rows, p=odds), place == 2)
            for place, variable in enumerate(variables)
            for odds in [[0.1, 0.1, 0.1, 0.7] if place == 2 else [0.7, 0.1, 0.1, 0.1]]
        ]
        for column in columns:
            column.states[:3] = 0, 1, 0
        tables.append(Table(number * rows, rows, columns))
    cost, bounded = ([[rng.random(4 * rows) for _ in range(size)] for size in (1, 2)] for _ in range(2))
    for limit in (math.inf, 4.2):
        picks, expected = Problem(tables).solve(cost, bounded, limit), exhaustive(tables, cost, bounded, limit)
        assert (picks is None) == (expected is None)
        if picks is not None:
            assert agree(tables, picks) and evaluate(bounded, picks) <= limit
            assert evaluate(cost, picks) == pytest.approx(expected)
            assert Problem(tables).solve(cost, bounded, limit, cutoff=expected * 0.999) is None


def test_an_excluded_answer_gives_way_to_the_next():
    tables = [Table(start, 3, [Column(0, np.arange(3), np.zeros(3, int), not start)]) for start in (0, 3)]
    cost = [[np.array([1.0, 2, 3, 1, 1, 1])]]
    assert Problem(tables).solve(cost).tolist() == [0, 3]
    assert Problem(tables).solve(cost, excluded=[[np.array([0]), np.array([3])]]).tolist() == [1, 4]


def test_tables_with_no_state_in_common_have_no_answer():
    tables = [Table(start, 1, [Column(0, np.array([start]), np.zeros(1, int), True)]) for start in (0, 1)]
    assert Problem(tables).solve([[np.ones(2)]]) is None


@pytest.mark.parametrize("promising", [0, 500])
def test_an_optimum_that_the_relaxation_hides_behind_a_mixture_is_found(monkeypatch, promising):
    monkeypatch.setattr(solver, "_PROMISING", promising)
    tables = [Table(start, 3, [Column(0, np.arange(3), np.zeros(3, int), not start)]) for start in (0, 3)]
    cost = [[np.array([0.0, 10, 7, 0, 0, 0]), np.array([0.0, 0, 0, 10, 0, 7])]]
    assert Problem(tables).solve(cost).tolist() == [2, 5]
