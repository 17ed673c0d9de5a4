"""Embedding bags. A rank holds whole bags, and pools them itself unless their rows' owners can for fewer bytes."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hyper_parallel.base import Array, Framework, Kernel, LayoutError, framework_named
from hyper_parallel.dispatch import Call, DistributedOp, InferResult, Invocation, Offer, Strides, common_mesh
from hyper_parallel.dispatch.executor import is_elsewhere
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout, Split, Stage, first_clash
from hyper_parallel.ops.indexing.lookup import global_bounds, localise, never_empty, only_owned
from hyper_parallel.tensor import DTensor, Operand, Why, hosted, is_dtensor, moved, outside_mesh, replicated, wrap
from hyper_parallel.tensor.moves.crossing import announce
from hyper_parallel.tensor.routing import OutOfRange, PooledRoute, Route, beside, is_known, route_bags, routing_bytes
from hyper_parallel.tensor.stages import is_seen_by_all

_NAME = "embedding_bag"


class EmbeddingBag(DistributedOp):
    """``embedding_bag(table, ids, offsets, weights, mode, padding)``: the result is split as the bags are.

    The bags are the rows of `ids`, or start at `offsets`. They are where `aligned` put them, so only the table moves.
    """

    def infer_layout(self, cache_values: Call) -> InferResult:
        table, ids, offsets, _, mode, _ = cache_values
        self._check_partial_inputs([table.layout])
        bags, (rows, columns) = (offsets or ids).splits[0], table.splits
        if first_clash(table.layout.sharded_axes + bags.axes):
            raise LayoutError(f"{_NAME} needs the table and the bags split over different axes: {table!r}, {ids!r}.")
        if mode == "max" and rows.axes:
            raise LayoutError(f"{_NAME} needs the rows of {table!r} on one rank to take their maximum.")
        return (Layout.of(table.layout.mesh, (bags, columns), [(axis, "sum") for axis in rows.axes]),), None

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Call) -> Kernel | None:
        xp, layout = cache_values[0].xp, cache_values[0].layout

        def kernel(table: Array, ids: Array, offsets: Array, weights: Array, mode: str, padding: int | None) -> Array:
            ids, offsets, weights = _flat(xp, ids, offsets, weights)
            if not layout.dim_axes[0]:
                return _pooled(xp, table, ids, offsets, weights, mode, padding)
            local, owned = localise(xp, ids, layout, 0, wraps=False)
            each = beside(ids, np.arange(ids.shape[0]))
            with global_bounds(xp, _NAME, ids, layout.sizes[:1], False):  # bags of one, for the same kind of error
                rows = _pooled(xp, never_empty(xp, table, layout, [0]), local, each, None, "sum", None)
            weights = None if weights is None else xp.keep(owned, weights, 0)  # or an inf would meet a masked row
            return _pooled_by_slot(xp, only_owned(xp, rows, owned, 0), each, ids, offsets, weights, mode, padding)

        return kernel

    def propose_layouts(self, cache_values: Call, layouts: tuple[Layout, ...]) -> Iterator[Sequence[Layout]]:
        table = _apart(layouts[0], layouts[1])
        for each in (table, table.without(table.dim_axes[0])):
            yield each, *layouts[1:]

    def _offers(self, call: Call, strides: Strides) -> Iterator[Offer]:
        table, ids, *others = (tensor.layout for tensor in call.tensors)
        table = _apart(table, ids).with_dims({0: table.splits[0]})
        if table.dim_axes[0] and all(table.sizes):
            row = call[0].dtype.itemsize * int(table.splits[1].lengths().max())
            price = routing_bytes(ids, table.splits[0], row)
            if call[4] != "max":  # owners can answer with a row for each bag
                parts = table.splits[0].lengths().size - 1
                pooled = parts * row * int(Layout.of(table.mesh, (call[2] or call[1]).splits[:1]).local_sizes().sum())
                price = min(price, routing_bytes(ids, table.splits[0], 0, distinct=False) + pooled)
            yield Offer((table, ids, *others), price, functools.partial(_routed, row))


def _apart(table: Layout, ids: Layout) -> Layout:
    return table.with_pending(()).without(ids.sharded_axes)


def _flat(xp: Framework, ids: Array, offsets: Array | None, weights: Array | None) -> tuple[Array, Array, Array | None]:
    """A rank's bags as flat ids, local offsets and flat weights."""
    if offsets is not None:
        return ids, offsets - offsets[:1], weights
    flat = (math.prod(ids.shape),)
    starts = beside(ids, np.arange(ids.shape[0]) * ids.shape[1])
    return xp.reshape(ids, flat), starts, None if weights is None else xp.reshape(weights, flat)


