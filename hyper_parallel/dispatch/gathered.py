"""Lets a parameter hold a gathered copy of its value for a while, and stay the same object.

Ops then find the copy in its `spec` and `shards`. What concerns the parameter rather than its value, such as its
gradient, its hooks or new data, is done `at_rest`: with its own shards put back for the moment.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from hyper_parallel.base import Array, LayoutError
from hyper_parallel.dispatch.describe import dtype_of, is_tensor
from hyper_parallel.dispatch.fallback import rebind
from hyper_parallel.dispatch.write import assign
from hyper_parallel.tensor import CopiedStorage, DTensor, Storage, TensorSpec, Why, moved_shards, storage_of, wrap

Function = TypeVar("Function", bound=Callable[..., Any])

_REFRESH = Why("fully_shard", "a gathered parameter was written through an alias of its shards", asked=True)


class _Contents(NamedTuple):
    """All that ties a tensor to its memory."""

    shards: list[Array]
    spec: TensorSpec
    storage: Storage | None
    memo: Any = None
    exit: Any = None


def _exchange(tensor: DTensor, contents: _Contents) -> _Contents:
    before = _Contents(tensor.shards, tensor.spec, tensor._storage, tensor._memo, tensor._exit)
    tensor.shards, tensor.spec, tensor._storage, tensor._memo, tensor._exit = contents
    return before


class GatheredCopy(CopiedStorage):
    """The storage of `shards`, which `parameter` holds from now until `release`.

    A write to either the copy or the parameter's own shards reaches the other at once. If the parameter gets other
    shards altogether, the copy is released and `regather` is called.
    """

    def __init__(
        self,
        parameter: DTensor,
        name: str,
        shards: list[Array],
        spec: TensorSpec,
        no_grad: Callable[[], contextlib.AbstractContextManager[object]],
        regather: Callable[[], None],
    ) -> None:
        self._base = storage_of(parameter)
        super().__init__(self._base, f"fully_shard's gather of {name}", None)
        self.parameter, self._name, self._no_grad = parameter, name, no_grad
        self._shards, self._spec, self._versions = shards, spec, list(map(spec.xp.version, shards))
        self._regather: Callable[[], None] | None = regather  # None once released
        self._is_stale, self._is_frozen = False, not parameter.requires_grad
        self._other = _exchange(parameter, _Contents(shards, spec, self))  # what the parameter does not hold now

    def release(self) -> None:
        """Give the parameter its own shards back. The copy lives on in its views, if there are any."""
        if self._regather is None:
            return
        self._regather, held = None, _exchange(self.parameter, self._other)
        if held.storage is not self:
            raise LayoutError(
                f"The parameter {self._name} changed its shape in place while it was gathered, which its shards "
                "cannot follow. Assign to its .data instead."
            )
        if self._has_counted_write():  # through `to_local`
            self.after_write()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        parameter, own = self.parameter, self._other
        self._other = _exchange(parameter, own)
        try:
            yield
        finally:
            is_same = parameter.shards is own.shards and parameter.spec is own.spec and parameter._storage is self._base
            if is_same and parameter.requires_grad != self._is_frozen:
                if self._is_stale:
                    self._refresh()
                self._other = _exchange(parameter, self._other)
            else:
                regather, self._regather, self._other = self._regather, None, own
                if self._is_stale:
                    self.expire()
                assert regather is not None
                regather()

    def before_write(self, tensor: DTensor) -> None:
        if self._spec.xp.needs_grad(tensor.shards[0]):
            raise RuntimeError(
                f"The parameter {self._name} is a leaf that requires grad, so neither it nor a view of it can be used "
                "in an in-place operation. Turn gradients off for the write, or write to its .data."
            )

    def after_write(self) -> None:
        parameter, xp = self.parameter, self._spec.xp
        if self._is_frozen and any(map(xp.needs_grad, self._shards)):
            raise LayoutError(
                f"The frozen parameter {self._name} was written with a value that requires grad, whose history its "
                "shards cannot keep. Detach the value."
            )
        self.is_writing = True
        try:
            with self._no_grad(), resting(parameter):
                if self._shards and parameter._storage is self._base:
                    # Autograd must notice this write only if it noticed the one to the copy.
                    destination = parameter if self._has_counted_write() else parameter.data
                    assign(destination, self._written_value(), "fully_shard")
            self._versions = list(map(xp.version, self._shards))
            Storage.after_write(self)
        finally:
            self.is_writing = False

    def _written_value(self) -> DTensor:
        """What the resting parameter becomes. Where a copy in another type is unchanged, it keeps its own digits."""
        spec, xp = self.parameter.spec, self._spec.xp
        value: DTensor = xp.wrap(self._shards, self._spec)
        if spec.dtype == self._spec.dtype:
            return value

        def merged(own: Array, new: Array) -> Array:
            new, old = xp.cast(new, spec.dtype), xp.cast(xp.cast(own, self._spec.dtype), spec.dtype)
            return xp.local.where(new != old, new, own)

        pairs = zip(self.parameter.shards, moved_shards(value, spec.layout, _REFRESH))
        return wrap(xp, [merged(own, new) if all(own.shape) else own for own, new in pairs], spec.layout)

    def in_own_type(self, value: Any) -> Any:
        """`value` in the type of the resting parameter, if it is a tensor in the type of the copy."""
        own = self.parameter.spec.dtype
        if own == self._spec.dtype or not is_tensor(value) or dtype_of(value) != self._spec.dtype:
            return value
        return self._spec.xp.cast(value, own)

    def expire(self) -> None:
        """The parameter's own shards have been written."""
        self._is_stale = True
        if self._regather is None:
            for key, member in list(self._members.items()):
                if (alias := self.own_alias(member)) is not None and alias.spec.dtype == member.spec.dtype:
                    rebind(member, alias)
                    del self._members[key]
            self._shards = []
            super().expire()
        elif self.parameter._storage is self:
            with self.set_aside():
                pass

    def _has_counted_write(self) -> bool:
        return self._versions != list(map(self._spec.xp.version, self._shards))

    def _refresh(self) -> None:
        xp = self._spec.xp
        with self._no_grad():
            for shard, new in zip(self._shards, moved_shards(self.parameter, self._spec.layout, _REFRESH)):
                xp.assign(shard.data, new)
        self._versions, self._is_stale = list(map(xp.version, self._shards)), False

    def own_alias(self, tensor: DTensor) -> DTensor | None:
        """An alias of the parameter's own shards, if `tensor` is what `detach` or `.data` made of the copy."""
        if tensor.spec is not self._spec or tensor.whole_strides or tensor.requires_grad:
            return None
        with resting(self.parameter):
            is_same = self.parameter._storage is self._base and self.parameter.spec.shape == tensor.spec.shape
            return self.parameter.data if is_same else None


def _own_memory(value: Any) -> Any:
    storage = value._storage if isinstance(value, DTensor) else None
    alias = storage.own_alias(value) if type(storage) is GatheredCopy and storage.parameter is not value else None
    return value if alias is None else alias


def _is_gathered(value: object) -> bool:
    storage = value._storage if isinstance(value, DTensor) else None
    return type(storage) is GatheredCopy and storage.parameter is value


@contextlib.contextmanager
def resting(*values: Any) -> Iterator[None]:
    """A block in which the gathered parameters among `values` hold their own shards."""
    with contextlib.ExitStack() as stack:
        for value in filter(_is_gathered, values):
            stack.enter_context(value._storage.set_aside())
        yield


def at_rest(function: Function) -> Function:
    """`function`, with its positional arguments `resting`. In ``w.data -= 1``, the setter gets w's own memory.

    A method of a parameter gets the tensors that have the type of its gathered copy in the parameter's own.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if type(getattr(arg, "_storage", None)) is GatheredCopy:
                copy = args[0]._storage if _is_gathered(args[0]) else None
                with resting(*args):
                    others = args[1:] if copy is None else map(copy.in_own_type, map(_own_memory, args[1:]))
                    return function(args[0], *others, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)
