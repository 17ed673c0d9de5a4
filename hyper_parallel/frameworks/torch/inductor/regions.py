"""Puts a compiled graph in the place of each run of a tape, or of as few pieces of it as can be."""

import inspect
from collections.abc import Callable, Collection, Hashable, Sequence

import torch
from torch import Tensor

from hyper_parallel.base.modules import takes_any_tensors
from hyper_parallel.capture import Compute, Node, Tape, Value
from hyper_parallel.capture.runs import Run, with_runs_rewritten
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.inductor.graphs import Graph
from hyper_parallel.frameworks.torch.inductor.tracing import Forward, is_traceable
from hyper_parallel.tensor import note_plain
from hyper_parallel.tensor.gradients.borders import move_across

FEWEST_KERNELS = 4  # in a graph. Calling one costs as much as several kernels do

_KEPT_OUT = (inspect.unwrap(move_across), inspect.unwrap(note_plain), Tensor.retain_grad, Tensor.record_stream)
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def with_graphs(tape: Tape) -> Tape:
    """The pass. It compiles nothing, so a recording that is never replayed costs no more than any other."""
    return with_runs_rewritten(tape, _joins, lambda run: _as_region(run, run.outputs))


def _joins(run: Sequence[Node], node: Node) -> bool:
    """Of the modes, only the last two, for autocast and gradients, may change within a graph."""
    return node.function not in _KEPT_OUT and (not run or (node.modes or ())[:-2] == (run[0].modes or ())[:-2])


def _as_region(run: Run, visible: Collection[Value]) -> Sequence[Node]:
    if sum(isinstance(node, Compute) and any(node.sets()) for node in run.nodes) < FEWEST_KERNELS:
        return run.nodes
    return [run.as_node(_Region(run, set(visible)))]


class _Region:
    """A run as a function, which is compiled when it is first called."""

    def __init__(self, run: Run, visible: Collection[Value]) -> None:
        self._run, self._visible, self._as_recorded = run, visible, run.function(run.nodes)
        self._compiled: dict[Hashable, Callable[..., list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """A graph saves other tensors than the recording did, and shows no kernel to a mode or a subclass."""
        is_watched = not takes_any_tensors(private.saving_hooks()) or private.dispatch_modes()
        if is_watched or not _PLAIN.issuperset(map(type, inputs)):
            return self._as_recorded(*inputs)
        key = tuple(map(self._run.frontend.describe_plain, inputs))
        function = self._compiled.get(key)
        if function is None:
            function = self._compiled[key] = self._built(inputs)
        return function(*inputs)

    def _built(self, inputs: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        run = self._run
        if not all(is_traceable(x) and not x.is_meta for x in inputs):
            return self._as_recorded
        forward = Forward(run, inputs, self._visible)
        if not forward.outside and not forward.cuts:
            call = Node(Graph(forward), tuple(run.inputs), {}, list(forward.outputs), run.nodes[0].modes)
            return run.function([call, *forward.views])

        def joins(piece: Sequence[Node], node: Node) -> bool:
            return node not in forward.outside and not (piece and node in forward.cuts)

        tape = Tape(run.frontend, run.nodes, run.outputs, (), ())
        return run.function(with_runs_rewritten(tape, joins, lambda piece: _as_region(piece, self._visible)).nodes)
