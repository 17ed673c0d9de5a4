"""Matrix products, attention and convolutions in PyTorch."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.base import Kernel
from hyper_parallel.dispatch import DistributedOp, dispatch
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.torch.tensor import ADAPTERS
from hyper_parallel.ops import contractions
from hyper_parallel.ops.networks.convolution import Window, convolution
from hyper_parallel.ops.rules import Ints


def _product(op: DistributedOp, local: Kernel | None = None) -> Adapter:
    """The adapter of a product whose second operand has several names."""

    def adapter(func: Kernel, input: Tensor, *others: Any, **named: Any) -> Result:
        others = (*others, *(named.pop(name) for name in ("other", "mat2", "vec", "vec2", "tensor") if name in named))
        if len(others) != 1 or not isinstance(others[0], Tensor):
            return NotImplemented
        return dispatch(op, local or func, (input, others[0]), {})

    return adapter


for _op in (contractions.matmul, contractions.mm, contractions.bmm, contractions.mv, contractions.dot):
    _function = ADAPTERS.local(_op)(getattr(torch, _op.op_name))
    ADAPTERS.serve(_function, getattr(Tensor, _op.op_name))(_product(_op, _function))
ADAPTERS.local(contractions.outer)(torch.outer)
ADAPTERS.serve(Tensor.__matmul__, torch.linalg.matmul)(_product(contractions.matmul, torch.matmul))
ADAPTERS.serve("outer", "ger")(_product(contractions.outer, torch.outer))
ADAPTERS.serve("vdot")(_product(contractions.dot, torch.vdot))


@ADAPTERS.serve(Tensor.__rmatmul__)
def _adapt_rmatmul(_: Kernel, right: Tensor, left: Tensor) -> Result:
    return contractions.matmul(left, right) if isinstance(left, Tensor) else NotImplemented


def _added_product(op: DistributedOp, names: tuple[str, str], writes: tuple[int, ...]) -> Adapter:
    def adapter(func: Kernel, input: Tensor, *factors: Any, **named: Any) -> Result:
        factors = (*factors, *(named.pop(name) for name in names if name in named))
        if len(factors) != 2 or not all(isinstance(each, Tensor) for each in (input, *factors)):
            return NotImplemented
        if any(isinstance(scale, Tensor) for scale in named.values()):
            return NotImplemented
        return dispatch(op, func, (input, *factors), named, writes)

    return adapter


for _added, _names in (
    (contractions.addmm, ("mat1", "mat2")),
    (contractions.addmv, ("mat", "vec")),
    (contractions.addr, ("vec1", "vec2")),
    (contractions.addbmm, ("batch1", "batch2")),
    (contractions.baddbmm, ("batch1", "batch2")),
):
    _function = ADAPTERS.local(_added)(getattr(torch, _added.op_name))
    ADAPTERS.serve(_function, getattr(Tensor, _added.op_name))(_added_product(_added, _names, ()))
    ADAPTERS.serve(getattr(Tensor, f"{_added.op_name}_"))(_added_product(_added, _names, (0,)))

ADAPTERS.local(contractions.linear)(functional.linear)
ADAPTERS.local(contractions.einsum)(torch.einsum)
ADAPTERS.local(contractions.einsum_view)(torch.einsum)


@ADAPTERS.serve(functional.linear)
def _adapt_linear(func: Kernel, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Result:
    return dispatch(contractions.linear, func, (input, weight, bias), {})


@ADAPTERS.serve(torch.einsum)
def _adapt_einsum(_: Kernel, equation: str, *operands: Any) -> Result:
    listed = len(operands) == 1 and isinstance(operands[0], (tuple, list))
    return contractions.einsum_for(equation)(equation, *(operands[0] if listed else operands))


ADAPTERS.local(contractions.tensordot)(torch.tensordot)


@ADAPTERS.serve(torch.tensordot)
def _adapt_tensordot(_: Kernel, a: Tensor, b: Tensor, dims: Any = 2) -> Result:
    return contractions.tensordot(a, b, contractions.paired_dims(dims.tolist() if isinstance(dims, Tensor) else dims))


@ADAPTERS.serve("inner")
def _adapt_inner(_: Kernel, input: Tensor, other: Tensor) -> Result:
    return contractions.tensordot(input, other, ((-1,), (-1,))) if input.ndim and other.ndim else input * other


_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


@ADAPTERS.local(convolution)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    stride, padding, dilation, output_padding = window
    convolve: Any = (_TRANSPOSED if output_padding else _CONVOLUTIONS)[len(stride) - 1]
    if output_padding:
        return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(x, weight, bias, stride, padding, dilation, groups)


def _convolve(ndim: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *window: Ints | str) -> Result:
    return convolution(x, weight, bias, Window.of(ndim, *window), groups)


_PARAMETERS = """input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1
    -> input, weight, bias, groups, stride, padding, dilation"""
_TRANSPOSED_PARAMETERS = """input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
    -> input, weight, bias, groups, stride, padding, dilation, output_padding"""
for _ndim, (_plain, _transposed) in enumerate(zip(_CONVOLUTIONS, _TRANSPOSED), 1):
    ADAPTERS.forward(functools.partial(_convolve, _ndim), _PARAMETERS, _plain)
    ADAPTERS.forward(functools.partial(_convolve, _ndim), _TRANSPOSED_PARAMETERS, _transposed)
