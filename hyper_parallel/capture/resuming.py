"""Lets a step's Python code go on from where a replay has stopped.

Nothing is undone or done twice. The code runs again from its start, and the calls that the replay has made are only
answered: with the tensors themselves where the code still held them at the miss, and with stand-ins for the rest.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

from hyper_parallel.base import Kernel
from hyper_parallel.base.dry import DataDependentError
from hyper_parallel.capture.inputs import Inputs
from hyper_parallel.capture.recorder import Past
from hyper_parallel.capture.replay import Miss
from hyper_parallel.capture.stores import Contents
from hyper_parallel.capture.tape import Input, Tape
from hyper_parallel.capture.templates import Value, evaluate
from hyper_parallel.tensor import TensorSpec


class Stop:
    """A miss, with the objects that the next tape starts from and the key of that tape."""

    def __init__(self, tape: Tape, inputs: Inputs, miss: Miss) -> None:
        self._tape, self._inputs, self.check = tape, inputs, miss.check
        self._held: dict[Value, Any] = evaluate(self.check.live, miss.values.__getitem__)
        for old in reversed([each for each in self._held.values() if isinstance(each, Contents)]):
            old.restore()  # the code, or the next tape, stores again from the start
        self._result = miss.values[self.check.args[0]]
        self._stand_ins: weakref.WeakValueDictionary[Value, Any] = weakref.WeakValueDictionary()
        outline, leaves = inputs.outline(self._result)
        self.carried = [*self._held.values(), *leaves, *inputs.carried]
        places: dict[int, int] = {}
        aliases = [places.setdefault(id(each), place) for place, each in enumerate(self.carried)]
        self.key: Hashable = self.check, outline, tuple(aliases)

    def past(self) -> list[Past]:
        lists = self._inputs.lists
        for node in self._tape.nodes:
            if isinstance(node, Input):
                self._held[node.results] = lists[node.args[0]][node.args[1]]
        return [functools.partial(self._answer, place) for place in range(self.check.calls)]

    def _answer(self, place: int, function: Kernel) -> Any:
        recorded, result = self._tape.answers[place]
        if recorded is None or getattr(recorded, "__name__", None) != getattr(function, "__name__", None):
            raise DataDependentError(
                f"The result of the call at {self.check.line} differs from the recorded one, and hp.compile cannot go "
                "on from there: the step has changed a shape or a cache in place, or has made other calls this time. "
                "Compile the parts before and after that line apart, or write the branch with `where`."
            )
        return self._result if place == self.check.calls - 1 else evaluate(result, self._find)

    def _find(self, value: Value) -> Any:
        if value in self._held:
            return self._held[value]
        found = self._stand_ins.get(value)
        if found is None and value.description is not None:
            found = self._stand_ins[value] = self._stand_in(value.description)
        return found

    def _stand_in(self, description: Any) -> Any:
        frontend = self._inputs.frontend
        if not isinstance(description[0], TensorSpec):
            return frontend.stand_in(description)
        spec, _, _, *shards = description
        return spec.xp.wrap(list(map(frontend.stand_in, shards)), spec)
