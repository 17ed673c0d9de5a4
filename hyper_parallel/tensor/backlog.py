"""Checks whose results lie on a device, and are read many at a time so that the host seldom waits for them.

Reading one takes no communication, so a rank can do it alone: before a save, and when the program ends.
"""

import atexit
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable

from hyper_parallel.base import LayoutError
from hyper_parallel.launch.faults import FAULTS
from hyper_parallel.launch.world import current_transport

FIRST_CHECKS = 8  # of each kind, which are read at once
LONGEST_BACKLOG = 256
_MOST_KINDS = 4096

_LATE = "On a device this check may come some calls late. HYPER_PARALLEL_CHECK=1 makes it at once."

Check = Callable[[], None]
"""Reads a result from the device, and raises a `LayoutError` if it is bad."""

_unread: list[Check] = []
_seen: Counter[Hashable] = Counter()


def put_off(kind: Hashable, check: Check) -> bool:
    """Keep `check` for later, unless it is due. Then the earlier ones are read, and this one is left to the caller."""
    if len(_seen) >= _MOST_KINDS:
        _seen.clear()
    _seen[kind] += 1
    if _seen[kind] <= FIRST_CHECKS or len(_unread) + 1 >= LONGEST_BACKLOG or current_transport().checking:
        read_backlog()
        return False
    _unread.append(check)
    return True


def read_backlog() -> None:
    """Make every check that was put off."""
    due = _unread.copy()
    del _unread[: len(due)]
    try:
        for check in due:
            check()
    except LayoutError as error:
        raise LayoutError(f"{error} {_LATE}") from None


@atexit.register  # on import, so that the handlers of the program and of the transport run first
def _read_at_exit() -> None:
    """Python lets nothing but `os._exit` change the exit status here."""
    if FAULTS.status:  # the device may be stuck
        return
    try:
        read_backlog()
    except LayoutError as error:
        print(f"LayoutError: {error}", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
