"""Collectives through MPI, on host memory."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI

from hyper_parallel.base import Array, DType, Framework, framework_named
from hyper_parallel.transport.base import Collective, Post, even_counts, spans
from hyper_parallel.transport.engine import Engine
from hyper_parallel.transport.host import Channel, Finish, HostEngine, Posted
from hyper_parallel.transport.mpi_job import Buffer, Job, PeerLeft
from hyper_parallel.transport.process import JobSettings, ProcessTransport

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The reductions that MPI does as one device would. It has no half types, and its max and min may drop a NaN.
_NATIVE = {
    (reduction, name): (op, MPI.Datatype.fromcode(np.dtype(name).char))
    for reduction, op, names in (
        ("sum", MPI.SUM, [*_INTEGERS, "float32", "float64", "complex64", "complex128"]),
        ("prod", MPI.PROD, [*_INTEGERS, "float32", "float64"]),
        ("max", MPI.MAX, _INTEGERS[:4]),
        ("min", MPI.MIN, _INTEGERS[:4]),
    )
    for name in names
}
ROUND_BYTES = 1 << 20  # the most that a composed reduction holds at once, besides its input and its result


class MpiTransport(ProcessTransport):
    name = "mpi"

    def __init__(self, settings: JobSettings) -> None:
        self._engine = Mpi(settings)
        super().__init__(self._engine.job.world.rank, self._engine.job.world.size, settings)

    def abort(self, status: int) -> None:
        self._engine.job.abort(status)

    def engine_for(self, xp: Framework, buffer: Array) -> Engine:
        return self._engine

    def explain(self, error: RuntimeError, awaited: str) -> str | None:
        if not isinstance(error, PeerLeft):
            return None
        return (
            f"Rank {error.rank} has exited, so it will never join {awaited}. All ranks of a mesh must call the same "
            "ops: look for code that only some ranks run, such as printing a value on rank 0."
        )


class Mpi(HostEngine):
    """MPI moves messages only inside its own calls, so the background thread makes some while any are under way."""

    def __init__(self, settings: JobSettings) -> None:
        self._has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        super().__init__()
        self.job = Job(settings, self.background if self._has_threads else None)

    def prepare_background(self, xp: Framework, dtype: DType, post: Post) -> bool:
        if not self._has_threads or (xp.name == "mindspore" and dtype.name == "bfloat16"):  # see `_reduce_locally`
            return False
        self.job.communicator(post.group, Channel.BACKGROUND)
        return True

    def exchange(self, kind: str, data: np.ndarray, post: Post) -> Posted:
        """Patterns in which most pairs exchange nothing go point to point, and so need no communicator."""
        job, group = self.job, post.group
        job.begin(group, Channel.CALLER)
        result = np.empty(sum(post.receive_counts), data.dtype)
        if kind in ("all_gather", "broadcast"):
            requests = [_all_gather(job.communicator(group), data, result, post.receive_counts)]
        elif kind == "all_to_all":
            parts = _parts(data, post.send_counts), _parts(result, post.receive_counts)
            requests = [job.communicator(group).Ialltoallv(*parts)]
        else:
            requests = [
                start(_bytes(buffer[span]), peer, post.channel)
                for start, buffer, counts in (
                    (job.receive, result, post.receive_counts),
                    (job.send, data, post.send_counts),
                )
                for peer, count, span in zip(group, counts, spans(counts))
                if count
            ]

        def finish(sent: np.ndarray = data) -> np.ndarray:
            job.wait(requests, group)
            return result

        def have_arrived() -> bool:
            return all(request.Get_status() for request in requests)

        return Posted(finish, have_arrived if self._has_threads else None)

    def reduce(
        self, collective: Collective, xp: Framework, dtype: DType, data: np.ndarray, post: Post, channel: Channel
    ) -> Finish:
        return functools.partial(self._reduce, collective, xp, dtype, data, post, channel)

    def _reduce(
        self, collective: Collective, xp: Framework, dtype: DType, data: np.ndarray, post: Post, channel: Channel
    ) -> np.ndarray:
        reduction, group, to_all = collective.reduction, post.group, collective.kind == "all_reduce"
        assert reduction is not None
        self.job.begin(group, channel)
        comm, native = self.job.communicator(group, channel), _NATIVE.get((reduction, dtype.name))

        def wait(request: MPI.Request) -> None:
            self.job.wait([request], group, channel)

        result = np.empty(data.size if to_all else post.send_counts[comm.rank], data.dtype)
        if native is not None and data.dtype.isnative:
            op, element = native
            buffers = [data, element], [result, element]
            wait(comm.Iallreduce(*buffers, op) if to_all else comm.Ireduce_scatter(*buffers, post.send_counts, op))
        elif to_all:
            counts = even_counts(data.size, len(group))
            part = np.empty(counts[comm.rank], data.dtype)
            _reduce_locally(comm, wait, reduction, xp, dtype, data, counts, part)
            wait(_all_gather(comm, part, result, counts))
        else:
            _reduce_locally(comm, wait, reduction, xp, dtype, data, post.send_counts, result)
        return result


def _all_gather(comm: MPI.Comm, data: np.ndarray, result: np.ndarray, counts: Sequence[int]) -> MPI.Request:
    if min(counts) == max(counts):
        return comm.Iallgather(_bytes(data), _bytes(result))
    if max(counts) == result.size:  # one member has it all
        result[: data.size] = data
        return comm.Ibcast(_bytes(result), list(counts).index(result.size))
    return comm.Iallgatherv(_bytes(data), _parts(result, counts))


def _reduce_locally(
    comm: MPI.Comm,
    wait: Callable[[MPI.Request], None],
    reduction: str,
    xp: Framework,
    dtype: DType,
    data: np.ndarray,
    counts: Sequence[int],
    result: np.ndarray,
) -> None:
    """A reduce-scatter that moves the same bytes as MPI's own, and leaves the arithmetic to the receiver.

    For a type that NumPy lacks that is the framework's arithmetic, which in MindSpore only one thread may use.
    """
    members, starts = len(counts), [span.start for span in spans(counts)]
    adder = framework_named("numpy") if data.dtype.kind == dtype.kind else xp
    step = max(ROUND_BYTES // (members * data.itemsize), 1)
    for done in range(0, max(counts), step):
        lengths = [min(max(count - done, 0), step) for count in counts]
        terms = np.empty((members, lengths[comm.rank]), data.dtype)
        outgoing = _parts(data, lengths, [start + min(done, count) for start, count in zip(starts, counts)])
        wait(comm.Ialltoallv(outgoing, _parts(terms.ravel(), [terms.shape[1]] * members)))
        if terms.size:
            stacked = terms if adder.name == "numpy" else adder.from_numpy(terms, dtype=dtype)
            result[done : done + step] = adder.to_numpy(adder.reduce_first(stacked, reduction))


def _bytes(array: np.ndarray) -> Buffer:
    return [array.view(np.uint8), MPI.BYTE]


def _parts(array: np.ndarray, counts: Sequence[int], starts: Sequence[int] | None = None) -> Buffer:
    """A buffer with a part for each member. The parts lie end to end unless `starts` says otherwise."""
    size = array.itemsize
    offsets = None if starts is None else [start * size for start in starts]
    return [array.view(np.uint8), ([count * size for count in counts], offsets), MPI.BYTE]
