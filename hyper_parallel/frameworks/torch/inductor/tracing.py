"""Runs kernels and moves on fake tensors, and notes the operators that they and their backward passes come down to.

The fake forward pass leaves an autograd graph, which is kept. Running that is how a backward pass is traced, so it is
the library's own code that decides what moves there, for the very sums that the real pass has planned.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from hyper_parallel.base import Framework, tree
from hyper_parallel.capture import Move, Node, Value, evaluate
from hyper_parallel.capture.modes import ModeStack
from hyper_parallel.capture.runs import Run
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.inductor import operators
from hyper_parallel.frameworks.torch.inductor.operators import Action
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Layout
from hyper_parallel.tensor import enclosing_op, note_plain, replicated_shards
from hyper_parallel.tensor.gradients.schedule import Schedule, current_schedule
from hyper_parallel.tensor.moves.steps import carrier, carry
from hyper_parallel.tensor.trace import active_traces, forward_site
from hyper_parallel.transport.base import Collective, Post

Site = tuple[str, str] | None

_REPLICATED = inspect.unwrap(replicated_shards)


class Traced(NamedTuple):
    """A graph, whose last output is a token, and the actions that it numbers."""

    module: GraphModule
    actions: list[Action]


class _Tracer:
    """Makes graphs in which a collective is an operator."""

    def __init__(self) -> None:
        self.mode = private.fake_mode()
        self.site: Site = None
        self._actions: list[Action] = []

    def fakes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self.mode:
            return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors]

    def trace(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Traced:
        def with_token(*args: Tensor) -> tuple[Tensor, ...]:
            self._token = torch.zeros(1, device=args[0].device if args else "cpu")
            # The tracer's own mode would lose the arguments that some functions withhold from modes.
            with contextlib.ExitStack() as stack:
                for _ in private.function_modes()[modes:]:
                    stack.enter_context(private.without_top_mode())
                return *function(*args), self._token

        modes, self._actions, token = len(private.function_modes()), [], carrier.set(self._carry)
        try:
            with self.mode:
                module = make_fx(with_token)(*inputs)
        finally:
            carrier.reset(token)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding_dense_backward.default):
            node.target = torch.ops.hyper_parallel.embedding_backward.default
        module.graph.eliminate_dead_code()
        module.recompile()
        return Traced(module, self._actions)

    def act(self, action: Action, tensors: list[Tensor], lengths: Sequence[int] = ()) -> list[Tensor]:
        self._actions.append(action)
        with torch.no_grad():
            *results, self._token = operators.communicate(tensors, len(self._actions) - 1, list(lengths), self._token)
        return results

    def _carry(self, collective: Collective, xp: Framework, posts: list[Post]) -> list[Tensor]:
        blanks = [post._replace(buffer=None) for post in posts]
        action = functools.partial(_carry, collective._replace(op=enclosing_op.get() or collective.op), xp, blanks)
        lengths = [post.result_length(collective.kind) for post in posts]
        return self.act(functools.partial(_at, self.site, action), [post.buffer for post in posts], lengths)


def _carry(collective: Collective, xp: Framework, posts: list[Post], buffers: list[Tensor]) -> list[Tensor]:
    return carry(collective, xp, [post._replace(buffer=buffer) for post, buffer in zip(posts, buffers)])


def _at(site: Site, action: Action, tensors: list[Tensor]) -> list[Tensor]:
    """A site without a line gets that of the graph's call."""
    if not active_traces or site is None:
        return action(tensors)
    token = forward_site.set((site[0] or (forward_site.get() or site)[0], site[1]))
    try:
        return action(tensors)
    finally:
        forward_site.reset(token)


def _note(layout: Layout, op: str, tensors: list[Tensor]) -> list[Tensor]:
    note_plain(layout.mesh, tensors, op)
    return []


