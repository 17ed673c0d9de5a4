"""`hp.local_batch`. Ranks describe their parts in one exchange, and then all reach the same layouts or error."""

import base64
import itertools
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import Array, DType, LayoutError, dtype_named, framework_named, framework_of, tree
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.base.tree import JsonObject, Leaf, Path, Tree
from hyper_parallel.layout import Axis, DeviceMesh, Layout, Split, count, current_rank, names
from hyper_parallel.tensor import DTensor, hosted, outside_mesh
from hyper_parallel.tensor.metadata import Metadata, stand_in
from hyper_parallel.training.data import leaves
from hyper_parallel.training.data.exchange import has_peers, together
from hyper_parallel.training.data.leaves import is_sequence, is_tensor, name_of
from hyper_parallel.transport.checking import by_rank
from hyper_parallel.transport.errors import CollectiveError

Axes = str | int | Sequence[str | int]
"""One mesh axis or several, major first."""

Pad = Mapping[Hashable, complex] | complex | None


@recorded(Kind.CALL_OUT)
def local_batch(tree: Tree, mesh: DeviceMesh, axis: Axes, *, pad: Pad = None) -> Tree:
    """The batch that all ranks' own rows make up, as DTensors split along dim 0 over `axis`. No row moves.

    All ranks of the mesh call this together. Ranks that differ only on other axes must pass the same rows.

    Args:
        tree: this rank's rows in any container, or None if it has none. A simulation passes a list with a tree for
            each coordinate of `axis`.
        pad: the value to append where other dims differ between ranks, by key or dotted path, or one for all tensors.
    """
    op, axes = "hp.local_batch", mesh.axes_named(axis)
    if not hosted(mesh):
        raise outside_mesh(op, mesh)
    if not isinstance(pad, (Mapping, int, float, complex, np.number, type(None))):
        raise TypeError(f'pad is {pad!r}. Give a value for each key, as in pad={{"labels": -100}}, or one number.')
    if current_rank() is not None:
        parts = {mesh.part(axes): tree}
    elif isinstance(tree, list) and len(tree) == count(axes):
        parts = dict(enumerate(tree))
    elif count(axes) == 1:
        parts = {0: tree}
    else:
        given = f"a list of {len(tree)}" if isinstance(tree, list) else f"a {type(tree).__name__}"
        raise LayoutError(
            f"This process simulates all ranks of {mesh}, but {op} got {given}. Pass a list with a batch for each of "
            f"the {count(axes)} coordinates of {'+'.join(names(axes))}."
        )
    return Join(mesh, axes, op, pad).of(parts)


class _Entry(NamedTuple):
    """One rank's leaf, in values that JSON can carry."""

    kind: str  # a tensor's framework and element type, or else "sequence" or "value"
    text: str = ""  # its content, if that has to be compared
    shape: Sequence[int] = ()
    tracked: bool = False
    items: str = ""  # of a sequence, pickled

    @property
    def is_tensor(self) -> bool:
        return self.kind not in ("sequence", "value")

    @property
    def rows(self) -> int | None:
        return self.shape[0] if self.shape else None


class _Lent(NamedTuple):
    """What a rank without a batch needs of another's tensor: the type, and the value if it is 0-d."""

    framework: str
    dtype: DType
    values: np.ndarray

    @classmethod
    def of(cls, x: Array) -> "_Lent":
        xp = framework_of(x)
        return cls(xp.name, xp.dtype(x), xp.to_numpy(xp.read(x, (slice(0, 0),)) if len(x.shape) else x))

    def tensor(self) -> Array:
        return framework_named(self.framework).from_numpy(self.values, dtype=self.dtype)


