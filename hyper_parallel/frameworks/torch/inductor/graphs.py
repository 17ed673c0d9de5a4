"""Compiles a traced run, and calls it as one autograd node."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from hyper_parallel.base.callsite import user_line
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import compiled_nodes
from hyper_parallel.frameworks.torch.autograd.planning import inner_meaning
from hyper_parallel.frameworks.torch.inductor.operators import current_actions
from hyper_parallel.frameworks.torch.inductor.tracing import Forward, Traced
from hyper_parallel.frameworks.torch.primitives import with_storage
from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor.gradients.roles import Axes
from hyper_parallel.tensor.gradients.schedule import Schedule
from hyper_parallel.tensor.trace import active_traces, forward_site

ALLOWANCE = 1800.0  # seconds for which a rank that has compiled waits for the others to, however short the timeout

Executable = Callable[[Sequence[Tensor], str], Sequence[Tensor]]
"""Takes a graph's inputs, and the line of the call for traces."""


def _compiled(traced: Traced) -> Executable:
    tensors = [node.meta.get("val") for node in traced.module.graph.nodes]
    devices = {x.device for x in tensors if isinstance(x, Tensor)}
    accelerator = next((each for each in devices if each.type != "cpu"), None)
    if accelerator is None and not private.has_cpp_compiler():
        raise RuntimeError(
            'hp.compile(backend="inductor") needs a C++ compiler for tensors on the CPU, and found none. Install g++, '
            'name another compiler in the environment variable CXX, or use backend="eager".'
        )
    function = private.on_compiler_thread(private.compile_graph, traced.module, accelerator)
    current_transport().excuse_waits(ALLOWANCE)
    actions = traced.actions

    def run(inputs: Sequence[Tensor], line: str) -> Sequence[Tensor]:
        token, site = current_actions.set(actions), forward_site.set((line, ""))
        try:
            with private.without_autocast():
                return function(*inputs)[:-1]
        finally:
            forward_site.reset(site)
            current_actions.reset(token)

    return run


class Graph:
    """A function from a run's inputs to `Forward.outputs`. A backward pass is compiled when it is first needed."""

    def __init__(self, forward: Forward) -> None:
        outputs = list(forward.outputs.values())
        self.is_tracked = [x.requires_grad for x in outputs]
        self.interior = compiled_nodes.Interior(outputs, forward.inputs, inner_meaning)
        self._traced, self._forward = forward, _compiled(forward.traced)
        self._backwards: dict[Hashable, tuple[Executable, list[int]]] = {}
        self._aliases: list[int] | None = None
        bases = [*forward.inputs, *outputs]
        places = {id(x): place for place, x in enumerate([*bases, *forward.extras])}
        # The bases of saved views are saved too, since only they tell autograd of a later write.
        viewed = [x for x in bases if any(private.shares_memory(x, each) for each in forward.extras)]
        self._saved = [places[id(x)] for x in (*forward.saved, *viewed)]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        line = user_line() if active_traces else ""
        with torch.set_grad_enabled(is_tracked := any(self.is_tracked)):  # a run may begin in another mode than it ends
            return compiled_nodes.apply(self, line, *inputs) if is_tracked else self.forward(inputs, line)[0]

    def forward(self, inputs: Sequence[Tensor], line: str) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Autograd forbids writing to a view that a custom function made, so no result is one."""
        results = [x.detach() if private.is_view(x) else x for x in self._forward(inputs, line)]
        if self._aliases is None:  # the compiler may drop an operator that changes no value, as a product with 1
            outputs = enumerate(results[: len(self.is_tracked)])
            self._aliases = [i for i, x in outputs if any(private.shares_memory(x, y) for y in (*inputs, *results[:i]))]
        for place in self._aliases:
            results[place] = results[place].clone()
        known = [*inputs, *results]
        return results[: len(self.is_tracked)], [known[place] for place in self._saved]

    def backward(
        self,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        wanted: tuple[int, ...],
        axes: tuple[Axes, ...],
        line: str,
    ) -> dict[int, Tensor]:
        seeds = {
            place: with_storage(grad).contiguous()
            for place, grad in enumerate(grads)
            if grad is not None and self.is_tracked[place]
        }
        if not seeds or not wanted:
            return {}
        key = tuple(seeds), wanted, axes
        if key not in self._backwards:
            traced, reached = self._traced.backward(key[0], wanted, Schedule(dict(zip(self.interior.marks, axes))))
            self._backwards[key] = _compiled(traced), reached
        backward, reached = self._backwards[key]
        return dict(zip(reached, backward([*saved[: len(self._traced.saved)], *seeds.values()], line)))
