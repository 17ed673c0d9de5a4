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
from typing import Any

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

BLOCK_BYTES = 4 << 20


class Lazy(Tensor):
    """It claims a `device`, but has no memory."""

    __torch_function__ = private.no_torch_function
    reader: Reader

    @staticmethod
    def __new__(cls: type, reader: Reader, shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> "Lazy":
        lazy: Lazy = private.make_wrapper(cls, tuple(shape), dtype=dtype, device=device)
        lazy.reader = reader
        return lazy

    @classmethod
    def __torch_dispatch__(
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RULES:
            return _RULES[func](*args, **kwargs)
        if private.is_composite(func):
            return private.run_composite(func, *args, **kwargs)
        return _without_rule(func, args, kwargs)

    def derived(self, reader: Reader, shape: Sequence[int]) -> "Lazy":
        return Lazy(reader, shape, self.dtype, self.device)

    def read_into(self, out: Tensor, indices: Indices) -> None:
        if out.numel():
            self.reader(indices, out)

    def read(self, indices: Indices | None = None, device: Any = "cpu") -> Tensor:
        """A new plain tensor with the values at `indices`, by default all."""
        indices = every_index(self.shape) if indices is None else indices
        out = torch.empty(list(map(len, indices)), dtype=self.dtype, device=device)
        self.read_into(out, indices)
        return out

    def read_blocks(self, nbytes: int, device: Any = "cpu") -> Iterator[Tensor]:
        """All values in row-major order, at most `nbytes` at a time."""
        everything = every_index(self.shape)
        for block in blocks(self.shape, self.shape, nbytes // self.itemsize):
            yield self.read(within(everything, block), device)

    def _assign_data(self, data: Tensor) -> None:
        new = as_lazy(data)
        Tensor.data.__set__(self, new)
        self.reader = new.reader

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


def _alias(x: Lazy, **_: Any) -> Lazy:
    return x.derived(x.reader, x.shape)


def _cast(x: Lazy, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Lazy:
    dtype = dtype or x.dtype

    def read(indices: Indices, out: Tensor) -> None:
        if out.dtype == dtype:
            x.read_into(out, indices)
        else:  # the values are rounded twice
            copy(out, x.read(indices, _scratch_device(out)).to(dtype))

    return Lazy(x.reader if dtype == x.dtype else read, x.shape, dtype, device or x.device)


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
    torch.empty(x.shape, device="meta").split(sizes, dim)  # raises unless they add up
    return [_slice(x, dim, *bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(x: Lazy, size: int, dim: int = 0) -> list[Lazy]:
    return _split_with_sizes(x, [part.shape[dim] for part in torch.empty(x.shape, device="meta").split(size, dim)], dim)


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
    return lambda x, *args: _reshaped(x, func(torch.empty(x.shape, device="meta"), *args).shape)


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


_RESHAPES = aten.view.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims
_RULES: dict[OpOverload, Callable[..., Any]] = {
    **dict.fromkeys((aten.alias.default, aten.detach.default, aten.clone.default), _alias),
    **{func: _reshaping(func) for func in _RESHAPES},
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


def _without_rule(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema, like = private.schema_of(func), tree.leaves((args, kwargs), _is_lazy)[0]

    def call(function: Callable[[Any], Tensor], is_leaf: Callable[[Any], bool], device: str) -> Any:
        given, named = tree.map_leaves(function, (args, kwargs), is_leaf)
        return func(*given, **({**named, "device": device} if "device" in named else named))

    def run(device: str = "cpu") -> Any:
        if device == "meta":
            for operand in tree.leaves((args, kwargs), _is_lazy):
                operand.read(device=device)
            return None
        return call(Lazy.read, _is_lazy, device)

    if schema.is_mutable and tree.leaves((args[0], kwargs.get("out")), _is_lazy):
        raise CheckpointError(
            f"{func} writes to a weight of the shape {tuple(like.shape)} while it is still in its file. Build this "
            "model with its own from_pretrained, and then shard it with hp.hf.plan."
        )
    needs_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
    if schema.is_mutable or (needs_values.intersection(func.tags) and not _has_integer_indices(func, args)):
        return run()
    numbers = itertools.count()

    def deferred(blank: Tensor) -> Lazy:
        number = next(numbers)

        def read(indices: Indices, out: Tensor) -> None:
            if (results := run(_scratch_device(out))) is not None:
                out.copy_(picked(tree.leaves(results, torch.is_tensor)[number], indices))

        return Lazy(read, blank.shape, blank.dtype, like.device)

    blanks = call(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), torch.is_tensor, "meta")
    return tree.map_leaves(deferred, blanks, torch.is_tensor)


def _has_integer_indices(func: OpOverload, args: Sequence[Any]) -> bool:
    """Whether this is a subscript without masks, whose shape is known although that of others is not."""
    return func is aten.index.Tensor and all(each is None or each.dtype == torch.int64 for each in args[1])


def _is_lazy(x: object) -> bool:
    return isinstance(x, Lazy)
