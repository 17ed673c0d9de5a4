"""MindSpore's flash attention. Only Ascend has its kernel, so on CPU the shards go through its formula."""

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.base import ArgumentError
from hyper_parallel.dispatch import first_shard, is_tensor
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.mindspore import host
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.attention.attend import attend, attend_by_blocks, fits_blocks, has_split_sequence
from hyper_parallel.ops.attention.patterns import ALL, CAUSAL, Pattern, Tile
from hyper_parallel.ops.attention.rule import attention
from hyper_parallel.ops.rules import widened
from hyper_parallel.ops.shaping import repeating, views

_ORDERS = ("BSND", "BNSD", "SBND", "BSND")  # for the layouts BSH, BNSD, SBH and BSND, by number, once H is cut up
BSH, BNSD, _SBH = range(3)
_TND = 4  # packed documents, with no batch
_WITH_HIDDEN_DIM = (BSH, _SBH)
_MASK_IN_BAND, _MASK, _CAUSAL, _CAUSAL_FROM_END, _BAND_FROM_END = range(5)  # the sparse modes
_COMPRESSED = 2048  # the side of the triangle that stands for a causal mask of any length


@functools.cache
def _compressed_mask(device: str) -> Tensor:
    return Tensor(~np.tri(_COMPRESSED, dtype=bool)).to(device)


@ADAPTERS.local(attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    _: bool,
    shift: Tensor | None,
) -> Tensor:
    if host.uses_cpu_kernels(query):
        return by_formula(query, key, value, mask, is_causal, scale, shift)
    hidden = _compressed_mask(query.device) if is_causal else None if mask is None else ops.logical_not(mask)
    options = {"scalar_value": scale, "input_layout": "BNSD", "sparse_mode": _CAUSAL if is_causal else _MASK_IN_BAND}
    return ops.flash_attention_score(query, key, value, query.shape[1], shift, attn_mask=hidden, **options)


