"""Reordering, repeating and padding in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.frameworks.torch.tensor import ROUTER
from hyper_parallel.ops import padding, reordering, repeating
from hyper_parallel.ops.aliasing import unpacked
from hyper_parallel.tensor.write import assign

ROUTER.local(reordering.flip)(torch.flip)
ROUTER.local(reordering.roll)(torch.roll)
ROUTER.local(reordering.tril)(torch.tril)
ROUTER.local(reordering.triu)(torch.triu)
ROUTER.local(repeating.tile)(torch.tile)
ROUTER.local(repeating.repeat_each)(torch.repeat_interleave)
ROUTER.local(repeating.repeat_by_counts)(torch.repeat_interleave)

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_NATIVE_MODES = {mode: native for native, mode in _MODES.items()}


@ROUTER.local(padding.pad)
def _pad(x: Tensor, widths: padding.Widths, mode: str, value: Any) -> Tensor:
    paddings = [width for pair in reversed(widths) for width in pair]
    if mode == "constant":
        return torch.constant_pad_nd(x, paddings, value)
    batch_dims = 1 if x.ndim == 2 or any(widths[1]) else 2
    return torch.nn.functional.pad(x, paddings[: -2 * batch_dims], _NATIVE_MODES[mode])


@ROUTER.route(torch.flip, Tensor.flip)
def _route_flip(_: Any, input: Tensor, *given: Any, dims: Any = None) -> Any:
    return reordering.flip(input, unpacked(given) if given else dims)


@ROUTER.route(torch.flipud, Tensor.flipud, torch.fliplr, Tensor.fliplr)
def _route_named_flip(func: Any, input: Tensor) -> Any:
    return reordering.flip(input, int(func.__name__ == "fliplr")) if input.ndim else NotImplemented


@ROUTER.route(torch.roll, Tensor.roll)
def _route_roll(_: Any, input: Tensor, shifts: Any, dims: Any = None) -> Any:
    return reordering.roll(input, shifts, dims)


@ROUTER.route(torch.tril, Tensor.tril, Tensor.tril_, torch.triu, Tensor.triu, Tensor.triu_)
def _route_triangle(func: Any, input: Tensor, diagonal: int = 0) -> Any:
    name = func.__name__
    result = reordering.tril(input, diagonal) if name.startswith("tril") else reordering.triu(input, diagonal)
    return assign(input, result, name) if name.endswith("_") else result


@ROUTER.route(torch.tile, Tensor.tile)
def _route_tile(_: Any, input: Tensor, *counts: Any, dims: Any = None) -> Any:
    return repeating.tile(input, unpacked(counts) if counts else dims)


@ROUTER.route(Tensor.repeat)
def _route_repeat(_: Any, input: Tensor, *counts: Any, repeats: Any = None) -> Any:
    return repeating.repeat(input, unpacked(counts) if counts else repeats)


@ROUTER.route(torch.repeat_interleave, Tensor.repeat_interleave)
def _route_repeat_interleave(
    _: Any, input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Any:
    if repeats is None and input.ndim == 1:  # the counts alone, of the numbers from 0 up
        input, repeats = torch.arange(len(input), dtype=input.dtype, device=input.device), input
    result = repeating.repeat_interleave(input, repeats, dim)
    return result if output_size in (None, result.shape[dim or 0]) else NotImplemented


@ROUTER.route(torch.nn.functional.pad, torch._C._nn.pad)
def _route_pad(_: Any, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    padded_dims = len(pad) // 2
    takes_mode = mode in _MODES and not value and 1 <= padded_dims <= 3 and input.ndim - padded_dims in (1, 2)
    if mode != "constant" and not takes_mode:
        return NotImplemented
    return padding.pad_last_dims(input, pad, _MODES[mode], 0 if value is None else value)


@ROUTER.route(torch.constant_pad_nd)
def _route_constant_pad(_: Any, input: Tensor, pad: Any, value: Any = 0) -> Any:
    return padding.pad_last_dims(input, pad, "constant", value)
