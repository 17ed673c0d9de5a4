"""What the training layer may ask of a framework's models: `torch.nn.Module` or `mindspore.nn.Cell`."""

import abc
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from hyper_parallel.base.framework import Array

_ROOT_CLASSES = {("torch", "Module"), ("mindspore", "Cell")}


class Slot(NamedTuple):
    """A place where a module keeps a parameter or a buffer. Tied weights have several."""

    path: str
    module: Any
    attribute: str
    tensor: Array
    is_parameter: bool


class Modules(abc.ABC):
    """One framework's model classes. Both spell their forward hooks alike, so those need nothing here."""

    @abc.abstractmethod
    def children(self, module: Any) -> dict[str, Any]: ...

    @abc.abstractmethod
    def parameters(self, module: Any) -> dict[str, Array]:
        """The module's own parameters, without those of its children."""

    @abc.abstractmethod
    def buffers(self, module: Any) -> dict[str, Array]:
        """The module's own buffers."""

    @abc.abstractmethod
    def replace(self, slot: Slot, tensor: Array) -> None: ...

    def walk(self, module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        """The module and all below it, under every path that leads to them."""
        yield path, module
        for name, child in self.children(module).items():
            if child is not None:
                yield from self.walk(child, joined(path, name))

    def slots(self, model: Any) -> list[Slot]:
        return [
            Slot(joined(path, name), module, name, tensor, is_parameter)
            for path, module in self.walk(model)
            for is_parameter, tensors in ((True, self.parameters(module)), (False, self.buffers(module)))
            for name, tensor in tensors.items()
            if tensor is not None
        ]


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_module(value: Any) -> bool:
    return bool(_frameworks_of(value))


def _frameworks_of(value: Any) -> list[str]:
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__]
    return [framework for framework, _ in _ROOT_CLASSES.intersection(bases)]


def modules_of(model: Any) -> Modules:
    if not is_module(model):
        raise TypeError(f"Expected a mindspore.nn.Cell or a torch.nn.Module, but got {type(model).__name__}.")
    modules: Modules = importlib.import_module(f"hyper_parallel.frameworks.{_frameworks_of(model)[0]}.modules").MODULES
    return modules
