"""Gathers several tensors with one collective, and reduce-scatters their gradients with another."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import Array, DType, Framework, Piece
from hyper_parallel.layout import Axis, Layout, Split
from hyper_parallel.plan.planner import plan_move
from hyper_parallel.tensor import Why, hosted
from hyper_parallel.tensor.gradients.buckets import rounds_by_place
from hyper_parallel.tensor.moves.move import move, start_move
from hyper_parallel.training.fully_shard.precision import Types
from hyper_parallel.transport.base import spans
from hyper_parallel.transport.handle import Handle

Shards = list[list[Array]]
"""For each member of a bundle, its hosted shards."""


class Bundle:
    """Tensors of one type and mesh that `axes` split. On each rank their shards travel end to end.

    It works outside autograd. Along all other axes the ranks are left to themselves, replicas included. Without any
    axes, it only changes their type.
    """

    def __init__(self, layouts: tuple[Layout, ...], axes: tuple[Axis, ...], types: Types) -> None:
        self.layouts, self.axes, self.types, self.mesh = layouts, axes, types, layouts[0].mesh
        self.gathered = [layout.without(axes) for layout in layouts]
        self.nbytes = sum(int(each.local_sizes().max()) for each in self.gathered) * types.gathered.itemsize
        is_packed = len(layouts) > 1 and bool(axes)  # a single tensor needs no copy
        # Whether replicas along other axes get the same bits from equal terms.
        self.rounds_alike = not (is_packed and any(rounds_by_place(each, axes) for each in self.gathered))
        source = self._flat() if is_packed else layouts[0]
        target = source.without(axes)
        self._gather = plan_move(source, target)
        self._scatter = plan_move(target.with_pending((axis, "sum") for axis in axes), source)
        self._copies = [self._copies_on(rank) for rank in hosted(self.mesh)] if is_packed else []

    def _flat(self) -> Layout:
        order = (*self.mesh.other_axes(self.axes), *self.axes)
        lengths = sum(layout.local_sizes() for layout in self.layouts)[self.mesh.offsets(order)]  # type: ignore[index]
        return Layout.of(self.mesh, [Split.sized(lengths.tolist(), order)])

    def _copies_on(self, rank: int) -> list["_Copy"]:
        """The shards that `rank` gathers. Those of like peers go together, so more ranks need no more copies."""
        members = list(zip(self.layouts, self.gathered))
        by_peer = [
            [Piece.at(_place(layout, whole, dim, peer) for dim in range(layout.ndim)) for layout, whole in members]
            for peer in self.mesh.group(self.axes, rank)
        ]
        copies, start = [], 0
        for sizes, alike in itertools.groupby(by_peer, lambda pieces: [piece.size for piece in pieces]):
            run, width = list(alike), sum(sizes)
            for member, (pieces, columns) in enumerate(zip(zip(*run), spans(sizes))):
                rows = _rows_of(pieces, self.gathered[member].local_shape(rank)) if len(run) > 1 else None
                for row, piece in enumerate([rows] if rows else pieces):
                    first, peers = start + row * width, len(run) if rows else 1
                    if piece.size:
                        copies.append(_Copy(member, piece, slice(first, first + peers * width), peers, columns))
            start += len(run) * width
        return copies

    def start_gather(self, xp: Framework, shards: Shards, why: Why, own: bool = False) -> Handle[Shards]:
        """New shards in the `gathered` layouts, each with storage of its own.

        With `own`, it sends a copy, so that the given ones may be written before the wait.
        """
        shards = [converted(xp, member, self.types.gathered) for member in shards]
        if not self.axes:
            return Handle.done(shards)
        if len(shards) == 1:
            sent = list(map(xp.clone, shards[0])) if own and self.types.gathered == self.types.master else shards[0]
            return start_move(xp, sent, self._gather, why).then(lambda member: [member])
        flat = [xp.concat([xp.reshape(x, (math.prod(x.shape),)) for x in held], 0) for held in zip(*shards)]
        return start_move(xp, flat, self._gather, why).then(functools.partial(self._unpacked, xp))

    def _unpacked(self, xp: Framework, buffers: list[Array]) -> Shards:
        by_rank = []
        for rank, copies, buffer in zip(hosted(self.mesh), self._copies, buffers):
            results = [xp.empty(layout.local_shape(rank), buffer) for layout in self.gathered]
            for copy in copies if xp.needs_copies(buffer, len(copies), buffer) else ():
                copy.unpack(xp, buffer, results[copy.member])
            by_rank.append(results)
        return list(map(list, zip(*by_rank)))

    def differs(self, xp: Framework, member: int, shards: list[Array], gathered: list[Array], why: Why) -> list[Array]:
        """For each of a member's shards that has values, whether its part of the `gathered` ones has others."""
        parts = move(xp, gathered, plan_move(self.gathered[member], self.layouts[member]), why, own=False)
        pairs = zip(parts, converted(xp, shards, self.types.gathered))
        return [xp.differs(part, shard) for part, shard in pairs if all(shard.shape) and xp.has_values(shard)]

    def start_scatter(self, xp: Framework, terms: Shards, why: Why) -> Handle[Shards]:
        """The adjoint of the gather: each rank's part of the sum of `terms` over the axes."""
        master, _, reduced = self.types
        if not self.axes:
            return Handle.done([converted(xp, member, master) for member in terms])
        if len(terms) == 1:
            handle = start_move(xp, converted(xp, terms[0], reduced), self._scatter, why)
            return handle.then(lambda member: [converted(xp, member, master)])
        flat = []
        for copies, held in zip(self._copies, zip(*terms)):
            [like] = converted(xp, [xp.empty((0,), held[0])], reduced)
            flat.append(xp.empty((sum(copy.piece.size for copy in copies),), like))
            for copy in copies if xp.needs_copies(flat[-1], len(copies), flat[-1]) else ():
                copy.pack(xp, held[copy.member], flat[-1])
        return start_move(xp, flat, self._scatter, why).then(functools.partial(self._cut, xp))

    def _cut(self, xp: Framework, totals: list[Array]) -> Shards:
        members: Shards = [[] for _ in self.layouts]
        for rank, flat in zip(hosted(self.mesh), totals):
            start = 0
            for member, layout in zip(members, self.layouts):
                shape = layout.local_shape(rank)
                stop = start + math.prod(shape)
                member.append(xp.reshape(xp.read(flat, (slice(start, stop),)), shape))
                start = stop
        if self.types.reduced == self.types.master:
            return [list(map(xp.clone, member)) for member in members]
        return [converted(xp, member, self.types.master) for member in members]


