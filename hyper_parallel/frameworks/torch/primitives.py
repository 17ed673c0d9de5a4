"""PyTorch's local primitives."""

import base64
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from hyper_parallel.base import (
    Array,
    ArraysFunction,
    DType,
    Framework,
    Index,
    Kernel,
    Layer,
    LayoutError,
    dtype_named,
    outer_index,
    tree,
)
from hyper_parallel.base.framework import SavingBackward, SavingForward
from hyper_parallel.frameworks.graph import sources_behind
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import products
from hyper_parallel.frameworks.torch.autograd.compiled_nodes import Inner, edges_of, entered
from hyper_parallel.frameworks.torch.autograd.graph import edge_of, plain_leaf
from hyper_parallel.frameworks.torch.private import is_view, is_zero_tensor, version_of
from hyper_parallel.layout import norm_order

_DTYPES = {
    native: dtype_named(str(native).removeprefix("torch."))
    for native in vars(torch).values()
    if isinstance(native, torch.dtype)
}
_AS_BITS = {  # the types that NumPy lacks
    native: getattr(torch, f"uint{8 * native.itemsize}")
    for native, dtype in _DTYPES.items()
    if dtype.name.startswith(("bfloat16", "float4", "float8", "complex32"))
}
NATIVE_DTYPES = {dtype.name: native for native, dtype in _DTYPES.items()}
_MOST_PINNED = 2**24  # bytes. PyTorch keeps pinned memory for reuse, so large tensors must not pass through it


def uploaded(x: Array, device: torch.device) -> Array:
    """A host tensor on `device`, without waiting for the kernels that are queued there, as a plain `to` would.

    It goes through a pinned copy, which PyTorch's allocator keeps until the device has read it.
    """
    is_small = type(x) is torch.Tensor and x.layout == torch.strided and 0 < x.nbytes <= _MOST_PINNED
    if not is_small or x.requires_grad or device.type not in ("cuda", "npu") or x.is_pinned():
        return x.to(device)  # memory that is pinned already is the user's, who may write to it at once
    return (x.contiguous() if 0 in x.stride() else x).pin_memory().to(device, non_blocking=True)


def with_storage(x: Array) -> Array:
    """Autograd gives some zero gradients no memory, which no transport can send."""
    return x.clone() if is_zero_tensor(x) else x


def _bytes_of(x: Array) -> Array:
    dense = with_storage(x).resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # a single element may have any stride


def foreign_sparse_gradient() -> LayoutError:
    return LayoutError(
        "Only embedding and embedding_bag of torch.nn.functional can give a DTensor a sparse gradient. Use one of "
        "those, or ask for a dense gradient."
    )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, forward: ArraysFunction, backward: ArraysFunction, *inputs: Array
    ) -> tuple[Array, ...]:
        ctx.run_backward = backward
        ctx.set_materialize_grads(False)
        # Autograd forbids writing to a view that a custom function made, and a reshaped buffer is one.
        return tuple(
            output.detach() if is_view(output) and not any(output is x for x in inputs) else output
            for output in forward(list(inputs))
        )

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Array) -> tuple[Array, ...]:
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise foreign_sparse_gradient()
        return None, None, *ctx.run_backward([None if grad is None else with_storage(grad) for grad in grads])


_apply_node = private.direct_apply(_Node)


class _SavingNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, forward: SavingForward, backward: SavingBackward, *inputs: Array
    ) -> tuple[Array, ...]:
        ctx.run_backward = backward
        outputs, saved = forward(list(inputs))
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Array) -> tuple[Array, ...]:
        return None, None, *ctx.run_backward(list(map(with_storage, grads)), list(ctx.saved_tensors))


_apply_saving_node = private.direct_apply(_SavingNode)


def _is_ours(node: Node) -> bool:
    return private.function_of(node.traced if type(node) is Inner else node) in (_Node, _SavingNode)


def _generators(call: Any) -> list[torch.Generator]:
    """The generators that a `functools.partial` might draw from."""
    arguments = call.args, call.keywords
    devices = dict.fromkeys(x.device for x in tree.leaves(arguments, torch.is_tensor))
    return tree.leaves(arguments, lambda value: isinstance(value, torch.Generator)) or [
        torch.default_generator,
        *(getattr(torch, each.type).default_generators[each.index] for each in devices if each.type in ("cuda", "npu")),
    ]


