"""Gradient hooks on a DTensor that is no leaf.

A hook must see the gradients of all hosted shards at once, but autograd hands them over one by one. The engine runs
later nodes first, so when the first shard's turn comes, the gradients of all have been computed. In a simulation
they are therefore collected from the nodes that produce them.
"""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.base import Kernel, LayoutError
from hyper_parallel.frameworks.graph import edges_behind
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd.accumulators import Hooks, run_hooks, true_gradients
from hyper_parallel.frameworks.torch.autograd.graph import edge_of
from hyper_parallel.tensor import DTensor
from hyper_parallel.tensor.gradients.buckets import local_gradients
from hyper_parallel.tensor.gradients.passes import backward_pass
from hyper_parallel.tensor.gradients.schedule import current_schedule

_KEY = "hyper_parallel.hooks"


class _Junction:
    """The hooks of one tensor. It lives in the metadata of the shards' nodes, and must not refer to them."""

    def __init__(self, tensor: DTensor) -> None:
        self.spec, self.hosted = tensor.spec, len(tensor.shards)
        self.hooks: Hooks = OrderedDict()
        self.reset()
        for index, shard in enumerate(tensor.shards):
            shard.grad_fn.metadata[_KEY, shard.output_nr] = self, index
            shard.register_hook(functools.partial(self._replacement, index))
        if self.hosted > 1:
            _simulated.add(self)

    def reset(self) -> None:
        self.awaited = 0
        self._collected: list[Tensor | None] = [None] * self.hosted
        self._results: list[Tensor | None] | None = None

    def collect(self, index: int, position: int, grads: Sequence[Tensor | None], _: object = None) -> None:
        self.awaited -= 1
        old, new = self._collected[index], grads[position]
        if new is not None:
            self._collected[index] = new if old is None else old + new

    def _replacement(self, index: int, grad: Tensor | None) -> Tensor | None:
        if not self.hooks:
            return None
        if self.hosted == 1:
            return self._hooked([grad])[0]
        if self.awaited or (grad is not None and self._collected[index] is None):
            raise LayoutError(
                f"The simulated ranks of {self.spec!r} got their gradients too far apart for its hook to see them "
                "together. Put the hook on a clone() of this tensor, and use that."
            )
        self._results = self._results or self._hooked(self._collected)
        return self._results[index]

    def _hooked(self, local: list[Tensor | None]) -> list[Tensor | None]:
        current_schedule.get().catch_up()  # a hook may write what a postponed product reads
        [grad] = true_gradients([self.spec], [local])
        if grad is None:
            return local
        version, result = private.version_of(grad), run_hooks(self.hooks, grad)
        return (
            local
            if result is grad and private.version_of(grad) == version
            else local_gradients(result, self.spec.layout)
        )


_simulated: weakref.WeakSet[_Junction] = weakref.WeakSet()


def hooks_of(tensor: DTensor) -> Hooks:
    """The hooks of a tensor that is no leaf."""
    first = tensor.shards[0]
    junction, _ = first.grad_fn.metadata.get((_KEY, first.output_nr)) or (_Junction(tensor), 0)
    return junction.hooks


@backward_pass()
def _run_backward(
    run: Kernel, roots: Sequence[Tensor], seeds: Sequence[Tensor | None], *args: Any, **kwargs: Any
) -> Any:
    """A backward pass may start from a plain tensor, so only the engine's entry point sees them all."""
    if not _simulated or not all(getattr(root, "requires_grad", True) for root in roots):
        return run(roots, seeds, *args, **kwargs)
    with contextlib.ExitStack() as cleanup:
        for consumer, position, (node, output) in edges_behind(map(edge_of, roots), lambda _: False):
            junction, index = node.metadata.get((_KEY, output), (None, 0))
            if junction is not None:
                junction.awaited += 1
                cleanup.callback(junction.reset)
                if consumer is None:
                    junction.collect(index, position, seeds)
                else:
                    cleanup.enter_context(consumer.register_hook(functools.partial(junction.collect, index, position)))
        return run(roots, seeds, *args, **kwargs)


private.intercept_backward(_run_backward)
