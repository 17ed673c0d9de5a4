"""Lets a thread that runs another's backward pass, as a device's does, see that thread's context and stack."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, Token, copy_context
from types import FrameType
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Caller(NamedTuple):
    """A thread as it was when it started a backward pass, for whose end it waits."""

    thread: threading.Thread
    context: Context
    frame: FrameType
    outer: "Caller | None"  # the thread that it was working for in turn

    @classmethod
    def here(cls) -> "Caller":
        return cls(threading.current_thread(), copy_context(), sys._getframe(1), _caller())


running_passes: list[Callable[[], Caller | None]] = []
"""For each backward pass that is under way, how its framework finds the caller of the pass that a thread works on."""


def _caller() -> Caller | None:
    caller = next((find() for find in running_passes[-1:]), None)
    return caller.outer if caller is not None and caller.thread is threading.current_thread() else caller


def _callers() -> Iterator[Caller]:
    caller = _caller() if running_passes else None
    while caller is not None:
        yield caller
        caller = caller.outer


def user_thread() -> threading.Thread:
    """The thread of the user's program that this one works for, which is usually itself."""
    return [threading.current_thread(), *(caller.thread for caller in _callers())][-1]


def stack_tops(frame: FrameType) -> list[FrameType]:
    """`frame`, and then the innermost frame of each thread that this one works for."""
    return [frame, *(caller.frame for caller in _callers())] if running_passes else [frame]


class InheritedVar(Generic[T]):
    """A context variable that keeps its value in a backward pass, on whichever thread that runs."""

    def __init__(self, name: str, default: T) -> None:
        self._own: ContextVar[T] = ContextVar(name)
        self._default = default
        self.set: Callable[[T], Token[T]] = self._own.set
        self.reset: Callable[[Token[T]], None] = self._own.reset

    def get(self) -> T:
        if not running_passes:
            return self._own.get(self._default)
        inherited = (caller.context[self._own] for caller in _callers() if self._own in caller.context)
        return self._own.get(next(inherited, self._default))
