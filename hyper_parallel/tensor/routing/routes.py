"""The two kinds of route: one row for each distinct index, or one for each token and owner."""

from collections.abc import Sequence

import numpy as np

from hyper_parallel.base import Array, DType, dtype_named, framework_of
from hyper_parallel.layout import DeviceMesh, Layout, Split, count, names
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.routing.exchange import Axes, Exchange, agree_on_exchanges
from hyper_parallel.tensor.routing.owners import (
    INT64,
    Tally,
    assumed,
    beside,
    in_shard_order,
    is_known,
    numbered,
    spread,
    starts_of,
    tallied,
    workable,
)
from hyper_parallel.tensor.strict import Why, is_strict, refuse


class OutOfRange(IndexError):
    """Some rank has an index outside the dim. All ranks raise it together, so they may go on together."""


def routing_bytes(entries: Layout, split: Split, row_bytes: int, distinct: bool = True) -> int:
    """What routing a row for each element of an index in the layout `entries` is expected to move, over all ranks.

    Indices are taken to spread evenly. Where they go once each, a rank is taken to name at most half of the dim: to
    name all of it would cost about what gathering does, while skew or locality make a route far cheaper.
    """
    owners, ranks, held = count(split.axes), entries.mesh.size(), entries.local_sizes()
    rows = int((np.minimum(held, (split.size + 1) // 2) if distinct else held).sum())
    return rows * (row_bytes + _wire(split.size).itemsize) * (owners - 1) // owners + 24 * ranks * (ranks - 1)


class Route:
    """Takes each rank's distinct indices into a dim to the ranks that own them under `split`.

    Indices have any shape and count in row-major order. One outside the dim raises an `IndexError` on every rank.

    Attributes:
        served: for each hosted rank, the positions in its shard that were asked for. They come in the order of the
            asking ranks, and ascend for each, so a position repeats only if several ranks named it.
        slots: for each hosted rank and each of its indices, the place of that index among its distinct ones.
        exchange: takes a row for each distinct index to its owner.
    """

    def __init__(self, mesh: DeviceMesh, split: Split, indices: list[Array], why: Why, alike: Axes = ()) -> None:
        check_allowed(split, why)
        starts, tallies, flags = starts_of(split), [], []
        for index in indices:
            flat = workable(index)
            if is_known(index):
                [tally], flag = tallied([(in_shard_order(split, flat), starts)], flat, split.size)
            else:
                tally, flag = assumed(flat, spread(min(flat.shape[0], split.size), split.lengths())), 0
            tallies.append(tally)
            flags.append(flag)
        [exchange] = agreed(mesh, split, [[tally] for tally in tallies], flags, why, alike)
        self._connect(exchange, split, indices, tallies)

    @classmethod
    def along(cls, exchange: Exchange, split: Split, indices: list[Array], tallies: list[Tally]) -> "Route":
        """The route for indices that have been counted already."""
        route = cls.__new__(cls)
        route._connect(exchange, split, indices, tallies)
        return route

    def _connect(self, exchange: Exchange, split: Split, indices: list[Array], tallies: list[Tally]) -> None:
        self.exchange = exchange
        self.slots = [beside(index, tally.slots) for index, tally in zip(indices, tallies)]
        self.served = positions_at_owners(exchange, split, [tally.keys for tally in tallies], indices)

    def fetch(self, rows: list[Array]) -> list[Array]:
        """A row for each of a rank's indices, from the owners' row for each position that they serve."""
        xp = framework_of(rows[0])
        return [xp.take_rows(each, slots) for each, slots in zip(self.exchange.reversed().run(rows), self.slots)]

    def deliver(self, rows: list[Array]) -> list[Array]:
        """The adjoint of `fetch`: for each served position, the sum of the rows that the asking rank has for it."""
        xp, totals = framework_of(rows[0]), [int(sent.sum()) for sent in self.exchange.sent]
        return self.exchange.run([xp.add_rows(*each) for each in zip(rows, self.slots, totals)])


class TokenRoute:
    """Takes each token once to every rank that owns any of its indices into a dim under `split`.

    A rank's indices have a row for each of its tokens. Tokens arrive in the order of their ranks, and then of their
    rows. An index outside the dim raises an `IndexError` on every rank.

    Attributes:
        sources: for each hosted rank and each row that it sends, the number of its token.
        exchange: takes those rows to the owners.
        demand: for each hosted rank, how many of the indices that it serves name each position in its shard. It is
            counted only on request, and saves a second wait for a device.
    """

    def __init__(
        self, mesh: DeviceMesh, split: Split, indices: list[Array], why: Why, alike: Axes = (), demand: bool = False
    ) -> None:
        check_allowed(split, why)
        self._split, self._indices = split, indices
        tallies, flags = zip(*(self._tallies(index, demand) for index in indices))
        self.exchange, *by_position = agreed(mesh, split, tallies, flags, why, alike)
        self.demand = [
            [int(each.received[host].sum()) for each in by_position[: split.length(mesh.part(split.axes, rank))]]
            for host, rank in enumerate(hosted(mesh))
        ]
        self.sources = [
            beside(index, tally.keys % max(index.shape[0], 1) if tally.keys.shape[0] else tally.keys)
            for index, (tally, *_) in zip(indices, tallies)
        ]

    def _tallies(self, index: Array, demand: bool) -> tuple[list[Tally], int]:
        """That of the tokens, and for the `demand` one for each position in a shard."""
        split, flat, tokens = self._split, workable(index), index.shape[0]
        each = flat.shape[0] // max(tokens, 1)
        if not is_known(index):
            owning = split.lengths() > 0
            return [assumed(flat, spread(tokens * min(each, int(owning.sum())), owning))], 0
        xp, placed, starts = framework_of(flat), in_shard_order(split, flat), starts_of(split)
        owners = xp.bucket_of(placed, beside(flat, starts))
        keys = xp.reshape(owners, (tokens, each)) * tokens + beside(flat, np.arange(tokens)[:, None])
        keyed = [(xp.reshape(keys, flat.shape), np.arange(count(split.axes) + 1) * tokens)]
        if not demand:
            return tallied(keyed, flat, split.size)
        keyed.append((numbered(placed), np.arange(split.size + 1) * flat.shape[0]))
        (tally, named), flag = tallied(keyed, flat, split.size)
        table = np.zeros((split.lengths().max(), count(split.axes)), np.int64)
        for owner, counts in enumerate(np.split(named.counts, starts[1:-1])):
            table[: len(counts), owner] = counts
        return [tally, *(named._replace(counts=row) for row in table)], flag

    def served(self) -> list[Array]:
        """Send the indices themselves. Each arrives as a position in the owner's shard, or as -1 if it is another's."""
        split, mesh, starts = self._split, self.exchange.mesh, starts_of(self._split)
        keys = []
        for index, sources in zip(self._indices, self.sources):
            flat = workable(index)
            xp, placed = framework_of(flat), in_shard_order(split, flat) if is_known(index) else flat
            keys.append(xp.take_rows(xp.reshape(placed, index.shape), workable(sources)))
        served = []
        for rank, index, arrived in zip(hosted(mesh), self._indices, sent_narrow(self.exchange, keys, split.size)):
            part = mesh.part(split.axes, rank)
            if arrived.shape[0]:
                own = arrived - int(starts[part])
                arrived = framework_of(own).keep((own >= 0) & (own < split.length(part)), own, -1)
            served.append(beside(index, arrived))
        return served

    def send(self, rows: list[Array]) -> list[Array]:
        """A row for each token that arrives, from a row for each of a rank's own tokens."""
        xp = framework_of(rows[0])
        return self.exchange.run([xp.take_rows(each, sources) for each, sources in zip(rows, self.sources)])

    def combine(self, rows: list[Array]) -> list[Array]:
        """The adjoint of `send`: for each of a rank's own tokens, the sum of the rows that its owners have for it."""
        xp, tokens = framework_of(rows[0]), [index.shape[0] for index in self._indices]
        return [xp.add_rows(*each) for each in zip(self.exchange.reversed().run(rows), self.sources, tokens)]


def check_allowed(split: Split, why: Why) -> None:
    if not why.asked and is_strict() and count(split.axes) > 1:
        raise refuse(why.reason, f"Replicate the index over {names(split.axes)}")


def agreed(
    mesh: DeviceMesh, split: Split, tallies: Sequence[Sequence[Tally]], flags: Sequence[int], why: Why, alike: Axes
) -> list[Exchange]:
    """An exchange for each of the tallies that every hosted rank has."""
    counts = [np.stack([tally.counts for tally in own]) for own in tallies]
    exchanges, flag = agree_on_exchanges(mesh, split.axes, counts, flags, why, alike)
    if flag:
        raise OutOfRange(f"{why.op}: index {flag - (flag > 0)} is out of range for a dim of size {split.size}.")
    return exchanges


def positions_at_owners(exchange: Exchange, split: Split, keys: list[Array], indices: list[Array]) -> list[Array]:
    """Send `keys`, which are in shard order and come from `indices`. They arrive as positions in the owner's shard."""
    mesh, starts = exchange.mesh, starts_of(split)
    return [
        beside(index, arrived - int(starts[mesh.part(split.axes, rank)]) if is_known(index) else arrived * 0)
        for rank, index, arrived in zip(hosted(mesh), indices, sent_narrow(exchange, keys, split.size))
    ]


def sent_narrow(exchange: Exchange, keys: list[Array], size: int) -> list[Array]:
    """Send integers below `size`, in 32 bits if they fit."""
    xp, wire = framework_of(keys[0]), _wire(size)
    return [xp.cast(each, INT64) for each in exchange.run([xp.cast(each, wire) for each in keys])]


def _wire(size: int) -> DType:
    return dtype_named("int32") if size <= 2**31 else INT64
