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
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hyper_parallel.base import Array, DType, Framework
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.engine import Engine
from hyper_parallel.transport.handle import Handle

T = TypeVar("T")

Finish = Callable[[], np.ndarray]
"""Waits for messages that have been posted, and gives the buffer that they filled. It keeps their memory alive."""


class Posted(NamedTuple):
    """Messages that are under way."""

    finish: Finish
    have_arrived: Callable[[], bool] | None = None  # for an engine that moves them only while it is asked this


NAP = 5e-4  # seconds between the polls of the background thread while nobody waits for it


class Channel(enum.IntEnum):
    CALLER = 0
    BACKGROUND = 1


class HostEngine(Engine):
    """Works for every framework, on NumPy's view of a buffer. Tensors on an accelerator go through the host."""

    def __init__(self) -> None:
        self.background = Background()

    @abc.abstractmethod
    def exchange(self, kind: str, data: np.ndarray, post: Post) -> Posted:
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
            result = self.exchange(collective.kind, data, post).finish()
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

    def __init__(self) -> None:
        self.is_awaited = False  # whether the caller has nothing better to do with the core
        self._moving: dict[weakref.finalize, Callable[[], bool]] = {}  # the posted messages that need polls
        self._polling = threading.Lock()  # since two threads must not ask about one message at once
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

    def attend(self, posted: Posted) -> Handle[np.ndarray]:
        """Keep these messages moving. If their handle is dropped, finish them here: the engine uses their memory."""

        def abandon() -> None:
            self._posted.discard(watch)
            self._moving.pop(watch, None)
            self.submit(posted.finish)

        def finish() -> np.ndarray:
            watch.detach()
            self._posted.discard(watch)
            with self._polling:
                self._moving.pop(watch, None)
            return posted.finish()

        handle = Handle(finish)
        watch = weakref.finalize(handle, abandon)
        watch.atexit = False
        self._posted.add(watch)
        if posted.have_arrived is not None:
            self._moving[watch] = posted.have_arrived
            if len(self._moving) == 1:
                self.submit(self._poll)  # the thread sleeps while nothing moves
        return handle

    def drain(self) -> None:
        """Finish all that was started, which peers may be waiting for."""
        for abandon in list(self._posted):
            abandon()
        self.submit(lambda: None).wait()

    def _poll(self) -> None:
        """Polls take several percent of a core, so they end when the messages are there, however late the wait."""
        with self._polling:
            for watch, have_arrived in self._moving.copy().items():
                if have_arrived():
                    self._moving.pop(watch, None)

    def _serve(self) -> None:
        while True:
            self._serve_one()  # in a frame of its own, so that no buffer outlives its job

    def _serve_one(self) -> None:
        try:
            work, future = self._jobs.get(timeout=NAP if self._moving else None)
        except queue.Empty:
            self._poll()
            return
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
