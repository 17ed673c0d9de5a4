"""Pointwise ops in MindSpore, by the names of their primitives."""

import contextlib
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, mint, ops

from hyper_parallel.base import ArgumentError, DType, Kernel, tree
from hyper_parallel.base.recording import under_way, unrecorded
from hyper_parallel.dispatch import DistributedOp, call_cache, dispatch, first_shard
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.primitives import NATIVE_DTYPES
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.tensor import DTensor, is_dtensor

# A row is an op and the primitives that it serves.
_ANY_ARGUMENTS = """
    abs Abs ComplexAbs; addcdiv Addcdiv AddcdivExt; addcmul Addcmul AddcmulExt; angle Angle; ceil Ceil; complex Complex
    clamp ClampScalar ClampTensor; clamp_min ClampMin; floor Floor; floor_divide FloorDiv FloorDivScalar TruncateDiv
    fmax Fmax; fmin Fmin; fmod FmodTensor FmodScalar Mod TruncateMod; frac Frac; gcd Gcd; heaviside Heaviside
    hypot Hypot; lcm Lcm; lerp Lerp LerpScalar; nan_to_num NanToNum; neg Neg; nextafter NextAfter; polar Polar
    pow Pow PowTensorScalar PowScalarTensor; reciprocal Reciprocal Inv; round Round Rint; rsqrt Rsqrt; sign Sign
    remainder RemainderTensorTensor RemainderTensorScalar RemainderScalarTensor FloorMod; sqrt Sqrt; square Square
    trunc Trunc; xdivy Xdivy DivNoNan MulNoNan SquaredDifference; conj_physical Conj

    acos ACos AcosExt; acosh Acosh AcoshExt; asin Asin AsinExt; asinh Asinh AsinhExt; atan Atan AtanExt
    atan2 Atan2 Atan2Ext; atanh Atanh; cos Cos; cosh Cosh; sin Sin; sinc Sinc; sinh Sinh; tan Tan; tanh Tanh
    exp Exp; exp2 Exp2; expm1 Expm1; log Log; log10 Log10; log1p Log1p; log2 Log2; logaddexp LogAddExp
    logaddexp2 LogAddExp2; logit Logit; xlogy Xlogy XLogYScalarOther XLogYScalarSelf

    eq Equal EqScalar; ge GreaterEqual GreaterEqualScalar; gt Greater; le LessEqual; lt Less LessScalar; ne NotEqual
    isclose IsClose ApproximateEqual; isfinite IsFinite; isinf IsInf; isnan IsNan; isneginf IsNegInf
    logical_and LogicalAnd; logical_not LogicalNot; logical_or LogicalOr; logical_xor LogicalXor
    bitwise_and BitwiseAnd BitwiseAndTensor BitwiseAndScalar; bitwise_or BitwiseOr BitwiseOrTensor BitwiseOrScalar
    bitwise_xor BitwiseXor BitwiseXorTensor BitwiseXorScalar; bitwise_not BitwiseNot Invert
    bitwise_left_shift LeftShift; bitwise_right_shift RightShift

    celu CeLU; elu Elu EluExt; gelu GeLU GeluExt FastGeLU; hardshrink HShrink; hardsigmoid HSigmoid; hardswish HSwish
    hardtanh Hardtanh; leaky_relu LeakyReLUExt; logsigmoid LogSigmoid; mish Mish MishExt; relu ReLU; relu6 ReLU6
    selu SeLU SeLUExt; sigmoid Sigmoid; silu SiLU; softplus Softplus SoftplusExt; softshrink SoftShrink
    softsign Softsign; threshold Threshold

    bessel_j0 BesselJ0; bessel_j1 BesselJ1; bessel_y0 BesselY0; bessel_y1 BesselY1; digamma Digamma; erf Erf; erfc Erfc
    erfinv Erfinv; i0 BesselI0; i0e BesselI0e; i1 BesselI1; i1e BesselI1e; igamma Igamma; igammac Igammac
    lgamma Lgamma; modified_bessel_k0 BesselK0; modified_bessel_k1 BesselK1; mvlgamma Mvlgamma; polygamma Polygamma
    scaled_modified_bessel_k0 BesselK0e; scaled_modified_bessel_k1 BesselK1e; zeta Zeta
"""
_TWO_OPERANDS = """
    add Add AddExt AddScalar; sub Sub SubExt SubScalar; mul Mul Muls; div Div Divs RealDiv
    maximum Maximum; minimum Minimum
"""
_IN_PLACE = """
    add AddExt AddsExt; sub SubExt SubScalar; mul Mul Muls; div Div Divs; exp Exp; log Log; tanh Tanh
    floor Floor; floor_divide FloorDivide FloorDivides DivMod DivMods
    remainder RemainderTensorTensor RemainderTensorScalar; clamp ClampScalar ClampTensor
    sign Sign; sigmoid Sigmoid
    erfinv Erfinv; relu ReLU; silu SiLU; elu Elu; hardtanh Hardtanh; threshold Threshold
"""


