"""Opens the channels between stages before a pipeline's first step, for the engines that need that.

NCCL and HCCL make a communicator, and connect its ranks, in its first operation. That blocks until both have come. A
first send would so wait for its receive, which under a schedule may come only after more of the sender's work.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import NoReturn

from hyper_parallel.base import Array, Kernel, Layer
from hyper_parallel.base.tree import Json
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Stage
from hyper_parallel.tensor import DTensor, TensorSpec
from hyper_parallel.tensor.stages import is_seen_by_all, placeholder, taking_turn
from hyper_parallel.training.pipeline.apply import Pipeline
from hyper_parallel.training.pipeline.messages import open_channel
from hyper_parallel.training.pipeline.turns import TurnOver

_connected: weakref.WeakSet[Pipeline] = weakref.WeakSet()


def needs_connecting(line: Pipeline, like: DTensor) -> bool:
    return line not in _connected and current_transport().connects_lazily(like.spec.xp, like.shards[0])


def connect(line: Pipeline, like: DTensor, forward: Callable[[], object]) -> None:
    """Open, in one order on all ranks, the channels that `forward` and its backward pass would use."""
    survey = _Survey(line)
    with taking_turn(survey), contextlib.suppress(TurnOver):
        forward()
    for pair in sorted(survey.pairs):
        for source, target in itertools.permutations(pair):
            open_channel(like.spec.xp, like.shards[0], line.stages[source], line.stages[target])
    _connected.add(line)


class _Survey:
    """A `Turn` that computes nothing, and notes between which stages tensors cross."""

    def __init__(self, line: Pipeline) -> None:
        first, self._count = line.stages[0], len(line.stages)
        self._ties = {(id(tensor.shards[0]), stage.number) for tensor, stage in line.ties()}
        own = first.parent.get_local_rank(first.pipeline_axis)
        self.stage = Stage(first.parent, first.pipeline_axis, first.count + own, first.count)  # one after the last
        self.pairs = set(itertools.pairwise(range(self._count)))

    def cross(self, shards: list[Array], spec: TensorSpec, target: Stage) -> list[Array]:
        source = spec.layout.mesh
        assert isinstance(source, Stage)
        if source.number < target.number < self._count and (id(shards[0]), target.number) not in self._ties:
            self.pairs.add((source.number, target.number))
        return [placeholder(spec.xp, shards[0], shards[:1])]

    def read(self, tensor: DTensor) -> NoReturn:
        assert isinstance(tensor.device_mesh, Stage)
        self.announce(tensor.device_mesh, None)

    def announce(self, stage: Stage, value: Json) -> NoReturn:
        """What comes after depends on values, and may be between any of the stages that go on."""
        self.pairs.update(itertools.combinations(range(stage.number, self._count), 2))
        raise TurnOver

    def takes_over(self, plain: Array, value: DTensor, op: str) -> bool:
        """The survey changes nothing, so it ends at the read that follows, where any of the stages may go on."""
        if is_seen_by_all(value.device_mesh):
            self.pairs.update(itertools.combinations(range(self._count), 2))
        return False

    def check_running(self, stage: Stage) -> None:
        """The real turns do that."""

    def product_kernel(self, kernel: Kernel, layer: Layer) -> Kernel:
        return kernel
