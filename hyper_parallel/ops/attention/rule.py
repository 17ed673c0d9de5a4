"""Attention with whole keys, sharded by batch, by head or by query."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import ArgumentError, Array, Framework, Kernel
from hyper_parallel.dispatch import Call, InferResult
from hyper_parallel.layout import Layout, Split, count
from hyper_parallel.ops.contractions import broadcast_labels
from hyper_parallel.ops.rules import FactorOp, Grouping, Signature, infer_by_groups, propose_by_groups, signature_of

_HEADS = -3


class Attention(FactorOp):
    """``attention(query, key, value, mask, is_causal, scale, grouped)``: batch, heads and queries may be split.

    Keys are needed whole: `attend` sends those that are split by sequence round a ring instead. Grouped key heads are
    whole, and each rank picks those of its queries, or split so that each group of query heads lies with its own.
    A further tensor after these arguments, such as a bias of the scores, is sharded as the mask is.
    """

    pads_empty_shards = True

    def signature(self, call: Call) -> Signature:
        name, (query, key, value, *masks) = self.op_name, call.tensors
        if not all(all(tensor.shape) for tensor in (query, key, value)):
            raise ArgumentError(f"{name} needs tensors that have elements, but got {query!r}, {key!r} and {value!r}.")
        signature = signature_of(name, self.pattern, [query, key, value])
        inputs = list(signature.inputs)
        if self._grouping(call):
            inputs[1:] = [(*labels[:_HEADS], None, *labels[_HEADS + 1 :]) for labels in inputs[1:]]
        sizes = signature._replace(inputs=inputs).label_sizes(name, [query, key, value])
        scores = (*signature.outputs[0][:-1], "keys")
        inputs += [broadcast_labels(name, mask.shape, scores, sizes) for mask in masks]
        return signature._replace(inputs=inputs, whole=("queries",) if masks and call[4] else ())

    def infer_layout(self, cache_values: Call) -> InferResult:
        grouping = self._grouping(cache_values)
        if grouping and _shares_key_heads(cache_values):
            return super().infer_layout(_with_whole_keys(cache_values))
        if grouping and cache_values[1].splits[_HEADS].axes:
            return infer_by_groups(self, cache_values, grouping)
        return super().infer_layout(cache_values)

    def propose_layouts(self, cache_values: Call, layouts: tuple[Layout, ...]) -> Iterator[Sequence[Layout]]:
        grouping = self._grouping(cache_values)
        if grouping:
            yield from propose_by_groups(self, cache_values, grouping)
        yield from super().propose_layouts(cache_values, layouts)

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Call) -> Kernel | None:
        query, key, _, _, is_causal, *_ = cache_values
        kernel = super().get_expand_impl(func, infer_result, cache_values) or func
        if is_causal and count(query.splits[-2].axes) > 1:
            kernel = _causal_from(query.xp, kernel, query.layout.local_indices(-2), key.shape[-2])
        if self._grouping(cache_values) and query.splits[_HEADS].axes != key.splits[_HEADS].axes:
            needed = query.layout.local_indices(_HEADS) // (query.shape[_HEADS] // key.shape[_HEADS])
            kernel = _with_key_heads(query.xp, kernel, np.searchsorted(key.layout.local_indices(_HEADS), needed))
        return kernel

    def _grouping(self, call: Call) -> Grouping | None:
        """The groups of query heads, unless each has a key head of its own or all share one."""
        if not call[6]:
            return None
        shapes = [tensor.shape for tensor in call[:3]]
        queries, keys, values = (shape[_HEADS] if len(shape) > 2 else 0 for shape in shapes)
        if not queries or not keys or keys != values or queries % keys:
            raise ArgumentError(f"{self.op_name} needs key and value heads that divide the query's, but got {shapes}.")
        if keys in (1, queries):
            return None
        dims = [x.ndim + _HEADS if x.ndim > 2 and x.shape[_HEADS] > 1 else None for x in call.tensors]
        for mask in call.tensors[3:]:
            if mask.ndim > 2 and mask.shape[_HEADS] not in (1, queries):
                raise ArgumentError(f"{self.op_name} needs a mask for 1 or {queries} heads, but got {mask.shape}.")
        return Grouping(keys, dims, max(map(len, shapes)) + _HEADS, queries)


def _shares_key_heads(call: Call) -> bool:
    """Whether key heads are split, and the queries of each are split further among the ranks that hold it."""
    queries, keys, values = (tensor.splits[_HEADS] for tensor in call.tensors[:3])
    further = [digit for axis in queries.axes for digit in axis.minus(keys.axes)]
    within = Split.chunked(queries.size // keys.size, further)
    return bool(keys.axes and further) and keys == values and queries == Split.of(keys.factors + within.factors)


def _with_whole_keys(call: Call) -> Call:
    query, key, value, *masks = call.tensors
    whole = (x.with_layout(x.layout.with_dims({x.ndim + _HEADS: Split.whole(x.shape[_HEADS])})) for x in (key, value))
    return call.with_tensors([query, *whole, *masks])


def _causal_from(xp: Framework, kernel: Kernel, positions: np.ndarray, length: int) -> Kernel:
    """`kernel` for causal queries at these global positions, which it would otherwise count from 0."""
    rows, columns = positions[:, None], np.arange(length)

    def run(query: Array, key: Array, value: Array, _: None, __: bool, *options: Any) -> Array:
        return kernel(query, key, value, xp.from_numpy(columns, query) <= xp.from_numpy(rows, query), False, *options)

    return run


def key_heads_for(heads: np.ndarray) -> slice | np.ndarray:
    """The index of the key heads for some query heads, which use those listed in `heads`."""
    used, counts = np.unique(heads, return_counts=True)
    in_equal_groups = len(set(counts)) == 1 and used[-1] - used[0] == len(used) - 1
    return slice(int(used[0]), int(used[-1]) + 1) if in_equal_groups else heads


def _with_key_heads(xp: Framework, kernel: Kernel, heads: np.ndarray) -> Kernel:
    """`kernel` on the key and value heads that this rank's query heads use."""
    picked = key_heads_for(heads)

    def run(query: Array, key: Array, value: Array, *options: Any) -> Array:
        key, value = (xp.read(x, (*[slice(None)] * (len(x.shape) + _HEADS), picked)) for x in (key, value))
        return kernel(query, key, value, *options)

    return run


attention = Attention("attention", "... queries depth, ... keys depth, ... keys width -> ... queries width")
