"""Turns the local gradients that autograd leaves behind into true ones, with few and large collectives."""

import functools
import math
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from hyper_parallel.base import Array, Framework, LayoutError, framework_of
from hyper_parallel.layout import Axis, Layout, Split, count
from hyper_parallel.plan.planner import Plan, plan_move
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.dtensor import DTensor, Operand, moved, replicated
from hyper_parallel.tensor.gradients.roles import Axes, Sum, real_axes
from hyper_parallel.tensor.moves.move import move, multiplied, start_move
from hyper_parallel.tensor.replicas import before_gradients
from hyper_parallel.tensor.spec import TensorSpec
from hyper_parallel.tensor.strict import Why
from hyper_parallel.transport.base import parts_of
from hyper_parallel.transport.handle import Handle

BUCKET_BYTES = 25 << 20
LEAST_BUCKET_BYTES = 2 << 20  # of one that starts while the backward pass goes on
EARLY_BUCKETS = 16  # the last can hide behind nothing, so it should be a small part of the whole
MOST_TRAVELLING = 16  # collectives, each of which holds its gradients twice

Owner = TypeVar("Owner", bound=Hashable)

Item = tuple[list[Array], Layout]
"""The local gradient of each hosted shard of a tensor, and the layout of that tensor."""

_WHY = Why("backward", "the gradients of replicas are summed", asked=True)


def reduce_gradients(xp: Framework, items: Sequence[Item], bucket_bytes: int = BUCKET_BYTES) -> list[list[Array]]:
    """For each item, the shards of its true gradient, which is split as its tensor is and has nothing pending.

    All ranks must pass their items in the same order. The result is differentiable, and is the given list itself
    where there is nothing to sum.
    """
    results = [grads for grads, _ in items]
    buckets = _buckets(xp, items, bucket_bytes)
    before_gradients([items[members[0]][1].mesh for _, members in buckets])  # the pass may have begun at a plain tensor
    for axes, members in buckets:
        flat = _Flat(xp, [items[member] for member in members], axes)
        for member, grads in zip(members, flat.cut(move(xp, flat.joined(), flat.plan, _WHY))):
            results[member] = grads
    return results


class Travelling(Generic[Owner]):
    """Gradients that are being summed while the backward pass goes on."""

    def __init__(self) -> None:
        self.owners: set[Owner] = set()
        self._started: deque[tuple[list[Owner | None], Handle[list[list[Array]]]]] = deque()
        self._finished: list[tuple[Owner, list[Array]]] = []

    def start(self, xp: Framework, items: Mapping[Owner, Item]) -> None:
        """Begin `reduce_gradients`, outside autograd. The local gradients must not be written any more."""
        owners, listed = list(items), list(items.values())
        unsummed = dict(items)
        for axes, members in _buckets(xp, listed, BUCKET_BYTES):
            self._wait_for_all_but(MOST_TRAVELLING - 1)
            flat = _Flat(xp, [unsummed.pop(owners[member]) for member in members], axes)
            handle = start_move(xp, flat.joined(), flat.plan, _WHY).then(flat.cut)
            self._started.append(([owners[member] for member in members], handle))
        self._finished += [(owner, grads) for owner, (grads, _) in unsummed.items()]
        self.owners.update(items)

    def forget(self, owner: Owner) -> None:
        """Drop this one's gradient when it comes."""
        if owner in self.owners:
            self.owners.remove(owner)
            self._finished = [each for each in self._finished if each[0] != owner]
            for owners, _ in self._started:
                owners[:] = [None if each == owner else each for each in owners]

    def finish(self) -> list[tuple[Owner, list[Array]]]:
        """The shards of each true gradient that was begun."""
        self._wait_for_all_but(0)
        finished, self._finished, self.owners = self._finished, [], set()
        return finished

    def _wait_for_all_but(self, left: int) -> None:
        while len(self._started) > left:
            owners, handle = self._started.popleft()
            self._finished += [(owner, shards) for owner, shards in zip(owners, handle.wait()) if owner is not None]


