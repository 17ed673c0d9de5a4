"""Plays what the ranks of a dry run did against the clock of a machine.

A rank has a host, a stream of kernels, and a link for each mesh axis, which carries one collective at a time. A
collective takes its link from its start, and stalls the stream from its wait. Ranks of one stage are taken to keep in
step, so one stands for them all. A transfer between stages begins when both its ends have started it.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hyper_parallel.base.ledger import Activity, Event, Transfer, Work
from hyper_parallel.tools.machine import Machine

_OTHER = Activity("other")  # what a step does besides its schedule, such as the update


class Span(NamedTuple):
    """A time in which a rank does not wait for another stage."""

    activity: Activity
    start: float
    end: float


class Times(NamedTuple):
    """The seconds of a step on one rank."""

    computation: float
    communication: float  # that computation does not hide
    idle: float  # waiting for another stage of a pipeline


def play(events: Mapping[int, Sequence[Event]], machine: Machine) -> dict[int, tuple[Times, list[Span]]]:
    """The times of a step for each rank that `events` has. It ends with the last of them."""
    shared = _Shared(machine, list(events))
    ranks = {rank: _Rank(shared) for rank in events}
    running = [ranks[rank].through(each) for rank, each in events.items()]
    awaited = [next(each, None) for each in running]
    while any(awaited):
        ready = [place for place, flight in enumerate(awaited) if flight and not flight.missing]
        # With none, the other end is a rank that was not run. It is taken to be on time.
        for place in ready or [next(place for place, flight in enumerate(awaited) if flight)]:
            awaited[place] = next(running[place], None)
    end = max(rank.now for rank in ranks.values())
    return {
        number: (Times(rank.computation, rank.communication, rank.idle + end - rank.now), rank.spans)
        for number, rank in ranks.items()
    }


@dataclasses.dataclass
class _Flight:
    """A collective under way."""

    missing: int  # the ranks that have yet to start it
    seconds: float = 0.0
    ready: float = 0.0  # when the last of the others did
    end: float = 0.0


class _Shared:
    """The links between stages."""

    def __init__(self, machine: Machine, ranks: list[int]) -> None:
        self.machine, self.ranks = machine, ranks
        self.flights: dict[tuple[tuple[int, ...], int, int], _Flight] = {}  # by group, channel and number on that
        self.free: dict[object, float] = {}  # by group, which for a send is its sender and then its receiver


class _Rank:
    def __init__(self, shared: _Shared) -> None:
        self.now = self.computation = self.communication = self.idle = 0.0
        self.spans: list[Span] = []
        self._shared, self._host = shared, 0.0
        self._free: dict[object, float] = {}  # by axis, when its link is
        self._started = Counter[tuple[tuple[int, ...], int]]()

    def through(self, events: Sequence[Event]) -> Iterator[_Flight]:
        """Stops at each wait for a transfer that another rank has yet to start."""
        before, flights = Work(), {}
        is_scheduled = any(event.activity.stage is not None for event in events)
        for done, activity, starts, awaits in events:
            if is_scheduled and activity.stage is None:
                activity = _OTHER
            if done != before:
                self._compute(done.since(before), activity)
                before = done
            if starts is not None:
                flights[starts] = self._start(starts, activity)
            if awaits is not None and (flight := flights.pop(awaits, None)):  # unless an earlier step started it
                if flight.missing:
                    yield flight
                self._wait(flight, activity)

    def _compute(self, work: Work, activity: Activity) -> None:
        machine = self._shared.machine
        self._host += machine.host_seconds(work)
        if machine.asynchronous:
            seconds = max(machine.device_seconds(work), self._host - self.now)
        else:
            seconds = machine.work_seconds(work)
        self.computation += seconds
        self._spend(seconds, activity)

    def _start(self, transfer: Transfer, activity: Activity) -> _Flight:
        shared, group = self._shared, transfer.group
        axes, members = transfer.axes, sum(rank in group for rank in shared.ranks)
        seconds = shared.machine.link_seconds(transfer.kind, axes, len(group), max(transfer.received, transfer.sent))
        self._host += shared.machine.collective_overhead
        behind = self._host - self.now if shared.machine.asynchronous else shared.machine.collective_overhead
        self._communicate(max(behind, 0.0), activity)
        links: Sequence[object]
        if members > 1:
            queue, free, links = (group, transfer.channel), shared.free, [group]
            flight = shared.flights.setdefault((*queue, self._started[queue]), _Flight(members))
            self._started[queue] += 1
        else:
            flight, free, links = _Flight(1), self._free, axes
        flight.missing -= 1
        flight.seconds, flight.ready = max(flight.seconds, seconds), max(flight.ready, self.now)
        flight.end = max(flight.ready, *(free.get(link, 0.0) for link in links)) + flight.seconds
        if not flight.missing:
            free.update(dict.fromkeys(links, flight.end))
        self._communicate(seconds * (1 - shared.machine.overlap_along(axes)), activity)
        return flight

    def _wait(self, flight: _Flight, activity: Activity) -> None:
        if flight.ready > self.now:
            self.idle += flight.ready - self.now
            self.now = flight.ready
        self._communicate(max(flight.end - self.now, 0.0), activity)

    def _communicate(self, seconds: float, activity: Activity) -> None:
        self.communication += seconds
        self._spend(seconds, activity)

    def _spend(self, seconds: float, activity: Activity) -> None:
        start, self.now = self.now, self.now + seconds
        if self.spans and self.spans[-1].activity == activity and self.spans[-1].end == start:
            start = self.spans.pop().start
        if self.now > start:
            self.spans.append(Span(activity, start, self.now))
