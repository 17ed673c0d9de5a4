"""Plans each of PyTorch's backward passes, from its graph."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from hyper_parallel.base import Kernel
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import accumulators
from hyper_parallel.frameworks.torch.autograd.compiled_nodes import Inner, age_of, edges_of, entered, has_compiled
from hyper_parallel.frameworks.torch.autograd.graph import edge_of
from hyper_parallel.layout import Layout, acting_rank
from hyper_parallel.tensor.gradients import borders
from hyper_parallel.tensor.gradients.graphs import Graph, Kind, Meaning
from hyper_parallel.tensor.gradients.planning import planned
from hyper_parallel.tensor.gradients.roles import Mark, even_along_replicas
from hyper_parallel.tensor.gradients.schedule import UNPLANNED, Schedule, current_schedule

# The kernels that `torch.use_deterministic_algorithms` lists, by their nodes' names.
_UNREPEATABLE = re.compile("Index|Put|Take")
_UNREPEATABLE_IF_COMPILED = re.compile("Upsample|Pad[123]|Unfold|Grid|MaxPool|Im2Col")  # which become scatters
_UNREPEATABLE_ON_DEVICE = re.compile(
    "Index|Put|Take|Gather|Scatter|Repeat|Conv|Attention|Rnn|Lstm|Gru|Pool|Upsample|Pad[123]|Grid|Bag|Ctc|Cum|Loss2"
)

_kernels: set[type] = set()  # the classes of the nodes met so far that are `Kind.KERNEL`. PyTorch has a fixed number


class Request:
    """A pass that is about to start from DTensors. Whoever asks for it can read its `schedule` afterwards."""

    def __init__(self, layouts: Sequence[Layout | None]) -> None:
        self.layouts = layouts  # of the tensor that each root is a shard of
        self.schedule = UNPLANNED


_request: ContextVar[Request | None] = ContextVar("request", default=None)


@contextlib.contextmanager
def requesting(layouts: Sequence[Layout | None]) -> Iterator[Request]:
    token = _request.set(request := Request(layouts))
    try:
        yield request
    finally:
        _request.reset(token)


def _run_planned(
    run: Kernel,
    roots: Sequence[Tensor | GradientEdge],
    seeds: Sequence[Tensor | None],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor | GradientEdge],
    *args: Any,
    accumulate_grad: bool,
    **kwargs: Any,
) -> Any:
    request = _request.get() or Request([None] * len(roots))
    _request.set(None)  # a pass inside this one has other roots
    current_schedule.get().catch_up()
    is_valid = all(getattr(each, "requires_grad", True) for each in (*roots, *inputs))  # or PyTorch will say why not
    can_plan = is_valid and not create_graph and acting_rank.get() is None and not private.is_transforming()
    if can_plan and (any(layout is not None for layout in request.layouts) or _leads_into_a_mesh(roots)):
        graph = _graph(roots, request.layouts, inputs, accumulate_grad)
        request.schedule = _planned(graph, request.layouts, accumulate_grad)
    token = current_schedule.set(request.schedule)
    try:
        results = run(
            roots, seeds, retain_graph, create_graph, inputs, *args, accumulate_grad=accumulate_grad, **kwargs
        )
        if request.schedule.catch_up():  # the collective that it waited for got no gradient
            accumulators.end_pass()
        return results
    finally:
        current_schedule.reset(token)


def _leads_into_a_mesh(roots: Sequence[Tensor | GradientEdge]) -> bool:
    """Whether a pass from plain tensors has anything to plan."""
    if not borders.has_exits.is_set():
        return False
    return _graph(roots, [None] * len(roots), (), False).has_any(lambda meaning: not isinstance(meaning, Kind))


def _graph(
    roots: Sequence[Tensor | GradientEdge],
    layouts: Sequence[Layout | None],
    inputs: Sequence[Tensor | GradientEdge],
    accumulates: bool,
) -> Graph:
    graph = Graph(
        [
            (entered(*edge_of(root))[0], even_along_replicas(layout) if layout else None)
            for root, layout in zip(roots, layouts)
        ],
        {entered(*edge_of(each))[0] for each in inputs} or None,
        functools.partial(_meaning, accumulates),
        private.age_of,
        kernels=_kernels,
    )
    return graph._replace(age=age_of, edges=edges_of) if has_compiled.is_set() else graph


def _planned(graph: Graph, layouts: Sequence[Layout | None], accumulates: bool) -> Schedule:
    polled = [layout.mesh for layout in layouts if layout is not None] if private.current_backward_pass() < 0 else None
    if not accumulates:
        return planned(graph, None, False, polled)
    return planned(graph, accumulators.RECEIVER, accumulators.is_deferring(), polled)


def _meaning(accumulates: bool, node: Node) -> Meaning:
    node_class: type = type(node)
    if node_class is Inner:
        return node.meaning
    kind = _kind_of(node_class)
    if kind is Kind.OPAQUE:
        return getattr(node, "label", kind)
    if kind is Kind.KERNEL:
        _kernels.add(node_class)
    if kind is not None:
        return kind
    shard = node.variable
    accumulator: accumulators.Accumulator | None = shard.__dict__.get("_accumulator")
    return Kind.KERNEL if accumulator is None else accumulator.leaf(shard, accumulates)


def inner_meaning(node: Node) -> Kind | Mark:
    """That of a node which is to be compiled."""
    meaning = _meaning(False, node)
    if _UNREPEATABLE_IF_COMPILED.search(type(node).__name__):
        return Kind.UNREPEATABLE
    return meaning if isinstance(meaning, (Kind, Mark)) else Kind.KERNEL


@functools.lru_cache(maxsize=4096)
def _kind_of(node_class: type) -> Kind | None:
    """None for the nodes of leaves."""
    name = node_class.__name__
    if private.function_of(node_class) is not None or name == "CppFunction":
        return Kind.OPAQUE
    if hasattr(node_class, "variable"):
        return None
    unrepeatable = _UNREPEATABLE if torch.accelerator.current_accelerator() is None else _UNREPEATABLE_ON_DEVICE
    return Kind.UNREPEATABLE if unrepeatable.search(name) or name == "CopySlices" else Kind.KERNEL


def plan_backward_passes() -> None:
    private.intercept_backward(_run_planned)
