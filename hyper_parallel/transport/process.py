"""What all transports with a process for each rank have in common."""

import abc
import collections
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from hyper_parallel.base import Array, Framework, LayoutError, framework_named
from hyper_parallel.base.callsite import user_line
from hyper_parallel.base.tree import Json
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.transport.base import Collective, Post, Transport
from hyper_parallel.transport.checking import Intent, compare_intents, named_ranks
from hyper_parallel.transport.engine import Engine, Marker
from hyper_parallel.transport.errors import CollectiveError
from hyper_parallel.transport.handle import Handle

T = TypeVar("T")


class _Wait(NamedTuple):
    """A collective that a thread of this rank, or its device, has not got past."""

    since: float
    collective: Collective
    group: tuple[int, ...]
    site: FrameType | str  # the frame that waits, or the user's line

    def __str__(self) -> str:
        kind, axes, _, op, *_ = self.collective
        over = f" over {', '.join(axes)}" if axes else ""
        line = self.site if isinstance(self.site, str) else user_line(self.site)
        return f"{kind}{over} (the group of {named_ranks(self.group)}) for {op} at {line}"


class FaultWatcher(Protocol):
    """Knows how this process is ending."""

    status: int  # not zero once it is on its way out after a failure

    @property
    def in_rank(self) -> bool: ...

    def say(self, text: str) -> None: ...


class JobSettings(NamedTuple):
    """What a transport is told about the job that it joins."""

    timeout: float  # the seconds for which a collective may wait
    checking: bool
    is_monitored: bool  # whether the job ends by itself when this process exits with an error
    faults: FaultWatcher
    sampling: bool


