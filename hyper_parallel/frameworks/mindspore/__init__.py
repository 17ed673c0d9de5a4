"""MindSpore support, in PyNative mode."""

from hyper_parallel.base import import_all
from hyper_parallel.frameworks.mindspore import (
    adafactor,
    compiled,
    loops,
    missed_calls,
    operators,
    parameter,
    runtime,
    stale_parameters,
    sync_batch_norm,
)
from hyper_parallel.frameworks.mindspore.autograd import backward_hooks, clipping, custom_backward, gradients
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK

for _module in (runtime, missed_calls, parameter, compiled, gradients, custom_backward, clipping, stale_parameters):
    _module.install()
backward_hooks.install()
loops.install()
import_all(f"{__name__}.adapters")
operators.install()
sync_batch_norm.install()
adafactor.install()

__all__ = ["FRAMEWORK"]
