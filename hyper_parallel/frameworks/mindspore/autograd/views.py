"""Differentiated writes to memory that has views, which MindSpore's autograd does not follow on CPU.

It refuses the gradient of a slice whose base was written later, and gives a wrong one, with no error, to a view that
is used after the write. So the last tensor of a storage leaves its old memory to the graph, and where there are others,
a gradient that reaches one of them raises.
"""

from typing import NoReturn

from mindspore import Parameter

from hyper_parallel.base import LayoutError
from hyper_parallel.base.callsite import user_line
from hyper_parallel.base.recording import not_replayable
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.tensor import DTensor, storage_of
from hyper_parallel.tensor.storage import CopiedStorage, Storage

_CAUSE = "differentiates a write to a tensor that has views"


def renew_memory(tensor: DTensor) -> None:
    """Before a write, copy an intermediate result whose old memory nothing but the graph can see."""
    storage = storage_of(tensor)
    is_private = type(storage) is Storage and not storage.is_exposed and storage.planned is None
    is_computed = _is_differentiated(tensor) and not private.is_leaf(tensor.shards[0])
    if is_private and is_computed and not storage.others(tensor):
        not_replayable(_CAUSE)
        tensor.shards = list(map(tensor.spec.xp.clone, tensor.shards))


def refuse_gradients_of_aliases(tensor: DTensor) -> None:
    """After a write. The aliases still have the right values, though the new node copies those that are strided."""
    storage = storage_of(tensor)
    if not _is_differentiated(tensor) or not (others := storage.others(tensor)):
        return
    not_replayable(_CAUSE)
    xp, line = tensor.spec.xp, user_line()

    def refuse(_: object) -> NoReturn:
        raise LayoutError(
            f"A tensor was used after the write at {line} to another that shares its memory, and MindSpore cannot "
            "differentiate that on CPU. Write to the base and take the view afterwards, or copy the view first."
        )

    for other in others:
        old = other.shards
        if other._planned is not None or isinstance(other, Parameter):
            continue  # a model's own tensors keep their shards
        if not any(map(private.is_tracked, old)):
            continue  # it comes from stop_gradient, and stays a constant
        other.shards = xp.autograd_node(lambda shards: shards[: len(shards) // 2], refuse, [*old, *tensor.shards])
        other._memo = None
        if not all(map(xp.shares_memory, old, other.shards)):
            CopiedStorage(storage, "a view", None, f"was copied at the differentiated write at {line}").add(other)


def _is_differentiated(tensor: DTensor) -> bool:
    shard = tensor.shards[0]
    return private.is_tracked(shard) and tensor.spec.xp.accelerator(shard) is None
