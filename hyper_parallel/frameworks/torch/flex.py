"""`flex_attention` on split batches and heads. Each rank calls PyTorch's own, and modifiers see global indices."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hyper_parallel.base import Kernel, tree
from hyper_parallel.base.imports import when_imported
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.dispatch import Decision, run_once
from hyper_parallel.dispatch.executor import is_elsewhere, result_elsewhere
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.captures import captured_by, changed_captures, with_whole_captures
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.ops.attention.attend import on_one_mesh, placed_on
from hyper_parallel.ops.attention.rings import Rings, with_whole_sequences
from hyper_parallel.tensor import DTensor, Why, hosted, is_dtensor, moved

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_NAME = "flex_attention"
_WHY = Why(_NAME, "flex_attention needs whole sequences, and whole tensors for its score_mod and mask_mod")

Modifier = Callable[..., Tensor]
"""A `score_mod` or a `mask_mod`. Its last arguments are the indices of batch, head, query and key."""


def _flex_attention(native: Kernel, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    operands = [query, key, value]
    if not any(map(is_dtensor, operands)):
        return native(*operands, *args, **kwargs)
    private.break_graph()
    options = dict(zip(("score_mod", "block_mask", "scale", "enable_gqa", "return_lse", "kernel_options"), args))
    return _distributed(native, operands, **options, **kwargs)


@recorded(Kind.CALLS_BACK)
def _distributed(
    native: Kernel,
    operands: Sequence[Tensor],
    score_mod: Modifier | None = None,
    block_mask: "BlockMask | None" = None,
    **options: Any,
) -> Any:
    tensors = on_one_mesh(_NAME, operands)
    mesh = tensors[0].device_mesh
    _check(tensors, block_mask, options.get("enable_gqa", False))
    rings = with_whole_sequences(tuple(x.spec for x in tensors))
    modifiers = score_mod, {} if block_mask is None else vars(block_mask)
    # These are operands too, so that they are gathered and their gradients are summed.
    captured = [x for x in captured_by(modifiers) if is_dtensor(x) or x.requires_grad]

    def kernel(rank: int, query: Tensor, key: Tensor, value: Tensor, *whole: Tensor) -> Any:
        if not math.prod(query.shape[:2]):
            return _no_results([query, key, value, *whole], options)
        own = dict(zip(map(id, captured), whole))
        indices = [FRAMEWORK.from_numpy(rings.result.local_indices(dim, rank), query) for dim in (0, 1)]
        key, value = (FRAMEWORK.read(x, (slice(None), rings.key_heads(rank))) for x in (key, value))
        with changed_captures(lambda x: own.get(id(x), x), modifiers) as (scoring, fields):
            mask = None if block_mask is None else _own_blocks(block_mask, fields, *indices)
            return native(query, key, value, scoring and _scoring_at(scoring, *indices), mask, **options)

    inputs = [*rings.layouts, *(Layout.replicated(mesh, x.shape) for x in captured)]
    given = [placed_on(mesh, x, _NAME) for x in captured] if isinstance(mesh, Stage) else captured
    outputs = _outputs(rings, options)
    if is_elsewhere(mesh):
        layouts, likes = iter(outputs), _no_results([x.shards[0].new_empty(0, 0, 0, 0) for x in tensors], options)
        results = tree.map_with_paths(
            lambda _, like: result_elsewhere([*tensors, *given], next(layouts), like), likes, torch.is_tensor
        )
    else:
        kernels = [functools.partial(kernel, rank) for rank in hosted(mesh)]
        results = run_once(Decision(_WHY, mesh, inputs, outputs, kernels), (*tensors, *given), {})
    return tree.map_with_paths(lambda _, x: _as_query(x, tensors[0].layout), results, is_dtensor)


def _check(operands: Sequence[DTensor], block_mask: "BlockMask | None", grouped: bool) -> None:
    """What a rank could not tell from its shards."""
    query, key, value = shapes = [tuple(x.shape) for x in operands]
    if any(len(shape) != 4 or 0 in shape for shape in shapes) or key[:3] != value[:3] or key[0] not in (1, query[0]):
        raise ValueError(f"{_NAME} needs matching tensors of (batch, heads, sequence, depth), but got {shapes}.")
    if query[1] % key[1] if grouped else query[1] != key[1]:
        raise ValueError(
            f"{_NAME} got {query[1]} query heads and {key[1]} key heads. Give as many of each, or a multiple of the "
            "key heads with enable_gqa=True."
        )
    sizes = () if block_mask is None else tuple(block_mask.shape[:-2])
    if block_mask is not None and (len(sizes) != 2 or any(size not in (1, n) for size, n in zip(sizes, query))):
        raise ValueError(
            f"{_NAME} got a block mask for a batch and heads of {sizes}, and a query with {query[:2]}. Make it for "
            "the whole batch and all heads, or with None for either."
        )


def _statistics(options: dict[str, Any]) -> list[bool]:
    """For each that may be returned beside the result, whether it is."""
    return [True] if options.get("return_lse") else list(options.get("return_aux") or ())


def _outputs(rings: Rings, options: dict[str, Any]) -> list[Layout]:
    return [rings.result, *[Layout.of(rings.result.mesh, rings.result.splits[:3])] * sum(_statistics(options))]


def _no_results(inputs: Sequence[Tensor], options: dict[str, Any]) -> Any:
    """Those of a rank with no rows or no heads, which depend on all inputs so that it joins the backward pass."""
    from torch.nn.attention.flex_attention import AuxOutput

    query, _, value, *_ = inputs
    nothing = sum(x.unsqueeze(0)[:0].sum().to(query.dtype) for x in inputs)
    result = query.new_zeros((*query.shape[:3], value.shape[3])) + nothing
    wide = torch.promote_types(query.dtype, torch.float32)
    statistics = [result.sum(3, dtype=wide) if is_wanted else None for is_wanted in _statistics(options)]
    if not statistics:
        return result
    return result, statistics[0] if options.get("return_lse") else AuxOutput(*statistics)


def _scoring_at(score_mod: Modifier, rows: Tensor, heads: Tensor) -> Modifier:
    return lambda score, row, head, query, key: score_mod(score, rows[row], heads[head], query, key)


def _own_blocks(block_mask: "BlockMask", fields: dict[str, Any], rows: Tensor, heads: Tensor) -> "BlockMask":
    own, mask_mod = copy.copy(block_mask), fields["mask_mod"]
    for name, table in fields.items():
        if isinstance(table, Tensor):
            table = table if table.shape[0] == 1 else table[rows]
            setattr(own, name, table if table.shape[1] == 1 else table[:, heads])
    own.mask_mod = lambda row, head, query, key: mask_mod(rows[row], heads[head], query, key)
    return own


def _as_query(x: DTensor, query: Layout) -> DTensor:
    """A result goes back to the split of the sequence that its query had."""
    if not query.splits[2].axes:
        return x
    return moved(x, Layout.of(query.mesh, (*query.splits[:3], *x.layout.splits[3:])), _WHY)


def _intercept(flex: ModuleType) -> None:
    private.divert(flex.flex_attention, _flex_attention)
    create_mask = flex.create_mask  # which `create_block_mask` calls

    @functools.wraps(create_mask)
    def on_whole_tensors(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            args, kwargs = with_whole_captures((args, kwargs))
        return create_mask(*args, **kwargs)

    flex.create_mask = on_whole_tensors  # type: ignore[attr-defined]


def intercept_flex_attention() -> None:
    when_imported("torch.nn.attention.flex_attention", _intercept)
