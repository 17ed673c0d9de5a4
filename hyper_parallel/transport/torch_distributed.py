"""Collectives through torch.distributed: gloo for the host, NCCL for cuda and HCCL for npu."""

import atexit
import contextlib
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.base import Array, DType, Framework, framework_named
from hyper_parallel.transport.composed import ComposedEngine, Members, exact_reductions, group_name
from hyper_parallel.transport.engine import Engine, Marker
from hyper_parallel.transport.errors import LaunchError
from hyper_parallel.transport.gloo import Gloo
from hyper_parallel.transport.handle import Handle
from hyper_parallel.transport.process import JobSettings, ProcessTransport

_DEVICE_BACKENDS = {"cuda": "nccl", "npu": "hccl"}
_FLOATS = ("float16", "bfloat16", "float32")
_EXACT = {
    "nccl": exact_reductions((*_FLOATS, "float64"), ("int8", "uint8", "int32", "int64")),
    "hccl": exact_reductions(_FLOATS, ("int32",)),
}
_REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_LONGEST_WAIT = 20 * 86400.0  # seconds; gloo counts milliseconds in 32 bits


class TorchTransport(ProcessTransport):
    """Uses the default process group, and starts one if the script has not."""

    name = "torch"

    def __init__(self, settings: JobSettings) -> None:
        patience = timedelta(seconds=min(2 * settings.timeout + 60, _LONGEST_WAIT))  # our own timeout says more
        if not dist.is_initialized():
            store = _start_process_group(patience)
            atexit.register(self._leave, store)
        super().__init__(dist.get_rank(), dist.get_world_size(), settings)
        backends = dict(item.split(":") for item in dist.get_backend_config().split(","))
        self._host = Gloo(_backends().of_world("cpu"), patience) if backends.get("cpu") == "gloo" else None
        self._devices = {
            device: DeviceEngine(self.rank, device, backend, patience)
            for device, backend in backends.items()
            if backend != "gloo"
        }
        atexit.register(self._finish)  # which runs before `_leave`

    def engine_for(self, xp: Framework, buffer: Array) -> Engine:
        """Tensors travel on their own device's engine. Where the group has none, they go by way of the one it has."""
        engine = self._devices.get(buffer.device.type) if self._devices and xp.name == "torch" else None
        return engine or self._host or next(iter(self._devices.values()))

    def explain(self, error: RuntimeError, awaited: str) -> str | None:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            return None
        return (
            f"Rank {self.rank} lost a peer in {awaited}. Another rank has failed, or exited without calling it: "
            "look for that rank's error, or for code that only some ranks run."
        )

    @property
    def _ends_well(self) -> bool:
        return self.settings.faults.in_rank and not self.settings.faults.status

    def _finish(self) -> None:
        """Complete what this rank has begun, which its peers may still need."""
        if self._ends_well:
            if self._host is not None:
                self._host.background.drain()
            for engine in self._devices.values():
                engine.shut_down()

    def _leave(self, store: Any) -> None:
        """Close the connections, so that a rank which still waits for this one hears of it."""
        if not self._ends_well:
            return
        self._host, self._devices = None, {}
        if dist.is_initialized():
            dist.destroy_process_group()
        if store is not None:  # rank 0 serves it, and the others may still be connecting through it
            with contextlib.suppress(dist.DistError):
                store.set(f"hyper_parallel/left/{self.rank}", "")
                store.wait([f"hyper_parallel/left/{rank}" for rank in range(self.world_size if self.rank == 0 else 0)])


