"""What a process transport asks of a communication library."""

import abc
from collections.abc import Callable

from hyper_parallel.base import Array, Framework
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.handle import Handle

Marker = Callable[[], bool]
"""Whether a device has got past a point in its queue of work. Any thread may ask, and none waits."""


class Engine(abc.ABC):
    """Runs one rank's part of a collective. Only the members of `post.group` are sure to call it."""

    connects_lazily = False  # whether the first operation of a group or a channel blocks until all members begin it

    @abc.abstractmethod
    def start(self, collective: Collective, xp: Framework, post: Post) -> Handle[Array]:
        """This rank's result. The buffer may be of any framework."""

    def run(self, collective: Collective, xp: Framework, post: Post) -> Array:
        return self.start(collective, xp, post).wait()

    def marker(self) -> Marker | None:
        """For an engine whose waits only order the device's streams: a marker behind all that is queued now."""
        return None
