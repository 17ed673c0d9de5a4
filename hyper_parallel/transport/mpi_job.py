"""One rank's part in an MPI job: its communicators, how it waits, and how it leaves."""

import atexit
import json
import os
import time
from collections import Counter
from typing import NoReturn

from mpi4py import MPI

from hyper_parallel.transport import mpich_memory
from hyper_parallel.transport.host import NAP, Background, Channel
from hyper_parallel.transport.process import JobSettings

Buffer = list[object]
"""mpi4py's description of a message: its memory, perhaps counts and offsets, and its element type."""

_MEETING, _FAREWELL, _DATA = range(3)  # message tags. Each channel has its own, from the last on
_SPINS = 20  # polls before a waiting rank starts to offer its core to others
_PATIENCE = 0.05  # seconds without an answer after which it naps between polls
_NAP = 2e-4

Group = tuple[int, ...]


class PeerLeft(RuntimeError):
    def __init__(self, rank: int) -> None:
        super().__init__(f"Rank {rank} has exited.")
        self.rank = rank


class Job:
    """Every wait polls instead of blocking in MPI. Signals then work, more ranks than cores do not starve each other,
    and a rank notices when the one that it waits for has left: each says farewell with a count of its collectives.
    """

    def __init__(self, settings: JobSettings, background: Background | None) -> None:
        self.world = MPI.COMM_WORLD.Dup()  # the script's own messages never meet ours
        mpich_memory.unlink_own()  # all ranks have started, since they took part in that
        self._settings, self._background = settings, background
        self._communicators: dict[tuple[Group, Channel], MPI.Comm] = {}
        self._begun: Counter[tuple[Group, int]] = Counter()
        self._left: dict[int, dict[tuple[Group, int], int]] = {}
        atexit.register(self._leave)

    def abort(self, status: int) -> NoReturn:
        """End the job. A plain exit is enough for some launchers only."""
        if not self._settings.is_monitored:
            MPI.COMM_WORLD.Abort(status)
        os._exit(status)

    def begin(self, group: Group, channel: Channel) -> None:
        """Count a collective of `group`."""
        self._begun[group, channel] += 1

    def communicator(self, group: Group, channel: Channel = Channel.CALLER) -> MPI.Comm:
        """The communicator with these ranks in this order. Only they take part in making it, on the caller's thread."""
        if (group, channel) not in self._communicators:
            self.begin(group, Channel.CALLER)
            # Making one blocks, so the members first meet in a wait that can be ended.
            peers = group[1:] if self.world.rank == group[0] else group[:1]
            arrive, release = self.world.Isend, self.world.Irecv
            for start in (release, arrive) if self.world.rank == group[0] else (arrive, release):
                self.wait([start(bytearray(), peer, _MEETING) for peer in peers], group)
            self._communicators[group, channel] = self.world.Create_group(self.world.group.Incl(group))
        return self._communicators[group, channel]

    def send(self, buffer: Buffer, peer: int, channel: int = 0) -> MPI.Request:
        return self.world.Isend(buffer, peer, _DATA + channel)

    def receive(self, buffer: Buffer, peer: int, channel: int = 0) -> MPI.Request:
        return self.world.Irecv(buffer, peer, _DATA + channel)

    def wait(self, requests: list[MPI.Request], group: Group, channel: Channel = Channel.CALLER) -> None:
        """Return when `requests` are complete. Raises if a member of `group` left before it got here."""
        done = MPI.Request.Testall
        for _ in range(_SPINS):
            if done(requests):
                return
        start, background = time.monotonic(), self._background if channel is Channel.BACKGROUND else None
        while not done(requests):
            if background is not None and not background.is_awaited:
                time.sleep(NAP)  # the core is the computation's
                start = time.monotonic()
            elif time.monotonic() - start < _PATIENCE:
                os.sched_yield()
            else:
                self._check_present(group, channel)
                time.sleep(_NAP)

    def _check_present(self, group: Group, channel: Channel) -> None:
        self._read_farewells()
        for rank, begun in self._left.copy().items():
            if rank in group and begun.get((group, channel), 0) < self._begun[group, channel]:
                raise PeerLeft(rank)

    def _read_farewells(self) -> None:
        status = MPI.Status()
        while message := self.world.Improbe(MPI.ANY_SOURCE, _FAREWELL, status):
            text = bytearray(status.count)
            message.Recv(text)
            self._left[status.source] = {(tuple(group), channel): count for (group, channel), count in json.loads(text)}

    def _leave(self) -> None:
        """After a failure, end the job. Otherwise wait for the others, as MPI_Finalize would, but let them know."""
        faults = self._settings.faults
        if not faults.in_rank or MPI.Is_finalized():
            return
        if faults.status:
            self.abort(faults.status)
        if self._background is not None:
            self._background.drain()
        text = json.dumps(list(self._begun.items())).encode()
        requests = [self.world.Isend(text, rank, _FAREWELL) for rank in range(self.world.size)]
        while not MPI.Request.Testall(requests) or len(self._left) < self.world.size:
            self._read_farewells()
            time.sleep(10 * _NAP)
