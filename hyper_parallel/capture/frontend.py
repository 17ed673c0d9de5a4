"""What recording asks of a framework, which supplies it as `FRONTEND` in its module `capture`."""

import abc
import contextlib
import importlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from hyper_parallel.base import Array, Framework
from hyper_parallel.base.recording import unrecorded
from hyper_parallel.capture.tape import Tape
from hyper_parallel.tensor import DTensor, Operand, is_copy

if TYPE_CHECKING:
    from hyper_parallel.capture.recorder import Recorder

Pass = Callable[[Tape], Tape]


class Mode(NamedTuple):
    """A setting that a step may change for a block, as `no_grad` does. A replay changes it at the same places."""

    get: Callable[[], Hashable]
    entered: Callable[[Any], AbstractContextManager[object]]


class Frontend(abc.ABC):
    """Shows a recorder the framework's calls, and says what a replay assumes of the framework's state."""

    xp: Framework

    backends: Mapping[str, Sequence[Pass]]
    """The passes of each backend. One that compiles kernels is a pass too, which puts one node in the place of many."""

    modes: Sequence[Mode]
    """From the outermost to the innermost."""

    opaque: tuple[type, ...] = ()
    """Classes such as optimizers, whose methods are call-outs, so that their state needs no guard."""

    @abc.abstractmethod
    def watching(self, recorder: "Recorder") -> AbstractContextManager[object]:
        """A block in which all calls on tensors, plain ones too, go to `recorder.call` while it `is_listening`."""

    @abc.abstractmethod
    def unwatched(self) -> AbstractContextManager[object]:
        """A block within that one, in which the framework need report nothing."""

    @abc.abstractmethod
    def describe_plain(self, x: Array) -> Hashable:
        """All about a plain tensor that may change the calls which a step makes, or the layout of their results."""

    @abc.abstractmethod
    def stand_in(self, description: Any) -> Array:
        """A plain tensor that fits a description, and whose values will never be read."""

    @abc.abstractmethod
    def settings(self) -> Hashable:
        """What a recording assumes of the framework, besides its `modes`."""

    @abc.abstractmethod
    def surroundings(self, reachable: Sequence[object]) -> Callable[[], object]:
        """A reader of what may differ from step to step, but only through recorded calls within one.

        That is at least the state of the framework's generators, both its own and those in `reachable`.
        """

    @abc.abstractmethod
    def is_tracked(self, description: Any) -> bool:
        """Whether autograd may have recorded how a tensor with this description was made."""

    @abc.abstractmethod
    def detached(self, x: Array) -> Array:
        """The memory of a plain tensor, whose use autograd does not record."""

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        """A block of which the recording hears nothing."""
        with unrecorded(), self.unwatched():
            yield

    def can_record(self) -> bool:
        """False under a transform of the framework's, where a compiled function just runs."""
        return True

    def describe(self, x: Operand) -> Hashable:
        """`describe_plain` for any tensor, or for an opaque object."""
        if isinstance(x, DTensor):
            shards = x.shards if type(x.shards) is list else ()  # those of an expired copy raise when they are read
            return x.spec, x.whole_strides, is_copy(x), *map(self.describe_plain, shards)
        return None if isinstance(x, self.opaque) else self.describe_plain(x)


def frontend_named(name: str) -> Frontend:
    module = f"hyper_parallel.frameworks.{name}.capture"
    try:
        frontend: Frontend = importlib.import_module(module).FRONTEND
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise TypeError(f"hp.compile cannot record calls on {name} tensors. Call the function itself.") from None
    return frontend
