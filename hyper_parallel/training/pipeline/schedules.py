"""The order in which each rank works on micro-batches. A schedule is data, and nothing here touches a tensor."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"


class Action(NamedTuple):
    """One piece of a rank's work. Where a schedule has "weights", "backward" leaves the weights' gradients to that."""

    kind: str
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind} of micro-batch {self.micro_batch} on stage {self.stage}"


Schedule = list[list[Action]]
"""The actions of each rank along the pipeline's axis, in order. Stage ``s`` is on rank ``s % ranks``."""

ScheduleLike = str | Sequence[Sequence[tuple[str, int, int]]] | Callable[[int, int, int], Sequence[Sequence[tuple]]]
"""A name, a schedule, or a function that makes one from the numbers of ranks, stages and micro-batches."""


class Span(NamedTuple):
    """When an action runs, if messages take no time."""

    start: float
    end: float


def one_forward_one_backward(ranks: int, stages: int, micro_batches: int) -> Schedule:
    """After a warm-up, a rank takes turns. With several stages, it gives each a round of micro-batches at a time."""
    count = max(micro_batches // ranks, 1)
    rounds = [range(micro_batches * i // count, micro_batches * (i + 1) // count) for i in range(count)]
    schedule = []
    for rank in range(ranks):
        own, later = range(rank, stages, ranks), ranks - 1 - rank
        forwards = [Action(FORWARD, stage, i) for each in rounds for stage in own for i in each]
        backwards = [Action(BACKWARD, stage, i) for each in rounds for stage in reversed(own) for i in each]
        warm_up = later if len(own) == 1 else 2 * later + (len(own) - 1) * max(map(len, rounds))
        steady = itertools.zip_longest(forwards[warm_up:], backwards)
        schedule.append([*forwards[:warm_up], *filter(None, itertools.chain.from_iterable(steady))])
    return schedule


def zero_bubble(ranks: int, stages: int, micro_batches: int) -> Schedule:
    """The same, but rank ``r`` keeps ``r`` weight gradients in hand, for the time when it would wait (ZB-H1)."""
    schedule = []
    for rank, actions in enumerate(one_forward_one_backward(ranks, stages, micro_batches)):
        put_off, row = deque[Action](), []
        for action in actions:
            row.append(action)
            if action.kind == BACKWARD:
                put_off.append(action._replace(kind=WEIGHTS))
            if len(put_off) > rank:
                row.append(put_off.popleft())
        schedule.append([*row, *put_off])
    return schedule


NAMED = {"1f1b": one_forward_one_backward, "interleaved": one_forward_one_backward, "zero_bubble": zero_bubble}


def schedule_from(schedule: ScheduleLike, ranks: int, stages: int, micro_batches: int) -> Schedule:
    """What `schedule` stands for. Raises unless it does all the work, once. `timeline` tells whether it can run."""
    if isinstance(schedule, str):
        if schedule not in NAMED:
            raise ValueError(f"There is no schedule named {schedule!r}. Use one of {list(NAMED)}, or lists of actions.")
        if schedule == "interleaved" and stages == ranks:
            raise ValueError(
                f"An interleaved schedule needs several stages on each rank, but there are {stages} on {ranks}. "
                f"Call hp.pipeline with stages={2 * ranks}."
            )
        schedule = NAMED[schedule]
    given = schedule(ranks, stages, micro_batches) if callable(schedule) else schedule
    try:
        rows = [[Action(*action) for action in row] for row in given]
    except TypeError:
        raise TypeError(
            f'A schedule lists actions such as ("forward", stage, micro_batch) for each rank, but got {given!r}.'
        ) from None
    if len(rows) != ranks:
        raise ValueError(f"The schedule is for {len(rows)} ranks, but the pipeline has {ranks}. Give a list for each.")
    for rank, row in enumerate(rows):
        _check_row(rank, row, range(rank, stages, ranks), micro_batches)
    return rows


def _check_row(rank: int, row: list[Action], own: range, micro_batches: int) -> None:
    split = {action.stage for action in row if action.kind == WEIGHTS}
    kinds = {stage: (FORWARD, BACKWARD, WEIGHTS)[: 2 + (stage in split)] for stage in own}
    wanted = Counter(Action(kind, stage, i) for stage in own for kind in kinds[stage] for i in range(micro_batches))
    for problem, actions in ("has an extra", Counter(row) - wanted), ("lacks the", wanted - Counter(row)):
        if actions:
            raise ValueError(
                f"The schedule of rank {rank} {problem} {next(iter(actions))}. It must do each of {micro_batches} "
                f"micro-batches once on the stages {list(own)}."
            )
    done = Counter[tuple[str, int]]()
    for action in row:
        if action.micro_batch != done[action[:2]]:
            raise ValueError(
                f"The schedule of rank {rank} has the {action} before that of micro-batch {done[action[:2]]}. "
                "Messages arrive in order, so each stage must take the micro-batches in order."
            )
        done[action[:2]] += 1


def timeline(schedule: Schedule, costs: Mapping[str, float] | None = None) -> dict[Action, Span]:
    """All actions in the order of their starts. Raises if the ranks would wait for each other for ever.

    By default each kind costs 1, and a backward that includes the weights' gradients costs as much as both.
    """
    costs = {FORWARD: 1, BACKWARD: 1, WEIGHTS: 1, **(costs or {})}
    everything = {action for row in schedule for action in row}
    spans: dict[Action, Span] = {}
    rows, clocks = list(map(deque, schedule)), [0.0] * len(schedule)
    while any(rows):
        before = len(spans)
        for rank, row in enumerate(rows):
            while row and ((needed := _needed(row[0], everything)) is None or needed in spans):
                action, start = row.popleft(), max(clocks[rank], spans[needed].end if needed else 0)
                is_whole = action.kind == BACKWARD and action._replace(kind=WEIGHTS) not in everything
                clocks[rank] = start + costs[action.kind] + is_whole * costs[WEIGHTS]
                spans[action] = Span(start, clocks[rank])
        if len(spans) == before:
            waits = "".join(
                f"\n  rank {rank}: the {row[0]} waits for the {_needed(row[0], everything)}"
                for rank, row in enumerate(rows)
                if row
            )
            raise ValueError(f"The schedule would deadlock:{waits}\nMove an action that is waited for to the front.")
    return dict(sorted(spans.items(), key=lambda item: item[1]))


def _needed(action: Action, everything: set[Action]) -> Action | None:
    """The action that must have ended before this one starts."""
    kind, stage, micro_batch = action
    if kind == FORWARD:
        return Action(FORWARD, stage - 1, micro_batch) if stage else None
    if kind == WEIGHTS:
        return Action(BACKWARD, stage, micro_batch)
    following = Action(BACKWARD, stage + 1, micro_batch)
    return following if following in everything else Action(FORWARD, stage, micro_batch)


def idle_share(schedule: Schedule, costs: Mapping[str, float] | None = None) -> float:
    """The share of a step for which the ranks wait."""
    spans = timeline(schedule, costs).values()
    return 1 - sum(end - start for start, end in spans) / (len(schedule) * max(end for _, end in spans))
