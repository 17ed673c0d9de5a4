"""MindSpore's local primitives."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.base import (
    Array,
    ArraysFunction,
    DType,
    Framework,
    Index,
    Kernel,
    Layer,
    LayoutError,
    Piece,
    dtype_named,
    framework_named,
    outer_index,
)
from hyper_parallel.base.framework import SavingBackward, SavingForward
from hyper_parallel.frameworks.graph import sources_behind
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.frameworks.mindspore.autograd import plain_parameters, products
from hyper_parallel.layout import norm_order

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
NATIVE_DTYPES = {dtype_named(name): getattr(ms, name) for name in _NAMES}
"""MindSpore's element type for each of the library's."""

DTYPES = {native: dtype for dtype, native in NATIVE_DTYPES.items()}
"""The library's element type for each of MindSpore's."""

_DEVICES = {"cuda": "GPU", "npu": "Ascend"}


def via_float32(function: Callable[[Array], Array], x: Array) -> Array:
    """``function(x)``, for a function that only selects elements. Few such CPU kernels take bfloat16."""
    if x.dtype != ms.bfloat16 or not host.on_host(x):
        return function(x)
    return ops.cast(function(ops.cast(x, ms.float32)), ms.bfloat16)


def _is_buffer(x: Array) -> bool:
    """Whether NumPy may do the work on `x`: it lies on the host, and autograd is not watching."""
    return host.on_host(x) and not private.is_tracked(x)


@functools.cache
def _widens(source: ms.Type, target: ms.Type) -> bool:
    """Whether NumPy has both element types, and deems that the second holds every value of the first."""
    return ms.bfloat16 not in (source, target) and np.can_cast(host.value_type(source), host.value_type(target))


def _on(device: str, x: Array) -> Array:
    return x if x.device == device else x.to(device)


class _Crossing(functools.partial):
    """The backward of `Framework.autograd_node`, as against that of a node which stands in for a local kernel."""


def is_crossing(node: private.GraphNode) -> bool:
    return isinstance(node.backward, _Crossing)


class MindSporePrimitives(Framework):
    name = "mindspore"
    accepts_empty = False
    wrapping_lookups = frozenset({"take", "index_select", "gather"})
    recording = 1  # counts the forward passes, since a node of an earlier one cannot be used again

    def function_named(self, name: str) -> Kernel | None:
        homes = (ops, mint, mint.nn.functional, Tensor)
        found = next(filter(None, (getattr(home, name, None) for home in homes)), None)
        return found() if isinstance(found, type) else found

    def dtype(self, x: Array) -> DType:
        try:
            return DTYPES[x.dtype]
        except KeyError:
            raise TypeError(f"A tensor of {x.dtype} cannot be distributed. Cast it to a type of number.") from None

    def accelerator(self, x: Array) -> str | None:
        return None if host.on_host(x) else str(x.device)

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        if host.on_host(like):
            return Tensor.from_numpy(np.empty(shape, host.value_type(like.dtype)))
        return mint.empty(tuple(shape), dtype=like.dtype, device=like.device)

    def full(self, shape: Sequence[int], value: complex, like: Array) -> Array:
        element = np.array(value, np.float32 if like.dtype == ms.bfloat16 else None).astype(host.value_type(like.dtype))
        if host.on_host(like):
            return Tensor.from_numpy(np.full(shape, element))
        return self.clone(self.from_numpy(element, like).broadcast_to(tuple(shape)))

    def blank(self, shape: Sequence[int], like: Array) -> Array:
        return host.from_bits(np.zeros(shape, host.bits_type(like.dtype)), like)

    def from_numpy(self, array: np.ndarray, like: Array | None = None, dtype: DType | None = None) -> Array:
        if type(array) is not np.ndarray or not array.flags.carray:
            array = np.require(array, requirements=["C", "W", "E"])
        x = Tensor.from_numpy(array if dtype is None else array.view(host.value_type(NATIVE_DTYPES[dtype])))
        return x if like is None else _on(like.device, x)

    def to_numpy(self, x: Array) -> np.ndarray:
        return host.memory_of(x) if host.on_host(x) else x.asnumpy().view(host.bits_type(x.dtype))

    def adopt(self, x: Array, copy: bool = False) -> Array:
        if x.has_init:
            x.init_data()
        return self.clone(x) if copy else x

    def to_device(self, x: Array, device_type: str) -> Array:
        return _on(_DEVICES.get(device_type, x.device), x) if host.on_host(x) else x

    def clone(self, x: Array) -> Array:
        if _is_buffer(x):
            return host.from_bits(self.to_numpy(x).copy(), x)
        if private.is_tracked(x):
            return private.autograd_node(lambda xs: [self._copy(xs[0])], list, [x])[0]
        return self._copy(x)

    def _copy(self, x: Array) -> Array:
        result = self.empty(x.shape, x)
        self.write(result, (), x)
        return result

    def cast(self, x: Array, dtype: DType) -> Array:
        native = NATIVE_DTYPES[dtype]
        if x.dtype == native:
            return x
        if _is_buffer(x) and _widens(x.dtype, native):  # the CPU kernel takes over a millisecond to set up
            return Tensor.from_numpy(self.to_numpy(x).astype(host.value_type(native), order="C"))
        return ops.cast(x, native)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        shape = tuple(shape)
        return self.empty_result(shape, x) if 0 in shape else ops.reshape(x, shape)

    def empty_result(self, shape: Sequence[int], *sources: Array) -> Array:
        """Zeros of the first source's type that autograd takes to depend on `sources`, with no kernel launched."""
        if not any(map(private.is_tracked, sources)):
            return self.full(shape, 0, sources[0])
        blanks = [(source.shape, self.empty((0,), source)) for source in sources]  # the node must not keep the sources
        [result] = private.autograd_node(
            lambda _: [self.full(shape, 0, blanks[0][1])],
            lambda _: [self.full(size, 0, like) for size, like in blanks],
            list(sources),
        )
        return result

    def concat(self, arrays: Sequence[Array], dim: int) -> Array:
        first = arrays[0]
        if all(_is_buffer(x) and x.dtype == first.dtype for x in arrays):
            return host.from_bits(np.concatenate(list(map(self.to_numpy, arrays)), dim), first)
        filled, empty = [x for x in arrays if x.size], [x for x in arrays if not x.size]
        if not filled:
            shape = list(first.shape)
            shape[dim] = sum(x.shape[dim] for x in arrays)
            return self.empty_result(shape, *arrays)
        result = ops.cat(filled, dim) if len(filled) > 1 else self.clone(filled[0])
        if not any(map(private.is_tracked, empty)):
            return result
        gaps = [self.full(x.shape, 0, x) for x in empty]
        return private.autograd_node(lambda xs: [self._copy(xs[0])], lambda grads: grads + gaps, [result, *empty])[0]

    def read(self, x: Array, index: Index) -> Array:
        kept = [range(size)[at] if isinstance(at, slice) else at for at, size in zip(index, x.shape)]
        if not x.size or not all(map(len, kept)):
            return self.empty_result((*map(len, kept), *x.shape[len(kept) :]), x)
        if private.is_tracked(x) or not all(isinstance(at, range) and at.step == 1 for at in kept):
            return via_float32(lambda values: self._selected(values, kept), x)
        return self._selected(x, kept)

    def _selected(self, x: Array, kept: Sequence[range | np.ndarray]) -> Array:
        for dim, at in enumerate(kept):
            if not isinstance(at, range) or at.step != 1:
                x = ops.gather(x, self.from_numpy(np.array(at, np.int64), x), dim)
            elif len(at) < x.shape[dim]:
                x = mint.narrow(x, dim, at.start, len(at))
        return x

    def write(self, x: Array, index: Index, value: Array) -> None:
        where = outer_index(index, x.shape)
        if host.on_host(x):
            self.to_numpy(x)[where] = self.to_numpy(ops.cast(value, x.dtype) if value.dtype != x.dtype else value)
        elif value.size:
            x[tuple(self.from_numpy(at, x) if isinstance(at, np.ndarray) else at for at in where)] = value

    def pack(self, x: Array, pieces: Sequence[Piece]) -> Array:
        if _is_buffer(x):
            flat = framework_named("numpy").pack(self.to_numpy(x), pieces)
            return host.from_bits(flat, x)
        parts = [self.reshape(self.read(x, piece.where), (piece.size,)) for piece in pieces]
        return self.concat(parts or [self.empty((0,), x)], 0)

    def assign(self, x: Array, value: Array) -> None:
        if not host.on_host(x):
            x.copy_(value)
        elif not private.is_recording() or not (private.is_tracked(x) or private.is_tracked(value)):
            self.write(x, (), value)
        elif host.fills_storage(x):
            value = ops.cast(value, x.dtype)
            x.copy_(value if host.fills_storage(value) else self.clone(value))
        else:
            raise LayoutError(
                "MindSpore cannot differentiate a write to a strided view on CPU. Write to the view's base, or use "
                "an op that returns a new tensor."
            )

    def keep(self, mask: Array | bool, x: Array, fill: complex) -> Array:
        if not x.size:
            return self.empty_result(x.shape, x)
        if mask is False and _is_buffer(x):
            return self.full(x.shape, fill, x)
        chosen = self.from_numpy(np.array(mask), x) if isinstance(mask, bool) else mask
        return via_float32(lambda values: mint.where(chosen, values, self.full((), fill, values)), x)

    def reduce_first(self, x: Array, reduction: str) -> Array:
        if x.dtype == ms.bfloat16:
            return ops.cast(self.reduce_first(ops.cast(x, ms.float32), reduction), ms.bfloat16)
        if _is_buffer(x):
            return self.from_numpy(framework_named("numpy").reduce_first(self.to_numpy(x), reduction))
        if not x.size:
            return self.empty_result(x.shape[1:], x)
        order = norm_order(reduction)
        if order is not None:
            return self._norm(x, order)
        if reduction in ("max", "min"):
            extreme = x.amax(0) if reduction == "max" else x.amin(0)
            return self.keep((x == x).all(0), extreme, np.nan) if self.dtype(x).is_inexact else extreme
        # A reduction kernel would start from 0.0 and lose the sign of -0.0.
        terms = [self.reshape(mint.narrow(x, 0, row, 1), x.shape[1:]) for row in range(x.shape[0])]
        return functools.reduce(operator.add if reduction == "sum" else operator.mul, terms)

    def _norm(self, x: Array, order: float) -> Array:
        """The p-norm along dim 0. Zeros stay out of the powers, whose gradients would be NaN there."""
        wide = ops.cast(x, ms.float32) if x.dtype == ms.float16 else x
        total = self.keep(wide != 0, self.keep(wide != 0, wide, 1).abs() ** order, 0).sum(0)
        return ops.cast(self.keep(total != 0, self.keep(total != 0, total, 1) ** (1 / order), 0), x.dtype)

    def divide(self, x: Array, divisor: int) -> Array:
        return self._scaled(x, divisor, operator.truediv, lambda: ops.div(x, self.full((), divisor, x)))

    def multiply(self, x: Array, factor: int) -> Array:
        return self._scaled(x, factor, operator.mul, lambda: x * factor)

    def _scaled(self, x: Array, number: int, with_numpy: Kernel, with_kernel: Callable[[], Array]) -> Array:
        """A CPU kernel with two operands takes several times as long to set up as NumPy takes for a small tensor."""
        if x.dtype in (ms.float32, ms.float64) and _is_buffer(x):
            values = self.to_numpy(x)
            with np.errstate(over="ignore"):
                return Tensor.from_numpy(np.asarray(with_numpy(values, values.dtype.type(number)), order="C"))
        return with_kernel() if x.size else self.empty_result(x.shape, x)

    def take_rows(self, x: Array, positions: Array) -> Array:
        if private.is_tracked(x):
            length = x.shape[0]
            return private.autograd_node(
                lambda xs: [self._taken(xs[0], positions)],
                lambda grads: [self.add_rows(grads[0], positions, length)],
                [x],
            )[0]
        return self._taken(x, positions)

    def _taken(self, x: Array, positions: Array) -> Array:
        if host.on_host(x):
            return host.from_bits(self.to_numpy(x).take(self.to_numpy(positions), 0), x)
        return mint.index_select(x, 0, positions) if positions.size else self.empty((0, *x.shape[1:]), x)

    def add_rows(self, rows: Array, positions: Array, length: int) -> Array:
        if private.is_tracked(rows):
            return private.autograd_node(
                lambda xs: [self._added(xs[0], positions, length)],
                lambda grads: [self.take_rows(grads[0], positions)],
                [rows],
            )[0]
        return self._added(rows, positions, length)

    def _added(self, rows: Array, positions: Array, length: int) -> Array:
        if not host.on_host(rows) or not rows.size:
            sums = self.full((length, *rows.shape[1:]), self.dtype(rows).identity("sum"), rows)
            return mint.index_add(sums, 0, positions, rows) if rows.size else sums
        add = functools.partial(framework_named("numpy").add_rows, positions=self.to_numpy(positions), length=length)
        return via_float32(lambda values: host.from_bits(add(self.to_numpy(values)), values), rows)

    def shares_memory(self, a: Array, b: Array) -> bool:
        return a is b or bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() and a.size and b.size)

    def place_of(self, x: Array) -> Hashable:
        address = not x.has_init and x.untyped_storage().data_ptr()
        return (x.device, address, x.storage_offset(), tuple(x.stride())) if address else id(x)

    def version(self, x: Array) -> int:
        return private.version(x)

    def grad_mode(self) -> Hashable:
        return private.is_recording() and self.recording

    def replayed_grad_mode(self, recorded: Hashable) -> Hashable:
        return recorded and self.recording

    def needs_grad(self, x: Array) -> bool:
        return private.is_tracked(x)

    def untracked(self, x: Array) -> Array:
        return plain_parameters.constant(x) if isinstance(x, ms.Parameter) and x.requires_grad else x

    def gradient_sources(
        self, values: Sequence[Array], known: Sequence[Array] = ()
    ) -> set[tuple[Hashable, int | None]]:
        try:
            roots = private.edges_of(values)
            ends = set(private.edges_of(known if roots else ()))
            return sources_behind(roots, ends, is_crossing, plain_parameters.plain_leaf)
        except private.UnreadableGraph as error:
            raise LayoutError(
                "custom_shard or from_local got a tensor that comes from an earlier call of a gradient function, "
                "whose graph is gone. Pass ops.stop_gradient of that tensor."
            ) from error

    def autograd_node(self, forward: ArraysFunction, backward: ArraysFunction, inputs: list[Array]) -> list[Array]:
        return private.autograd_node(lambda xs: list(map(self._no_view, forward(xs))), _Crossing(backward), inputs)

    def label_node(self, x: Array, label: object) -> None:
        private.label_node(x, label)

    def with_gradients_apart(self, kernel: Kernel, layer: Layer) -> Kernel:
        return products.with_gradients_apart(kernel, layer)

    def saving_node(self, forward: SavingForward, backward: SavingBackward, inputs: list[Array]) -> list[Array]:
        return private.saving_node(forward, _Crossing(backward), inputs)

    def _no_view(self, x: Array) -> Array:
        """A view that a custom function returns cannot be written, and drops out of second derivatives."""
        unviewed = host.without_view(x)
        return self._copy(x) if unviewed is x else unviewed

    def gradients(self, loss: Callable[[list[Array]], Array], inputs: list[Array]) -> list[Array] | None:
        with private.abandoning_on_error():
            grads = ms.grad(lambda *xs: loss(list(xs)), tuple(range(len(inputs))))(*map(self.clone, inputs))
        return list(grads) if isinstance(grads, tuple) else [grads]
