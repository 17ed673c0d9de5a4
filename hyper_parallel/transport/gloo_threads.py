"""Keeps gloo's network thread from taking the core of a rank that is posting a message.

That thread spins while a connection's lock is held. If it has preempted the holder, both wait for the scheduler's next
tick, and a message of 0.2 ms takes 4. Linux lets a thread under `SCHED_BATCH` wake up without preempting another.
"""

import contextlib
import os
from pathlib import Path

_NAME = "gloo_tcp_loop"


class DeferringThreads:
    """A block in which the network threads that this process has now preempt no other. Elsewhere it does nothing."""

    def __init__(self) -> None:
        self._threads: list[int] = []
        for task in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):
                is_gloos = (task / "comm").read_text().strip() == _NAME
                if is_gloos and os.sched_getscheduler(int(task.name)) == os.SCHED_OTHER:  # or the user has chosen
                    self._threads.append(int(task.name))

    def __enter__(self) -> None:
        self._schedule(is_deferring=True)

    def __exit__(self, *_: object) -> None:
        self._schedule(is_deferring=False)

    def _schedule(self, is_deferring: bool) -> None:
        for thread in self._threads:
            try:
                os.stat(f"/proc/self/task/{thread}")  # the number of one that has ended may be another process's
                os.sched_setscheduler(thread, os.SCHED_BATCH if is_deferring else os.SCHED_OTHER, os.sched_param(0))
            except OSError:
                self._threads = [each for each in self._threads if each != thread]