def _rows(table: str) -> list[tuple[Any, list[str]]]:
    rows = [row.split() for line in table.splitlines() for row in line.split(";") if row]
    return [(getattr(pointwise, name), primitives) for name, *primitives in rows]


# The local functions. Those of `mint` take scalars best, but on CPU only those of `ops` all have kernels.
_LOCALS: dict[str, Kernel] = {
    **{name: getattr(mint, name) for name in ("add", "sub", "mul", "maximum", "minimum", "pow", "remainder", "where")},
    **{name: getattr(ops, name) for name in ("div", "addn", "prelu", "real", "imag")},
    **{name: getattr(ops, f"bessel_{name}") for name in ("i0", "i0e", "i1", "i1e")},
    **{f"modified_bessel_{name}": getattr(ops, f"bessel_{name}") for name in ("k0", "k1")},
    **{f"scaled_modified_bessel_{name}": getattr(ops, f"bessel_{name}e") for name in ("k0", "k1")},
    "bitwise_not": ops.invert,
    "clamp_max": mint.minimum,
    "clamp_min": mint.maximum,
    "clone": FRAMEWORK.clone,
    "complex": ops.Complex(),
    "conj_physical": ops.conj,
    "detach": ops.stop_gradient,
}
for _name in {*_LOCALS, *(op.op_name for op, _ in _rows(_ANY_ARGUMENTS))} - {"fmin"}:  # which has no CPU kernel
    ADAPTERS.local(getattr(pointwise, _name))(_LOCALS.get(_name) or getattr(ops, _name))


def _any_arguments(op: DistributedOp) -> Adapter:
    def adapter(func: Kernel, /, *args: Any, **kwargs: Any) -> Result:
        if any(isinstance(arg, (list, tuple)) for arg in args):  # a list of numbers would not be sharded
            args = tuple(Tensor(arg) if isinstance(arg, (list, tuple)) else arg for arg in args)
        return dispatch(op, func, args, kwargs)

    return adapter


def _two_operands(op: DistributedOp) -> Adapter:
    """For an op whose linearity goes by the positions of its operands."""

    def adapter(func: Kernel, /, input: Tensor, other: Tensor | None = None, *args: Any, **kwargs: Any) -> Result:
        if other is None:
            other = kwargs.pop("y" if "y" in kwargs else "value", None)
        return dispatch(op, func, (input, Tensor(other) if isinstance(other, (list, tuple)) else other, *args), kwargs)

    return adapter


def _in_place(op: DistributedOp) -> Adapter:
    """On CPU these primitives return a new tensor and leave their own as it is. So do they here."""

    def adapter(func: Kernel, /, x: Tensor, *args: Any, **kwargs: Any) -> Result:
        if "other" in kwargs:
            args = (kwargs.pop("other"), *args)
        return dispatch(op, func, (x, *args), kwargs, () if x.device == "CPU" else (0,))

    return adapter


for _table, _make in ((_ANY_ARGUMENTS, _any_arguments), (_TWO_OPERANDS, _two_operands)):
    for _op, _primitives in _rows(_table):
        ADAPTERS.serve(*_primitives, *(f"Deprecated{name}" for name in _primitives))(_make(_op))
for _op, _primitives in _rows(_IN_PLACE):
    ADAPTERS.serve(*(f"Inplace{name}" for name in _primitives))(_in_place(_op))


