"""The user's nested state: the names of its parts, and the shards of its tensors that this process holds."""

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hyper_parallel.base import Array, Framework, framework_of
from hyper_parallel.dispatch import dtype_of
from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor import DTensor, Operand, hosted
from hyper_parallel.training.checkpoint.boxes import Box, box_of, box_size, whole_box
from hyper_parallel.training.checkpoint.errors import CheckpointError
from hyper_parallel.training.checkpoint.tensor_file import Entry

State = Any
"""A tensor, a plain value, an object with a ``state_dict()``, or `CONTAINERS` of these to any depth."""

CONTAINERS = (Mapping, list, tuple)


class HeldByMesh(abc.ABC):
    """An object whose state is plain values that only the ranks of one mesh keep up, as a loader's position is."""

    @property
    @abc.abstractmethod
    def is_first_rank(self) -> bool:
        """Whether this process has the state that is to be saved."""

    @abc.abstractmethod
    def state_dict(self) -> State: ...

    @abc.abstractmethod
    def check_state_dict(self, state: State) -> None:
        """Raise a `CheckpointError` unless ``load_state_dict`` can take `state`."""


def is_stateful(value: object) -> bool:
    """Whether `value` is a model, an optimizer or the like, which stands for its ``state_dict()``."""
    return callable(getattr(value, "state_dict", None))


def children(node: State, name: str) -> Iterator[tuple[Hashable, str, State]]:
    """The key, name and value of each item of a container. A name is the keys from the top, joined by dots."""
    items = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, CONTAINERS) else ()
    for key, value in items:
        yield key, f"{name}.{key}" if name else str(key), value


def walk(node: State, name: str = "") -> Iterator[tuple[str, State]]:
    """`node` and everything in it, by name."""
    yield name, node
    for _, child_name, child in children(node, name):
        yield from walk(child, child_name)


def check_top(state: State) -> None:
    if not isinstance(state, Mapping) and not is_stateful(state):
        raise CheckpointError(f'The state is a {type(state).__name__}. Put it in a dict, as in {{"name": value}}.')


def xp_of(tensor: Operand) -> Framework:
    return tensor.spec.xp if isinstance(tensor, DTensor) else framework_of(tensor)


def entry_of(tensor: Operand) -> Entry:
    return Entry(dtype_of(tensor), tuple(map(int, tensor.shape)))


class Part(NamedTuple):
    rank: int
    box: Box
    shard: Array


def parts_of(tensor: Operand) -> list[Part]:
    """The hosted shards that have elements. A plain tensor is one whole shard."""
    if isinstance(tensor, DTensor):
        layout = tensor.layout
        parts = [Part(rank, box_of(layout, rank), shard) for rank, shard in zip(hosted(layout.mesh), tensor.shards)]
    else:
        parts = [Part(current_transport().rank or 0, whole_box(tensor.shape), tensor)]
    return [part for part in parts if box_size(part.box)]


def check_has_storage(name: str, tensor: Operand) -> None:
    if any(getattr(part.shard, "is_meta", False) is True for part in parts_of(tensor)):
        raise CheckpointError(f"{name!r} is on the meta device. Give it storage first, as hp.shard_module does.")


def local_ties(tensors: Mapping[str, Operand]) -> dict[str, str | None]:
    """For each tensor, the first that is the same memory in this process; None if this process holds none of it."""
    ties: dict[str, str | None] = {}
    first: dict[Hashable, str] = {}
    for name, tensor in tensors.items():
        xp = xp_of(tensor)
        kind = tensor.spec if isinstance(tensor, DTensor) else (xp, entry_of(tensor))
        places = tuple(xp.place_of(part.shard) for part in parts_of(tensor))
        ties[name] = first.setdefault((kind, places), name) if places else None
    return ties


def agreed_ties(rows: Sequence[Mapping[str, str | None]]) -> dict[str, str]:
    """The first name of each tensor that has several, such as a tied embedding, from all processes' `local_ties`."""
    ties: dict[str, str] = {}
    first: dict[tuple[str | None, ...], str] = {}
    for name in rows[0]:
        found = tuple(row.get(name) for row in rows)
        if any(each is not None for each in found) and first.setdefault(found, name) != name:
            ties[name] = first[found]
    return ties
