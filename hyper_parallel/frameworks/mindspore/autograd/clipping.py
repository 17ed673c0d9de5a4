"""Clipping by norm. MindSpore reduces one tensor at a time, which could cost a collective for each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mindspore import Tensor, float32, float64, nn, ops

from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.dispatch import common_mesh
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor import DTensor, Why, moved, replicated, whole

_WHY = Why("clipping by norm", "the norm is taken over all shards", asked=True)


def _total_norm(original: Original, tensors: Sequence[Tensor], order: float) -> Tensor:
    """The same arithmetic, but with all the tensors' sums or maxima settled together."""
    if not holds_dtensor(tensors):
        return original(tensors, order)
    if order == math.inf:
        maxima = _together([x.abs().max() for x in tensors], "max")
        return max(value.astype(x.dtype) for value, x in zip(maxima, tensors))
    norms = ops.pow(ops.stack(_sums(ops.pow(x, order) for x in tensors)), 1 / order)
    return original([norms], order)


def _clip_by_global_norm(original: Original, cell: nn.Cell, tensors: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not isinstance(tensors, (tuple, list)) or not any(isinstance(x, DTensor) for x in tensors):
        return original(cell, tensors)
    limit = cell.clip_norm
    norm = ops.addn([total.float().reshape(1) for total in _sums(map(ops.square, tensors))]).sqrt()
    divisor = ops.select(norm >= limit, norm, limit)
    return tuple((x * limit / divisor).astype(x.dtype) for x in tensors)


def _sums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor's sum, plain and in its own type. A sum in half precision would not stay pending."""
    terms, dtypes = zip(*(((x if x.dtype == float64 else x.astype(float32)).sum(), x.dtype) for x in tensors))
    return [total.astype(dtype) for total, dtype in zip(_together(terms, "sum"), dtypes)]


@recorded(Kind.DISTRIBUTED)
def _together(scalars: Sequence[Tensor], reduction: str) -> Tensor:
    """The scalars' values, stacked. Each is first made pending over the axes that any is, which moves nothing."""
    by_stage = defaultdict[Stage | None, list[int]](list)
    for place, x in enumerate(scalars):
        by_stage[x.device_mesh if isinstance(x, DTensor) and isinstance(x.device_mesh, Stage) else None].append(place)
    if len(by_stage) > 1:  # a collective for each stage of a pipeline
        values = {
            place: value
            for places in by_stage.values()
            for place, value in zip(places, _together([scalars[place] for place in places], reduction))
        }
        widest = float64 if any(x.dtype == float64 for x in scalars) else float32
        return ops.stack([values[place].astype(widest) for place in range(len(scalars))])
    specs = [x.spec for x in scalars if isinstance(x, DTensor)]
    if not specs:
        return ops.stack([x.astype(float64) for x in scalars])
    mesh = common_mesh(specs)
    axes = sorted({axis.name for spec in specs for axis in spec.layout.pending_axes})
    layout = Layout.replicated(mesh, ()).with_partial(axes, reduction)
    terms = [x if isinstance(x, DTensor) else replicated(x, mesh, _WHY.op) for x in scalars]
    widest = float64 if any(x.dtype == float64 for x in terms) else float32
    return whole(ops.stack([moved(x.astype(widest), layout, _WHY) for x in terms]), _WHY)


def install() -> None:
    private.around("global norm", _clip_by_global_norm)
    private.around("total norm", _total_norm)
