"""What each node of a graph can do along one mesh axis.

A call's strategies are found by making it, on shapes alone, with its operands in many layouts. So they are just what
its rule, its phases and the dispatcher would do in a real run, for a user's op as for the library's.

A replicated tensor's gradient is either the same on all ranks, or a sum of unequal terms, which must be added up
somewhere. A strategy says of which replicated operands it makes the gradient *unequal*, and of which replicated results
it can take such a gradient.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import Array, DType, framework_named, tree
from hyper_parallel.base.ledger import Ledger, Work
from hyper_parallel.capture.frontend import frontend_named
from hyper_parallel.dispatch.dispatcher import Dispatched, observed
from hyper_parallel.layout import Blocked, DeviceMesh, Layout, Split, resolve
from hyper_parallel.plan.planner import plan_move
from hyper_parallel.search.copies import as_first_rank
from hyper_parallel.search.dims import Cut, Dim, Dims
from hyper_parallel.search.graph import Form, Gap, Graph, Node, Op, Role
from hyper_parallel.tensor import wrap

_AXIS = "ranks"
_MOST_MIXED = 8  # operands. Pairs of more, such as a deep LSTM's weights, would make tables of millions of rows
_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}

Layouts = tuple[Layout, ...]


class Collective(NamedTuple):
    kind: str
    nbytes: float  # that a rank receives
    is_backward: bool
    tensors: tuple[int, ...]  # those of the node whose splits over other axes shrink it


class Strategy(NamedTuple):
    layouts: Layouts  # of the operands, and then of the results
    unequal: tuple[bool, ...]
    collectives: tuple[Collective, ...] = ()
    work: Work = Work()  # of the forward pass


class _Outcome(NamedTuple):
    """What a call came to."""

    results: Layouts
    moves: tuple[tuple[str, int], ...]  # the kind of each collective, and its bytes
    work: Work


def is_replicated(layout: Layout) -> bool:
    return not layout.sharded_axes and not layout.pending


class AxisStrategies:
    """The strategies of all nodes along an axis of `size` ranks."""

    def __init__(self, graph: Graph, framework: str, size: int, dims: Dims | None) -> None:
        self.size, self._graph, self._mesh = size, graph, DeviceMesh((size,), (_AXIS,))
        self._xp, self._modes = framework_named(framework), frontend_named(framework).modes
        self._outcomes: dict[tuple[Op, Layouts], _Outcome | None] = {}
        self._wholes = [Layout.replicated(self._mesh, shape).interned() for shape in graph.shapes]
        self._likes: dict[DType, Array] = {}
        with as_first_rank(self._mesh, framework) as self._ledger:
            self.dims = dims or Dims(graph, list(self._ties()))
            self.of = self._all_strategies()
        self._likes.clear()

    # Layouts

    def whole(self, variable: int) -> Layout:
        return self._wholes[variable]

    def split(self, variable: int, dim: int) -> Layout:
        """The one way in which a plan may split a dim."""
        return _split(self.whole(variable), dim, self.dims.cut((variable, dim)))

    def split_dim(self, variable: int, layout: Layout) -> int:
        """The dim that `layout` splits in that way, or -1."""
        dim = next((dim for dim, split in enumerate(layout.splits) if split.axes), -1)
        return dim if dim >= 0 and layout == self.split(variable, dim) else -1

    def _choices(self, variable: int) -> list[Layout]:
        dims = [dim for dim in range(len(self._graph.shapes[variable])) if self.dims.pieces((variable, dim)) > 1]
        return [self.whole(variable), *(self.split(variable, dim) for dim in dims)]

    # Making calls

    def _outcome(self, op: Op, layouts: Layouts) -> _Outcome | None:
        if (op, layouts) not in self._outcomes:
            self._outcomes[op, layouts] = self._make(op, layouts, self._ledger)
        return self._outcomes[op, layouts]

    def _make(self, op: Op, layouts: Layouts, ledger: Ledger) -> _Outcome | None:
        assert op.function is not None
        operands = list(map(self._hollow, op.operands, layouts))
        args, kwargs = tree.map_leaves(lambda gap: operands[gap.number], op.arguments, lambda x: type(x) is Gap)
        dispatched: list[Dispatched | None] = []
        with contextlib.ExitStack() as stack:
            for mode, recorded in zip(self._modes, op.modes):
                if mode.get() != recorded:
                    stack.enter_context(mode.entered(recorded))
            stack.callback(observed.reset, observed.set(dispatched))
            ledger.start_step()
            try:
                results = op.results_among(operands, op.function(*args, **kwargs))
            except Exception:  # whatever a real run would raise, which a plan must then avoid
                return None
        if [x.spec.shape for x in results] != [form.shape for form in op.results]:
            return None
        if all(map(is_replicated, layouts)) and (
            names := [each.executable.decision.why.op for each in dispatched if each]
        ):
            own = getattr(op.function, "__name__", "").strip("_")
            op.name = own if len(names) > 1 and own.isidentifier() else names[-1]
        transfers = [event.starts for event in ledger.events if event.starts]
        moves = tuple((each.kind, max(each.received, each.sent)) for each in transfers)
        return _Outcome(tuple(x.spec.layout for x in results), moves, ledger.work)

    def _hollow(self, form: Form, layout: Layout) -> Any:
        xp = self._xp
        if form.dtype not in self._likes:
            self._likes[form.dtype] = xp.from_numpy(np.zeros(form.dtype.itemsize, np.uint8), None, form.dtype)
        return wrap(xp, [xp.empty(layout.local_shape(0), self._likes[form.dtype])], layout)

    def _ties(self) -> Iterator[list[Dim]]:
        """Dims of one size are tied if splitting any of them gives the same result, for free."""
        shapes = self._graph.shapes
        for node in self._graph.nodes:
            if node.op.role is Role.PIN:
                yield from ([(each, dim) for each in node.variables] for dim in range(len(shapes[node.results[0]])))
            found: dict[tuple[int, Layouts], dict[int, Dim]] = {}
            wholes = list(map(self.whole, node.operands)) if node.op.role is Role.CALL else []
            for place, (variable, whole) in enumerate(zip(node.operands, wholes)):
                for dim, size in ((dim, size) for dim, size in enumerate(shapes[variable]) if size > 1):
                    layout = whole.with_dims({dim: Split.chunked(size, self._mesh.axes)})
                    outcome = self._outcome(node.op, (*wholes[:place], layout, *wholes[place + 1 :]))
                    if outcome is not None and not outcome.moves:
                        found.setdefault((size, outcome.results), {})[place] = variable, dim
            for (size, results), tied in found.items():
                yield [
                    *tied.values(),
                    *(
                        (variable, dim)
                        for variable, layout in zip(node.results, results)
                        for dim, split in enumerate(layout.splits)
                        if split.axes and split.size == size
                    ),
                ]

    # Strategies

    def _all_strategies(self) -> dict[Node, list[Strategy]]:
        """Layouts spread from node to node until no new one appears, since repeated layers make a cycle."""
        domains = [{self.whole(variable): None} for variable in range(len(self._graph.shapes))]
        strategies: dict[Node, list[Strategy]] = {}
        seen: dict[Node, list[int]] = {}
        while stale := [
            node for node in self._graph.nodes if seen.get(node) != [len(domains[each]) for each in node.operands]
        ]:
            for node in stale:
                seen[node] = [len(domains[each]) for each in node.operands]
                strategies[node] = list(self._strategies(node, [list(domains[each]) for each in node.operands]))
                for strategy in strategies[node]:
                    for variable, layout in zip(node.results, strategy.layouts[len(node.operands) :]):
                        domains[variable][layout] = None
        return strategies

    def _strategies(self, node: Node, domains: list[list[Layout]]) -> Iterator[Strategy]:
        op = node.op
        if op.role is Role.CALL:
            wholes = tuple(map(self.whole, node.operands))
            base = self._outcome(op, wholes) or _Outcome(tuple(map(self.whole, node.results)), (), op.work)
            yield from _with_gradients(op, wholes, base._replace(work=op.work))
            for layouts in dict.fromkeys(self._combinations(node, domains)):
                outcome = None if layouts == wholes else self._outcome(op, layouts)
                if outcome is not None and not self._is_for_a_pin(node, layouts, outcome):
                    yield from _with_gradients(op, layouts, _as_recorded(op, layouts, outcome, base.work))
            return
        choices = self._choices(node.results[0])
        if op.role is Role.PIN:
            for source in domains[0]:
                for target in dict.fromkeys([source, *([] if node.is_fixed else choices)]):
                    yield from _moves(op.results[0], source, target)
            return
        for layout in choices[: 1 if node.is_fixed or op.role is Role.CONSTANT else None]:
            for unequal in _ways(op.results[0], layout):
                yield Strategy((layout,), (unequal,))

    def _is_for_a_pin(self, node: Node, layouts: Layouts, outcome: _Outcome) -> bool:
        """Whether a call settles a sum that a pin just before it could settle as well."""
        is_pinned = (layout.pending and each in self._graph.pinned for each, layout in zip(node.operands, layouts))
        return bool(outcome.moves) and any(is_pinned)

    def _combinations(self, node: Node, domains: list[list[Layout]]) -> Iterator[Layouts]:
        """The operands' layouts that are worth a try: each alone, those that go together, and two such groups."""
        op, wholes = node.op, [domain[0] for domain in domains]

        def combined(chosen: Iterable[tuple[int, Layout]]) -> Layouts:
            layouts = dict(enumerate(wholes)) | dict(chosen)
            return tuple(layouts.values())

        groups: dict[object, dict[int, Layout]] = {}
        for place, variable in enumerate(node.operands):
            for layout in domains[place][1:]:
                yield combined([(place, layout)])
                outcome = self._outcome(op, combined([(place, layout)]))
                dims = [dim for dim, split in enumerate(layout.splits) if split.axes]
                keys: list[object] = [layout.pending or (self.dims.classes[variable, dims[0]], layout.splits[dims[0]])]
                keys += [outcome.results] if outcome is not None and not outcome.moves and dims else []
                for key in keys:
                    groups.setdefault(key, {}).setdefault(place, layout)
        joined = [list(group.items()) for group in groups.values()]
        for group in joined:
            yield combined(group)
            yield from map(combined, itertools.combinations(group, len(group) - 1) if len(group) > 2 else ())
        is_mixing = op.work.flops or not all(form.dtype.is_inexact for form in op.operands)
        for first, second in itertools.combinations(joined if len(wholes) <= _MOST_MIXED else (), 2):
            is_pending = first[0][1].pending or second[0][1].pending
            if is_pending:  # a term meets each single split
                yield from map(combined, itertools.product(first, second))
            if (is_mixing or is_pending) and not dict(first).keys() & dict(second).keys():
                yield combined(first + second)


