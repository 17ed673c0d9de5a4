"""Runs an op that has no rule: gather its inputs, run it whole, and carry its writes back."""

import functools
import warnings
from collections.abc import Hashable
from typing import Any

from hyper_parallel.base import Array, FallbackWarning, Kernel, is_array, tree
from hyper_parallel.base.callsite import user_frame
from hyper_parallel.base.recording import not_replayable
from hyper_parallel.dispatch.choice import common_mesh
from hyper_parallel.dispatch.write import assign
from hyper_parallel.dispatch.write_watch import WriteWatch
from hyper_parallel.layout import DeviceMesh, Layout, Stage
from hyper_parallel.plan.planner import on_common_root, plan_move
from hyper_parallel.tensor import (
    DTensor,
    Why,
    is_dtensor,
    is_strict,
    mark_copy,
    moved,
    note_plain,
    refuse,
    replicated,
    share_values,
    storage_of,
    whole,
)
from hyper_parallel.tensor.stages import in_step, is_seen_by_all
from hyper_parallel.tensor.trace import record_fallback

warned: set[str] = set()


def fall_back(name: str, func: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``func(*args, **kwargs)`` on whole tensors, with replicated results."""
    operands = list({id(tensor): tensor for tensor in tree.leaves((args, kwargs), is_dtensor)}.values())
    if not operands:
        raise TypeError(
            f"{name} got a DTensor inside an argument that is no list, tuple or dict. Pass it in one of those, or "
            "pass its full_tensor()."
        )
    xp, mesh = operands[0].spec.xp, common_mesh([operand.spec for operand in operands])
    why = Why(name, f"{name} has no rule for these arguments, so it needs them whole")
    if is_strict():
        raise refuse(why.reason, "Register a DistributedOp for it, use hp.custom_shard, call it on full_tensor()")
    _announce(name, operands, mesh)
    not_replayable("runs an op that has no rule")

    plain = [value for value in tree.leaves((args, kwargs), is_array) if not is_dtensor(value)]
    note_plain(mesh, [value for value in plain if value is not kwargs.get("out")], name)
    wholes = {id(operand): whole(_on_mesh(operand, mesh, why), why) for operand in operands}
    settings = _settings(args, kwargs)
    watches = [
        WriteWatch(xp, value, name, (settings, place) if xp.counts_writes(value) else None)
        for place, value in enumerate(wholes.values())
    ]
    whole_args, whole_kwargs = tree.map_leaves(lambda tensor: wholes[id(tensor)], (args, kwargs), is_dtensor)

    def agree(value: Any) -> Any:
        ranks = in_step(mesh.parent if isinstance(mesh, Stage) and is_seen_by_all(mesh) else mesh).rank_list
        return share_values(ranks, value, Why(name, f"ranks agree on the random numbers of {name}"))[0]

    result = xp.call_whole(functools.partial(func, *whole_args, **whole_kwargs), agree)
    for operand, watch in zip(operands, watches):
        if watch.saw_write():
            _carry_write(operand, wholes[id(operand)], why)

    def distributed(value: Array) -> Any:
        if not xp.is_dense(value) or any(value is given or xp.shares_memory(value, given) for given in plain):
            return value
        for operand in operands:
            if value is wholes[id(operand)]:
                return operand
        output = _replicas(value, mesh, why)
        for operand in operands:
            if xp.shares_memory(value, wholes[id(operand)]):
                _mark_view(name, output, value, operand, wholes[id(operand)])
        return output

    return tree.map_leaves(distributed, result, is_array)


def _settings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What may switch a kernel's writes on, as ``training=True`` does."""
    values = [*args, *kwargs.values()]
    switches: list[object] = [value if isinstance(value, (bool, str)) else type(value) for value in values]
    return *kwargs, *switches


def _replicas(value: Array, mesh: DeviceMesh, why: Why) -> DTensor:
    """A result follows from arguments that are compared, or else is uninitialised memory."""
    return moved(replicated(value, mesh, why.op, checked=False), Layout.replicated(mesh, value.shape), why, own=True)


def _carry_write(tensor: DTensor, value: Array, why: Why) -> None:
    if tuple(value.shape) == tensor.spec.shape:
        assign(tensor, value, why.op)
    else:
        reshaped = _replicas(value, tensor.device_mesh, why)
        mark_copy(reshaped, tensor, why.op)  # its old views, while there are any, can no longer follow its writes
        rebind(tensor, reshaped)


def rebind(tensor: DTensor, value: DTensor) -> DTensor:
    """Make `tensor` stand for `value`, as an op does that changes a tensor's shape in place."""
    tensor.shards, tensor.spec, tensor._memo = value.shards, value.spec, None
    storage_of(value).add(tensor)
    return tensor


def _on_mesh(tensor: DTensor, mesh: DeviceMesh, why: Why) -> DTensor:
    return tensor if tensor.device_mesh == mesh else moved(tensor, Layout.replicated(mesh, tensor.spec.shape), why)


def _mark_view(name: str, view: DTensor, whole_view: Array, base: DTensor, whole_base: Array) -> None:
    spec, shards = view.spec, view.shards

    def write_back() -> None:
        assign(whole_view, spec.xp.wrap(shards, spec), name)
        assign(base, whole_base, name)

    mark_copy(view, base, name, write_back)


def _announce(name: str, operands: list[DTensor], mesh: DeviceMesh) -> None:
    record_fallback(name)
    if name in warned:
        return
    nbytes = sum(
        plan_move(*on_common_root(spec.layout, Layout.replicated(mesh, spec.shape))).elements * spec.dtype.itemsize
        for spec in (operand.spec for operand in operands)
    )
    message = (
        f"{name} has no distributed rule, so its inputs were gathered ({nbytes} bytes) and it ran whole. "
        "Register a DistributedOp for it, or use hp.custom_shard."
    )
    warnings.warn(message, FallbackWarning, stacklevel=user_frame()[1])
    warned.add(name)
