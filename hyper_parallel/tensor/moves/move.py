"""Differentiable redistribution of hosted shards within a mesh, or between two root meshes.

Gradients follow one convention: that of a sharded value is sharded alike, that of a replicated value is a pending
sum, and that of a pending sum is replicated. The backward of a move is then just another move.
"""

import functools

from hyper_parallel.base import Array, ArraysFunction, Framework, LayoutError
from hyper_parallel.base.recording import primitive
from hyper_parallel.layout import LINEAR, Axis, Layout, Pending, Split, clash, count, norm_order
from hyper_parallel.plan.planner import Plan, plan_move
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.gradients.roles import Mark, Sum, real_axes
from hyper_parallel.tensor.gradients.schedule import current_schedule
from hyper_parallel.tensor.moves.steps import execute, start
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import traced_from_here
from hyper_parallel.transport.handle import Handle

_FEW_ELEMENTS = 4096  # which take less time to receive than one more collective does


def gradient_layout(layout: Layout, kept: tuple[Axis, ...] = ()) -> Layout:
    """How the local gradients of a tensor in `layout` add up. `kept` are pending axes whose terms must stay apart."""
    return layout.with_pending((axis, "sum") for axis in (*layout.replicated_axes, *kept))


def check_reducible(xp: Framework, like: Array, pending: Pending) -> None:
    dtype = xp.dtype(like)
    for axis, reduction in pending:
        needs_fractions = reduction == "avg" or norm_order(reduction)
        if (needs_fractions and not dtype.is_inexact) or (reduction in ("max", "min") and dtype.kind == "c"):
            raise LayoutError(
                f"A tensor of {dtype} cannot hold a pending {reduction} over {axis}. Cast it to a float type first."
            )


@primitive
def move(xp: Framework, shards: list[Array], plan: Plan, why: Why, own: bool = True) -> list[Array]:
    """The shards in the plan's target layout. Unless `own`, they may be views of the given ones."""
    if plan.opened:
        check_reducible(xp, shards[0], plan.opened)
    if plan.is_local_slice:
        return _sliced(xp, shards, plan, own)
    tracked = any(map(xp.needs_grad, shards))
    reduction = plan.steps[0].reduction if plan.steps[0].kind in ("all_reduce", "reduce_scatter") else None
    if reduction is not None and reduction != "sum" and (tracked or norm_order(reduction)):
        # Autograd saves the result of a max or a product, so a caller that may write it gets a copy.
        return _settled_by_stacking(xp, shards, plan, why, own and tracked)
    if plan.opened and plan.opened[0][1] == "prod":
        return _opened_as_product(xp, shards, plan, why)
    forward = functools.partial(execute, xp, plan, why=why)
    shards = _tracked_move(xp, shards, plan, why, forward) if tracked else forward(shards)
    return _averaged(xp, shards, plan)


def attached(xp: Framework, shards: list[Array], results: list[Array], plan: Plan, why: Why) -> list[Array]:
    """What `move` gives for an exchange or a sum, whose `results` have been had outside autograd."""
    return _tracked_move(xp, shards, plan, why, lambda _: results) if any(map(xp.needs_grad, shards)) else results


def _tracked_move(xp: Framework, shards: list[Array], plan: Plan, why: Why, forward: ArraysFunction) -> list[Array]:
    role = _backward_role(plan, xp.dtype(shards[0]).itemsize)
    mark = Mark(role)

    def backward(grads: list[Array]) -> list[Array]:
        equal = current_schedule.get().axes(mark)
        grads, rest = multiplied(xp, grads, count(equal)), role.plan(equal)
        return grads if equal and not rest.steps else move_gradients(xp, grads, rest, why.backward(), mark)

    shards = xp.differentiable(forward, traced_from_here(backward), shards)
    if plan.source.mesh == plan.target.mesh:
        xp.label_node(shards[0], mark)
    return shards


def move_gradients(xp: Framework, grads: list[Array], plan: Plan, why: Why, mark: Mark) -> list[Array]:
    """`move` in the backward of the node with this mark. What the pass has postponed is computed meanwhile."""
    schedule = current_schedule.get()
    if mark not in schedule.overlapping:
        return move(xp, grads, plan, why)
    handle = start_move(xp, grads, plan, why)
    schedule.catch_up()
    moved = handle.wait()
    schedule.release_buckets()
    return moved


