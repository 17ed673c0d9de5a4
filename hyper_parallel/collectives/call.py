"""The arguments of a call to `hp.collectives`, checked and put in terms of groups and flat buffers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hyper_parallel.base import Array, Framework, LayoutError, framework_of
from hyper_parallel.collectives.groups import Group, Groups
from hyper_parallel.layout import (
    NAMED,
    DeviceMesh,
    Layout,
    Split,
    acting_rank,
    converted,
    count,
    current_rank,
    whole_numbers,
)
from hyper_parallel.tensor import Why, hosted, is_dtensor, outside_mesh
from hyper_parallel.tensor.communicate import share_numbers
from hyper_parallel.tensor.metadata import Metadata, sent_by, share_metadata, stand_in
from hyper_parallel.transport.base import parts_of, spans

Axes = str | int | Sequence[str | int] | None
Shape = tuple[int, ...]

PerRank: TypeAlias = Array | Sequence[Array]
"""This rank's plain tensor, or a list with one for each simulated rank."""


class CollectiveCall:
    """One call. `values` has a tensor, or None, for each hosted rank."""

    def __init__(self, name: str, x: PerRank, mesh: DeviceMesh | Layout, axis: Axes) -> None:
        if acting_rank.get() is not None:
            raise LayoutError(
                f"{name} is a collective, but was called inside a kernel or hp.custom_shard, where ranks work alone. "
                "Call it before or after that function, or declare the function's output as pending."
            )
        self._name, mesh = name, converted(mesh)
        self._mesh = (mesh if isinstance(mesh, Layout) else Layout.from_device_mesh(mesh)).mesh
        self._axes = self._mesh.axes if axis is None else self._mesh.axes_named(axis)
        self._ranks, self._listed = hosted(self._mesh), isinstance(x, (list, tuple))
        self.values: list[Array] = list(x) if self._listed else [x]
        if not self._ranks:
            raise outside_mesh(name, self._mesh)
        if any(map(is_dtensor, self.values)):
            raise TypeError(f"{name} needs plain tensors, but got a DTensor. Call its redistribute or to_local.")
        if len(self.values) != len(self._ranks):
            remedy = "Pass this rank's tensor alone."
            if current_rank() is None:
                remedy = "Pass a list with one for each simulated rank, in the order of rank_list."
            raise LayoutError(
                f"This process hosts {len(self._ranks)} ranks of {self._mesh}, but {name} got {len(self.values)} "
                f"tensors. {remedy}"
            )

    # The three ways in which a group's shapes can relate

    def alike(self) -> tuple[Groups, dict[Group, Shape]]:
        """Each hosted group's one shape. Nothing is communicated, so only hosted ranks can be compared."""
        metadata = dict(zip(self._ranks, map(Metadata.of, self.values)))
        groups = self._groups(metadata)
        shapes = {group: metadata[group[i]].shape for group, i in groups.members()}
        for group, i in groups.members():
            self._check_shape(group[i], metadata[group[i]].shape, shapes[group], "another rank of its group")
        return groups, shapes

    def joinable(self, dim: int, sizes: Sequence[int] | None) -> tuple[Groups, dict[Group, list[Shape]]]:
        """The shapes of each group's members, which differ along `dim` alone."""
        known = dict(zip(self._ranks, map(Metadata.of, self.values)))
        if sizes is None:
            known = {rank: held for rank, held in share_metadata(self._mesh, self.values, self._name).items() if held}
        groups, shapes = self._groups(known), {}
        for held in known.values():
            self._check_dim(dim, held.shape)
        for group in self._groups_of(known):
            first = next(known[rank].shape for rank in group if rank in known)
            lengths = [known[rank].shape[dim] for rank in group] if sizes is None else self._checked_sizes(sizes)
            shapes[group] = [resized(first, dim, length) for length in lengths]
            for rank, shape in zip(group, shapes[group]):
                if rank in known:
                    self._check_shape(rank, known[rank].shape, shape, f"joining along dim {dim}")
        return groups, shapes

    def rooted(self, root: int) -> tuple[Groups, dict[Group, Shape]]:
        """The shape at each group's root. The other ranks' values become empty tensors of its type."""
        self.check_root(root)
        metadata = share_metadata(self._mesh, self.values, self._name)
        sent = {group: sent_by(group[root], group, metadata, self._name) for group in self._groups_of(metadata)}
        groups = self._groups({group[root]: held for group, held in sent.items()})
        self.values = [
            groups.xp.to_device(value, self._mesh.device_type)
            if i == root
            else stand_in(sent[group], value, self._mesh.device_type)
            for (group, i), value in zip(groups.members(), self.values)
        ]
        return groups, {group: held.shape for group, held in sent.items()}

    def _groups_of(self, ranks: Mapping[int, object]) -> list[Group]:
        one_of_each = {self._mesh.part(self._mesh.other_axes(self._axes), rank): rank for rank in ranks}
        return [self._mesh.group(self._axes, rank) for rank in one_of_each.values()]

    def _groups(self, metadata: dict[int, Metadata]) -> Groups:
        (first, expected), *others = metadata.items()
        for rank, held in others:
            if held[:3] != expected[:3]:
                raise LayoutError(
                    f"{self._name} got {expected} on rank {first}, but {held} on rank {rank}. Give all ranks tensors "
                    "of one type, of which all or none need a gradient."
                )
        return Groups(expected.xp, self._mesh, self._axes, Why(self._name, f"{self._name} was called", asked=True))

    # Other arguments

    def engine_reduction(self, op: str) -> str:
        """What the engine does for `op`."""
        if op not in NAMED:
            raise LayoutError(f"{self._name} got the unknown reduction {op!r}. Use one of {NAMED}.")
        dtype = Metadata.of(self.values[0]).dtype
        if (op == "avg" and not dtype.is_inexact) or (op in ("max", "min") and dtype.kind == "c"):
            raise LayoutError(f"{self._name} cannot take the {op} of {dtype} tensors. Cast them to a float type first.")
        return "sum" if op == "avg" else op

    def check_root(self, root: int) -> None:
        size = count(self._axes)
        if root not in range(size) or not hasattr(root, "__index__"):
            raise LayoutError(
                f"{self._name} got root={root!r}, but a root is a place within each group of {size} ranks. "
                f"Use a number from 0 to {size - 1}."
            )

    def parts(self, shape: Shape, dim: int, sizes: Sequence[int] | None) -> list[Shape]:
        """The shape of each member's part of a tensor that is cut along `dim`."""
        self._check_dim(dim, shape)
        lengths = (
            Split.chunked(shape[dim], self._axes).lengths().tolist() if sizes is None else self._checked_sizes(sizes)
        )
        if sum(lengths) != shape[dim]:
            raise LayoutError(
                f"{self._name} got sizes={sizes}, which add up to {sum(lengths)}, but dim {dim} has {shape[dim]}. "
                "Make them agree."
            )
        return [resized(shape, dim, length) for length in lengths]

    def sizes_by_rank(self, sizes: Sequence[Any] | None) -> dict[int, Sequence[int]]:
        """Every rank's `sizes`, from those of all hosted ranks or a list with those of each."""
        if sizes is None:
            return {}
        is_nested = self._listed and isinstance(sizes, Iterable) and all(np.ndim(each) == 1 for each in sizes)
        rows = list(map(self._checked_sizes, sizes if is_nested else [sizes] * len(self._ranks)))
        if len(rows) != len(self._ranks):
            raise LayoutError(f"{self._name} needs sizes for each of {len(self._ranks)} ranks, but got {len(rows)}.")
        why = Why(self._name, "ranks share their sizes", asked=True)
        return dict(zip(self._mesh.rank_list, share_numbers(self._mesh, rows, why).tolist()))

    def check_joinable(self, parts: Mapping[Group, list[list[Shape]]], dim: int) -> None:
        """Raise unless the parts that each member gets, one from each row, differ along `dim` alone."""
        for group, rows in parts.items():
            for receiver, column in zip(group, zip(*rows)):
                if len({resized(shape, dim, 0) for shape in column}) > 1:
                    raise LayoutError(
                        f"{self._name} would give rank {receiver} parts of shapes {column}, which cannot be joined "
                        f"along dim {dim}. Give all ranks the same sizes, or split and join along one dim."
                    )

    def _checked_sizes(self, sizes: Sequence[int]) -> Shape:
        lengths = whole_numbers(sizes, f"The sizes of {self._name}", 0)
        if len(lengths) != count(self._axes):
            raise LayoutError(f"{self._name} needs a size for each of {count(self._axes)} ranks, but got {lengths}.")
        return lengths

    def _check_dim(self, dim: int, shape: Shape) -> None:
        if dim not in range(-len(shape), len(shape)):
            raise LayoutError(f"{self._name} got dim={dim!r} for a tensor of shape {shape}. Name one of its dims.")

    def _check_shape(self, rank: int, shape: Shape, expected: Shape, source: str) -> None:
        if shape != expected:
            raise LayoutError(
                f"{self._name}: rank {rank} has a tensor of shape {shape}, but {source} calls for {expected}. "
                "Make the shapes agree."
            )

    # Values in and out

    def flats(self, xp: Framework) -> list[Array]:
        return [_flat(xp, value) for value in self.values]

    def result(self, values: list[Array], op: str | None = None) -> PerRank:
        if op == "avg":
            values = [framework_of(value).divide(value, count(self._axes)) for value in values]
        return values if self._listed else values[0]