class ProcessTransport(Transport):
    """Hosts one rank. A subclass starts its engine, calls this constructor, and supplies `engine_for`."""

    rank: int
    world_size: int

    def __init__(self, rank: int, world_size: int, settings: JobSettings) -> None:
        self.rank, self.world_size, self.settings = rank, world_size, settings
        self.checking, self.sampling = settings.checking, settings.sampling
        self._alone = (rank,)
        self._fitting: tuple[int, ...] = ()  # the rank list checked last
        self._excused_until = 0.0
        self._waits: dict[int, _Wait] = {}  # by thread
        self._on_device: collections.deque[tuple[_Wait, Marker]] = collections.deque()
        threading.Thread(target=self._watch, name="hyper_parallel watchdog", daemon=True).start()

    @abc.abstractmethod
    def engine_for(self, xp: Framework, buffer: Array) -> Engine:
        """The engine that carries this buffer, which may be NumPy's."""

    def connects_lazily(self, xp: Framework, buffer: Array) -> bool:
        return self.engine_for(xp, buffer).connects_lazily

    def explain(self, error: RuntimeError, awaited: str) -> str | None:
        """What to tell the user, if this is how the engine reports a lost peer."""
        return None

    def abort(self, status: int) -> None:
        """End this process at once, from any thread, in a way that makes the launcher end the others."""
        os._exit(status)

    def hosted(self, mesh: DeviceMesh) -> tuple[int, ...]:
        if mesh.rank_list is not self._fitting:
            if max(mesh.rank_list) >= self.world_size:
                raise self._misfit(mesh, f"needs {max(mesh.rank_list) + 1}", "use a mesh that fits")
            self._fitting = mesh.rank_list
        return self._alone if self.rank in mesh else ()

    def open(self, mesh: DeviceMesh, whole_job: bool) -> None:
        self.hosted(mesh)
        if whole_job and mesh.size() != self.world_size:
            raise self._misfit(mesh, f"has {mesh.size()}", "pass rank_list to leave the others out")

    def _misfit(self, mesh: DeviceMesh, need: str, remedy: str) -> LayoutError:
        return LayoutError(
            f"The world size of this job is {self.world_size}, but {mesh} {need} ranks. "
            f"Start as many ranks as the mesh has, or {remedy}."
        )

    def run(self, collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
        [post] = posts
        engine = self.engine_for(xp, post.buffer)
        if self.checking:
            self._watched(collective, post.group, self._compare, collective, xp, post)
        result = self._watched(collective, post.group, engine.run, collective, xp, post)
        self._watch_device(engine, collective, post.group)
        return [result]

    def start(self, collective: Collective, xp: Framework, posts: list[Post]) -> Handle[list[Array]]:
        [post] = posts
        engine, group = self.engine_for(xp, post.buffer), post.group
        if self.checking and not post.channel:  # whose two ends are not in step
            self._watched(collective, group, self._compare, collective, xp, post)
        handle = self._watched(collective, group, engine.start, collective, xp, post)

        def finish() -> list[Array]:
            result = self._watched(collective, group, handle.wait)
            self._watch_device(engine, collective, group)
            return [result]

        return Handle(finish)

    def excuse_waits(self, seconds: float) -> None:
        self._excused_until = time.monotonic() + seconds

    def _compare(self, collective: Collective, xp: Framework, post: Post) -> None:
        ranks = tuple(sorted(collective.ranks or post.group))
        intent = Intent.of(collective, post, xp.dtype(post.buffer), user_line())
        compare_intents(dict(zip(ranks, share_json(self._run_unchecked, self.rank, ranks, intent))))

    def _run_unchecked(self, post: Post) -> np.ndarray:
        received, xp = (len(post.group) - 1) * sum(post.receive_counts), framework_named("numpy")
        collective = Collective("all_gather", (), received, "HYPER_PARALLEL_CHECK", "ranks compare a collective")
        return self.engine_for(xp, post.buffer).run(collective, xp, post)

    def _watched(self, collective: Collective, group: tuple[int, ...], call: Callable[..., T], *args: object) -> T:
        """Make a call that may block, under the timeout."""
        thread = threading.get_ident()
        self._waits[thread] = _Wait(time.monotonic(), collective, group, sys._getframe())
        try:
            return call(*args)
        except RuntimeError as error:
            explanation = self.explain(error, str(self._waits[thread]))
            if explanation is None:
                raise
            raise CollectiveError(explanation) from error
        finally:
            del self._waits[thread]

    def _watch_device(self, engine: Engine, collective: Collective, group: tuple[int, ...]) -> None:
        """The host is past a collective, but a device may only have been told to wait for it."""
        marker = engine.marker()
        if marker is not None:
            self._on_device.append((_Wait(time.monotonic(), collective, group, user_line()), marker))

    def _watch(self) -> None:
        """End a wait that lasts too long. This takes a thread of its own, since a blocked engine cannot raise."""
        while (overdue := self._overdue()) is None or time.monotonic() < self._excused_until:
            time.sleep(min(self.settings.timeout / 4, 1.0))
        self.settings.faults.say(
            f"timed out after {self.settings.timeout:g} s in {overdue}. Some rank is stuck, slow, or doing "
            "something else. Set HYPER_PARALLEL_CHECK=1 to compare what the ranks call, or raise "
            "HYPER_PARALLEL_TIMEOUT."
        )
        self.abort(1)

    def _overdue(self) -> _Wait | None:
        """The device comes first: a host that waits behind it would name a later collective than the stuck one."""
        while self._on_device and self._on_device[0][1]():
            self._on_device.popleft()
        waits = [self._on_device[0][0]] if self._on_device else []
        waits += self._waits.copy().values()
        return next((wait for wait in waits if time.monotonic() - wait.since > self.settings.timeout), None)


def share_json(all_gather: Callable[[Post], np.ndarray], rank: int, group: tuple[int, ...], value: Json) -> list[Json]:
    """Every member's `value`, in the order of `group`. It travels as JSON in int32, which every engine carries."""
    text = json.dumps(value).encode()
    words = np.frombuffer(bytearray(text + b" " * (-len(text) % 4)), np.int32)
    lengths = all_gather(Post(rank, group, np.array([words.size], np.int32), receive_counts=[1] * len(group)))
    gathered = all_gather(Post(rank, group, words, receive_counts=lengths.tolist()))
    return [json.loads(part.tobytes()) for part in np.split(gathered, np.cumsum(lengths)[:-1])]
