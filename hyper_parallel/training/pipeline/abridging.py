"""Shortens a schedule for a dry run, whose cost would otherwise grow with the micro-batches.

A rank's steady state repeats a few actions, after which it holds as much memory as before. If all micro-batches are
alike, that period runs twice, and is then only counted. The rest runs as that of a step with fewer micro-batches.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from hyper_parallel.base import tree
from hyper_parallel.base.ledger import ledgers
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.layout import Stage
from hyper_parallel.tensor import DTensor, hosted
from hyper_parallel.tensor.trace import repeating
from hyper_parallel.training.pipeline.schedules import Action, Span

_RUN = 2  # periods. Sent buffers pile up in the first


def abridged(
    spans: Mapping[Action, Span], stages: Sequence[Stage], parts: Sequence[Tree]
) -> Iterator[tuple[Action, Span]]:
    """The actions to carry out, which outside a dry run are all."""
    if not ledgers or any(_form(part) != _form(parts[0]) for part in parts):
        yield from spans.items()
        return
    ledger, own = ledgers[-1], [item for item in spans.items() if hosted(stages[item[0].stage])]
    if ledger.is_warm_up:
        yield from (item for item in own if not item[0].micro_batch)
        return
    steady = itertools.takewhile(lambda action: action.micro_batch < len(parts) - action.stage, dict(own))
    start, length, times = _period([action[:2] for action in steady])  # the last ones send their gradients early
    yield from own[:start]
    step = sum(action[:2] == own[start][0][:2] for action, _ in own[start : start + length])  # in micro-batches
    with ledger.repeating(times, step), repeating(times):
        yield from own[start : start + length]
    ledger.skipped = times * step
    for action, _ in own[start + length * (1 + times) :]:
        earlier = action._replace(micro_batch=action.micro_batch - ledger.skipped)
        yield earlier, spans[earlier]
    ledger.skipped = 0


def _form(part: Tree) -> list[Hashable]:
    tensors = tree.leaves_with_paths(part, is_tensor).items()
    return [(path, x.spec if isinstance(x, DTensor) else (tuple(x.shape), x.dtype)) for path, x in tensors]


def _period(kinds: Sequence[Hashable]) -> tuple[int, int, int]:
    """The start and the length of the run of actions that spares the most, and how often it follows itself."""
    distinct, best = set(kinds), (0, 0, 0)
    steady = 1 + max(map(kinds.index, distinct), default=0)  # by then, the gradients exist
    for length in range(len(distinct), len(kinds) // (_RUN + 1), len(distinct) or 1):
        period, count = kinds[steady : steady + length], 1
        if Counter(period) != dict.fromkeys(distinct, length // len(distinct)):
            continue
        while kinds[steady + count * length : steady + (count + 1) * length] == period:
            count += 1
        if (count - _RUN) * length > best[1] * best[2]:
            best = steady + (_RUN - 1) * length, length, count - _RUN
    return best
