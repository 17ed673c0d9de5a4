"""Every collective from the few that an accelerator's engine has, without leaving the device.

========================== ===============================================================
what the engine lacks      is made of
========================== ===============================================================
an element type            the same bytes as int8
an exact reduction         an exchange, arithmetic by the receiver, and an all-gather
an uneven reduce-scatter   likewise, without the all-gather
an uneven all-gather       a broadcast from each member that has something
an exchange                broadcasts within pairs of ranks
========================== ===============================================================

Each of these delivers exactly the bytes of the collective that it replaces. Its first part goes on while the caller
computes, and the rest begins in `wait`.
"""

import abc
import copy
import hashlib
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from hyper_parallel.base import Array, DType, Framework, dtype_named
from hyper_parallel.transport.base import Collective, Post, even_counts, parts_of
from hyper_parallel.transport.engine import Engine
from hyper_parallel.transport.handle import Handle

Members = tuple[int, ...]  # ascending
_BYTE = dtype_named("int8")


def exact_reductions(floats: Sequence[str], integers: Sequence[str]) -> frozenset[tuple[str, str]]:
    """The (reduction, element type) pairs to leave to an engine. None promises that NaN wins a max or a min."""
    return frozenset({*itertools.product(["sum"], [*floats, *integers]), *itertools.product(["max", "min"], integers)})


def group_name(members: Members, channel: int = 0) -> str:
    """A name that the members agree on and no other group has. HCCL limits its length."""
    return f"hyper_parallel_{hashlib.sha256(repr((members, channel)).encode()).hexdigest()[:32]}"


