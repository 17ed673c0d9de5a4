"""Access to the parts of a `mindspore.nn.Cell`."""

from typing import Any

from hyper_parallel.base.framework import Array
from hyper_parallel.base.modules import Modules, Slot


class MindSporeModules(Modules):
    def children(self, module: Any) -> dict[str, Any]:
        return dict(module._cells)

    def parameters(self, module: Any) -> dict[str, Array]:
        return dict(module._params)

    def buffers(self, module: Any) -> dict[str, Array]:
        return dict(module.named_buffers(recurse=False, remove_duplicate=False))

    def replace(self, slot: Slot, tensor: Array) -> None:
        cell = slot.module
        if not slot.is_parameter:
            setattr(cell, slot.attribute, tensor)
            return
        cell.insert_param_to_cell(slot.attribute, tensor, check_name_contain_dot=False)
        # A cell also keeps a ParameterTuple, or a list of parameters, as it was given.
        for name, value in list(vars(cell).items()):
            if isinstance(value, (tuple, list)) and any(item is slot.tensor for item in value):
                vars(cell)[name] = type(value)([tensor if item is slot.tensor else item for item in value])


MODULES = MindSporeModules()
