"""Where values pass between a mesh and code that sees less of it: plain tensors, local shards and sub-meshes.

Inside a mesh the gradient of a replica is one term of a sum. Outside, a gradient is the whole gradient. The
functions here convert between the two, so that users never see the convention.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.base.recording import primitive
from hyper_parallel.layout import Axis, Layout, Stage, clash, count
from hyper_parallel.plan.planner import on_common_root, plan_move
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.gradients.agreement import check_agreement
from hyper_parallel.tensor.moves.crossing import cross, narrow
from hyper_parallel.tensor.moves.move import move
from hyper_parallel.tensor.stages import running
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import traced_from_here

if TYPE_CHECKING:
    from hyper_parallel.tensor.dtensor import DTensor

_INPUT_SUMMED = "the gradient of a replicated input is summed"

has_exits = threading.Event()
"""Set once a value that requires a gradient has left a mesh. Until then no plain tensor's graph leads into one."""


def _note_exit(shard: Array) -> None:
    if not has_exits.is_set() and getattr(shard, "requires_grad", False):
        has_exits.set()


def enter(xp: Framework, values: list[Array], layout: Layout, outer: tuple[Axis, ...], why: Why) -> list[Array]:
    """The hosted shards of `layout`, from `values` that know nothing of its replicated axes `outer`.

    There is a value for each hosted coordinate over the other axes, and replicas may share it.
    """
    picks = _picks(layout, outer)
    if count(outer) == 1 or not any(map(xp.needs_grad, values)):
        return [values[pick] for pick in picks]

    @traced_from_here
    def backward(grads: list[Array]) -> list[Array]:
        totals = summed(xp, grads, layout, outer, why.op, _INPUT_SUMMED)
        return leave(xp, totals, layout, outer)

    return xp.differentiable(lambda inputs: [xp.clone(inputs[pick]) for pick in picks], backward, values)


def leave(xp: Framework, shards: list[Array], layout: Layout, outer: tuple[Axis, ...]) -> list[Array]:
    """The opposite of `enter`: one value for each hosted coordinate over the axes other than `outer`."""
    _note_exit(shards[0])
    picks = _picks(layout, outer)
    firsts = [picks.index(pick) for pick in range(max(picks) + 1)]
    if count(outer) == 1 or not any(map(xp.needs_grad, shards)):
        return [shards[first] for first in firsts]

    def backward(grads: list[Array]) -> list[Array]:
        check_agreement(xp, grads[:1], layout.mesh, outer)
        replicas = enter(xp, grads, layout, outer, Why("backward", "a gradient enters the mesh"))
        return [xp.divide(replica, count(outer)) for replica in replicas]

    return xp.differentiable(lambda inputs: [xp.clone(inputs[first]) for first in firsts], backward, shards)


def summed(
    xp: Framework, grads: list[Array], layout: Layout, axes: tuple[Axis, ...], op: str, reason: str
) -> list[Array]:
    """The local gradients of a tensor in `layout`, added up along some of its replicated axes."""
    settled = layout.with_pending(())
    plan = plan_move(settled.with_pending((axis, "sum") for axis in axes), settled)
    return move(xp, grads, plan, Why(op, reason, asked=True))


def _divided(xp: Framework, grad: Array, divisor: int, second: int) -> Array:
    """``grad / divisor``. A second derivative crosses the border the other way, and is divided by `second`."""
    if not xp.needs_grad(grad):
        return grad if divisor == 1 else xp.divide(grad, divisor)
    return xp.differentiable(
        lambda inputs: [xp.divide(inputs[0], divisor)], lambda grads: [_divided(xp, grads[0], second, divisor)], [grad]
    )[0]


def _groups(layout: Layout, outer: tuple[Axis, ...]) -> list[list[int]]:
    """The hosted shards that are replicas of each other along `outer`."""
    picks = _picks(layout, outer)
    return [[member for member, pick in enumerate(picks) if pick == group] for group in range(max(picks) + 1)]


def _picks(layout: Layout, outer: tuple[Axis, ...]) -> list[int]:
    """For each hosted rank, which of the values outside is its own."""
    mesh = layout.mesh
    ranks, inner = hosted(mesh), mesh.other_axes(outer)
    return [mesh.part(inner, rank) for rank in ranks] if len(ranks) > 1 else [0]


