"""Tells what a replay may do with each of PyTorch's functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.base import Kernel, tree
from hyper_parallel.base.recording import Kind, not_replayable
from hyper_parallel.frameworks.torch import private

# These tell only what the guards cover, or change only what is a mode.
_UNRECORDED = frozenset({
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("dtype", "device", "layout", "itemsize", "nbytes", "element_size", "get_device", "requires_grad", "result_type"),
    *("is_floating_point", "is_complex", "is_signed", "is_same_size", "is_sparse", "is_sparse_csr", "is_nested"),
    *("is_quantized", "is_mkldnn", "is_cpu", "is_cuda", "is_npu", "is_xpu", "is_mps", "is_xla", "is_meta"),
    *("promote_types", "can_cast", "__hash__", "__dir__", *private.UNRECORDED_NAMES),
})  # fmt: skip
# The library asks these of shards. A step that does may branch on the answer.
_OF_MEMORY = frozenset({"is_leaf", "is_inference", "is_conj", "is_neg", "storage_offset", *private.MEMORY_QUESTIONS})
# The results of these have sizes that depend on values, or need not be tensors.
_VARYING = frozenset({
    *("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "histogramdd", "lstsq"),
    *("linalg_lstsq", "grad", "grad_fn", "coalesce", "indices", "values", "to_sparse", "item", "tolist", "equal"),
    *("allclose", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    *private.VARYING_NAMES,
})  # fmt: skip
_SIZED_BY_TENSORS = frozenset(
    {"arange", "range", "linspace", "logspace", "repeat_interleave", "tensor_split", "one_hot", "interpolate"}
)
# A one-element integer tensor may stand for a size, except in these.
_ARITHMETIC = frozenset({
    *("add", "sub", "mul", "div", "true_divide", "floor_divide", "remainder", "neg", "pow", "and", "or", "invert"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "clamp", "copy", "fill", "index_copy", "index_select", "gather"),
    *("embedding", "cat", "stack", "matmul", "rsub", "radd", "rmul", "iadd", "isub", "imul", "masked_fill"),
})  # fmt: skip
_CALLING_BACK = (torch.autograd.backward, torch.autograd.grad, Tensor.backward, Tensor.register_hook)
_SHARING_MEMORY = frozenset({"numpy", "__array__", "untyped_storage", "storage", "__dlpack__"})


def kind_of(func: Kernel, args: Sequence[Any], kwargs: dict[str, Any], is_distributed: bool) -> Kind | None:
    """None for a call that need not be recorded."""
    name = getattr(func, "__name__", "")
    is_setter = name in ("__set__", "__delete__")
    name = func.__self__.__name__ if name == "__get__" else name.partition(".")[0]  # type: ignore[attr-defined]
    if name in _UNRECORDED:
        return None
    if func in _CALLING_BACK or name in ("register_post_accumulate_grad_hook", "apply_", "map_"):
        return Kind.CALLS_BACK
    if name in _OF_MEMORY:
        return Kind.QUESTION
    if is_distributed:
        return Kind.DISTRIBUTED
    if name in _SHARING_MEMORY:
        not_replayable(f"hands a tensor's memory to other code, with {name}")
        return None
    if name in _VARYING or _is_sized_by_values(func, name, args, kwargs):
        return Kind.CALL_OUT
    writes = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__",) or name[:3] == "__i"
    writes = writes and name != "__invert__"
    return Kind.WRITE if writes or is_setter or kwargs.get("out") is not None or kwargs.get("inplace") else Kind.PURE


def _is_sized_by_values(func: Kernel, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if isinstance(func, private.OPERATOR_TYPES) or (name == "where" and len(args) + len(kwargs) == 1):
        return True
    if name == "__getitem__":
        parts = args[1] if isinstance(args[1], (tuple, list)) else (args[1],)
        bounds = [bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop, part.step)]
        masks = [x for x in tree.leaves(parts, torch.is_tensor) if x.dtype in (torch.bool, torch.uint8)]
        return bool(masks) or any(map(torch.is_tensor, bounds))
    tensors = tree.leaves((args, kwargs), torch.is_tensor)
    if name in _SIZED_BY_TENSORS:
        return len(tensors) > (
            name in ("repeat_interleave", "tensor_split", "interpolate") and len(args) + len(kwargs) > 1
        )
    if name.strip("_") in _ARITHMETIC:
        return False
    sizes = tensors[1:] if args and isinstance(args[0], Tensor) and name not in _FACTORIES else tensors
    return any(x.is_sparse for x in tensors) or any(not x.is_floating_point() and x.numel() == 1 for x in sizes)


_FACTORIES = frozenset({"zeros", "ones", "empty", "rand", "randn", "randint", "randperm", "eye", "full"})
