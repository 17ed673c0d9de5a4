"""One rank of a job whose other ranks do not exist."""

import numpy as np

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.base.ledger import Ledger, Transfer, counted
from hyper_parallel.layout import DeviceMesh, Stage
from hyper_parallel.transport.base import Collective, Post, Transport
from hyper_parallel.transport.handle import Handle


class DryTransport(Transport):
    """Hosts one rank of `job` and moves nothing. Each collective gives a buffer of the right size."""

    name = "dry"
    has_peers = False

    def __init__(self, job: DeviceMesh, rank: int, ledger: Ledger | None = None) -> None:
        job.position(rank)  # raises for a stranger
        self.rank: int = rank
        self.world_size = job.size()
        self.pipeline_axes: set[str] = set()  # along which ranks have turned out to do different work
        self.stages: set[int] = set()  # this rank's
        self._job, self._ledger = job, ledger or Ledger()
        self._axes: dict[tuple[int, ...], tuple[str, ...]] = {}  # by group

    def hosted(self, mesh: DeviceMesh) -> tuple[int, ...]:
        if type(mesh) is Stage:
            self.pipeline_axes.add(mesh.pipeline_axis)
            self.stages.update([mesh.number] if self.rank in mesh else [])
        return (self.rank,) if self.rank in mesh else ()

    def open(self, mesh: DeviceMesh, whole_job: bool) -> None:
        if not all(rank in self._job for rank in mesh.rank_list) or (whole_job and mesh.size() != self.world_size):
            raise LayoutError(f"{mesh} does not fit this dry run of {self._job}. Use the mesh that `build` is given.")

    def run(self, collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
        return self.start(collective, xp, posts).wait()

    def start(self, collective: Collective, xp: Framework, posts: list[Post]) -> Handle[list[Array]]:
        [post], kind = posts, collective.kind
        (length, received), itemsize = _lengths(kind, post), xp.dtype(post.buffer).itemsize
        sizes = received * itemsize, _sent(kind, post) * itemsize
        transfer = Transfer(kind, self._axes_of(post.group), post.group, post.channel, *sizes)
        self._ledger.note(starts=transfer)
        with counted(0):
            result = _made_up(xp, post.buffer, length)

        def finish(sent: Array = post.buffer) -> list[Array]:
            self._ledger.note(awaits=transfer)
            return [result]

        return Handle(finish)

    def _axes_of(self, group: tuple[int, ...]) -> tuple[str, ...]:
        if group not in self._axes:
            places = np.unravel_index(list(map(self._job.position, group)), self._job.shape)
            self._axes[group] = tuple(name for name, each in zip(self._job.mesh_dim_names, places) if np.ptp(each))
        return self._axes[group]


def _made_up(xp: Framework, sent: Array, length: int) -> Array:
    if isinstance(sent, np.ndarray):  # ranks share their sizes so, and the others are taken to be like this
        return np.resize(sent, length)
    result = xp.empty((length,), sent)
    return xp.full((length,), 0, sent) if length and xp.has_values(result) else result


def _sent(kind: str, post: Post) -> int:
    """The elements that leave a rank, where they may be more than those that reach it."""
    if kind == "broadcast":
        return int(post.buffer.shape[0])
    if kind in ("all_reduce", "reduce_scatter", "all_gather"):
        return 0
    return int(sum(post.send_counts) - post.send_counts[post.group.index(post.rank)])


def _lengths(kind: str, post: Post) -> tuple[int, int]:
    """The elements of a rank's result, and those that it receives from others, counted as plans count them."""
    ranks, place = len(post.group), post.group.index(post.rank)
    length = post.result_length(kind)
    if kind == "all_reduce":
        share = length // ranks + (place < length % ranks)
        return length, (ranks - 1) * share + length - share
    if kind == "reduce_scatter":
        return length, (ranks - 1) * length
    return length, length - int(post.receive_counts[place])
