"""The FLOPs and the memory traffic of MindSpore's kernels, from shapes alone."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mindspore.ops import Primitive

from hyper_parallel.base import Array
from hyper_parallel.base.ledger import Work

Args = Sequence[Any]

_NO_KERNEL = re.compile("Empty|^(Shape|TensorShape|Size|Rank|DType|Depend|Load|Identity)$")
_READS_NOTHING = re.compile("Like|^New|^Inplace(Fill|Zero|Normal|Uniform|Random)")
_GATHERS = re.compile(
    "^(Gather|GatherD|GatherNd|Embedding|EmbeddingLookup|Index|IndexSelect|StridedSlice|__getitem__)$"
)
_PASSES_GRADIENT = re.compile("^(Add|AddExt|AddScalar|BiasAdd|Identity|__[ir]?add__|add)$")


def work_of(name: str, args: Args, operands: list[Array], results: list[Array]) -> Work:
    """That of a primitive which is no view. `results` has the operands that it writes, too."""
    no_kernel, reads_nothing, gathers, formula = _traits(name)
    if no_kernel:
        return Work()
    read, written = [] if reads_nothing else list(map(_bytes, operands)), sum(map(_bytes, results))
    if gathers:
        read[read.index(max(read)) if name == "Embedding" else 0] = written
    attrs: Mapping[str, Any] = {}
    if args and isinstance(args[0], Primitive):
        attrs, args = args[0].attrs, args[2]
    return Work(formula(args, attrs, operands, results) if formula else 0, sum(read) + written, 1)


def backward_work(name: str, forward: Work, tracked: int) -> Work:
    """An estimate for a call with so many operands that need gradients, each of which costs about what the call did."""
    if _PASSES_GRADIENT.search(name):
        return Work()
    if "Attention" in name:
        return forward.times(2.5)
    return Work(forward.flops * min(tracked, 2), forward.traffic * max(min(tracked, 2), 1.5), forward.kernels * tracked)


def _bytes(x: Array) -> int:
    return int(x.size * x.itemsize)


def _product(left: Array, result: Array, is_transposed: bool = False) -> int:
    return int(2 * result.size * left.shape[-2 if is_transposed else -1])


def _grouped(xs: Sequence[Array], results: list[Array]) -> int:
    return sum(2 * result.size * x.shape[-1] for x, result in zip(xs, results))


def _convolution(images: Array, weight: Array) -> int:
    """`images` have the channels of the weight's first dim."""
    return int(2 * images.size * math.prod(weight.shape[1:]))


def _attention(query: Array, key: Array, layout: int, mode: int, ends: Args | None = None) -> int:
    """The layouts BSH, BNSD, SBH, BSND and TND go by number. Sparse modes 2 and 3 are causal."""
    keys = key.shape[(1, 2, 0, 1, 0)[layout] if layout < 5 else 1] // (len(ends) if ends is not None else 1)
    return int(query.size * keys * (2 if mode in (2, 3) else 4))


Formula = Callable[[Args, Mapping[str, Any], list[Array], list[Array]], int]
"""Takes the arguments, a legacy primitive's settings, the operands and the results."""

_FLOPS: dict[str, Formula] = {
    "MatMul|BatchMatMul": lambda a, attrs, x, y: _product(x[0], y[0], attrs.get("transpose_a", any(a[2:3]))),
    "MatMulExt|BatchMatMulExt|Mm|Mv|Dot|Dense|Linear": lambda a, _, x, y: _product(x[0], y[0]),
    "(Inplace)?Addmm|Baddbmm|Addmv": lambda a, _, x, y: _product(x[1], y[0]),
    "GroupedMatmul(V.)?": lambda a, _, x, y: _grouped(a[0], y),
    "Conv[123]D(Ext|Padding)?|Convolution(Str)?": lambda a, _, x, y: _convolution(y[0], x[1]),
    "Conv[23]DTranspose|Conv2DBackpropInput|ConvTranspose2D": lambda a, _, x, y: _convolution(x[0], x[1]),
    "FlashAttentionScore": lambda a, *_: _attention(a[0], a[1], a[-2], a[-1], a[9]),
    "PromptFlashAttention": lambda a, *_: _attention(a[0], a[1], a[-4], a[-2]),
}


@functools.cache
def _traits(name: str) -> tuple[object, object, object, Formula | None]:
    formula = next((formula for names, formula in _FLOPS.items() if re.fullmatch(names, name)), None)
    return _NO_KERNEL.search(name), _READS_NOTHING.search(name), _GATHERS.search(name), formula
