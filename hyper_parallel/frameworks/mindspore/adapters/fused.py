"""Ascend's fused activations and rotary embeddings. On CPU, which has no such kernels, shards go through formulas."""

import numpy as np
from mindspore import Tensor, ops

from hyper_parallel.base import ArgumentError
from hyper_parallel.dispatch import first_shard
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.mindspore import host
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.batched import Batch, for_each
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.indexing import gather
from hyper_parallel.ops.networks import normalization
from hyper_parallel.ops.rules import checked_dim, widened
from hyper_parallel.ops.shaping import slicing, views
from hyper_parallel.tensor import DTensor, Why, settled

_HALVES, _INTERLEAVED = range(2)  # the modes of a rotation: which elements of a head form its pairs
_HALVES_BY_LENGTHS = 2  # the `cos_format` of ApplyRotaryPosEmb whose last argument is each sequence's length


def _swiglu(halves: Tensor, dim: int) -> Tensor:
    """`dim` has size 2, and tells the gates from the values."""
    if not host.uses_cpu_kernels(halves):
        return ops.swiglu(views.flatten(halves, dim, dim + 1), dim)
    gates, values = slicing.unbind(widened(FRAMEWORK, halves), dim)
    return ops.cast(gates * ops.sigmoid(gates) * values, halves.dtype)


@ADAPTERS.serve("Swiglu")
def _adapt_swiglu(func: Function, x: Tensor, dim: int = -1) -> Result:
    dim = checked_dim(func.name, dim, x.ndim)
    if x.shape[dim] % 2 or x.spec.dtype.kind != "f":
        raise ArgumentError(f"swiglu needs floats with an even size in dim {dim}, but got {x.spec!r}.")
    words = [f"d{each}" for each in range(x.ndim)]
    batch = Batch(f"{' '.join([*words[:dim], '_', *words[dim:]])} -> {' '.join(words)}")
    return for_each(batch, _swiglu, views.unflatten(x, dim, (2, x.shape[dim] // 2)), dim)


@ADAPTERS.serve("AddRmsNorm")
def _adapt_add_rms_norm(_: Function, x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Result:
    if x.shape != residual.shape or x.dtype != residual.dtype:
        return NotImplemented
    total = pointwise.add(x, residual)
    if isinstance(total, DTensor):  # both results need the sum, which is then paid for once
        total = settled(total, Why("add_rms_norm", "add_rms_norm needs the sum that it normalizes settled"))
    return *normalization.rms_norm_with_scale(total, gamma.shape, gamma, epsilon), total


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    if not host.uses_cpu_kernels(x):
        as_4d = (views.reshape(each, (1,) * (4 - each.ndim) + each.shape) for each in (x, cos, sin))
        return ops.rotary_position_embedding(*as_4d, mode).reshape(x.shape)
    wide, cos, sin = (widened(FRAMEWORK, each) for each in (x, cos, sin))
    sizes, dim = ((2, -1), x.ndim - 1) if mode == _HALVES else ((-1, 2), x.ndim)
    first, second = slicing.chunk(views.unflatten(wide, -1, sizes), 2, dim)
    return ops.cast(wide * cos + FRAMEWORK.concat([ops.neg(second), first], dim).reshape(x.shape) * sin, x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Result:
    """Any dim but the last, which is one head's, may be split."""
    fits = cos.shape == sin.shape and cos.ndim == x.ndim and cos.shape[-1] == x.shape[-1] and x.shape[-1] % 2 == 0
    if not fits or any(size not in (1, whole) for size, whole in zip(cos.shape, x.shape)):
        raise ArgumentError(f"A rotary embedding cannot turn {x.shape} by angles of {cos.shape} and {sin.shape}.")
    return for_each(Batch("... _, ... _, ... _ -> ... _"), _rotate, x, cos, sin, mode)


@ADAPTERS.serve("RotaryPositionEmbedding")
def _adapt_rotary_embedding(_: Function, x: Tensor, cos: Tensor, sin: Tensor, mode: int = _HALVES) -> Result:
    if x.ndim != 4 or mode not in (_HALVES, _INTERLEAVED) or not x.dtype == cos.dtype == sin.dtype:
        return NotImplemented
    return _rotated(x, cos, sin, mode)


@ADAPTERS.serve("ApplyRotaryPosEmb")
def _adapt_rotary_pair(
    _: Function, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, lengths: Tensor, cos_format: int
) -> Result:
    """The angles have a row for each token, or else for each position within the sequences, which lie end to end."""
    tokens, is_alike = query.shape[:-1], query.dtype == key.dtype == cos.dtype == sin.dtype
    if cos_format != _HALVES_BY_LENGTHS or not is_alike or query.ndim not in (2, 3) or key.shape[:-1] != tokens:
        return NotImplemented
    if cos.ndim != 2 or cos.shape != sin.shape or query.shape[-1] % cos.shape[1] or key.shape[-1] % cos.shape[1]:
        return NotImplemented
    if cos.shape[0] != np.prod(tokens):
        counts = lengths.asnumpy().ravel()
        if counts.sum() != np.prod(tokens):
            return NotImplemented
        positions = FRAMEWORK.from_numpy(np.concatenate([np.arange(count) for count in counts]), first_shard(cos))
        cos, sin = (gather.take(table, positions, 0) for table in (cos, sin))
    depth = cos.shape[1]
    cos, sin = (views.reshape(each, (*tokens, 1, depth)) for each in (cos, sin))
    turned = (_rotated(views.unflatten(x, -1, (-1, depth)), cos, sin, _HALVES) for x in (query, key))
    return tuple(views.reshape_copy(x, (*tokens, -1)) for x in turned)