@functools.lru_cache(4096)
def _split(whole: Layout, dim: int, cut: Cut) -> Layout:
    return whole.with_dims({dim: resolve(Blocked(_AXIS, *cut), whole.sizes[dim], whole.mesh)}).interned()


@functools.lru_cache(4096)
def share_of(layout: Layout) -> float:
    """The part of a tensor that the busiest rank holds."""
    share = 1.0
    for split in layout.splits:
        share *= int(split.lengths().max()) / split.size if split.axes and split.size else 1.0
    return share


def _as_recorded(op: Op, layouts: Layouts, outcome: _Outcome, whole: Work) -> _Outcome:
    """With the work scaled to that of the recorded call, whose operands may have been strided."""
    traffic = outcome.work.traffic / whole.traffic if whole.traffic else min(map(share_of, layouts + outcome.results))
    added = outcome.work.kernels - whole.kernels
    work = Work(outcome.work.flops, op.work.traffic * traffic, op.work.kernels + added, op.work.ops)
    return outcome._replace(work=work)


def _ways(form: Form, layout: Layout) -> Sequence[bool]:
    """Whether the gradient of a result may be unequal."""
    return (False, True) if form.needs_grad and is_replicated(layout) else (False,)


def _with_gradients(op: Op, operands: Layouts, outcome: _Outcome) -> Iterator[Strategy]:
    """The strategies of a call with this outcome. Its backward pass mirrors its collectives."""
    layouts, forms = operands + outcome.results, op.forms
    forward = [Collective(kind, nbytes, False, _carriers(op, layouts, kind, nbytes)) for kind, nbytes in outcome.moves]
    mirrored = [each._replace(kind=_ADJOINTS.get(each.kind, each.kind), is_backward=True) for each in forward]
    is_whole = all(map(is_replicated, outcome.results))
    free = [True in _ways(*each) for each in zip(forms, layouts)]
    count = len(operands)
    for unequal in (False, True) if any(free[count:]) else (False,):
        is_even = is_whole and not unequal
        flags = [
            is_free and (unequal if place >= count else not is_even and not _is_addend(op, place, outcome.results))
            for place, is_free in enumerate(free)
        ]
        backward = mirrored if op.is_differentiated and not is_even else []
        yield Strategy(layouts, tuple(flags), (*forward, *backward), outcome.work)
    shape = op.results[0].shape
    has_weight = count > 1 and shape and any(form.needs_grad and form.shape != shape for form in op.operands)
    if has_weight and free[count] and is_whole and not op.is_view and not op.written:  # where a pass can sum early
        total = _move(op.results[0], _terms(layouts[count]), layouts[count], True, (count,))
        yield Strategy(layouts, (*[False] * count, *free[count:]), (*forward, *total), outcome.work)


