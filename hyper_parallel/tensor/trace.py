"""Records of the communication that a piece of code causes."""

from dataclasses import dataclass

from hyper_parallel.base.callsite import user_line
from hyper_parallel.transport.base import Collective


@dataclass(frozen=True)
class Record:
    """One collective."""

    kind: str
    axes: tuple[str, ...]
    bytes: int  # payload received, summed over all ranks
    op: str
    reason: str
    where: str  # the user's "file:line"


class Trace:
    """Collects the collectives and fallbacks of the whole process, backward threads included, while it is entered."""

    def __init__(self) -> None:
        self.collectives: list[Record] = []
        self.fallbacks: list[str] = []

    @property
    def bytes(self) -> int:
        return sum(record.bytes for record in self.collectives)

    def __enter__(self) -> "Trace":
        active_traces.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        active_traces.remove(self)


active_traces: list[Trace] = []


def trace() -> Trace:
    """``with hp.trace() as t:`` records in `t` every collective and fallback of the block."""
    return Trace()


def record_collective(collective: Collective, nbytes: int) -> None:
    record = Record(collective.kind, collective.axes, nbytes, collective.op, collective.reason, user_line())
    for each in active_traces:
        each.collectives.append(record)


def record_fallback(name: str) -> None:
    for each in active_traces:
        each.fallbacks.append(name)
