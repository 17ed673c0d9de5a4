"""An all-to-all of rows, in numbers that only their senders know at first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import Array, framework_named, framework_of
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Axis, DeviceMesh, clash, count, names
from hyper_parallel.tensor.communicate import communicate, hosted
from hyper_parallel.tensor.replicas import before_collective
from hyper_parallel.tensor.stages import out_of_step
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import traced_from_here
from hyper_parallel.transport.base import Collective, Post

Axes = tuple[Axis, ...]

COUNTING = "ranks count the rows that they will route"
"""The reason that a trace gives for the collective with which each route starts."""


class Exchange(NamedTuple):
    """How many rows each hosted rank sends to each member of its group along `axes`, and receives from each."""

    mesh: DeviceMesh
    axes: Axes
    sent: list[np.ndarray]
    received: list[np.ndarray]
    remote: int  # the rows that change rank, over the whole mesh
    why: Why

    def reversed(self) -> "Exchange":
        """The exchange that answers each row with one row, and the adjoint of this one."""
        return self._replace(sent=self.received, received=self.sent)

    def run(self, rows: list[Array]) -> list[Array]:
        """The rows that arrive, in the order of their senders, for rows in the order of their receivers."""
        xp = framework_of(rows[0])
        if not any(map(xp.needs_grad, rows)):
            return self._moved(rows)
        back = self.reversed()._replace(why=self.why.backward())
        return xp.differentiable(self._moved, traced_from_here(back.run), rows)

    def _moved(self, rows: list[Array]) -> list[Array]:
        mesh, xp = self.mesh, framework_of(rows[0])
        if count(self.axes) == 1:
            return [xp.clone(each) for each in rows]
        posts = []
        for rank, each, sent, received in zip(hosted(mesh), rows, self.sent, self.received):
            width = math.prod(each.shape[1:])
            flat = xp.reshape(each, (int(sent.sum()) * width,))
            posts.append(
                Post(rank, mesh.group(self.axes, rank), flat, (sent * width).tolist(), (received * width).tolist())
            )
        # Where another axis splits the rows unevenly, the trace takes the other groups' rows to be as wide as these.
        elements = self.remote * sum(math.prod(each.shape[1:]) for each in rows) // len(rows)
        why = self.why
        collective = Collective("all_to_all", names(self.axes), elements, why.op, why.reason, ranks=mesh.rank_list)
        flats = communicate(collective, xp, posts)
        return [
            xp.reshape(flat, (int(received.sum()), *each.shape[1:]))
            for flat, received, each in zip(flats, self.received, rows)
        ]


def agree_on_exchanges(
    mesh: DeviceMesh, axes: Axes, counts: Sequence[np.ndarray], flags: Sequence[int], why: Why, alike: Axes = ()
) -> tuple[list[Exchange], int]:
    """Several exchanges for the price of one small collective, and the first flag of any rank that is not zero.

    Each hosted rank has a flag, and a row of `counts` for each exchange with a number for each member of its group.
    Groups that differ only along `alike` have the same of both. They do not meet, so one of them may work alone.
    """
    apart = [axis for axis in dict.fromkeys((*alike, *out_of_step(mesh))) if not clash(axis, axes)]
    span, members, exchanges = (*mesh.other_axes((*axes, *apart)), *axes), count(axes), len(counts[0])
    letters, groups = [], []
    for rank, sent, flag in zip(hosted(mesh), counts, flags):
        group, place = divmod(mesh.part(span, rank), members)
        groups.append(slice(group * members, (group + 1) * members))
        letter = np.zeros((count(span), 2 * exchanges + 1), np.int64)  # for each rank: its counts, our totals, our flag
        letter[groups[-1], :exchanges] = sent.T
        letter[:, exchanges:] = *(sent.sum(1) - sent[:, place]), flag
        letters.append(letter)
    tables = _swapped(mesh, axes, span, letters, why)
    totals = (tables[0][:, exchanges:-1].sum(0) * count(apart)).tolist()
    return [
        Exchange(mesh, axes, [sent[i] for sent in counts], [t[at, i] for t, at in zip(tables, groups)], total, why)
        for i, total in enumerate(totals)
    ], next(filter(None, tables[0][:, -1].tolist()), 0)


def _swapped(mesh: DeviceMesh, axes: Axes, span: Axes, letters: list[np.ndarray], why: Why) -> list[np.ndarray]:
    """An all-to-all over `span` of one row for each rank. In a dry run, all ranks write what this one does."""
    size, width = letters[0].shape
    if size == 1:
        return letters
    widths, ranks = [width] * size, hosted(mesh)
    posts = [Post(rank, mesh.group(span, rank), each.ravel(), widths, widths) for rank, each in zip(ranks, letters)]
    elements = mesh.size() * (size - 1) * width
    collective = Collective("all_to_all", names(axes), elements, why.op, COUNTING, ranks=mesh.rank_list)
    before_collective(collective, posts[0].group)
    tables = communicate(collective, framework_named("numpy"), posts)
    if not current_transport().has_peers:
        return [np.broadcast_to(letters[0][mesh.part(span, ranks[0])], (size, width))]
    return [table.reshape(size, width) for table in tables]
