"""The one gate through which every collective passes."""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np

from hyper_parallel.base.errors import LayoutError
from hyper_parallel.base.framework import Array, Framework, framework_named
from hyper_parallel.layout.acting import acting_rank
from hyper_parallel.layout.mesh import DeviceMesh
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import active_traces, record_collective
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.world import current_transport

enclosing_op: ContextVar[str | None] = ContextVar("enclosing_op", default=None)
"""The op that the user called, while it runs as phases of other ops."""


def hosted(mesh: DeviceMesh) -> tuple[int, ...]:
    """The ranks of `mesh` whose shards this process holds, in the order of a tensor's shards."""
    return current_transport().hosted(mesh)


def communicate(collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
    """Run and record a collective."""
    if acting_rank.get() is not None:
        raise LayoutError(
            f"{collective.op} needs a collective ({collective.kind}) inside a kernel or hp.custom_shard, where ranks "
            "work alone. Do it before or after that function, or declare the function's output as pending."
        )
    outer = enclosing_op.get()
    if outer is not None:
        collective = collective._replace(op=outer)
    transport = current_transport()
    if active_traces:
        record_collective(collective, transport.elements_moved(collective, posts) * xp.dtype(posts[0].buffer).itemsize)
    return transport.run(collective, xp, posts)


def share_numbers(mesh: DeviceMesh, rows: Sequence[Sequence[int]], why: Why) -> np.ndarray:
    """Every rank's row of integers, in the order of `rank_list`, from one equally long row for each hosted rank."""
    ranks, width = mesh.size(), len(rows[0])
    if ranks == 1 or width == 0:
        return np.zeros((ranks, width), np.int64) + np.array(rows[0], np.int64)
    posts = [
        Post(rank, mesh.rank_list, np.array(row, np.int64), receive_counts=[width] * ranks)
        for rank, row in zip(hosted(mesh), rows)
    ]
    collective = Collective("all_gather", mesh.mesh_dim_names, ranks * (ranks - 1) * width, why.op, why.reason)
    table: np.ndarray = communicate(collective, framework_named("numpy"), posts)[0]
    return table.reshape(ranks, width)
