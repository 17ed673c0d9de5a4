"""What the running code must know of pipelines: whose turn it is, and whether it is inside an op of one stage.

Every rank runs the whole of a pipelined model. For a tensor on a stage that it does not host it holds a *placeholder*,
an empty array that takes the shard's place in the autograd graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from hyper_parallel.base import Array, Framework, Kernel, Layer, LayoutError
from hyper_parallel.base.tree import Json
from hyper_parallel.layout import Axis, DeviceMesh, Stage
from hyper_parallel.tensor.spec import TensorSpec

if TYPE_CHECKING:
    from hyper_parallel.tensor.dtensor import DTensor


class Turn(Protocol):
    """One stage's work on one micro-batch under a schedule. Meanwhile no process hosts any other stage."""

    stage: Stage

    def cross(self, shards: list[Array], spec: TensorSpec, target: Stage) -> list[Array]:
        """The shards of a tensor on a later stage."""

    def read(self, tensor: "DTensor") -> "DTensor":
        """`tensor` on this turn's stage, for code that needs its value. If it is of a later stage, the turn ends."""

    def announce(self, stage: Stage, value: Json) -> Json:
        """Likewise for a value that only the ranks of `stage` know."""

    def takes_over(self, plain: Array, value: "DTensor", op: str) -> bool:
        """Turn a plain tensor into the `value` that `op` writes to it, if that spares reading a stage's value."""

    def check_running(self, stage: Stage) -> None:
        """Raise if the turn of `stage` has ended before this point of the forward pass."""

    def product_kernel(self, kernel: Kernel, layer: Layer) -> Kernel:
        """The kernel of a product with a weight, which may leave that weight's gradient for later."""


@dataclass
class StageOp:
    """An op that is running on a stage. What it does in its phases concerns no other stage."""

    is_rehearsal: bool = False  # whether it runs only to show what it returns, on a process outside the stage
    is_data_dependent: bool = False  # whether the shapes of its results are
    effects: list[Callable[[], object]] = field(default_factory=list)  # that a rehearsal leaves to each real call


class _Running:
    turn: Turn | None = None  # for the whole process, since a device runs the backward pass on a thread of its own


running = _Running()
stage_op: ContextVar[StageOp | None] = ContextVar("stage_op", default=None)


@contextlib.contextmanager
def taking_turn(turn: Turn | None) -> Iterator[None]:
    before, running.turn = running.turn, turn
    try:
        yield
    finally:
        running.turn = before


def is_seen_by_all(mesh: DeviceMesh) -> bool:
    """Whether `mesh` is a stage, and the ranks of the other stages run this code too."""
    return type(mesh) is Stage and stage_op.get() is None


def in_step(mesh: DeviceMesh) -> DeviceMesh:
    """The part of `mesh` that can be waited for. Under a schedule, other stages are at other micro-batches."""
    turn = running.turn
    return turn.stage if turn is not None and mesh == turn.stage.parent else mesh


def out_of_step(mesh: DeviceMesh) -> tuple[Axis, ...]:
    """The axis of `mesh`, if any, along which ranks cannot be waited for. What is replicated along it needs none."""
    stage = in_step(mesh)
    return (mesh.axis(stage.pipeline_axis),) if stage is not mesh and isinstance(stage, Stage) else ()


def check_in_step(op: str, ranks: Sequence[int]) -> None:
    """Refuse a collective that would wait for another stage, or pair up different micro-batches."""
    if running.turn is None:
        return
    stage = running.turn.stage
    axis = [stage.parent.axis(stage.pipeline_axis)]
    if len({stage.parent.part(axis, rank) for rank in ranks if rank in stage.parent}) > 1:
        raise LayoutError(
            f"In hp.pipeline_step, {op} needs a collective along {stage.pipeline_axis!r}, whose ranks are at other "
            "micro-batches. Do that before the step, and give all stages the same batch."
        )


def placeholder(xp: Framework, like: Array, sources: Sequence[Array] = ()) -> Array:
    """An empty array with the type of `like`, which autograd takes to depend on `sources`."""
    tracked = [source for source in sources if xp.needs_grad(source)]
    return xp.linked_empty(like, tracked) if tracked else xp.empty((0,), like)


def write_placeholder(xp: Framework, shard: Array, sources: Sequence[Array]) -> None:
    """Let autograd see a write that other ranks do. A real shard, whose turn it is not, is left alone."""
    if tuple(shard.shape) == (0,) and any(map(xp.needs_grad, sources)) and xp.dtype(shard).is_inexact:
        xp.assign(shard, placeholder(xp, shard, [shard, *sources]))
