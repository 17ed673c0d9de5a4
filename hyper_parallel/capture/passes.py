"""Rewrites the collectives of a run. Each pass is a pure function of a list of nodes, and changes no bit.

They work on transfers, which are moves outside autograd. Kernels and autograd's nodes keep their order, so a backward
pass is the same as without them. Transfers keep theirs too, which lets each group of ranks decide for itself.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hyper_parallel.base import Array, DType
from hyper_parallel.capture.frontend import Frontend
from hyper_parallel.capture.tape import Compute, Node, needed
from hyper_parallel.capture.templates import Value
from hyper_parallel.layout import count
from hyper_parallel.plan.planner import Plan
from hyper_parallel.tensor import Why
from hyper_parallel.tensor.moves.move import move, start_move
from hyper_parallel.tensor.moves.together import move_together, sum_together
from hyper_parallel.transport.handle import Handle

SMALL_BYTES = 1 << 16  # of a shard that travels in about the time that one more collective takes
MOST_MERGED_BYTES = 1 << 20
MOST_TRAVELLING_BYTES = 64 << 20  # of the shards that have been started and not yet waited for


class Load(NamedTuple):
    """One move that is a single exchange or sum."""

    number: int  # among the run's collectives
    shards: list[Value]
    results: list[Value]
    plan: Plan
    why: Why
    dtype: DType
    device: str | None

    @property
    def nbytes(self) -> int:
        """Those of its largest shard, which all ranks know."""
        return (
            int(max(self.plan.source.local_sizes().max(), self.plan.target.local_sizes().max())) * self.dtype.itemsize
        )

    @property
    def sharing(self) -> Hashable | None:
        """Loads that agree in this can share a collective, unless it is None.

        An engine adds in an order that depends on an element's place in the buffer, which shows beyond two floats.
        """
        [step] = self.plan.steps
        if self.nbytes > SMALL_BYTES or (step.reduction and self.dtype.is_inexact and count(step.group_axes) > 2):
            return None
        return step.source.mesh, step.group_axes, step.reduction and step.kind, self.dtype, self.device


@dataclass(frozen=True, eq=False)
class Transfer(Node):
    """One collective. Its first argument is the frontend."""

    loads: tuple[Load, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(load.nbytes for load in self.loads)


class Start(Transfer):
    """Begins one, and sets its handle."""


class Wait(Transfer):
    """Ends one, and sets its results. Its only argument is the handle."""


def transfer(frontend: Frontend, loads: Sequence[Load], like: Node) -> Transfer:
    """The node that carries these loads, in the modes and at the site of another."""
    why = loads[0].why
    if len(loads) > 1:
        why = why._replace(reason=f"{why.reason} (merged with the next {len(loads) - 1})")
    args, results = (frontend, [(load.shards, load.plan) for load in loads], why), [load.results for load in loads]
    return Transfer(_carried, args, {}, results, like.modes, like.site, loads=tuple(loads))


def _carried(frontend: Frontend, moves: list[tuple[list[Array], Plan]], why: Why) -> list[list[Array]]:
    moves = [(list(map(frontend.detached, shards)), plan) for shards, plan in moves]
    if len(moves) == 1:
        return [move(frontend.xp, *moves[0], why)]
    return (sum_together if moves[0][1].steps[0].reduction else move_together)(frontend.xp, moves, why)


def _started(frontend: Frontend, shards: list[Array], plan: Plan, why: Why) -> Handle[list[Array]]:
    return start_move(frontend.xp, list(map(frontend.detached, shards)), plan, why)


def _copied(frontend: Frontend, shards: list[Array]) -> list[Array]:
    return [frontend.xp.clone(frontend.detached(shard)) for shard in shards]


def without_unused(nodes: Sequence[Node], wanted: Iterable[Value]) -> list[Node]:
    """``a = gather(x); b = gather(y); return b`` becomes ``b = gather(y); return b``.

    A node that sets nothing is there for another reason, as `retain_grad` is.
    """
    pinned = {node: replace(node, has_effects=True) for node in nodes if not any(node.sets())}
    kept = set(needed([pinned.get(node, node) for node in nodes], wanted))
    return [node for node in nodes if node in kept or node in pinned]


def without_repeats(nodes: Sequence[Node]) -> list[Node]:
    """``a = gather(x); b = gather(x)`` becomes ``a = gather(x); b = copy(a)``, since either may be written later."""
    firsts: dict[Hashable, Load] = {}
    rewritten = []
    for node in nodes:
        if isinstance(node, Transfer):
            [load] = node.loads
            first = firsts.setdefault((*load.shards, load.plan.source, load.plan.target), load)
            if first is not load:
                node = Node(_copied, (node.args[0], first.results), {}, load.results, node.modes)
        rewritten.append(node)
    return rewritten


def merged(nodes: Sequence[Node]) -> list[Node]:
    """``a = gather(x); y = f(x); b = gather(y)`` becomes ``y = f(x); a, b = gather(x, y)``, if both are small."""
    done: list[Node] = []
    since: list[Node] = []  # the last transfer, and what has come after it
    for node in nodes:
        if not isinstance(node, Transfer):
            since.append(node)
            continue
        ready = 1 + max((place for place, each in enumerate(since) if _feeds(each, node)), default=0)
        last = since[0] if since else None
        if (
            isinstance(last, Transfer)
            and last.loads[0].sharing == node.loads[0].sharing is not None
            and last.nbytes + node.nbytes <= MOST_MERGED_BYTES
            and not any(_feeds(last, each) for each in (*since[1:ready], node))
        ):
            done += since[1:ready]
            since = [transfer(last.args[0], last.loads + node.loads, last), *since[ready:]]
        else:
            done += since
            since = [node]
    return done + since


def overlapped(nodes: Sequence[Node]) -> list[Node]:
    """``y = f(x); a = gather(x); z = g(y); h(a)`` becomes ``start(x); y = f(x); z = g(y); a = wait(); h(a)``.

    Only a large transfer is worth starting, and only if a kernel then runs meanwhile.
    """
    whole: dict[Node, Transfer] = {}
    scheduled = _starting_early(_waiting_late(nodes, whole))
    places = {node: place for place, node in enumerate(scheduled)}
    for wait, start in _starts_by_wait(scheduled).items():
        if not any(isinstance(each, Compute) for each in scheduled[places[start] : places[wait]]):
            scheduled[places[start]] = whole[start]
            del places[wait]
    return [scheduled[place] for place in places.values()]


def _starts_by_wait(nodes: Sequence[Node]) -> dict[Node, Node]:
    starts = {node.results: node for node in nodes if isinstance(node, Start)}
    return {node: starts[node.args[0]] for node in nodes if isinstance(node, Wait)}


def _waiting_late(nodes: Sequence[Node], whole: dict[Node, Transfer]) -> list[Node]:
    """Cuts the large transfers in two, and notes in `whole` which each start came from."""
    scheduled: list[Node] = []
    waits: deque[Wait] = deque()
    for node in nodes:
        size = node.nbytes if isinstance(node, Transfer) and len(node.loads) == 1 else 0
        while waits and (
            any(_feeds(wait, node) for wait in waits)
            or sum(wait.nbytes for wait in waits) + size > MOST_TRAVELLING_BYTES
        ):
            scheduled.append(waits.popleft())
        if isinstance(node, Transfer) and SMALL_BYTES < size <= MOST_TRAVELLING_BYTES:
            [load], handle = node.loads, Value()
            args = node.args[0], load.shards, load.plan, load.why
            start = Start(_started, args, {}, handle, node.modes, node.site, loads=node.loads)
            waits.append(Wait(Handle.wait, (handle,), {}, load.results, node.modes, loads=node.loads))
            whole[start], node = node, start
        scheduled.append(node)
    return [*scheduled, *waits]


def _starting_early(nodes: Sequence[Node]) -> list[Node]:
    scheduled: list[Node] = []
    travelling = 0  # bytes, at the end of `scheduled`
    for node in nodes:
        place = len(scheduled)
        if isinstance(node, Start):
            there = travelling = travelling + node.nbytes
            for earlier in reversed(scheduled):
                there += earlier.nbytes if isinstance(earlier, Wait) else 0
                if type(earlier) in (Transfer, Start) or _feeds(earlier, node) or there > MOST_TRAVELLING_BYTES:
                    break
                place -= 1
        elif isinstance(node, Wait):
            travelling -= node.nbytes
        scheduled.insert(place, node)
    return scheduled


def _feeds(node: Node, reader: Node) -> bool:
    return not set(node.sets()).isdisjoint(reader.reads())
