"""Access to the parts of a `torch.nn.Module`."""

from typing import Any

from hyper_parallel.base.framework import Array
from hyper_parallel.base.modules import Modules, Slot


class TorchModules(Modules):
    def children(self, module: Any) -> dict[str, Any]:
        return dict(module._modules)

    def parameters(self, module: Any) -> dict[str, Array]:
        return dict(module._parameters)

    def buffers(self, module: Any) -> dict[str, Array]:
        return dict(module._buffers)

    def replace(self, slot: Slot, tensor: Array) -> None:
        setattr(slot.module, slot.attribute, tensor)


MODULES = TorchModules()