class DeviceEngine(ComposedEngine):
    """The collectives of the default group's backend for one type of device."""

    def __init__(self, rank: int, device_type: str, backend: str, patience: timedelta) -> None:
        super().__init__(rank)
        self.xp, self._device_type, self._patience = framework_named("torch"), device_type, patience
        self.all_reduces = self.reduce_scatters = _EXACT.get(backend, frozenset())
        self._world = _backends().of_world(device_type)
        self._groups = {(tuple(range(self._world.size())), 0): self._world}

    def _group(self, members: Members) -> Any:
        """A backend for `members`, which only they make.

        `new_group` needs all ranks, or else names the group by how many this process has made, which differs.
        """
        key = members, self.channel
        if key not in self._groups:
            name = group_name(*key)
            store = dist.PrefixStore(f"{name}/{self._device_type}", dist.group.WORLD.get_group_store())
            kind = type(getattr(self._world, "wrapped_pg", self._world))  # TORCH_DISTRIBUTED_DEBUG wraps it
            self._groups[key] = _backends().new(kind, store, name, list(members), self.rank, self._patience)
        return self._groups[key]

    def shut_down(self) -> None:
        """Let our groups finish their work, which NCCL aborts in a backend that is merely dropped.

        That can wait for the other members, so all ranks go through their groups in one order.
        """
        for key in sorted(self._groups):
            if self._groups[key] is not self._world:
                self._groups.pop(key).shutdown()

    def placed(self, x: Array, like: Array | None = None) -> Array:
        device = like.device if like is not None else x.device if x.device.type == self._device_type else None
        return x.detach().resolve_conj().resolve_neg().to(device or self._device_type).contiguous()

    def viewed(self, x: Array, dtype: DType) -> Array:
        return x.as_strided(x.shape, (1,)).view(getattr(torch, dtype.name))  # one element may have any stride

    def all_reduce(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        result = x.clone()
        return _handle(self._group(members).allreduce([result], _REDUCE_OPS[reduction]), result)

    def reduce_scatter(self, members: Members, x: Array, reduction: str) -> Handle[Array]:
        result, options = x.new_empty(len(x) // len(members)), dist.ReduceScatterOptions()
        options.reduceOp = _REDUCE_OPS[reduction]
        return _handle(_backends().reduce_scatter(self._group(members))(result, x, options), result, x)

    def all_gather(self, members: Members, x: Array) -> Handle[Array]:
        result = x.new_empty(len(x) * len(members))
        return _handle(_backends().all_gather(self._group(members))(result, x), result, x)

    def broadcast(self, members: Members, x: Array, root: int) -> Handle[Array]:
        return _handle(self._group(members).broadcast(x, root), x)

    def exchange(self, members: Members, x: Array, sends: Sequence[int], receives: Sequence[int]) -> Handle[Array]:
        result = x.new_empty(sum(receives))
        return _handle(self._group(members).alltoall_base(result, x, receives, sends), result, x)

    def marker(self) -> Marker | None:
        module = torch.get_device_module(self._device_type)
        if module is torch.cpu or module.is_current_stream_capturing():  # a captured event must not be queried
            return None
        event = module.Event()
        event.record()
        return event.query


def _handle(work: "dist.Work", *buffers: Array) -> Handle[Array]:
    """The first of `buffers` once `work` is done.

    The backend's stream begins after what the current one had queued, and `wait` makes the current one wait for it.
    The allocator knows only of the current stream, so all buffers are kept until then.
    """

    def finish() -> Array:
        work.wait()
        return buffers[0]

    return Handle(finish)


def _backends() -> Any:
    """The private calls on backends, which PyTorch's framework keeps with all its others."""
    xp: Any = framework_named("torch")
    return xp.backends


def _start_process_group(patience: timedelta) -> Any:
    """Start the default group from the launcher's variables. Returns the store, if the ranks serve it themselves."""
    env = os.environ
    missing = [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in env]
    if missing:
        raise LaunchError(
            f"The torch transport needs a process group, but none is started and {', '.join(missing)} is not set. "
            "Start the script with torchrun, or call torch.distributed.init_process_group first."
        )
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    local = env.get("LOCAL_WORLD_SIZE")
    one_machine = int(local) == size if local else env["MASTER_ADDR"] in ("127.0.0.1", "localhost", "::1")
    store = None
    if one_machine:
        for engine in ("GLOO", "NCCL"):
            env.setdefault(f"{engine}_SOCKET_IFNAME", socket.if_indextoname(1))
        if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _loopback_store(rank, size, int(env["MASTER_PORT"]), patience)
    backends = ["cpu:gloo"]
    for device_type, backend in _DEVICE_BACKENDS.items():
        module = getattr(torch, device_type, None)
        if module is not None and module.is_available():
            module.set_device(int(env.get("LOCAL_RANK", rank)) % module.device_count())
            backends.append(f"{device_type}:{backend}")
    dist.init_process_group(",".join(backends), store=store, rank=rank, world_size=size, timeout=patience)
    return store


def _loopback_store(rank: int, size: int, port: int, patience: timedelta) -> Any:
    """Left to itself, a store listens on every interface whatever its address."""
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    return dist.TCPStore("127.0.0.1", port, size, rank == 0, patience, master_listen_fd=listener)