class Forward:
    """A run, traced for inputs like `examples`. Its graph is of use only if nothing is `outside` and it has no `cuts`.

    The graph gives the `outputs`, and then the `extras` that autograd has saved. The views among the run's outputs are
    to be made afterwards by the nodes in `views`, so that they alias what they would and autograd knows it.
    """

    def __init__(self, run: Run, examples: Sequence[Tensor], visible: Collection[Value]) -> None:
        self.outside: set[Node] = set()  # that cannot be in a graph
        self.cuts: set[Node] = set()  # that must begin one
        self.views: list[Node] = []
        self.outputs: dict[Value, Tensor] = {}
        self.saved: list[Tensor] = []
        self.extras: list[Tensor] = []  # those that are neither inputs nor outputs
        self._run, self._visible, self._tracer = run, visible, _Tracer()
        self._unpacked: Sequence[Tensor] = ()
        is_tracking, is_enabled = not torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with contextlib.nullcontext() if is_tracking else torch.inference_mode(False):
            pairs = zip(self._tracer.fakes(examples), examples)
            self.inputs = [fake.requires_grad_(is_tracking and x.requires_grad) for fake, x in pairs]
            with torch.set_grad_enabled(is_enabled), torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                self.traced = self._tracer.trace(self._forward, self.inputs)

    def _pack(self, x: Tensor) -> int:
        if not any(x is each for each in self.saved):
            self.saved.append(x)
        return next(place for place, each in enumerate(self.saved) if each is x)

    def _unpack(self, place: int) -> Tensor:
        return self._unpacked[place]

    def _forward(self, *inputs: Tensor) -> list[Tensor]:
        values, exposed, aliasing = dict(zip(self._run.inputs, inputs)), set[Value](), list[Node]()
        with contextlib.closing(self._in_their_modes()) as nodes:
            for node in nodes:
                given, made = [values[value] for value in node.reads()], self._results(node, values)
                values.update(made)
                # A user may ask for the gradient of what is visible, so all its uses must be autograd's to see.
                if any(x.requires_grad for x in made.values()) and not exposed.isdisjoint(node.reads()):
                    self.cuts.add(node)
                if node in self.cuts or node in self.outside:
                    exposed.clear()
                if node not in self.outside:
                    exposed.update(value for value, x in made.items() if x.requires_grad and value in self._visible)
                pairs = *itertools.product(made.values(), given), *itertools.combinations(made.values(), 2)
                if any(itertools.starmap(private.shares_memory, pairs)):
                    aliasing.append(node)
        wanted = dict.fromkeys(self._run.outputs)
        for node in reversed(aliasing):
            if any(value in wanted for value in node.sets()):
                self.views.insert(0, node)
                wanted = dict.fromkeys([*(value for value in wanted if value not in set(node.sets())), *node.reads()])
        self.outside.update(node for node in self.views if isinstance(node, Move))  # which must keep their order
        self.outputs = {value: values[value] for value in wanted if value not in self._run.inputs}
        known = set(map(id, (*inputs, *self.outputs.values())))
        self.extras = [x for x in self.saved if id(x) not in known]
        return [*self.outputs.values(), *self.extras]

    def _in_their_modes(self) -> Generator[Node, None, None]:
        stack, modes = ModeStack(self._run.frontend.modes), self._run.nodes[0].modes
        try:
            for node in self._run.nodes:
                if modes and node.modes and node.modes != modes:
                    stack.switch(modes, node.modes)
                    modes = node.modes
                yield node
        finally:
            stack.leave()

    def _results(self, node: Node, values: dict[Value, Tensor]) -> dict[Value, Tensor]:
        args, kwargs = evaluate((node.args, node.kwargs), values.__getitem__)
        self._tracer.site = node.site
        try:
            result = (self._replicated if node.function is _REPLICATED else node.function)(*args, **kwargs)
            made = dict(_bound(node.results, result))
            if not all(is_traceable(x) and not (x.is_leaf and x.requires_grad) for x in made.values()):
                self.outside.add(node)
        except Exception:  # such as a kernel that reads values, or that takes them to NumPy
            self.outside.add(node)
            return {value: self._run.frontend.stand_in(value.description) for value in node.sets()}
        for x in made.values() if isinstance(node, Move) else ():
            if x.grad_fn is not None:
                x.grad_fn.register_prehook(lambda _: setattr(self._tracer, "site", node.site))
        return made

    def _replicated(self, xp: Framework, value: Tensor, layout: Layout, op: str, checked: bool = True) -> list[Tensor]:
        transport = current_transport()
        if checked and (transport.sampling or transport.checking):
            self._tracer.act(functools.partial(_note, layout, op), [value])
        shards: list[Tensor] = _REPLICATED(xp, value, layout, op, checked=False)
        return shards

    def backward(self, fed: Sequence[int], wanted: Sequence[int], schedule: Schedule) -> tuple[Traced, list[int]]:
        """A graph from `saved` and the gradients of the outputs `fed`, and which of the inputs `wanted` it reaches."""
        outputs, reached = list(self.outputs.values()), list[int]()
        roots, inputs = [outputs[place] for place in fed], [self.inputs[place] for place in wanted]

        def run(*args: Tensor) -> list[Tensor]:
            self._unpacked, seeds = args[: len(self.saved)], args[len(self.saved) :]
            grads = private.unplanned_gradients(roots, seeds, inputs)
            reached.extend(place for place, grad in zip(wanted, grads) if grad is not None)
            return tree.leaves(grads, torch.is_tensor)

        with self._tracer.mode:
            seeds = [x.new_empty(x.shape) for x in roots]
        token = current_schedule.set(schedule)
        try:
            with torch.no_grad(), private.without_autocast():
                return self._tracer.trace(run, self._tracer.fakes([*self.saved, *seeds])), reached
        finally:
            current_schedule.reset(token)


def is_traceable(x: Tensor) -> bool:
    """A graph knows nothing of a complex tensor's lazy conjugation."""
    return x.layout is torch.strided and not (x.is_complex() or x.is_nested or x.is_quantized or x.is_neg())


def _bound(results: object, result: Tensor) -> Iterator[tuple[Value, Tensor]]:
    if isinstance(results, Value):
        yield results, result
    elif isinstance(results, list):
        for pair in zip(results, result, strict=True):
            yield from _bound(*pair)
