"""The styles that plans for `transformers` need beyond column, row and vocabulary."""

import functools
from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor, nn

from hyper_parallel.base.tree import Tree
from hyper_parallel.layout import Axis, Blocked, DeviceMesh, Factor, Split, WrittenEntry, count, entry_of
from hyper_parallel.tensor import Operand, Why, is_dtensor, moved, replicated
from hyper_parallel.training.plans.styles import ColumnParallel, Entries, MatrixStyle, RowParallel, Setup, Style


@dataclass(frozen=True)
class SplitSequence(Style):
    """Splits the tokens that enter a model along their sequence. Their rows stay as they are split."""

    axis: str | tuple[str, ...]

    def entries(self, path: str, module: nn.Module, parameters: dict[str, Tensor], mesh: DeviceMesh) -> Entries:
        return {}

    def setups(self, path: str, mesh: DeviceMesh) -> list[Setup]:
        return [_SequenceHook(mesh, mesh.axes_named(self.axis), path).install]


@dataclass(frozen=True)
class _SequenceHook:
    mesh: DeviceMesh
    axes: tuple[Axis, ...]
    path: str

    def install(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, model: nn.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        named = {name: self._split(kwargs[name]) for name in ("input_ids", "inputs_embeds") if name in kwargs}
        return (*map(self._split, args[:1]), *args[1:]), kwargs | named

    def _split(self, tokens: Operand | None) -> Operand | None:
        """A single token, as in decoding, goes to all ranks, so that each can attend to its part of the cache."""
        if not isinstance(tokens, Tensor) or tokens.ndim < 2:
            return tokens
        tokens = tokens if is_dtensor(tokens) else replicated(tokens, self.mesh, self.path)
        if set(self.axes) <= set(tokens.layout.splits[1].axes) and tokens.shape[1] > 1:
            return tokens
        layout = tokens.layout.without(self.axes)
        if tokens.shape[1] > 1:
            layout = layout.with_dims({1: layout.splits[1].subdivided(self.axes)})
        return moved(tokens, layout, Why(self.path, "the plan splits the sequence", asked=True))


class GatheredColumns(ColumnParallel):
    """Splits a layer's output features, and gathers its result, for code that needs all of them."""

    def setups(self, path: str, mesh: DeviceMesh) -> list[Setup]:
        return [functools.partial(_gather_results, mesh.axes_named(self.axis), path)]


def _gather_results(axes: tuple[Axis, ...], path: str, layer: nn.Module) -> None:
    layer.register_forward_hook(functools.partial(_gathered, axes, path))


def _gathered(axes: tuple[Axis, ...], path: str, layer: nn.Module, args: Tree, result: Operand) -> Tensor:
    if not is_dtensor(result):
        return result
    return moved(result, result.layout.without(axes), Why(path, "the plan gathers this layer's result", asked=True))


@dataclass(frozen=True)
class _GroupedHeads(MatrixStyle):
    """Splits attention whose `heads` share fewer `key_heads`. Each rank gets whole heads, and the keys that they use.

    With enough key heads, each stays with its queries. With fewer than ranks, the queries are still spread over all
    ranks, and a key head is copied to those that need it: to its own group of ranks if they divide evenly, else to all.
    """

    _: KW_ONLY
    heads: int
    key_heads: int
    groups: int = field(default=1, init=False, repr=False)
    unit: int = field(default=1, init=False, repr=False)

    def _entry(self, size: int, mesh: DeviceMesh) -> WrittenEntry:
        axes = mesh.axes_named(self.axis)
        if count(axes) <= self.key_heads:
            return Blocked(self.axis, unit=size // self.key_heads)
        if self.key_heads == 1 or len(axes) > 1 or count(axes) % self.key_heads:
            return self._with_whole_keys(size)
        across, within = axes[0].divided(self.key_heads)
        keys = Split.chunked(self.key_heads, [across]).factors
        return entry_of(Split.of([*keys, *self._for_one_key(size // self.key_heads, within)]))

    def _with_whole_keys(self, size: int) -> WrittenEntry:
        return Blocked(self.axis, unit=size // self.heads)

    def _for_one_key(self, size: int, ranks: Axis) -> tuple[Factor, ...]:
        queries = self.heads // self.key_heads
        return Split.chunked(queries, [ranks]).factors + Split.whole(size // queries).factors


class QueryHeads(_GroupedHeads, ColumnParallel):
    """Splits the outputs of a projection that has a part for each query head."""


class OutputHeads(_GroupedHeads, RowParallel):
    """Splits the inputs of the projection that follows attention."""


class KeyHeads(_GroupedHeads, ColumnParallel):
    """Splits the outputs of a projection to keys or values."""

    def _with_whole_keys(self, size: int) -> WrittenEntry:
        return None

    def _for_one_key(self, size: int, ranks: Axis) -> tuple[Factor, ...]:
        return Split.whole(size).factors
