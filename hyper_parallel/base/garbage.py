"""Keeps Python's collector from slowing code that makes many small objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_new_garbage() -> Iterator[None]:
    """In this block the collector passes over older objects, of which the frameworks' imports leave a million."""
    if gc.get_freeze_count():  # the program has seen to that
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
