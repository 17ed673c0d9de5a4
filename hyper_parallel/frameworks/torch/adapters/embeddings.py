"""Embeddings and embedding bags in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.base import Kernel
from hyper_parallel.dispatch import assign, first_shard
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.torch.adapters.indexing import is_index
from hyper_parallel.frameworks.torch.tensor import ADAPTERS
from hyper_parallel.ops.indexing import bags, embeddings, gather
from hyper_parallel.tensor import DTensor
from hyper_parallel.tensor.routing import is_known


@ADAPTERS.local(gather.embedding)
def _embedding(table: Tensor, index: Tensor, _: int) -> Tensor:
    return torch.embedding(table, index)


@ADAPTERS.local(bags.embedding_bag)
def _embedding_bag(
    table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None, mode: str, padding: int | None
) -> Tensor:
    if not table.shape[1]:  # the kernels reject a shard without columns
        return _embedding_bag(functional.pad(table, (0, 1)), ids, offsets, weights, mode, padding)[:, :0]
    return functional.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=padding)


def _is_lookup(input: Tensor, weight: Tensor, padding_idx: int | None) -> bool:
    return weight.ndim == 2 and is_index(input) and (padding_idx is None or -len(weight) <= padding_idx < len(weight))


@torch.no_grad()
def _renormalise(weight: Tensor, counts: DTensor, max_norm: float, norm_type: float) -> None:
    norms = torch.linalg.vector_norm(weight, norm_type, 1, keepdim=True)
    assign(weight, embeddings.renormalised(weight, counts, norms, max_norm), "embedding")


@ADAPTERS.serve(functional.embedding)
def _adapt_embedding(
    _: Kernel,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Result:
    if not _is_lookup(input, weight, padding_idx):
        return NotImplemented
    scales = scale_grad_by_freq and weight.requires_grad and torch.is_grad_enabled()
    if max_norm is not None or scales:
        counts = embeddings.frequencies(weight, input)
        if max_norm is not None:
            _renormalise(weight, counts, max_norm, norm_type)
        weight = embeddings.with_gradient_divided(weight, counts) if scales else weight
    rows = gather.embedding(weight, input, 0)
    if padding_idx is None or not rows.requires_grad:
        return rows
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


def _are_bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> bool:
    if offsets is None:
        return input.ndim == 2 and input.shape[1] > 0
    return input.ndim == 1 and is_index(offsets) and offsets.ndim == 1 and len(offsets) > include_last_offset


@ADAPTERS.serve(functional.embedding_bag)
def _adapt_embedding_bag(
    _: Kernel,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Result:
    """PyTorch's own kernels disagree on `scale_grad_by_freq`, and on ids beyond the last offset, so those run whole."""
    factors = per_sample_weights
    if scale_grad_by_freq or mode not in ("sum", "mean", "max") or not _is_lookup(input, weight, padding_idx):
        return NotImplemented
    if factors is not None and (mode != "sum" or (factors.shape, factors.dtype) != (input.shape, weight.dtype)):
        return NotImplemented
    if not _are_bags(input, offsets, include_last_offset):
        return NotImplemented
    if offsets is not None and include_last_offset:
        if is_known(first_shard(offsets)) and int(offsets[-1]) != len(input):
            return NotImplemented
        offsets = offsets[:-1]
    placed = bags.aligned(weight, input, offsets, factors)
    if placed is None:
        return NotImplemented
    if max_norm is not None:
        _renormalise(weight, embeddings.frequencies(weight, placed[0]), max_norm, norm_type)
    return bags.embedding_bag(weight, *placed, mode, None if padding_idx is None else padding_idx % len(weight))
