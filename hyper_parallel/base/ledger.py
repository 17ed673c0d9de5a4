"""What a dry run counts on one rank: the memory that tensors hold, the work of kernels, and when it communicates."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple


class Work(NamedTuple):
    """An amount of computation."""

    flops: float = 0  # of matrix products, convolutions and attention
    traffic: float = 0  # the bytes that kernels read and write
    kernels: float = 0  # not counting views and allocations
    ops: float = 0  # calls on distributed tensors

    def since(self, earlier: "Work") -> "Work":
        return Work(*(now - then for now, then in zip(self, earlier)))

    def times(self, factor: float) -> "Work":
        return Work(*(amount * factor for amount in self))


class Activity(NamedTuple):
    """A phase of the step, or an action of a pipeline's schedule."""

    kind: str
    stage: int | None = None
    micro_batch: int | None = None


@dataclasses.dataclass(eq=False)
class Transfer:
    """A rank's part in one collective."""

    kind: str
    axes: tuple[str, ...]  # of the job's mesh, along which its ranks differ
    group: tuple[int, ...]
    channel: int
    received: int  # in bytes
    sent: int  # likewise, where that may be more


class Event(NamedTuple):
    """A point at which a rank starts a transfer, waits for one, or turns to something else."""

    done: Work  # since the step began
    activity: Activity  # since the event before
    starts: Transfer | None
    awaits: Transfer | None


@dataclasses.dataclass
class Ledger:
    """Bytes are held by the phase that made them: setup, forward, backward or update. The rest counts one step."""

    phase: str = "setup"
    held: Counter[str] = dataclasses.field(default_factory=Counter)
    total: int = 0  # of `held`
    peak: int = 0
    activations: int = 0  # the most that forward passes held at once
    gradients: int = 0  # the most that backward passes left behind
    flops: float = 0  # these four are the running totals of `Work`
    traffic: float = 0
    kernels: float = 0
    ops: float = 0
    events: list[Event] = dataclasses.field(default_factory=list)
    action: Activity | None = None
    skipped: int = 0  # the micro-batches of the running schedule that were only counted
    counts_meta: bool = False  # whether a tensor on the meta device stands for a real one, or is free
    reads_ones: bool = False  # whether a number that the code reads only scales a result, so that 1 can stand for it
    is_warm_up: bool = False  # whether the step runs only for the state that it leaves

    def start_step(self, is_warm_up: bool = False) -> None:
        self.phase, self.peak, self.activations, self.gradients = "forward", self.total, 0, 0
        self.flops = self.traffic = self.kernels = self.ops = 0
        self.events, self.is_warm_up = [], is_warm_up

    def enter(self, phase: str) -> None:
        if self.phase == "backward" and self.action is None:  # under a schedule, messages are left behind too
            self.gradients = max(self.gradients, self.held["backward"])
        self.note()
        self.phase = phase

    def allocate(self, nbytes: int, phase: str) -> None:
        self.held[phase] += nbytes
        self.total += nbytes
        if self.total > self.peak:
            self.peak = self.total
        if self.held["forward"] > self.activations:
            self.activations = self.held["forward"]

    def free(self, nbytes: int, phase: str) -> None:
        self.held[phase] -= nbytes
        self.total -= nbytes

    @property
    def work(self) -> Work:
        return Work(self.flops, self.traffic, self.kernels, self.ops)

    def add(self, work: Work) -> None:
        flops, traffic, kernels, ops = work
        self.flops += flops
        self.traffic += traffic
        self.kernels += kernels
        self.ops += ops

    def note(self, starts: Transfer | None = None, awaits: Transfer | None = None) -> None:
        self.events.append(Event(self.work, self.action or Activity(self.phase), starts, awaits))

    @contextlib.contextmanager
    def repeating(self, times: int, micro_batches: int) -> Iterator[None]:
        """A block that stands for so many more like it, which follow it, each so many micro-batches later."""
        self.note()
        first, before = len(self.events), self.work
        yield
        self.note()
        events, work = self.events[first:], self.work.since(before)
        for time in range(1, times + 1):
            fresh = {event.starts: dataclasses.replace(event.starts) for event in events if event.starts}
            for done, activity, starts, awaits in events:
                if activity.micro_batch is not None:
                    activity = activity._replace(micro_batch=activity.micro_batch + time * micro_batches)
                later = done.since(work.times(-time))
                self.events.append(Event(later, activity, starts and fresh[starts], awaits and fresh.get(awaits)))
        self.add(work.times(times))


ledgers: list[Ledger] = []
"""The last is that of the dry run under way. Without one, the functions below do nothing."""


@contextlib.contextmanager
def counting(ledger: Ledger) -> Iterator[None]:
    ledgers.append(ledger)
    try:
        yield
    finally:
        ledgers.pop()


def count_op() -> None:
    if ledgers:
        ledgers[-1].ops += 1


def count_copies(copies: int, nbytes: int) -> None:
    """For copies of so many bytes in all, which a dry run leaves out since they make no tensor."""
    if ledgers:
        ledgers[-1].add(Work(0, 2 * nbytes, copies))


@contextlib.contextmanager
def counted(times: float) -> Iterator[None]:
    """A block that stands for so many like it, or for none."""
    before = ledgers[-1].work if ledgers else None
    try:
        yield
    finally:
        if before is not None:
            ledgers[-1].add(ledgers[-1].work.since(before).times(times - 1))


@contextlib.contextmanager
def acting(kind: str, stage: int, micro_batch: int) -> Iterator[None]:
    """A block that carries out an action of a schedule."""
    for ledger in ledgers[-1:]:
        ledger.note()
        ledger.action = Activity(kind, stage, micro_batch + ledger.skipped)
    try:
        yield
    finally:
        for ledger in ledgers[-1:]:
            ledger.note()
            ledger.action = None
