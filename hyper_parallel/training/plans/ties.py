"""Keeps tensors that share memory tied: on each rank, their shards become the same views of one buffer.

That is possible if all of them run along the dims that are split, in full. A matrix that is split by rows can stay tied
to its transpose or to some of its columns, but not to some of its rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import Array, LayoutError, framework_of, is_array, tree
from hyper_parallel.base.modules import Memory, Module, Modules, Slot, joined
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout, Split, clash, count
from hyper_parallel.ops.shaping.dim_map import dense_strides
from hyper_parallel.tensor import DTensor, Operand, Why, hosted, region_of, set_region, share_values, storage_of
from hyper_parallel.training.plans.overlaps import overlapping, reach

_Cuts = tuple[tuple[int, Split], ...]
"""The dims that are split, by their strides, longest first. That of a dim of size 1 counts as 0."""


class Member(NamedTuple):
    """One of a tie's tensors. Without slots, it is a plain attribute."""

    name: str
    slots: list[Slot]
    tensor: Operand
    layout: Layout | None
    offset: int = 0
    strides: tuple[int, ...] = ()

    def cuts(self, layout: Layout) -> _Cuts:
        cuts = [(stride, split) for stride, split in zip(self.strides, layout.splits) if split.axes]
        return tuple(sorted(cuts, key=lambda cut: -cut[0]))

    def dims(self, cuts: _Cuts) -> list[int] | None:
        """The dim that runs along each cut, if there is one for each."""
        dims: list[int] = []
        own = list(zip(self.strides, self.tensor.shape))
        for stride, split in cuts:
            alike = (dim for dim, each in enumerate(own) if each == (stride, split.size) and dim not in dims)
            if (dim := next(alike, None)) is None:
                return None
            dims.append(dim)
        return dims


class _View(NamedTuple):
    """A member in the shared buffer, whose dims are the cuts with a whole dim around and between them."""

    layout: Layout
    first: np.ndarray  # the index of its first element
    steps: np.ndarray  # for each of its dims, what a step along that adds to the index


class Tie(NamedTuple):
    members: list[Member]
    views: list[_View]

    def successors(self, modules: Modules, values: Callable[[Operand, Layout], DTensor]) -> list[DTensor]:
        """What takes the place of each member, given the `values` of a tensor in a layout."""
        new: dict[int, DTensor] = {}
        buffers: dict[int, Array] = {}
        shapes = [self._sizes(rank) for rank in hosted(self.views[0].layout.mesh)]
        order = sorted(zip(self.members, self.views), key=lambda pair: modules.viewed(pair[0].tensor) is not None)
        for member, view in order:
            with modules.no_grad():
                value = values(member.tensor, view.layout)
            source, xp, shards = new.get(id(modules.viewed(member.tensor))), value.spec.xp, list(value.shards)
            for host, (shard, sizes) in enumerate(zip(value.shards, shapes)):
                if source is None and not all(shard.shape):
                    continue
                if host not in buffers:
                    buffers[host] = xp.full((math.prod(sizes),), 0, shard)
                strides: np.ndarray = np.array(dense_strides(sizes), int)
                place = shard.shape, (view.steps @ strides).tolist(), int(view.first @ strides)
                shards[host] = modules.strided(buffers[host] if source is None else source.shards[host], *place)
                if source is None:
                    once = tuple(slice(0, size if stride else 1) for size, stride in zip(shard.shape, member.strides))
                    xp.write(shards[host], once, xp.read(shard, once))
            tensor = xp.wrap(shards, value.spec)
            new[id(member.tensor)] = tensor if source is not None else modules.sharing(member.tensor, tensor)
            set_region(new[id(member.tensor)], (member.offset, member.strides))
        results = [new[id(member.tensor)] for member in self.members]
        for tensor in results[1:]:
            storage_of(results[0]).add(tensor)
        return results

    def _sizes(self, rank: int) -> tuple[int, ...]:
        """The shape of this rank's buffer."""
        lasts = [view.first + (np.maximum(view.layout.local_shape(rank), 1) - 1) @ view.steps for view in self.views]
        return tuple(int(last) + 1 for last in np.max(lasts, 0))

    def covered(self) -> Iterator[Operand]:
        """The members that lie within another, whose initial values they take."""
        stop = -1
        spans = [(each.offset, each.offset + reach(each.tensor.shape, each.strides), each) for each in self.members]
        for _, end, member in sorted(spans, key=lambda span: (span[0], -span[1])):
            if member.slots and end <= stop:
                yield member.tensor
            elif member.slots:
                stop = end