def _pooled(xp: Framework, table: Array, ids: Array, offsets: Array, *options: object) -> Array:
    return xp.local.embedding_bag(table, ids, offsets, *options)


def _pooled_by_slot(
    xp: Framework, rows: Array, slots: Array, ids: Array, offsets: Array, weights: Array, mode: str, padding: int | None
) -> Array:
    """The bags of `ids`, whose rows are ``rows[slots]``."""
    if padding is None:
        return _pooled(xp, rows, slots, offsets, weights, mode, None)
    spare = rows.shape[0]
    rows = xp.concat([rows, xp.full((1, rows.shape[1]), 0, rows)], 0)
    return _pooled(xp, rows, xp.keep(ids != padding, slots, spare), offsets, weights, mode, spare)


def _routed(
    row_bytes: int,
    invoked: Invocation,
    table: DTensor,
    ids: DTensor,
    offsets: DTensor | None,
    weights: DTensor | None,
    mode: str,
    padding: int | None,
) -> DTensor:
    xp, mesh, split = table.spec.xp, table.device_mesh, table.spec.splits[0]
    given = zip(*(x.shards if x is not None else [None] * len(ids.shards) for x in (ids, offsets, weights)))
    flat, starts, factors = map(list, zip(*(_flat(xp, *each) for each in given)))
    route: Route | PooledRoute
    alike = ids.layout.replicated_axes
    try:
        if mode == "max":
            route = Route(mesh, split, flat, invoked.why, alike)
        else:  # a weight goes there, and its gradient comes back
            costs = row_bytes, 0 if weights is None else 2 * weights.spec.dtype.itemsize
            route = route_bags(mesh, split, flat, starts, costs, invoked.why, alike)
    except OutOfRange as error:
        raise RuntimeError(str(error)) from None
    if isinstance(route, Route):
        fetched = route.exchange.reversed().run([xp.take_rows(*each) for each in zip(table.shards, route.served)])
        shards = [
            _pooled_by_slot(xp, *each, mode, padding) for each in zip(fetched, route.slots, flat, starts, factors)
        ]
    else:
        sent = factors if weights is None else route.send(factors)
        skipped = [_position(split, mesh.part(split.axes, rank), padding) for rank in hosted(mesh)]
        arrived = zip(table.shards, route.served, route.offsets, sent, ["sum"] * len(flat), skipped)
        shards = route.combine([_pooled(xp, *each) for each in arrived])
        if mode == "mean":
            shards = [sums / _sizes(xp, sums, own, at, padding) for sums, own, at in zip(shards, flat, starts)]
    bags = (ids if offsets is None else offsets).spec.splits[0]
    return wrap(xp, shards, Layout.of(mesh, (bags, table.spec.splits[1])))


def _position(split: Split, part: int, index: int | None) -> int | None:
    """Where `index` lies in a part, if it does."""
    position, stride = 0, split.size
    for factor, held in zip(split.factors, split.ranges(part)):
        stride //= factor.size
        if index is None or index // stride % factor.size not in held:
            return None
        position = position * len(held) + index // stride % factor.size - held.start
    return position


