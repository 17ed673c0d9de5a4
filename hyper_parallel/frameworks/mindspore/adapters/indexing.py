"""Subscripts, masks, scatters and index updates in MindSpore."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.base import ArgumentError, Kernel
from hyper_parallel.dispatch import DistributedOp, assign, dispatch, first_shard
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.frameworks.mindspore.adapters.gather import is_index
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.indexing import advanced, gather, masks, scatter, subscripts
from hyper_parallel.ops.indexing.keys import Dialect
from hyper_parallel.ops.rules import checked_dim
from hyper_parallel.ops.shaping import views

DIALECT = Dialect(FRAMEWORK)
_REDUCTIONS = ("none", "add")  # by MindSpore's numbers

ADAPTERS.forward(functools.partial(subscripts.get_item, DIALECT), "x, key", "__getitem__")
ADAPTERS.local(masks.masked_select)(masks.by_index)
ADAPTERS.forward(masks.select_elements, "input, mask", "MaskedSelect")


def _like(value: object, x: Tensor) -> Tensor:
    """A number or a list as a tensor of the type and device of `x`."""
    return ops.cast(DIALECT.beside(x, np.array(value)), x.dtype)


# MindSpore's own subscripts by tensors are unsound on CPU for some shapes that shards have. These two fold the indexed
# dims into one and use its gather and scatter kernels.


def _positions(x: Tensor, indices: tuple[Any, ...]) -> tuple[list[int], Tensor]:
    """The dims that `indices` address, and the indices as positions in those dims flattened."""
    dims: list[int] = []
    positions = None
    for dim, index in enumerate(indices):
        if index is None:
            continue
        if index.dtype == ms.bool:  # a mask is the only index
            return list(range(dim, dim + index.ndim)), _flat_nonzero(index)
        size, index = x.shape[dim], ops.cast(index, ms.int64)
        if host.on_host(index) and index.size:
            values = FRAMEWORK.to_numpy(index)
            if values.min() < -size or values.max() >= size:
                raise RuntimeError(f"Indices from {values.min()} to {values.max()} do not fit a dim of size {size}.")
        index = mint.where(index < 0, index + size, index) if index.size else index
        positions = index if positions is None else positions * size + index
        dims.append(dim)
    return dims, positions


def _folded(x: Tensor, dims: list[int], first: int) -> tuple[Tensor, list[int]]:
    """`x` with `dims` flattened into dim `first`, and the order that its dims were put in."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    order = [*kept[:first], *dims, *kept[first:]]
    shape = [x.shape[dim] for dim in kept]
    shape.insert(first, math.prod(x.shape[dim] for dim in dims))
    return FRAMEWORK.reshape(_permuted(x, order), shape), order


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) or not x.size else ops.transpose(x, tuple(order))


@ADAPTERS.local(advanced.index)
def _index(x: Tensor, indices: tuple[Any, ...]) -> Tensor:
    dims, positions = _positions(x, indices)
    first = advanced.first_picked(dims)
    return FRAMEWORK.local.take(_folded(x, dims, first)[0], positions, first)


def _index_put_copy(x: Tensor, indices: tuple[Any, ...], values: Tensor, accumulate: bool) -> Tensor:
    dims, positions = _positions(x, indices)
    (rows, order), first = _folded(x, dims, 0), advanced.first_picked(dims)
    if not positions.size or not x.size:  # a write that hits nothing still ties `values` to the result
        return FRAMEWORK.concat([x, FRAMEWORK.empty_result((0, *x.shape[1:]), values)], 0)
    values = ops.broadcast_to(values, (*rows.shape[1 : first + 1], *positions.shape, *rows.shape[first + 1 :]))
    values, _ = _folded(values, list(range(first, first + positions.ndim)), 0)
    update = FRAMEWORK.local.scatter_nd_add if accumulate else FRAMEWORK.local.scatter_nd
    rows = update(rows, positions.reshape(-1, 1), values)
    return _permuted(rows.reshape([x.shape[dim] for dim in order]), np.argsort(order).tolist())


@ADAPTERS.local(scatter.index_put)
def _index_put(x: Tensor, *arguments: Any) -> Tensor:
    FRAMEWORK.assign(x, _index_put_copy(x, *arguments))
    return x


