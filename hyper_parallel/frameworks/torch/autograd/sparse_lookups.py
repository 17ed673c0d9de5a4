"""Embeddings and bags with ``sparse=True``.

The forward pass is the dense one, on a detached table. One autograd node then takes the gradient of the result to the
table's shards, as the rows that were looked up.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.base import Kernel, LayoutError
from hyper_parallel.base.dry import DataDependentError
from hyper_parallel.dispatch import first_shard
from hyper_parallel.dispatch.executor import is_elsewhere
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.torch.autograd.sparse_sums import delivered, summed
from hyper_parallel.frameworks.torch.sparse import native_sparse
from hyper_parallel.frameworks.torch.tensor import ADAPTERS
from hyper_parallel.layout import Layout
from hyper_parallel.tensor import DTensor, Operand, hosted, replicated, wrap
from hyper_parallel.tensor.moves.move import gradient_layout
from hyper_parallel.tensor.routing import is_known
from hyper_parallel.tensor.strict import strict
from hyper_parallel.tensor.trace import traced_from_here

Arguments = dict[str, Any]
"""Those of a lookup, by PyTorch's names."""

Spread = Callable[[DTensor, DTensor, Arguments], tuple[DTensor, DTensor]]
"""From an index and the gradient of the result, the index and a row for each of its entries. Negative ones are void."""


def add_sparse_lookups() -> None:
    """Call once the adapters are loaded, since these stand in front of the dense ones."""
    for func, spread in ((functional.embedding, _as_given), (functional.embedding_bag, _from_bags)):
        ADAPTERS.adapters[func] = functools.partial(_adapt_lookup, ADAPTERS.adapters[func], spread)


def _adapt_lookup(dense: Adapter, spread: Spread, func: Kernel, /, *args: Any, **kwargs: Any) -> Result:
    if not kwargs.get("sparse"):  # PyTorch hands its options to the hook by name
        return dense(func, *args, **kwargs)
    arguments = inspect.signature(func).bind(*args, **kwargs).arguments
    weight = arguments["weight"]
    if arguments.get("mode") == "max":
        raise ValueError("max mode does not support sparse weights")
    is_pending = isinstance(weight, DTensor) and weight.layout.is_partial()
    is_leaf = first_shard(weight).is_leaf  # a gathered parameter is one, but the shards that it holds are not
    if not (torch.is_grad_enabled() and weight.requires_grad and is_leaf) or is_pending:
        return func(**arguments | {"sparse": False})
    if isinstance(weight, DTensor) and is_elsewhere(weight.device_mesh):  # a placeholder has no rows to be sparse in
        return func(**arguments | {"sparse": False})
    result = func(**arguments | {"sparse": False, "weight": weight.detach(), "scale_grad_by_freq": False})
    return _with_sparse_gradient(func.__name__, result, arguments, spread)


def _with_sparse_gradient(name: str, result: DTensor, arguments: Arguments, spread: Spread) -> DTensor:
    weight, layout, xp = arguments["weight"], result.layout, result.spec.xp
    is_plain = not isinstance(weight, DTensor)
    table = Layout.replicated(layout.mesh, weight.shape) if is_plain else weight.layout
    leaves = [weight] if is_plain else weight.shards
    saved = {key: x.detach().clone() if torch.is_tensor(x) else x for key, x in arguments.items() if key != "weight"}

    def backward(grads: list[Tensor]) -> list[Tensor]:
        _check_backward(name, saved, grads[0])
        index = saved["input"] if isinstance(saved["input"], DTensor) else replicated(saved["input"], layout.mesh, name)
        with strict(False):
            if saved.get("padding_idx") is not None:
                index = index.masked_fill(index == saved["padding_idx"] % table.sizes[0], -1)
            terms = delivered(table, *spread(index, wrap(xp, grads, gradient_layout(layout)), saved))
        if is_plain:
            return [native_sparse(summed(table, terms).parts[0], table.sizes), *grads]
        return [
            *(native_sparse(term, table.local_shape(rank)) for rank, term in zip(hosted(table.mesh), terms)),
            *grads,
        ]

    def forward(inputs: list[Tensor]) -> list[Tensor]:
        return [shard.detach() for shard in inputs[first:]]

    first = len(leaves)
    return wrap(xp, xp.differentiable(forward, traced_from_here(backward), [*leaves, *result.shards]), layout)


def _check_backward(name: str, arguments: Arguments, grad: Tensor) -> None:
    if arguments.get("scale_grad_by_freq"):
        raise RuntimeError(f"{name}: scale_grad_by_freq not supported with sparse gradients")
    if torch.is_grad_enabled():
        raise LayoutError(f"The sparse gradient of {name} cannot be made with create_graph=True. Pass sparse=False.")
    if not is_known(grad):
        raise DataDependentError(
            f"The size of the sparse gradient of {name} depends on the data, and a dry run has only shapes. Give it a "
            "model with sparse=False, whose gradients are no smaller."
        )


def _as_given(index: DTensor, grad: DTensor, _: Arguments) -> tuple[DTensor, DTensor]:
    return index, grad


def _from_bags(index: DTensor, grad: DTensor, arguments: Arguments) -> tuple[DTensor, DTensor]:
    is_mean, weights = arguments.get("mode", "mean") == "mean", arguments.get("per_sample_weights")
    if index.ndim == 2:
        grad = grad / index.ge(0).sum(1, keepdim=True).clamp(min=1) if is_mean else grad
        rows = grad.unsqueeze(1).expand(-1, index.shape[1], -1)
    else:
        bags = _bag_of_each(index, arguments["offsets"], arguments["include_last_offset"])
        if is_mean:
            sizes = torch.zeros_like(grad.select(1, 0), dtype=torch.int64).index_add(0, bags, index.ge(0).long())
            grad = grad / sizes.clamp(min=1).unsqueeze(1)
        rows = grad.index_select(0, bags)
    return index, rows if weights is None else rows * weights.unsqueeze(-1)


def _bag_of_each(index: DTensor, offsets: Operand, includes_end: bool) -> DTensor:
    """For each entry of a flat index, the number of its bag."""
    starts = (offsets.full_tensor() if isinstance(offsets, DTensor) else offsets).long()
    if includes_end and starts[-1] != index.numel():
        raise LayoutError(
            f"A sparse embedding_bag needs {index.numel()} as its last offset, but got {int(starts[-1])}."
        )
    layout, xp = index.layout.with_pending(()), index.spec.xp
    places = [xp.from_numpy(layout.local_indices(0, rank), starts) for rank in hosted(layout.mesh)]
    return wrap(xp, [xp.bucket_of(each, starts) for each in places], layout)
