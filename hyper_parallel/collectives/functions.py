"""The functions of `hp.collectives`."""

from collections.abc import Mapping, Sequence

import numpy as np

from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.collectives.call import Axes, CollectiveCall, PerRank, cut, joined, resized
from hyper_parallel.layout import DeviceMesh, Layout

_Mesh = DeviceMesh | Layout


@recorded(Kind.CALL_OUT)
def all_reduce(x: PerRank, mesh: _Mesh, axis: Axes = None, *, op: str = "sum") -> PerRank:
    """The sum, prod, min, max or avg of the group's tensors, which have one shape."""
    call = CollectiveCall("all_reduce", x, mesh, axis)
    groups, _ = call.alike()
    totals = groups.all_reduce(call.flats(groups.xp), call.engine_reduction(op))
    return call.result([groups.xp.reshape(total, value.shape) for total, value in zip(totals, call.values)], op)


@recorded(Kind.CALL_OUT)
def reduce_scatter(
    x: PerRank, mesh: _Mesh, axis: Axes = None, *, dim: int = 0, op: str = "sum", sizes: Sequence[int] | None = None
) -> PerRank:
    """This rank's part along `dim` of the group's reduction. Parts have `sizes`, or are cut as a layout would."""
    call = CollectiveCall("reduce_scatter", x, mesh, axis)
    groups, shapes = call.alike()
    parts = {group: call.parts(shape, dim, sizes) for group, shape in shapes.items()}
    flats = [cut(groups.xp, value, parts[group], dim) for (group, _), value in zip(groups.members(), call.values)]
    totals = groups.reduce_scatter(flats, _counts(parts), call.engine_reduction(op))
    return call.result([groups.xp.reshape(t, parts[group][i]) for (group, i), t in zip(groups.members(), totals)], op)


@recorded(Kind.CALL_OUT)
def all_gather(
    x: PerRank, mesh: _Mesh, axis: Axes = None, *, dim: int = 0, sizes: Sequence[int] | None = None
) -> PerRank:
    """The group's tensors joined along `dim`. Ranks first share their lengths along it, unless `sizes` lists them."""
    call = CollectiveCall("all_gather", x, mesh, axis)
    groups, parts = call.joinable(dim, sizes)
    flats = groups.all_gather(call.flats(groups.xp), _counts(parts))
    return call.result(
        [joined(groups.xp, flat, parts[group], dim) for (group, _), flat in zip(groups.members(), flats)]
    )


@recorded(Kind.CALL_OUT)
def all_to_all(
    x: PerRank,
    mesh: _Mesh,
    axis: Axes = None,
    *,
    split_dim: int = 0,
    concat_dim: int = 0,
    sizes: Sequence[int] | Sequence[Sequence[int]] | None = None,
) -> PerRank:
    """Each rank cuts its tensor along `split_dim`, and member ``i`` joins all the ``i``-th parts along `concat_dim`.

    Parts are cut as a layout would, or have `sizes`. Those may differ by rank if the two dims are the same, and a
    simulation then passes a list of them for each rank.
    """
    call = CollectiveCall("all_to_all", x, mesh, axis)
    groups, shapes = call.joinable(concat_dim, None)
    cuts = call.sizes_by_rank(sizes)
    parts = {
        group: [call.parts(shape, split_dim, cuts.get(rank)) for rank, shape in zip(group, each)]
        for group, each in shapes.items()
    }
    call.check_joinable(parts, concat_dim)
    members, xp = groups.members(), groups.xp
    flats = [cut(xp, value, parts[group][i], split_dim) for (group, i), value in zip(members, call.values)]
    flats = groups.exchange(flats, _counts(parts), "all_to_all")
    return call.result(
        [joined(xp, flat, [row[i] for row in parts[group]], concat_dim) for (group, i), flat in zip(members, flats)]
    )


@recorded(Kind.CALL_OUT)
def broadcast(x: PerRank, mesh: _Mesh, axis: Axes = None, *, root: int = 0) -> PerRank:
    """The root's tensor. Other ranks may pass None, or a placeholder of any shape."""
    call = CollectiveCall("broadcast", x, mesh, axis)
    groups, shapes = call.rooted(root)
    at_root = np.arange(groups.size) == root
    counts = {group: at_root * int(np.prod(shape)) for group, shape in shapes.items()}
    flats = groups.all_gather(call.flats(groups.xp), counts, "broadcast")
    return call.result([groups.xp.reshape(flat, shapes[group]) for (group, _), flat in zip(groups.members(), flats)])


@recorded(Kind.CALL_OUT)
def scatter(
    x: PerRank, mesh: _Mesh, axis: Axes = None, *, dim: int = 0, root: int = 0, sizes: Sequence[int] | None = None
) -> PerRank:
    """This rank's part along `dim` of the root's tensor. Other ranks may pass None, or a placeholder of any shape."""
    call = CollectiveCall("scatter", x, mesh, axis)
    groups, shapes = call.rooted(root)
    parts = {group: call.parts(shape, dim, sizes) for group, shape in shapes.items()}
    members, xp, at_root = groups.members(), groups.xp, np.arange(groups.size) == root
    flats = [
        cut(xp, value, parts[group], dim) if i == root else value for (group, i), value in zip(members, call.values)
    ]
    flats = groups.exchange(flats, {group: np.outer(at_root, row) for group, row in _counts(parts).items()}, "scatter")
    return call.result([xp.reshape(flat, parts[group][i]) for (group, i), flat in zip(members, flats)])


@recorded(Kind.CALL_OUT)
def gather(
    x: PerRank, mesh: _Mesh, axis: Axes = None, *, dim: int = 0, root: int = 0, sizes: Sequence[int] | None = None
) -> PerRank:
    """`all_gather` for the root alone. Other ranks get a length of 0 along `dim`, through which they run backward."""
    call = CollectiveCall("gather", x, mesh, axis)
    call.check_root(root)
    groups, parts = call.joinable(dim, sizes)
    xp, at_root = groups.xp, np.arange(groups.size) == root
    counts = {group: np.outer(column, at_root) for group, column in _counts(parts).items()}
    return call.result(
        [
            joined(xp, flat, parts[group] if i == root else [resized(parts[group][i], dim, 0)], dim)
            for (group, i), flat in zip(groups.members(), groups.exchange(call.flats(xp), counts, "gather"))
        ]
    )


def _counts(shapes: Mapping[tuple[int, ...], Sequence[object]]) -> dict[tuple[int, ...], np.ndarray]:
    return {group: np.prod(np.array(each, np.int64), -1) for group, each in shapes.items()}