class ComposedEngine(Engine):
    """The collectives of a device library. They take flat tensors from `placed`, and leave them unchanged."""

    xp: Framework
    connects_lazily = True
    carries: frozenset[str] = frozenset({"int8"})  # the element types that it moves as they are
    all_reduces: frozenset[tuple[str, str]]
    reduce_scatters: frozenset[tuple[str, str]]

    def __init__(self, rank: int) -> None:
        self.rank, self.channel = rank, 0

    def on_channel(self, channel: int) -> "ComposedEngine":
        """The same engine with other groups. A group does its operations in order, so each channel needs its own."""
        twin = copy.copy(self)
        twin.channel = channel
        return twin

    @abc.abstractmethod
    def placed(self, x: Array, like: Array | None = None) -> Array:
        """`x` contiguous, and on the device of `like` or else the engine's."""

    @abc.abstractmethod
    def viewed(self, x: Array, dtype: DType) -> Array:
        """The bytes of `x`, which is not empty, as another type."""

    @abc.abstractmethod
    def all_reduce(self, members: Members, x: Array, reduction: str) -> Handle[Array]: ...

    @abc.abstractmethod
    def reduce_scatter(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        """In equal parts."""

    @abc.abstractmethod
    def all_gather(self, members: Members, x: Array) -> Handle[Array]:
        """Of equal parts."""

    @abc.abstractmethod
    def broadcast(self, members: Members, x: Array, root: int) -> Handle[Array]:
        """The `x` of the member at place `root`. The others pass storage of that size, which may be overwritten."""

    def exchange(self, members: Members, x: Array, sends: Sequence[int], receives: Sequence[int]) -> Handle[Array]:
        """Two members meet in the round that their places add up to, so all pairs of a round work at once."""
        xp, place, outgoing = self.xp, members.index(self.rank), parts_of(self.xp, x, sends)
        parts, sent = list(map(Handle.done, outgoing)), []
        for peer in [(turn - place) % len(members) for turn in range(len(members))]:
            places = sorted({place, peer})
            pair = tuple(members[i] for i in places)
            for root, sender in enumerate(places if peer != place else ()):
                if sender == peer:
                    slot = xp.empty((receives[peer],), x)
                    parts[peer] = self.broadcast(pair, slot, root) if receives[peer] else Handle.done(slot)
                elif sends[peer]:
                    sent.append(self.broadcast(pair, outgoing[peer], root))
        return Handle.all([*parts, *sent]).then(lambda found: xp.concat(found[: len(parts)], 0))

    def uneven_all_gather(self, members: Members, x: Array, counts: Sequence[int]) -> Handle[Array]:
        parts = [
            self.broadcast(members, x if member == self.rank else self.xp.empty((count,), x), root)
            for root, (member, count) in enumerate(zip(members, counts))
            if count
        ]
        return Handle.all(parts).then(lambda found: self.xp.concat(found, 0))

    def start(self, collective: Collective, xp: Framework, post: Post) -> Handle[Array]:
        """Every choice here depends only on what all members of the group know."""
        if len(post.group) == 1:
            return Handle.done(xp.clone(post.buffer))
        members = tuple(sorted(post.group))
        ascending = [post.group.index(member) for member in members]
        sends, receives = ([each[i] for i in ascending if each] for each in (post.send_counts, post.receive_counts))
        call, buffer = _Call(self.on_channel(post.channel) if post.channel else self, xp, members), post.buffer
        if collective.kind in ("all_gather", "broadcast"):
            handle = call.all_gather(buffer, receives)
        elif collective.reduction is None:
            handle = call.exchange(_permuted(xp, buffer, post.send_counts, ascending), sends, receives)
        elif collective.kind == "all_reduce":
            return call.all_reduce(buffer, collective.reduction)
        else:
            return call.reduce_scatter(_permuted(xp, buffer, post.send_counts, ascending), sends, collective.reduction)
        order = [members.index(member) for member in post.group]
        return handle.then(lambda result: _permuted(xp, result, receives, order))


class _Call:
    """Collectives among `members` on the buffers of any framework, which does the arithmetic that the engine can't."""

    def __init__(self, engine: ComposedEngine, xp: Framework, members: Members) -> None:
        self._engine, self._xp, self._members = engine, xp, members

    def all_reduce(self, x: Array, reduction: str) -> Handle[Array]:
        engine = self._engine
        if x.shape[0] and self._is_among(engine.all_reduces, x, reduction):
            return self._beside(x, engine.all_reduce(self._members, engine.placed(x), reduction))
        counts = even_counts(x.shape[0], len(self._members))
        return self.reduce_scatter(x, counts, reduction).then(lambda part: self.all_gather(part, counts).wait())

    def reduce_scatter(self, x: Array, counts: list[int], reduction: str) -> Handle[Array]:
        engine, xp, members = self._engine, self._xp, self._members
        if not any(counts):
            return Handle.done(xp.empty((0,), x))
        if min(counts) == max(counts) and self._is_among(engine.reduce_scatters, x, reduction):
            return self._beside(x, engine.reduce_scatter(members, engine.placed(x), reduction))
        own = counts[members.index(engine.rank)]
        return self.exchange(x, counts, [own] * len(members)).then(
            lambda terms: xp.reduce_first(xp.reshape(terms, (len(members), own)), reduction) if own else terms
        )

    def all_gather(self, x: Array, counts: list[int]) -> Handle[Array]:
        engine, members = self._engine, self._members
        if not any(counts):
            return Handle.done(self._xp.empty((0,), x))
        if min(counts) == max(counts):
            return self._carried(x, lambda wire, _: engine.all_gather(members, wire))
        return self._carried(x, lambda wire, width: engine.uneven_all_gather(members, wire, _scaled(counts, width)))

    def exchange(self, x: Array, sends: list[int], receives: list[int]) -> Handle[Array]:
        return self._carried(
            x,
            lambda wire, width: self._engine.exchange(
                self._members, wire, _scaled(sends, width), _scaled(receives, width)
            ),
        )

    def _beside(self, x: Array, handle: Handle[Array]) -> Handle[Array]:
        return handle.then(lambda result: self._engine.placed(result, x))

    def _is_among(self, native: frozenset[tuple[str, str]], x: Array, reduction: str) -> bool:
        return self._xp is self._engine.xp and (reduction, self._xp.dtype(x).name) in native

    def _carried(self, x: Array, move: Callable[[Array, int], Handle[Array]]) -> Handle[Array]:
        """``move(wire, width)`` for `x` as a tensor that the engine takes, in which an element takes `width`."""
        engine, xp, dtype = self._engine, self._xp, self._xp.dtype(x)
        if xp is not engine.xp:
            data = np.ascontiguousarray(xp.to_numpy(x))

            def converted(moved: Array) -> Array:
                found = engine.xp.to_numpy(moved).view(data.dtype) if moved.shape[0] else np.empty(0, data.dtype)
                return found if xp.name == "numpy" else xp.from_numpy(found, x, dtype)

            wire = engine.placed(engine.xp.from_numpy(data.view(np.int8) if data.size else np.empty(0, np.int8)))
            return move(wire, data.itemsize).then(converted)
        if dtype.name in engine.carries:
            return self._beside(x, move(engine.placed(x), 1))
        wire = engine.viewed(engine.placed(x), _BYTE) if x.shape[0] else xp.from_numpy(np.empty(0, np.int8))
        return move(engine.placed(wire), dtype.itemsize).then(
            lambda moved: engine.placed(engine.viewed(moved, dtype), x) if moved.shape[0] else xp.empty((0,), x)
        )


def _scaled(counts: list[int], width: int) -> list[int]:
    return [count * width for count in counts]


def _permuted(xp: Framework, x: Array, counts: Sequence[int], order: list[int]) -> Array:
    """`x` with its parts in another order."""
    if order == sorted(order):
        return x
    parts = parts_of(xp, x, counts)
    return xp.concat([parts[i] for i in order], 0)
