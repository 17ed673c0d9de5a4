"""Ascend's grouped matrix product. On CPU, which has no such kernel, each group is multiplied by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from hyper_parallel.dispatch import first_shard
from hyper_parallel.frameworks.adapter_table import Result
from hyper_parallel.frameworks.mindspore import host
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops import contractions
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.networks.experts import grouped_mm
from hyper_parallel.ops.networks.token_order import rows_of
from hyper_parallel.ops.reducing import scans
from hyper_parallel.ops.rules import widened
from hyper_parallel.ops.shaping import slicing, views

_PAIRS, _RUNS_OF_ROWS = (0, -1), (3, 0)  # as (split_item, group_type)
_ENDS, _COUNTS = range(2)  # what a group list holds

Tensors = Sequence[Tensor]


def _product(x: Tensor, matrices: Tensor, ends: np.ndarray) -> Tensor:
    """The last of the `ends` is that of `x`."""
    if not host.uses_cpu_kernels(x):
        groups = FRAMEWORK.from_numpy(ends, x)
        return ops.auto_generate.grouped_matmul([x], [matrices], group_list=groups, split_item=3, group_type=0)[0]
    runs = slicing.split_sizes(widened(FRAMEWORK, x), tuple(np.diff(ends, prepend=0).tolist()), 0)
    pairs = zip(runs, slicing.unbind(widened(FRAMEWORK, matrices), 0))
    return ops.cast(FRAMEWORK.concat([ops.matmul(run, matrix) for run, matrix in pairs if run.size], 0), x.dtype)


@ADAPTERS.local(grouped_mm)
def _grouped_mm(x: Tensor, matrices: Tensor, ends: Tensor, rows: np.ndarray | None, experts: np.ndarray) -> Tensor:
    """Rows of other ranks' experts give zeros."""
    bounds = np.append(0, FRAMEWORK.to_numpy(ends))
    if (np.diff(bounds) < 0).any():
        raise ValueError(f"grouped_matmul needs groups that follow each other, but they end at {bounds[1:].tolist()}.")
    (count, _), width = x.shape, matrices.shape[2]
    bounds = np.searchsorted(np.arange(count) if rows is None else rows, bounds)
    start, stop = (int(bounds[experts[0]]), int(bounds[experts[-1] + 1])) if matrices.size else (0, 0)
    if start == stop:
        return FRAMEWORK.empty_result((count, width), x, matrices)
    product = _product(FRAMEWORK.read(x, (slice(start, stop),)), matrices, bounds[experts + 1] - start)
    before, after = (FRAMEWORK.full((size, width), 0, product) for size in (start, count - stop))
    return product if stop - start == count else FRAMEWORK.concat([before, product, after], 0)


def _by_runs(name: str, x: Tensor, matrices: Tensor, bias: Tensor | None, ends: Tensor) -> Result:
    if x.ndim != 2 or matrices.ndim != 3 or ends.shape != matrices.shape[:1] or not x.size or not matrices.size:
        return NotImplemented
    if bias is None:
        return (grouped_mm(x, matrices, ends),)
    if bias.shape != matrices.shape[::2]:
        return NotImplemented
    experts = np.searchsorted(ends.asnumpy()[:-1], np.arange(x.shape[0]), "right")
    biases = rows_of(name, bias, FRAMEWORK.from_numpy(experts, first_shard(x)), x)
    return (pointwise.add(grouped_mm(x, matrices, ends), biases),)


def _grouped(
    name: str, xs: Tensors, weights: Tensors, biases: Tensors | None, ends: Tensor | None, form: tuple[int, int]
) -> Result:
    if not xs or not len(xs) == len(weights) == len(biases or xs):
        return NotImplemented
    if any(each.dtype != xs[0].dtype or not each.is_floating_point() for each in (*xs, *weights, *(biases or ()))):
        return NotImplemented
    if form == _RUNS_OF_ROWS and ends is not None and len(xs) == 1:
        return _by_runs(name, xs[0], weights[0], biases[0] if biases else None, ends)
    if form != _PAIRS or ends is not None or any(weight.ndim != 2 for weight in weights):
        return NotImplemented
    products = tuple(map(contractions.matmul, xs, weights))
    return tuple(map(pointwise.add, products, biases)) if biases else products


@ADAPTERS.serve("GroupedMatmul")
def _adapt_grouped_matmul(func: Function, xs: Tensors, weights: Tensors, biases: Tensors | None, *rest: Any) -> Result:
    *quantization, ends, split_item, group_type, transposes_x, transposes_weights = rest
    if any(each is not None for each in quantization) or transposes_x:
        return NotImplemented
    weights = [views.transpose(weight, -1, -2) for weight in weights] if transposes_weights else weights
    return _grouped(func.name, xs, weights, biases, ends, (split_item, group_type))


@ADAPTERS.serve("GroupedMatmulV4")
def _adapt_newer_form(func: Function, xs: Tensors, weights: Tensors, biases: Tensors | None, *rest: Any) -> Result:
    quantization, groups, activation = rest[:5], rest[5], rest[6:9]
    split_item, group_type, listed, activation_type, dtype = rest[9:]
    if any(each is not None for each in (*quantization, *activation, dtype)) or activation_type:
        return NotImplemented
    if listed not in (_ENDS, _COUNTS):
        return NotImplemented
    ends = scans.cumsum(groups, 0, None) if listed == _COUNTS and groups is not None else groups
    return _grouped(func.name, xs, weights, biases, ends, (split_item, group_type))
