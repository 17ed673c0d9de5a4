"""`scaled_dot_product_attention`, and the fused kernels with which the ring computes a tile."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.base import Kernel
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.attention.attend import attend, attend_by_blocks, fits_blocks, has_split_sequence
from hyper_parallel.ops.attention.patterns import ALL, CAUSAL
from hyper_parallel.ops.attention.rule import attention

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@ADAPTERS.local(attention)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, grouped: bool
) -> Tensor:
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


@ADAPTERS.serve(functional.scaled_dot_product_attention)
def _adapt_attention(
    _: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Result:
    if dropout_p and is_causal and attn_mask is not None:
        return NotImplemented
    if has_split_sequence(key):
        with own_types(query, key, value, attn_mask) as (*operands, mask):
            masks = [] if mask is None else [mask]
            if not dropout_p:
                return attend(*operands, mask, is_causal, scale, enable_gqa)
            if fits_blocks([*operands, *masks], enable_gqa):
                return attend_by_blocks([*operands, *masks], CAUSAL if is_causal else ALL, scale, dropout_p)
    if not dropout_p:
        return attend(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    # The fused kernels draw their own mask, which would depend on the layout.
    weights = _attention_weights(query, key, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale)
    return functional.dropout(weights, dropout_p) @ value


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = (query * scale) @ key.transpose(-2, -1)
    if mask is None:
        return scores.softmax(-1)
    is_bool = mask.dtype == torch.bool
    blind = ~(mask if is_bool else mask != -math.inf).any(-1, keepdim=True)  # these queries get zeros, not NaN
    scores = torch.where(mask, scores, -math.inf) if is_bool else scores + mask
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(query.dtype)


@contextlib.contextmanager
def own_types(*tensors: Tensor | None) -> Iterator[list[Tensor]]:
    """The tensors as autocast would hand them to the kernel, in a block where it leaves the ring's sums alone."""
    device = next(x.device.type for x in tensors if x is not None)
    if not torch.is_autocast_enabled(device):
        yield list(tensors)
        return
    low = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        yield [x.to(low) if x is not None and x.dtype in _AUTOCAST_TYPES else x for x in tensors]


class _Flash:
    """The `FusedAttention` of the CPU and of cuda. Autograd cannot follow their log-sum-exp, so it never sees them."""

    def takes(self, query: Tensor, value: Tensor, masked: bool) -> bool:
        if query.shape[3] != value.shape[3] or not query.is_cuda:
            return query.is_cpu and query.shape[3] == value.shape[3]
        cuda = torch.backends.cuda
        is_usable = cuda.can_use_flash_attention(cuda.SDPAParams(query, value, value, None, 0.0, False, True))
        return bool(is_usable) and not masked and query.shape[3] % 8 == 0

    def forward(self, operands: Sequence[Tensor], mask: Tensor | None, is_causal: bool, scale: float) -> list[Tensor]:
        query, key, value = map(_dense_rows, operands)
        if query.is_cuda:
            result, log_mass, *_ = private.flash_on_cuda(query, key, value, 0.0, is_causal, scale=scale)
        else:
            options = {"attn_mask": _bias(mask, query, key), "scale": scale}
            result, log_mass = private.flash_on_cpu(query, key, value, 0.0, is_causal, **options)
            log_mass = log_mass.masked_fill(_sees_nothing(query, key, mask, log_mass, scale), -math.inf)
        return [result, log_mass.unsqueeze(3)]

    def backward(self, operands: Sequence[Tensor], mask: Tensor | None, is_causal: bool, scale: float) -> list[Tensor]:
        query, key, value, result, log_mass, gradient = map(_dense_rows, operands)
        given = gradient, query, key, value, result, log_mass.squeeze(3).contiguous()
        if query.is_cuda:
            unused = torch.zeros(2, dtype=torch.uint64, device=query.device)  # the state of a dropout that is off
            sizes = None, None, query.shape[2], key.shape[2]
            return list(private.flash_on_cuda_backward(*given, *sizes, 0.0, is_causal, unused, unused[0], scale=scale))
        options = {"attn_mask": _bias(mask, query, key), "scale": scale}
        return list(private.flash_on_cpu_backward(*given, 0.0, is_causal, **options))


def _sees_nothing(query: Tensor, key: Tensor, mask: Tensor | None, log_mass: Tensor, scale: float) -> Tensor:
    """The queries whose scores are all -inf. The kernel gives them a log-sum-exp of 0, as it may give others."""
    allowed = torch.ones((1, 1, 1, 1), dtype=torch.bool) if mask is None else mask
    has_keys, first = allowed.max(3)
    first = first.expand(query.shape[:3]).reshape(*key.shape[:2], -1, 1).expand(-1, -1, -1, key.shape[3])
    scores = (query.to(log_mass.dtype) * key.gather(2, first).reshape(query.shape)).sum(3) * scale
    return ~has_keys | ((log_mass == 0) & scores.isneginf())


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 and x.stride(2) else x.contiguous()


def _bias(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    if mask is None:
        return None
    return query.new_zeros((*mask.shape[:3], key.shape[2])).masked_fill_(~mask, -math.inf)


FRAMEWORK.local.fused_attention = _Flash()
