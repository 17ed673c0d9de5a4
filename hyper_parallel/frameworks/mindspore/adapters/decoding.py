"""Attention of one new token for each sequence over a cache, by Ascend's kernels or on CPU by their formulas.

Sequences and heads may be split. The query heads are viewed as (key heads, group), so that each meets its keys.
"""

import functools
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.base import ArgumentError
from hyper_parallel.dispatch import first_shard
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.mindspore import host
from hyper_parallel.frameworks.mindspore.adapters.attention import BNSD, BSH, by_formula
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.attention.attend import attend, has_split_sequence
from hyper_parallel.ops.batched import Batch, for_each
from hyper_parallel.ops.indexing import gather
from hyper_parallel.ops.rules import widened
from hyper_parallel.ops.shaping import views

_INCREMENTAL = {
    BSH: Batch("b h g _, b _ h _, b _ h _, b _, b -> b h g _"),
    BNSD: Batch("b h g _, b h _ _, b h _ _, b _, b -> b h g _"),
}
_PAGED = Batch("b h g _, _ _ h _, _ _ h _, b _, b -> b h g _")


def _before(lengths: Tensor, positions: np.ndarray) -> Tensor:
    """For each sequence, which of the `positions` lie within it."""
    return FRAMEWORK.from_numpy(positions < FRAMEWORK.to_numpy(lengths)[:, None])


def _by_formula(query: Tensor, caches: Sequence[Tensor], visible: Tensor, scale: float) -> Tensor:
    """`caches` are (batch, heads, sequence, depth). Where they are not `visible` they may hold anything, NaN too."""
    batch, length = visible.shape
    key, value = (FRAMEWORK.keep(visible.reshape(batch, 1, length, 1), x, 0) for x in caches)
    return by_formula(query, key, value, visible.reshape(batch, 1, 1, length), False, scale, None)


def _incremental(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, lengths: Tensor | None, *settings: Any
) -> Tensor:
    (batch, heads, group, depth), (layout, scale, precision) = query.shape, settings
    if host.uses_cpu_kernels(query):
        caches = [views.transpose(x, 1, 2) if layout == BSH else x for x in (key, value)]
        length = caches[0].shape[2]
        visible = _before(Tensor([length] * batch) if lengths is None else lengths, np.arange(length))
        visible = visible if hidden is None else ops.logical_and(visible, ops.logical_not(ops.cast(hidden, ms.bool)))
        return _by_formula(query, caches, visible, scale)
    keys, values = ([views.flatten(x, 2) if layout == BSH else x] for x in (key, value))
    token = query.reshape((batch, 1, -1) if layout == BSH else (batch, -1, 1, depth))
    options = {"input_layout": "BSH" if layout == BSH else "BNSD", "scale_value": scale, "inner_precise": precision}
    counts = {"num_heads": heads * group, "num_key_value_heads": heads}
    return ops.incre_flash_attention(token, keys, values, hidden, lengths, **counts, **options).reshape(query.shape)


def _against_split_cache(
    query: Tensor, caches: list[Tensor], hidden: Tensor | None, lengths: Tensor | None, scale: float
) -> Tensor:
    """The cache stays where it is. What it holds beyond a row's length may be anything, NaN included."""
    key, value = caches
    batch, _, length, _ = key.shape
    positions = FRAMEWORK.from_numpy(np.arange(length), key.shards[0])
    visible = None if lengths is None else views.unsqueeze(lengths, 1) > positions
    if hidden is not None:
        shown = ops.logical_not(ops.cast(hidden, ms.bool))
        visible = shown if visible is None else ops.logical_and(visible, shown)
    if visible is not None:
        value = mint.where(views.reshape(visible, (batch, 1, length, 1)), value, FRAMEWORK.full((), 0, key.shards[0]))
        visible = views.reshape(visible, (batch, 1, 1, length))
    return attend(query, key, value, visible, False, scale, True, None)


