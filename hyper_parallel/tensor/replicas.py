"""Checks that a plain tensor, which counts as replicated, is the same on all ranks.

A rank digests its plain operands alone (`note_plain`), and the ranks compare digests where they meet anyway. They do
so axis by axis, since the group of a collective may be working alone.

The invariant: **whether ranks poll each other depends only on the collectives, model calls and backward passes that
they go through together, and never on what one of them has digested.** A poll is an all-gather of one number, a
checksum of all that the rank has digested since the last one. Only if those differ do the digests travel. So a rank
may use plain operands alone as it likes. What it digests is its own choice, and a use that some rank lacks is not
compared.
"""

import functools
import json
import math
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hyper_parallel.base import Array, framework_of
from hyper_parallel.base.callers import user_thread
from hyper_parallel.base.callsite import Line, model_call, user_line, user_stack
from hyper_parallel.base.recording import primitive
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, acting_rank
from hyper_parallel.tensor.communicate import share_number, share_values
from hyper_parallel.tensor.digest import Digest, Reading
from hyper_parallel.tensor.stages import in_step
from hyper_parallel.tensor.storage import Storage, storage_of
from hyper_parallel.tensor.strict import Why
from hyper_parallel.transport.base import Collective, Transport
from hyper_parallel.transport.checking import by_rank, differing_keys
from hyper_parallel.transport.errors import CollectiveError

if TYPE_CHECKING:
    from hyper_parallel.tensor.dtensor import DTensor

FIRST_COLLECTIVES = 16  # each of which has a poll before it
POLL_PERIOD = 64  # the collectives between two polls after those, at most
FIRST_CALLS = 64  # of a model, each of which has a poll
CALL_PERIOD = 16  # the calls between two with a poll after those. One in each would slow decoding
FIRST_COMPARISONS = 8  # of a site, with no pause between them
LONGEST_PAUSE = 1024  # the polls for which a site goes undigested, at most
MOST_DIGESTS = 64  # of one site between two polls
MOST_ENTRIES = 4096  # in any table here

_IN_BACKWARD = -1  # in place of a checksum
_SHOWN_LINES = 4  # of the stack, in an error
_REASON = "ranks compare their plain tensors"
_REMEDY = (
    "If each rank has its own batch, join them with hp.local_batch, or read the data through hp.shard_loader. For "
    "random values, seed all ranks alike with hp.manual_seed. Build any other tensor from its parts with "
    "DTensor.from_local, or send one rank's with hp.distribute_tensor(..., src_rank=0)."
)

Ranks = tuple[int, ...]


class _Site(NamedTuple):
    """A place in the user's program where plain tensors join a mesh, and this rank's group along one of its axes."""

    ranks: Ranks
    op: str
    stack: tuple[Line, ...]


@dataclass
class _Uses:
    """The plain operands of one site since the last poll."""

    is_due: bool
    count: int = 0
    digests: list[Digest] = field(default_factory=list)


class _Report(NamedTuple):
    """A rank's `_Uses` of a site, in values that JSON can carry."""

    op: str
    group: int  # a checksum of its ranks
    size: int  # and their number
    line: str  # the innermost, without the folder, which may differ between machines
    stack: int  # a checksum of all the lines
    where: str
    uses: int
    readings: list[Reading]


@dataclass
class _Schedule:
    """The collectives that a set of ranks has taken together. It is equal on all of them."""

    count: int = 0
    calls: int = 0  # of a model, that had any
    seen: set[Hashable] = field(default_factory=set)

    def is_due(self, kind: Hashable) -> bool:
        """Count a collective. One of a new kind or size belongs to code that has not run yet, and is always due."""
        self.count += 1
        if kind in self.seen:
            return self.count <= FIRST_COLLECTIVES or self.count % POLL_PERIOD == 0
        if len(self.seen) >= MOST_ENTRIES:
            self.seen.clear()
        self.seen.add(kind)
        return True