def shards_from_user(xp: Framework, values: list[Array], layout: Layout) -> list[Array]:
    """Shards from a value for each hosted rank. What lies behind them gets its whole gradient, and gets it once."""
    outer = layout.replicated_axes
    if not any(map(xp.needs_grad, values)):
        return values if count(outer) == 1 else list(map(xp.untracked, values))  # no node is there to sum the replicas
    if count(outer) == 1:
        return [xp.reshape(value, value.shape) for value in values]  # so that no shard is a leaf of the user's
    shares = [1] * len(values)
    for group in _groups(layout, outer):
        if len(group) > 1 and _have_one_history(xp, [values[member] for member in group]):
            shares = [len(group) if member in group else share for member, share in enumerate(shares)]

    def backward(grads: list[Array]) -> list[Array]:
        totals = summed(xp, grads, layout, outer, "from_local", _INPUT_SUMMED)
        return [_divided(xp, total, share, count(outer)) for total, share in zip(totals, shares)]

    return xp.differentiable(lambda inputs: [xp.clone(value) for value in inputs], backward, values)


def _have_one_history(xp: Framework, replicas: list[Array]) -> bool:
    """Whether simulated replicas lead back to the same tensors, of which each real process would have its own."""
    histories = [xp.gradient_sources([value]) or {(id(value), None)} for value in replicas]
    reached = Counter(source for history in histories for source in history)
    joint = set.intersection(*({node for node, _ in history} for history in histories))
    are_own = {times == 1 and (output is None or node in joint) for (node, output), times in reached.items()}
    if len(are_own) > 1:
        raise LayoutError(
            "The replicas given to from_local depend both on tensors of their own and on ones that the simulated "
            "ranks share, so no one gradient suits both. Distribute the shared ones and take them with "
            "to_local(rank), or use hp.custom_shard."
        )
    return not are_own.pop()


def local_for_user(tensor: "DTensor", index: int, sum_over: str | Sequence[str] = ()) -> Array:
    """One hosted shard. The gradient that it is fed counts as the whole, or as one term along the axes `sum_over`."""
    spec, shards = tensor.spec, tensor.shards
    xp, layout = spec.xp, spec.layout
    _note_exit(shards[index])
    summing = layout.mesh.axes_named(sum_over)
    outer = tuple(axis for axis in layout.replicated_axes if not clash(axis, summing))
    if count(outer) == 1:
        return shards[index]
    if not xp.needs_grad(shards[index]):
        return xp.untracked(shards[index])  # or a later use would count once for each replica
    groups = _groups(layout, outer)

    def backward(grads: list[Array | None]) -> list[Array | None]:
        shared: list[Array | None] = [None] * len(grads)
        for group in groups:
            fed = [member for member in group if grads[member] is not None]
            check_agreement(xp, [grads[member] for member in fed], layout.mesh, outer)
            for member in fed:
                shared[member] = _divided(xp, grads[member], len(fed) if len(grads) > 1 else count(outer), 1)
        return shared

    if len(shards) == 1:
        return xp.autograd_node(list, backward, shards)[0]
    # Simulated ranks ask one by one, but must share a node, which alone can tell how many of them were fed.
    state = spec, outer, xp.grad_mode(), [(id(shard), xp.version(shard)) for shard in shards]
    if tensor._exit is None or tensor._exit[0] != state:
        tensor._exit = state, xp.autograd_node(list, backward, shards)
    return tensor._exit[1][index]


def check_captured(xp: Framework, name: str, results: list[Array], inputs: list[Array]) -> None:
    """Refuse results whose gradient would leave the mesh unsummed, through a tensor that is none of `inputs`."""
    if xp.gradient_sources(results, inputs):
        raise LayoutError(
            f"{name} uses a tensor that requires a gradient but is none of its arguments, so each rank would get only "
            "its own term of that gradient. Pass that tensor as an argument, or detach it."
        )


def move_anywhere(
    xp: Framework, shards: list[Array], source: Layout, target: Layout, why: Why, own: bool = True
) -> list[Array]:
    """`move` for any two meshes, sub-meshes and stages included."""
    if source.mesh == target.mesh:
        return move(xp, shards, plan_move(source, target), why, own)
    return move_across(xp, shards, source, target, why, own)


@primitive
def move_across(xp: Framework, shards: list[Array], source: Layout, target: Layout, why: Why, own: bool) -> list[Array]:
    """`move` from one mesh to another."""
    if isinstance(stage := target.mesh, Stage) and source.mesh != stage:
        if isinstance(source.mesh, Stage):
            shards, source = cross(xp, shards, source, stage, why), stage.adopted(source)
            return move(xp, shards, plan_move(source, target), why, own=False)
        if source.mesh.root == stage.parent:
            arriving = stage.adopted(source)
            spread = Layout.of(stage.parent, arriving.splits, arriving.pending)
            shards = narrow(xp, move_anywhere(xp, shards, source, spread, why, own=False), stage, why)
            return move(xp, shards, plan_move(arriving, target), why, own)
    if running.turn is not None and source.mesh.root != target.mesh.root:
        raise LayoutError(
            f"In hp.pipeline_step, {why.op} cannot move a tensor from {source.mesh} to {target.mesh}, whose ranks "
            "are at other micro-batches. Give it a layout on the tensor's own device_mesh."
        )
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
