"""Lets the ranks of a group agree to replace some collectives of a compiled step, without knowing who replays it.

A rank that records, or that has given up, knows nothing of what the others could do. So votes are held only at
*turns*, the numbers of a group's collectives within a call, that the whole group has settled on before. There every
rank votes, with a checksum of what it would do instead, or with 0. A step that no pass changes has no such turns.

The invariant: **whether a group votes depends only on the calls and collectives that it has gone through together.**
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor.communicate import share_number, share_values
from hyper_parallel.tensor.strict import Why
from hyper_parallel.transport.base import Transport

FIRST_CALLS = 8  # in each of which, but the very first, a group settles on its turns
CALL_PERIOD = 64  # the calls between two such after those
MOST_OFFERS = 1024

_WHY = Why("hp.compile", "ranks agree on the collectives of a replay")

T = TypeVar("T")
Group = tuple[int, ...]


@dataclass
class _History:
    """What one group has done in the calls of one step."""

    calls: int = 0
    turns: frozenset[int] = frozenset()
    offers: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=MOST_OFFERS))  # turn and checksum


class Ballot:
    """The votes of one call."""

    def __init__(self, histories: defaultdict[frozenset[int], _History]) -> None:
        self._histories = histories
        self._turns: dict[frozenset[int], int] = {}
        self._voted: dict[frozenset[int], int] = {}

    def before_collective(self, group: Group) -> None:
        """This rank is about to make a collective as the eager call does."""
        self._vote(members := frozenset(group), 0)
        self._turns[members] = self._turns.get(members, 0) + 1

    def run_either(self, group: Group, checksum: int, count: int, new: Callable[[], T], old: Callable[[], T]) -> T:
        """`old`, which makes the group's next `count` collectives, or `new` if all of it offer this `checksum`."""
        if not self._vote(members := frozenset(group), checksum):
            return old()
        self._turns[members] = self._turns.get(members, 0) + count
        token = current_ballot.set(None)
        try:
            return new()
        finally:
            current_ballot.reset(token)

    def _vote(self, members: frozenset[int], checksum: int) -> bool:
        turn, history = self._turns.get(members, 0), self._histories[members]
        if self._voted.get(members) == turn:
            return False
        self._voted[members] = turn
        if checksum and (turn, checksum) not in history.offers:
            history.offers.append((turn, checksum))
        if turn == 0:
            history.calls += 1
            if 1 < history.calls <= FIRST_CALLS or history.calls % CALL_PERIOD == 0:
                rows = share_values(tuple(sorted(members)), list(history.offers), _WHY)
                history.turns = frozenset(each for each, _ in set.intersection(*(set(map(tuple, row)) for row in rows)))
        return turn in history.turns and set(share_number(tuple(sorted(members)), checksum, _WHY)) == {checksum}


current_ballot: ContextVar[Ballot | None] = ContextVar("current_ballot", default=None)
"""That of the outermost compiled call."""


class Ballots:
    """Opens a ballot for each call of one step."""

    def __init__(self) -> None:
        self._histories = weakref.WeakKeyDictionary[Transport, defaultdict[frozenset[int], _History]]()

    def around(self, call: Callable[..., T], *args: Any) -> T:
        """``call(*args)``. Ranks that check each other compare across groups, and so keep to eager collectives."""
        transport = current_transport()
        if transport.checking or current_ballot.get() is not None:
            return call(*args)
        histories = self._histories.get(transport) or self._histories.setdefault(transport, defaultdict(_History))
        token = current_ballot.set(Ballot(histories))
        try:
            return call(*args)
        finally:
            current_ballot.reset(token)
