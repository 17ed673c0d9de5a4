"""The nodes that give a backward pass equal terms, which `placement` turns into fewer sums."""

from hyper_parallel.base import Array, Framework
from hyper_parallel.base.recording import primitive
from hyper_parallel.layout import count
from hyper_parallel.tensor.gradients.roles import EarlySum, Even, Mark
from hyper_parallel.tensor.gradients.schedule import current_schedule
from hyper_parallel.tensor.moves.move import move_gradients
from hyper_parallel.tensor.spec import TensorSpec
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import traced_from_here

_REASON = "a replicated result's gradient is summed, which spares the sums behind it"


@primitive
def with_early_sum(shards: list[Array], spec: TensorSpec, op: str) -> list[Array]:
    """The shards of a replicated result of `op`, behind a node at which a pass may average their gradients."""
    xp, role = spec.xp, EarlySum(spec.layout, spec.dtype.itemsize)
    mark = Mark(role)

    def backward(grads: list[Array]) -> list[Array]:
        axes = current_schedule.get().axes(mark)
        if not axes:
            return grads
        totals = move_gradients(xp, grads, role.plan(axes), Why(op, _REASON, asked=True), mark)
        return [xp.divide(total, count(axes)) for total in totals]

    shards = xp.differentiable(lambda inputs: list(map(xp.untracked, inputs)), traced_from_here(backward), shards)
    xp.label_node(shards[0], mark)
    return shards


def counted_once(xp: Framework, addend: Array, is_first: bool, role: Even) -> Array:
    """A rank's term of a replica that joins a pending sum: the first has it all, and the others nothing.

    The gradient of that sum is replicated, so each rank can take an equal share of it.
    """

    def forward(inputs: list[Array]) -> list[Array]:
        return [xp.untracked(x) if is_first else xp.keep(False, x, xp.dtype(x).identity("sum")) for x in inputs]

    if not xp.needs_grad(addend):
        return addend if is_first else forward([addend])[0]
    [term] = xp.differentiable(forward, lambda grads: [xp.divide(grads[0], count(role.axes))], [addend])
    xp.label_node(term, Mark(role))
    return term
