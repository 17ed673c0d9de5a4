"""Why ranks communicate, and the mode in which they may do so only on request."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from hyper_parallel.base import InheritedVar, LayoutError


class Why(NamedTuple):
    """The cause of a move, for traces and errors."""

    op: str
    reason: str
    asked: bool = False  # whether the user requested it, as by redistribute() or item()

    def backward(self) -> "Why":
        return Why(self.op, f"backward of: {self.reason}", asked=True)


_strict = InheritedVar("strict", default=False)


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Within this block, communication that was not asked for raises, and so does an op that has no rule."""
    token = _strict.set(enabled)
    try:
        yield
    finally:
        _strict.reset(token)


def is_strict() -> bool:
    return _strict.get()


def refuse(reason: str, remedy: str) -> LayoutError:
    return LayoutError(f"{reason.rstrip('.')}. {remedy}, or leave hp.strict() to have that done for you.")
