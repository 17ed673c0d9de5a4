"""The layout that a model's tensor keeps when its data is replaced, even by data of another shape."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from hyper_parallel.base import LayoutError
from hyper_parallel.layout import Blocked, Layout, Split, clash, resolve
from hyper_parallel.tensor.storage import storage_of

if TYPE_CHECKING:
    from hyper_parallel.tensor.dtensor import DTensor, Operand

Block = tuple[tuple[str, ...], int, int, tuple[int, ...] | None]
"""The arguments of a `Blocked`, as plain values that `torch.load` accepts."""

Region = tuple[int, tuple[int, ...]]
"""The offset and strides, in elements, that a tensor had in the memory that it shared on one device."""


class Planned(NamedTuple):
    """What a plan said of one tensor."""

    layout: Layout
    name: str = "this parameter"
    blocks: tuple[Block | None, ...] = ()  # for each dim, since a layout with a shape has forgotten groups and units
    model: int | None = None  # the same for all tensors that were sharded together

    def layout_for(self, shape: Sequence[int]) -> Layout:
        layout, shape = self.layout, tuple(shape)
        if len(shape) != layout.ndim and (not layout.sharded_axes or 0 in shape):
            return Layout.replicated(layout.mesh, shape)
        try:
            if len(shape) != layout.ndim:
                raise LayoutError(f"Give it {layout.ndim} dims, or shard the model after this change.")
            return Layout.of(layout.mesh, map(self._resized, range(len(shape)), shape))
        except LayoutError as error:
            raise LayoutError(f"The layout {layout} of {self.name} does not fit the shape {shape}. {error}") from None

    def _resized(self, dim: int, size: int) -> Split:
        split, block = self.layout.splits[dim], self.blocks[dim] if self.blocks else None
        if size == split.size:
            return split
        if block and not all(clash(axis, split.axes) for axis in self.layout.mesh.axes_named(block[0])):
            block = None  # a tie has given the tensor another layout since
        start = resolve(Blocked(*block), size, self.layout.mesh) if block else Split.whole(size)
        return start.subdivided([axis for axis in split.axes if not clash(axis, start.axes)])

    def is_tie(self, value: "Operand", movable: bool = False) -> bool:
        """Whether `value` is the memory of another tensor of the model, and may stay as it lies.

        It may if it is split over all the axes of this plan. Otherwise a move would break the tie, so this raises,
        unless `value` is that other tensor itself, is `movable`, and would only be split further.
        """
        storage = getattr(value, "_storage", None)
        owner = planned_of(value) or (storage.planned if storage else None)
        if owner is None or self.model is None or owner.model != self.model or owner.name == self.name:
            return False
        if _covers(value.layout, self.layout):
            return True
        if movable and planned_of(value) and _covers(self.layout, value.layout):
            return False
        raise LayoutError(
            f"{self.name} is planned as {self.layout}, so it cannot be tied to {owner.name}, which would give it "
            f"{value.layout}. Tie them before sharding the model, or assign a clone."
        )


def blocks_of(written: Layout) -> tuple[Block | None, ...]:
    entries = written.alias_tensor_map
    return tuple((e.axes, e.groups, e.unit, e.sizes) if isinstance(e, Blocked) else None for e in entries)


def _covers(layout: Layout, other: Layout) -> bool:
    return all(clash(axis, layout.sharded_axes) for axis in other.sharded_axes)


def planned_of(tensor: "Operand") -> Planned | None:
    return getattr(tensor, "_planned", None)


def set_planned(tensor: "DTensor", planned: Planned | None) -> None:
    tensor._planned = planned
    if tensor._storage is not None:
        tensor._storage.planned = planned


def take_data(tensor: "DTensor", data: "DTensor") -> None:
    """Record that the shards of `tensor` now have the memory of those of `data`."""
    storage = storage_of(data)
    storage.add(tensor)
    storage.version += 1  # `tensor` may have been another part of it
    storage.planned = storage.planned or tensor._planned
    tensor.spec, tensor.whole_strides, tensor._region = data.spec, data.whole_strides, data._region
    tensor._memo = tensor._exit = None


def layout_for_data(parameter: "DTensor", data: "Operand") -> Layout:
    """Where the new `data` of a parameter must lie."""
    planned = parameter._planned or Planned(parameter.spec.layout)
    if planned.is_tie(data):
        return data.layout
    return parameter.spec.layout if tuple(data.shape) == parameter.spec.shape else planned.layout_for(data.shape)


def region_of(tensor: "DTensor") -> Region | None:
    return tensor._region


def set_region(tensor: "DTensor", region: Region | None) -> None:
    tensor._region = region
