"""The running backward pass, for communication that starts in it and must have finished when it ends.

There is one for the whole process, since a device runs the pass on a thread of its own.
"""

import contextlib
from collections.abc import Iterator

_running: list[contextlib.ExitStack] = []


def running_pass() -> contextlib.ExitStack | None:
    """The callbacks that run when the outermost backward pass ends, however it ends. None outside of one."""
    return _running[0] if _running else None


@contextlib.contextmanager
def backward_pass() -> Iterator[None]:
    """A framework runs each of its backward passes in this block."""
    with contextlib.ExitStack() as ending:
        _running.append(ending)
        try:
            yield
        finally:
            _running.remove(ending)
