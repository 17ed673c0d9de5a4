"""Tells the threads on which a device runs a backward pass who started it."""

from typing import Any

import torch

from hyper_parallel.base import Kernel
from hyper_parallel.base.callers import Caller, running_passes
from hyper_parallel.frameworks.torch import private


def _run_for_caller(run: Kernel, *args: Any, **kwargs: Any) -> Any:
    if torch.accelerator.current_accelerator() is None:  # so the pass stays on this thread
        return run(*args, **kwargs)
    with private.handing_to_autograd(Caller.here()):
        running_passes.append(private.handed_to_autograd)
        try:
            return run(*args, **kwargs)
        finally:
            running_passes.pop()


def follow_backward_threads() -> None:
    private.intercept_backward(_run_for_caller)
