"""The one gate through which every collective passes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import Array, Framework, InheritedVar, LayoutError, framework_named
from hyper_parallel.base.recording import not_replayable
from hyper_parallel.launch.world import current_transport, refreshed_transport
from hyper_parallel.layout import DeviceMesh, Stage, acting_rank
from hyper_parallel.tensor.stages import check_in_step, in_step, running
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.trace import Observed, is_observed
from hyper_parallel.transport.base import Collective, Post, parts_of
from hyper_parallel.transport.handle import Handle
from hyper_parallel.transport.process import share_json

enclosing_op: InheritedVar[str | None] = InheritedVar("enclosing_op", default=None)
"""The op that the user called, while it runs as phases of other ops."""


def hosted(mesh: DeviceMesh) -> tuple[int, ...]:
    """The ranks of `mesh` whose shards this process holds, in the order of a tensor's shards."""
    if type(mesh) is Stage and running.turn is not None and running.turn.stage.number != mesh.number:
        return ()
    return current_transport().hosted(mesh)


def open_mesh(mesh: DeviceMesh, whole_job: bool) -> None:
    """Join the job, and refuse a mesh that does not fit it. With `whole_job`, the mesh must have all its ranks."""
    refreshed_transport().open(mesh, whole_job)


def communicate(collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
    """Run and record a collective."""
    collective, transport = _admitted(collective, posts[0]), current_transport()
    if not is_observed():
        return transport.run(collective, xp, posts)
    with Observed(collective, xp.dtype(posts[0].buffer)).running():
        return transport.run(collective, xp, posts)


def start_collective(collective: Collective, xp: Framework, posts: list[Post]) -> Handle[list[Array]]:
    """Start and record a collective, which goes on while this rank computes."""
    collective, transport = _admitted(collective, posts[0]), current_transport()
    if not is_observed():
        return transport.start(collective, xp, posts)
    observed = Observed(collective, xp.dtype(posts[0].buffer))
    with observed.running("start "):
        handle = transport.start(collective, xp, posts)

    def finish() -> list[Array]:
        with observed.running("wait "):
            return handle.wait()

    return Handle(finish)


def _admitted(collective: Collective, post: Post) -> Collective:
    """`collective` in the name of the op that the user called. Raises where none may run."""
    if acting_rank.get() is not None:
        raise LayoutError(
            f"{collective.op} needs a collective ({collective.kind}) inside a kernel or hp.custom_shard, where ranks "
            "work alone. Do it before or after that function, or declare the function's output as pending."
        )
    not_replayable("communicates outside of any op")
    if (turn := running.turn) is not None:  # the ranks of other stages make this call at other times
        check_in_step(enclosing_op.get() or collective.op, () if post.channel else post.group)
        collective = collective._replace(ranks=tuple(rank for rank in collective.ranks if rank in turn.stage))
    outer = enclosing_op.get()
    return collective if outer is None else collective._replace(op=outer)


def share_numbers(mesh: DeviceMesh, rows: Sequence[Sequence[int]], why: Why) -> np.ndarray:
    """Every rank's row of integers, in the order of `rank_list`, from one equally long row for each hosted rank."""
    if isinstance(stage := in_step(mesh), Stage) and stage is not mesh:  # the other stages have the same rows
        own = [row for rank, row in zip(hosted(mesh), rows) if rank in stage]
        places = [stage.position(stage.counterpart(rank)) for rank in mesh.rank_list]
        return share_numbers(stage, own, why)[places]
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


def share_number(ranks: tuple[int, ...], number: int, why: Why, axes: tuple[str, ...] = ()) -> list[int]:
    """`share_values` for a number that fits int32, in one collective."""
    transport = current_transport()
    if transport.rank is None:
        return [number]
    post = Post(transport.rank, ranks, np.array([number], np.int32), receive_counts=[1] * len(ranks))
    collective = Collective("all_gather", axes, len(ranks) * (len(ranks) - 1), why.op, why.reason)
    numbers: list[int] = transport.run(collective, framework_named("numpy"), [post])[0].tolist()
    return numbers


def share_values(ranks: tuple[int, ...], value: Any, why: Why) -> list[Any]:
    """A value that JSON can carry from each process among `ranks`. A simulation is one process, and gets one.

    This is how processes keep in step, and no tensor moves, so traces leave it out and stay the same as simulated.
    """
    rank = _rank_with_peers(ranks, why)
    return [value] if rank is None else share_json(functools.partial(_all_gather, why), rank, ranks, value)


def share_checksums(ranks: tuple[int, ...], checksums: list[int], why: Why) -> list[list[int]]:
    """`share_values` in one collective instead of two, for equally many numbers that fit int32."""
    rank = _rank_with_peers(ranks, why)
    if rank is None:
        return [checksums]
    post = Post(rank, ranks, np.array(checksums, np.int32), receive_counts=[len(checksums)] * len(ranks))
    rows: list[list[int]] = _all_gather(why, post).reshape(len(ranks), -1).tolist()
    return rows


def share_arrays(xp: Framework, ranks: tuple[int, ...], own: Array, why: Why) -> list[Array]:
    """`share_values` for arrays of one shape, which stay on their device, so that the host need not wait for it."""
    rank, size = _rank_with_peers(ranks, why), math.prod(own.shape)
    if rank is None:
        return [own]
    counts = [size] * len(ranks)
    gathered = _all_gather(why, Post(rank, ranks, xp.reshape(own, (size,)), receive_counts=counts), xp)
    return [xp.reshape(part, tuple(own.shape)) for part in parts_of(xp, gathered, counts)]


def _rank_with_peers(ranks: tuple[int, ...], why: Why) -> int | None:
    """This process's rank, unless there is no other process among `ranks`."""
    not_replayable("communicates outside of any op")
    check_in_step(why.op, ranks)
    transport = current_transport()
    return transport.rank if len(ranks) > 1 and transport.has_peers else None


def _all_gather(why: Why, post: Post, xp: Framework | None = None) -> Array:
    collective = Collective("all_gather", (), (len(post.group) - 1) * sum(post.receive_counts), why.op, why.reason)
    return current_transport().run(collective, xp or framework_named("numpy"), [post])[0]