class _Ledger:
    """What one rank has yet to compare, and when it does."""

    def __init__(self) -> None:
        self.schedules: defaultdict[Ranks, _Schedule] = defaultdict(_Schedule)
        self.uses: dict[_Site, _Uses] = {}
        self.history: dict[_Site, tuple[int, int]] = {}  # how often a site has been compared, and when it is next due
        self.polls = 0
        # A thread that only prefetches batches is not in step with the polls, so that ranks would compare unlike ones.
        self.threads = weakref.WeakSet([threading.main_thread()])

    def note(self, sites: Sequence[_Site], values: Sequence[Array]) -> list[Digest]:
        digests: list[Digest] = []
        for site in sites:
            if site not in self.uses and len(self.uses) < MOST_ENTRIES:
                self.uses[site] = _Uses(self.history.get(site, (0, 0))[1] <= self.polls)
            if (uses := self.uses.get(site)) is not None:
                uses.count += len(values)
                room = MOST_DIGESTS - len(uses.digests) if uses.is_due else 0
                digests += [Digest(framework_of(x), x) for x in values[len(digests) : room]]
                uses.digests += digests[:room]
        return digests

    def poll(self, ranks: Ranks, axes: tuple[str, ...], op: str, answers: list[int] | None = None) -> None:
        """Compare along each axis whose group lies within `ranks`, and raise on all of them if it differs.

        With `answers`, the ranks have already exchanged their numbers.
        """
        self.polls += 1
        self.threads.add(user_thread())
        taken = {site: self.uses.pop(site) for site in list(self.uses) if _is_within(site.ranks, ranks)}
        has_digests = any(uses.digests for uses in taken.values())
        checksum = _checksum([_fingerprint(site, uses) for site, uses in taken.items()]) if has_digests else 0
        checksums = answers or share_number(ranks, checksum, Why(op, _REASON), axes)
        if len(checksums) - checksums.count(0) < 2:
            return
        agreed = [site for site, uses in taken.items() if uses.digests]
        if len(set(checksums)) > 1:
            own = {site: _report(site, uses) for site, uses in taken.items()} if has_digests else {}
            rows = share_values(ranks, list(own.values()), Why(op, _REASON))
            try:
                compared = _compared(dict(zip(ranks, map(_parsed, rows))))
            except CollectiveError:
                self.schedules.clear()  # batches of different sizes have made them differ between the ranks
                self.uses.clear()  # or the same fault would be reported again for each other axis
                raise
            agreed = [site for site in agreed if own[site] in compared]
        for site in agreed:
            self._pause(site)

    def _pause(self, site: _Site) -> None:
        times = self.history.pop(site, (0, 0))[0] + 1
        pause = 0 if times < FIRST_COMPARISONS else min(2 << min(times - FIRST_COMPARISONS, 30), LONGEST_PAUSE)
        self.history[site] = times, self.polls + pause
        if len(self.history) > MOST_ENTRIES:
            del self.history[next(iter(self.history))]


_ledgers: weakref.WeakKeyDictionary[Transport, _Ledger] = weakref.WeakKeyDictionary()
_copies: weakref.WeakKeyDictionary[Storage, Digest] = weakref.WeakKeyDictionary()


def _ledger_of(transport: Transport) -> _Ledger:
    """Each transport has its own, so that a rank which makes a dry run alone stays in step."""
    return _ledgers.get(transport) or _ledgers.setdefault(transport, _Ledger())


@primitive
def note_plain(mesh: DeviceMesh, values: Sequence[Array], op: str, copy: "DTensor | None" = None) -> None:
    """Say that `op` takes these plain tensors to be the same on all ranks of `mesh`. They will be compared later.

    `copy` is the distributed copy that `op` has made of the one tensor, if that is all that it does with it.
    """
    transport, mesh = current_transport(), in_step(mesh)
    if not (transport.sampling or transport.checking) or transport.rank not in mesh or mesh.size() == 1:
        return
    if acting_rank.get() is not None:  # inside a kernel, a plain tensor is a shard
        return
    if transport.checking:
        ranks = tuple(sorted(mesh.rank_list))
        rows = share_values(ranks, [Digest(framework_of(x), x).read() for x in values], Why(op, _REASON))
        for column in zip(*rows):
            _check_readings(op, user_line(), {rank: Reading(*each) for rank, each in zip(ranks, column)})
    elif user_thread() in (ledger := _ledger_of(transport)).threads:
        stack = user_stack()
        digests = ledger.note([_Site(group, op, stack) for group in _groups(mesh, transport.rank)], values)
        if digests and copy is not None:
            _copies[storage_of(copy)] = digests[0]


