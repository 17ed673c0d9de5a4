"""The way into attention for the frameworks' adapters, which picks the rule or the ring."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import Array, tree
from hyper_parallel.dispatch import common_mesh, dtype_of, is_tensor
from hyper_parallel.dispatch.executor import is_elsewhere, result_elsewhere
from hyper_parallel.layout import DeviceMesh, Layout, Split, Stage, count
from hyper_parallel.ops.attention.blocks import Noise
from hyper_parallel.ops.attention.circulation import Circulation
from hyper_parallel.ops.attention.patterns import ALL, CAUSAL, Pattern, Tile
from hyper_parallel.ops.attention.rings import Rings, cheapest_rings, with_sequence
from hyper_parallel.ops.attention.rule import attention
from hyper_parallel.ops.creation.random import generator_of, next_key, noise_of
from hyper_parallel.ops.shaping import views
from hyper_parallel.tensor import DTensor, Operand, Why, is_strict, moved, on_stage, refuse, replicated, wrap

MOST_MASKED = 4096**2
"""The scores of one head up to which whole keys take a mask, and so the framework's own kernel, rather than blocks."""

_NAME = attention.op_name
_AS_QUERY = Why(_NAME, "the result of attention is sharded by sequence as its query")
_SPLIT_KEYS = Why(_NAME, "attention needs every query to meet the keys of other ranks")


def attend(query: Operand, key: Operand, value: Operand, *arguments: Any) -> Operand:
    """`attention`. A query that is sharded by sequence gets its result sharded so too, for the layers that follow."""
    mask, is_causal, scale, grouped, *biases = arguments
    masks = [each for each in (mask, *biases) if each is not None]
    if has_split_sequence(key) and fits_blocks([query, key, value, *masks], grouped):

        def on_whole_keys(*operands: DTensor) -> DTensor:
            return attention(*operands[:3], *tree.replace_leaves(arguments, operands[3:], is_tensor))

        return attend_by_blocks([query, key, value, *masks], CAUSAL if is_causal else ALL, scale, 0.0, on_whole_keys)
    needs_mask = is_causal and has_split_sequence(query) and query.shape[-2] * key.shape[-2] > MOST_MASKED
    if needs_mask and fits_blocks([query, key, value, *masks], grouped):
        return attend_by_blocks([query, key, value, *masks], CAUSAL, scale)
    result = attention(query, key, value, *arguments)
    if not isinstance(query, DTensor):
        return result
    given, found = query.spec, result.spec
    if given.splits[-2] == found.splits[-2] or not given.splits[-2].axes or given.shape[:-1] != found.shape[:-1]:
        return result
    return moved(result, Layout.of(given.layout.mesh, (*given.splits[:-1], Split.whole(found.shape[-1]))), _AS_QUERY)


def has_split_sequence(x: Operand) -> bool:
    return isinstance(x, DTensor) and x.spec.ndim > 1 and count(x.spec.splits[-2].axes) > 1


def fits_blocks(operands: Sequence[Operand], grouped: bool) -> bool:
    """Whether `attend_by_blocks` takes these. The rule serves or refuses the rest, such as keys broadcast by batch."""
    query, key, value, *masks = operands
    meshes = {x.device_mesh for x in operands if isinstance(x, DTensor)}
    shapes = [(1,) * (4 - x.ndim) + tuple(x.shape) for x in operands]
    meets = len(meshes) == 1 or any(isinstance(mesh, Stage) for mesh in meshes)
    if not meets or min(query.ndim, key.ndim, value.ndim) < 2 or any(len(s) > 4 or 0 in s for s in shapes):
        return False
    (batch, heads, rows, depth), (_, key_heads, columns, _), dtype = shapes[0], shapes[1], dtype_of(query)
    return (
        shapes[1] == (batch, key_heads, columns, depth)
        and shapes[2][:3] == shapes[1][:3]
        and (heads % key_heads == 0 if grouped else key_heads in (1, heads))
        and all(size in (1, full) for each in shapes[3:] for size, full in zip(each, (batch, heads, rows, columns)))
        and all(x.ndim <= query.ndim for x in operands)
        and dtype.kind == "f"
        and dtype == dtype_of(key) == dtype_of(value)
        and all(dtype_of(mask).name in ("bool", "float32", dtype.name) for mask in masks)
    )


