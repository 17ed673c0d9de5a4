"""Tensors whose values are fetched only when asked for, and then only the slices that are asked for.

`transformers` converts weights between a file's form and a model's with ordinary PyTorch calls. On lazy tensors these
just compose: slices of a stack, a concatenation, a transpose or a reshape are slices of their operands. So asking
for one rank's shard of fused experts reads just its rows of its own experts. Any other call is carried out on whole
operands, at the time when its result is read.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.base import tree
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.private import OpOverload
from hyper_parallel.plan.overlap import as_slice
from hyper_parallel.training.checkpoint import CheckpointError

aten = torch.ops.aten

Indices = Sequence[np.ndarray]
"""The ascending indices that are wanted of each dim. Their product is meant."""

Reader = Callable[[Indices, Tensor], None]
"""Copies some elements, at least one, into a tensor of their shape. That may have any strides, type and device.

A meta tensor stands for a rank that takes part in the reading, but does not want the values.
"""

Device: TypeAlias = torch.device | str

BLOCK_BYTES = 4 << 20


@dataclass
class _Contents:
    """What a lazy tensor shares with its ``detach()`` and its ``data``. A write gives it another reader."""

    reader: Reader
    is_view: bool = False


class Lazy(Tensor):
    """It claims a `device`, but has no memory."""

    __torch_function__ = private.no_torch_function
    contents: _Contents

    @staticmethod
    def __new__(cls: type, reader: Reader, shape: Sequence[int], dtype: torch.dtype, device: Device = "cpu") -> "Lazy":
        lazy: Lazy = private.make_wrapper(cls, tuple(shape), dtype=dtype, device=device)
        lazy.contents = _Contents(reader)
        return lazy

    @classmethod
    def __torch_dispatch__(
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            alias = _snapshot(args[0])
            alias.contents = args[0].contents
            return alias
        if any(x.is_meta and not _is_lazy(x) for x in tree.leaves((args, kwargs), torch.is_tensor)):
            raise CheckpointError(
                f"{func} combines a weight with a tensor that was made on the meta device, and so has no values. "
                "Use hp.save and hp.load for this model, or pass save_original_format=False to save_pretrained."
            )
        if func in _FILLED and isinstance(args[0], torch.nn.Parameter) and args[0].nbytes <= BLOCK_BYTES:
            # An initialiser's scratch tensor, to parts of which it may write.
            return func(_blank(args[0]), *args[1:], **{**kwargs, "device": kwargs.get("device") or "cpu"})
        if func not in _RULES and private.is_composite(func):
            return private.run_composite(func, *args, **kwargs)
        if private.schema_of(func).is_mutable:
            return _write(func, args, kwargs)
        args, kwargs = tree.map_leaves(_snapshot, (args, kwargs), torch.is_tensor)
        result = _RULES[func](*args, **kwargs) if func in _RULES else _computed(func, args, kwargs)
        for each in tree.leaves(result, _is_lazy):
            each.contents.is_view = func.is_view
        return result

    def __getitem__(self, key: Any) -> "Lazy":
        """PyTorch would make a list a tensor on the device that this claims, where it may have no values."""
        items = key if isinstance(key, tuple) else (key,)
        items = tuple(torch.tensor(x, device="cpu") if isinstance(x, list) and x else x for x in items)
        result: Lazy = super().__getitem__(items)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        """Some initialisers set a few elements of a small weight, even after it is loaded."""
        if self.contents.is_view or self.nbytes > BLOCK_BYTES or self.is_meta:
            super().__setitem__(key, value)
            return
        values = self.read()
        values[key] = value.read() if isinstance(value, Lazy) else value
        self.contents.reader = as_lazy(values).contents.reader

    def derived(self, reader: Reader, shape: Sequence[int]) -> "Lazy":
        return Lazy(reader, shape, self.dtype, self.device)

    def read_into(self, out: Tensor, indices: Indices) -> None:
        if out.numel():
            self.contents.reader(indices, out)

    def read(self, indices: Indices | None = None, device: Device = "cpu") -> Tensor:
        """A new plain tensor with the values at `indices`, by default all."""
        indices = every_index(self.shape) if indices is None else indices
        out = torch.empty(list(map(len, indices)), dtype=self.dtype, device=device)
        self.read_into(out, indices)
        return out

    def read_blocks(self, nbytes: int, device: Device = "cpu") -> Iterator[Tensor]:
        """All values in row-major order, at most `nbytes` at a time."""
        everything = every_index(self.shape)
        for block in blocks(self.shape, self.shape, nbytes // self.itemsize):
            yield self.read(within(everything, block), device)

    def _assign_data(self, data: Tensor) -> None:
        new = as_lazy(data)
        Tensor.data.__set__(self, new)
        self.contents = new.contents

    data = property(Tensor.detach, _assign_data)

    def __repr__(self) -> str:
        return f"Lazy(size={tuple(self.shape)}, dtype={self.dtype})"


def as_lazy(x: Tensor) -> Lazy:
    """A plain tensor, such as one that is mapped from a file, as a lazy one."""
    if isinstance(x, Lazy):
        return x
    return Lazy(lambda indices, out: copy(out, picked(x.detach(), indices)), x.shape, x.dtype)


def every_index(shape: Sequence[int]) -> Indices:
    return [np.arange(size) for size in shape]


def within(indices: Indices, block: Sequence[slice]) -> Indices:
    return [each[span] for each, span in zip(indices, block)]


def blocks(counts: Sequence[int], shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a selection of `counts` indices from a tensor of `shape` into parts whose rows have `most` elements."""
    if not counts:
        yield ()
        return
    rows = max(most // max(math.prod(shape[1:]), 1), 1)
    for start, rest in itertools.product(range(0, counts[0], rows), list(blocks(counts[1:], shape[1:], most))):
        yield slice(start, start + rows), *rest


def picked(x: Tensor, indices: Indices) -> Tensor:
    """The elements of a plain tensor at `indices`. Slices go first, since they copy nothing."""
    positions = list(map(as_slice, indices))
    x = x[tuple(each if isinstance(each, slice) else slice(None) for each in positions)]
    for dim, each in enumerate(positions):
        x = x if isinstance(each, slice) else x.index_select(dim, torch.as_tensor(each, device=x.device))
    return x


def copy(out: Tensor, values: Tensor) -> None:
    if not out.is_meta:
        out.copy_(values)


def _scratch_device(out: Tensor) -> str:
    return "meta" if out.is_meta else "cpu"


def _replaced(items: Sequence[Any], dim: int, *new: Any) -> list[Any]:
    return [*items[:dim], *new, *items[dim + 1 :]]


# Rules


def _snapshot(x: Tensor, **_: Any) -> Any:
    """The values that `x` has now, for a result that is read after `x` may have been written."""
    return x.derived(x.contents.reader, x.shape) if isinstance(x, Lazy) else x.detach().clone()


def _cast(x: Lazy, *, dtype: torch.dtype | None = None, device: Device | None = None, **_: Any) -> Lazy:
    dtype = dtype or x.dtype

    def read(indices: Indices, out: Tensor) -> None:
        if out.dtype == dtype:
            x.read_into(out, indices)
        else:  # the values are rounded twice
            copy(out, x.read(indices, _scratch_device(out)).to(dtype))

    return Lazy(x.contents.reader if dtype == x.dtype else read, x.shape, dtype, device or x.device)


def _slice(x: Lazy, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Lazy:
    dim %= x.ndim
    kept = range(x.shape[dim])[start:end:step]

    def read(indices: Indices, out: Tensor) -> None:
        x.read_into(out, _replaced(indices, dim, kept.start + indices[dim] * step))

    return x.derived(read, _replaced(x.shape, dim, len(kept)))


def _select(x: Lazy, dim: int, index: int) -> Lazy:
    dim %= x.ndim
    position = np.array([range(x.shape[dim])[index]])

    def read(indices: Indices, out: Tensor) -> None:
        x.read_into(out.unsqueeze(dim), [*indices[:dim], position, *indices[dim:]])

    return x.derived(read, _replaced(x.shape, dim))


def _split_with_sizes(x: Lazy, sizes: Sequence[int], dim: int = 0) -> list[Lazy]:
    _blank(x).split(sizes, dim)  # raises unless they add up
    return [_slice(x, dim, *bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(x: Lazy, size: int, dim: int = 0) -> list[Lazy]:
    return _split_with_sizes(x, [part.shape[dim] for part in _blank(x).split(size, dim)], dim)


def _permute(x: Lazy, dims: Sequence[int]) -> Lazy:
    inverse = np.argsort([dim % x.ndim for dim in dims]).tolist()

    def read(indices: Indices, out: Tensor) -> None:
        x.read_into(out.permute(inverse), [indices[dim] for dim in inverse])

    return x.derived(read, [x.shape[dim] for dim in dims])


def _transpose(x: Lazy, first: int = 0, second: int = -1) -> Lazy:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(x, dims)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Lazy:
    like = next(each for each in tensors if isinstance(each, Lazy))
    dim %= like.ndim
    if len({(each.ndim, *_replaced(each.shape, dim)) for each in tensors}) > 1:
        raise CheckpointError(f"Tensors of the shapes {[tuple(each.shape) for each in tensors]} cannot be joined.")
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    parts = [_cast(as_lazy(each), dtype=dtype) for each in tensors]
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def read(indices: Indices, out: Tensor) -> None:
        bounds = itertools.pairwise(np.searchsorted(indices[dim], starts).tolist())
        for part, start, (first, stop) in zip(parts, starts, bounds):
            wanted = _replaced(indices, dim, indices[dim][first:stop] - start)
            part.read_into(out.narrow(dim, first, stop - first), wanted)

    return Lazy(read, _replaced(like.shape, dim, starts[-1]), dtype, like.device)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Lazy:
    return _cat([each.unsqueeze(dim) for each in tensors], dim)


def _reshaping(func: OpOverload) -> Callable[..., Lazy]:
    return lambda x, *args: _reshaped(x, func(_blank(x), *args).shape)


def _reshaped(x: Lazy, shape: Sequence[int]) -> Lazy:
    """What is read of `x` is the least product of indices that has the wanted elements."""

    def read(indices: Indices, out: Tensor) -> None:
        needed: list[np.ndarray] = []
        positions, counts = [], []  # for each group: where the wanted elements lie among how many that are read
        for old, new in _groups(x.shape, shape):
            flat = np.ravel(np.ravel_multi_index(np.ix_(*indices[new]), shape[new]))
            digits = [np.unique(each, return_inverse=True) for each in np.unravel_index(flat, x.shape[old])]
            lengths = [len(distinct) for distinct, _ in digits]
            needed += [distinct for distinct, _ in digits]
            positions.append(np.ravel_multi_index([inverse for _, inverse in digits], lengths))
            counts.append(math.prod(lengths))
        needed += [np.arange(1)] * (x.ndim - len(needed))
        if math.prod(counts) == out.numel() and (direct := _viewed(out, list(map(len, needed)))) is not None:
            x.read_into(direct, needed)
        else:
            copy(out, picked(x.read(needed, _scratch_device(out)).view(counts), positions).reshape(out.shape))

    return x.derived(read, shape)


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dims that have as many elements in both shapes. Only dims of size 1 are left over."""
    i = j = 0
    while i < len(old) and j < len(new):
        first = i, j
        i, j = i + 1, j + 1
        while (excess := math.prod(old[:i]) - math.prod(new[:j])) != 0:
            i, j = (i, j + 1) if excess > 0 else (i + 1, j)
        yield slice(first[0], i), slice(first[1], j)


def _viewed(x: Tensor, shape: Sequence[int]) -> Tensor | None:
    try:
        return x.view(shape)
    except RuntimeError:  # its strides do not allow that
        return None


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    dtype = torch.promote_types(a.dtype, b.dtype)
    return all(map(torch.equal, *(_cast(as_lazy(each), dtype=dtype).read_blocks(BLOCK_BYTES) for each in (a, b))))


def _new_zeros(x: Lazy, shape: Sequence[int], *, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    return Lazy(lambda _, out: copy(out, torch.zeros(())), shape, dtype or x.dtype, x.device)


_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
_FILLED = aten.zeros_like.default, aten.ones_like.default, aten.full_like.default, aten.empty_like.default
_RESHAPES = aten.view.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims
_RULES: dict[OpOverload, Callable[..., Any]] = {
    **{func: _reshaping(func) for func in _RESHAPES},
    aten.clone.default: _snapshot,
    aten._to_copy.default: _cast,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: _transpose,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.equal.default: _equal,
    aten.new_zeros.default: _new_zeros,
}


def _write(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target = kwargs.get("out", args[0])
    if not tree.leaves(target, _is_lazy):
        return _run(func, args, kwargs)
    if not _is_lazy(target) or target.contents.is_view or torch.Tag.inplace_view in func.tags:
        raise CheckpointError(
            f"{func} changes part of a weight, or its shape, while that is still in its file. Build this model with "
            "its own from_pretrained, and then shard it with hp.hf.plan."
        )
    written = _computed(func, *tree.map_leaves(_snapshot, (args, kwargs), torch.is_tensor))
    target.contents.reader = as_lazy(written).contents.reader
    return target


def _run(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree.map_leaves(Lazy.read, (args, kwargs), _is_lazy)
    return func(*args, **_on("cpu", kwargs))


def _on(device: Device, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": device} if "device" in kwargs else kwargs


def _computed(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call is put off, unless its result's shape depends on values, or it draws random numbers."""
    if _NEEDS_VALUES.intersection(func.tags) and not _has_integer_indices(func, args):
        return _run(func, args, kwargs)
    operands, numbers = tree.leaves((args, kwargs), _is_lazy), itertools.count()

    def deferred(blank: Tensor) -> Lazy:
        number = next(numbers)

        def read(indices: Indices, out: Tensor) -> None:
            if out.is_meta:
                for operand in operands:
                    operand.read(device="meta")
            else:
                out.copy_(picked(tree.leaves(_run(func, args, kwargs), torch.is_tensor)[number], indices))

        return Lazy(read, blank.shape, blank.dtype, operands[0].device)

    blanks, named = tree.map_leaves(_blank, (args, kwargs), torch.is_tensor)
    return tree.map_leaves(deferred, func(*blanks, **_on("meta", named)), torch.is_tensor)


def _blank(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _has_integer_indices(func: OpOverload, args: Sequence[Any]) -> bool:
    """Whether this is a subscript without masks, whose shape is known although that of others is not."""
    return func is aten.index.Tensor and all(each is None or each.dtype == torch.int64 for each in args[1])


def _is_lazy(x: object) -> bool:
    return isinstance(x, Lazy)