def _is_recorded_on_host(*values: Any) -> bool:
    """Whether autograd watches one of the tensors among `values` on CPU, where it cannot follow every write."""
    shards = (first_shard(each) for each in values if isinstance(each, Tensor))
    return any(FRAMEWORK.needs_grad(shard) and host.uses_cpu_kernels(shard) for shard in shards)


def _update_by_copy(name: str, op: DistributedOp, compute: Kernel, x: Tensor, /, *args: Any, **named: Any) -> Result:
    """Write ``compute(x, *args)`` to `x` as a whole, by way of copies of which no view was taken."""
    return assign(x, pointwise.clone(dispatch(op, compute, (pointwise.clone(x), *args), named)), name)


@ADAPTERS.serve("__setitem__")
def _adapt_set_item(_: Function, x: Tensor, key: object, value: Tensor | complex) -> None:
    if not isinstance(value, Tensor):
        value = _like(value, x)
    value = value if value.dtype == x.dtype else ops.cast(value, x.dtype)
    if not x.ndim or not _is_recorded_on_host(x, value):
        subscripts.set_item(DIALECT, x, key, value)
        return
    # On CPU, autograd follows neither a write through a view nor one to a tensor that a view was taken from.
    indices = subscripts.coordinates(DIALECT, x, key)
    _update_by_copy("__setitem__", scatter.index_put, _index_put_copy, x, indices, value, False)


@ADAPTERS.serve("IndexPut")
def _adapt_index_put(func: Function, x: Tensor, values: Tensor, indices: Sequence[Tensor]) -> Result:
    if values.ndim != 1 or len(indices) != x.ndim or not all(is_index(each) and each.ndim == 1 for each in indices):
        return NotImplemented
    return dispatch(scatter.index_put, _index_put_copy, (x, tuple(indices), values, bool(func.attrs["accumulate"])), {})


@ADAPTERS.local(masks.nonzero)
def _nonzero(x: Tensor) -> Tensor:
    return ops.nonzero(x) if x.size else FRAMEWORK.from_numpy(np.zeros((0, x.ndim), np.int64), x)


def _flat_nonzero(mask: Tensor) -> Tensor:
    found = _nonzero(FRAMEWORK.reshape(mask, (mask.size,)))
    return FRAMEWORK.reshape(found, found.shape[:1])


@ADAPTERS.serve("NonZero", "NonZeroExt")
def _adapt_nonzero(func: Function, input: Tensor, *, as_tuple: bool = False) -> Result:
    return subscripts.nonzero_columns(input) if as_tuple or func.name == "NonZeroExt" else masks.nonzero(input)


@ADAPTERS.serve("Take", "DeprecatedTake")
def _adapt_take(_: Function, x: Tensor, indices: Tensor, axis: int | None = None, mode: str = "clip") -> Result:
    if mode not in ("clip", "wrap") or not is_index(indices) or not x.size or not -x.ndim <= (axis or 0) < x.ndim:
        return NotImplemented
    size = math.prod(x.shape) if axis is None else x.shape[axis]
    indices = indices % size if mode == "wrap" else mint.where(indices < 0, indices + size, indices)
    indices = mint.where(indices < 0, 0, mint.where(indices < size, indices, size - 1))
    return gather.take(x.reshape(-1), indices, 0) if axis is None else gather.take(x, indices, axis)


@ADAPTERS.local(advanced.one_hot)
def _one_hot(index: Tensor, classes: int, dim: int, *values: Tensor) -> Tensor:
    return ops.one_hot(index, classes, *values, axis=dim)


@ADAPTERS.serve("OneHot")
def _adapt_one_hot(_: Function, indices: Tensor, depth: int, on_value: Tensor, off_value: Tensor, axis: int) -> Result:
    return advanced.one_hot(indices, depth, axis, on_value, off_value)


@ADAPTERS.serve("OneHotExt")
def _adapt_one_hot_of_all_classes(func: Function, tensor: Tensor, num_classes: int, *settings: Any) -> Result:
    return _adapt_one_hot(func, tensor, int(tensor.max()) + 1 if num_classes == -1 else num_classes, *settings)


def _update(op: DistributedOp, index_place: int) -> Adapter:
    """The adapter of an update whose arguments are in the op's order."""

    def adapter(func: Function, *args: Any, **named: Any) -> Result:
        fits = len(args) > index_place + 1 and is_index(args[index_place])
        return dispatch(op, func, args, named) if fits else NotImplemented

    return adapter


