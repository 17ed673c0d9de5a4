"""What `amp` needs on sharded cells: one verdict on overflow for all ranks, and rewritten cells that still gather."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from hyper_parallel.base import Array, is_array, tree
from hyper_parallel.base.modules import modules_of
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.mindspore import hollow, host, private
from hyper_parallel.frameworks.mindspore.autograd.gradients import shards_of
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.layout import widest
from hyper_parallel.tensor import Why, hosted, is_dtensor, settled
from hyper_parallel.tensor.communicate import share_numbers

_WHY = Why("overflow check", "all ranks skip a step together", asked=True)


def _overflows(values: Tree, on_device: Callable[[Sequence[Array]], Tensor]) -> bool:
    """Whether a shard on any rank has overflowed. A device may keep that in a register, so it is asked its own way."""
    tensors = [settled(x, _WHY) if is_dtensor(x) else x for x in tree.leaves(values, is_array)]
    shards = tuple(shard for shard in shards_of(tensors) if shard.size)
    if hollow.running:  # a dry run takes the step that updates
        found = False
    elif all(map(host.on_host, shards)):
        found = not all(np.isfinite(shard.asnumpy()).all() for shard in shards)
    else:
        found = bool(on_device(shards))
    for mesh in dict.fromkeys(widest(x.device_mesh) for x in tensors if is_dtensor(x)):
        if hosted(mesh):
            found = bool(share_numbers(mesh, [[found]] * len(hosted(mesh)), _WHY).any())
    return found


def _overflow_status(original: Original, cell: nn.Cell, status: Tensor, compute_output: Tree) -> Tensor:
    if not holds_dtensor((compute_output,)):
        return original(cell, status, compute_output)
    return Tensor(_overflows(compute_output, lambda shards: original(cell, status, shards)))


def _all_finite(original: Original, inputs: Tree, *settings: Any) -> Tensor:
    if not holds_dtensor((inputs,)):
        return original(inputs, *settings)
    return Tensor(not _overflows(inputs, lambda shards: ~original(shards, *settings)))


def _rewrite(original: Original, *args: Any, **kwargs: Any) -> nn.Cell:
    """A rewritten cell has the attributes of the old one, so `fully_shard` would call that one, without the casts."""
    network = original(*args, **kwargs)
    waiting, seen = [network], set()
    while waiting:  # through all attributes, since the tables of children still hold the old cells
        cell = waiting.pop()
        if id(cell) not in seen:
            seen.add(id(cell))
            waiting += tree.leaves(vars(cell), lambda value: isinstance(value, nn.Cell))
            if gathering := vars(cell).get(private.HOOKED_CALL):
                modules_of(cell).around_calls(cell, gathering.func)
    return network


def install() -> None:
    private.around("overflow status", _overflow_status)
    private.around("all finite", _all_finite)
    private.around("amp rewrite", _rewrite)
