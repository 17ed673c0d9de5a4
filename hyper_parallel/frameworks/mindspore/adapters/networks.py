"""Softmax and normalization layers in MindSpore."""

import functools
from typing import Any

from mindspore import Parameter, Tensor, ops

from hyper_parallel.base import DType
from hyper_parallel.dispatch import first_shard
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.frameworks.mindspore.adapters.creation import NativeType, retyped
from hyper_parallel.frameworks.mindspore.adapters.reducing import route_typed
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.networks import activations, normalization
from hyper_parallel.ops.rules import Dims, dims_or_all, widened

_NCHW = 0  # how a format reaches the hook

ADAPTERS.local(activations.softmax)(private.softmax)
ADAPTERS.local(activations.log_softmax)(ops.log_softmax)
ADAPTERS.local(activations.logsumexp)(ops.logsumexp)
ADAPTERS.local(normalization.group_norm)(ops.group_norm)
ADAPTERS.forward(activations.glu, "x, axis=-1", "GLU")
ADAPTERS.forward(
    normalization.rms_norm_with_scale, "x, gamma, epsilon=1e-6 -> x, gamma.shape, gamma, epsilon", "RmsNorm"
)


@ADAPTERS.serve("Softmax")
def _adapt_softmax(_: Function, x: Tensor, axis: Dims = -1) -> Result:
    if isinstance(axis, tuple) and len(axis) == 1:
        [axis] = axis
    return activations.softmax(x, axis) if isinstance(axis, int) else NotImplemented


@ADAPTERS.serve("LogSoftmax", "LogSoftmaxExt")
def _adapt_log_softmax(_: Function, x: Tensor, axis: int | None = -1, dtype: NativeType = None) -> Result:
    axis = int(x.ndim not in (0, 1, 3)) if axis is None else axis
    if not isinstance(axis, int):
        return NotImplemented
    return activations.log_softmax(x if dtype is None else ops.cast(x, retyped(x.shards[0], dtype).dtype), axis)


@route_typed("LogSumExp", "DeprecatedLogsumexp")
def _adapt_logsumexp(_: list[DType], x: Tensor, dim: Dims, keepdim: bool = False) -> Result:
    return activations.logsumexp(x, dims_or_all(dim), keepdim)


@functools.lru_cache(64)
def _layer_norm_primitive(first: int, eps: float) -> ops.Primitive:
    return ops.LayerNorm(first, first, eps)


@ADAPTERS.local(normalization.layer_norm_with_moments)
def _layer_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    return _layer_norm_primitive(x.ndim - len(shape), eps)(x, weight, bias)


@ADAPTERS.serve("LayerNorm")
def _adapt_layer_norm(
    _: Function, x: Tensor, weight: Tensor | None, bias: Tensor | None, first: int, first_of_weight: int, eps: float
) -> Result:
    shape = x.shape[first:]
    if shape != x.shape[first_of_weight:] or first < -x.ndim:
        return NotImplemented
    return normalization.layer_norm_with_moments(x, shape, weight, bias, eps)


@ADAPTERS.serve("LayerNormExt")
def _adapt_layer_norm_by_shape(
    _: Function, x: Tensor, shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Result:
    if weight is None or bias is None:
        return NotImplemented
    y, mean, variance = normalization.layer_norm_with_moments(x, tuple(shape), weight, bias, eps)
    return y, mean, pointwise.rsqrt(pointwise.add(variance, eps))


@ADAPTERS.local(normalization.rms_norm_with_scale)
def _rms_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    if not host.uses_cpu_kernels(x):
        return ops.rms_norm(x, weight, eps)
    wide = widened(FRAMEWORK, x)
    scale = ops.rsqrt(ops.mean(wide * wide, tuple(range(-len(shape), 0)), True) + eps)
    return ops.cast(wide * scale * widened(FRAMEWORK, weight), x.dtype), scale


@ADAPTERS.serve("GroupNorm")
def _adapt_group_norm(
    _: Function, x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Result:
    return normalization.group_norm(x, groups, weight, bias, eps), None, None  # its callers drop the statistics


@ADAPTERS.local(normalization.batch_norm)
def _batch_norm(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _normalised(x, mean, variance, weight, bias, False, 0.0, eps)


def _normalised(x: Tensor, *arguments: Any) -> Tensor:
    """`ops.batch_norm`, for the volumes too that only its namesake in `mint` takes."""
    if x.ndim <= 4:
        return ops.batch_norm(x, *arguments)
    return ops.batch_norm(x.reshape(*x.shape[:3], -1), *arguments).reshape(x.shape)


@ADAPTERS.local(normalization.batch_norm_training)
def _batch_norm_training(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    mean, variance = (Parameter(FRAMEWORK.full(weight.shape, 0, weight), requires_grad=False) for _ in range(2))
    y = _normalised(x, mean, variance, weight, bias, True, 1.0, eps)
    return y, FRAMEWORK.clone(mean), FRAMEWORK.clone(variance)


@ADAPTERS.serve("BatchNorm")
def _adapt_batch_norm(
    _: Function,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    eps: float,
    momentum: float,
    data_format: int,
) -> Result:
    if data_format != _NCHW:
        return NotImplemented
    if not training:
        return normalization.batch_norm(x, mean, variance, weight, bias, eps), mean, variance, mean, variance
    y, batch_mean, batch_variance = normalization.batch_norm_training(x, weight, bias, eps)
    normalization.track("batch_norm", mean, batch_mean, momentum)
    normalization.track("batch_norm", variance, batch_variance, momentum)
    return y, batch_mean, batch_variance, batch_mean, batch_variance


@ADAPTERS.serve("BatchNormExt")
def _adapt_mint_batch_norm(func: Function, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Result:
    mean, variance, training, momentum, eps = rest
    if x.ndim < 2 or (not training and (mean is None or variance is None)):
        return NotImplemented
    like = widened(FRAMEWORK, FRAMEWORK.full((1,), 0, first_shard(x)))
    weight = FRAMEWORK.full(x.shape[1:2], 1, like) if weight is None else weight
    bias = FRAMEWORK.full(x.shape[1:2], 0, like) if bias is None else bias
    y = _adapt_batch_norm(func, x, weight, bias, mean, variance, training, eps, momentum, _NCHW)[0]
    return y, None, None  # its callers drop the statistics
