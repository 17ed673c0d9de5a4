"""Moves onto the stages of a pipeline, and between them.

A shard goes as it is to its rank's counterpart in the other stage, and its local gradient comes back the same way. So
a pending sum stays pending, and the convention for gradients holds on both sides.
"""

import math

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.base.tree import Json
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor.communicate import hosted, share_values, start_collective
from hyper_parallel.tensor.spec import spec_of
from hyper_parallel.tensor.stages import placeholder, running
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import traced_from_here
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.handle import Handle


def start_transfer(
    xp: Framework, shards: list[Array], layout: Layout, target: Stage, why: Why, channel: int = 0
) -> Handle[list[Array]]:
    """Begin to send the shards of `layout` to `target`, outside autograd. A rank that gets none gets an empty list."""
    transport, source, like = current_transport(), layout.mesh, shards[0]
    senders, receivers = transport.hosted(source), transport.hosted(target)
    if source.rank_list == target.rank_list:
        return Handle.done([xp.clone(shard) for shard, _ in zip(shards, senders)])
    sources = [source.rank_list[target.position(rank)] for rank in receivers]
    shapes, posts = list(map(layout.local_shape, sources)), []
    for rank, shard in zip(senders, shards):
        size, pair = math.prod(shard.shape), (rank, target.counterpart(rank))
        posts.append(Post(rank, pair, xp.reshape(shard, (size,)), (0, size), (0, 0), channel))
    for rank, peer, shape in zip(receivers, sources, shapes):
        posts.append(Post(rank, (peer, rank), xp.empty((0,), like), (0, 0), (math.prod(shape), 0), channel))
    if not posts:
        return Handle.done([])
    collective = Collective("permute", (target.pipeline_axis,), int(layout.local_sizes().sum()), why.op, why.reason)
    handle = start_collective(collective, xp, posts)
    return handle.then(lambda buffers: list(map(xp.reshape, buffers[len(senders) :], shapes)))


def cross(xp: Framework, shards: list[Array], layout: Layout, target: Stage, why: Why) -> list[Array]:
    """The shards of ``target.adopted(layout)``, from those of `layout` on another stage."""
    source = layout.mesh
    assert isinstance(source, Stage)
    if (source.parent, source.pipeline_axis) != (target.parent, target.pipeline_axis):
        raise LayoutError(
            f"{why.op} got tensors of {source} and {target}, which are of different pipelines. Give hp.pipeline the "
            "same mesh and axis for both models."
        )
    if running.turn is not None:
        return running.turn.cross(shards, spec_of(layout, xp.dtype(shards[0]), xp), target)

    def transfer(arrays: list[Array], start: Layout, end: Stage, why: Why) -> list[Array]:
        return start_transfer(xp, arrays, start, end, why).wait() or [xp.empty((0,), arrays[0])]

    if not any(map(xp.needs_grad, shards)):
        return transfer(shards, layout, target, why)
    backward = traced_from_here(lambda grads: cross(xp, grads, target.adopted(layout), source, why.backward()))
    return xp.differentiable(lambda inputs: transfer(inputs, layout, target, why), backward, shards)


def narrow(xp: Framework, shards: list[Array], stage: Stage, why: Why) -> list[Array]:
    """A stage's own among the shards of a tensor that is replicated along the pipeline's axis. Nothing moves.

    The gradient of a replica is a term of a sum, so the other stages' are zero.
    """
    held = hosted(stage.parent)
    picks = [held.index(rank) for rank in hosted(stage)]
    if not any(map(xp.needs_grad, shards)):
        return [shards[pick] for pick in picks] or [placeholder(xp, shards[0])]
    if running.turn is not None:
        raise beside_the_pipeline(why.op)
    shapes = [shard.shape for shard in shards]

    def backward(grads: list[Array]) -> list[Array]:
        own = dict(zip(picks, grads))
        return [own[place] if place in own else xp.full(shape, 0, grads[0]) for place, shape in enumerate(shapes)]

    return xp.differentiable(
        lambda inputs: [xp.clone(inputs[pick]) for pick in picks] or [xp.empty((0,), inputs[0])], backward, shards
    )


def beside_the_pipeline(op: str) -> LayoutError:
    return LayoutError(
        f"In hp.pipeline_step, {op} got a tensor that requires a gradient but lies on no stage, so only some ranks "
        "would get that gradient. Make it a parameter of the model before hp.pipeline, or detach it."
    )


def announce(stage: Stage, value: Json, why: Why) -> Json:
    """The `value` that the ranks of `stage` have, for those of the other stages, which pass None."""
    if running.turn is not None:
        return running.turn.announce(stage, value)
    rank, parent = current_transport().rank, stage.parent
    if rank is None or rank not in parent:
        return value
    line = parent.group([parent.axis(stage.pipeline_axis)], rank)
    rows = share_values(line, value, why)
    return rows[line.index(stage.counterpart(rank))] if len(rows) > 1 else value