def resized(shape: Shape, dim: int, length: int) -> Shape:
    sizes = list(shape)
    sizes[dim] = length
    return tuple(sizes)


def cut(xp: Framework, x: Array, parts: list[Shape], dim: int) -> Array:
    """The parts of `x` along `dim`, end to end in a flat buffer."""
    dim %= len(x.shape)
    if _lie_in_order(parts, dim):
        return _flat(xp, x)
    outer = [slice(0, size) for size in x.shape[:dim]]
    return xp.concat([_flat(xp, xp.read(x, (*outer, span))) for span in spans(part[dim] for part in parts)], 0)


def joined(xp: Framework, flat: Array, parts: list[Shape], dim: int) -> Array:
    """The opposite of `cut`."""
    dim %= len(parts[0])
    if _lie_in_order(parts, dim):
        return xp.reshape(flat, resized(parts[0], dim, sum(part[dim] for part in parts)))
    return xp.concat(list(map(xp.reshape, parts_of(xp, flat, map(math.prod, parts)), parts)), dim)


def _lie_in_order(parts: list[Shape], dim: int) -> bool:
    """Whether the parts, end to end, already are the whole tensor in row-major order."""
    return math.prod(parts[0][:dim]) == 1 or sum(math.prod(part) > 0 for part in parts) <= 1


def _flat(xp: Framework, x: Array) -> Array:
    return xp.reshape(x, (math.prod(x.shape),))
