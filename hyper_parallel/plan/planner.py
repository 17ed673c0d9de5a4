"""Chooses the steps between two layouts: reduce what must be settled, exchange what is lacking, pad what is new."""

import math
from collections.abc import Sequence

from hyper_parallel.base import BoundedCache, LayoutError
from hyper_parallel.layout import Axis, Layout, Pending, clash, converted, count, norm_order
from hyper_parallel.plan.exchange import Exchange
from hyper_parallel.plan.overlap import lies_within
from hyper_parallel.plan.steps import Pad, Reduce, Step


class Plan:
    """The steps that take a tensor from layout `source` to `target`."""

    def __init__(self, source: Layout, target: Layout) -> None:
        self.source, self.target = source, target
        self.kept, self.settled, self.opened = pending_changes(source, target)
        self.steps: tuple[Step, ...] = tuple(self._steps())
        self.elements = sum(step.elements for step in self.steps)  # received, summed over all ranks
        self.collectives = sum(step.elements > 0 for step in self.steps)
        self.is_local_slice = source.mesh == target.mesh and all(
            isinstance(step, Exchange) and not step.elements for step in self.steps
        )

    def received(self, rank: int) -> int:
        """How many elements `rank` receives."""
        if rank not in self.source.mesh:
            self.target.mesh.position(rank)  # raises for a rank of neither mesh
        return sum(step.received(rank) for step in self.steps)

    def _steps(self) -> list[Step]:
        steps: list[Step] = []
        layout = self.source.with_pending(self.kept)
        if count(axis for axis, _ in self.settled) > 1:
            steps.append(_reduction(self.source, self.target, self.kept, self.settled))
            layout = steps[-1].target
        # A replicated value already is its own max, min and average, so only sums and products need padding.
        padded = [(axis, op) for axis, op in self.opened if op in ("sum", "prod") and axis.size > 1]
        axes = [axis for axis, _ in padded]
        unpadded = self.target.with_pending(self.kept)
        if padded and padded[0][1] == "sum" and layout.mesh == unpadded.mesh:
            unpadded = _spread(layout, unpadded, axes)
        if layout != unpadded:
            steps.append(Exchange(layout, unpadded))
        if padded:
            replicas = tuple(axis for axis in axes if not clash(axis, unpadded.sharded_axes))
            steps.append(Pad(unpadded, self.target, replicas, padded[0][1]))
        return steps

    def __repr__(self) -> str:
        return f"Plan({'; '.join(map(repr, self.steps)) or 'nothing to do'})"


def pending_changes(source: Layout, target: Layout) -> tuple[Pending, Pending, Pending]:
    """The reductions that stay pending, those that the move settles, and those that it makes pending."""
    kept = tuple(
        (shared, reduction)
        for axis, reduction in (source.pending if source.mesh == target.mesh else ())
        for other, other_reduction in target.pending
        if reduction == other_reduction and (shared := axis.common(other))
    )

    def changed(layout: Layout) -> Pending:
        unchanged = [axis for axis, _ in kept]
        return tuple((rest, reduction) for axis, reduction in layout.pending for rest in axis.minus(unchanged))

    settled, opened = changed(source), changed(target)
    if any(norm_order(reduction) for _, reduction in opened):
        raise LayoutError(
            f"Cannot move {source} to {target}: a p-norm is never negative, so not every value can be left as a "
            "pending one. Use a target with nothing pending, or with a pending sum."
        )
    return kept, settled, opened


def _reduction(source: Layout, target: Layout, kept: Pending, settled: Pending) -> Reduce:
    """One reducing collective, after which each rank holds only what it started with and as near `target` as can be."""
    axes = [axis for axis, _ in settled]
    splits = list(source.splits)
    same_mesh = source.mesh == target.mesh
    free = {*source.replicated_axes, *axes}
    for dim, (old, new) in enumerate(zip(source.splits, target.splits) if same_mesh else ()):
        added = [axis for axis in new.axes if axis in free]
        refines = set(new.axes) == {*old.axes, *added} and lies_within(new, old, source)
        splits[dim] = new if refines else old.subdivided(added)
    result = Layout.of(source.mesh, splits, kept)
    uncut = [axis for axis in axes if not clash(axis, result.sharded_axes)]
    scatter = bool(splits) and (len(uncut) < len(axes) or not same_mesh)
    if scatter:
        # Scattering along every axis, and gathering afterwards, costs no more than reducing twice.
        longest = max(range(len(splits)), key=lambda dim: splits[dim].factors[-1].size // count(splits[dim].axes))
        result = result.with_dims({longest: splits[longest].subdivided(uncut)})
        nesting = [axis for axis in result.sharded_axes if axis in axes]
        axes = nesting if len(nesting) == len(axes) else axes
    reduction = settled[0][1]
    return Reduce(source, result, tuple(axes), "sum" if reduction == "avg" else reduction, scatter)


def _spread(source: Layout, target: Layout, axes: Sequence[Axis]) -> Layout:
    """`target`, still cut along those of `axes` that cut `source`: a pending sum needs each element only once."""
    splits = list(target.splits)
    for dim, (old, new) in enumerate(zip(source.splits, target.splits)):
        cutting = [axis for axis in old.axes if axis in axes]
        if cutting:
            stays = set(old.axes) == {*new.axes, *cutting} and lies_within(old, new, source)
            splits[dim] = old if stays else new.subdivided(cutting)
    return target.with_splits(splits)


_plans: BoundedCache[Plan] = BoundedCache(2048)


def plan_move(source: Layout, target: Layout) -> Plan:
    """The plan between two layouts of one shape."""
    return _plans.get((source, target)) or _plans.put((source, target), Plan(source, target))


def plan_redistribution(src: Layout, dst: Layout, shape: Sequence[int] | None = None) -> Plan:
    """How a tensor of `shape` would move from `src` to `dst`. Nothing runs, and no process group is needed."""
    src, dst = converted(src), converted(dst)
    shape = src.sizes if shape is None else shape
    return plan_move(*on_common_root(src.with_shape(shape), dst.with_shape(shape)))


def on_common_root(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    """The two ends of a move between meshes, with each sub-mesh replaced by its root.

    Each process sees another sub-mesh under one name, so only the root gives all of them the same plan.
    """
    if source.mesh == target.mesh:
        return source, target
    return on_root(source), on_root(target)


def on_root(layout: Layout) -> Layout:
    """A layout on a sub-mesh as one on its root mesh, replicated along the other axes."""
    return Layout.of(layout.mesh.root, layout.splits, layout.pending)


def settling_cost(layout: Layout, axes: Sequence[Axis]) -> int:
    """The elements that settling `axes` of `layout` would move."""
    others = count(layout.replicated_axes) * count(layout.pending_axes) // count(axes)
    return 2 * (count(axes) - 1) * math.prod(layout.sizes) * others
