"""Notices that a function has written to a plain tensor, even if its kernel leaves the version counter alone."""

from collections.abc import Hashable

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.tensor.backlog import put_off

_writers: set[Hashable] = set()  # the kinds of call that have written without the version counter


class WriteWatch:
    """Watches `x` during one call of the function `name`. On a device it compares there, with a copy.

    With a `kind`, such a write is taken to be out of the ordinary: once the first calls of that kind have made none,
    the host no longer waits for the answer, and a write that it learns of later raises.
    """

    def __init__(self, xp: Framework, x: Array, name: str, kind: Hashable | None = None) -> None:
        self._xp, self._x, self._name, self._kind = xp, x, name, kind
        self._is_remote = xp.accelerator(x) is not None and xp.has_values(x) and 0 not in x.shape
        self._before = self._state()
        self._copy = xp.clone(xp.untracked(x)) if self._is_remote else None

    def _state(self) -> Hashable:
        """Some writes change only the history."""
        xp, x = self._xp, self._x
        return xp.version(x), tuple(x.shape), None if self._is_remote else xp.checksum(x)

    def saw_write(self) -> bool:
        if self._state() != self._before:
            return True
        if self._copy is None:
            return False
        xp, name, kind = self._xp, self._name, (self._name, self._kind)
        differs = xp.differs(xp.untracked(self._x), self._copy)

        def check() -> None:
            if xp.to_numpy(differs):
                raise LayoutError(
                    f"An earlier call of {name} wrote to a copy of its distributed input, which its first calls had "
                    "not, so the write was lost. Return the new value instead."
                )

        if (self._kind is not None and kind not in _writers and put_off(kind, check)) or not xp.to_numpy(differs):
            return False
        _writers.add(kind)
        return True