def find_ties(
    modules: Modules,
    model: Module,
    mesh: DeviceMesh,
    tensors: Sequence[tuple[list[Slot], Layout | None]],
    written: Mapping[str, Layout],
) -> list[Tie]:
    """The ties that these layouts affect, or an error if one cannot be kept. `written` has those that the plan gave."""
    members = {id(slots[0].tensor): Member(slots[0].path, slots, slots[0].tensor, layout) for slots, layout in tensors}
    for path, module in modules.walk(model):
        for name, value in vars(module).items():
            for tensor in () if name in modules.tables else tree.leaves(value, is_array):
                members.setdefault(id(tensor), Member(joined(path, name), [], tensor, None))
    listed = list(members.values())
    plain = {i: modules.memory(each.tensor) for i, each in enumerate(listed) if not isinstance(each.tensor, DTensor)}
    memories = {i: memory for i, memory in plain.items() if memory is not None}
    groups = [
        _located([listed[i] for i in group], [memories[i] for i in group])
        for group in sorted(overlapping(memories), key=min)  # and not by address, which differs between ranks
        if any(listed[i].layout is not None for i in group)
    ]
    return [_tie(modules, group, written) for group in (*groups, *_distributed_groups(modules, mesh, listed))]


def _located(members: list[Member], memories: list[Memory]) -> list[Member]:
    start, size = min(memory.address for memory in memories), memories[0].itemsize
    if len({each.tensor.dtype for each in members}) > 1 or any((each.address - start) % size for each in memories):
        raise _refusal(members, "they read it as different types")
    return [_at(member, (memory.address - start) // size, memory.strides) for member, memory in zip(members, memories)]


def _at(member: Member, offset: int, strides: Sequence[int]) -> Member:
    steps = tuple(stride if size > 1 else 0 for stride, size in zip(strides, member.tensor.shape))
    return member._replace(offset=offset, strides=steps)


def _distributed_groups(modules: Modules, mesh: DeviceMesh, members: list[Member]) -> Iterator[list[Member]]:
    """The ties of a model that was sharded before. A rank with empty shards hears of them from the others."""
    members = [each for each in members if isinstance(each.tensor, DTensor)]
    moving = {i for i, each in enumerate(members) if each.layout not in (None, each.tensor.layout)}
    if not moving:
        return
    found: list[tuple[list[int], bool]] = []  # each group, and whether its shards are all the same view
    for host in range(max(len(each.tensor.shards) for each in members)):
        shards = {i: each.tensor.shards[host] for i, each in enumerate(members) if host < len(each.tensor.shards)}
        memories = {i: memory for i, shard in shards.items() if (memory := modules.memory(shard)) is not None}
        found += [(group, len({memories[i] for i in group}) == 1) for group in overlapping(memories)]
    if current_transport().rank in mesh:
        why = Why("shard_module", "ranks agree on which tensors are tied")
        found = [each for row in share_values(tuple(sorted(mesh.rank_list)), found, why) for each in row]
    alike: dict[tuple[int, ...], bool] = {}
    for group, is_alike in found:
        alike[tuple(group)] = is_alike and alike.get(tuple(group), True)
    for numbers, is_alike in alike.items():
        tied = [members[i] for i in numbers]
        if moving.isdisjoint(numbers):
            continue
        if is_alike and len({each.tensor.spec for each in tied}) == 1:
            yield [_at(each, 0, dense_strides(each.tensor.shape)) for each in tied]
        elif all(regions := [region_of(each.tensor) for each in tied]):
            yield [_at(each, *region) for each, region in zip(tied, regions) if region]
        else:
            raise _refusal(tied, "they became different views of it after the model was sharded")


def _tie(modules: Modules, members: list[Member], written: Mapping[str, Layout]) -> Tie:
    """Split as far as all members allow. Those that the plan does not name follow those that it does."""
    tensors = {id(member.tensor) for member in members}
    for member in members:
        viewed = modules.viewed(member.tensor)
        if viewed is not None and id(viewed) not in tensors:
            raise _refusal(members, f"{member.name} sends its gradient to a tensor outside the model")
        if not modules.can_share(member.tensor):
            raise _refusal(members, f"{framework_of(member.tensor).name} would lose updates to the view {member.name}")
    named = {each.name: written[each.name].with_shape(each.tensor.shape) for each in members if each.name in written}
    wanted = [(each, each.layout) for each in members if each.layout is not None]
    wanted.sort(key=lambda pair: -count(pair[1].sharded_axes))
    candidates = [(layout.mesh, each.cuts(layout)) for each, layout in wanted]
    candidates += [(named[each.name].mesh, each.cuts(named[each.name])) for each in members if each.name in named]
    candidates += [(x.layout.mesh, each.cuts(x.layout)) for each in members if isinstance(x := each.tensor, DTensor)]
    added = {  # by fully_shard, which leaves it to us where to split along them
        axis
        for each, layout in wanted
        for axis in layout.sharded_axes
        if each.name not in named or not clash(axis, named[each.name].sharded_axes)
    }

    def is_obeyed(member: Member, view: _View | None) -> bool:
        if view is None or (layout := named.get(member.name)) is None:
            return view is not None
        free = [axis for axis in added if not clash(axis, layout.sharded_axes)]
        is_on_its_mesh = view.layout.mesh in (layout.mesh, (member.layout or layout).mesh)
        return is_on_its_mesh and view.layout.without(free).splits == layout.splits

    for mesh, cuts in dict.fromkeys([*candidates, (candidates[0][0], ())]):
        views = [_view(member, mesh, cuts) for member in members]
        if all(map(is_obeyed, members, views)):
            return Tie(members, [view for view in views if view is not None])
    layouts = " and ".join(f"{name} as {layout}" for name, layout in named.items())
    raise _refusal(members, f"with {layouts} the same element would lie on different ranks")


def _view(member: Member, mesh: DeviceMesh, cuts: _Cuts) -> _View | None:
    """None if the member does not keep to the whole dims of the buffer when it steps along its other dims."""
    dims, shape = member.dims(cuts), member.tensor.shape
    if dims is None:
        return None
    steps = np.array([_index(stride, cuts) for stride in member.strides], int).reshape(len(shape), 2 * len(cuts) + 1)
    steps[dims] = np.eye(2 * len(cuts) + 1, dtype=int)[1::2]
    first, last = _index(member.offset, cuts), _index(member.offset + reach(shape, member.strides), cuts)
    is_straight = np.array_equal(first + (np.array(shape, int) - 1) @ steps, last)
    if not is_straight or any(first[1::2]) or np.delete(steps, dims, 0)[:, 1::2].any():
        return None
    splits = {dim: split for dim, (_, split) in zip(dims, cuts)}
    return _View(Layout.replicated(mesh, shape).with_dims(splits), np.array(first), steps)


def _index(offset: int, cuts: _Cuts) -> list[int]:
    """The index in the buffer of the element at `offset`."""
    index: list[int] = []
    for stride, split in cuts:
        outer, offset = divmod(offset, stride * split.size) if stride else (0, offset)
        along, offset = divmod(offset, stride) if stride else (0, offset)
        index += outer, along
    return [*index, offset]


def _refusal(members: list[Member], reason: str) -> LayoutError:
    names = ", ".join(each.name for each in members[:4]) + (f" and {len(members) - 4} more" if members[4:] else "")
    return LayoutError(
        f"{names} share memory, but cannot stay tied: {reason}. Split only dims that all of them have in full, or keep "
        "one tensor and take its views in the forward pass. If the tie is not meant, clone them."
    )
