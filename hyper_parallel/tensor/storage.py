"""Which tensors alias each other, so that no write is lost and no stale value is read."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, cast

from hyper_parallel.base import LayoutError
from hyper_parallel.base.callsite import called_name

if TYPE_CHECKING:
    from hyper_parallel.tensor.dtensor import DTensor
    from hyper_parallel.tensor.planned import Planned

_MOVED = "had to move data between ranks"


class Storage:
    """What a tensor shares with its views."""

    __slots__ = ("__weakref__", "family", "is_exposed", "members", "planned", "version")

    def __init__(self, planned: "Planned | None" = None) -> None:
        self.version = 0
        self.is_exposed = False  # whether the user has had a shard, and so can write without any counter noticing
        self.planned = planned  # of the model's tensor whose memory this is
        self.family: _Family | None = None
        self.members: list[weakref.ref[DTensor]] | None = None  # kept only for a framework that `unlinks_views`

    def add(self, tensor: "DTensor") -> None:
        tensor._storage = self
        if tensor.spec.xp.unlinks_views:
            members = self.members or []
            if len(members) % 64 == 63:
                members = [each for each in members if each() is not None]
            members.append(weakref.ref(tensor))
            self.members = members

    def others(self, tensor: "DTensor") -> list["DTensor"]:
        """The living `members` but `tensor`."""
        alive = [each() for each in self.members or ()]
        return [each for each in alive if each is not None and each is not tensor and each._storage is self]

    def before_write(self, tensor: "DTensor") -> None:
        """Raise if a write to `tensor` could not reach every alias."""

    def after_write(self) -> None:
        self.version += 1
        if self.family is not None and self.family.copies:
            for copy in list(self.family.copies):
                if not copy.is_writing:
                    copy.expire()


class CopiedStorage(Storage):
    """The storage of a view that had to move data, and so is a copy where one device would have an alias."""

    __slots__ = ("_members", "_origin", "_write_back", "is_writing")
    family: "_Family"

    def __init__(self, base: Storage, op: str, write_back: Callable[[], None] | None, cause: str = _MOVED) -> None:
        super().__init__()
        self.family = base.family = base.family or _Family(base)
        self.family.copies.add(self)
        self._origin, self._write_back, self.is_writing = f"{op}, which {cause}", write_back, False
        self._members: weakref.WeakValueDictionary[int, DTensor] = weakref.WeakValueDictionary()

    def add(self, tensor: "DTensor") -> None:
        super().add(tensor)
        self._members[id(tensor)] = tensor

    def before_write(self, tensor: "DTensor") -> None:
        if self._write_back is None and self.family.origin() is not None:
            raise LayoutError(
                f"This tensor comes from {self._origin}, so a write to it would not reach its base as it does on one "
                "device. Write to the base, or copy this tensor first."
            )

    def after_write(self) -> None:
        self.is_writing = True
        try:
            if self._write_back is None:
                super().after_write()
            else:
                self.version += 1
                self._write_back()  # the write to the base expires every copy that it did not pass through
        finally:
            self.is_writing = False

    def expire(self) -> None:
        self.family.copies.discard(self)
        self._write_back = None
        stale = StaleShards(
            f"This tensor comes from {self._origin}, and its base has been written since, so its values are stale. "
            "Take the view again, or copy it before writing the base."
        )
        for tensor in list(self._members.values()):
            tensor.shards, tensor._memo = cast(list, stale), None


class _Family:
    """A storage and all the copies that stand for views of it."""

    def __init__(self, origin: Storage) -> None:
        self.origin = weakref.ref(origin)
        self.copies: weakref.WeakSet[CopiedStorage] = weakref.WeakSet()


class StaleShards:
    """Takes the place of shards that have expired, so that reading them raises and nothing has to check."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: object) -> NoReturn:
        raise LayoutError(self._message)

    __getitem__ = __iter__ = __len__ = _refuse


def storage_of(tensor: "DTensor") -> Storage:
    storage = tensor._storage
    if storage is None:
        storage = Storage(tensor._planned)
        storage.add(tensor)
    return storage


def find_storage(tensor: "DTensor") -> Storage | None:
    return tensor._storage


def is_copy(tensor: "DTensor") -> bool:
    """Whether `tensor` stands for a view, but has memory of its own."""
    return isinstance(tensor._storage, CopiedStorage)


def are_aliases(a: "DTensor", b: "DTensor") -> bool:
    """Whether a write to the shards of one tensor is known to be a write to those of the other."""
    return a._storage is b._storage is not None


def mark_copy(view: "DTensor", base: "DTensor", op: str, write_back: Callable[[], None] | None = None) -> None:
    """Record that `view` would alias `base` on one device. `write_back` carries writes over; without it they raise.

    `write_back` must not refer to `view` itself, or the cycle would keep the shards alive until a collection.
    """
    CopiedStorage(storage_of(base), called_name(op), write_back).add(view)
