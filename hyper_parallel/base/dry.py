"""What a dry run asks of a framework that can run on shapes alone, and the ledger in which that counts memory."""

import dataclasses
from collections import Counter

from hyper_parallel.base.callsite import user_line


class DataDependentError(RuntimeError):
    """A dry run needs values, which it does not have, or a compiled step cannot follow a branch on one."""


def needs_values(op: str) -> DataDependentError:
    return DataDependentError(
        f"The result of {op} at {user_line()} depends on the data, and a dry run has only shapes. Leave it out of "
        "the step, or use a stand-in of a fixed size, such as `where` for a selection by mask."
    )


def keeps_values(size: int, kind: str) -> bool:
    """Whether a tensor of so many elements, of this NumPy kind, is really computed if it follows from constants alone.

    Models branch on positions, masks and step counters.
    """
    return size <= {"c": 0, "f": 2**10}.get(kind, 2**23)


@dataclasses.dataclass
class Ledger:
    """The bytes that tensors hold, by the phase that made them: setup, forward, backward or update."""

    phase: str = "setup"
    held: Counter[str] = dataclasses.field(default_factory=Counter)
    peak: int = 0
    activations: int = 0  # the most that forward passes held at once
    gradients: int = 0  # the most that backward passes left behind

    def start_step(self) -> None:
        self.phase, self.peak, self.activations, self.gradients = "forward", self.held.total(), 0, 0

    def enter(self, phase: str) -> None:
        if self.phase == "backward":
            self.gradients = max(self.gradients, self.held["backward"])
        self.phase = phase

    def allocate(self, nbytes: int, phase: str) -> None:
        self.held[phase] += nbytes
        self.peak = max(self.peak, self.held.total())
        self.activations = max(self.activations, self.held["forward"])

    def free(self, nbytes: int, phase: str) -> None:
        self.held[phase] -= nbytes