def multiplied(xp: Framework, grads: list[Array], factor: int, in_place: bool = False) -> list[Array]:
    """The sums of `factor` terms like each of these."""
    if factor == 1:
        return grads
    return [grad.mul_(factor) if in_place else xp.multiply(grad, factor) for grad in grads]


def start_move(xp: Framework, shards: list[Array], plan: Plan, why: Why) -> Handle[list[Array]]:
    """Begin `move`, outside autograd. The shards must not be written until the wait, and the result is new memory."""
    shards = [xp.untracked(shard) if xp.needs_grad(shard) else shard for shard in shards]
    if plan.is_local_slice or any(reduction not in LINEAR for _, reduction in (*plan.settled, *plan.opened)):
        return Handle.done(move(xp, shards, plan, why))
    return start(xp, plan, shards, why).then(lambda moved: _averaged(xp, moved, plan))


def _averaged(xp: Framework, shards: list[Array], plan: Plan) -> list[Array]:
    averaged = count(axis for axis, reduction in plan.settled if reduction == "avg") if plan.settled else 1
    return shards if averaged == 1 else [xp.divide(shard, averaged) for shard in shards]


def _sliced(xp: Framework, shards: list[Array], plan: Plan, own: bool) -> list[Array]:
    """Each rank already holds its target, so the framework's own slicing does the move and its backward."""
    for step in plan.steps:
        routes = [step.route(rank) for rank in hosted(plan.source.mesh)]
        shards = [
            xp.read(shard, route.kept[0].where)
            if route.kept and route.kept[0].size
            else _emptied(xp, shard, route.shape)
            for shard, route in zip(shards, routes)
        ] or shards
    return [xp.clone(shard) for shard in shards] if own else shards


def _emptied(xp: Framework, shard: Array, shape: tuple[int, ...]) -> Array:
    return xp.reshape(xp.read(shard, (slice(0, 0),)), shape)


@functools.lru_cache(maxsize=2048)
def _backward_role(plan: Plan, itemsize: int) -> Sum:
    kept = tuple(axis for axis, _ in plan.kept)
    # Calling a replicated value a pending max, min or average changes no shard, and so no local gradient.
    target = plan.target.with_pending([*plan.kept, *(item for item in plan.opened if item[1] == "sum")])
    terms, result = gradient_layout(target, kept), gradient_layout(plan.source, kept)
    before, after = plan.source.replicated_axes, real_axes(plan.target.replicated_axes)
    summed = tuple(axis for axis in after if axis in terms.pending_axes and not clash(axis, before))
    return Sum(terms, result, itemsize, summed, keeps=tuple(axis for axis in after if axis in before))


def _settled_by_stacking(xp: Framework, shards: list[Array], plan: Plan, why: Why, own: bool) -> list[Array]:
    """Gather the terms along a new dim and reduce it locally, so that autograd sees all ties and zeros.

    Where that would move much more than an all-reduce does, each rank reduces a part, and the parts are gathered.
    """
    step = plan.steps[0]
    assert step.reduction is not None and step.reduction not in LINEAR
    terms, mesh, reduced = count(step.group_axes), plan.source.mesh, step.target
    if step.kind == "all_reduce" and (terms - 2) * reduced.local_sizes().max() > _FEW_ELEMENTS:
        splits, longest = list(reduced.splits), max(range(reduced.ndim), key=reduced.sizes.__getitem__, default=None)
        if longest is not None:
            splits[longest] = splits[longest].subdivided(step.group_axes)
            reduced = reduced.with_splits(splits)
    if hosted(mesh):
        apart = Layout.of(mesh, (Split.chunked(terms, step.group_axes), *step.source.splits), plan.kept)
        together = Layout.of(mesh, (Split.whole(terms), *reduced.splits), plan.kept)
        shards = move(xp, [xp.reshape(shard, (1, *shard.shape)) for shard in shards], plan_move(apart, together), why)
        shards = [xp.reduce_first(stack, step.reduction) for stack in shards]
    return move(xp, shards, plan_move(reduced, plan.target), why, own)


def _opened_as_product(xp: Framework, shards: list[Array], plan: Plan, why: Why) -> list[Array]:
    mesh, axes = plan.target.mesh, [axis for axis, _ in plan.opened]
    shards = move(xp, shards, plan_move(plan.source, plan.target.with_pending(plan.kept)), why, own=False)
    return [xp.keep(mesh.part(axes, rank) == 0, shard, 1) for rank, shard in zip(hosted(mesh), shards)] or shards
