"""Overwrites a tensor, distributed or plain, and tells its aliases."""

from hyper_parallel.base import ArgumentError
from hyper_parallel.layout import Layout, norm_order
from hyper_parallel.tensor import DTensor, Operand, Why, hosted, moved, replicated, settled, whole
from hyper_parallel.tensor.stages import running, write_placeholder


def before_write(tensor: DTensor) -> None:
    """Call before changing a tensor's shards in place."""
    if (storage := tensor._storage) is not None:
        storage.before_write(tensor)
        if storage.members:
            tensor.spec.xp.before_write(tensor)


def after_write(tensor: DTensor) -> None:
    """Call after changing a tensor's shards in place."""
    if (storage := tensor._storage) is not None:
        storage.after_write()
        if storage.members:
            tensor.spec.xp.after_write(tensor)


def writable_layout(layout: Layout) -> Layout:
    """The layout that a tensor has once any value is written to it: its own, unless a p-norm is pending.

    A pending p-norm cannot be negative. Views never carry one, so the tensor can safely become replicated.
    """
    return layout.with_pending(()) if layout.pending and norm_order(layout.pending[0][1]) else layout


def assign(destination: Operand, value: Operand, op: str) -> Operand:
    """Give `destination` the global value of `value`, which has the same shape, and return it. It keeps its layout."""
    if tuple(destination.shape) != tuple(value.shape):
        raise ArgumentError(
            f"{op} cannot write a result of shape {tuple(value.shape)} to a tensor of shape "
            f"{tuple(destination.shape)}. Give it a destination of the result's shape."
        )
    if not isinstance(destination, DTensor):
        if running.turn is not None and running.turn.takes_over(destination, value, op):
            return destination
        value.spec.xp.assign(destination, whole(value, Why(op, f"{op} writes {value.spec!r} to a plain tensor")))
        return destination
    spec = destination.spec
    if not isinstance(value, DTensor):
        value = replicated(value, spec.layout.mesh, op)
    why = Why(op, f"{op} writes {value.spec!r} to {spec!r}, which keeps its layout")
    if value.spec.dtype != spec.dtype:
        value = settled(value, why)  # rounding each term is not rounding their sum
    layout = spec.layout if value.spec.layout == spec.layout else writable_layout(spec.layout)
    before_write(destination)
    shards = moved(value, layout, why).shards
    if not hosted(layout.mesh):
        write_placeholder(spec.xp, destination.shards[0], shards[:1])
    else:
        for shard, new in zip(destination.shards, shards):
            spec.xp.assign(shard, new)
    if layout is not spec.layout:
        destination.spec, destination._memo = spec.with_layout(layout), None
    after_write(destination)
    return destination
