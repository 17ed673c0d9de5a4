"""Runs the forward and backward passes of a batch's micro-batches, by a schedule."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from typing import cast

from hyper_parallel.base import Array, Framework, LayoutError, tree
from hyper_parallel.base.generators import restoring
from hyper_parallel.base.ledger import acting, ledgers
from hyper_parallel.base.passes import Passes, passes_for
from hyper_parallel.base.recording import not_replayable
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.layout import Layout, Stage, count
from hyper_parallel.ops.creation.factories import empty
from hyper_parallel.ops.creation.random import global_rngs
from hyper_parallel.tensor import (
    DTensor,
    Operand,
    Why,
    hosted,
    is_dtensor,
    moved,
    note_plain,
    on_stage,
    replicated,
    settled,
    share_values,
    wrap,
)
from hyper_parallel.tensor.gradients.buckets import summed_axes
from hyper_parallel.tensor.moves.crossing import start_transfer
from hyper_parallel.tensor.replicas import before_gradients
from hyper_parallel.tensor.stages import running, taking_turn
from hyper_parallel.training.pipeline.abridging import abridged
from hyper_parallel.training.pipeline.apply import Pipeline, on_entry
from hyper_parallel.training.pipeline.batches import fresh, micro_batches_of
from hyper_parallel.training.pipeline.draws import Draws
from hyper_parallel.training.pipeline.messages import Messages
from hyper_parallel.training.pipeline.schedules import (
    BACKWARD,
    FORWARD,
    WEIGHTS,
    Action,
    Schedule,
    ScheduleLike,
    schedule_from,
    timeline,
)
from hyper_parallel.training.pipeline.survey import connect, needs_connecting
from hyper_parallel.training.pipeline.turns import StageTurn, Step, TurnOver

LossFunction = Callable[[Tree], Operand]

_NAME = "pipeline_step"
_LOSS = Why(_NAME, "every rank gets the loss", asked=True)
_TIE = Why(_NAME, "a later stage uses a tied parameter", asked=True)
_SLACK = 3  # units of the timeline after a message is due, from which waiting for it is unlikely to stall its sender


def pipeline_step(
    loss_fn: LossFunction,
    batch: Tree,
    micro_batches: int | None = None,
    schedule: ScheduleLike = "1f1b",
    *,
    params: Iterable[Array] | None = None,
) -> DTensor | tuple[DTensor, tuple[DTensor, ...]]:
    """Run ``loss_fn(micro_batch)`` and its backward pass for each micro-batch, and return the sum of the losses.

    Args:
        loss_fn: calls a model from `hp.pipeline`, and returns one number. Each stage calls it, for each micro-batch.
        batch: a tensor, or lists, tuples and dicts of them, which are all cut along dim 0.
        micro_batches: how many to cut. Without it, `batch` is a list of micro-batches, of any shapes.
        schedule: "1f1b", "interleaved" or "zero_bubble", or a list of ``(kind, stage, micro_batch)`` for each rank.
        params: in MindSpore, the parameters to differentiate for. The result is then ``(loss, gradients)``.
    """
    not_replayable("runs a pipeline")
    if running.turn is not None:
        raise LayoutError("hp.pipeline_step was called inside another. Let loss_fn only compute the loss.")
    parts = micro_batches_of(batch, micro_batches)
    line = _pipeline_called_by(loss_fn, parts[0])
    first = line.stages[0]
    rows = schedule_from(schedule, first.parent.size(first.pipeline_axis), first.count, len(parts))
    return _Run(line, loss_fn, parts, None if params is None else list(params)).through(rows)


class _Found(BaseException):
    def __init__(self, line: Pipeline) -> None:
        self.line = line


def _pipeline_called_by(loss_fn: LossFunction, micro_batch: Tree) -> Pipeline:
    """Run `loss_fn` up to its first call of a pipelined model."""

    def stop(line: Pipeline) -> None:
        raise _Found(line)

    token = on_entry.set(stop)
    try:
        with restoring(global_rngs()):
            loss_fn(fresh(micro_batch))
    except _Found as found:
        return found.line
    finally:
        on_entry.reset(token)
    raise LayoutError("The loss_fn of hp.pipeline_step called no pipelined model. Give the model to hp.pipeline first.")


class _Run:
    """One step on the stages that this process hosts."""

    def __init__(self, line: Pipeline, loss_fn: LossFunction, parts: list[Tree], params: list[Array] | None) -> None:
        self._loss_fn, self._parts, self._last = loss_fn, parts, line.stages[-1]
        self._lines, self._mesh = [line], self._last.parent
        parameters = line.parameters()
        self._xp: Framework = parameters[0].spec.xp
        self._passes: Passes = passes_for(self._xp, params)
        self._passes.watch(parameters)
        self._ties = line.ties()
        self._plain = [(slot, self._xp.version(slot.tensor)) for slot in line.plain_buffers()]
        if needs_connecting(line, parameters[0]):
            with restoring(global_rngs()):
                connect(line, parameters[0], lambda: self._on_last_stage(loss_fn(fresh(parts[0]))))
        self._copies: dict[tuple[int, int], list[Array]] = {}
        self._is_split = any(parameter.spec.layout.sharded_axes for parameter in parameters)
        draws = Draws(self._xp, self._mesh, sum(bool(hosted(stage)) for stage in line.stages))
        self._step = Step(line.stages, self._passes, Messages(), self._copies, draws)
        self._turns: dict[tuple[int, int], StageTurn] = {}
        self._losses: list[DTensor] = []

    def through(self, schedule: Schedule) -> DTensor | tuple[DTensor, tuple[DTensor, ...]]:
        spans, messages = timeline(schedule), self._step.messages
        note_plain(self._mesh, [x for x in tree.leaves(self._parts[0], is_tensor) if not is_dtensor(x)], _NAME)
        before_gradients([self._mesh])
        with self._passes.accumulating():
            self._lend_ties()
            for action, span in abridged(spans, self._step.stages, self._parts):
                if hosted(stage := self._step.stages[action.stage]):
                    for receiver in [each for each in messages.sent if spans[each].end + _SLACK <= span.start]:
                        messages.finish(receiver)
                    self._act(action, stage, puts_off=action._replace(kind=WEIGHTS) in spans)
            for receiver in list(messages.sent):
                messages.finish(receiver)
            self._collect_ties()
        return self._finished()

    def _act(self, action: Action, stage: Stage, puts_off: bool) -> None:
        key = action.stage, action.micro_batch
        if action.kind == FORWARD:
            self._turns[key] = StageTurn(self._step, stage, action.micro_batch, puts_off, self._sends_early(action))
        turn = self._turns[key]
        try:
            with taking_turn(turn), acting(*action):
                if action.kind == FORWARD:
                    self._forward(turn, self._parts[action.micro_batch])
                elif action.kind == BACKWARD:
                    turn.backward()
                else:
                    turn.weights()
        except Exception as error:
            vars(error).setdefault("__notes__", []).append(f"This was in hp.pipeline_step's {action}.")
            raise

    def _sends_early(self, action: Action) -> bool:
        """In the last micro-batches the earlier stages wait. But a split layer's weight gradient hides its sum."""
        micro_batch = action.micro_batch + (ledgers[-1].skipped if ledgers else 0)
        return not self._is_split and micro_batch >= len(self._parts) - action.stage

    def _forward(self, turn: StageTurn, micro_batch: Tree) -> None:
        xp, token = self._xp, on_entry.set(self._meet)
        with contextlib.ExitStack() as stack:
            stack.callback(on_entry.reset, token)
            stack.enter_context(self._passes.recording())
            stack.enter_context(self._step.draws.forward_pass(turn.stage.number))
            stack.callback(turn.swap_shards)
            stack.callback(self._check_plain_buffers)
            stack.enter_context(contextlib.suppress(TurnOver))
            loss = self._on_last_stage(self._loss_fn(fresh(micro_batch)))
            if turn.stage == self._last:
                self._losses.append(wrap(xp, list(map(self._passes.detached, loss.shards)), loss.spec.layout))
                if xp.needs_grad(loss.shards[0]):
                    share = 1 / count(summed_axes(loss.spec.layout))
                    turn.seed(loss.shards, [xp.full(shard.shape, share, shard) for shard in loss.shards])

    def _check_plain_buffers(self) -> None:
        for slot, version in self._plain:
            if is_dtensor(slot.tensor) or self._xp.version(slot.tensor) != version:
                raise LayoutError(
                    f"The model writes to its buffer {slot.path}, which lies on no stage, so in hp.pipeline_step each "
                    f"stage would write it again. Put it on its module's stage, by giving hp.pipeline a layout for it: "
                    f"plan={{{slot.path!r}: {(None,) * len(slot.tensor.shape)}}}."
                )

    def _meet(self, line: Pipeline) -> None:
        """Another model on the same stages, such as a teacher, may take part."""
        if line not in self._lines:
            if line.stages != self._step.stages:
                raise LayoutError(
                    f"The loss_fn of hp.pipeline_step calls models of {len(self._step.stages)} stages on {self._mesh} "
                    f"and of {len(line.stages)} on {line.stages[0].parent}. Give them the same stages."
                )
            self._lines.append(line)
            self._passes.watch(line.parameters())

    def _on_last_stage(self, loss: Operand) -> DTensor:
        if not is_tensor(loss) or tuple(loss.shape) not in ((), (1,)):
            found = f"a tensor of shape {tuple(loss.shape)}" if is_tensor(loss) else f"a {type(loss).__name__}"
            raise TypeError(f"The loss_fn of hp.pipeline_step must return one number as a tensor, but gave {found}.")
        loss = on_stage(loss, self._last, _NAME) if isinstance(loss, DTensor) else replicated(loss, self._last, _NAME)
        is_linear = all(reduction in ("sum", "avg") for _, reduction in loss.spec.layout.pending)
        return loss if is_linear else settled(loss, _LOSS)

    # A tied parameter goes to its later stages once, and their gradients come back once.

    def _lend_ties(self) -> None:
        passes = self._passes
        for tensor, stage in self._ties:
            shards = list(map(passes.detached, tensor.shards))
            arrived = start_transfer(self._xp, shards, tensor.spec.layout, stage, _TIE).wait()
            self._copies[id(tensor.shards[0]), stage.number] = [
                passes.leaf(shard) if tensor.requires_grad else shard for shard in arrived
            ]

    def _collect_ties(self) -> None:
        for tensor, stage in self._ties:
            if id(tensor.shards[0]) in self._passes.leaves:
                grads = list(map(self._passes.take, self._copies[id(tensor.shards[0]), stage.number]))
                like, layout = self._passes.detached(tensor.shards[0]), stage.adopted(tensor.spec.layout)
                home = cast(Stage, tensor.device_mesh)
                returned = start_transfer(self._xp, grads or [like], layout, home, _TIE.backward())
                for shard, grad in zip(tensor.shards, returned.wait()):
                    self._passes.add(shard, grad)

    def _finished(self) -> DTensor | tuple[DTensor, tuple[DTensor, ...]]:
        """The stages tell each other what only they know: the form of the loss, and what it used and drew."""
        xp, passes, last = self._xp, self._passes, self._last
        total = None
        if self._losses:
            total = functools.reduce(operator.add, self._losses)
            total = moved(total, Layout.replicated(last, total.spec.shape), _LOSS)
        form = total is not None and [total.spec.shape, total.spec.dtype.name]
        own = {"loss": form, "unused": passes.unused(), "drawn": self._step.draws.drawn()}
        rows = share_values(tuple(sorted(self._mesh.rank_list)), own, _LOSS)
        self._step.draws.finish({name for row in rows for name in row["drawn"]})
        if total is None:
            shape, dtype = next((row["loss"] for row in rows if row["loss"]), ((), "float32"))  # a dry run has no peers
            total = empty(shape, Layout.replicated(last, shape), dtype=dtype, framework=xp.name)
        gradients = passes.finish({number for row in rows for number in row["unused"]})
        loss = moved(total, Layout.replicated(self._mesh, total.spec.shape), _LOSS)
        return loss if gradients is None else (loss, gradients)
