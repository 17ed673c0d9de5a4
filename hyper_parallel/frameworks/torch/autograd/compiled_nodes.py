"""The autograd node of a compiled graph, whose inside the plan of a backward pass sees as if it had run eagerly."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from hyper_parallel.frameworks.torch import private
from hyper_parallel.tensor.gradients.planning import Kind, Node
from hyper_parallel.tensor.gradients.roles import Axes, CompiledMark, Mark
from hyper_parallel.tensor.gradients.schedule import current_schedule


class Inner:
    """Stands for a node inside one call of a compiled graph."""

    __slots__ = ("age", "meaning", "next_functions")

    def __init__(self, meaning: Kind | Mark, age: float) -> None:
        self.meaning, self.age = meaning, age
        self.next_functions: list[tuple[Node, int]] = []


class Interior:
    """An autograd graph without its kernels: an entry for each output, the other nodes in order, and the inputs' exits.

    The exits come last, since no gradient leaves the compiled node until all of it has run.
    """

    def __init__(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], meaning: Callable[[Node], Kind | Mark]
    ) -> None:
        feeds: dict[Node, list[Node]] = {}
        stack = [x.grad_fn for x in outputs if x.requires_grad]
        while stack:
            if (node := stack.pop()) not in feeds:
                feeds[node] = [each for each, _ in node.next_functions if each is not None]
                stack += feeds[node]
        places = {id(x): place for place, x in enumerate(inputs)}
        exits = {node: places[id(node.variable)] for node in feeds if hasattr(node, "variable")}
        oldest_first = sorted(feeds.keys() - exits, key=private.age_of)
        stops = [node for node in reversed(oldest_first) if meaning(node) is not Kind.KERNEL]
        self._exits = sorted(exits.values(), reverse=True)
        numbered = [*stops, *sorted(exits, key=exits.__getitem__, reverse=True)]
        reaches = {node: {number} for number, node in enumerate(numbered, len(outputs))}
        behind: dict[Node, set[int]] = {}
        for node in oldest_first:
            behind[node] = set().union(*(reaches[each] for each in feeds[node]))
            reaches.setdefault(node, behind[node])
        self._meanings = [*[Kind.KERNEL] * len(outputs), *map(meaning, stops), *[Kind.KERNEL] * len(exits)]
        self._edges = [*(reaches.get(x.grad_fn, set()) for x in outputs), *map(behind.__getitem__, stops)]
        self.marks = [each for each in self._meanings if isinstance(each, Mark)]

    def inlined(self, node: Node) -> list[Inner]:
        """The nodes for one call, with marks of their own, since two calls in one pass may sum differently."""
        age, step, edges = private.age_of(node), 1 / len(self._meanings), node.next_functions
        nodes = [
            Inner(CompiledMark(each.role) if isinstance(each, Mark) else each, age - number * step)
            for number, each in enumerate(self._meanings)
        ]
        for inner, following in zip(nodes, self._edges):
            inner.next_functions = [(nodes[number], 0) for number in following]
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
    node.inner = inner = node.inner or node.graph.interior.inlined(node)
    return list(inner)


def entered(node: Node, output: int) -> Node:
    """The node that a gradient reaches along this edge."""
    return _inside(node)[output] if type(node) is _NODE else node


def fed_by(node: Node) -> list[Node]:
    edges = node.next_functions
    return [_inside(each)[output] if type(each) is _NODE else each for each, output in edges if each is not None]


def age_of(node: Node) -> float:
    return node.age if type(node) is Inner else private.age_of(node)
