"""Matrix products, convolutions and einsum in MindSpore."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from hyper_parallel.dispatch import DistributedOp, assign, dispatch
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.mindspore import host
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops import contractions
from hyper_parallel.ops.networks.convolution import Window, convolution
from hyper_parallel.ops.rules import Ints, Label
from hyper_parallel.ops.shaping import views

ADAPTERS.local(contractions.linear)(ops.dense)

_MATRIX_PRODUCT = ops.MatMul()


@ADAPTERS.local(contractions.matmul)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """MindSpore's gradients go wrong for a batch with a vector, one row or a contracted size of 1, as shards have."""
    if a.ndim == b.ndim == 2 and a.dtype == b.dtype == ms.float32 and a.size and b.size and host.uses_cpu_kernels(a):
        return _MATRIX_PRODUCT(a, b)  # the backward of `matmul` would copy both operands to transpose them
    if b.ndim == 2:
        if a.ndim > 2 and a.size == a.shape[-1] > 0:
            return a.reshape(1, -1).matmul(b).reshape((*a.shape[:-1], b.shape[1]))
        return a.matmul(b)
    if a.ndim == 1 and b.ndim > 2:
        return _matmul(a.reshape(1, a.shape[0]), b).reshape((*b.shape[:-2], b.shape[-1]))
    if b.ndim == 1 and a.ndim > 2:
        return _matmul(a, b.reshape(b.shape[0], 1)).reshape(a.shape[:-1])
    if 2 < a.ndim != b.ndim:  # nor can they add a dim to a batch that starts with a size of 1
        a, b = (x.reshape((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape) for x in (a, b))
    return a * b if b.ndim > 2 and b.shape[-2] == 1 and a.dtype == b.dtype else ops.matmul(a, b)


@ADAPTERS.serve("MatMulExt")
def _adapt_matmul(_: Function, input: Tensor, other: Tensor) -> Result:
    return dispatch(contractions.matmul, _matmul, (input, other), {})


def _product(op: DistributedOp, count: int) -> Adapter:
    """The adapter of a product whose first `count` arguments are its tensors."""

    def adapter(func: Function, *args: Any, **named: Any) -> Result:
        is_tensor = [isinstance(each, Tensor) for each in (*args, *named.values())]
        if len(args) < count or not all(is_tensor[:count]) or any(is_tensor[count:]):
            return NotImplemented
        return dispatch(op, func, args, named)

    return adapter


ADAPTERS.serve("MatMul", "BatchMatMul")(_product(contractions.matmul, 2))
ADAPTERS.serve("BatchMatMulExt")(_product(contractions.bmm, 2))
for _op in (contractions.mm, contractions.mv, contractions.outer):
    ADAPTERS.serve(_op.op_name.title())(_product(_op, 2))
for _added in (contractions.addmm, contractions.addmv, contractions.addbmm, contractions.baddbmm):
    ADAPTERS.serve(_added.op_name.title())(_product(_added, 3))


@ADAPTERS.serve("InplaceAddmm")
def _adapt_addmm_in_place(
    func: Function, x: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1
) -> Result:
    return assign(x, ops.addmm(x, mat1, mat2, beta=beta, alpha=alpha), func.name)


@ADAPTERS.serve("Dot")
def _adapt_dot(func: Function, input: Tensor, other: Tensor) -> Result:
    if not isinstance(other, Tensor):
        return NotImplemented
    if min(input.ndim, other.ndim) > 1 and max(input.ndim, other.ndim) > 2:
        columns = views.movedim(other, -2, 0)
        product = contractions.matmul(input, views.flatten(columns, 1))
        return views.reshape_copy(product, (*input.shape[:-1], *columns.shape[1:]))
    return dispatch(contractions.mm if input.ndim == 2 else contractions.dot, func, (input, other), {})


@ADAPTERS.serve("Dense")
def _adapt_dense(func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Result:
    return dispatch(contractions.linear, func, (input, weight, bias), {})


@functools.lru_cache(maxsize=256)
def _primitive(window: Window, filters: tuple[int, ...], groups: int) -> ops.Primitive:
    """MindSpore builds the channel counts into a primitive, so a shard needs one of its own."""
    stride, padding, dilation, output_padding = window
    settings = {"pad_mode": padding} if isinstance(padding, str) else {"pad_mode": "pad", "pad": padding}
    kind = ops.Conv2DTranspose if output_padding else ops.Conv2D if len(stride) == 2 else ops.Conv3D
    return kind(filters[0], filters[2:], stride=stride, dilation=dilation, group=groups, **settings)


@ADAPTERS.local(convolution)
def _convolution(x: Tensor, weight: Tensor, _: None, window: Window, groups: int) -> Tensor:
    convolve = _primitive(window, weight.shape, groups)
    if not window.output_padding:
        return convolve(x, weight)
    sizes = [window.result_size(dim, x.shape[dim + 2], weight.shape[dim + 2]) for dim in range(2)]
    return convolve(x, weight, (x.shape[0], weight.shape[1] * groups, *sizes))


@ADAPTERS.serve("Conv2D", "Conv3D", "Conv2DTranspose", "Conv2DBackpropInput")
def _adapt_convolution(func: Function, x: Tensor, weight: Tensor, shape: tuple[int, ...] | None = None) -> Result:
    attrs, ndim = func.attrs, 3 if func.name == "Conv3D" else 2
    if not attrs["data_format"].startswith("NC") or x.ndim != ndim + 2 or weight.ndim != x.ndim:
        return NotImplemented
    if (attrs["out_channel"], *attrs["kernel_size"]) != (weight.shape[0], *weight.shape[2:]):
        return NotImplemented
    mode = attrs["pad_mode"].lower()
    stride, dilation = (attrs.get(f"{name}s", attrs[name])[-ndim:] for name in ("stride", "dilation"))
    window = Window(stride, attrs["pad"] if mode == "pad" else mode, dilation)
    if shape is not None:
        if tuple(shape[:2]) != (x.shape[0], weight.shape[1] * attrs["group"]):
            return NotImplemented
        least = window._replace(output_padding=(0, 0))
        extra = (shape[dim + 2] - least.result_size(dim, x.shape[dim + 2], weight.shape[dim + 2]) for dim in range(2))
        window = window._replace(output_padding=tuple(extra))
    return convolution(x, weight, None, window, attrs["group"])


def _mint_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    """The convolutions of `mint` have kernels only on Ascend. On CPU the older primitives stand in."""
    (stride, padding, dilation, extra), ndim = window, weight.ndim - 2
    if not host.uses_cpu_kernels(x):
        if extra:
            return mint.nn.functional.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)
        return getattr(mint.nn.functional, f"conv{ndim}d")(x, weight, bias, stride, padding, dilation, groups)
    if x.ndim < weight.ndim:
        return _mint_convolution(x.expand_dims(0), weight, bias, window, groups).squeeze(0)
    if ndim == 1:
        plane = Window((1, *stride), padding if isinstance(padding, str) else (0, *padding), (1, *dilation))
        return _mint_convolution(x.expand_dims(2), weight.expand_dims(2), bias, plane, groups).squeeze(2)
    if not isinstance(padding, str):
        window = window._replace(padding=tuple(width for width in padding for _ in range(2)))
    result = _convolution(x, weight, None, window, groups)
    return result if bias is None else result + bias.reshape(-1, *[1] * ndim)


@ADAPTERS.serve(*(f"Conv{ndim}D{form}" for ndim in (1, 2, 3) for form in ("Ext", "Padding")))
def _adapt_mint_convolution(
    func: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Result:
    window = Window.of(int(func.name[4]), stride, padding, dilation)
    if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(window.stride) > 1):
        return NotImplemented
    return dispatch(convolution, _mint_convolution, (input, weight, bias, window, groups), {})


@ADAPTERS.serve("ConvTranspose2D")
def _adapt_mint_transposed(_: Function, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Result:
    stride, padding, output_padding, groups, dilation = settings
    window = Window.of(2, stride, padding, dilation, output_padding)
    return dispatch(convolution, _mint_convolution, (input, weight, bias, window, groups), {})


# Einsum. The CPU has no kernel for it, so shards are contracted by batched matrix products.


class _Term(NamedTuple):
    """A tensor with a label for each dim."""

    x: Tensor
    labels: list[Label]

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """The tensor with a dim for each group of labels."""
        order = tuple(self.labels.index(label) for group in groups for label in group)
        x = self.x if list(order) == sorted(order) else ops.transpose(self.x, order)
        return x.reshape([math.prod(self.sizes(group)) for group in groups])

    def sizes(self, labels: Sequence[Label]) -> tuple[int, ...]:
        return tuple(self.x.shape[self.labels.index(label)] for label in labels)

    def summed(self, needed: set[Label]) -> "_Term":
        """The sum over the dims whose labels are not needed."""
        dims = tuple(dim for dim, label in enumerate(self.labels) if label not in needed)
        x = FRAMEWORK.local.sum(self.x, dims, False, FRAMEWORK.dtype(self.x).name) if dims else self.x
        return _Term(x, [label for label in self.labels if label in needed])


def _term(x: Tensor, labels: Sequence[Label]) -> _Term:
    """`x` without the dims of size 1, which broadcast, and with the diagonal of those that share a label."""
    dims = [dim for dim, size in enumerate(x.shape) if size != 1]
    shape, kept = [x.shape[dim] for dim in dims], [labels[dim] for dim in dims]
    sizes = dict(zip(kept, shape))
    if len(sizes) == len(kept):
        return _Term(x.reshape(shape), kept)
    grids = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True)))
    positions = np.ravel_multi_index([grids[label] for label in kept], shape)
    return _Term(FRAMEWORK.local.take(x.reshape(-1), FRAMEWORK.from_numpy(positions, x), 0), list(sizes))


