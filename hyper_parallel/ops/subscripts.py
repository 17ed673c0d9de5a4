"""``x[key]`` and ``x[key] = value``: a view for the key's integers and slices, then one op for its tensors."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import tree
from hyper_parallel.base.dtypes import DType
from hyper_parallel.base.errors import ArgumentError
from hyper_parallel.base.framework import Framework
from hyper_parallel.layout.layout import Layout
from hyper_parallel.ops import masks, pointwise, reordering, slicing, views
from hyper_parallel.ops.indexing import first_picked, index
from hyper_parallel.ops.scatter import index_put
from hyper_parallel.tensor.custom_shard import on_shards
from hyper_parallel.tensor.describe import is_tensor
from hyper_parallel.tensor.dispatch import dispatch, run_phases
from hyper_parallel.tensor.dtensor import DTensor, is_dtensor, moved
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.write import assign

_ALL = slice(None)
_SET = "__setitem__"


class Dialect(NamedTuple):
    """Where the frameworks differ in reading a key."""

    xp: Framework
    steps_backward: bool = True
    integers_pick: bool = True  # beside tensors, integers count as tensors and an empty ellipsis as a slice
    index_types: tuple[str, ...] = ("bool", "int32", "int64")  # empty for all types of integer


class _Selection(NamedTuple):
    """A key, with its integers and slices already applied."""

    view: Any
    tensors: dict[int, Any]  # the masks and indices, by the first dim of `view` that each addresses
    first: int  # where the dims that they pick lie in the result


def get_item(dialect: Dialect, x: Any, key: Any) -> Any:
    """``x[key]``. Without tensors or lists in the key, it is a view."""
    view, tensors, first = _selection(dialect, x, key)
    if not tensors:
        return slicing.sliced(x, ()) if view is x else view
    if _is_one_mask(dialect, tensors):
        [(dim, mask)] = tensors.items()
        return _shifted(masks.masked_select(view, mask, dim), dim, 1, first)
    indices, natural = _indices(dialect, tensors)
    picked = index(view, indices)
    return _shifted(picked, natural, max(each.ndim for each in indices if each is not None), first)


def set_item(dialect: Dialect, x: Any, key: Any, value: Any) -> Any:
    """``x[key] = value``, for a value that is a tensor."""
    view, tensors, first = _selection(dialect, x, key)
    if not tensors:
        value = _with_ndim(value, view.ndim)
        value = value if tuple(value.shape) == tuple(view.shape) else views.broadcast_to(value, tuple(view.shape))
        if not tree.leaves((view, value), is_dtensor):  # only a 0-d index was distributed
            return dialect.xp.assign(view, value)
        return assign(view, value, _SET)
    if _is_one_mask(dialect, tensors):
        [(dim, mask)] = tensors.items()
        value = _shifted(_with_ndim(value, view.ndim - mask.ndim + 1), first, 1, dim)
        if _dtype(dialect, value) == _dtype(dialect, view) and _put_by_mask(view, mask, dim, value):
            return view
        first = dim
    indices, natural = _indices(dialect, tensors)
    given = [each for each in indices if each is not None]
    count = max(each.ndim for each in given)
    value = _shifted(_with_ndim(value, view.ndim - len(given) + count), first, count, natural)
    return dispatch(index_put, dialect.xp.local.index_put, (view, indices, value, False), {}, (0,))


def spelled_out(dialect: Dialect, x: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
    """Indices for the leading dims of `x`, from indices and masks."""
    return _indices(dialect, _selection(dialect._replace(integers_pick=True), x, tuple(tensors)).tensors)[0]


def native_key(indices: Sequence[Any]) -> tuple[Any, ...]:
    """The key that a framework takes for the `indices` of the ops `index` and `index_put`."""
    return tuple(_ALL if each is None else each for each in indices)


def nonzero_columns(x: Any) -> tuple[Any, ...]:
    """For each dim, the indices of the elements that are not zero."""
    return tuple(slicing.unbind(masks.nonzero(x), 1))


def _selection(dialect: Dialect, x: Any, key: Any) -> _Selection:
    items = [_item(dialect, x, item) for item in (key if isinstance(key, tuple) else (key,))]
    shape = tuple(x.shape)
    spans = [_span(dialect, item) for item in items]
    spare, ellipses = len(shape) - sum(spans), sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        raise ArgumentError(f"A tensor of shape {shape} takes {len(shape)} indices and one ellipsis at most.")
    slices: list[slice] = []
    backward, integers, new, tensors = [], [], [], {}
    picking, kept, first = [], 0, None
    for place, (item, span) in enumerate(zip(items, spans)):
        source = len(slices)
        dim, span = source - len(integers) + len(new), spare if item is ... else span
        slices += [_ALL] * span
        if item is None:
            new.append(dim)
        elif isinstance(item, slice):
            slices[source], is_backward = _forward(dialect, item, shape[source])
            backward += [source] * is_backward
        elif isinstance(item, int):
            integers.append((source, item))
        elif item is not ...:
            _check_mask(dialect, item, shape[source : source + span])
            tensors[dim] = item
        if is_tensor(item) or (dialect.integers_pick and isinstance(item, int)):
            picking.append(place if dialect.integers_pick else kept)
            first = kept if first is None else first
        elif not isinstance(item, int):
            kept += 1 if item is None else span
    adjoin = bool(picking) and picking[-1] - picking[0] < (len(picking) if dialect.integers_pick else 1)
    return _Selection(_viewed(x, slices, backward, integers, new), tensors, (first or 0) * adjoin)


def _viewed(x: Any, slices: list[slice], backward: list[int], integers: list[tuple[int, int]], new: list[int]) -> Any:
    if any(each is not _ALL for each in slices):
        x = slicing.sliced(x, slices)
    if backward:
        x = reordering.flip_view(x, tuple(backward))
    for dim, position in reversed(integers):
        x = slicing.select(x, dim, position)
    for dim in new:
        x = views.unsqueeze(x, dim)
    return x


def _item(dialect: Dialect, x: Any, item: Any) -> Any:
    """One item of a key as None, an ellipsis, an int, a slice or a tensor."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, (list, tuple, range)) and not tree.leaves(item, is_dtensor):
        item = np.asarray(item, None if np.size(item) else np.int64)
    if isinstance(item, np.ndarray) and item.dtype.kind in "biu":
        item = dialect.xp.from_numpy(item, x._shards[0] if is_dtensor(x) else x)
    elif not is_tensor(item) or isinstance(item, np.ndarray):
        raise ArgumentError(f"A key takes integers, slices, None, an ellipsis, lists and tensors, not {item!r}.")
    dtype = _dtype(dialect, item)
    if dtype.name not in (dialect.index_types or (dtype.name,)) or dtype.kind not in ("biu" if item.ndim else "iu"):
        raise ArgumentError(f"A key takes tensors of integers and boolean masks, not {dtype}{list(item.shape)}.")
    return item if item.ndim or dialect.integers_pick else int(item)


