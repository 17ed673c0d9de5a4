"""The interface that every transport has."""

import abc
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hyper_parallel.base import Array, Framework
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.transport.handle import Handle


class Post(NamedTuple):
    """What one hosted rank brings to a collective. Counts are in elements, one for each member of `group`."""

    rank: int
    group: tuple[int, ...]  # global ranks, in the order that their data is laid out; not always ascending
    buffer: Array  # flat, possibly empty or strided, and never written by the transport
    send_counts: Sequence[int] = ()
    receive_counts: Sequence[int] = ()
    channel: int = 0  # of a permute. Ranks must agree on the order of messages only within each channel

    def result_length(self, kind: str) -> int:
        """The elements that the rank gets from a collective of this kind."""
        if kind == "all_reduce":
            return int(self.buffer.shape[0])
        return int(
            self.send_counts[self.group.index(self.rank)] if kind == "reduce_scatter" else sum(self.receive_counts)
        )


class Collective(NamedTuple):
    """A collective as all ranks know it.

    ================ ============================================== ================================================
    kind             a rank sends                                   and gets a new flat buffer with
    ================ ============================================== ================================================
    all_reduce       its buffer                                     the reduction of the group's buffers
    reduce_scatter   ``send_counts[i]`` elements for member ``i``   the reduction of the parts meant for it
    all_gather       its buffer to every member                     ``receive_counts[i]`` elements from member ``i``
    broadcast        likewise, but only the root's has elements     likewise
    any other        ``send_counts[i]`` elements to member ``i``    ``receive_counts[i]`` elements from member ``i``
    ================ ============================================== ================================================

    The other kinds (all_to_all, permute, scatter, gather) name patterns of that last, general exchange.
    """

    kind: str
    axes: tuple[str, ...]
    elements: int  # received, summed over all ranks
    op: str  # the op or function that the user called
    reason: str
    reduction: str | None = None  # sum, prod, max or min. NaN wins max and min, and bools add as `or`.
    ranks: tuple[int, ...] = ()  # all that call it together, in whichever group; if empty, a rank's own group


class Transport(abc.ABC):
    """Runs collectives for the ranks that this process hosts."""

    name: str
    rank: int | None = None  # this process's rank, and None if it hosts them all
    world_size: int | None = None
    has_peers = True  # whether the ranks that it does not host exist, which in a dry run they do not
    checking = False  # whether ranks compare what they do, which only separate processes need
    sampling = False  # whether they instead compare only their plain operands, and only now and then

    @abc.abstractmethod
    def hosted(self, mesh: DeviceMesh) -> tuple[int, ...]:
        """The ranks of `mesh` whose shards this process holds. Raises if the mesh does not fit the job."""

    def open(self, mesh: DeviceMesh, whole_job: bool) -> None:
        """Accept a mesh that the user makes, or raise. With `whole_job`, it must have every rank of the job."""
        self.hosted(mesh)

    def connects_lazily(self, xp: Framework, buffer: Array) -> bool:
        """Whether the first send of such a buffer on a channel waits for the receiver."""
        return False

    @abc.abstractmethod
    def run(self, collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
        """Each hosted rank's result, on the device of its buffer and sharing memory with nothing else."""

    def start(self, collective: Collective, xp: Framework, posts: list[Post]) -> Handle[list[Array]]:
        """Begin what `run` does, with the same bits as the result. All members start a reduction, or all run it."""
        return Handle.done(self.run(collective, xp, posts))

    def excuse_waits(self, seconds: float) -> None:
        """Let no collective time out for so long from now, as other ranks may be at some slow work."""
        return


def spans(counts: Iterable[int]) -> list[slice]:
    """Where parts of these lengths lie, end to end."""
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0))))


def parts_of(xp: Framework, flat: Array, counts: Iterable[int]) -> list[Array]:
    return [xp.read(flat, (span,)) for span in spans(counts)]


def even_counts(total: int, members: int) -> list[int]:
    """The share of an all-reduce that each member reduces."""
    share, extra = divmod(total, members)
    return [share + (i < extra) for i in range(members)]