class TorchPrimitives(Framework):
    name = "torch"
    wrapping_lookups = frozenset({"take", "gather_nd"})
    backends = private.Backends  # for the transport, which lies in a lower layer
    shares_memory = staticmethod(private.shares_memory)
    needs_grad = staticmethod(private.needs_grad)

    def function_named(self, name: str) -> Callable[..., Any] | None:
        return next(
            filter(None, (getattr(home, name, None) for home in (torch, torch.nn.functional, torch.Tensor))), None
        )

    def dtype(self, x: Array) -> DType:
        return _DTYPES[x.dtype]

    def is_dense(self, x: Array) -> bool:
        return x.layout == torch.strided and not x.is_quantized and not x.is_nested

    def has_values(self, x: Array) -> bool:
        return not x.is_meta and getattr(x, "_has_values", True)

    def place_of(self, x: Array) -> Hashable:
        if not self.is_dense(x):
            return id(x)
        return x.untyped_storage(), x.storage_offset(), x.stride(), x.is_conj(), x.is_neg()

    def accelerator(self, x: Array) -> str | None:
        return None if x.is_cpu else str(x.device)

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        return like.new_empty(shape)

    def full(self, shape: Sequence[int], value: complex, like: Array) -> Array:
        return like.new_full(shape, value)

    def blank(self, shape: Sequence[int], like: Array) -> Array:
        zeros = torch.from_numpy(np.zeros(max(int(np.prod(shape)), 1) * like.element_size(), np.uint8))
        return zeros.view(like.dtype)[: int(np.prod(shape))].view(tuple(shape))

    def from_numpy(self, array: np.ndarray, like: Array | None = None, dtype: DType | None = None) -> Array:
        x = torch.from_numpy(np.asarray(array) if array.flags.writeable else np.array(array))
        if dtype is not None and _DTYPES[x.dtype] != dtype:
            x = x.view(getattr(torch, dtype.name))
        return x if like is None or like.is_cpu else uploaded(x, like.device)

    def to_numpy(self, x: Array) -> np.ndarray:
        x = with_storage(x)
        if x.dtype in _AS_BITS:
            x = x.detach().resolve_conj().resolve_neg().view(_AS_BITS[x.dtype])
        return x.numpy(force=True)

    def to_device(self, x: Array, device_type: str) -> Array:
        if device_type == "cpu" or x.device.type != "cpu":
            return x
        backend = getattr(torch, device_type, None)
        if backend is None or not backend.is_available():
            remedy = "Import torch_npu first" if device_type == "npu" else "Install a build of PyTorch for CUDA"
            raise LayoutError(
                f'The mesh is on "{device_type}", but PyTorch sees no such device. {remedy}, or use a "cpu" mesh.'
            )
        return uploaded(x, torch.device(device_type, backend.current_device()))

    def clone(self, x: Array) -> Array:
        return x.clone(memory_format=torch.contiguous_format)

    def cast(self, x: Array, dtype: DType) -> Array:
        return x.to(getattr(torch, dtype.name))

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x.reshape(shape)

    def concat(self, arrays: Sequence[Array], dim: int) -> Array:
        return torch.cat(arrays, dim)

    def read(self, x: Array, index: Index) -> Array:
        return x[self._subscript(x, index)]

    def write(self, x: Array, index: Index, value: Array) -> None:
        x[self._subscript(x, index)] = value

    def _subscript(self, x: Array, index: Index) -> tuple[object, ...]:
        key = outer_index(index, x.shape)
        return key if x.is_cpu else tuple(self.from_numpy(at, x) if isinstance(at, np.ndarray) else at for at in key)

    def assign(self, x: Array, value: Array) -> None:
        x.copy_(value)

    def keep(self, mask: Array | bool, x: Array, fill: complex) -> Array:
        if isinstance(mask, bool):
            mask = x.new_full((), mask, dtype=torch.bool)
        return torch.where(mask, x, x.new_full((), fill))

    def keep_as_term(self, mask: Array, x: Array) -> Array:
        if x.requires_grad or x.dtype != torch.float32 or is_view(x) or x.is_inference() or not x.ndim:
            return super().keep_as_term(mask, x)  # a view may be of the table, and inference mode does not tell
        # The bits of -0.0 are those of the least integer, and a clamp takes a fifth of the time of `masked_fill_`.
        ceiling = mask.to(torch.int32).neg_().bitwise_xor_(-(2**31))  # the greatest integer, or the least
        x.view(torch.int32).clamp_(max=ceiling)
        return x

    def reduce_first(self, x: Array, reduction: str) -> Array:
        order = norm_order(reduction)
        if order is not None:
            return torch.linalg.vector_norm(x, order, 0).to(x.dtype)
        if reduction in ("max", "min"):
            return x.amax(0) if reduction == "max" else x.amin(0)
        if reduction == "prod":
            return x.prod(0, dtype=x.dtype)
        if x.is_complex():  # a complex add multiplies by 1 + 0j, which loses the sign of -0.0
            return torch.view_as_complex(self.reduce_first(torch.view_as_real(x.resolve_conj()), reduction))
        first, *rest = x.unbind()  # sum() would start from 0.0 and lose the sign of -0.0
        return sum(rest, first)

    def divide(self, x: Array, divisor: int) -> Array:
        if x.is_complex():  # a complex division turns an infinite part into NaN, and complex32 has none
            return torch.view_as_complex(torch.view_as_real(x.resolve_conj()) / divisor)
        return x / divisor

    def take_rows(self, x: Array, positions: Array) -> Array:
        return x.index_select(0, positions)

    def add_rows(self, rows: Array, positions: Array, length: int) -> Array:
        return rows.new_full((length, *rows.shape[1:]), self.dtype(rows).identity("sum")).index_add_(0, positions, rows)

    def sorts_on_device(self, index: Array) -> bool:
        return not index.is_cpu

    def bucket_of(self, values: Array, bounds: Array) -> Array:
        return torch.searchsorted(bounds, values.contiguous(), right=True) - 1

    def distinct(self, keys: Array, bounds: Array) -> tuple[Array, Array, Array]:
        ascending, order = keys.sort()
        places = (ascending.diff(prepend=ascending[:1]) != 0).cumsum(0)
        found = torch.full_like(ascending, 2**63 - 1).scatter_(0, places, ascending)
        return found, torch.empty_like(places).scatter_(0, order, places), torch.searchsorted(found, bounds)

    def version(self, x: Array) -> int:
        return 0 if x.is_inference() else version_of(x)

    def counts_writes(self, x: Array) -> bool:
        return not x.is_inference()

    def differs(self, a: Array, b: Array) -> Array:
        bits = [_bytes_of(x) for x in (a, b)]
        return torch.ne(*bits).any()

    def grad_mode(self) -> Hashable:
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def autocast_mode(self) -> Hashable:
        if not private.is_any_autocast_enabled():
            return None
        return tuple(torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in _autocast_devices())

    def linked_empty(self, like: Array, sources: list[Array]) -> Array:
        if all(source.shape == (0,) and source.dtype is like.dtype for source in sources):
            return torch.cat(sources)  # in a tenth of the time of a custom function
        return super().linked_empty(like, sources)

    def untracked(self, x: Array) -> Array:
        return x.detach() if x.requires_grad else x

    def autograd_node(self, forward: ArraysFunction, backward: ArraysFunction, inputs: list[Array]) -> list[Array]:
        if private.is_transforming():
            raise LayoutError(
                "A torch.func transform cannot pass through communication between ranks. Use backward or "
                "torch.autograd.grad, or transform a function of full_tensor()."
            )
        return list(_apply_node(forward, backward, *inputs))

    def label_node(self, x: Array, label: object) -> None:
        if x.grad_fn is not None:
            x.grad_fn.label = label

    def with_gradients_apart(self, kernel: Kernel, layer: Layer) -> Kernel:
        return products.with_gradients_apart(kernel, layer)

    def saving_node(self, forward: SavingForward, backward: SavingBackward, inputs: list[Array]) -> list[Array]:
        return list(_apply_saving_node(forward, backward, *inputs))

    def gradient_sources(self, values: Sequence[Array], known: Sequence[Array] = ()) -> set[tuple[Hashable, Any]]:
        roots = [entered(*edge_of(value)) for value in values if self.needs_grad(value)]
        ends = {entered(*edge_of(value)) for value in known if value.requires_grad} if roots else set()
        return sources_behind(roots, ends, _is_ours, plain_leaf, edges_of)

    def gradients(self, loss: Callable[[list[Array]], Array], inputs: list[Array]) -> list[Array] | None:
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        with torch.enable_grad():
            value = loss(leaves)
        if not value.requires_grad:
            return [torch.zeros_like(x) for x in inputs]
        return list(torch.autograd.grad(value, leaves, materialize_grads=True))

    def call_whole(self, call: Callable[[], Any], agree: Callable[[Any], Any]) -> Any:
        """Every rank draws what the first rank would. One whose generators were elsewhere gets them back after."""
        generators = _generators(call)
        own = [base64.b64encode(generator.get_state().numpy()).decode() for generator in generators]
        common = agree(own)
        if common == own:
            return call()
        _set_states(generators, common)
        try:
            return call()
        finally:
            _set_states(generators, own)


def _autocast_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu"] if accelerator is None else ["cpu", accelerator.type]


def _set_states(generators: list[torch.Generator], states: list[str]) -> None:
    for generator, state in zip(generators, states):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
