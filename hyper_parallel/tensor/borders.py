"""Where values pass between a mesh and code that sees less of it: plain tensors, local shards and sub-meshes.

Inside a mesh the gradient of a replica is one term of a sum. Outside, a gradient is the whole gradient. The
functions here convert between the two, so that users never see the convention.
"""

from hyper_parallel.base.framework import Array, Framework
from hyper_parallel.layout.axis import Axis, count
from hyper_parallel.layout.layout import Layout
from hyper_parallel.plan.planner import on_common_root, plan_move
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.move import move
from hyper_parallel.tensor.strict import Why


def enter(xp: Framework, values: list[Array], layout: Layout, outer: tuple[Axis, ...], why: Why) -> list[Array]:
    """The hosted shards of `layout`, from `values` that know nothing of its replicated axes `outer`.

    There is a value for each hosted coordinate over the other axes, and replicas may share it.
    """
    picks = _picks(layout, outer)
    if count(outer) == 1 or not any(map(xp.needs_grad, values)):
        return [values[pick] for pick in picks]
    settled = layout.with_pending(())
    plan = plan_move(settled.with_pending((axis, "sum") for axis in outer), settled)

    def backward(grads: list[Array]) -> list[Array]:
        totals = move(xp, grads, plan, Why(why.op, "the gradient of a replicated input is summed", asked=True))
        return [totals[picks.index(pick)] for pick in range(len(values))]

    return xp.differentiable(lambda inputs: [xp.clone(inputs[pick]) for pick in picks], backward, values)


def leave(xp: Framework, shards: list[Array], layout: Layout, outer: tuple[Axis, ...]) -> list[Array]:
    """The opposite of `enter`: one value for each hosted coordinate over the axes other than `outer`."""
    picks = _picks(layout, outer)
    firsts = [picks.index(pick) for pick in range(max(picks) + 1)]
    if count(outer) == 1 or not any(map(xp.needs_grad, shards)):
        return [shards[first] for first in firsts]
    return xp.differentiable(
        lambda inputs: [xp.clone(inputs[first]) for first in firsts],
        lambda grads: [xp.divide(grads[pick], count(outer)) for pick in picks],
        shards,
    )


def _picks(layout: Layout, outer: tuple[Axis, ...]) -> list[int]:
    """For each hosted rank, which of the values outside is its own."""
    mesh = layout.mesh
    ranks, inner = hosted(mesh), mesh.other_axes(outer)
    return [mesh.part(inner, rank) for rank in ranks] if len(ranks) > 1 else [0]


def shards_from_user(xp: Framework, values: list[Array], layout: Layout) -> list[Array]:
    """Shards from a value for each hosted rank, each of which will get its whole gradient."""
    outer = layout.replicated_axes
    if count(outer) == 1 or not any(map(xp.needs_grad, values)):
        return values
    settled = layout.with_pending(())
    plan = plan_move(settled.with_pending((axis, "sum") for axis in outer), settled)
    why = Why("from_local", "the gradient of a replicated input is summed", asked=True)
    return xp.differentiable(
        lambda inputs: [xp.clone(value) for value in inputs], lambda grads: move(xp, grads, plan, why), values
    )


def shard_for_user(xp: Framework, shards: list[Array], layout: Layout, index: int) -> Array:
    """One hosted shard, whose gradient will be taken as the whole gradient of that shard."""
    if len(shards) > 1:
        return shards[index]
    return leave(xp, shards, layout, layout.replicated_axes)[0]


def move_anywhere(
    xp: Framework, shards: list[Array], source: Layout, target: Layout, why: Why, own: bool = True
) -> list[Array]:
    """`move` for any two meshes, sub-meshes included."""
    wide_source, wide_target = on_common_root(source, target)
    if wide_source.mesh != source.mesh:
        shards = enter(xp, _reordered(shards, source, wide_source), wide_source, _beyond(source), why)
        own = True
    shards = move(xp, shards, plan_move(wide_source, wide_target), why, own)
    if wide_target.mesh != target.mesh:
        values = leave(xp, shards, wide_target, _beyond(target))
        order = _reordered(list(range(len(values))), target, wide_target)
        shards = [values[order.index(position)] for position in range(len(values))]
    return shards


def _beyond(layout: Layout) -> tuple[Axis, ...]:
    """The axes of the root that a layout's sub-mesh lacks."""
    return layout.mesh.root.other_axes(layout.mesh.axes)


def _reordered(values: list[Array], narrow: Layout, wide: Layout) -> list[Array]:
    """A sub-mesh's hosted values, with its axes nested as its root nests them."""
    if len(values) == 1:
        return values
    return [values[offset] for offset in narrow.mesh.offsets(wide.mesh.ordered(narrow.mesh.axes))]
