"""The options of an embedding that depend on how often each row is named: `max_norm` and `scale_grad_by_freq`."""

import numpy as np

from hyper_parallel.base import Array
from hyper_parallel.dispatch import common_mesh, dispatch, first_shard, run_phases
from hyper_parallel.layout import Layout
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.indexing import scatter
from hyper_parallel.ops.shaping import views
from hyper_parallel.tensor import DTensor, Operand, Why, hosted, is_dtensor, moved, replicated, wrap

_NAME = "embedding"


def frequencies(table: Operand, ids: Operand) -> DTensor:
    """How often `ids` names each row of `table`, as a column that is split as those rows are."""
    specs = [x.spec for x in (table, ids) if is_dtensor(x)]
    xp, mesh = specs[0].xp, common_mesh(specs)
    rows = table.layout if is_dtensor(table) else Layout.replicated(mesh, table.shape)
    ids = ids if is_dtensor(ids) else replicated(ids, mesh, _NAME)
    like = xp.from_numpy(np.empty(0, np.int32), first_shard(table))

    def filled(layout: Layout, value: int) -> DTensor:
        shards = [xp.full(layout.local_shape(rank), value, like) for rank in hosted(layout.mesh)]
        return wrap(xp, shards or [xp.empty((0,), like)], layout)

    zeros, ones = filled(Layout.of(rows.mesh, rows.splits[:1]), 0), filled(ids.layout.with_pending(()), 1)
    counts = run_phases(_NAME, dispatch, scatter.index_put, xp.local.index_put, (zeros, (ids,), ones, True), {}, (0,))
    return views.unsqueeze(counts, 1)


def renormalised(table: Array, counts: Array, norms: Array, max_norm: float) -> Operand:
    """`table` with each row that is named and whose norm, in the column `norms`, is above `max_norm` scaled to that."""
    return pointwise.where((counts > 0) & (norms > max_norm), table * (max_norm / (norms + 1e-7)), table)


def with_gradient_divided(table: Operand, counts: DTensor) -> DTensor:
    """`table`, but the gradient of each row is divided by its count."""
    table = table if is_dtensor(table) else replicated(table, counts.device_mesh, _NAME)
    why = Why(_NAME, f"{_NAME} scales the gradient of each row of {table.spec!r}")
    layout = Layout.of(counts.device_mesh, (counts.spec.splits[0], table.spec.splits[1]))
    table, xp = moved(table, layout, why), table.spec.xp
    if not xp.needs_grad(table.shards[0]):
        return table
    divisors = [xp.cast(xp.keep(each > 0, each, 1), table.spec.dtype) if each.shape[0] else 1 for each in counts.shards]
    shards = xp.differentiable(
        lambda shards: list(map(xp.clone, shards)),
        lambda grads: [grad / divisor if all(grad.shape) else grad for grad, divisor in zip(grads, divisors)],
        table.shards,
    )
    return wrap(xp, shards, layout)