def _contracted(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    a, b = a.summed({*needed, *b.labels}), b.summed({*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [each for each in shared if each in needed], [each for each in shared if each not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    x = FRAMEWORK.local.matmul(a.grouped(batch, rows, inner), b.grouped(batch, inner, columns))
    return _Term(x.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


@ADAPTERS.local(contractions.einsum)
def _einsum(equation: str, *operands: Tensor) -> Tensor:
    inputs, output = contractions.einsum_labels(equation, [x.ndim for x in operands])
    sizes = {label: size for x, labels in zip(operands, inputs) for label, size in zip(labels, x.shape) if size != 1}
    shape = [sizes.get(label, 1) for label in output]
    if 0 in sizes.values():
        return FRAMEWORK.empty_result(shape, *operands)
    result, *others = map(_term, operands, inputs)
    while others:
        result = _contracted(result, others.pop(0), set(output).union(*(term.labels for term in others)))
    return result.summed(set(output)).grouped(*([label] if label in sizes else [] for label in output))


@ADAPTERS.serve("Einsum", "EinsumExt")
def _adapt_einsum(func: Function, *args: Any) -> Result:
    equation, operands = (func.attrs["equation"], *args) if len(args) == 1 else args
    if not all(isinstance(x, Tensor) and x.dtype == operands[0].dtype for x in operands):
        return NotImplemented
    return contractions.einsum(equation, *operands)
