"""Refuses a sharded model to the tools that would distribute it a second time, and names what to use instead."""

import functools
from types import ModuleType
from typing import Any

from torch import nn

from hyper_parallel.base import LayoutError
from hyper_parallel.base.imports import when_imported
from hyper_parallel.tensor import is_dtensor

_OWN_LOOP = (
    'Use the model as it is, on batches from hp.shard_loader(loader, mesh, "dp"): its gradients are then those of the '
    "whole batch."
)


def _refuse(tool: str, model: object, remedy: str) -> None:
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    sharded = next(filter(is_dtensor, parameters), None)
    if sharded is not None:
        raise LayoutError(f"{tool} cannot take a {type(model).__name__} that is on {sharded.device_mesh}. {remedy}")


def _guard_wrapper(wrapper: type[nn.Module]) -> None:
    native = wrapper.__init__

    @functools.wraps(native)
    def guarded(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _refuse(wrapper.__name__, module, _OWN_LOOP)
        native(self, module, *args, **kwargs)

    wrapper.__init__ = guarded


def _guard_accelerator(module: ModuleType) -> None:
    """An accelerator that takes its process to be alone wraps nothing, and works."""
    native = module.Accelerator.prepare

    @functools.wraps(native)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_type != module.DistributedType.NO:
            for each in args:
                _refuse("accelerator.prepare on several processes", each, f"{_OWN_LOOP} Or use hp.hf.Trainer.")
        return native(self, *args, **kwargs)

    module.Accelerator.prepare = guarded


def _guard_trainer(module: ModuleType) -> None:
    native = module.Trainer.__init__

    @functools.wraps(native)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> None:
        native(self, *args, **kwargs)  # which may be what makes the model
        if not getattr(self, "takes_sharded_models", False):
            remedy = "Use hp.hf.Trainer, which takes the same arguments, or make it the first base of your subclass."
            _refuse(f"transformers' own {type(self).__name__}", self.model, remedy)

    module.Trainer.__init__ = guarded


def guard_wrappers() -> None:
    _guard_wrapper(nn.parallel.DistributedDataParallel)
    _guard_wrapper(nn.DataParallel)
    when_imported("accelerate.accelerator", _guard_accelerator)
    when_imported("transformers.trainer", _guard_trainer)