def note_overwrite(tensor: "DTensor") -> None:
    """Say that `tensor` gets values that owe nothing to its old ones. It may have been distributed uninitialised."""
    digest = _copies.get(tensor._storage) if tensor._storage is not None else None
    if digest is not None and digest.size == math.prod(tensor.spec.shape):
        digest.drop_values()


def before_collective(collective: Collective, group: Ranks) -> None:
    """Poll this rank's `group`, by their schedule of collectives and of calls of a model."""
    transport = current_transport()
    if not transport.sampling or acting_rank.get() is not None:
        return
    ledger, ranks, call = _ledger_of(transport), tuple(sorted(group)), model_call()
    schedule = ledger.schedules[ranks]
    is_due = schedule.is_due((collective.kind, collective.elements))
    if call is not None:
        counts = call.setdefault("collectives so far", {})
        schedule.calls += ranks not in counts
        kinds = counts.setdefault(ranks, {})
        kinds[collective.kind] = times = kinds.get(collective.kind, 0) + 1
        if schedule.calls <= FIRST_CALLS or schedule.calls % CALL_PERIOD == 0:
            is_due |= times == 1
            if collective.kind == "all_gather":
                call.setdefault(f"groups of {collective.op}", {})[ranks] = collective.axes
    if is_due:
        ledger.poll(ranks, collective.axes, collective.op)


def after_gathered_call(op: str) -> None:
    """Poll the groups that have gathered for `op` in this call of a model, if it is one that has polls.

    Weights are gathered ahead of their use, so all of those collectives may come before the input has joined them.
    """
    for ranks, axes in (model_call() or {}).pop(f"groups of {op}", {}).items():
        _ledger_of(current_transport()).poll(ranks, axes, op)


def before_backward(meshes: Sequence[DeviceMesh]) -> None:
    """`before_gradients`, for ranks that may be out of step.

    One whose batch is empty has skipped collectives, so another may still be polling their group along an axis.
    """
    transport = current_transport()
    for mesh in dict.fromkeys(meshes) if transport.sampling and acting_rank.get() is None else ():
        groups = _groups(mesh, transport.rank) if transport.rank in mesh else []
        for ranks in [tuple(sorted(group)) for group in groups if len(group) < mesh.size()]:
            answers = share_number(ranks, _IN_BACKWARD, Why("backward", _REASON))
            if set(answers) != {_IN_BACKWARD}:
                _ledger_of(transport).poll(ranks, (), "backward", answers)
    before_gradients(meshes)


def before_gradients(meshes: Sequence[DeviceMesh]) -> None:
    """Poll the ranks of each mesh, all of which are about to compute or to sum gradients."""
    transport = current_transport()
    if transport.sampling and acting_rank.get() is None:
        for mesh in dict.fromkeys(meshes):
            if transport.rank in mesh and mesh.size() > 1:
                _ledger_of(transport).poll(tuple(sorted(mesh.rank_list)), mesh.mesh_dim_names, "backward")


def check_replicas(mesh: DeviceMesh, tensors: Mapping[str, Array], op: str) -> None:
    """Raise at once, on all ranks of `mesh`, unless they hold the same plain `tensors` to the last bit."""
    if current_transport().rank not in mesh or mesh.size() == 1:
        return
    ranks = tuple(sorted(mesh.rank_list))
    rows = share_values(ranks, {name: _summary(tensor) for name, tensor in tensors.items()}, Why(op, _REASON))
    differing = differing_keys(rows)
    if differing:
        more = f" (and {len(differing) - 1} more)" if len(differing) > 1 else ""
        raise _differs(op, differing[0] + more, dict(zip(ranks, (row.get(differing[0], "missing") for row in rows))))


def _summary(tensor: Array) -> str:
    xp = framework_of(tensor)
    return f"{xp.dtype(tensor)}{list(tensor.shape)} with checksum {xp.checksum(tensor):08x}"


def _differs(op: str, what: str, held: Mapping[int, object]) -> CollectiveError:
    return CollectiveError(
        f"{op} takes a plain tensor to be the same on all ranks, but {what} differs:\n"
        f"{by_rank(held.items())}\n{_REMEDY}"
    )


# What travels


@functools.lru_cache(maxsize=256)
def _groups(mesh: DeviceMesh, rank: int) -> list[Ranks]:
    return [mesh.group([axis], rank) for axis in mesh.axes if axis.size > 1]