class _Copy(NamedTuple):
    """The shards of one member on some consecutive peers. The flat buffer has a row for each peer."""

    member: int
    piece: Piece  # of the gathered member. For several peers, it is whole rows of that
    span: slice  # of the buffer, for all members on these peers
    peers: int
    columns: slice

    def unpack(self, xp: Framework, buffer: Array, gathered: Array) -> None:
        if self.peers == 1:
            xp.write(gathered, self.piece.where, self._alone(xp, buffer))
        else:
            target = xp.reshape(xp.read(gathered, self.piece.where[:1]), (self.peers, self.piece.size // self.peers))
            xp.write(target, (), xp.read(self._rows(xp, buffer), (slice(0, self.peers), self.columns)))

    def pack(self, xp: Framework, gathered: Array, buffer: Array) -> None:
        source = xp.read(gathered, self.piece.where)
        if self.peers == 1:
            xp.write(self._alone(xp, buffer), (), source)
        else:
            source = xp.reshape(source, (self.peers, self.piece.size // self.peers))
            xp.write(self._rows(xp, buffer), (slice(0, self.peers), self.columns), source)

    def _alone(self, xp: Framework, buffer: Array) -> Array:
        start = self.span.start + self.columns.start
        return xp.reshape(xp.read(buffer, (slice(start, start + self.piece.size),)), self.piece.shape)

    def _rows(self, xp: Framework, buffer: Array) -> Array:
        width = (self.span.stop - self.span.start) // self.peers
        return xp.reshape(xp.read(buffer, (self.span,)), (self.peers, width))


def _rows_of(pieces: Sequence[Piece], shape: Sequence[int]) -> Piece | None:
    """All of `pieces` as one, if they are whole rows of `shape` that follow each other."""
    rows = [piece.where[0] for piece in pieces if piece.where and piece.shape[1:] == tuple(shape[1:])]
    ends = [(each.start, each.stop) for each in rows if isinstance(each, slice)]
    if len(ends) < len(pieces) or any(first[1] != second[0] for first, second in itertools.pairwise(ends)):
        return None
    return Piece.at((slice(ends[0][0], ends[-1][1]), *pieces[0].where[1:]))


def converted(xp: Framework, shards: list[Array], dtype: DType) -> list[Array]:
    """`shards` in another type, or themselves if they have it."""
    if xp.dtype(shards[0]) == dtype:
        return shards
    return [
        xp.cast(x, dtype)
        if xp.accepts_empty or all(x.shape)
        else xp.from_numpy(np.empty(x.shape, f"u{dtype.itemsize}"), x, dtype)
        for x in shards
    ]


def _place(layout: Layout, gathered: Layout, dim: int, rank: int) -> slice:
    """Where the shard of `rank` lies in the gathered one. See `can_bundle`."""
    held, around = layout.local_indices(dim, rank), gathered.local_indices(dim, rank)
    start = int(around.searchsorted(held[0])) if held.size else 0
    return slice(start, start + held.size)


def can_bundle(layout: Layout, axes: tuple[Axis, ...]) -> bool:
    """Whether `axes` only cut the shards of the gathered tensor into consecutive ranges."""
    gathered = layout.without(axes).splits
    return bool(hosted(layout.mesh)) and all(
        split == whole or (split.is_contiguous and split == whole.subdivided(axes))
        for split, whole in zip(layout.splits, gathered)
    )


@functools.lru_cache(maxsize=1024)
def _bundle(layouts: tuple[Layout, ...], axes: tuple[Axis, ...], types: Types, ranks: tuple[int, ...]) -> Bundle:
    return Bundle(layouts, axes, types)


def bundle_of(layouts: Sequence[Layout], axes: tuple[Axis, ...], types: Types) -> Bundle:
    return _bundle(tuple(layouts), axes, types, tuple(hosted(layouts[0].mesh)))
