"""Puts off the reduction of gradients while micro-batches accumulate."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from hyper_parallel.base import tree
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.base.tree import Tree
from hyper_parallel.tensor import DTensor, Why, is_dtensor, moved, wrap
from hyper_parallel.tensor.gradients import buckets
from hyper_parallel.tensor.gradients.deferral import deferring
from hyper_parallel.tensor.moves.move import gradient_layout

_WHY = Why("reduce_gradients", "the gradients of replicas are summed", asked=True)


@contextlib.contextmanager
def deferred_reduction(enabled: bool = True) -> Iterator[None]:
    """Gradients that are taken in this block are not yet summed over replicas.

    In PyTorch the next backward pass outside it reduces them, and so does reading a `.grad`. `hp.value_and_grad`
    returns them as pending sums: add those up, and give the total to `hp.reduce_gradients`.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(deferring.reset, deferring.set(enabled))
        if "torch" in sys.modules:  # its backward pass may run on other threads, so it keeps a flag of its own
            leaves = importlib.import_module("hyper_parallel.frameworks.torch.autograd.accumulators")
            stack.enter_context(leaves.deferred_reduction(enabled))
        yield


@recorded(Kind.CALL_OUT)
def reduce_gradients(gradients: Tree) -> Tree:
    """A tensor, or lists, tuples and dicts of them, with the pending sums settled in few and large collectives."""
    pending = tree.leaves(gradients, _is_pending)
    if not pending:
        return gradients
    xp = pending[0].spec.xp
    layouts = [tensor.layout.with_pending(()) for tensor in pending]
    totals = buckets.reduce_gradients(xp, list(map(_item, pending)))
    return tree.replace_leaves(gradients, (wrap(xp, *each) for each in zip(totals, layouts)), _is_pending)


def _item(tensor: DTensor) -> buckets.Item:
    """A pending value is the gradient of a replica, and a replicated one that of a pending sum."""
    layout = tensor.layout
    terms = moved(tensor, layout.with_pending((axis, "sum") for axis in layout.pending_axes), _WHY)
    return terms.shards, gradient_layout(layout)


def _is_pending(value: Tree) -> bool:
    return is_dtensor(value) and bool(value.layout.pending)