ADAPTERS.serve("Scatter", "ScatterValue")(_update(scatter.scatter, 2))
ADAPTERS.serve(*(f"TensorScatter{kind}" for kind in ("Update", "Mul", "Div", "Max", "Min")))(
    _update(scatter.scatter_nd, 1)
)
ADAPTERS.serve("TensorScatterAdd", "TensorScatterSub", "DeprecatedScatterAdd")(_update(scatter.scatter_nd_add, 1))
ADAPTERS.local(scatter.scatter_nd)(ops.TensorScatterUpdate())
ADAPTERS.local(scatter.scatter_nd_add)(ops.tensor_scatter_add)


@functools.cache
def _on_copy(func: Kernel) -> Kernel:
    return lambda x, *args, **named: func(FRAMEWORK.clone(x), *args, **named)


@ADAPTERS.serve("IndexAddExt")
def _adapt_index_add_copy(func: Function, *args: Any, **named: Any) -> Result:
    """On CPU this overwrites its input, though it says that it does not. Only some shards would follow."""
    return _update(scatter.index_add, 2)(_on_copy(func), *args, **named)


@ADAPTERS.serve("IndexAdd", "DeprecatedIndexAdd", "InplaceIndexAdd")
def _adapt_index_add(
    func: Function,
    x: Tensor,
    indices: Tensor,
    y: Tensor,
    axis: int | None = None,
    use_lock: bool = True,
    check_index_bound: bool = True,
) -> Result:
    """Unlike its namesake in `mint`, this one overwrites `x`."""
    axis = checked_dim("index_add", func.attrs.get("axis", axis), x.ndim)
    if not is_index(indices) or indices.ndim != 1 or not func.attrs.get("check_index_bound", check_index_bound):
        return NotImplemented
    if (y.shape, y.dtype) != ((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype):
        return NotImplemented
    indices = mint.where(indices < 0, indices - x.shape[axis], indices)  # out of range, as they are on one device
    return _update_by_copy("index_add", scatter.index_put, _index_put_copy, x, (*[None] * axis, indices), y, True)


@ADAPTERS.serve("ScatterNd")
def _adapt_scatter_nd(_: Function, indices: Tensor, updates: Tensor, shape: tuple[int, ...]) -> Result:
    return scatter.scatter_nd_add(_like(0, updates).broadcast_to(tuple(shape)), indices, updates)


@ADAPTERS.local(scatter.scatter)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.tensor_scatter_elements(x, index, source, dim)


@ADAPTERS.local(scatter.scatter_add)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.tensor_scatter_elements(x, index, source, dim, "add")


@ADAPTERS.serve("TensorScatterElements")
def _adapt_scatter_elements(_: Function, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduce: int) -> Result:
    if reduce >= len(_REDUCTIONS) or indices.shape != updates.shape:
        return NotImplemented
    return (scatter.scatter_add if _REDUCTIONS[reduce] == "add" else scatter.scatter)(x, axis, indices, updates)


ADAPTERS.local(scatter.index_update)(ops.index_fill)
ADAPTERS.forward(scatter.index_update, "x, dim, index, value -> x, int(dim), index, value", "IndexFill")


# Updates in place. Those that are methods have kernels only on Ascend. On CPU, a composition stands in.


@functools.cache
def _in_place(compute: Callable[..., Tensor]) -> Kernel:
    """`compute`, writing to its first argument. On CPU, autograd loses a write to a tensor that has views."""

    def kernel(x: Tensor, *args: Any, **named: Any) -> Tensor:
        FRAMEWORK.assign(x, FRAMEWORK.clone(compute(FRAMEWORK.clone(x), *args, **named)))
        return x

    return kernel


def _write(op: DistributedOp, compute: Kernel, x: Tensor, *args: Any, **named: Any) -> Result:
    """Write ``compute(x, *args)`` to `x`. On CPU, autograd refuses a write to what a move has taken slices of."""
    if _is_recorded_on_host(x, *args):
        return _update_by_copy(op.op_name, op, compute, x, *args, **named)
    return dispatch(op, _in_place(compute), (x, *args), named, (0,))


def _scattered(x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str = "none") -> Tensor:
    if not index.size:
        return x
    if isinstance(source, Tensor):
        source = FRAMEWORK.read(source, tuple(map(slice, index.shape)))
    else:
        source = FRAMEWORK.full(index.shape, source, x)
    grids = [FRAMEWORK.from_numpy(grid) for grid in np.indices(index.shape)]
    grids[dim] = ops.cast(index, ms.int64)
    combine = {"none": FRAMEWORK.local.scatter_nd, "add": ops.tensor_scatter_add, "multiply": ops.tensor_scatter_mul}
    return combine[reduce](x, ops.stack(grids, -1).reshape(-1, x.ndim), source.reshape(-1))


def _with_slices(x: Tensor, dim: int, index: Tensor, source: Tensor | float, alpha: float | None = None) -> Tensor:
    """`x` with the slices at `index` replaced by `source`, or increased by `alpha` times that."""
    source = source if isinstance(source, Tensor) else FRAMEWORK.full((), source, x)
    source = source if alpha in (None, 1) else source * FRAMEWORK.full((), alpha, x)
    return _index_put_copy(x, (*[None] * (dim % x.ndim), index.reshape(-1)), source, alpha is not None)


def _serve_method(op: DistributedOp, stand_in: Kernel, *keys: str, writes: tuple[int, ...] = (0,)) -> None:
    @ADAPTERS.serve(*keys)
    def adapter(func: Function, x: Tensor, /, *args: Any, **named: Any) -> Result:
        args = (*args, *(named.pop(name) for name in ("dim", "index", "src", "tensor", "value") if name in named))
        if len(args) < 3 or not is_index(args[1]) or any(isinstance(each, Tensor) for each in args[3:]):
            return NotImplemented
        if isinstance(args[2], Tensor) and args[2].ndim and args[2].dtype != x.dtype:
            raise ArgumentError(f"{func.name} needs a source of {x.dtype}, but got {args[2].dtype}. Cast it.")
        if named.get("reduce", "add") not in ("add", "multiply"):
            return NotImplemented
        if writes and host.uses_cpu_kernels(x):
            return _write(op, stand_in, x, *args, **named)
        return dispatch(op, stand_in if host.uses_cpu_kernels(x) else func, (x, *args), named, writes)


_added = functools.partial(_scattered, reduce="add")
_serve_method(
    scatter.scatter,
    _scattered,
    *(f"InplaceScatter{source}{reduce}" for source in ("Src", "Value") for reduce in ("", "Reduce")),
)
_serve_method(scatter.scatter_add, _added, "InplaceScatterAdd")
_serve_method(scatter.scatter_add, _added, "ScatterAddExt", writes=())
_serve_method(scatter.index_add, _with_slices, "InplaceIndexAddExt")
_serve_method(
    scatter.index_update,
    _with_slices,
    *("InplaceIndexCopy", "InplaceIndexFillScalar", "InplaceIndexFillTensor"),
)


@ADAPTERS.serve("InplaceIndexPut")
def _adapt_index_put_in_place(
    _: Function, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Result:
    if not all(is_index(each) or (isinstance(each, Tensor) and each.dtype == ms.bool) for each in indices):
        return NotImplemented
    if values.dtype != x.dtype:
        raise ArgumentError(f"index_put_ needs values of {x.dtype}, but got {values.dtype}. Cast them.")
    indices = tuple(indices) if all(map(is_index, indices)) else subscripts.spelled_out(DIALECT, x, indices)
    return _write(scatter.index_put, _index_put_copy, x, indices, values, accumulate)


@functools.cache
def _of_variable(func: Kernel, by_rows: bool) -> Kernel:
    """A primitive that updates a Parameter, as the kernel of `scatter_nd`."""

    def kernel(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        func(x, indices.reshape(indices.shape[:-1]) if by_rows else indices, updates)
        return x

    return kernel


_KINDS = ("Update", "Add", "Sub", "Mul", "Div", "Max", "Min")


@ADAPTERS.serve(*(f"Scatter{form}{kind}" for form in ("", "Nd") for kind in _KINDS))
def _adapt_scatter_to_variable(func: Function, x: Tensor, indices: Tensor, updates: Tensor) -> Result:
    if not is_index(indices) or not isinstance(updates, Tensor):
        return NotImplemented
    by_rows = "Nd" not in func.name
    with private.no_grad():
        points = views.unsqueeze(indices, -1) if by_rows else indices
        return dispatch(scatter.scatter_nd, _of_variable(func, by_rows), (x, points, updates), {}, (0,))