def _sizes(xp: Framework, like: Array, ids: Array, offsets: Array, padding: int | None) -> Array:
    """A column with the number of ids in each bag that are no padding, or 1 if there is none."""
    counted = ids != (-1 if padding is None else padding)
    before = xp.concat([xp.full((1,), 0, offsets), xp.cast(counted.cumsum(0), xp.dtype(offsets))], 0)
    sizes = xp.concat([before[offsets][1:], before[-1:]], 0)[: offsets.shape[0]] - before[offsets]
    return xp.cast(xp.keep(sizes > 0, sizes, 1), xp.dtype(like))[:, None]


embedding_bag = EmbeddingBag(_NAME)


def aligned(
    table: Operand, ids: Operand, offsets: Operand | None, weights: Operand | None
) -> tuple[DTensor, DTensor | None, DTensor | None] | None:
    """`ids`, `offsets` and `weights` with each rank holding whole bags, or None unless the offsets ascend from 0."""
    mesh = common_mesh([x.spec for x in (table, ids, offsets, weights) if isinstance(x, DTensor)])
    why = Why(_NAME, f"{_NAME} needs all of a bag on one rank")

    def placed(x: Operand, split: Split) -> DTensor:
        layout = Layout.of(mesh, (split, *map(Split.whole, x.shape[1:])))
        return moved(x if is_dtensor(x) else replicated(x, mesh, _NAME), layout, why)

    entries = _first_split(ids, mesh)
    if offsets is not None:
        bags = _first_split(offsets, mesh)
        if not bags.axes or not bags.is_contiguous:
            bags = Split.chunked(bags.size, bags.axes or entries.axes)
        offsets = placed(offsets, bags)
        by_bags = _at_offsets(offsets, entries.size)
        if by_bags is None:
            return None
        entries = by_bags
    return placed(ids, entries), offsets, None if weights is None else placed(weights, entries)


def _first_split(x: Operand, mesh: DeviceMesh) -> Split:
    return x.spec.splits[0] if is_dtensor(x) and x.device_mesh == mesh else Split.whole(x.shape[0])


def _at_offsets(offsets: DTensor, entries: int) -> Split | None:
    """The split of so many ids that gives each rank those of its bags. Without values, bags are taken to be alike."""
    mesh = offsets.device_mesh
    if is_elsewhere(mesh) and not isinstance(mesh, Stage):
        raise outside_mesh(_NAME, mesh, "the offsets decide how the ids are split")
    sizes = _sizes_at(offsets, entries)
    if isinstance(mesh, Stage) and is_seen_by_all(mesh) and current_transport().has_peers:
        sizes = announce(mesh, sizes, Why(_NAME, "other stages learn where bags start", asked=True))
    return None if sizes is None else Split.sized(sizes, offsets.spec.splits[0].axes)


def _sizes_at(offsets: DTensor, entries: int) -> list[int] | None:
    xp, mesh, [bags] = offsets.spec.xp, offsets.device_mesh, offsets.spec.splits
    lengths = bags.lengths()
    if is_elsewhere(mesh) or not is_known(offsets.shards[0]):
        return list(map(int, np.diff(np.cumsum(lengths) * entries // bags.size, prepend=0)))
    read = map(xp.to_numpy, offsets.shards)
    rows = [(own[0], own[-1], int((own[1:] >= own[:-1]).all())) if own.size else (0, 0, 1) for own in read]
    by_part = np.array(rows[:1])
    if lengths.size > 1:
        why = Why(_NAME, "ranks share where their bags start", asked=True)
        layout = Layout.of(mesh, (Split.sized([1] * lengths.size, bags.axes), Split.whole(3)))
        bounds = wrap(framework_named("numpy"), [np.array([row], np.int64) for row in rows], layout)
        by_part = moved(bounds, Layout.replicated(mesh, layout.sizes), why).shards[0]
    filled = by_part[lengths > 0]
    if filled[0, 0] or not filled[:, 2].all() or (np.diff(filled[:, :2].ravel(), append=entries) < 0).any():
        return None
    sizes = np.zeros_like(lengths)
    sizes[lengths > 0] = np.diff(filled[:, 0], append=entries)
    return list(map(int, sizes))
