"""The step in which each rank receives exactly the elements that it lacks."""

import math

import numpy as np

from hyper_parallel.base import Piece, cached_property
from hyper_parallel.layout import Axis, Layout, clash, count
from hyper_parallel.plan.overlap import are_consecutive, common_piece, overlap_of, shared_pieces
from hyper_parallel.plan.steps import Route, Step


class Exchange(Step):
    """Moves elements between two layouts, on one mesh or on two, that have the same reductions pending.

    A *block* is one distinct source shard, numbered over the source's sharded axes. Its holders differ along the
    replicated axes. Arrays here have an entry for each rank of the target mesh, so that planning for one rank
    takes a few vector operations and a loop over its peers.
    """

    def __init__(self, source: Layout, target: Layout) -> None:
        super().__init__(source, target)
        self._same_mesh = source.mesh == target.mesh
        self._overlaps = list(map(overlap_of, source.splits, target.splits))
        self._wanted_parts = [target.mesh.parts(axes) for axes in target.dim_axes]
        # Each target rank's position in the source mesh, or -1.
        self._origins = (
            np.arange(source.mesh.size())
            if self._same_mesh
            else np.array([source.mesh.position(r) if r in source.mesh else -1 for r in target.rank_list])
        )

    # The search for cheap layouts wants only `incoming` of most steps, so all else waits until it is needed.

    @cached_property
    def group_axes(self) -> tuple[Axis, ...]:
        """Ordered as the source nests them, so that an all-gather delivers the pieces in their final order."""
        if self.elements == 0:
            return ()
        if not self._same_mesh:
            return self.target.mesh.axes
        return self._crossed_axes() + self._rotating_axes

    @cached_property
    def kind(self) -> str:
        return "slice" if self.elements == 0 else self._pattern() if self._same_mesh else "all_to_all"

    @cached_property
    def _replica_axes(self) -> tuple[Axis, ...]:
        return self.source.replicated_axes

    def _held(self, axes: tuple[Axis, ...]) -> np.ndarray:
        """Each target rank's coordinate over some axes of the source mesh."""
        return self.source.mesh.parts(axes)[self._origins]

    @cached_property
    def incoming(self) -> np.ndarray:
        held = (self._origins >= 0).astype(np.int64)
        for overlap, axes, wanted in zip(self._overlaps, self.source.dim_axes, self._wanted_parts):
            held = held * overlap.shared(self._held(axes), wanted)
        return self.target.local_sizes() - held

    def _crossed_axes(self) -> tuple[Axis, ...]:
        """The source's sharded axes along which some rank wants elements from another coordinate than its own."""
        lacking = self.incoming > 0
        crossed = []
        for overlap, axes, wanted in zip(self._overlaps, self.source.dim_axes, self._wanted_parts):
            for i, axis in enumerate(axes):
                coordinates = overlap.sources // count(axes[i + 1 :]) % axis.size
                lowest, highest = np.full(overlap.target_parts, axis.size), np.full(overlap.target_parts, -1)
                np.minimum.at(lowest, overlap.targets, coordinates)
                np.maximum.at(highest, overlap.targets, coordinates)
                own = self._held((axis,))
                if (lacking & ((lowest[wanted] != own) | (highest[wanted] != own))).any():
                    crossed.append(axis)
        return tuple(crossed)

    @cached_property
    def _rotating_axes(self) -> tuple[Axis, ...]:
        """Where a block's receivers crowd into a few replicas, so that asking one's own would leave others idle.

        That happens when the target cuts a sharded dim along an axis that the source replicates. An axis that neither
        layout uses is never crossed, which the stages of a pipeline rely on.
        """
        is_crowded = any(
            count(old) > 1 and any(axis.size > 1 and clash(axis, self._replica_axes) for axis in new)
            for old, new in zip(self.source.dim_axes, self.target.dim_axes)
        )
        return tuple(axis for axis in self._replica_axes if is_crowded and clash(axis, self.target.sharded_axes))

    def _pattern(self) -> str:
        if not any(clash(axis, self.target.sharded_axes) for axis in self.group_axes):
            return "all_gather"  # all ranks of a group want the same elements
        one_to_one = all(
            len(overlap.sources) == len(set(overlap.sources.tolist())) == len(set(overlap.targets.tolist()))
            for overlap in self._overlaps
        )
        return "permute" if one_to_one else "all_to_all"

    def _supplier(self, position: int | np.ndarray, block: int | np.ndarray) -> np.ndarray:
        """What the replica from which target `position` gets `block` adds to the block's first position."""
        mesh = self.source.mesh
        replicas = np.array(mesh.offsets(self._replica_axes))
        if not self._same_mesh:
            return replicas[position % len(replicas)]
        offset = replicas[mesh.parts(self._replica_axes)[position]]
        if axes := self._rotating_axes:
            ring, own = np.array(mesh.offsets(axes)), mesh.parts(axes)[position]
            turned = (own + mesh.parts(self.source.sharded_axes)[position] - block) % len(ring)
            offset = offset + ring[turned] - ring[own]
        pending = self.source.pending_axes  # terms of a pending reduction travel apart
        return offset + np.array(mesh.offsets(pending))[mesh.parts(pending)[position]]

    def _route(self, rank: int) -> Route:
        source, target = self.source, self.target
        holds, wants = rank in source.mesh, rank in target.mesh
        shape = target.local_shape(rank) if wants else (0,)
        kept = common_piece(source, rank, target, rank) if holds and wants else None
        if self.kind == "slice":
            return Route((rank,), shape, kept, {}, {})
        group = source.mesh.group(self.group_axes, rank) if self._same_mesh else self.ranks
        receives = self._receives(rank) if wants else {}
        if self.kind == "all_gather" and kept is not None:
            sends, receives[rank], kept = {rank: kept[0]}, kept[1], None
        else:
            sends = self._sends(rank) if holds else {}
        sends = {peer: sends[peer] for peer in group if peer in sends}
        receives = {peer: receives[peer] for peer in group if peer in receives}
        sends_in_order = holds and are_consecutive(list(sends.values()), source.local_shape(rank))
        return Route(group, shape, kept, sends, receives, sends_in_order, are_consecutive([*receives.values()], shape))

    def _receives(self, rank: int) -> dict[int, Piece]:
        source, position = self.source, self.target.mesh.position(rank)
        blocks = np.zeros(1, np.int64)
        for overlap, axes, wanted in zip(self._overlaps, source.dim_axes, self._wanted_parts):
            blocks = np.add.outer(blocks * count(axes), overlap.sources[overlap.targets == wanted[position]]).ravel()
        if rank in source.mesh:
            blocks = blocks[blocks != source.mesh.part(source.sharded_axes, rank)]
        senders = np.array(source.mesh.offsets(source.sharded_axes))[blocks] + self._supplier(position, blocks)
        return shared_pieces(self.target, rank, source, senders)

    def _sends(self, rank: int) -> dict[int, Piece]:
        source, mesh = self.source, self.source.mesh
        block, parts = mesh.part(source.sharded_axes, rank), [mesh.part(axes, rank) for axes in source.dim_axes]
        suppliers = self._supplier(np.arange(len(self._origins)), block)
        asking = math.prod(
            (
                overlap.shared(part, wanted) > 0
                for overlap, part, wanted in zip(self._overlaps, parts, self._wanted_parts)
            ),
            start=suppliers + mesh.offsets(source.sharded_axes)[block] == mesh.position(rank),
        )
        positions = np.flatnonzero(asking & ((self._origins < 0) | (self._held(source.sharded_axes) != block)))
        return shared_pieces(source, rank, self.target, positions)
