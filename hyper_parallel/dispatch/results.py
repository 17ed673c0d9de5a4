"""Checks what the ranks' kernels returned, and turns it into distributed tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.base import Array, LayoutError, framework_of, is_array, tree
from hyper_parallel.layout import Layout
from hyper_parallel.tensor import DTensor, TensorSpec, unshared, wrap
from hyper_parallel.tensor.shapes import fitted
from hyper_parallel.tensor.stages import stage_op

Fit = Callable[[int, Layout, Sequence[Array]], Layout]
"""Gives a result's layout with its shape, from its number, its declared layout and its hosted shards."""


class Results:
    """The results of the op `name`, which must fit `layouts`. One that aliases an input at `places` is copied.

    A kernel that `is_trusted` treats all calls with one cache key alike. Once its results have passed unchanged, their
    `specs` are known, for as long as their element types, which autocast may change, stay the same.
    """

    def __init__(
        self, name: str, layouts: Sequence[Layout], places: Sequence[int], is_trusted: bool, fit: Fit | None
    ) -> None:
        self._fit: Fit = fit or (lambda _, layout, shards: fitted(layout, shards, name))
        self._name, self._layouts, self._places = name, layouts, places
        self._is_trusted = is_trusted and all(layout.shape is not None for layout in layouts)
        self._known: tuple[Any, list[Any], list[TensorSpec]] = None, [], []  # class, element types, specs

    def wrap(self, results: list[Any], inputs: Sequence[DTensor]) -> Any:
        """Each hosted rank's result as one."""
        first = results[0]
        kind, dtypes, specs = self._known
        if type(first) is kind:
            if kind is tuple or kind is list:
                if all(shard.dtype is dtype for shard, dtype in zip(first, dtypes)):
                    return kind([spec.xp.wrap(list(shards), spec) for spec, shards in zip(specs, zip(*results))])
            elif first.dtype is dtypes[0]:  # comparing MindSpore's types would cost far more
                return specs[0].xp.wrap(results, specs[0])
        arrays = [[result] if is_array(result) else tree.leaves(result, is_array) for result in results]
        for found in arrays:
            if len(found) != len(self._layouts):
                raise LayoutError(
                    f"{self._name} returned {len(found)} tensors, but {len(self._layouts)} output layouts were "
                    "declared. Declare one layout for each tensor."
                )
        columns = list(zip(*arrays))
        tensors = [self._checked(number, shards, inputs) for number, shards in enumerate(columns)]
        is_flat = is_array(first) or (type(first) in (tuple, list) and all(map(is_array, first)))
        if self._is_trusted and is_flat and all(map(_has_shards, tensors, columns)):
            self._known = type(first), [shard.dtype for shard in arrays[0]], [tensor.spec for tensor in tensors]
        return tree.replace_leaves(first, tensors, is_array)

    def _checked(self, number: int, returned: Sequence[Array], inputs: Sequence[DTensor]) -> DTensor:
        xp = framework_of(returned[0])
        if self._layouts[number].shape is None and (op := stage_op.get()) is not None:
            op.is_data_dependent = True
        shards = [
            xp.clone(shard) if any(xp.shares_memory(shard, inputs[at].shards[i]) for at in self._places) else shard
            for i, shard in enumerate(map(xp.adopt, returned))
        ]
        if len(set(map(id, shards))) < len(shards):
            shards = unshared(xp, shards)
        return wrap(xp, shards, self._fit(number, self._layouts[number], shards))


def _has_shards(tensor: DTensor, shards: Sequence[Array]) -> bool:
    return all(map(operator.is_, tensor.shards, shards))
