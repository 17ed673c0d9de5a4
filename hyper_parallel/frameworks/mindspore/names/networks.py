"""Softmax and normalization layers in MindSpore."""

import functools
from typing import Any

from mindspore import Parameter, Tensor, ops

from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.names.reductions import dims_of, route_typed
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK, ROUTER
from hyper_parallel.ops import normalization, pointwise, softmax

_NCHW = 0  # how a format reaches the hook

ROUTER.local(softmax.softmax)(private.softmax)
ROUTER.local(softmax.log_softmax)(ops.log_softmax)
ROUTER.local(softmax.logsumexp)(ops.logsumexp)


@ROUTER.route("Softmax")
def _route_softmax(_: Any, x: Any, axis: Any = -1) -> Any:
    if isinstance(axis, tuple) and len(axis) == 1:
        [axis] = axis
    return softmax.softmax(x, axis) if isinstance(axis, int) else NotImplemented


@ROUTER.route("LogSoftmax", "LogSoftmaxExt")
def _route_log_softmax(_: Any, x: Any, axis: int | None = -1, dtype: Any = None) -> Any:
    if not isinstance(axis, int):
        return NotImplemented
    return softmax.log_softmax(x if dtype is None else ops.Cast()(x, dtype), axis)


@route_typed("LogSumExp", "DeprecatedLogsumexp")
def _route_logsumexp(_: Any, x: Any, dim: Any, keepdim: bool = False) -> Any:
    return softmax.logsumexp(x, dims_of(dim), keepdim)


@functools.lru_cache(64)
def _layer_norm_primitive(first: int, eps: float) -> Any:
    return ops.LayerNorm(first, first, eps)


@ROUTER.local(normalization.layer_norm_with_moments)
def _layer_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor, bias: Tensor, eps: float) -> Any:
    return _layer_norm_primitive(x.ndim - len(shape), eps)(x, weight, bias)


@ROUTER.route("LayerNorm")
def _route_layer_norm(_: Any, x: Any, weight: Any, bias: Any, first: int, first_of_weight: int, eps: float) -> Any:
    shape = x.shape[first:]
    if shape != x.shape[first_of_weight:] or first < -x.ndim:
        return NotImplemented
    return normalization.layer_norm_with_moments(x, shape, weight, bias, eps)


@ROUTER.route("LayerNormExt")
def _route_layer_norm_by_shape(
    _: Any, x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if weight is None or bias is None:
        return NotImplemented
    y, mean, variance = normalization.layer_norm_with_moments(x, tuple(shape), weight, bias, eps)
    return y, mean, pointwise.rsqrt(pointwise.add(variance, eps))


ROUTER.local(normalization.group_norm)(ops.group_norm)


@ROUTER.route("GroupNorm")
def _route_group_norm(_: Any, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return normalization.group_norm(x, groups, weight, bias, eps), None, None  # its callers drop the statistics


@ROUTER.local(normalization.batch_norm)
def _batch_norm(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return ops.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


@ROUTER.local(normalization.batch_norm_training)
def _batch_norm_training(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    mean, variance = (Parameter(FRAMEWORK.full(weight.shape, 0, weight), requires_grad=False) for _ in range(2))
    y = ops.batch_norm(x, mean, variance, weight, bias, True, 1.0, eps)
    return y, FRAMEWORK.clone(mean), FRAMEWORK.clone(variance)


@ROUTER.route("BatchNorm")
def _route_batch_norm(
    _: Any,
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    eps: float,
    momentum: float,
    data_format: int,
) -> Any:
    if data_format != _NCHW:
        return NotImplemented
    if not training:
        return normalization.batch_norm(x, mean, variance, weight, bias, eps), mean, variance, mean, variance
    y, batch_mean, batch_variance = normalization.batch_norm_training(x, weight, bias, eps)
    normalization.track("batch_norm", mean, batch_mean, momentum)
    normalization.track("batch_norm", variance, batch_variance, momentum)
    return y, batch_mean, batch_variance, batch_mean, batch_variance
