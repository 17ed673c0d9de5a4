"""Collectives through MindSpore's engines: HCCL on Ascend, NCCL on GPU and mccl on CPU."""

import functools
import math
import os
import sys
from collections.abc import Sequence

import mindspore as ms
from mindspore import communication, ops
from mindspore.communication._comm_helper import set_cluster_exit_with_exception
from mindspore.mint import distributed

from hyper_parallel.base import Array, DType, Framework, framework_named
from hyper_parallel.transport.composed import ComposedEngine, Members, exact_reductions, group_name
from hyper_parallel.transport.engine import Engine, Marker
from hyper_parallel.transport.errors import LaunchError
from hyper_parallel.transport.handle import Handle
from hyper_parallel.transport.process import JobSettings, ProcessTransport


class MindSporeTransport(ProcessTransport):
    """Uses the engine of MindSpore's device target, and starts it if the script has not."""

    name = "mindspore"

    def __init__(self, settings: JobSettings) -> None:
        xp = framework_named("mindspore")
        if not communication.GlobalComm.INITED:
            _start(settings.timeout)
        super().__init__(communication.get_rank(), communication.get_group_size(), settings)
        self._engine = _ENGINES[ms.get_context("device_target")](xp, self.rank, self.world_size)

    def engine_for(self, xp: Framework, buffer: Array) -> Engine:
        return self._engine


class Mccl(ComposedEngine):
    """The part of `mint.distributed` that every engine behind it has. mccl's send and recv corrupt later calls."""

    carries = frozenset({"int8", "int32", "float16", "float32"})
    all_reduces = exact_reductions(["float32"], [])
    reduce_scatters: frozenset[tuple[str, str]] = frozenset()

    def __init__(self, xp: Framework, rank: int, world_size: int) -> None:
        super().__init__(rank)
        self.xp, self._target = xp, ms.get_context("device_target")
        self._groups = {(tuple(range(world_size)), 0): communication.GlobalComm.WORLD_COMM_GROUP}

    def _group(self, members: Members) -> str:
        """The name of the group, which only its members make."""
        key = members, self.channel
        if key not in self._groups:
            communication.create_group(group_name(*key), list(members))
            self._groups[key] = group_name(*key)
        return self._groups[key]

    def placed(self, x: Array, like: Array | None = None) -> Array:
        device = self._target if like is None else like.device.partition(":")[0]
        return (x if x.device.startswith(device) else x.to(device)).contiguous()

    def viewed(self, x: Array, dtype: DType) -> Array:
        return x.view(getattr(ms, dtype.name))

    def all_reduce(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        result = self.xp.clone(x)
        return _handle(distributed.all_reduce(result, reduction, self._group(members), async_op=True), result)

    def reduce_scatter(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        """Not for mccl itself, which lacks it."""
        result, group = self.xp.empty((x.shape[0] // len(members),), x), self._group(members)
        return _handle(distributed.reduce_scatter_tensor(result, x, reduction, group, async_op=True), result, x)

    def all_gather(self, members: Members, x: Array) -> Handle[Array]:
        parts = [self.xp.empty(x.shape, x) for _ in members]
        work = distributed.all_gather(parts, x, self._group(members), async_op=True)
        return _handle(work, x).then(lambda _: self.xp.concat(parts, 0))

    def broadcast(self, members: Members, x: Array, root: int) -> Handle[Array]:
        result = self.xp.clone(x) if members[root] == self.rank else x  # or the sender's tensor counts as written
        return _handle(distributed.broadcast(result, members[root], self._group(members), async_op=True), result)

    def marker(self) -> Marker | None:
        if self._target == "CPU":
            return None
        event = ms.runtime.Event()
        event.record()
        return event.query


class Hccl(Mccl):
    carries = Mccl.carries | {"bfloat16"}
    all_reduces = reduce_scatters = exact_reductions(["float16", "bfloat16", "float32"], ["int32"])

    def exchange(self, members: Members, x: Array, sends: Sequence[int], receives: Sequence[int]) -> Handle[Array]:
        result, group = self.xp.empty((sum(receives),), x), self._group(members)
        work = distributed.all_to_all_single(result, x, list(receives), list(sends), group, async_op=True)
        return _handle(work, result, x)


class Nccl(Mccl):
    """Calls the primitives, since `mint.distributed` has no GPU kernels. Their root is a place within the group.

    A primitive has no handle: MindSpore queues it, and orders it before whatever reads its result.
    """

    carries = Mccl.carries | {"bool", "int64", "uint32", "uint64", "float64"}
    all_reduces = reduce_scatters = exact_reductions(["float16", "float32", "float64"], ["int32", "int64"])

    def all_reduce(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        return Handle.done(_primitive(ops.AllReduce, reduction, self._group(members))(x))

    def reduce_scatter(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        return Handle.done(_primitive(ops.ReduceScatter, reduction, self._group(members))(x))

    def all_gather(self, members: Members, x: Array) -> Handle[Array]:
        return Handle.done(_primitive(ops.AllGather, self._group(members))(x))

    def broadcast(self, members: Members, x: Array, root: int) -> Handle[Array]:
        return Handle.done(_primitive(ops.Broadcast, root, self._group(members))((x,))[0])


_ENGINES: dict[str, type[Mccl]] = {"CPU": Mccl, "Ascend": Hccl, "GPU": Nccl}


def _handle(work: "distributed.CommHandle | None", *buffers: Array) -> Handle[Array]:
    """The first of `buffers` once `work` is done. All of them are kept until then."""

    def finish() -> Array:
        if work is not None:
            work.wait()
        return buffers[0]

    return Handle(finish)


@functools.cache
def _primitive(kind: type[ops.Primitive], *attributes: str | int) -> ops.Primitive:
    return kind(*attributes)


def _start(timeout: float) -> None:
    """Join the job. msrun also runs the script as its scheduler, which serves the job in here and then exits."""
    env = os.environ
    if "MS_ROLE" not in env and ms.get_context("device_target") == "CPU":
        raise LaunchError("The mindspore transport needs msrun's scheduler on CPU. Start the script with msrun.")
    if env.get("MS_SCHED_HOST") == "127.0.0.1":
        env.setdefault("MS_WORKER_IP", "127.0.0.1")  # or mccl listens on the first network interface
    env.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(math.ceil(min(timeout, 1e6)) + 5))
    report = sys.excepthook  # MindSpore replaces it with one that would not name the rank
    communication.init()
    sys.excepthook = lambda *error: (set_cluster_exit_with_exception(), report(*error))
