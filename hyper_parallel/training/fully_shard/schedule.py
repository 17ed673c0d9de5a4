"""When a model's layers are gathered: each while the one before it computes, in the order that the last pass showed.

The order is only a guess. A gather that started ahead is used if its layer comes and its parameters are unchanged, and
is otherwise waited for and thrown away. Nothing stays under way when a pass ends. All of this follows from the calls
that the ranks of a group make together, so they start and wait alike.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor.gradients.passes import running_pass
from hyper_parallel.tensor.replicas import after_gathered_call
from hyper_parallel.training.fully_shard.gathering import Gathering
from hyper_parallel.transport.base import Transport

SMALL_SHARE = 1 / 4
"""A layer with less than this of the largest one's bytes is too brief to hide a gather, so the next starts too."""


class Gatherer(Protocol):
    """A layer."""

    def gatherings(self) -> list[Gathering]:
        """What a call would gather now."""


class _Turn(NamedTuple):
    layer: Gatherer
    nbytes: int


class _Pass:
    """One call of a model, or one backward pass."""

    def __init__(self, expected: list[_Turn]) -> None:
        self.expected, self.taken = expected, list[_Turn]()
        self.next = 0  # among the expected turns
        self.ahead: dict[int, list[Gathering]] = {}  # for those of them that have started
        self._enough = SMALL_SHARE * max((turn.nbytes for turn in expected), default=0)

    def reach(self, turn: _Turn) -> list[Gathering]:
        """Take a turn. Returns what was started for it, and for any that were skipped on the way."""
        self.taken.append(turn)
        places = (place for place in range(self.next, len(self.expected)) if self.expected[place].layer is turn.layer)
        self.next = next(places, self.next - 1) + 1
        return [each for place in list(self.ahead) if place < self.next for each in self.ahead.pop(place)]

    def upcoming(self) -> Iterator[tuple[int, Gatherer]]:
        """The turns that should be under way by now."""
        nbytes = 0
        for place in range(self.next, len(self.expected)):
            yield place, self.expected[place].layer
            nbytes += self.expected[place].nbytes
            if nbytes >= self._enough:
                return


class _State:
    """What a `Schedule` remembers."""

    def __init__(self) -> None:
        self.orders: dict[tuple[Gatherer, bool], list[_Turn]] = {}  # by the first layer, and whether it is backward
        self.passes: dict[bool, _Pass] = {}  # the running ones, likewise
        self.kept: dict[Gatherer, list[Gathering]] = {}  # gathered since the forward pass


class Schedule:
    """All layers of a model share one. A copy or a pickle of the model starts anew."""

    def __init__(self, reshard_after_forward: bool | None) -> None:
        self._reshards = reshard_after_forward
        # A rank that makes a dry run alone must stay in step with the others.
        self._states: weakref.WeakKeyDictionary[Transport, _State] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[bool | None]]:
        return Schedule, (self._reshards,)

    @property
    def _state(self) -> _State:
        transport = current_transport()
        return self._states.get(transport) or self._states.setdefault(transport, _State())

    def calling(self, layer: Gatherer) -> contextlib.AbstractContextManager[None]:
        """A block for any call. The outermost is a forward pass, unless a backward pass is recomputing it."""
        if False in self._state.passes or running_pass() is not None:
            return contextlib.nullcontext()
        return self._running(layer, is_backward=False)

    @contextlib.contextmanager
    def _running(self, first: Gatherer, is_backward: bool) -> Iterator[None]:
        state = self._state
        state.passes[is_backward] = current = _Pass(state.orders.get((first, is_backward), []))
        try:
            yield
            if current.taken:
                state.orders[first, is_backward] = current.taken
        finally:
            del state.passes[is_backward]
            if is_backward:
                state.kept.clear()
            _abandon(each for started in current.ahead.values() for each in started)
        if not is_backward:
            after_gathered_call("fully_shard")

    @contextlib.contextmanager
    def turn(self, layer: Gatherer, gatherings: list[Gathering], again: bool = False) -> Iterator[None]:
        """A block in which `gatherings` are under way, and are waited for. After it, those of the next layer start."""
        moving = [each for each in gatherings if each.nbytes]
        if not moving:
            yield
            return
        state, ending = self._state, running_pass()
        is_backward = ending is not None
        if ending is not None and is_backward not in state.passes:
            ending.enter_context(self._running(layer, is_backward))
        current = state.passes.get(is_backward)
        early = current.reach(_Turn(layer, sum(each.nbytes for each in moving))) if current else []
        if is_backward:
            early += state.kept.pop(layer, [])
        elif self._reshards is None:
            state.kept.clear()
        else:
            state.kept.pop(layer, None)
        try:
            for gathering in moving:
                gathering.take_over(early)
            _abandon(early)
            early.clear()
            for gathering in moving:
                gathering.start(again or is_backward)
            yield
        except BaseException:
            _abandon([*early, *moving])
            raise
        if current is not None:
            self._start_ahead(current, is_backward)

    def _start_ahead(self, current: _Pass, is_backward: bool) -> None:
        for place, layer in current.upcoming():
            if place not in current.ahead and not (is_backward and layer in self._state.kept):
                current.ahead[place] = [each for each in layer.gatherings() if each.nbytes]
                for gathering in current.ahead[place]:
                    gathering.start(is_backward, is_ahead=True)

    def keeps(self) -> bool:
        """Whether the layer that has its turn stays gathered. By default the last does, which is needed again first."""
        current = self._state.passes.get(False)
        if current is None or running_pass() is not None:
            return False
        if self._reshards is not None:
            return not self._reshards
        return len(current.taken) == current.next == len(current.expected) > 0

    def keep(self, layer: Gatherer, gatherings: list[Gathering]) -> None:
        """Hold what these have gathered for the layer's backward pass, in place of what an earlier call left."""
        self._state.kept[layer] = gatherings


def _abandon(gatherings: Iterable[Gathering]) -> None:
    for gathering in gatherings:
        gathering.abandon()