def _dtype(dialect: Dialect, x: Any) -> DType:
    return x._spec.dtype if isinstance(x, DTensor) else dialect.xp.dtype(x)


def _is_mask(dialect: Dialect, item: Any) -> bool:
    return _dtype(dialect, item).kind == "b"


def _span(dialect: Dialect, item: Any) -> int:
    """How many dims an item addresses, leaving an ellipsis out."""
    if item is None or item is ...:
        return 0
    return 1 if isinstance(item, (int, slice)) or not _is_mask(dialect, item) else int(item.ndim)


def _check_mask(dialect: Dialect, item: Any, shape: tuple[int, ...]) -> None:
    if _is_mask(dialect, item) and tuple(item.shape) != shape:
        raise ArgumentError(f"A mask of shape {tuple(item.shape)} does not fit dims of shape {shape}.")


def _forward(dialect: Dialect, item: slice, size: int) -> tuple[slice, bool]:
    """The same elements in ascending order, and whether `item` takes them in the other."""
    chosen = range(*item.indices(size))
    if chosen.step > 0:
        return _ALL if len(chosen) == size else slice(chosen.start, max(chosen.stop, chosen.start), chosen.step), False
    if not dialect.steps_backward:
        raise ArgumentError(f"{dialect.xp.name} takes only positive steps, but got {item}. Use flip.")
    return slice(chosen[-1], chosen[0] + 1, -chosen.step) if chosen else slice(0, 0), len(chosen) > 1


