"""Products that sum over shared dims. A split of such a dim leaves a pending sum, and any other split passes through.

The data, column, row and 2-D parallel forms are all cases of that one rule.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

from hyper_parallel.base import ArgumentError, Kernel, Layer, tree
from hyper_parallel.dispatch import Call, InferResult, Number, is_spec
from hyper_parallel.layout import Layout, count
from hyper_parallel.ops.rules import FactorOp, Label, Labels, Linearity, Signature, checked_dim, signature_of, trailing

LEAST_POSTPONED = 1 << 25
"""The multiplications in a weight's gradient from which computing it apart hides more time than that takes."""


def contracted(inputs: Sequence[Labels], output: Labels, broadcast: Sequence[Label] = ()) -> Signature:
    """The signature that sums over every label which the output lacks."""
    summed = {label: "sum" for labels in inputs for label in labels if label not in output}
    return Signature(inputs, [output], summed, broadcast=broadcast)


def broadcast_labels(name: str, shape: Sequence[int], labels: Labels, sizes: dict[Label, int]) -> Labels:
    """Labels for a bias or mask of `shape`, which broadcasts to dims with `labels` and never the other way."""
    own = labels[max(len(labels) - len(shape), 0) :]
    if len(own) < len(shape) or any(size not in (1, sizes[label]) for size, label in zip(shape, own)):
        target = tuple(sizes[label] for label in labels)
        raise ArgumentError(f"{name} cannot broadcast shape {tuple(shape)} to {target}. Reshape it to fit.")
    return tuple(label if size == sizes[label] else None for size, label in zip(shape, own))


class Contraction(FactorOp):
    """Either operand may move, so the search also weighs the sum that each choice would leave to be settled."""

    prices_own_sums = True

    def layer_of(self, call: Call) -> Layer | None:
        """The roles of the arguments, if this call can be that of a linear layer."""
        return None

    def _layer_for(self, cache_values: Call) -> Layer | None:
        return None if cache_values.kwargs else self.layer_of(cache_values)

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Call) -> Kernel | None:
        layer, kernel = self._layer_for(cache_values), func
        if layer is not None and _is_column_parallel(layer, cache_values, infer_result[0][0]):
            kernel = cache_values.tensors[0].xp.with_gradients_apart(func, layer)
        return super().get_expand_impl(kernel, infer_result, cache_values) or (None if kernel is func else kernel)


def _is_column_parallel(layer: Layer, call: Call, result: Layout) -> bool:
    """Whether the input's gradient will be summed, and the weight's is large enough to hide some of that."""
    x, weight, bias = layer.operands(call)
    if (
        x.ndim < 2
        or weight.ndim != 2
        or weight.dtype.kind != "f"
        or (bias is not None and bias.shape != result.sizes[-1:])
    ):
        return False
    return count(result.splits[-1].axes) > 1 and math.prod((*x.shape[:-1], *weight.shape)) >= LEAST_POSTPONED


class Product(Contraction):
    """Sums over the dims that its result lacks, which leaves a pending sum where they are split."""

    def __init__(self, op_name: str, pattern: str = "") -> None:
        super().__init__(op_name, pattern, linear_in=(0, 1))

    def signature(self, call: Call) -> Signature:
        signature = signature_of(self.op_name, self.pattern, call.tensors)
        return contracted(signature.inputs, signature.outputs[0], tuple(signature.broadcast))

    def layer_of(self, call: Call) -> Layer | None:
        return Layer(0, 1, None, False) if self is mm else None


class MatMul(Product):
    """``matmul(a, b, transpose_a=False, transpose_b=False)``: batch dims broadcast, and a split k is a pending sum."""

    def signature(self, call: Call) -> Signature:
        a, b = call[:2]
        transpose_a, transpose_b = (*call[2:], False, False)[:2]
        if not (is_spec(a) and is_spec(b) and a.ndim > transpose_a and b.ndim > transpose_b):
            raise ArgumentError(f"{self.op_name} needs two tensors of at least one dim, but got {a!r} and {b!r}.")
        rows, columns = ("m",)[: a.ndim - 1], ("n",)[: b.ndim - 1]
        left, right = (*rows, "k")[:: -1 if transpose_a else 1], ("k", *columns)[:: -1 if transpose_b else 1]
        batch = trailing(max(a.ndim, b.ndim) - 2)
        return contracted([trailing(a.ndim - 2) + left, trailing(b.ndim - 2) + right], batch + rows + columns, batch)

    def layer_of(self, call: Call) -> Layer | None:
        transpose_a, transpose_b = (*call[2:], False, False)[:2]
        return None if transpose_a else Layer(0, 1, None, bool(transpose_b))


class AddedProduct(Contraction):
    """``beta * input + alpha * product(a, b)``: as the product, and only one term of a pending sum counts `input`."""

    pads_empty_shards = True  # PyTorch's addmv does not broadcast `input` when the matrix is empty

    def __init__(self, op_name: str, pattern: str) -> None:
        super().__init__(op_name, pattern, linear_in=(1, 2), addends=(0,))

    def signature(self, call: Call) -> Signature:
        addend, *factors = call.tensors
        product = signature_of(self.op_name, self.pattern, factors)
        [output], sizes = product.outputs, product.label_sizes(self.op_name, factors)
        signature = contracted(product.inputs, output)
        inputs = [broadcast_labels(self.op_name, addend.shape, output, sizes), *product.inputs]
        # An infinite scale would turn the terms of a sum into infinities of both signs.
        scales = tree.leaves((call[3:], call.kwargs), lambda value: isinstance(value, Number))
        finite = all(scale.is_finite for scale in scales)
        return signature._replace(inputs=inputs, reduced=signature.reduced if finite else {})

    def layer_of(self, call: Call) -> Layer | None:
        return Layer(1, 2, 0, False) if self is addmm and len(call) == 3 else None


