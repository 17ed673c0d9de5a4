"""Keeps autograd from holding on to gathered parameters until the backward pass.

Where it would save a view of one, or of a copy in another type such as autocast makes, it gets a `_SavedView` instead.
That is made again from the second gather.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from hyper_parallel.base import Array, DType, Framework
from hyper_parallel.base.modules import Modules, takes_any_tensors
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.training.fully_shard.bundles import Shards
from hyper_parallel.training.fully_shard.gathering import Gathering, Regathered


class _View(NamedTuple):
    """Where a tensor's elements lie in another's storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the start of the other

    @classmethod
    def of(cls, x: Array, base: Array) -> "_View":
        return cls(tuple(x.shape), tuple(x.stride()), x.storage_offset() - base.storage_offset())


class _Cast(NamedTuple):
    """A copy of a view of a gathered shard, in another type."""

    source: _View
    dtype: DType
    version: Hashable  # of the parameter, when the copy was made


class _Place(NamedTuple):
    """Which gathered shard a storage holds, or holds a cast of."""

    gathering: Gathering
    member: int
    host: int
    cast: _Cast | None = None

    def version(self, is_cast: bool) -> Hashable:
        """That of the parameter's own shard. For a cast, which `.data` cannot reach, such writes count too."""
        gathering = self.gathering
        counted = gathering.xp.version(gathering.shards[self.member][self.host])
        return counted, (is_cast or gathering.is_cast) and gathering.storages[self.member].version


class _SavedView(NamedTuple):
    """Stands for a view of a gathered shard, or of a cast of one."""

    place: _Place
    regathered: Regathered
    version: Hashable
    is_shard: bool  # rather than a view of it
    view: _View


class _Watched(NamedTuple):
    place: _Place
    tensor: Array  # which keeps its address from being used again
    version: int


class Saver:
    """Hooks for autograd that save a `_SavedView` for a gathered shard, and all else as it would be without them."""

    def __init__(self, modules: Modules, xp: Framework) -> None:
        self._modules, self._xp, self._outer = modules, xp, modules.saving_hooks()
        self.takes_any_tensors = takes_any_tensors(self._outer)
        # These three are filled only while the layer runs.
        self._watched: dict[int, _Watched] = {}  # by the address of the storage
        self._shards: dict[_Place, Array] = {}
        self._cast_parameters: set[int] = set()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        try:
            with self._modules.saving((self._pack, self._unpack)), self._modules.noting_casts(self):
                yield
        finally:
            self._watched, self._shards, self._cast_parameters = {}, {}, set()

    def watch(self, gathering: Gathering, gathered: Shards) -> None:
        if gathering.is_cast:
            self._cast_parameters.update(id(slot.tensor) for slot in gathering.slots)
        for member, shards in enumerate(gathered):
            for host, shard in enumerate(shards):
                if all(shard.shape) and shard.is_contiguous():
                    place = _Place(gathering, member, host)
                    self._shards[place] = shard
                    self._watch(place, shard)

    def _watch(self, place: _Place, x: Array) -> None:
        self._watched[x.untyped_storage().data_ptr()] = _Watched(place, x, self._xp.version(x))

    def _find(self, x: Array) -> _Watched | None:
        """What `x` is a view of."""
        is_plain = not is_dtensor(x) and self._xp.is_dense(x)
        found = self._watched.get(x.untyped_storage().data_ptr()) if is_plain and all(x.shape) else None
        return found if found is not None and x.dtype == found.tensor.dtype else None

    def note_cast(self, source: Array, result: Array) -> None:
        found = self._find(source)
        if found is not None and found.place.cast is None and source.dtype != result.dtype:
            cast = _Cast(_View.of(source, found.tensor), self._xp.dtype(result), found.place.version(True))
            self._watch(found.place._replace(cast=cast), result)

    def note_write(self, x: Array) -> None:
        found = self._find(x)
        if found is not None and found.place.cast is not None:
            del self._watched[x.untyped_storage().data_ptr()]

    def _pack(self, x: Array) -> _SavedView | tuple[Array, int | None]:
        if (found := self._find(x)) is not None:
            place, base, version = found
            regathered, view = place.gathering.regathered(), _View.of(x, base)
            if place.cast is None:
                return _SavedView(place, regathered, place.version(False), x is base, view)
            if place.cast.version == place.version(True) and version == self._xp.version(x):
                return _SavedView(place, regathered, place.cast.version, False, view)
        if id(x) in self._cast_parameters:  # a custom function saves the parameter, which will have its own type back
            x = self._modules.detached(x)
        if self._outer is not None:
            return self._outer[0](x), None
        if is_dtensor(x) or not self._xp.is_dense(x):
            return x, None
        kept = self._modules.detached(x)  # a result that held on to its own node would never be freed
        return kept, self._xp.version(kept)

    def _unpack(self, packed: _SavedView | tuple[Array, int | None]) -> Array:
        if isinstance(packed, _SavedView):
            return self._restored(packed)
        x, version = packed
        if self._outer is not None:
            return self._outer[1](x)
        if version is not None and self._xp.version(x) != version:  # autograd leaves this check to the hooks
            raise _modified(f"A tensor of shape {tuple(x.shape)}")
        return x

    def _restored(self, saved: _SavedView) -> Array:
        gathering, member, host, cast = saved.place
        if saved.place.version(cast is not None) != saved.version or (
            saved.is_shard and gathering.has_new_data(member)
        ):
            raise _modified(f"The parameter {gathering.slots[member].path}")
        held = self._shards.get(_Place(gathering, member, host))  # the layer may take gradients itself
        base = gathering.gathered_again()[member][host] if held is None else self._modules.detached(held)
        if cast is not None:
            base = self._xp.cast(self._viewed(base, cast.source), cast.dtype)
        return self._viewed(base, saved.view)

    def _viewed(self, base: Array, view: _View) -> Array:
        return self._modules.strided(base, view.shape, view.strides, base.storage_offset() + view.offset)


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}, which is needed for the gradient, has been modified by an inplace operation. Change it after the "
        "backward pass, or change a copy."
    )
