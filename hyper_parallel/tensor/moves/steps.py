"""Carries out a plan's steps on the hosted shards, outside autograd."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

from hyper_parallel.base import Array, Framework, Piece
from hyper_parallel.plan.planner import Plan
from hyper_parallel.plan.steps import Pad, Reduce, Route, Step
from hyper_parallel.tensor.communicate import communicate, hosted, start_collective
from hyper_parallel.tensor.moves.ballot import current_ballot
from hyper_parallel.tensor.replicas import before_collective
from hyper_parallel.tensor.strict import Why
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.handle import Handle


def carry(collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
    """Make the collective of a move."""
    _announce(collective, posts[0].group)
    return communicate(collective, xp, posts)


carrier: ContextVar[Callable[[Collective, Framework, list[Post]], list[Array]]] = ContextVar("carrier", default=carry)
"""While a compiler traces a move, this puts the call of `carry` into its graph instead."""


def _announce(collective: Collective, group: tuple[int, ...]) -> None:
    if (ballot := current_ballot.get()) is not None:
        ballot.before_collective(group)
    before_collective(collective, group)


def execute(xp: Framework, plan: Plan, shards: list[Array], why: Why, first: int = 0) -> list[Array]:
    """New shards in the plan's target layout. A process outside a mesh holds one empty array in their place."""
    for step in plan.steps[first:]:
        part = OwnPart(xp, step, shards)
        shards = part.assembled(carrier.get()(*part.posted(why)) if part.communicates else [])
    return shards


def start(xp: Framework, plan: Plan, shards: list[Array], why: Why, first: int = 0) -> Handle[list[Array]]:
    """Begin `execute`. The first collective goes on meanwhile, and `wait` does what comes after it."""
    if first == len(plan.steps):
        return Handle.done(shards)
    part = OwnPart(xp, plan.steps[first], shards)
    if not part.communicates:
        return start(xp, plan, part.assembled([]), why, first + 1)
    collective, _, posts = part.posted(why)
    _announce(collective, posts[0].group)
    handle = start_collective(collective, xp, posts)
    return handle.then(lambda received: execute(xp, plan, part.assembled(received), why, first + 1))


class OwnPart:
    """What the hosted ranks do in one step."""

    def __init__(self, xp: Framework, step: Step, shards: list[Array]) -> None:
        self._xp, self.step, self._like = xp, step, shards[0]
        self._held = dict(zip(hosted(step.source.mesh), shards))
        self._wanting = hosted(step.target.mesh)
        self._routes = {rank: step.route(rank) for rank in (*self._held, *self._wanting)}
        self.communicates = bool(self._routes and step.elements)

    def posts(self) -> list[Post]:
        xp, held, like = self._xp, self._held, self._like
        return [
            Post(rank, route.group, _pack(xp, route, held.get(rank, like)), route.send_counts, route.receive_counts)
            for rank, route in self._routes.items()
        ]

    def posted(self, why: Why) -> tuple[Collective, Framework, list[Post]]:
        step, posts = self.step, self.posts()
        collective = Collective(step.kind, step.axes, step.elements, why.op, why.reason, step.reduction, step.ranks)
        return collective, self._xp, posts

    def assembled(self, buffers: list[Array]) -> list[Array]:
        xp, routes, like, received = self._xp, self._routes, self._like, dict(zip(self._routes, buffers))
        return [
            _assemble(xp, self.step, routes[rank], self._held.get(rank, like), received.get(rank))
            for rank in self._wanting
        ] or [xp.empty((0,), like)]


def _pack(xp: Framework, route: Route, shard: Array) -> Array:
    """The pieces to send, end to end in one flat buffer."""
    if route.sends_in_order:
        return xp.reshape(shard, (sum(route.send_counts),))
    pieces = [piece for piece in route.sends.values() if piece.size]
    if len(pieces) == 1:
        return xp.reshape(xp.read(shard, pieces[0].where), (pieces[0].size,))
    return xp.pack(shard, pieces)


def _assemble(xp: Framework, step: Step, route: Route, shard: Array, received: Array | None) -> Array:
    """The target shard, from what the rank kept and what it received."""
    if received is not None and (route.receives_in_order or isinstance(step, Reduce)):
        return xp.reshape(received, route.shape)
    if isinstance(step, Pad):
        result = xp.full(route.shape, xp.dtype(shard).identity(step.reduction), shard)
    else:
        result = xp.empty(route.shape, shard)
    if route.kept is not None and route.kept[0].size:
        xp.write(result, route.kept[1].where, xp.read(shard, route.kept[0].where))
    if received is not None and xp.needs_copies(received, len(route.receives), result):
        _unpack(xp, received, list(route.receives.values()), result)
    return result


def _unpack(xp: Framework, buffer: Array, pieces: Sequence[Piece], result: Array) -> None:
    start = 0
    for piece in pieces:
        if piece.size:
            xp.write(result, piece.where, xp.reshape(xp.read(buffer, (slice(start, start + piece.size),)), piece.shape))
            start += piece.size
