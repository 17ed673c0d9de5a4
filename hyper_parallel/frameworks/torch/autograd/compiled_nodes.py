"""The autograd node of a compiled graph, whose inside the library's readers see as if it had run eagerly."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from hyper_parallel.frameworks.graph import Edge
from hyper_parallel.frameworks.torch import private
from hyper_parallel.tensor.gradients.graphs import Kind, Node
from hyper_parallel.tensor.gradients.roles import Axes, CompiledMark, Mark
from hyper_parallel.tensor.gradients.schedule import current_schedule

has_compiled = threading.Event()
"""Set once a compiled graph has run. Until then `edges_of` and `age_of` give only what PyTorch does."""


class Inner:
    """Stands for a node inside one call of a compiled graph."""

    __slots__ = ("age", "meaning", "next_functions", "traced")

    def __init__(self, meaning: Kind | Mark, traced: Node | None, age: float) -> None:
        self.meaning, self.traced, self.age = meaning, traced, age
        self.next_functions: Sequence[Edge] = ()


class Interior:
    """An autograd graph without its kernels: an entry for each output, the other nodes in order, and the inputs' exits.

    The exits come last, since no gradient leaves the compiled node until all of it has run.
    """

    def __init__(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], meaning: Callable[[Node], Kind | Mark]
    ) -> None:
        feeds: dict[Node, list[Edge]] = {}
        roots = [[(x.grad_fn, x.output_nr)] if x.requires_grad else [] for x in outputs]
        stack = [edge for edges in roots for edge in edges]
        while stack:
            if (node := stack.pop()[0]) not in feeds:
                feeds[node] = [edge for edge in node.next_functions if edge[0] is not None]
                stack += feeds[node]
        places = {id(x): place for place, x in enumerate(inputs)}
        exits = {node: places[id(node.variable)] for node in feeds if hasattr(node, "variable")}
        oldest_first = sorted(feeds.keys() - exits, key=private.age_of)
        stops = [node for node in reversed(oldest_first) if meaning(node) is not Kind.KERNEL]
        self._exits = sorted(exits.values(), reverse=True)
        numbered = [*stops, *sorted(exits, key=exits.__getitem__, reverse=True)]
        numbers = {node: number for number, node in enumerate(numbered, len(outputs))}
        behind: dict[Node, set[tuple[int, int]]] = {}

        def reached(edges: list[Edge]) -> set[tuple[int, int]]:
            return set().union(*({(numbers[to], at)} if to in numbers else behind[to] for to, at in edges))

        for node in oldest_first:
            behind[node] = reached(feeds[node])
        kernel = Kind.KERNEL, None
        self._nodes = [*[kernel] * len(outputs), *((meaning(node), node) for node in stops), *[kernel] * len(exits)]
        self._edges = list(map(sorted, (*map(reached, roots), *map(behind.__getitem__, stops))))
        self.marks = [each for each, _ in self._nodes if isinstance(each, Mark)]

    def inlined(self, node: Node) -> list[Inner]:
        """The nodes for one call, with marks of their own, since two calls in one pass may sum differently."""
        age, step, edges = private.age_of(node), 1 / len(self._nodes), node.next_functions
        nodes = [
            Inner(CompiledMark(each.role) if isinstance(each, Mark) else each, traced, age - number * step)
            for number, (each, traced) in enumerate(self._nodes)
        ]
        for inner, following in zip(nodes, self._edges):
            inner.next_functions = [(nodes[number], output) for number, output in following]
        for inner, place in zip(nodes[len(self._edges) :], self._exits):
            inner.next_functions = [edges[place]]
        return nodes


class Compiled(Protocol):
    """A graph with its backward passes."""

    interior: Interior
    is_tracked: list[bool]  # for each output

    def forward(self, inputs: Sequence[Tensor], line: str) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The outputs, and what to save."""

    def backward(
        self,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        wanted: tuple[int, ...],
        axes: tuple[Axes, ...],
        line: str,
    ) -> dict[int, Tensor]:
        """The gradients of those `wanted` inputs that get any. `axes` are what the plan has chosen for each mark."""


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, graph: Compiled, line: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        has_compiled.set()
        outputs, saved = graph.forward(inputs, line)
        ctx.graph, ctx.line, ctx.inner = graph, line, None
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, is_tracked in zip(outputs, graph.is_tracked) if not is_tracked))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                'A backward pass with create_graph=True has reached a graph of hp.compile(backend="inductor"), which '
                'has no second derivative. Use backend="eager" for this function.'
            )
        schedule, edges = current_schedule.get(), ctx.next_functions
        axes = tuple([schedule.axes(each.meaning) for each in _inside(ctx) if isinstance(each.meaning, Mark)])
        wanted = tuple([place for place, (node, _) in enumerate(edges) if node is not None and private.will_run(node)])
        found = ctx.graph.backward(ctx.saved_tensors, grads, wanted, axes, ctx.line)
        return None, None, *map(found.get, range(len(edges)))


apply = private.direct_apply(_Compiled)
_NODE = private.node_class(_Compiled)


def _inside(node: Node) -> list[Inner]:
    inner: list[Inner] = node.inner or node.graph.interior.inlined(node)
    node.inner = inner
    return inner


def entered(node: Node, output: int) -> Edge:
    """Where a gradient arrives along this edge."""
    return (_inside(node)[output], 0) if type(node) is _NODE else (node, output)


def edges_of(node: Node) -> Sequence[Edge]:
    """Its `next_functions`, which lead into compiled graphs."""
    edges: Sequence[Edge] = node.next_functions
    for each, _ in edges:
        if type(each) is _NODE:
            return list(itertools.starmap(entered, edges))
    return edges


def age_of(node: Node) -> float:
    return node.age if type(node) is Inner else private.age_of(node)
