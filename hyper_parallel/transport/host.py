"""What the engines on host memory share: how their collectives go on while the caller computes.

An exchange is one round of messages, which the caller posts and later waits for. A reduction has several rounds with
arithmetic between them, so a background thread finishes a started one. That thread has a channel of its own, since
the ranks agree on the order of what each thread does, but not on how the two interleave.
"""

import abc
import enum
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from hyper_parallel.base import Array, DType, Framework
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.engine import Engine
from hyper_parallel.transport.handle import Handle

T = TypeVar("T")

Finish = Callable[[], np.ndarray]
"""Waits for messages that have been posted, and gives the buffer that they filled. It keeps their memory alive."""

NAP = 5e-4  # seconds between the polls of the background thread while nobody waits for it


class Channel(enum.IntEnum):
    CALLER = 0
    BACKGROUND = 1


class HostEngine(Engine):
    """Works for every framework, on NumPy's view of a buffer. Tensors on an accelerator go through the host."""

    def __init__(self, poll: Callable[[], object] | None = None) -> None:
        """`poll` lets an engine move its messages, if it has no thread of its own for that."""
        self.background = Background(poll)

    @abc.abstractmethod
    def exchange(self, kind: str, data: np.ndarray, post: Post) -> Finish:
        """Post the messages of a collective that reduces nothing."""

    @abc.abstractmethod
    def reduce(
        self, collective: Collective, xp: Framework, dtype: DType, data: np.ndarray, post: Post, channel: Channel
    ) -> Finish:
        """Begin an all-reduce or a reduce-scatter. What is left of it runs on the thread that `channel` belongs to."""

    def prepare_background(self, xp: Framework, dtype: DType, post: Post) -> bool:
        """Get ready for a reduction on the background thread, or say that it cannot run there."""
        return True

    def run(self, collective: Collective, xp: Framework, post: Post) -> Array:
        dtype, data = xp.dtype(post.buffer), np.ascontiguousarray(xp.to_numpy(post.buffer))
        if collective.reduction is None:
            result = self.exchange(collective.kind, data, post)()
        else:
            result = self.reduce(collective, xp, dtype, data, post, Channel.CALLER)()
        return _like(result, xp, post.buffer, dtype)

    def start(self, collective: Collective, xp: Framework, post: Post) -> Handle[Array]:
        dtype = xp.dtype(post.buffer)
        if collective.reduction is not None and not self.prepare_background(xp, dtype, post):
            return Handle.done(self.run(collective, xp, post))
        data = np.ascontiguousarray(xp.to_numpy(post.buffer))
        if collective.reduction is None:
            handle = self.background.attend(self.exchange(collective.kind, data, post))
        else:
            rest = self.reduce(collective, xp, dtype, data, post._replace(buffer=data), Channel.BACKGROUND)
            handle = self.background.submit(rest)
        return handle.then(lambda result: _like(result, xp, post.buffer, dtype))


def _like(result: np.ndarray, xp: Framework, buffer: Array, dtype: DType) -> Array:
    return result if xp.name == "numpy" else xp.from_numpy(result, buffer, dtype)


class Background:
    """A thread that does what it is given in order, and in between keeps posted messages moving.

    It is a daemon, unlike an executor's, so that a rank which fails need not wait for peers that never come.
    """

    def __init__(self, poll: Callable[[], object] | None) -> None:
        self.is_awaited = False  # whether the caller has nothing better to do with the core
        self._poll = poll
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._posted: set[weakref.finalize] = set()
        self._thread = threading.Thread(target=self._serve, name="hyper_parallel background", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T]) -> Handle[T]:
        future: Future[T] = Future()
        self._jobs.put((work, future))

        def finish() -> T:
            self.is_awaited = True
            try:
                return future.result()
            finally:
                self.is_awaited = False

        return Handle(finish)

    def attend(self, posted: Finish) -> Handle[np.ndarray]:
        """Keep these messages moving. If their handle is dropped, finish them here: the engine uses their memory."""

        def abandon() -> None:
            self._posted.discard(watch)
            self.submit(posted)

        def finish() -> np.ndarray:
            watch.detach()
            self._posted.discard(watch)
            return posted()

        handle = Handle(finish)
        watch = weakref.finalize(handle, abandon)
        watch.atexit = False
        self._posted.add(watch)
        if self._poll is not None and len(self._posted) == 1:
            self.submit(self._poll)  # the thread sleeps while nothing is posted
        return handle

    def drain(self) -> None:
        """Finish all that was started, which peers may be waiting for."""
        for abandon in list(self._posted):
            abandon()
        self.submit(lambda: None).wait()

    def _serve(self) -> None:
        while True:
            self._serve_one()  # in a frame of its own, so that no buffer outlives its job

    def _serve_one(self) -> None:
        try:
            work, future = self._jobs.get(timeout=NAP if self._poll and self._posted else None)
        except queue.Empty:
            assert self._poll is not None
            if self._posted:
                self._poll()
            return
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