def attend_by_blocks(
    operands: Sequence[Operand],
    pattern: Pattern,
    scale: float | None,
    dropout: float = 0.0,
    on_whole_keys: Callable[..., DTensor] | None = None,
) -> DTensor:
    """Attention that holds neither all keys nor all scores, for a query, key, value and masks that `fits_blocks`.

    A mask of booleans keeps scores, and one of floats is added to them. A column of integers, which `fits_blocks`
    is not to be asked about, names the first key that each query sees. Where the cheapest way trades the whole split
    of the sequence for heads, `on_whole_keys` may do the rest.
    """
    tensors = list(map(_with_four_dims, on_one_mesh(_NAME, operands)))
    query = tensors[0].spec
    final = query.splits[2] if query.splits[2].axes else None
    rings = cheapest_rings(tuple(x.spec for x in tensors), pattern, final)
    if rings.elements and is_strict():
        raise refuse(_SPLIT_KEYS.reason, f"Redistribute {tensors[1].spec!r} so that its sequence is whole")
    tensors = [moved(x, layout, _SPLIT_KEYS) for x, layout in zip(tensors, rings.layouts)]
    if on_whole_keys is not None and not has_split_sequence(tensors[1]):
        result = on_whole_keys(*tensors)
    elif is_elsewhere(query.layout.mesh):
        if dropout:
            next_key(query.xp, query.layout.mesh)
        result = result_elsewhere(tensors, rings.result)
    else:
        noise = _noise(tensors[0], rings, dropout) if dropout else None
        call = Circulation(query.xp, rings, query.shape[3] ** -0.5 if scale is None else scale, noise, _SPLIT_KEYS)
        result = wrap(query.xp, call.run([x.shards for x in tensors]), rings.result)
    result = moved(result, with_sequence(result.layout, final, query.layout), _AS_QUERY)
    return result if operands[0].ndim == 4 else views.reshape_copy(result, result.spec.shape[-operands[0].ndim :])


def on_one_mesh(name: str, operands: Sequence[Operand]) -> list[DTensor]:
    """For attention that does not pass the dispatcher. In a pipeline, operands meet on the latest of their stages."""
    mesh = common_mesh([x.spec for x in operands if isinstance(x, DTensor)])
    if not isinstance(mesh, Stage):
        mesh = next(x.device_mesh for x in operands if isinstance(x, DTensor))
    return [placed_on(mesh, x, name) for x in operands]


def placed_on(mesh: DeviceMesh, x: Operand, name: str) -> DTensor:
    if not isinstance(x, DTensor):
        return replicated(x, mesh, name)
    return on_stage(x, mesh, name) if isinstance(mesh, Stage) else x


def _with_four_dims(x: DTensor) -> DTensor:
    while x.spec.ndim < 4:
        x = views.unsqueeze(x, 0)
    return x


def _noise(query: DTensor, rings: Rings, p: float) -> Callable[[int], Noise]:
    """For each rank, the numbers that `dropout` would draw for the whole matrix of weights."""
    xp, layout = query.spec.xp, query.layout
    distribution, key = noise_of(p, query.spec.dtype), next_key(xp, layout.mesh)
    shape = (*layout.sizes[:3], rings.layouts[1].sizes[2])

    def drawn(rank: int, tile: Tile, like: Array) -> Array:
        outer = [layout.local_indices(dim, rank) for dim in (0, 1)]
        inner = [np.arange(span.start, span.stop) for span in (tile.rows, tile.columns)]
        return generator_of(xp).generate(key, shape, [*outer, *inner], distribution, like)

    return lambda rank: functools.partial(drawn, rank)
