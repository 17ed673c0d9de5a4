"""Autocast for ops that run in several steps, and a view of the casts that it makes within a single kernel."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.base import tree
from hyper_parallel.base.modules import CastObserver
from hyper_parallel.dispatch import call_cache
from hyper_parallel.frameworks.torch import private
from hyper_parallel.tensor import DTensor

_HALVES = (torch.float16, torch.bfloat16)


def autocast(x: Tensor | None, on_cpu: bool = False) -> Tensor | None:
    """`x` in float32 where autocast would run the whole op so. It does that for losses alone on the CPU."""
    if isinstance(x, Tensor) and x.dtype in _HALVES:
        call_cache.exempt()
        device = x.device.type
        if (on_cpu or device != "cpu") and torch.is_autocast_enabled(device):
            return x.float()
    return x


def noting_casts(observer: CastObserver) -> contextlib.AbstractContextManager[object]:
    """See `Modules.noting_casts`. Every kernel then passes through Python, so without autocast it does nothing."""
    return _NotingCasts(observer) if private.is_any_autocast_enabled() else contextlib.nullcontext()


def are_kernels_watched() -> bool:
    """Whether a dispatch mode expects to see every kernel. The one that notes casts does not."""
    return any(type(mode) is not _NotingCasts for mode in private.dispatch_modes())


class _NotingCasts(private.DispatchMode):
    """Autograd's graph would not do: the cast of a frozen weight is not in it."""

    def __init__(self, observer: CastObserver) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(
        self,
        func: private.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if types and any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is private.TO_COPY:
            if result.device == args[0].device and kwargs.get("memory_format") in (None, torch.preserve_format):
                self._observer.note_cast(args[0], result)
        elif private.is_mutating(func):
            for written in tree.leaves((args[:1], kwargs.get("out")), torch.is_tensor):
                self._observer.note_write(written)
        return result
