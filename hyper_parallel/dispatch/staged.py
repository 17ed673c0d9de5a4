"""Runs an op on a stage of a pipeline. A process that does not host the stage only infers the results."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.base import Framework, tree
from hyper_parallel.base.dry import needs_values
from hyper_parallel.base.recording import not_replayable
from hyper_parallel.base.tree import Json
from hyper_parallel.dispatch.describe import is_tensor
from hyper_parallel.dispatch.executor import Args, Decision, Executable, Kwargs, operand_numbers
from hyper_parallel.dispatch.inferred import Inference, as_one_op
from hyper_parallel.dispatch.write import assign
from hyper_parallel.layout import Axis, Factor, Layout, Split, Stage
from hyper_parallel.tensor import (
    DTensor,
    Operand,
    Why,
    handed_over,
    hosted,
    is_dtensor,
    moved,
    on_stage,
    planned_of,
    replicated,
)
from hyper_parallel.tensor.moves.crossing import announce
from hyper_parallel.tensor.stages import running, stage_op

Decide = Callable[[Args, Kwargs], Decision]
Run = Callable[[Args, Kwargs], Any]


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
        self._inference = Inference(name, stage, writes, call, self._executable, self._announced)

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
            return self._inference(*args, **kwargs)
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
        with as_one_op() as op:
            result = executable.run(args, kwargs)
        if op.is_data_dependent:
            announce(self._stage, [_described(x.layout) for x in tree.leaves(result, is_dtensor)], self.decision.why)
        return result

    def _announced(self) -> list[Layout]:
        described = announce(self._stage, None, self.decision.why)
        if described is None:  # the stage has no ranks in a dry run
            raise needs_values(self._name)
        return [_layout_from(self._stage, each) for each in described]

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


def _described(layout: Layout) -> Json:
    return [[split.factors for split in layout.splits], layout.pending]


def _layout_from(stage: Stage, described: Any) -> Layout:
    dims, pending = described
    splits = [Split.of([Factor(tuple(map(Axis._make, axes)), tuple(bounds)) for axes, bounds in dim]) for dim in dims]
    return Layout.of(stage, splits, [(Axis._make(axis), reduction) for axis, reduction in pending])
