"""A grid of ranks with named axes."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from hyper_parallel.base import LayoutError
from hyper_parallel.layout.acting import current_rank
from hyper_parallel.layout.axis import Axis

_Position = TypeVar("_Position", int, np.ndarray)

_DEVICE_TYPES = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "npu": "npu", "ascend": "npu"}


class DeviceMesh:
    """Ranks arranged in a grid, in the row-major order of `rank_list`. A mesh is a value and starts nothing."""

    def __init__(
        self,
        mesh_shape: Sequence[int],
        mesh_dim_names: Sequence[str],
        rank_list: Sequence[int] | None = None,
        device_type: str = "cpu",
        *,
        _root: "DeviceMesh | None" = None,
    ) -> None:
        self.mesh_shape = _checked_shape(mesh_shape)
        self.mesh_dim_names = _checked_names(mesh_dim_names, self.mesh_shape)
        self.rank_list = _checked_ranks(rank_list, self.mesh_shape)
        if str(device_type).lower() not in _DEVICE_TYPES:
            raise LayoutError(f'Unknown device type {device_type!r}. Use "cpu", "cuda" ("GPU") or "npu" ("Ascend").')
        self.device_type = _DEVICE_TYPES[device_type.lower()]
        self.root = _root or self  # the mesh that a sub-mesh was cut from
        self.axes = tuple(Axis(name, size, 1, size) for name, size in zip(self.mesh_dim_names, self.mesh_shape))
        self._strides = {name: math.prod(self.mesh_shape[i + 1 :]) for i, name in enumerate(self.mesh_dim_names)}
        self._positions = {rank: position for position, rank in enumerate(self.rank_list)}
        self._parts: dict[tuple[Axis, ...], np.ndarray] = {}
        self._key = (self.mesh_shape, self.mesh_dim_names, self.rank_list, self.device_type, _root)
        self._hash = hash(self._key)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mesh_shape

    @property
    def ndim(self) -> int:
        return len(self.mesh_shape)

    def size(self, axis: str | int | None = None) -> int:
        """The number of ranks along `axis`, or in the whole mesh."""
        return len(self.rank_list) if axis is None else self.axis(axis).size

    def get_local_rank(self, axis: str | int | None = None, rank: int | None = None) -> int:
        """The coordinate of `rank` (by default, the rank that is running) along an axis, by name or number."""
        if axis is None and self.ndim > 1:
            raise LayoutError(f"get_local_rank needs an axis on {self}. Pass one of {self.mesh_dim_names}.")
        return self.part((self.axis(axis or 0),), rank)

    def get_coordinate(self, rank: int | None = None) -> tuple[int, ...]:
        """The coordinates of `rank` along all axes."""
        return tuple(self.part((axis,), rank) for axis in self.axes)

    def __getitem__(self, axes: str | Sequence[str]) -> "DeviceMesh":
        """The sub-mesh along `axes` through this process's rank. A simulation takes the one through its first rank."""
        chosen = self.axes_named(axes)
        if chosen == self.axes:
            return self
        rank = current_rank()
        ranks = self.group(chosen, rank if rank in self._positions else self.rank_list[0])
        shape, names = [axis.size for axis in chosen], [axis.name for axis in chosen]
        return DeviceMesh(shape, names, ranks, self.device_type, _root=self.root)

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    # Axes

    def axis(self, axis: str | int) -> Axis:
        """The axis with this name, or this number counted from the left."""
        if isinstance(axis, str) and axis in self._strides:
            return self.axes[self.mesh_dim_names.index(axis)]
        if isinstance(axis, (int, np.integer)) and -self.ndim <= axis < self.ndim:
            return self.axes[axis]
        raise LayoutError(f"{self} has no axis {axis!r}. Use one of {self.mesh_dim_names}.")

    def axes_named(self, axes: str | int | Sequence[str | int]) -> tuple[Axis, ...]:
        """One axis or several, each named at most once."""
        chosen = tuple(self.axis(axis) for axis in (axes if isinstance(axes, (tuple, list)) else (axes,)))
        if len(set(chosen)) < len(chosen):
            raise LayoutError(f"The axes {axes} name one axis twice. Name each at most once.")
        return chosen

    def ordered(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """`axes` from major to minor, in the mesh's own order."""
        return tuple(sorted(axes, key=lambda axis: (self.mesh_dim_names.index(axis.name), -axis.stride)))

    def other_axes(self, used: Iterable[Axis]) -> tuple[Axis, ...]:
        """The axes and sub-axes that `used` leaves free."""
        return _left_free(self.axes, tuple(used))

    # Coordinates. A position is an index into `rank_list`; a part is a row-major coordinate over some axes.

    def position(self, rank: int | None = None) -> int:
        """Where `rank` (by default, the rank that is running) stands in `rank_list`."""
        if rank is None:
            rank = current_rank()
        if rank is None and len(self.rank_list) == 1:
            return 0
        if rank is None:
            raise LayoutError(
                f"This process simulates all ranks of {self}, so there is no one local rank. "
                f"Say which you mean, as in rank={self.rank_list[0]}."
            )
        if rank not in self._positions:
            raise LayoutError(f"Rank {rank} is not in {self}, whose ranks are {_abridged(self.rank_list)}.")
        return self._positions[rank]

    def part(self, axes: Sequence[Axis], rank: int | None = None) -> int:
        """The coordinate of `rank` over `axes`, the first axis being major."""
        return self._part_at(axes, self.position(rank), 0)

    def parts(self, axes: Sequence[Axis]) -> np.ndarray:
        """`part` for every position."""
        axes = tuple(axes)
        if axes not in self._parts:
            positions = np.arange(len(self.rank_list))
            self._parts[axes] = self._part_at(axes, positions, np.zeros_like(positions))
            self._parts[axes].flags.writeable = False
        return self._parts[axes]

    def _part_at(self, axes: Sequence[Axis], position: _Position, part: _Position) -> _Position:
        for name, size, stride, _ in axes:
            part = part * size + position // (self._strides[name] * stride) % size
        return part

    def offsets(self, axes: Sequence[Axis]) -> list[int]:
        """For each part over `axes`, what it adds to a position."""
        offsets = [0]
        for name, size, stride, _ in axes:
            step = self._strides[name] * stride
            offsets = [offset + i * step for offset in offsets for i in range(size)]
        return offsets

    def group(self, axes: Sequence[Axis], rank: int | None = None) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in the order of their parts."""
        offsets = self.offsets(axes)
        first = self.position(rank) - offsets[self.part(axes, rank)]
        return tuple(self.rank_list[first + offset] for offset in offsets)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DeviceMesh) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, self._key  # string hashes differ between processes, so `_hash` must not travel

    def __repr__(self) -> str:
        items = [f"{name}={size}" for name, size in zip(self.mesh_dim_names, self.mesh_shape)]
        if self.rank_list != tuple(range(len(self.rank_list))):
            items.append(f"ranks={_abridged(self.rank_list)}")
        if self.device_type != "cpu":
            items.append(f"device={self.device_type}")
        return f"DeviceMesh({', '.join(items)})"


@functools.lru_cache(maxsize=4096)
def _left_free(axes: tuple[Axis, ...], taken: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(rest for axis in axes for rest in axis.minus(taken))


def _rebuilt(
    shape: Sequence[int], names: Sequence[str], ranks: Sequence[int], device_type: str, root: DeviceMesh | None
) -> DeviceMesh:
    return DeviceMesh(shape, names, ranks, device_type, _root=root)


def _abridged(ranks: tuple[int, ...]) -> str:
    return str(ranks) if len(ranks) <= 16 else f"({', '.join(map(str, ranks[:8]))}, ..., {ranks[-1]})"


def whole_numbers(values: Any, what: str, minimum: int) -> tuple[int, ...]:
    """`values` as a tuple of ints, none below `minimum`."""
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise LayoutError(f"{what} must be a sequence of whole numbers, such as (2, 4), but is {values!r}.") from None
    if numbers and min(numbers) < minimum:
        raise LayoutError(f"{what} must hold numbers of at least {minimum}, but is {numbers}.")
    return numbers


def _checked_shape(mesh_shape: Sequence[int]) -> tuple[int, ...]:
    shape = whole_numbers(mesh_shape, "A mesh shape", 1)
    if not shape:
        raise LayoutError("A mesh needs at least one axis, but its shape is (). Use (1,) for a single rank.")
    return shape


def _checked_names(names: Sequence[str], shape: tuple[int, ...]) -> tuple[str, ...]:
    if not isinstance(names, (tuple, list)) or len(names) != len(shape):
        raise LayoutError(f"A mesh of shape {shape} needs a tuple of {len(shape)} axis names, but got {names!r}.")
    for name in names:
        if not isinstance(name, str) or name in ("", "None"):
            raise LayoutError(f'{name!r} cannot name a mesh axis. Use a non-empty string other than "None".')
        if names.count(name) > 1:
            raise LayoutError(f"The axis name {name!r} is repeated in {tuple(names)}. Give each axis its own name.")
    return tuple(names)


def _checked_ranks(rank_list: Sequence[int] | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    size = math.prod(shape)
    if rank_list is None:
        return tuple(range(size))
    ranks = whole_numbers(rank_list, "rank_list", 0)
    if len(ranks) != size:
        raise LayoutError(f"A mesh of shape {shape} needs {size} ranks, but rank_list has {len(ranks)}.")
    [(commonest, times)] = Counter(ranks).most_common(1)
    if times > 1:
        raise LayoutError(f"Rank {commonest} is repeated in rank_list {_abridged(ranks)}. List each rank once.")
    return ranks
