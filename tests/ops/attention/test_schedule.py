"""Tiles and schedules, against masks that are written out."""

import itertools

import numpy as np
import pytest

from hyper_parallel.ops.attention import patterns
from hyper_parallel.ops.attention.patterns import ALL, CAUSAL, Pattern
from hyper_parallel.ops.attention.schedule import is_worth_trading, schedule_of

LENGTH = 41
PATTERNS = [
    ALL,
    CAUSAL,
    Pattern(5, 0),
    Pattern(3, 4),
    Pattern(None, -7),
    Pattern(-2, None),
    Pattern(9, 0, (6, 7, 30, 41)),
]
PATTERNS += [Pattern(ends=(0, 20, 20, 41)), Pattern(after=0, ends=(13, 41))]


def written_out(pattern):
    query, key = np.indices((LENGTH, LENGTH))
    before, after = (LENGTH if each is None else each for each in pattern[:2])
    documents = [sum(at >= end for end in pattern.ends) for at in (query, key)]
    return (query - before <= key) & (key <= query + after) & (documents[0] == documents[1])


def spans(*bounds):
    return tuple(itertools.starmap(range, itertools.pairwise(bounds)))


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_tiles_cover_each_visible_score_once(pattern, monkeypatch):
    monkeypatch.setattr(patterns, "_EDGE", 4)
    for most in (np.inf, 30):
        covered = np.zeros((LENGTH, LENGTH), int)
        for rows, columns in itertools.product(spans(0, 17, 17, LENGTH), spans(0, 5, 29, LENGTH)):
            for tile in pattern.tiles(rows, columns, most):
                shape = len(tile.rows), len(tile.columns)
                shown = {"full": 1, "causal": np.tri(shape[0], dtype=int), "masked": pattern.mask(tile)}[tile.kind]
                covered[np.ix_(tile.rows, tile.columns)] += shown
                assert shape[0] * shape[1] <= most
        np.testing.assert_array_equal(covered, written_out(pattern))


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_each_rank_gets_the_keys_that_it_sees_once(pattern, zigzag):
    for held in (spans(0, 14, 28, LENGTH), spans(0, 1, 30, LENGTH, LENGTH)):
        schedule = schedule_of(held, held, pattern, zigzag)
        assert sorted(row for own in schedule.queries for span in own for row in span) == list(range(LENGTH))
        for reader, own in enumerate(schedule.queries):
            arriving = [each for step in schedule.steps for each in step if each.reader == reader]
            keys = [*held[reader], *(key for each in arriving for key in each.keys)]
            seen = written_out(pattern)[[row for span in own for row in span]].any(0)
            assert len(set(keys)) == len(keys) and set(np.flatnonzero(seen)) <= set(keys)
            assert all(set(each.keys) <= set(held[each.owner]) for each in arriving)


def test_the_zigzag_balances_every_step_of_causal_work():
    held = spans(*range(0, 1601, 100))
    assert is_worth_trading((held,), 1600, CAUSAL)
    assert not is_worth_trading((held,), 1600, ALL) and not is_worth_trading((held,), 1600, Pattern(20, 0))
    schedule = schedule_of(held, held, CAUSAL, True)
    blocks = [[[own] for own in held]]
    blocks += [[[each.keys for each in step if each.reader == i] for i in range(16)] for step in schedule.steps]
    work = np.array(
        [
            [sum(CAUSAL.work(*pair) for pair in itertools.product(*own)) for own in zip(schedule.queries, step)]
            for step in blocks
        ]
    )
    assert work.sum() == 1600 * 1601 // 2
    assert work.mean(1).sum() / work.max(1).sum() > 0.88  # the share of time that ranks are busy, in lockstep