@ADAPTERS.serve("IncreFlashAttention")
def _adapt_incremental(
    _: Function,
    query: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    hidden: Tensor | None,
    lengths: Tensor | Sequence[int] | None,
    *settings: Any,
) -> Result:
    *others, heads, layout, scale, key_heads, _block_size, precision = settings
    if any(each is not None for each in others) or layout not in _INCREMENTAL or not len(keys) == len(values) == 1:
        return NotImplemented
    [key], [value], key_heads, shape = keys, values, key_heads or heads, query.shape
    if heads < 1 or heads % key_heads or key.ndim != query.ndim or query.ndim != (3 if layout == BSH else 4):
        raise ArgumentError(f"incre_flash_attention cannot find {heads} heads in {shape} and {key.shape}.")
    batch, length, depth = shape[0], key.shape[-2], shape[-1] // (heads if layout == BSH else 1)
    flat = (batch, 1, heads * depth), (batch, length, key_heads * depth)
    wanted = flat if layout == BSH else ((batch, heads, 1, depth), (batch, key_heads, length, depth))
    if (shape, key.shape) != wanted or value.shape != key.shape or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    if hidden is not None:
        if hidden.shape != (batch, *[1] * (hidden.ndim - 2), length):
            return NotImplemented
        hidden = views.reshape(hidden, (batch, length))
    if isinstance(lengths, (tuple, list)):
        lengths = FRAMEWORK.from_numpy(np.array(lengths, np.int64), first_shard(query))
    if layout == BSH:
        key, value = (views.unflatten(x, 2, (key_heads, depth)) for x in (key, value))
    caches = [views.transpose(x, 1, 2) if layout == BSH else x for x in (key, value)]
    if has_split_sequence(caches[0]):
        token = views.reshape(query, (batch, heads, 1, depth))
        return views.reshape_copy(_against_split_cache(token, caches, hidden, lengths, scale), shape)
    grouped = views.reshape(query, (batch, key_heads, heads // key_heads, depth))
    result = for_each(
        _INCREMENTAL[layout], _incremental, grouped, key, value, hidden, lengths, layout, scale, precision
    )
    return views.reshape_copy(result, shape)


def _paged(query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, lengths: Tensor, scale: float) -> Tensor:
    batch, heads, group, depth = query.shape
    if not host.uses_cpu_kernels(query):
        paged = _paged_primitive(heads * group, scale, heads)
        return paged(query.reshape(batch, -1, depth), key, value, blocks, lengths).reshape(query.shape)
    positions = np.arange(blocks.shape[1] * key.shape[1])
    blocks = FRAMEWORK.keep(_before(lengths, positions[:: key.shape[1]]), blocks, 0)  # the rest may be any filler
    caches = [gather.take(widened(FRAMEWORK, x), blocks, 0).reshape(batch, -1, heads, depth) for x in (key, value)]
    return _by_formula(query, [views.transpose(x, 1, 2) for x in caches], _before(lengths, positions), scale)


_paged_primitive = functools.lru_cache(64)(ops.auto_generate.PagedAttention)


@ADAPTERS.serve("PagedAttention")
def _adapt_paged(_: Function, query: Tensor, key: Tensor, value: Tensor | None, *settings: Any) -> Result:
    blocks, lengths, *others, heads, scale, key_heads, quantization, mask_mode, latent_width = settings
    if any(each is not None for each in others) or quantization or mask_mode or latent_width:
        return NotImplemented
    if value is None or blocks is None or lengths is None or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    if key.ndim != 4 or key.shape[2] != key_heads or value.shape != key.shape or heads % key_heads:
        return NotImplemented
    if query.shape[1:] != (heads, key.shape[3]):
        return NotImplemented
    grouped = views.unflatten(query, 1, (key_heads, heads // key_heads))
    return views.reshape_copy(for_each(_PAGED, _paged, grouped, key, value, blocks, lengths, scale), query.shape)
