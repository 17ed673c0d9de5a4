"""Shorthands that stand for the usual plan entries of one layer."""

import abc
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from hyper_parallel.base import Array, LayoutError
from hyper_parallel.base.modules import Module
from hyper_parallel.layout import Blocked, DeviceMesh, WrittenEntry

_WEIGHT_NAMES = ("weight", "embedding_table")

Entries = dict[str, tuple[WrittenEntry, ...]]
"""The layout entries of each of a layer's own parameters that is sharded."""

Setup = Callable[[Module], object]
"""What is done to a layer once it is sharded, and to any that takes its place."""


class Style(abc.ABC):
    """A plan's value for a whole layer."""

    @abc.abstractmethod
    def entries(self, path: str, module: Module, parameters: dict[str, Array], mesh: DeviceMesh) -> Entries: ...

    def setups(self, path: str, mesh: DeviceMesh) -> list[Setup]:
        return []


def output_dim(layer: Module) -> int:
    """Linear layers keep (out, in). Embeddings, and the Conv1D of transformers' GPT-2, keep (in, out)."""
    return 1 if _is_a(layer, "Embedding") or _is_a(layer, "Conv1D") else 0


def _is_a(layer: Module, kind: str) -> bool:
    return any(base.__name__ == kind for base in type(layer).__mro__)


@dataclass(frozen=True)
class MatrixStyle(Style):
    """Shards a layer's matrix over `axis`. `groups` and `unit` are those of `hp.Blocked`."""

    axis: str | tuple[str, ...]
    _: KW_ONLY
    groups: int = 1
    unit: int = 1

    def entries(self, path: str, module: Module, parameters: dict[str, Array], mesh: DeviceMesh) -> Entries:
        name = next((name for name in _WEIGHT_NAMES if parameters.get(name) is not None), None)
        if name is None or len(parameters[name].shape) != 2:
            raise LayoutError(
                f"{self} needs a linear or embedding layer, but {path!r} is a {type(module).__name__} with no weight "
                "matrix of its own. Match the layers inside it, or give layouts for its parameters."
            )
        dim = self._dim(module)
        split = self._entry(parameters[name].shape[dim], mesh)
        entries: Entries = {name: (split, None) if dim == 0 else (None, split)}
        if dim == output_dim(module) and parameters.get("bias") is not None:
            entries["bias"] = (split,)
        return entries

    def _entry(self, size: int, mesh: DeviceMesh) -> WrittenEntry:
        return Blocked(self.axis, self.groups, self.unit)

    @abc.abstractmethod
    def _dim(self, layer: Module) -> int: ...


class ColumnParallel(MatrixStyle):
    """Splits a layer's output features, and its bias with them."""

    def _dim(self, layer: Module) -> int:
        return output_dim(layer)


class RowParallel(MatrixStyle):
    """Splits a layer's input features. Its result is a pending sum, in which the bias counts once."""

    def _dim(self, layer: Module) -> int:
        return 1 - output_dim(layer)


class VocabParallel(MatrixStyle):
    """Splits the vocabulary: the rows of an embedding, or the outputs of the head that may be tied to it."""

    def _dim(self, layer: Module) -> int:
        return 0 if _is_a(layer, "Embedding") else output_dim(layer)
