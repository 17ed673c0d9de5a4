"""One stage's work on one micro-batch.

A stage runs the whole loss function, and computes only its own ops. So it sees every tensor that crosses between
stages, in the order in which the other stages see them, and needs no message to learn a shape.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

from hyper_parallel.base import Array, Framework, Kernel, Layer, LayoutError
from hyper_parallel.base.callsite import user_line
from hyper_parallel.base.passes import Passes
from hyper_parallel.base.tree import Json
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor import DTensor, TensorSpec, Why, hosted, moved, wrap
from hyper_parallel.tensor.stages import is_seen_by_all, placeholder
from hyper_parallel.tensor.storage import StaleShards
from hyper_parallel.training.pipeline.draws import Draws
from hyper_parallel.training.pipeline.messages import Messages
from hyper_parallel.training.pipeline.schedules import BACKWARD, FORWARD, Action
from hyper_parallel.transport.errors import CollectiveError
from hyper_parallel.transport.handle import Handle

_ACTIVATION = Why("pipeline_step", "a tensor enters a later stage", asked=True)
_GRADIENT = _ACTIVATION.backward()
_LARGE = 2**16  # elements of a weight, from which its gradient takes far longer than putting that off

Copies = Mapping[tuple[int, int], list[Array]]
"""The shards of a tied parameter on a later stage, by the id of its own first shard and the number of that stage."""


class TurnOver(BaseException):
    """Ends a forward pass that needs a value of a later stage. It is no error, so user code must not catch it."""


class Step(NamedTuple):
    """What the turns of one step share."""

    stages: list[Stage]
    passes: Passes
    messages: Messages
    copies: Copies
    draws: Draws


@dataclass
class _Crossing:
    """A tensor with a gradient that this turn has sent or received."""

    layout: Layout  # on the later stage
    source: Stage
    like: Array
    gradient: Handle[list[Array]] | None = None

    def take(self, grads: list[Array]) -> list[None]:
        """The backward of a received tensor."""
        self.gradient = Handle.done(grads)
        return [None]

    def give(self, _: object) -> list[Array]:
        """The backward of a sent one."""
        assert self.gradient is not None
        return self.gradient.wait()

    def gradients(self, xp: Framework) -> list[Array]:
        """What goes back. The sender cannot know whether the tensor was used, so it gets zeros if it was not."""
        if self.gradient is not None:
            return self.gradient.wait()
        return [xp.full(self.layout.local_shape(rank), 0, self.like) for rank in hosted(self.layout.mesh)]


class StageTurn:
    """See `tensor.stages.Turn`. If it `puts_off` weight gradients, `weights` computes them.

    If it `sends_early`, those of large layers come last in `backward`, when the earlier stages have their gradients.
    """

    def __init__(self, step: Step, stage: Stage, micro_batch: int, puts_off: bool, sends_early: bool) -> None:
        self._sends_early = sends_early
        self.stage, self._step, self._micro_batch, self._puts_off = stage, step, micro_batch, puts_off
        self._xp = step.passes.xp
        self._sent: list[_Crossing] = []
        self._received: list[_Crossing] = []
        self._roots: list[Array] = []  # an empty array behind each tensor that was sent
        self._seeded: tuple[list[Array], list[Array]] = [], []
        self._put_off: list[Callable[[], None]] = []
        self._last_read = 0, ""  # the latest stage whose value was needed, and where. The turns before it have ended
        self._is_in_backward = False
        self._taken_over: list[tuple[weakref.ref[DTensor], list[Array]]] = []  # with what `swap_shards` gives each

    # The forward pass

    def cross(self, shards: list[Array], spec: TensorSpec, target: Stage) -> list[Array]:
        xp, source = self._xp, spec.layout.mesh
        assert isinstance(source, Stage)
        if target == self.stage and (copy := self._step.copies.get((id(shards[0]), target.number))):
            return copy
        if (id(shards[0]), target.number) not in self._step.copies:
            self._check_crossing(spec, source, target)
            if source == self.stage:
                self._send(shards, spec, target)
            elif target == self.stage:
                return self._receive(shards[0], spec, source)
        return [placeholder(xp, shards[0], shards[:1])]

    def _check_crossing(self, spec: TensorSpec, source: Stage, target: Stage) -> None:
        if self._is_in_backward:
            raise LayoutError(
                f"Activation checkpointing would send {spec!r} from {source} again in the backward pass. In "
                "hp.pipeline_step, checkpoint only code that lies on one stage, and with use_reentrant=False."
            )
        if source.number > target.number or source.count != self.stage.count:
            raise LayoutError(
                f"In hp.pipeline_step tensors only go on to later stages of one pipeline, but at {user_line()} "
                f"{spec!r} must go from {source} to {target}. Cut the model so that what is written there is on the "
                "later stage."
            )
        self.check_running(source)

    def check_running(self, stage: Stage) -> None:
        number, where = self._last_read
        if stage.number < number:
            raise LayoutError(
                f"At {user_line()} there is more work for {stage}, which had to stop at {where}, where the values or "
                f"the data-dependent shape of a tensor of stage {number} were needed. In hp.pipeline_step, do that "
                "after all that uses earlier stages."
            )

    def _send(self, shards: list[Array], spec: TensorSpec, target: Stage) -> None:
        xp, messages, action = self._xp, self._step.messages, Action(FORWARD, target.number, self._micro_batch)
        if current_transport().checking:
            messages.tell(_summary(spec, xp.needs_grad(shards[0])), self.stage, target, action)
        copies = [xp.clone(self._step.passes.detached(shard)) for shard in shards]  # the model may yet write to its own
        messages.send(xp, copies, spec.layout, target, action, _ACTIVATION)
        if xp.needs_grad(shards[0]):
            crossing = _Crossing(target.adopted(spec.layout), self.stage, xp.empty((0,), shards[0]))
            self._sent.append(crossing)
            self._roots += xp.autograd_node(lambda _: [xp.empty((0,), crossing.like)], crossing.give, shards)

    def _receive(self, like: Array, spec: TensorSpec, source: Stage) -> list[Array]:
        xp, messages, is_tracked = self._xp, self._step.messages, self._xp.needs_grad(like)
        if current_transport().checking and (sent := messages.hear(source, self.stage)) != _summary(spec, is_tracked):
            raise CollectiveError(
                f"At {user_line()} {self.stage} expects {_summary(spec, is_tracked)}, but {source} sent {sent}. All "
                "ranks must run the same loss function on the same micro-batches."
            )
        arrived = [messages.receive(xp, like, spec.layout, self.stage, _ACTIVATION).wait()]
        if not is_tracked:
            return arrived.pop()
        crossing = _Crossing(self.stage.adopted(spec.layout), source, xp.empty((0,), like))
        self._received.append(crossing)
        return xp.differentiable(lambda _: arrived.pop(), crossing.take, [self._step.passes.anchor])

    def read(self, tensor: DTensor) -> DTensor:
        source, copy = tensor.spec.layout.mesh, tensor
        assert isinstance(source, Stage)
        for target in self._readers(source):
            shards = self.cross(tensor.shards, tensor.spec, target)
            if target == self.stage:
                copy = wrap(self._xp, shards, target.adopted(tensor.spec.layout))
        return copy

    def takes_over(self, plain: Array, value: DTensor, op: str) -> bool:
        """As in ``zeros(n).scatter_add_(...)``. Such a tensor belongs to this turn, and is of no use after it."""
        spec = value.spec
        if not is_seen_by_all(spec.layout.mesh) or spec.dtype != self._xp.dtype(plain):
            return False
        if not self._xp.become(plain, moved(value, spec.layout, Why(op, ""), own=True)):
            return False
        stale = StaleShards(
            f"At {user_line()} {op} wrote to this tensor in hp.pipeline_step, where each stage runs loss_fn itself, "
            "so it has no one value. Let loss_fn write only to tensors that it makes, or to the model's buffers."
        )
        if not self._is_in_backward:
            self._taken_over.append((weakref.ref(plain), cast(list, stale)))
        return True

    def swap_shards(self) -> None:
        """Put the tensors that were taken over out of use after a pass, or back in use for a recomputation."""
        alive = [(tensor, shards) for reference, shards in self._taken_over if (tensor := reference()) is not None]
        self._taken_over = [(weakref.ref(tensor), tensor.shards) for tensor, _ in alive]
        for tensor, shards in alive:
            tensor.shards = shards

    def announce(self, stage: Stage, value: Json) -> Json:
        for target in self._readers(stage):
            if stage == self.stage:
                self._step.messages.tell(value, stage, target, Action(FORWARD, target.number, self._micro_batch))
        return value if stage == self.stage else self._step.messages.hear(stage, self.stage)

    def _readers(self, source: Stage) -> list[Stage]:
        """The other stages that go on when a value of `source` is needed. An earlier one would have to wait for it."""
        if self._is_in_backward and source == self.stage:  # a recomputation, or a hook
            return []
        self._step.draws.note_read()
        if source.number > self.stage.number and not self._is_in_backward:
            raise TurnOver
        self.check_running(source)
        self._last_read = max(self._last_read, (source.number, user_line()))
        return self._step.stages[source.number + 1 :]

    def product_kernel(self, kernel: Kernel, layer: Layer) -> Kernel:
        xp, passes = self._xp, self._step.passes

        def run(*operands: Array) -> Array:
            x, weight, _ = layer.operands(operands)
            is_worthwhile = self._puts_off or (self._sends_early and math.prod(weight.shape) >= _LARGE)
            if not is_worthwhile or not passes.can_put_off(x, weight):
                return kernel(*operands)
            result = kernel(*operands[: layer.weight], passes.detached(weight), *operands[layer.weight + 1 :])
            kept, version = [passes.detached(x)], xp.version(x)

            def backward(grads: list[Array]) -> list[Array | None]:
                if xp.version(kept[0]) != version:
                    raise RuntimeError("The input of a linear layer was written in place before its backward pass.")
                pair = [xp.reshape(each, (-1, each.shape[-1])) for each in (kept.pop(), grads[0])]
                put_off.append(lambda: passes.add_product(weight, *(pair[::-1] if layer.is_transposed else pair)))
                return [grads[0], None]

            return xp.differentiable(lambda inputs: [passes.detached(inputs[0])], backward, [result, passes.anchor])[0]

        put_off = self._put_off
        return run

    def seed(self, shards: list[Array], gradients: list[Array]) -> None:
        """Have the backward pass start from the loss too."""
        self._seeded = shards, gradients

    # The backward pass

    def backward(self) -> None:
        xp, messages, self._is_in_backward = self._xp, self._step.messages, True
        for each in self._sent:
            each.gradient = messages.receive(xp, each.like, each.layout, self.stage, _GRADIENT)
        seeds = [xp.empty((0,), root) for root in self._roots]
        self.swap_shards()
        self._step.passes.backward([*self._roots, *self._seeded[0]], [*seeds, *self._seeded[1]])
        self.swap_shards()
        self._taken_over = []
        for each in self._received:
            action = Action(BACKWARD, each.source.number, self._micro_batch)
            messages.send(xp, each.gradients(xp), each.layout, each.source, action, _GRADIENT)
        self._sent, self._received, self._roots, self._seeded = [], [], [], ([], [])
        if not self._puts_off:
            self.weights()

    def weights(self) -> None:
        while self._put_off:
            self._put_off.pop()()


def _summary(spec: TensorSpec, is_tracked: bool) -> str:
    return f"{spec!r} {'with' if is_tracked else 'without'} a gradient"
