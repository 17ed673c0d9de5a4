"""Replays what a step stores in the objects that it is given or can reach, as in ``self.last = x``.

That is right because the guards cover what those objects held before.
"""

import operator
from collections.abc import Sequence
from types import CellType
from typing import Any, NamedTuple

from hyper_parallel.capture.inputs import Inputs
from hyper_parallel.capture.state import CONTAINERS, Unrecordable, attributes_of, digest, items_of
from hyper_parallel.capture.templates import is_unchanged, refill


class Contents(NamedTuple):
    """What one object holds, one level deep."""

    owner: Any
    items: Sequence[Any] | None
    attributes: dict[str, Any]

    @classmethod
    def of(cls, owner: Any) -> "Contents":
        return cls(owner, items_of(owner) if isinstance(owner, (*CONTAINERS, CellType)) else None, attributes_of(owner))

    def restore(self) -> None:
        refill(*self)


def store(owner: Any, items: Sequence[Any] | None, attributes: dict[str, Any], removed: list[str]) -> Contents:
    """Change an object, and return what it held. Without `items`, it keeps its own."""
    old = Contents.of(owner)
    refill(owner, items, {name: item for name, item in (old.attributes | attributes).items() if name not in removed})
    return old


class Stores:
    """Finds the changes that a step has made since it was last asked."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, given, state = inputs, inputs.given, inputs.state
        leaves = set(map(id, (*given.leaves, *state.leaves)))
        skipped = leaves | state.places.keys()
        self._given = [Contents.of(each) for each in given.objects if id(each) not in skipped]
        self._state = [Contents.of(each) for each in state.objects if id(each) not in leaves]
        self._has_changed_state = False

    def taken(self) -> list[tuple[Any, ...]]:
        """The arguments of a `store` for each object that has changed."""
        given, state = self._inputs.given, self._inputs.state
        self._has_changed_state |= not state.holds()
        if self._has_changed_state and (name := state.changed_variable()) is not None:
            raise Unrecordable(f"assigns to {name}")
        if any(digest(buffer) != old for buffer, old in (*given.buffers, *state.buffers)):
            raise Unrecordable("writes to a NumPy array")
        stores = []
        for known in (self._given, self._state) if self._has_changed_state else (self._given,):
            for place, old in enumerate(known):
                known[place] = new = Contents.of(old.owner)
                items = None if _are_same(old.items or (), new.items or ()) else new.items
                changed = {
                    name: item
                    for name, item in new.attributes.items()
                    if not is_unchanged(old.attributes.get(name, old), item)
                }
                removed = [name for name in old.attributes if name not in new.attributes]
                if items is not None or changed or removed:
                    stores.append((old.owner, None if items is None else tuple(items), changed, removed))
        return stores


def _are_same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))