@ADAPTERS.serve("DivMod", "DivMods")
def _adapt_div_mod(func: Kernel, input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Result:
    if all(mode is None for mode in (*args, *kwargs.values())):
        return pointwise.div(input, other)
    return dispatch(pointwise.floor_divide, func, (input, other, *args), kwargs)


@ADAPTERS.serve("AddN")
def _adapt_addn(_: Kernel, x: Sequence[Tensor]) -> Result:
    return pointwise.addn(list(x)) if isinstance(x, (list, tuple)) else NotImplemented


@ADAPTERS.local(pointwise.bias_add)
def _bias_add(x: Tensor, bias: Tensor) -> Tensor:
    """BiasAdd's own backward rejects a shard whose last dim is 1."""
    return ops.add(x, bias if x.ndim == 2 else ops.reshape(bias, (-1, *[1] * (x.ndim - 2))))


@ADAPTERS.serve("BiasAdd")
def _adapt_bias_add(func: Kernel, input_x: Tensor, bias: Tensor, data_format: int | str = 0) -> Result:
    is_last = data_format in (1, "NHWC")
    if input_x.ndim < 2 or bias.shape != (input_x.shape[-1 if is_last else 1],):
        raise ArgumentError(f"BiasAdd needs a bias for each channel of {input_x.shape}, but got {bias.shape}.")
    if bias.dtype != input_x.dtype:  # an error, except in a Cell of mixed precision, where every kernel casts
        call_cache.exempt()
        func(FRAMEWORK.full((1, 1), 0, first_shard(input_x)), FRAMEWORK.full((1,), 0, first_shard(bias)), 0)
    return pointwise.add(input_x, bias) if is_last else pointwise.bias_add(input_x, bias)


@ADAPTERS.serve("Select")
def _adapt_where(func: Kernel, condition: Tensor, input: Tensor, other: Tensor) -> Result:
    return dispatch(pointwise.where, func, (condition, input, other), {})


@ADAPTERS.serve("DeprecatedSelect")
def _adapt_select(_: Kernel, input: Tensor, condition: Tensor, y: Tensor) -> Result:
    return ops.select(condition, input, y) if isinstance(y, Tensor) and y.dtype == input.dtype else NotImplemented


@ADAPTERS.local(pointwise.masked_fill)
def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        return FRAMEWORK.keep(ops.logical_not(mask), x, value)
    return mint.where(mask, ops.cast(value, x.dtype), x)


@ADAPTERS.serve("MaskedFill", "MaskedFillScalar", "InplaceMaskedFillScalar", "InplaceMaskedFillTensor")
def _adapt_masked_fill(func: Function, input: Tensor, mask: Tensor, value: Tensor | float) -> Result:
    return dispatch(pointwise.masked_fill, func, (input, mask, value), {}, (0,) if "Inplace" in func.name else ())


@ADAPTERS.serve("EqualExt")
def _adapt_equal(_: Kernel, input: Tensor, other: Tensor) -> Result:
    return pointwise.eq(input, other).all() if input.shape == other.shape else Tensor(False)


@ADAPTERS.serve("DeprecatedAllclose")
def _adapt_allclose(_: Kernel, input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    return bool(mint.isclose(input, other, *args, **kwargs).all())


ADAPTERS.forward(pointwise.prelu, "x, weight", "PReLU")


# Copies, aliases and casts

ADAPTERS.forward(pointwise.clone, "input", "Clone", "Identity", "TensorMove")
ADAPTERS.serve("typeof")(lambda func, x: func(tree.map_leaves(first_shard, x, is_dtensor)))  # also of a tuple
ADAPTERS.forward(pointwise.detach, "input", "StopGradient")
ADAPTERS.serve("Real", "RealView")(lambda func, input: dispatch(pointwise.real, func, (input,), {}))
ADAPTERS.serve("Imag", "ImagView")(lambda func, input: dispatch(pointwise.imag, func, (input,), {}))


@ADAPTERS.local(pointwise.cast)
def _cast(x: Tensor, dtype: DType, device: str | None = None) -> Tensor:
    result = ops.cast(x, NATIVE_DTYPES[dtype])
    for observer in FRAMEWORK.cast_observers:
        observer.note_cast(x, result)
    return result if device in (None, result.device) else result.to(device)


def _probe(x: Tensor) -> Tensor:
    """A plain tensor of one element, on which a call shows its errors and its result's type and device."""
    return FRAMEWORK.full((1,), 0, x.shards[0]) if isinstance(x, DTensor) else x


@ADAPTERS.serve("Cast", "ToDtype", "ToDevice", "ToOther", "TypeAs")
def _adapt_conversion(func: Kernel, x: Tensor, /, *args: Any, **kwargs: Any) -> Result:
    with unrecorded() if under_way and isinstance(x, DTensor) else contextlib.nullcontext():
        probe = _probe(x)
        wanted = func(probe, *map(_probe, args), **{name: _probe(value) for name, value in kwargs.items()})
        if not isinstance(x, DTensor):
            return wanted
        if FRAMEWORK.shares_memory(wanted, probe):
            return x
    device = None if wanted.device == probe.device else wanted.device  # in a dry run the probe alone has values
    return dispatch(pointwise.cast, _cast, (x, FRAMEWORK.dtype(wanted), device), {})
