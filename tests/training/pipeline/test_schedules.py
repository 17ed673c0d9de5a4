"""Schedules as data."""

import itertools

import pytest

from hyper_parallel.training.pipeline.cuts import balanced_starts
from hyper_parallel.training.pipeline.schedules import BACKWARD, FORWARD, idle_share, schedule_from, timeline


@pytest.mark.parametrize("name", ["1f1b", "zero_bubble"])
def test_every_size_runs_to_its_end(name):
    for ranks, each, micro_batches in itertools.product(range(1, 6), range(1, 4), range(1, 13)):
        spans = timeline(schedule_from(name, ranks, ranks * each, micro_batches))
        assert len(spans) == ranks * each * micro_batches * (2 if name == "1f1b" else 3)


def test_idle_shares_and_memory():
    plain = schedule_from("1f1b", 4, 4, 8)
    assert idle_share(plain) == pytest.approx(3 / 11)
    assert idle_share(schedule_from("interleaved", 4, 8, 8)) == pytest.approx(3 / 19)
    assert idle_share(schedule_from("zero_bubble", 4, 4, 8)) == pytest.approx(3 / 27)
    held = [max(itertools.accumulate(1 if action.kind == FORWARD else -1 for action in row)) for row in plain]
    assert held == [4, 3, 2, 1]


def rows(*texts):
    """Rank by rank, as in "f0 b0"."""
    kinds = {"f": FORWARD, "b": BACKWARD}
    return [[(kinds[word[0]], rank, int(word[1])) for word in text.split()] for rank, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("gpipe", "no schedule named"),
        ("interleaved", "stages=4"),
        ([[1], [2]], "lists actions"),
        (rows("f0 f1 b0 b1"), "is for 1 ranks"),
        (rows("f0 f1 b0", "f0 f1 b0 b1"), "lacks the backward of micro-batch 1 on stage 0"),
        (rows("f0 f0 f1 b0 b1", "f0 f1 b0 b1"), "has an extra forward"),
        (rows("f1 f0 b0 b1", "f0 f1 b0 b1"), "before that of micro-batch 0"),
        (rows("f0 b0 f1 b1", "f0 f1 b0 b1"), "deadlock:\n  rank 0: the backward of micro-batch 0 on stage 0 waits"),
    ],
)
def test_bad_schedules(schedule, message):
    with pytest.raises((ValueError, TypeError), match=message):
        timeline(schedule_from(schedule, 2, 2, 2))


def test_cuts_make_the_dearest_stage_cheapest():
    costs = [0, 5, 1, 4, 4, 2, 9, 1]

    def dearest(starts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *starts, len(costs)]))

    for count in range(1, 6):
        best = min(map(dearest, itertools.combinations(range(1, len(costs)), count - 1)))
        assert dearest(balanced_starts(costs, count)) == best
