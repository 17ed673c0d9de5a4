"""Runs a step as one rank of a mesh of any size, to learn what it would cost."""

import contextlib
import dataclasses
import gc
import importlib
import math
import numbers
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from hyper_parallel.base import Array, framework_named, framework_of, tree
from hyper_parallel.base.garbage import collecting_new_garbage
from hyper_parallel.base.ledger import Ledger, Work, counting
from hyper_parallel.base.modules import is_module, modules_of
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import first_shard, is_tensor
from hyper_parallel.launch.world import using_transport
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.ops.creation.random import FRAMEWORK_NAMES
from hyper_parallel.tensor.trace import Trace, trace
from hyper_parallel.tools.dry_report import DryRun, Memory, RankCost
from hyper_parallel.tools.machine import Machine, machine_for
from hyper_parallel.tools.timeline import Span, Times, play
from hyper_parallel.training.checkpoint.state import State
from hyper_parallel.training.fully_shard.apply import is_fully_sharded
from hyper_parallel.transport.dry import DryTransport


def dry_run(
    build: Callable[[DeviceMesh], Tree],
    step: Callable[..., object],
    mesh: DeviceMesh | Mapping[str, int],
    *,
    bandwidth: Mapping[str, float] | float | None = None,
    rank: int | None = None,
    framework: str = "torch",
    machine: Machine | None = None,
    flops: float | None = None,
) -> DryRun:
    """Report the communication, memory and time of ``step(*build(mesh))`` on one rank, with no other rank and no data.

    Args:
        build: makes and shards the model. It returns that, or a tuple such as ``(model, optimizer)``.
        step: makes a batch and runs one step. Given an optimizer or a fully sharded model it runs twice, and the second
            step is reported.
        mesh: a mesh, or its axes as in ``{"dp": 128, "tp": 8}``.
        bandwidth: the bytes that a rank can receive in a second, along each axis or along all, in place of the
            machine's.
        rank: the rank to run as. By default it is the first, which has the largest of uneven shards. In a
            pipeline, memory and FLOPs are then the most of any stage, and the parts of the time are their means.
        framework: "torch" and "mindspore" run on shapes alone. "numpy" computes this rank's share, on made-up data.
        machine: what the step's time is estimated for, by default ``hp.Machine()``.
        flops: the FLOP/s of matrix products, in place of the machine's.
    """
    if not callable(build) or not callable(step) or is_module(build):
        raise TypeError(
            f"dry_run takes a function that builds the model and one that runs a step, but got a "
            f"{type(build).__name__} and a {type(step).__name__}. Call it as dry_run(build, step, mesh)."
        )
    if framework not in FRAMEWORK_NAMES:
        raise ValueError(f"Unknown framework {framework!r}. Use one of {FRAMEWORK_NAMES}.")
    mesh = host_mesh(mesh)
    bandwidths = checked_bandwidths(bandwidth, mesh)
    machine = machine_for(mesh, machine, bandwidths or None, flops)
    first = _run_as(mesh.rank_list[0] if rank is None else rank, build, step, mesh, framework)
    axes = [axis for axis in mesh.axes if axis.name in first.transport.pipeline_axes]
    line = mesh.group(axes, first.transport.rank)
    runs = [first if each == first.transport.rank else _run_as(each, build, step, mesh, framework) for each in line]
    played = play({run.transport.rank: run.ledger.events for run in runs}, machine)
    costs = [run.cost(*played[run.transport.rank]) for run in runs]
    shown = [cost for cost in costs if rank in (None, cost.rank)]
    transfers = [event.starts for event in first.ledger.events if event.starts]
    return DryRun(
        mesh,
        first.transport.rank,
        first.trace,
        [each.received for each in transfers],
        _most([cost.memory for cost in shown]),
        bandwidths,
        machine,
        max(cost.flops for cost in shown),
        statistics.fmean(cost.computation_seconds for cost in shown),
        statistics.fmean(cost.exposed_seconds for cost in shown),
        statistics.fmean(cost.idle_seconds for cost in shown),
        costs if axes else [],
        [each.axes for each in transfers],
    )


def counted_work(function: Callable[[], object], framework: str) -> Work:
    """What a dry run counts for a call on plain tensors."""
    ledger = Ledger()
    with _shapes_only(framework, ledger):
        function()
    return ledger.work


class _Run(NamedTuple):
    """A step as one rank."""

    transport: DryTransport
    ledger: Ledger
    trace: Trace
    memory: Memory

    def cost(self, times: Times, spans: list[Span]) -> RankCost:
        stages = tuple(sorted(self.transport.stages))
        return RankCost(self.transport.rank, stages, self.memory, round(self.ledger.flops), *times, spans)