@functools.lru_cache(maxsize=256)
def _is_within(inner: Ranks, outer: Ranks) -> bool:
    return set(inner) <= set(outer)


def _checksum(value: object) -> int:
    """Positive, and small enough for int32, which every engine carries."""
    return zlib.crc32(json.dumps(value).encode()) >> 1 or 1


@functools.lru_cache(maxsize=MOST_ENTRIES)
def _blank_report(site: _Site) -> _Report:
    lines = [f"{path}:{number}" for path, number in site.stack]
    names = [line.replace("\\", "/").rpartition("/")[2] for line in lines]
    where = lines[0] + (f" (called from {', '.join(lines[1:_SHOWN_LINES])})" if lines[1:] else "")
    return _Report(site.op, _checksum(sorted(site.ranks)), len(site.ranks), names[0], _checksum(names), where, 0, [])


def _report(site: _Site, uses: _Uses) -> _Report:
    return _blank_report(site)._replace(uses=uses.count, readings=[digest.read() for digest in uses.digests])


def _fingerprint(site: _Site, uses: _Uses) -> object:
    """Where this is equal on all ranks, so are their reports, but for the group and the folders."""
    blank = _blank_report(site)
    return blank.op, blank.size, blank.stack, uses.count, [digest.fingerprint() for digest in uses.digests]


def _parsed(row: list[list[object]]) -> list[_Report]:
    reports = [_Report._make(fields) for fields in row]
    return [each._replace(readings=list(map(Reading._make, each.readings))) for each in reports]


# The comparison. All ranks have the same rows, so all raise or none.


def _compared(rows: Mapping[int, list[_Report]]) -> list[_Report]:
    """The reports that agree with those of the other ranks of their group. Raises if any disagree."""
    by_line: defaultdict[tuple[str, int, int, str], dict[int, list[_Report]]] = defaultdict(dict)
    for rank, row in rows.items():
        for report in row:
            by_line[report.op, report.group, report.size, report.line].setdefault(rank, []).append(report)
    compared: list[_Report] = []
    for (_, _, size, _), held in by_line.items():
        for reports in _paired(held) if len(held) == size else ():
            if all(report.readings for report in reports.values()) and _check_uses(reports):
                compared += reports.values()
    return compared


def _paired(held: Mapping[int, list[_Report]]) -> Iterator[dict[int, _Report]]:
    """Each rank's report of the same uses of one line.

    Those with equal stacks belong together. Of the rest, some are one rank's calls alone. But if all ranks have
    equally many, they have come by different ways, as in ``if rank == 0: train(log=True) else: train()``.
    """
    by_stack = {rank: {report.stack: report for report in reports} for rank, reports in held.items()}
    for stack in list(next(iter(by_stack.values()))):
        if all(stack in reports for reports in by_stack.values()):
            yield {rank: reports.pop(stack) for rank, reports in by_stack.items()}
    if len({len(reports) for reports in by_stack.values()}) == 1:
        for column in zip(*(reports.values() for reports in by_stack.values())):
            yield dict(zip(by_stack, column))


def _check_uses(reports: Mapping[int, _Report]) -> bool:
    """Raise if the ranks differ in the uses that all of them made. Returns whether those could be told."""
    fewest = min(reports.values(), key=lambda report: report.uses)
    for turn, reading in enumerate(fewest.readings):
        held = {}
        for rank, report in reports.items():
            if report.uses == fewest.uses:
                held[rank] = report.readings[turn]
            elif report.uses > len(report.readings):
                return False
            else:  # this rank has made more uses alone, and any of them may be the common one
                held[rank] = next(filter(reading.matches, report.readings), report.readings[-1])
        _check_readings(fewest.op, fewest.where, held)
    return True


def _check_readings(op: str, where: str, held: Mapping[int, Reading]) -> None:
    first = next(iter(held.values()))
    if all(map(first.matches, held.values())):
        return
    versions: list[Reading] = []  # rows in another order have the same norm, so the versions are numbered
    shown = {}
    for rank, reading in held.items():
        number = next((i for i, version in enumerate(versions) if version.matches(reading)), len(versions))
        if number == len(versions):
            versions.append(reading)
        shown[rank] = f"{versions[number]} (version {number + 1})"
    raise _differs(op, f"the one that it got at {where}", shown)
