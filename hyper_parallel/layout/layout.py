"""How a tensor lies on a mesh."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import InternTable, LayoutError, cached_property
from hyper_parallel.base.tree import JsonObject
from hyper_parallel.layout.axis import Axis, clash, first_clash, joined, names
from hyper_parallel.layout.entries import (
    WHOLE,
    Blocked,
    Entry,
    WrittenEntry,
    canonical_entry,
    entry_axes,
    entry_of,
    resolve,
)
from hyper_parallel.layout.mesh import DeviceMesh, whole_numbers
from hyper_parallel.layout.placements import Partial, Placement, Replicate, Shard
from hyper_parallel.layout.reductions import canonical_reduction, commute
from hyper_parallel.layout.split import Split

Pending = tuple[tuple[Axis, str], ...]
"""The reductions still to be done, as (axis, reduction) pairs in mesh order."""

_interned: InternTable["Layout"] = InternTable()


class Layout:
    """A mesh, how each tensor dim is split over it, and the reductions pending along its other axes.

    ``Layout((2, 2), ("dp", "tp"))`` names a mesh, and calling it with an entry for each dim gives a tensor's layout.
    A layout on a tensor also carries the global `shape`. Layouts are values: they compare and hash by content.
    """

    mesh: DeviceMesh
    pending: Pending
    _splits: tuple[Split, ...] | None  # known once there is a shape
    _entries: tuple[Entry, ...] | None  # as the user wrote them, until there is a shape
    _hash: int | None = None  # set on first use, after which the layout must not change

    def __init__(
        self, mesh_shape: Sequence[int], alias_name: Sequence[str], rank_list: Sequence[int] | None = None
    ) -> None:
        self.mesh = DeviceMesh(mesh_shape, alias_name, rank_list)
        self.pending, self._splits, self._entries = (), None, None

    @classmethod
    def from_device_mesh(cls, mesh: DeviceMesh) -> "Layout":
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"Expected a mesh from hp.init_device_mesh or layout.mesh, but got {type(mesh).__name__}.")
        return cls._new(mesh, None, None, ())

    @classmethod
    def of(cls, mesh: DeviceMesh, splits: Iterable[Split], pending: Iterable[tuple[Axis, str]] = ()) -> "Layout":
        """The layout with these splits, which fix its shape."""
        return cls._new(mesh, tuple(splits), None, pending)

    @classmethod
    def replicated(cls, mesh: DeviceMesh, shape: Iterable[int]) -> "Layout":
        return cls.of(mesh, map(Split.whole, shape))

    @classmethod
    def from_placements(cls, mesh: DeviceMesh, placements: Sequence[Placement], ndim: int) -> "Layout":
        """The layout that DTensor's `placements` give a tensor of `ndim` dims."""
        base = cls.from_device_mesh(mesh)
        listed = isinstance(placements, (tuple, list)) and all(isinstance(p, Placement) for p in placements)
        if not listed or len(placements) != mesh.ndim:
            raise LayoutError(
                f"{mesh} needs a list of {mesh.ndim} placements (hp.Shard, hp.Replicate or hp.Partial), one for "
                f"each axis, but got {placements!r}."
            )
        shards = {name: p for name, p in zip(mesh.mesh_dim_names, placements) if isinstance(p, Shard)}
        entries: list[Any] = [()] * ndim
        for name, shard in shards.items():
            if not -ndim <= shard.dim < ndim:
                raise LayoutError(f"{shard} is out of range for a tensor of {ndim} dims. Name one of its dims.")
            entries[shard.dim] += (name,)
        for shard in shards.values():
            for dim, entry in shard._entries:
                if dim < ndim and all(shards.get(axis.name, Shard(0))._entries for axis in entry_axes(entry, mesh)):
                    entries[dim] = entry
        pending = [(axis, p.reduce_op) for axis, p in zip(mesh.axes, placements) if isinstance(p, Partial)]
        return base(*entries).with_pending(pending)

    @classmethod
    def _new(
        cls,
        mesh: DeviceMesh,
        splits: tuple[Split, ...] | None,
        entries: tuple[Entry, ...] | None,
        pending: Iterable[tuple[Axis, str]],
    ) -> "Layout":
        layout = object.__new__(cls)
        layout.mesh, layout._splits, layout._entries, layout.pending = mesh, splits, entries, ()
        if splits is None and entries is None:
            if pending:
                raise layout._no_entries()
            return layout
        repeated = first_clash(layout.sharded_axes)
        if repeated:
            raise LayoutError(f"Axis {repeated.name!r} splits more than one dim of {layout}. Use each axis once.")
        if pending:
            layout.pending = layout._checked_pending(list(pending))
        return layout

    def __call__(self, *entries: WrittenEntry) -> "Layout":
        """A layout on this mesh. An entry is "None", an axis, a tuple of axes (major first) or `Blocked`."""
        return self._new(self.mesh, None, tuple(canonical_entry(entry, self.mesh) for entry in entries), ())

    # The mesh

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return self.mesh.mesh_shape

    @property
    def alias_name(self) -> tuple[str, ...]:
        return self.mesh.mesh_dim_names

    @property
    def rank_list(self) -> tuple[int, ...]:
        return self.mesh.rank_list

    # The dims

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        """The global shape, which every layout on a tensor has."""
        return None if self._splits is None else tuple(split.size for split in self._splits)

    @property
    def ndim(self) -> int:
        return len(self.dim_axes)

    @property
    def splits(self) -> tuple[Split, ...]:
        if self._splits is None:
            raise LayoutError(f"{self!r} has no shape, so its shards are not known. Call with_shape(shape) first.")
        return self._splits

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """`shape`, for code that cannot do without one."""
        return tuple(split.size for split in self.splits)

    @cached_property
    def alias_tensor_map(self) -> tuple[Entry, ...]:
        """An entry for each dim, such that ``layout(*alias_tensor_map)`` splits the dims in the same way."""
        if self._splits is not None:
            return tuple(map(entry_of, self._splits))
        if self._entries is None:
            raise self._no_entries()
        return self._entries

    @property
    def tensor_map(self) -> tuple[int | tuple[int, ...], ...]:
        """Each dim's mesh axes, numbered from the right as MindSpore does, with -1 for a whole dim."""
        from_right = self.alias_name[::-1]
        numbers = [tuple(map(from_right.index, names(axes))) for axes in self.dim_axes]
        return tuple(-1 if not axes else axes[0] if len(axes) == 1 else axes for axes in numbers)

    @cached_property
    def dim_axes(self) -> tuple[tuple[Axis, ...], ...]:
        if self._splits is not None:
            return tuple(split.axes for split in self._splits)
        return tuple(entry_axes(entry, self.mesh) for entry in self.alias_tensor_map)

    @cached_property
    def sharded_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axes in self.dim_axes for axis in axes)

    @property
    def replicated_axes(self) -> tuple[Axis, ...]:
        return self.mesh.other_axes(self.sharded_axes + self.pending_axes)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The layout in DTensor's spelling."""
        unusual = [
            (dim, entry)
            for dim, (entry, axes) in enumerate(zip(self.alias_tensor_map, self.dim_axes))
            if isinstance(entry, Blocked) or axes != self.mesh.ordered(axes)
        ]
        placements: list[Placement] = []
        for name, reduction in zip(self.alias_name, self.partial):
            dims = [dim for dim, axes in enumerate(self.dim_axes) if name in names(axes)]
            if dims and reduction:
                raise LayoutError(f"Placements cannot say that {self} is both split and pending along {name!r}.")
            if dims:
                placements.append(Shard(dims[0], _entries=tuple(item for item in unusual if item[0] in dims)))
            else:
                placements.append(Partial(reduction) if reduction else Replicate())
        return tuple(placements)

    def with_shape(self, shape: Sequence[int]) -> "Layout":
        """This layout for a tensor of `shape`."""
        sizes = whole_numbers(shape, "A shape", 0)
        if len(sizes) != self.ndim:
            raise LayoutError(
                f"{self!r} has entries for {self.ndim} dims, but the shape {sizes} has {len(sizes)}. "
                f'Give one entry for each dim, with "None" for a whole one.'
            )
        if sizes == self.shape:
            return self.with_pending(self.pending)
        return self.with_splits(resolve(entry, size, self.mesh) for entry, size in zip(self.alias_tensor_map, sizes))

    def with_splits(self, splits: Iterable[Split]) -> "Layout":
        """Other dims, with the same pending reductions."""
        return self.of(self.mesh, splits, self.pending)

    def with_dims(self, changes: Mapping[int, Split]) -> "Layout":
        return self.with_splits(changes.get(dim, split) for dim, split in enumerate(self.splits))

    def without(self, axes: Sequence[Axis]) -> "Layout":
        """The layout with `axes` replicated: unsharded or settled."""
        pending = [item for item in self.pending if not clash(item[0], axes)]
        return self.of(self.mesh, (split.without(axes) for split in self.splits), pending)

    # What a rank holds. Without `rank`, these speak of the rank that is running.

    def part(self, dim: int, rank: int | None = None) -> int:
        return self.mesh.part(self.dim_axes[dim], rank)

    def local_shape(self, rank: int | None = None) -> tuple[int, ...]:
        return tuple(split.length(self.mesh.part(split.axes, rank)) for split in self.splits)

    def local_indices(self, dim: int, rank: int | None = None) -> np.ndarray:
        """The global indices along `dim` that `rank` holds, in the order of its shard."""
        return self.splits[dim].indices(self.part(dim, rank))

    def local_sizes(self) -> np.ndarray:
        """How many elements each rank holds, in the order of `rank_list`."""
        ones = np.ones(self.mesh.size(), np.int64)
        return math.prod((split.lengths()[self.mesh.parts(split.axes)] for split in self.splits), start=ones)

    # Pending reductions

    @property
    def partial(self) -> tuple[str | None, ...]:
        """For each mesh axis from left to right, the reduction pending along it, or None."""
        by_name = {axis.name: reduction for axis, reduction in self.pending}
        return tuple(by_name.get(name) for name in self.alias_name)

    @property
    def pending_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis, _ in self.pending)

    def is_partial(self) -> bool:
        return bool(self.pending)

    def with_pending(self, pending: Iterable[tuple[Axis, str]]) -> "Layout":
        pending = tuple(pending)
        if self._hash is not None and pending == self.pending:  # one in use can no longer be changed in place
            return self
        return self._new(self.mesh, self._splits, self._entries, pending)

    def with_partial(self, axis: str | int | Sequence[str], op: str | None = "sum") -> "Layout":
        """This layout with `op` pending along `axis` (or several axes), or with nothing pending there for None."""
        axes = self.mesh.axes_named(axis)
        kept = [item for item in self.pending if not clash(item[0], axes)]
        added = [] if op is None else [(each, canonical_reduction(op)) for each in axes]
        return self._new(self.mesh, self._splits, self._entries, (*kept, *added))

    def set_partial_by_dev_axis(self, axis: str | int, op: str | None) -> None:
        """`with_partial` in place, for a layout fresh from a call."""
        if self._hash is not None:
            raise LayoutError(
                f"{self!r} is already in use, and tensors or caches may share it. "
                f"Use layout.with_partial({axis!r}, {op!r}), which returns a new layout."
            )
        self.pending = self.with_partial(axis, op).pending

    def _checked_pending(self, pending: list[tuple[Axis, str]]) -> Pending:
        axes = [axis for axis, _ in pending]
        repeated = first_clash([*self.sharded_axes, *axes])
        if repeated:
            raise LayoutError(
                f"Axis {repeated.name!r} is already taken in {self}, so a reduction cannot be pending along it. "
                "Use another axis."
            )
        reductions = dict(pending)
        if not commute(reductions.values()):
            raise LayoutError(
                f"{' and '.join(sorted(set(reductions.values())))} cannot be pending together, because their order "
                "matters. Settle one of them first."
            )
        ordered = self.mesh.ordered(axes)
        merged = {
            axis: reduction
            for reduction in set(reductions.values())
            for axis in joined(each for each in ordered if reductions[each] == reduction)
        }
        return tuple((axis, merged[axis]) for axis in self.mesh.ordered(merged))

    # The layout as a value

    def to_dict(self) -> JsonObject:
        described = self._splits is not None or self._entries is not None
        return {
            "mesh_shape": self.mesh_shape,
            "alias_name": self.alias_name,
            "rank_list": self.rank_list,
            "tensor_map": self.tensor_map if described else None,
            "alias_tensor_map": self.alias_tensor_map if described else None,
            "partial": self.partial,
            "shape": self.shape,
        }

    def interned(self) -> "Layout":
        """The one object that stands for all equal layouts in use."""
        hash(self)
        return _interned.intern(self._key(), self)

    def _key(self) -> tuple[Hashable, ...]:
        return self.mesh, self._splits, self._entries, self.pending

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key() == other._key())

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self._key())
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Layout._new, self._key()

    def _no_entries(self) -> LayoutError:
        example = f'layout("{self.alias_name[0]}", "{WHOLE}")'
        return LayoutError(f"{self!r} only names a mesh. Call it with an entry for each tensor dim, as in {example}.")

    def __str__(self) -> str:
        """``[8@dp, 3]`` for 8 rows split over dp, followed by any pending reduction."""
        return self._text if self._hash is not None else self._spelled()

    @cached_property
    def _text(self) -> str:
        """Every move puts its layouts into a reason, so those in use keep their text."""
        return self._spelled()

    def _spelled(self) -> str:
        if self._splits is None and self._entries is None:
            return repr(self)
        text = f"[{', '.join(map(str, self._splits or self._entries or ()))}]"
        pending = ", ".join(f"{reduction} over {axis}" for axis, reduction in self.pending)
        return f"{text} (pending {pending})" if pending else text

    def __repr__(self) -> str:
        bare = self._splits is None and self._entries is None
        return f"Layout({self.mesh})" if bare else f"Layout({self} on {self.mesh})"