class Linear(Contraction):
    """``linear(input, weight, bias)``: a split of the input features is a pending sum that counts the bias once."""

    def signature(self, call: Call) -> Signature:
        x, weight, *bias = call.tensors
        pattern = "... k, k -> ..." if weight.ndim == 1 else "... k, n k -> ... n"
        product = signature_of(self.op_name, pattern, [x, weight])
        [output], sizes = product.outputs, product.label_sizes(self.op_name, [x, weight])
        added = [broadcast_labels(self.op_name, each.shape, output, sizes) for each in bias]
        return Signature([*product.inputs, *added], [output], {"k": "sum"})

    def layer_of(self, call: Call) -> Layer | None:
        return Layer(0, 1, 2 if len(call.tensors) > 2 else None, True)


class TensorDot(Product):
    """``tensordot(a, b, (a_dims, b_dims))``: a split of the paired dims is a pending sum, and others pass through."""

    def signature(self, call: Call) -> Signature:
        a, b, paired = call
        a_dims, b_dims = ([checked_dim(self.op_name, dim, x.ndim) for dim in dims] for x, dims in zip((a, b), paired))
        if not len(a_dims) == len(b_dims) == len(set(a_dims)) == len(set(b_dims)):
            raise ArgumentError(f"{self.op_name} needs two lists of distinct dims of one length, but got {[*paired]}.")
        left, right = (
            tuple(dims.index(dim) if dim in dims else (side, dim) for dim in range(x.ndim))
            for side, x, dims in (("a", a, a_dims), ("b", b, b_dims))
        )
        return contracted([left, right], tuple(label for label in left + right if isinstance(label, tuple)))


class Einsum(Contraction):
    """``einsum(equation, *operands)``: a split of a summed label is a pending sum, and a repeated label is whole."""

    def signature(self, call: Call) -> Signature:
        equation, *operands = call
        if not all(map(is_spec, operands)):
            raise ArgumentError(f"{self.op_name} needs tensors after {equation!r}, but got {operands}.")
        inputs, output = einsum_labels(equation, [operand.ndim for operand in operands])
        return contracted(inputs, output, tuple(dict.fromkeys(label for labels in inputs for label in labels)))

    def linearity_of(self, call: Call) -> Linearity:
        return Linearity(linear_in=tuple(range(1, len(call))))


def einsum_labels(equation: str, ndims: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of operands with so many dims, and those of the result."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if terms.count(",") + 1 != len(ndims):
        raise ArgumentError(f"einsum needs a tensor for each term of {equation!r}, but got {len(ndims)}.")
    inputs = list(map(_term_labels, terms.split(","), ndims))
    counts = collections.Counter(label for labels in inputs for label in labels)
    batch = sum(isinstance(label, int) for label in counts)
    if not arrow:
        result = "..." + "".join(sorted(each for each, n in counts.items() if isinstance(each, str) and n == 1))
    output = _term_labels(result, len(result.replace("...", "")) + batch * ("..." in result))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"einsum needs distinct output labels that the inputs have: {equation!r}.")
    return inputs, output


def _term_labels(term: str, ndim: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    letters = before + after
    if not all(map(str.isalpha, letters)) or len(letters) > ndim or (len(letters) < ndim and not ellipsis):
        raise ArgumentError(f"einsum needs a letter for each of {ndim} dims, but got {term!r}.")
    return (*before, *trailing(ndim - len(letters)), *after)


class EinsumView(Einsum):
    """An einsum of one operand that sums nothing, and so is a view: a permutation or a diagonal."""

    returns_view = always_aliases = True


@functools.lru_cache(maxsize=256)
def einsum_for(equation: str) -> Einsum:
    """The op that serves `equation`."""
    term, arrow, result = equation.replace(" ", "").partition("->")
    letters = term.replace("...", "")
    sums = set(term) != set(result) if arrow else len(set(letters)) < len(letters)
    return einsum if sums or "," in term else einsum_view


def paired_dims(dims: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The dims that `tensordot` sums over, from a count or from a dim or list of dims for each operand."""
    if hasattr(dims, "__len__"):
        a_dims, b_dims = (tuple(each) if hasattr(each, "__len__") else (each,) for each in dims)
        return a_dims, b_dims
    if dims < 0:
        raise ArgumentError(f"tensordot cannot sum over {dims} dims. Pass a count of 0 or more.")
    return tuple(range(-dims, 0)), tuple(range(dims))


matmul = MatMul("matmul")
mm = Product("mm", "m k, k n -> m n")
bmm = Product("bmm", "b m k, b k n -> b m n")
mv = Product("mv", "m k, k -> m")
dot = Product("dot", "k, k ->")
outer = Product("outer", "m, n -> m n")
addmm = AddedProduct("addmm", "m k, k n -> m n")
addmv = AddedProduct("addmv", "m k, k -> m")
addr = AddedProduct("addr", "m, n -> m n")
addbmm = AddedProduct("addbmm", "b m k, b k n -> m n")
baddbmm = AddedProduct("baddbmm", "b m k, b k n -> b m n")
linear = Linear("linear", linear_in=(0, 1), addends=(2,))
tensordot = TensorDot("tensordot")
einsum = Einsum("einsum")
einsum_view = EinsumView("einsum_view")
