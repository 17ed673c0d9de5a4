"""Messages between stages under a schedule. A send does not wait, and each ordered pair of stages has a channel."""

import json
from collections import defaultdict, deque

import numpy as np

from hyper_parallel.base import Array, Framework, framework_named
from hyper_parallel.base.tree import Json
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor import Why
from hyper_parallel.tensor.moves.crossing import start_transfer
from hyper_parallel.tensor.trace import untraced
from hyper_parallel.training.pipeline.schedules import Action
from hyper_parallel.transport.handle import Handle

_TELLING = Why("pipeline_step", "a stage tells later ones what only it can know", asked=True)
_OPENING = Why("pipeline_step", "two stages connect", asked=True)


class Messages:
    """Those of one step. What a process sends to a stage that it hosts itself waits here."""

    def __init__(self) -> None:
        self._waiting: defaultdict[int, deque[list[Array]]] = defaultdict(deque)  # by channel
        self.sent: dict[Action, list[Handle[list[Array]]]] = {}  # by the action that receives them

    def send(self, xp: Framework, shards: list[Array], layout: Layout, to: Stage, action: Action, why: Why) -> None:
        """Send shards, which nothing may write from now on, to the `action` of another stage."""
        channel = _channel(layout, to)
        handle = start_transfer(xp, shards, layout, to, why, channel)
        if current_transport().hosted(to):
            self._waiting[channel].append(handle.wait())
        else:
            self.sent.setdefault(action, []).append(handle)

    def receive(self, xp: Framework, like: Array, layout: Layout, to: Stage, why: Why) -> Handle[list[Array]]:
        """The next shards that the stage of `layout` sends to `to`."""
        channel = _channel(layout, to)
        if current_transport().hosted(layout.mesh):
            return Handle.done(self._waiting[channel].popleft())
        return start_transfer(xp, [like], layout, to, why, channel)

    def tell(self, value: Json, source: Stage, to: Stage, action: Action) -> None:
        text = np.frombuffer(bytearray(json.dumps(value).encode()), np.int8)
        for array in np.array([text.size], np.int32), text:
            shards, layout = [array] * len(current_transport().hosted(source)), Layout.replicated(source, array.shape)
            self.send(framework_named("numpy"), shards, layout, to, action, _TELLING)

    def hear(self, source: Stage, to: Stage) -> Json:
        def heard(size: int, dtype: type) -> np.ndarray:
            xp, layout = framework_named("numpy"), Layout.replicated(source, (size,))
            return self.receive(xp, np.empty(0, dtype), layout, to, _TELLING).wait()[0]

        if not current_transport().has_peers:
            return None
        return json.loads(heard(int(heard(1, np.int32)[0]), np.int8).tobytes())

    def finish(self, action: Action) -> None:
        """Wait until what was sent to `action` has left, and let go of it."""
        Handle.all(self.sent.pop(action)).wait()


def open_channel(xp: Framework, like: Array, source: Stage, to: Stage) -> None:
    """Send one element and wait for it. Like a poll, that is no part of a trace."""
    layout = Layout.replicated(source, (1,))
    with untraced():
        start_transfer(xp, [xp.full((1,), 0, like)], layout, to, _OPENING, _channel(layout, to)).wait()


def _channel(layout: Layout, to: Stage) -> int:
    source = layout.mesh
    assert isinstance(source, Stage)
    return 1 + source.number * to.count + to.number
