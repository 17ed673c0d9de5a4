"""What one call of a compiled function starts from, and the key under which its recording is kept."""

import zlib
from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from hyper_parallel.capture.frontend import Frontend
from hyper_parallel.capture.snapshot import Snapshot
from hyper_parallel.capture.state import BUFFERS, Arguments, Path, Walk, spelled


class Signature:
    """A long list of values that is hashed once, with the path of each."""

    def __init__(self, items: list[Hashable], paths: Sequence[Path]) -> None:
        self.items, self.paths, self._hash = items, paths, hash(tuple(items))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and self.items == other.items

    def difference(self, old: "Signature") -> str | None:
        """The first thing that has changed since `old`, in words."""
        for path, new, before in zip_longest(self.paths, self.items, old.items):
            if new != before:
                return f"{spelled(path) or 'its state'} changed from {_shown(before)} to {_shown(new)}"
        return None


def _shown(item: Any) -> str:
    parts = item if isinstance(item, tuple) else (item,)
    if isinstance(parts[0], type) and issubclass(parts[0], (list, tuple, dict, set)):
        return f"a {parts[0].__name__} of {parts[1] // (1 + issubclass(parts[0], dict))} items"
    if isinstance(parts[0], type) and issubclass(parts[0], BUFFERS):
        dtype, shape, content = parts[1]
        return f"an array of {dtype}{list(shape)} with checksum {zlib.crc32(repr(content).encode()):08x}"
    return " ".join(str(part) for part in parts if not isinstance(part, type) or len(parts) == 1)[:120]


def signature_of(walk: Walk, descriptions: list[Hashable]) -> Signature:
    return Signature(walk.signature + descriptions, walk.paths + walk.leaf_paths)


class Inputs(NamedTuple):
    """The objects that a tape can take."""

    frontend: Frontend
    given: Arguments
    state: Snapshot
    carried: Sequence[Any] = ()  # from the tape that this one goes on from

    @property
    def lists(self) -> tuple[Sequence[Any], ...]:
        return self.given.objects, self.state.objects, self.carried

    def place_of(self, value: object) -> tuple[int, int] | None:
        """Where in `lists` an object of the arguments or the state is."""
        place = self.given.places.get(id(value))
        if place is not None:
            return 0, place
        place = self.state.places.get(id(value))
        return None if place is None else (1, place)

    def outline(self, result: object) -> tuple[tuple[Hashable, ...], list[Any]]:
        """All about the result of a call-out but the values of its new tensors, and those tensors."""
        walk = Walk(self.frontend.opaque, self.place_of)
        walk.visit(result)
        return (*walk.signature, *map(self.frontend.describe, walk.leaves)), walk.leaves
