"""Cuts a batch into micro-batches."""

import itertools
from typing import cast

from hyper_parallel.base import ArgumentError, Array, tree
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.layout import Split
from hyper_parallel.tensor import DTensor, Operand, Why, moved

_WHY = Why("pipeline_step", "each micro-batch is split as the batch is", asked=True)


def micro_batches_of(batch: Tree, count: int | None) -> list[Tree]:
    """Runs of consecutive rows that are the same on every mesh, and none of them empty."""
    if count is None:
        if not isinstance(batch, list) or not batch:
            raise TypeError(
                f"Without micro_batches=, the batch must be a list of micro-batches, but is {batch!r:.60}. Say how "
                "many to cut it into."
            )
        return batch
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"micro_batches must be a whole number of at least 1, but is {count!r}.")
    lengths = {path: x.shape[0] for path, x in tree.leaves_with_paths(batch, _has_rows).items()}
    if len(set(lengths.values())) != 1:
        listed = ", ".join(f"batch{''.join(f'[{key!r}]' for key in path)} has {n}" for path, n in lengths.items())
        raise ArgumentError(
            f"A batch is cut along dim 0, so its tensors need equally many rows, but {listed or 'it has none'}. Let "
            "loss_fn refer to the others itself, or pass a list of micro-batches without micro_batches=."
        )
    rows = next(iter(lengths.values()))
    count = max(min(count, rows), 1)
    bounds = itertools.pairwise(-(-rows * i // count) for i in range(count + 1))
    return [_part(batch, slice(*each)) for each in bounds]


def fresh(batch: Tree) -> Tree:
    """The same tensors in new containers, which a loss function may change, as by taking out the labels."""
    items = None if is_tensor(batch) else tree.children(batch)
    return tree.with_children(batch, {key: fresh(item) for key, item in items.items()}) if items else batch


def _has_rows(value: Tree) -> bool:
    return is_tensor(value) and len(value.shape) > 0


def _part(batch: Tree, rows: slice) -> Tree:
    return tree.map_with_paths(lambda _, x: _rows(x, rows), batch, _has_rows)


def _rows(x: Operand, rows: slice) -> Operand:
    part = cast(Array, x)[rows]
    if not isinstance(x, DTensor):
        return part
    layout = x.spec.layout
    spread = layout.with_dims({0: Split.whole(part.shape[0]).subdivided(layout.splits[0].axes)})
    return moved(part, spread, _WHY, own=True)