def _run_as(
    rank: int, build: Callable[[DeviceMesh], Tree], step: Callable[..., object], mesh: DeviceMesh, framework: str
) -> _Run:
    ledger = Ledger()
    transport = DryTransport(mesh, rank, ledger)
    with collecting_new_garbage(), using_transport(transport), _shapes_only(framework, ledger):
        built = build(mesh)
        arguments = built if isinstance(built, tuple) else (built,)
        _check_framework(_parameters(arguments), framework)
        # The first step makes an optimizer's state, and shows `fully_shard` the order of the layers.
        if tree.leaves(arguments, _is_optimizer) or any(map(is_fully_sharded, tree.leaves(arguments, is_module))):
            ledger.start_step(is_warm_up=True)
            step(*arguments)
        gc.collect()
        ledger.start_step()
        with trace() as traced:
            step(*arguments)
        ledger.enter("setup")
        return _Run(transport, ledger, traced, _memory(arguments, None if framework == "numpy" else ledger))


def _most(memories: list[Memory]) -> Memory:
    figures: list[Any] = [each[0] if None in each else max(each) for each in zip(*map(dataclasses.astuple, memories))]
    return Memory(*figures)


def checked_bandwidths(given: Mapping[str, float] | float | None, mesh: DeviceMesh) -> dict[str, float] | None:
    if given is None:
        return None
    by_axis = dict(given) if isinstance(given, Mapping) else dict.fromkeys(mesh.mesh_dim_names, given)
    for axis, value in by_axis.items():
        if not isinstance(value, numbers.Real) or not 0 < value < math.inf:
            raise ValueError(f"The bandwidth of {axis} must be a positive number, such as 50e9, but is {value!r}.")
    missing = [axis for axis in mesh.mesh_dim_names if axis not in by_axis and mesh.size(axis) > 1]
    if missing:
        raise ValueError(f"There are bandwidths for {list(by_axis)}, but {mesh} also needs one for {missing}.")
    return {axis: float(by_axis[axis]) for axis in mesh.mesh_dim_names if axis in by_axis}


def host_mesh(mesh: DeviceMesh | Mapping[str, int]) -> DeviceMesh:
    if isinstance(mesh, DeviceMesh):
        return DeviceMesh(mesh.shape, mesh.mesh_dim_names, mesh.rank_list)
    if isinstance(mesh, Mapping):
        return DeviceMesh(list(mesh.values()), list(mesh))
    raise TypeError(f'Expected a mesh, or its axes as in {{"dp": 128, "tp": 8}}, but got {mesh!r}.')


def _shapes_only(framework: str, ledger: Ledger) -> contextlib.AbstractContextManager[None]:
    framework_named(framework)
    if framework == "numpy":
        return counting(ledger)
    return importlib.import_module(f"hyper_parallel.frameworks.{framework}.dry").shapes_only(ledger)


def _check_framework(tensors: list[Array], framework: str) -> None:
    for found in {framework_of(first_shard(tensor)).name for tensor in tensors} - {framework}:
        raise TypeError(f"`build` made tensors of {found} in a dry run of {framework}. Pass framework={found!r}.")


def _is_optimizer(value: object) -> bool:
    return any(base.__name__ == "Optimizer" for base in type(value).__mro__)


def _parameters(built: Tree) -> list[Array]:
    """The tensors among what was built, and those of its models."""
    models = [model for model in tree.leaves(built, is_module) if not _is_optimizer(model)]
    return tree.leaves(built, is_tensor) + [tensor for model in models for tensor in _tensors_of(model)]


def _tensors_of(owner: State) -> list[Array]:
    """Those of a model or an optimizer. MindSpore's optimizers are models, and keep their moments in tuples."""
    slots = [slot.tensor for slot in modules_of(owner).slots(owner)] if is_module(owner) else []
    return slots + (tree.leaves(vars(owner), is_tensor) if _is_optimizer(owner) else [])


def _memory(built: Tree, ledger: Ledger | None) -> Memory:
    parameters = _parameters(built)
    state = [tensor for optimizer in tree.leaves(built, _is_optimizer) for tensor in _tensors_of(optimizer)]
    held = _bytes(parameters)
    gradients, activations, peak = (ledger.gradients, ledger.activations, ledger.peak) if ledger else (None,) * 3
    return Memory(held, gradients, _bytes(parameters + state) - held, activations, peak)


def _bytes(tensors: Iterable[Array]) -> int:
    """What this rank holds of `tensors`, with tied ones counted once."""
    shards = map(first_shard, {id(tensor): tensor for tensor in tensors}.values())
    return sum(math.prod(shard.shape) * framework_of(shard).dtype(shard).itemsize for shard in shards)