class Join:
    """The joining of one batch from its parts, of which there is one for each coordinate over `axes`."""

    def __init__(self, mesh: DeviceMesh, axes: tuple[Axis, ...], op: str, pad: Pad = None) -> None:
        self._mesh, self._axes, self._op, self._pad = mesh, axes, op, pad
        self._firsts = mesh.group(axes, mesh.rank_list[0])  # a rank for each part

    def is_leaf(self, value: Tree) -> bool:
        return leaves.is_leaf(value)

    def holds_rows(self, sequences: Mapping[int, _Entry], values: Iterable[Leaf]) -> bool:
        """Whether sequences have an item for each row. A tuple of numbers is taken for a size instead."""
        if any(isinstance(each, tuple) and each and isinstance(each[0], (int, float)) for each in values):
            return False
        tensors = [entries for entries in self._entries.values() if any(each.is_tensor for each in entries.values())]
        lengths = [{part: entry.rows for part, entry in entries.items()} for entries in (sequences, *tensors)]
        return not tensors or lengths[0] in lengths[1:]

    def ragged_remedy(self, name: str) -> str:
        return (
            f"Name the value to pad it with, as in pad={{{name!r}: 0}}." if name else "Pass pad= a value to pad with."
        )

    def of(self, parts: Mapping[int, Tree]) -> Tree:
        """`parts` has the tree of each hosted coordinate."""
        described = self._described(parts)
        if not described:
            return None
        self._entries = self._by_leaf(described)
        template = next((batch for batch in parts.values() if batch is not None), None)
        if len(described) < count(self._axes) and has_peers(self._mesh):
            template = self._borrowed(template, self._firsts[min(described)])
        self._leaves = {part: self._by_name(template if batch is None else batch) for part, batch in parts.items()}
        found = tree.leaves_with_paths(template, self.is_leaf)
        joined = {name_of(path): self._joined(path, found[path]) for path in sorted(found, key=name_of)}
        return tree.map_with_paths(lambda path, _: joined[name_of(path)], template, self.is_leaf)

    def _by_name(self, batch: Tree) -> dict[str, Leaf]:
        found = tree.leaves_with_paths(batch, self.is_leaf)
        named = {name_of(path): leaf for path, leaf in found.items()}
        if len(named) < len(found):
            raise LayoutError(f"{self._op}: two of {list(found)} read the same when joined by dots. Rename one.")
        return named

    # What the ranks hold

    def _described(self, parts: Mapping[int, Tree]) -> dict[int, JsonObject]:
        """The entries of each part that is not None."""
        mesh, axes = self._mesh, self._axes
        compare = has_peers(mesh) and count(axes) < mesh.size()

        def entries(part: int) -> JsonObject | None:
            if parts[part] is None:
                return None
            return {name: _entry(leaf, compare) for name, leaf in self._by_name(parts[part]).items()}

        if current_rank() is None:
            return {part: found for part in parts if (found := entries(part)) is not None}
        _, notes = together(mesh, self._op, lambda: (None, [entries(mesh.part(axes)), self._pad_text()]))
        self._check_same("pad", {rank: pad for rank, (_, pad) in notes.items()}, "Pass the same on all ranks.")
        for first in self._firsts if compare else ():
            self._check_replicas({rank: notes[rank][0] for rank in mesh.group(mesh.other_axes(axes), first)})
        return {part: notes[rank][0] for part, rank in enumerate(self._firsts) if notes[rank][0] is not None}

    def _pad_text(self) -> str:
        return str(sorted(map(str, self._pad.items())) if isinstance(self._pad, Mapping) else self._pad)

    def _check_replicas(self, replicas: Mapping[int, JsonObject | None]) -> None:
        for name in sorted({name for entries in replicas.values() for name in entries or ()}):
            texts = {
                rank: _Entry(*(entries or {}).get(name, ["", "missing"])).text for rank, entries in replicas.items()
            }
            if len(set(texts.values())) > 1:
                axes = "+".join(names(self._axes))
                raise CollectiveError(
                    f"{self._op}: ranks at one coordinate of {axes} must hold the same rows, but {_label(name)} "
                    f"differs:\n{by_rank(texts.items())}\nChoose the rows, and seed any random transform, by the "
                    f"rank's coordinate on {axes} (mesh.get_local_rank), not by its global rank."
                )

    def _by_leaf(self, described: Mapping[int, JsonObject]) -> dict[str, dict[int, _Entry]]:
        keys = {self._firsts[part]: sorted(entries) for part, entries in described.items()}
        self._check_same("the set of keys", keys, "Give every rank the same keys, or None for no batch at all.")
        return {name: {part: _Entry(*each[name]) for part, each in described.items()} for name in min(keys.values())}

    def _check_same(self, what: str, values: Mapping[int, object], remedy: str) -> None:
        if len(set(map(str, values.values()))) > 1:
            raise LayoutError(f"{self._op}: {what} differs between ranks:\n{by_rank(values.items())}\n{remedy}")

    def _check_parts(
        self, what: str, entries: Mapping[int, _Entry], aspect: Callable[[_Entry], object], remedy: str
    ) -> None:
        self._check_same(what, {self._firsts[part]: aspect(entry) for part, entry in entries.items()}, remedy)

    def _borrowed(self, own: Tree, lender: int) -> Tree:
        """This rank's tree, or if it has none, that of the rank `lender` without its rows."""

        def offer() -> tuple[None, str | None]:
            if current_rank() != lender:
                return None, None
            return None, _pickled(tree.map_with_paths(lambda _, x: _Lent.of(x), own, is_tensor))

        _, notes = together(self._mesh, self._op, offer)
        if own is not None:
            return own
        return tree.map_with_paths(lambda _, x: x.tensor(), _unpickled(notes[lender]), lambda x: isinstance(x, _Lent))

    # Joining one leaf

    def _joined(self, path: Path, leaf: Leaf) -> Leaf:
        name = name_of(path)
        entries, label = self._entries[name], _label(name)
        filled = {part: entry for part, entry in entries.items() if entry.rows != 0} or entries
        self._check_parts(f"the type of {label}", filled, _type_text, "Convert it to one type on all ranks.")
        first = next(iter(filled.values()))
        if first.is_tensor:
            return self._tensor(name, path, filled)
        if first.kind == "sequence":
            values = [_unpickled(entry.items) for entry in filled.values()]
            if self.holds_rows(entries, values):
                return np.concatenate(values) if isinstance(values[0], np.ndarray) else _chained(values)
        remedy = "Only tensors, and lists with an item for each row, are joined. Make it one, or leave it out."
        self._check_parts(label, entries, lambda entry: entry.text, remedy)
        return leaf

    def _tensor(self, name: str, path: Path, filled: Mapping[int, _Entry]) -> DTensor:
        entries, label, first = self._entries[name], _label(name), next(iter(filled.values()))
        framework, dtype = first.kind.split()
        kind = Metadata(framework_named(framework), dtype_named(dtype), False, ())
        everyone = {part: entries.get(part, _Entry("no tensor")) for part in range(count(self._axes))}
        self._check_parts(f"the number of dims of {label}", filled, lambda each: len(each.shape), "Reshape it.")
        if any(entry.tracked for entry in entries.values()):
            remedy = "All ranks take part in the backward pass: pass an empty tensor that needs a gradient too."
            self._check_parts(f"the type of {label}", everyone, _type_text, remedy)
        if not first.shape:
            remedy = "It has no dim to join along. Give it the shape (1,) to get every rank's value."
            self._check_parts(f"{label}, a 0-d tensor,", entries, lambda entry: entry.text, remedy)
            layout = Layout.replicated(self._mesh, ())
        else:
            widths = np.max([entry.shape for entry in filled.values()], 0).tolist()[1:]
            lengths = [entry.rows or 0 for entry in everyone.values()]
            layout = Layout.of(self._mesh, [Split.sized(lengths, self._axes), *map(Split.whole, widths)])
        fill = self._fill(name, path, filled, kind)
        shards: dict[int, Array] = {}
        for rank in hosted(self._mesh):
            part = self._mesh.part(self._axes, rank)
            if part not in shards:
                shard = self._shard(self._leaves[part][name], kind, layout.local_shape(rank), fill, first.tracked)
                shards[part] = kind.xp.to_device(shard, self._mesh.device_type)
        return DTensor.from_local([shards[self._mesh.part(self._axes, rank)] for rank in hosted(self._mesh)], layout)

    def _fill(self, name: str, path: Path, filled: Mapping[int, _Entry], kind: Metadata) -> complex:
        """The value to pad with, if any part needs one."""
        if len({tuple(entry.shape[1:]) for entry in filled.values() if entry.rows}) < 2:
            return 0
        fill: Any = self._pad
        if isinstance(fill, Mapping):
            fill = next((fill[key] for key in (path, name, *reversed(path)) if key in fill), None)
        if fill is None:
            what = f"the shape of a row of {_label(name)}"
            self._check_parts(what, filled, lambda entry: list(entry.shape[1:]), self.ragged_remedy(name))
        dtype = kind.dtype
        if not dtype.is_inexact and not (dtype.identity("max") <= fill <= dtype.identity("min") and fill == int(fill)):
            raise LayoutError(
                f"{self._op}: {_label(name)} is {dtype}, and cannot be padded with {fill}. Cast it first."
            )
        result: complex = fill
        return result

    @staticmethod
    def _shard(own: Array, kind: Metadata, shape: tuple[int, ...], fill: complex, tracked: bool) -> Array:
        xp = kind.xp
        if shape[:1] == (0,):
            return xp.reshape(own if tracked else stand_in(kind, None, "cpu"), shape)
        shard: Array = xp.adopt(own)
        for dim, size in enumerate(shape):
            if shard.shape[dim] < size:
                missing = (*shard.shape[:dim], size - shard.shape[dim], *shard.shape[dim + 1 :])
                shard = xp.concat([shard, xp.full(missing, fill, shard)], dim)
        return shard


def _entry(leaf: Leaf, compare: bool) -> _Entry:
    if is_tensor(leaf):
        xp, shape = framework_of(leaf), list(leaf.shape)
        text = leaves.text_of(leaf) if compare or not shape else ""
        return _Entry(leaves.type_of(leaf), text, shape, xp.needs_grad(leaf))
    text = leaves.text_of(leaf)
    if len(text) > 80:
        text = f"{text[:60]}... with checksum {zlib.crc32(text.encode()):08x}"
    return _Entry("sequence", text, [len(leaf)], items=_pickled(leaf)) if is_sequence(leaf) else _Entry("value", text)


def _type_text(entry: _Entry) -> str:
    return f"{entry.kind}{' that needs a gradient' if entry.tracked else ''}"


def _label(name: str) -> str:
    return repr(name) if name else "the batch"


def _chained(sequences: Sequence[Sequence[Any]]) -> Sequence[Any]:
    items = itertools.chain.from_iterable(sequences)
    return tuple(items) if isinstance(sequences[0], tuple) else list(items)


def _pickled(value: object) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _unpickled(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
