"""The FLOPs and the memory traffic of PyTorch's kernels, from shapes alone."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.base.ledger import Work

Args = Sequence[Any]

_NO_KERNEL = re.compile("empty|^(_local_scalar_dense|_unsafe_view|is_same_size|record_stream|sym_.*)$")
_READS_NOTHING = re.compile("_like$|^new_")
_OVERWRITES = re.compile("^(copy|fill|zero|normal|uniform|bernoulli|random|exponential|_foreach_(copy|zero))_$")
_GATHERS = re.compile("^(embedding|index|index_select|gather|take|_unsafe_index|nll_loss(2d)?_forward)$")
_SCATTERS = re.compile("^_?(index_(add|put|put_impl|copy|reduce)|scatter(_add|_reduce)?|put)_$")
_SHAPED_BY_SECOND = re.compile("^nll_loss(2d)?_backward$")


def work_of(name: str, args: Args, operands: list[Tensor], results: list[Tensor], is_view: bool) -> Work | None:
    """That of the operator `name`, unless it runs no kernel. `results` has the operands that it writes, too."""
    if is_view or _NO_KERNEL.search(name):
        return None
    read, written = list(map(_bytes, operands)), sum(map(_bytes, results))
    if _READS_NOTHING.search(name):
        read = []
    elif _OVERWRITES.search(name):
        read = read[len(results) :]
    elif _GATHERS.search(name):
        read[0] = written
    elif _SCATTERS.search(name):
        read[0] = written = read[-1]
    elif _SHAPED_BY_SECOND.search(name):
        read[1] = 0
    elif name.startswith("_embedding_bag") and "backward" not in name:
        read[0] = operands[1].numel() * operands[0].shape[1] * operands[0].itemsize
    formula = _FLOPS.get(name.removesuffix("_"))
    return Work(formula(args, results) if formula else 0, sum(read) + written, 1)


def _bytes(x: Tensor) -> int:
    """A broadcast dim is read once."""
    elements = math.prod(size for size, stride in zip(x.shape, x.stride()) if stride or not size)
    return int(elements * x.dtype.itemsize)


def _product(left: Tensor, right: Tensor) -> int:
    return int(2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1))


def _convolution(x: Tensor, weight: Tensor, result: Tensor, is_transposed: bool) -> int:
    return int(2 * (x if is_transposed else result).numel() * math.prod(weight.shape[1:]))


def _attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, by_key: int, by_value: int) -> int:
    """With so many products of each depth. A causal kernel skips the scores that no query sees."""
    queries, keys = query.shape[-2], key.shape[-2]
    side = min(queries, keys)
    scores = side * (side + 1) // 2 + (queries - side) * keys if is_causal else queries * keys
    return int(2 * math.prod(query.shape[:-2]) * scores * (by_key * key.shape[-1] + by_value * value.shape[-1]))


def _recurrence(args: Args) -> int:
    x, of_input, of_state = args[:3]
    return int(2 * math.prod(x.shape[:-1]) * (of_input.numel() + of_state.numel()))


_FLOPS: dict[str, Callable[[Args, list[Tensor]], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), lambda a, _: _product(*a[:2])),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), lambda a, _: _product(*a[1:3])),
    "_grouped_mm": lambda a, _: _product(a[0], a[1]) // (len(a[0]) if a[0].ndim > a[1].ndim else 1),
    "convolution": lambda a, results: _convolution(a[0], a[1], results[0], a[6]),
    "convolution_backward": lambda a, _: sum(a[10][:2]) * _convolution(a[1], a[2], a[0], a[7]),
    "_scaled_dot_product_flash_attention_for_cpu": lambda a, _: _attention(a[0], a[1], a[2], any(a[4:5]), 1, 1),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda a, _: _attention(a[1], a[2], a[3], a[7], 3, 2),
    "mkldnn_rnn_layer": lambda a, _: _recurrence(a),
    "mkldnn_rnn_layer_backward": lambda a, _: 2 * _recurrence(a),
}