def by_formula(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, shift: Tensor | None
) -> Tensor:
    """Attention on plain tensors of (batch, heads, sequence, depth), computed in at least float32."""
    dtype, matmul = query.dtype, FRAMEWORK.local.matmul
    query, key, value = (widened(FRAMEWORK, x) for x in (query, key, value))
    if key.shape[1] < query.shape[1]:
        key, value = (repeating.repeat_each(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = matmul(query, ops.transpose(key, (0, 1, 3, 2))) * scale
    if shift is not None:
        scores = scores + widened(FRAMEWORK, shift)
    if is_causal:
        mask = FRAMEWORK.from_numpy(np.tri(scores.shape[2], scores.shape[3], dtype=bool))
    if mask is None:
        return ops.cast(matmul(ops.softmax(scores, -1), value), dtype)
    weights = ops.softmax(FRAMEWORK.keep(mask, scores, float(np.finfo(np.float32).min)), -1)
    return ops.cast(matmul(FRAMEWORK.keep(mask, weights, 0), value), dtype)  # a query that sees nothing gets zeros


def _by_heads(x: Tensor, layout: int, depth: int) -> Tensor:
    """`x` as (batch, heads, sequence, depth)."""
    x = views.unflatten(x, 2, (-1, depth)) if layout in _WITH_HIDDEN_DIM else x
    return views.permute(x, [_ORDERS[layout].index(dim) for dim in "BNSD"])


def _pattern(mode: int, before: int, after: int, queries: int, keys: int) -> Pattern:
    """What a sparse mode lets each query see. Some modes align the last query with the last key."""
    if mode == _MASK:
        return ALL
    if mode in (_CAUSAL, _CAUSAL_FROM_END):
        return CAUSAL if mode == _CAUSAL else Pattern(after=keys - queries)
    shift = 0 if mode == _MASK_IN_BAND else keys - queries
    before, after = before - shift, after + shift
    return Pattern(None if before >= queries else before, None if after >= keys else after)


def _attend(operands: list[Tensor], mask: Tensor | None, shift: Tensor | None, pattern: Pattern, *settings: Any) -> Any:
    """With whole keys, Ascend's kernel serves all but dropout and documents, given a band as a mask."""
    (query, key, _), (scale, dropout) = operands, settings
    masks = [each for each in (mask, shift) if each is not None]
    needs_blocks = bool(dropout or pattern.ends)
    if needs_blocks or (has_split_sequence(key) and pattern not in (ALL, CAUSAL)):
        if fits_blocks([*operands, *masks], True):
            return attend_by_blocks([*operands, *masks], pattern, scale, dropout)
        if needs_blocks:
            return NotImplemented
    if pattern != ALL and (mask is not None or pattern != CAUSAL):
        band = pattern.mask(Tile(range(query.shape[2]), range(key.shape[2]), "masked"))
        band = FRAMEWORK.from_numpy(band, first_shard(query))
        mask, pattern = band if mask is None else mint.logical_and(mask, band), ALL
    return attend(*operands, mask, pattern == CAUSAL, scale, True, shift)


@ADAPTERS.serve("FlashAttentionScore")
def _adapt_flash_attention(
    _: Function, query: Tensor, key: Tensor, value: Tensor, shift: Tensor | None, *settings: Any
) -> Result:
    dropped, padding, hidden, prefix, ends, key_ends, heads, keep_prob, scale, before, after, _, layout, mode = settings
    if any(each is not None for each in (dropped, padding, prefix)) or not 0 < keep_prob <= 1:
        return NotImplemented
    options = mode, before, after, 1 - keep_prob
    if layout == _TND:
        result = _packed_attention([query, key, value], shift, hidden, [ends, key_ends], heads, scale, *options)
    elif ends is None and key_ends is None:
        result = _flash_attention(query, key, value, shift, hidden, heads, scale, layout, *options)
    else:
        return NotImplemented
    return result if result is NotImplemented else (None, None, None, result)  # callers drop the softmax's statistics


def _packed_attention(
    operands: list[Tensor], shift: Tensor | None, hidden: Tensor | None, lists: list[Any], *settings: Any
) -> Result:
    """Documents whose queries and keys are the same tokens, with no mask but that of a sparse mode."""
    heads, scale, mode, before, after, dropout = settings
    ends, key_ends = (() if each is None else tuple(each.tolist() if is_tensor(each) else each) for each in lists)
    is_unmasked = mode == _MASK_IN_BAND if hidden is None else _CAUSAL <= mode <= _BAND_FROM_END
    if not ends or ends != key_ends or shift is not None or not is_unmasked:
        return NotImplemented
    tokens = ends[-1]
    if any(x.ndim != 3 or x.shape[0] != tokens for x in operands) or operands[0].shape[1] != heads:
        raise ArgumentError(f"Flash attention cannot find {tokens} tokens and {heads} heads in {operands[0].shape}.")
    if ends != tuple(sorted(ends)) or ends[0] < 0:
        raise ArgumentError(f"Flash attention needs the documents' ends in ascending order, but got {ends}.")
    pattern = ALL if hidden is None else _pattern(mode, before, after, tokens, tokens)
    by_heads = [views.transpose(x, 0, 1) for x in operands]
    result = _attend(by_heads, None, None, pattern._replace(ends=ends), scale, dropout)
    return result if result is NotImplemented else views.transpose(result, 0, 1).contiguous()


@ADAPTERS.serve("PromptFlashAttention")
def _adapt_prompt_attention(
    _: Function, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, *settings: Any
) -> Result:
    *others, heads, scale, before, after, layout, key_heads, mode, _precision = settings
    if any(each is not None for each in others) or layout not in (BSH, BNSD) or key.shape != value.shape:
        return NotImplemented
    dim = 2 if layout == BSH else 1
    if min(query.ndim, key.ndim) < 3 or key.shape[dim] * heads != query.shape[dim] * (key_heads or heads):
        raise ArgumentError(f"prompt_flash_attention cannot find {key_heads or heads} key heads in {key.shape}.")
    if hidden is not None and hidden.ndim == 3:
        hidden = views.unsqueeze(hidden, 1)
    return _flash_attention(query, key, value, None, hidden, heads, scale, layout, mode, before, after, 0.0)


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, shift: Tensor | None, hidden: Tensor | None, *settings: Any
) -> Result:
    heads, scale, layout, mode, before, after, dropout = settings
    if layout >= len(_ORDERS) or not 0 <= mode <= _BAND_FROM_END or (hidden is None and mode != _MASK_IN_BAND):
        return NotImplemented
    shape, has_hidden_dim = query.shape, layout in _WITH_HIDDEN_DIM
    fits = len(shape) == key.ndim == value.ndim == 4 - has_hidden_dim and query.dtype == key.dtype == value.dtype
    if not fits or heads < 1 or (shape[2] % heads if has_hidden_dim else shape[_ORDERS[layout].index("N")] != heads):
        raise ArgumentError(f"Flash attention cannot find {heads} heads in {shape}, {key.shape}, {value.shape}.")
    query, key, value = (_by_heads(x, layout, shape[2] // heads) for x in (query, key, value))
    pattern = ALL if hidden is None else _pattern(mode, before, after, query.shape[2], key.shape[2])
    mask = mint.logical_not(ops.cast(hidden, ms.bool)) if hidden is not None and mode <= _MASK else None
    result = _attend([query, key, value], mask, shift, pattern, scale, dropout)
    if result is not NotImplemented and _ORDERS[layout] != "BNSD":
        result = views.permute(result, ["BNSD".index(dim) for dim in _ORDERS[layout]])
        result = views.reshape_copy(result, (*shape[:-1], -1))
    return result
