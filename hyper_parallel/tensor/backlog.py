"""Checks whose results lie on a device, and are read many at a time so that the host seldom waits for them."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

from hyper_parallel.launch.world import current_transport

T = TypeVar("T")

FIRST_CHECKS = 8  # of each kind, which are read at once
LONGEST_BACKLOG = 256
_MOST_KINDS = 4096

LATE = "On a device this check may come some calls late. HYPER_PARALLEL_CHECK=1 makes it at once."


class Backlog(Generic[T]):
    """The checks that have not been read. When they are due depends only on the kinds that were added, in order."""

    def __init__(self) -> None:
        self._unread: list[T] = []
        self._seen: Counter[Hashable] = Counter()

    def add(self, kind: Hashable, check: T, at_once: bool = False) -> list[T]:
        """The checks to read now: none, or all up to this one."""
        if len(self._seen) >= _MOST_KINDS:
            self._seen.clear()
        self._seen[kind] += 1
        self._unread.append(check)
        is_due = self._seen[kind] <= FIRST_CHECKS or len(self._unread) >= LONGEST_BACKLOG
        if not (is_due or at_once or current_transport().checking):
            return []
        due, self._unread = self._unread, []
        return due
