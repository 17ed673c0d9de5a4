"""Reads the modes in which a step makes each call, and enters them again in a replay."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from hyper_parallel.capture.frontend import Frontend, Mode
from hyper_parallel.capture.tape import Modes


def current_modes(frontend: Frontend) -> Modes:
    return tuple([mode.get() for mode in frontend.modes])


class ModeStack:
    """The modes that a replay has entered. An outer one stays while inner ones change, as autocast's cache needs."""

    def __init__(self, modes: Sequence[Mode]) -> None:
        self._modes = modes
        self._entered: list[tuple[int, AbstractContextManager[object]]] = []

    def switch(self, old: Modes, new: Modes) -> None:
        first = next(place for place, (a, b) in enumerate(zip(old, new)) if a != b)
        self.leave(first)
        for place in range(first, len(new)):
            if self._modes[place].get() != new[place]:
                block = self._modes[place].entered(new[place])
                block.__enter__()
                self._entered.append((place, block))

    def leave(self, first: int = 0) -> None:
        while self._entered and self._entered[-1][0] >= first:
            self._entered.pop()[1].__exit__(None, None, None)