def _is_addend(op: Op, place: int, results: Layouts) -> bool:
    """Whether an operand is counted once in a pending result, so that all ranks know its whole gradient."""
    shape = op.operands[place].shape
    return bool(results[0].pending) and (len(shape) < 2 if op.work.flops else shape == op.results[0].shape)


def _carriers(op: Op, layouts: Layouts, kind: str, nbytes: int) -> tuple[int, ...]:
    """The tensors of a call that a collective is just the size for. Any other, as in routing, goes with its result."""
    ranks = layouts[0].mesh.size()
    whole = nbytes * ranks / (ranks - 1) * {"all_reduce": 0.5, "all_to_all": ranks, "permute": ranks - 1}.get(kind, 1)
    fitting = [
        place
        for place, (form, layout) in enumerate(zip(op.forms, layouts))
        if 0.8 * whole <= form.nbytes <= 1.25 * whole and not is_replicated(layout)
    ]
    return tuple([place for place in fitting if place < len(op.operands)] or fitting or [len(op.operands)])


def _terms(layout: Layout) -> Layout:
    return layout.with_partial(_AXIS)


def _moves(form: Form, source: Layout, target: Layout) -> Iterator[Strategy]:
    """The strategies of a pin."""
    for unequal in _ways(form, target):
        if source == target:
            yield Strategy((source, target), (unequal, unequal))
            continue
        collectives = _move(form, source, target, False, (0, 1))
        if form.needs_grad and not is_replicated(source):
            collectives += _move(form, _terms(target) if unequal else target, source.with_pending(()), True, (0, 1))
        copy = Work(0, 2 * form.nbytes * share_of(target), 1, 1)
        yield Strategy((source, target), (form.needs_grad and is_replicated(source), unequal), collectives, copy)


def _move(
    form: Form, source: Layout, target: Layout, is_backward: bool, tensors: tuple[int, ...]
) -> tuple[Collective, ...]:
    steps = [step for step in plan_move(source, target).steps if step.elements]
    return tuple(
        Collective(step.kind, int(step.incoming.max()) * form.dtype.itemsize, is_backward, tensors) for step in steps
    )