def early_limit(total: int) -> int:
    """The bytes at which a bucket starts, in a pass that sums `total` bytes on each rank."""
    return min(max(total // EARLY_BUCKETS, LEAST_BUCKET_BYTES), BUCKET_BYTES)


def shard_bytes(spec: TensorSpec) -> int:
    """Those of an average shard, which all ranks know."""
    return math.prod(spec.shape) * spec.dtype.itemsize // count(spec.layout.sharded_axes)


@functools.lru_cache(maxsize=4096)
def leaf_sum(spec: TensorSpec, equal: Axes | None) -> Sum:
    """The role of a leaf's reduction. Terms that it holds already are `equal` along some axes."""
    settled, replicas = spec.layout.with_pending(()), real_axes(spec.layout.replicated_axes)
    terms = settled.with_pending((axis, "sum") for axis in replicas)
    return Sum(terms, settled, spec.dtype.itemsize, () if spec.layout.pending else replicas if equal is None else equal)


def spared(item: Item, equal: Axes, in_place: bool = False) -> Item:
    """What remains to be reduced of terms that are `equal` along some axes: the gradient of a sum pending there."""
    grads, layout = item
    if not equal:
        return item
    return multiplied(framework_of(grads[0]), grads, count(equal), in_place), _also_pending(layout, equal)


@functools.lru_cache(maxsize=4096)
def _also_pending(layout: Layout, axes: Axes) -> Layout:
    return layout.with_pending([*layout.pending, *((axis, "sum") for axis in axes)])


def local_gradients(gradient: Operand, layout: Layout) -> list[Array]:
    """The opposite: what autograd must be fed for the shards of a tensor in `layout` that has this true gradient."""
    for axis, reduction in layout.pending:
        if reduction not in ("sum", "avg"):
            raise LayoutError(
                f"Cannot give a gradient to a tensor that is a pending {reduction} over {axis}, because the share of "
                "each rank depends on the values. Redistribute it to a layout with nothing pending first."
            )
    why = Why("backward", "a gradient must be split as its tensor is", asked=True)
    tensor = gradient if isinstance(gradient, DTensor) else replicated(gradient, layout.mesh, why.op)
    replicas, settled = count(summed_axes(layout)), layout.with_pending(())
    if replicas == 1:  # a slice is copied, since autograd may keep it as a leaf's gradient and add to it
        return list(moved(tensor, settled, why, own=tensor.layout != settled).shards)
    return [tensor.spec.xp.divide(shard, replicas) for shard in moved(tensor, settled, why).shards]


@functools.lru_cache(maxsize=4096)
def summed_axes(layout: Layout) -> tuple[Axis, ...]:
    """The axes along which the local gradients of a tensor in `layout` are terms of its true gradient.

    Raising every term of an average, a max or a min raises the value by as much, so those count as replicas do.
    """
    for axis, reduction in layout.pending:
        if reduction not in ("sum", "avg", "max", "min"):
            raise LayoutError(
                f"Cannot read the gradient of a tensor that is a pending {reduction} over {axis}. Redistribute it "
                "to a layout with nothing pending, and ask for the gradient of that."
            )
    sums = [axis for axis, reduction in layout.pending if reduction == "sum"]
    return layout.mesh.other_axes((*layout.sharded_axes, *sums))


@functools.lru_cache(maxsize=4096)
def rounds_by_place(layout: Layout, axes: Axes) -> bool:
    """Whether a tensor can make those that share its buffer round differently in the groups of a sum over `axes`.

    An engine may add three or more terms in an order that depends on their place, which uneven shards shift.
    """
    return count(axes) > 2 and len(set(layout.local_sizes().tolist())) > 1


def _buckets(xp: Framework, items: Sequence[Item], limit: int) -> list[tuple[tuple[Axis, ...], list[int]]]:
    """The items that can share a collective. Only what all ranks know decides this."""
    buckets: list[tuple[tuple[Axis, ...], list[int]]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    has_spared = any(layout.pending for _, layout in items)  # whose replicas must get the same bits in other groups
    for position, (grads, layout) in enumerate(items):
        axes, dtype = summed_axes(layout), xp.dtype(grads[0])
        if count(axes) == 1 or not hosted(layout.mesh):
            continue
        key = layout.mesh, axes, dtype, layout.sharded_axes if has_spared and rounds_by_place(layout, axes) else ()
        nbytes = math.prod(layout.sizes) * dtype.itemsize // count(layout.sharded_axes)
        members, used = filling.get(key, ([], 0))
        if not members or used + nbytes > limit:
            members, used = [], 0
            buckets.append((axes, members))
        members.append(position)
        filling[key] = members, used + nbytes
    return buckets


class _Flat:
    """One all-reduce over `axes` of several gradients, laid end to end on each rank."""

    def __init__(self, xp: Framework, items: list[Item], axes: Axes) -> None:
        self._xp, self._by_rank = xp, list(zip(*(grads for grads, _ in items)))
        self._shapes = [[tuple(grad.shape) for grad in grads] for grads in self._by_rank]
        self.plan = _flat_plan(tuple(layout for _, layout in items), axes)

    def joined(self) -> list[Array]:
        """Each hosted rank's buffer. From here on, the gradients themselves are not kept."""
        xp, by_rank, self._by_rank = self._xp, self._by_rank, []
        flat = [[xp.reshape(grad, (math.prod(grad.shape),)) for grad in grads] for grads in by_rank]
        return [parts[0] if len(parts) == 1 else xp.concat(parts, 0) for parts in flat]

    def cut(self, totals: list[Array]) -> list[list[Array]]:
        """For each gradient, its shards as views of the summed buffers."""
        by_rank = [
            map(self._xp.reshape, parts_of(self._xp, total, map(math.prod, shapes)), shapes)
            for total, shapes in zip(totals, self._shapes)
        ]
        return [list(shards) for shards in zip(*by_rank)]


@functools.lru_cache(maxsize=1024)
def _flat_plan(layouts: tuple[Layout, ...], axes: Axes) -> Plan:
    mesh = layouts[0].mesh
    others = mesh.other_axes(axes)
    lengths = sum(layout.local_sizes() for layout in layouts)[mesh.offsets(others)]  # type: ignore[index]
    flat = Layout.of(mesh, [Split.sized(lengths.tolist(), others)])
    return plan_move(flat.with_pending((axis, "sum") for axis in axes), flat)