def _is_one_mask(dialect: Dialect, tensors: dict[int, Any]) -> bool:
    return len(tensors) == 1 and _is_mask(dialect, *tensors.values())


def _indices(dialect: Dialect, tensors: dict[int, Any]) -> tuple[tuple[Any, ...], int]:
    """The indices for `index` and `index_put`, and where those ops have the dims that they pick."""
    found: dict[int, Any] = {}
    for dim, item in tensors.items():
        found.update(enumerate(nonzero_columns(item) if _is_mask(dialect, item) else [item], dim))
    return tuple(found.get(dim) for dim in range(max(found) + 1)), first_picked(list(found))


def _shifted(x: Any, start: int, count: int, target: int) -> Any:
    """`x` with the `count` dims from `start` on moved to `target`."""
    if start == target or not count:
        return x
    return views.movedim(x, tuple(range(start, start + count)), tuple(range(target, target + count)))


def _with_ndim(value: Any, ndim: int) -> Any:
    """`value` with leading dims of size 1 added or dropped."""
    shape = tuple(value.shape)
    extra = len(shape) - ndim
    if any(size != 1 for size in shape[: max(extra, 0)]):
        raise ArgumentError(f"A value of shape {shape} cannot be written to {ndim} dims. Reshape it to fit.")
    return views.reshape(value, (1,) * -extra + shape[max(extra, 0) :]) if extra else value


def _put_by_mask(x: Any, mask: Any, dim: int, value: Any) -> bool:
    """Write without listing the indices of `mask`, if the layouts allow. `value` has the selection in `dim`."""
    shape, stop = tuple(x.shape), dim + mask.ndim
    given = tuple(value.shape)
    if any(size not in (1, own) for size, own in zip(given[:dim] + given[dim + 1 :], shape[:dim] + shape[stop:])):
        raise ArgumentError(f"A value of shape {given} does not fit what the mask selects from the shape {shape}.")
    if given[dim] == 1:
        value = views.reshape(value, (*given[:dim], *[1] * mask.ndim, *given[dim + 1 :]))
        mask = views.reshape(mask, (*mask.shape, *[1] * (len(shape) - stop)))
        assign(x, run_phases(_SET, pointwise.where, mask, value, x), _SET)
        return True
    if not all(map(is_dtensor, (x, mask, value))) or len({each.layout.mesh for each in (x, mask, value)}) > 1:
        return False
    splits = x._spec.splits
    if x.layout.pending or mask.layout != Layout.of(x.layout.mesh, splits[dim:stop]):
        return False
    if not masks.keeps_order(splits[dim:stop]) or given[:dim] + given[dim + 1 :] != shape[:dim] + shape[stop:]:
        return False
    _put_in_order(x, mask, dim, value)
    return True


def _put_in_order(x: DTensor, mask: DTensor, dim: int, value: DTensor) -> None:
    """Each rank takes the run of `value` that its part of the mask selects, which is the layout of ``x[mask]``."""
    xp, splits = x._spec.xp, x._spec.splits
    [selected] = run_phases(_SET, masks.masked_select, mask, mask, 0)._spec.splits
    if selected.size != value._spec.shape[dim]:
        error = ValueError if xp.name == "numpy" else RuntimeError
        raise error(f"The mask selects {selected.size} elements, but the value has {value._spec.shape[dim]}.")
    layout = Layout.of(x.layout.mesh, (*splits[:dim], selected, *splits[dim + mask._spec.ndim :]))
    value = moved(value, layout, Why(_SET, f"{_SET} needs {value._spec!r} where the mask selects it"))

    def kernel(shard: Any, chosen: Any, values: Any) -> Any:
        return xp.local.index_put(xp.clone(shard), (*[None] * dim, chosen), values, False)

    assign(x, on_shards(_SET, kernel, (x, mask, value), [x.layout]), _SET)
