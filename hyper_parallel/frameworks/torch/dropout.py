"""Dropout as one kernel that Inductor writes. It gives the bits that `random.dropout_noise` does, and keeps no mask.

Compiling takes about half a minute, so it is put off until the separate kernels have cost about as much. The kernel is
compiled once for each device and element type, and takes any shape, offset, key and probability.
"""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from hyper_parallel.base import Kernel
from hyper_parallel.dispatch.executor import Decision, run_once
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autocast import are_kernels_watched
from hyper_parallel.frameworks.torch.primitives import with_storage
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK
from hyper_parallel.launch import settings
from hyper_parallel.layout import Layout
from hyper_parallel.ops.creation import random, splitmix
from hyper_parallel.tensor import DTensor, Why, hosted

PATIENCE = 20.0  # estimated seconds in the separate kernels, before compiling
SHORTEST_TIMEOUT = 600.0  # seconds for which the other ranks must be willing to wait for one that compiles
_SECONDS_PER_CALL, _SECONDS_ON_HOST, _SECONDS_ON_DEVICE = 2e-4, 1e-8, 1.5e-10  # the last two for each element
_COLUMNS = 4096  # at most, unless the last dim is longer. Their table then stays in the cache
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Target = tuple[torch.device, torch.dtype]

_kernels: dict[Target, Kernel | None] = {}  # None where compiling has failed
_spent: defaultdict[Target, float] = defaultdict(float)


def _formula(x: Tensor, rows: Tensor, columns: Tensor, limit: Tensor, kept: Tensor, dropped: Tensor) -> tuple[Tensor]:
    """All numbers come as tensors, so that none is compiled in, and no product with zero is simplified."""
    return (x * torch.where(splitmix.mixed(rows[:, None] + columns) <= limit, kept, dropped),)


@functools.lru_cache(64)
def _constants(p: float, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    work = torch.float64 if dtype == torch.float64 else torch.float32
    limit = max(min(splitmix.threshold(1 - p), 2**63) - 1, -(2**63))
    with torch.inference_mode(False):
        kept = torch.full((), random.dropout_scale(p), dtype=work, device=device).to(dtype)
        return torch.full((), limit, dtype=torch.int64, device=device), kept, torch.zeros_like(kept)


class _Mask(NamedTuple):
    """What decides which elements of a shard are dropped."""

    key: int
    p: float
    shape: tuple[int, ...]  # of the whole tensor
    indices: list[np.ndarray]

    def arguments(self, x: Tensor) -> tuple[Tensor, ...]:
        rows, columns = (
            FRAMEWORK.from_numpy(each, x) for each in splitmix.counters(self.key, self.shape, self.indices, _COLUMNS)
        )
        matrix = x.detach().contiguous().view(len(rows), len(columns))
        return matrix, rows, columns, *_constants(self.p, x.device, x.dtype)

    def times(self, x: Tensor) -> Tensor:
        kernel = _kernels.get((x.device, x.dtype))
        if kernel is None or not x.numel() or x.numel() >= 2**31:  # a device's kernel counts in 32 bits
            noise = random.noise_of(self.p, FRAMEWORK.dtype(x))
            return x * random.generator_of(FRAMEWORK).generate(self.key, self.shape, self.indices, noise, x)
        return kernel(*self.arguments(x))[0].view(x.shape).detach()  # a function's view may not be written


class _Masked(torch.autograd.Function):
    """Multiplying by a mask is its own adjoint."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, mask: _Mask, inplace: bool) -> Tensor:
        ctx.mask = mask
        if not inplace:
            return mask.times(x)
        ctx.mark_dirty(x)
        return x.copy_(mask.times(x))

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        return _masked(with_storage(grad), ctx.mask, False), None, None


_masked: Callable[[Tensor, _Mask, bool], Tensor] = private.direct_apply(_Masked)


def fused_dropout(x: Tensor, p: float, inplace: bool) -> DTensor | None:
    """The dropout of `x`, or None where the separate kernels are to run. Ranks need not choose alike."""
    choice = settings.compiling()
    if choice is False or not isinstance(x, DTensor) or not 0 < p <= 1 or not _is_fusable(x):
        return None
    layout, shard = x.spec.layout, x.shards[0]
    target = shard.device, shard.dtype
    if target not in _kernels and (choice or _has_become_worthwhile(target, layout, len(x.shards))):
        _kernels[target] = _compiled(target, warn=bool(choice))
    # Activation checkpointing needs a recomputation to save what the first run did, though the kernel came between.
    if _kernels.get(target) is None and private.saving_hooks() is None:
        return None
    key = random.next_key(FRAMEWORK, layout.mesh)

    def kernel(shard: Tensor) -> Tensor:
        indices = [layout.local_indices(dim) for dim in range(layout.ndim)]
        return _masked(shard, _Mask(key, p, layout.sizes, indices), inplace)

    kernels, writes = [kernel] * len(x.shards), (0,) if inplace else ()
    result: DTensor = run_once(Decision(Why("dropout", ""), layout.mesh, [layout], [layout], kernels, writes), [x], {})
    return result


def _is_fusable(x: DTensor) -> bool:
    """Whether the result is row-major and lies as `x` does, and nothing is watching the separate kernels."""
    is_watched = private.is_transforming() or private.is_in_forward_mode() or are_kernels_watched()
    if is_watched or not hosted(x.device_mesh):
        return False
    is_linear = all(reduction == "sum" for _, reduction in x.spec.layout.pending)
    is_dense = not x.whole_strides and all(shard.is_contiguous() and FRAMEWORK.has_values(shard) for shard in x.shards)
    return is_linear and is_dense and x.shards[0].dtype in _DTYPES


def _has_become_worthwhile(target: Target, layout: Layout, shards: int) -> bool:
    """Every rank counts the first rank's elements, so that all compile in the same call and wait only once."""
    elements = math.prod(layout.local_shape(layout.mesh.rank_list[0]))
    each = _SECONDS_ON_HOST if target[0].type == "cpu" else _SECONDS_ON_DEVICE
    _spent[target] += shards * (_SECONDS_PER_CALL + elements * each)
    return _spent[target] >= PATIENCE and settings.timeout() >= SHORTEST_TIMEOUT


def _compiled(target: Target, warn: bool) -> Kernel | None:
    try:
        return private.on_compiler_thread(_proven_kernel, *target)
    except Exception as error:  # such as a missing compiler, or a device that Inductor does not know
        if warn:
            message = f"Dropout of {target[1]} on {target[0]} runs as separate kernels, since compiling failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def _proven_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """The kernel is called without guards, so it must show that it takes other sizes than it was compiled for."""

    def example(rows: int, columns: int) -> tuple[Tensor, ...]:
        values = torch.linspace(-9, 9, rows * columns).view(rows, columns)
        values[:, 1::7], values[:, 2::7] = torch.inf, -0.0
        mask = _Mask(-(7**22), 0.3, (2**20, 2**20), [np.arange(rows) + 2**19, np.arange(columns) + 5])
        return mask.arguments(values.to(dtype).to(device))

    kernel = private.compile_for_any_size(_formula, example(1031, 773))
    for arguments in (example(1, 1), example(71, 67), example(2, 4099), example(4099, 1)):
        found, expected = (each(*arguments)[0].nan_to_num(nan=99) for each in (kernel, _formula))
        if FRAMEWORK.differs(found, expected):
            raise ArithmeticError("the compiled kernel gives other numbers.")
    return kernel
