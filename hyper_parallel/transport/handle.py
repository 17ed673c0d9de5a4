"""An operation that has started and finishes later."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Handle(Generic[T]):
    """The only way to the result, so that nothing can read it early.

    What the operation sends must not be written before `wait`. All ranks start their operations in one order, and
    wait for them in one order, since an operation of several steps may begin the later ones in `wait`.
    """

    __slots__ = ("__weakref__", "_finish", "_result")
    _result: T

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @staticmethod
    def done(result: U) -> "Handle[U]":
        return Handle(lambda: result)

    @staticmethod
    def all(handles: "list[Handle[U]]") -> "Handle[list[U]]":
        return Handle(lambda: [handle.wait() for handle in handles])

    def wait(self) -> T:
        """The result. The first call finishes the operation, and lets go of what it sent."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result

    def then(self, function: Callable[[T], U]) -> "Handle[U]":
        """The handle of ``function(result)``, which is computed by the thread that waits."""
        return Handle(lambda: function(self.wait()))
