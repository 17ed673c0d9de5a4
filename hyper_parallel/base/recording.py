"""How the layers below `capture` show a recording what they do. With none under way, that costs a test of one list."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

from hyper_parallel.base.framework import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    """What a replay may do with a call."""

    PURE = enum.auto()  # takes plain tensors, and the shapes of its results follow from theirs
    WRITE = enum.auto()  # the same, but it may change its arguments
    QUESTION = enum.auto()  # about a plain tensor's memory. It is a call-out if the step asks it, and not if an op does
    DISTRIBUTED = enum.auto()  # if it comes down to kernels and moves, those are replayed in its place
    CALL_OUT = enum.auto()  # is made again as it is, and its result is checked
    CALLS_BACK = enum.auto()  # the same, and it may run the user's code
    WRAPS = enum.auto()  # the same, and the first function among its arguments is compiled on its own


class Listener(Protocol):
    """A recording, as `capture.Recorder` describes it."""

    @property
    def is_inside_call(self) -> bool: ...

    def call(
        self, kind: Kind, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any], run: Kernel | None = None
    ) -> Any: ...

    def primitive(self, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def execute(self, executable: Any, func: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def interrupt(self, cause: str) -> None: ...


under_way: list[Listener] = []
"""The recordings of all threads."""

listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
"""This thread's recording, unless that is waiting for the end of a call whose inside does not concern it."""


def recorded(kind: Kind) -> Callable[[Function], Function]:
    """Decorator for a function that a step may call directly, and not through a framework's hook."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if under_way and (recorder := listener.get()) is not None:
                return recorder.call(kind, function, args, kwargs)
            return function(*args, **kwargs)

        return cast(Function, call)

    return decorate


def primitive(function: Function) -> Function:
    """Decorator for a function of shards that may communicate, and depends on nothing but its arguments."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if under_way and (recorder := listener.get()) is not None:
            return recorder.primitive(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """A block that a replay need not repeat, such as one that tries a kernel on constants."""
    token = listener.set(None)
    try:
        yield
    finally:
        listener.reset(token)


def not_replayable(cause: str) -> None:
    """Say that something happens which kernels and moves would not repeat. `cause` completes "the step ..."."""
    if under_way and (recorder := listener.get()) is not None:
        recorder.interrupt(cause)
