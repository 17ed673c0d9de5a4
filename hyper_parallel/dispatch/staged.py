"""Runs an op on a stage of a pipeline. A process that does not host the stage only infers the results.

A rule gives layouts, but neither element types nor what phases return. So such a process *rehearses* the op once, as a
rank of the stage, on constants and with no peers, and from then on makes placeholders like the results of that.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import Array, Framework, tree
from hyper_parallel.base.dry import needs_values
from hyper_parallel.base.ledger import count_op, counted
from hyper_parallel.base.recording import not_replayable
from hyper_parallel.base.tree import Json, Tree
from hyper_parallel.dispatch.describe import first_shard, is_tensor
from hyper_parallel.dispatch.executor import Args, Decision, Executable, Kwargs, operand_numbers
from hyper_parallel.dispatch.write import after_write, assign
from hyper_parallel.launch.world import current_transport, using_transport
from hyper_parallel.layout import Axis, Factor, Layout, Split, Stage
from hyper_parallel.tensor import (
    DTensor,
    Operand,
    TensorSpec,
    Why,
    handed_over,
    hosted,
    is_dtensor,
    moved,
    on_stage,
    planned_of,
    replicated,
    storage_of,
)
from hyper_parallel.tensor.moves.crossing import announce
from hyper_parallel.tensor.stages import StageOp, placeholder, running, stage_op, taking_turn, write_placeholder
from hyper_parallel.tensor.trace import untraced
from hyper_parallel.transport.dry import DryTransport

Decide = Callable[[Args, Kwargs], Decision]
Run = Callable[[Args, Kwargs], Any]


class _Result(NamedTuple):
    """One tensor that an op returns."""

    spec: TensorSpec
    like: Array
    is_tracked: bool
    strides: tuple[int, ...] | None
    operand: int | None  # its number, if it is one of the operands itself
    base: int | None  # the number of the operand that it is a view of


class _Outcome(NamedTuple):
    """What a rehearsal showed."""

    returned: Tree  # with a `_Result` for each tensor
    op: StageOp


class Staged:
    """Takes the place of an `Executable` for calls that have an operand on a stage.

    `decide` gives the decision for operands on `stage`, and `redispatch` runs a call whose operands have changed.
    """

    moves = ()

    def __init__(
        self,
        name: str,
        stage: Stage,
        writes: tuple[int, ...],
        decide: Decide,
        redispatch: Run,
        call: tuple[Args, Kwargs],
    ) -> None:
        self.decision = Decision(Why(name, ""), stage, (), None, (), writes)
        self._name, self._stage, self._decide, self._redispatch = name, stage, decide, redispatch
        self._structure = tree.structure(call, is_tensor)
        operands = tree.leaves_at(self._structure, call)
        self._xp: Framework = next(filter(is_dtensor, operands)).spec.xp
        self._written = operand_numbers(call[0], writes)
        self._is_mixed = not all(is_dtensor(x) and x.spec.layout.mesh == stage for x in operands)
        self._unscheduled = stage if writes else _heaviest_stage(operands, stage)
        self._executables: dict[tuple[int, ...], Executable] = {}  # by the hosted ranks, which differ in a rehearsal
        self._outcomes: dict[Hashable, _Outcome] = {}

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        not_replayable("runs on a pipeline's stages")
        if self._is_mixed:
            given = tree.leaves_at(self._structure, (args, kwargs))
            stage = self._unscheduled if running.turn is None else self._stage
            entered = [self._entered(x, stage, number in self._written) for number, x in enumerate(given)]
            if any(new is not old for new, old in zip(entered, given)):
                return self._run_entered(given, entered, args, kwargs)
        ranks = hosted(self._stage)
        if not ranks:
            return self._inferred(args, kwargs)
        executable = self._executable(ranks, args, kwargs)
        outputs = executable.decision.outputs
        if outputs is None or any(layout.shape is None for layout in outputs):
            return self._run_watched(executable, args, kwargs)
        if (layer := executable.decision.layer) and (turn := running.turn):
            executable = executable.with_kernels(lambda kernel: turn.product_kernel(kernel, layer))
        return executable.run(args, kwargs)

    def _executable(self, ranks: tuple[int, ...], args: Args, kwargs: Kwargs) -> Executable:
        if ranks not in self._executables:
            self._executables[ranks] = Executable(self._decide(args, kwargs), args, kwargs)
        return self._executables[ranks]

    def _run_watched(self, executable: Executable, args: Args, kwargs: Kwargs) -> Any:
        """Run an op that may turn out to have results whose shapes the other stages cannot infer."""
        if stage_op.get() is not None:
            return executable.run(args, kwargs)
        with _as_one_op() as op:
            result = executable.run(args, kwargs)
        if op.is_data_dependent:
            announce(self._stage, [_described(x.layout) for x in tree.leaves(result, is_dtensor)], self.decision.why)
        return result

    # Operands from elsewhere

    def _entered(self, x: Operand, stage: Stage, is_written: bool) -> Operand:
        """`x` on `stage`, or as it is if it is a plain constant."""
        name = self._name
        if not isinstance(x, DTensor):
            if not is_written and not self._xp.needs_grad(x):
                return x
            x = replicated(x, stage, name)
        elif x.spec.layout.mesh == stage:
            return x
        elif is_written and moves_on(x):
            return handed_over(x, stage, name)
        else:
            x = on_stage(x, stage, name)
        return moved(x, x.spec.layout, self.decision.why, own=True) if is_written else x

    def _run_entered(self, given: list[Operand], entered: list[Operand], args: Args, kwargs: Kwargs) -> Any:
        result = self._redispatch(*tree.replace_at(self._structure, (args, kwargs), iter(entered)))
        for number in self._written:
            if not is_dtensor(given[number]) or given[number].spec.layout.mesh != self._stage:
                assign(given[number], entered[number], self._name)
        return args[self.decision.writes[0]] if self._written else result

    # Outside the stage

    def _inferred(self, args: Args, kwargs: Kwargs) -> Any:
        xp, operands = self._xp, tree.leaves_at(self._structure, (args, kwargs))
        shards = list(map(first_shard, operands))
        tracked = tuple(map(xp.needs_grad, shards))
        key = tracked, xp.autocast_mode()
        outcome = self._outcomes.get(key) or self._outcomes.setdefault(key, self._rehearsed(args, kwargs, tracked))
        count_op()
        for effect in outcome.op.effects:
            effect()
        for number in self._written:
            if running.turn is not None:
                running.turn.check_running(self._stage)
            write_placeholder(xp, shards[number], shards)
            after_write(operands[number])
        returned = self._as_announced(outcome.returned) if outcome.op.is_data_dependent else outcome.returned

        def made(result: _Result) -> DTensor:
            if result.operand is not None:
                return operands[result.operand]
            if result.base is not None and result.is_tracked and shards[result.base].shape == (0,):
                shard = xp.reshape(shards[result.base], (0,))  # a view, so that a write to it reaches the base's graph
            else:
                shard = placeholder(xp, result.like, shards if result.is_tracked else ())
            tensor: DTensor = xp.wrap([shard], result.spec)
            if result.strides:
                tensor.whole_strides = result.strides
            if result.base is not None:
                storage_of(operands[result.base]).add(tensor)
            return tensor

        return made(returned) if _is_result(returned) else tree.map_leaves(made, returned, _is_result)

    def _as_announced(self, returned: Tree) -> Tree:
        described = announce(self._stage, None, self.decision.why)
        if described is None:  # the stage has no ranks in a dry run
            raise needs_values(self._name)
        layouts = (_layout_from(self._stage, each) for each in described)
        return tree.map_leaves(lambda x: x._replace(spec=x.spec.with_layout(next(layouts))), returned, _is_result)

    def _rehearsed(self, args: Args, kwargs: Kwargs, tracked: Sequence[bool]) -> _Outcome:
        """Floats are 1, which few kernels refuse. Integers are 0, which is a valid index.

        If that fails, integers are 1, and matrices are the identity, which can be inverted. They then lie as the
        kernel reads them, since no peer is there to send a part.
        """
        with contextlib.suppress(RuntimeError, ArithmeticError):
            return self._rehearsed_with(0, args, kwargs, tracked)
        try:
            return self._rehearsed_with(1, args, kwargs, tracked)
        except (RuntimeError, ArithmeticError) as error:
            vars(error).setdefault("__notes__", []).append(
                f"This came from running {self._name} on constants, to infer what it returns on {self._stage}. If "
                "their values are the problem, call it on full_tensor()."
            )
            raise

    def _rehearsed_with(self, integer: int, args: Args, kwargs: Kwargs, tracked: Sequence[bool]) -> _Outcome:
        xp, stage, own = self._xp, self._stage, current_transport().rank
        rank = stage.counterpart(own) if own is not None and own in stage.parent else stage.rank_list[0]
        given = tree.leaves_at(self._structure, (args, kwargs))
        peerless = using_transport(DryTransport(stage.parent, rank), keeps_caches=True)
        with peerless, taking_turn(None), untraced(), counted(0), _as_one_op(is_rehearsal=True) as op:
            first = self._executables.get((rank,)) if integer else None
            layouts = [None] * len(given) if first is None else first.decision.inputs
            operands = [
                _constant(x, layout or x.layout, rank, integer, each) if is_dtensor(x) else x
                for x, layout, each in zip(given, layouts, tracked)
            ]
            call = tree.replace_at(self._structure, (args, kwargs), iter(operands))
            executable = self._executable((rank,), *call)
            returned = (Executable(executable.decision, *call) if integer else executable).run(*call)

        def described(x: DTensor) -> _Result:
            same = next((number for number, each in enumerate(operands) if each is x), None)
            base = next((number for number, each in enumerate(operands) if _share_storage(each, x)), None)
            if base is None and self._executables[(rank,)].decision.returns_view:
                base = 0
            shard = x.shards[0]
            return _Result(x.spec, xp.empty((0,), shard), xp.needs_grad(shard), x.whole_strides, same, base)

        return _Outcome(tree.map_leaves(described, returned, is_dtensor), op)


def _heaviest_stage(operands: Sequence[Operand], latest: Stage) -> Stage:
    """Without a schedule, a token goes back to a tied table or a cache, rather than those coming to it."""
    held = Counter[Stage]()
    for spec in (x.spec for x in operands if isinstance(x, DTensor)):
        if isinstance(spec.layout.mesh, Stage):
            held[spec.layout.mesh] += math.prod(spec.shape) * spec.dtype.itemsize
    [(stage, most)] = held.most_common(1)
    return stage if most > 2 * (held.total() - most) else latest


def moves_on(x: Operand) -> bool:
    """Whether a write to `x` may take it to a later stage. Under a schedule, nothing can go back to its own."""
    is_staged = isinstance(x, DTensor) and isinstance(x.spec.layout.mesh, Stage)
    return is_staged and running.turn is not None and planned_of(x) is None


@contextlib.contextmanager
def _as_one_op(is_rehearsal: bool = False) -> Iterator[StageOp]:
    token = stage_op.set(op := StageOp(is_rehearsal))
    try:
        yield op
    finally:
        stage_op.reset(token)


def _is_result(value: object) -> bool:
    return type(value) is _Result


def _share_storage(operand: Operand, result: DTensor) -> bool:
    return isinstance(operand, DTensor) and storage_of(operand) is storage_of(result)


def _constant(x: DTensor, layout: Layout, rank: int, integer: int, is_tracked: bool) -> DTensor:
    """A tensor like `x`, as `rank` would hold it in `layout`."""
    spec, like, xp = x.spec.with_layout(layout), x.shards[0], x.spec.xp

    def make(_: object = None) -> list[Array]:
        shape = spec.layout.local_shape(rank)
        shard = xp.full(shape, 1 if spec.dtype.is_inexact else integer, like)
        if integer and spec.dtype.is_inexact and len(shape) > 1:
            shard = xp.keep(xp.from_numpy(np.eye(shape[-2], shape[-1], dtype=bool), like), shard, 0)
        return [shard]

    tensor: DTensor = xp.wrap(xp.autograd_node(make, lambda _: [None], [like]) if is_tracked else make(), spec)
    tensor.whole_strides = x.whole_strides
    return tensor


def _described(layout: Layout) -> Json:
    return [[split.factors for split in layout.splits], layout.pending]


def _layout_from(stage: Stage, described: Any) -> Layout:
    dims, pending = described
    splits = [Split.of([Factor(tuple(map(Axis._make, axes)), tuple(bounds)) for axes, bounds in dim]) for dim in dims]
    return Layout.of(stage, splits, [(Axis._make(axis), reduction) for axis, reduction in pending])
