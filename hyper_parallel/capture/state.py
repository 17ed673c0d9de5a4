"""Walks over the objects that a step is given, can reach or makes. Guards are made of what it finds."""

import array
import enum
import functools
import io
import logging
import sys
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from hyper_parallel.base import find_framework
from hyper_parallel.base.modules import is_module_class
from hyper_parallel.dispatch import DistributedOp
from hyper_parallel.tensor import DTensor

MOST_OBJECTS = 500_000
MISSING = enum.Enum("Missing", "MISSING").MISSING  # type: ignore[attr-defined]
CONTAINERS = (dict, list, set, deque)
BUFFERS = (np.ndarray, bytearray, array.array, memoryview)

_LIBRARIES = sys.stdlib_module_names | {
    *("hyper_parallel", "numpy", "torch", "torch_npu", "mindspore", "mpi4py"),
    *("transformers", "peft", "accelerate", "huggingface_hub", "einops", "pytest", "_pytest"),
}
_SCALARS = frozenset({type(None), bool, int, str, bytes, range, type(...)})
_constant_types: list[type] = [*_SCALARS, float, complex, np.generic, np.dtype, enum.Enum, logging.Logger, io.IOBase]

Path = tuple[Any, Any] | None
"""The path of a value's holder, and in that the value's name, its position, or its key in a list."""


class Unrecordable(Exception):
    """A replay could differ from the eager call. The message completes "the step ..."."""


class Wrapper:
    """A function of the library's that is an object, and that reads what its `__wrapped__` does."""

    __wrapped__: Callable[..., Any]


@functools.cache
def is_library(module: str) -> bool:
    """Code that is taken not to change, and to keep its state in the objects that it is given."""
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("hyper_parallel.demo")


def add_constant_types(*kinds: type) -> None:
    """Name a framework's values that never change, such as its element types."""
    _constant_types.extend(kinds)
    _is_fixed.cache_clear()


@functools.lru_cache(maxsize=4096)
def _is_fixed(kind: type) -> bool:
    """Whether objects of this class never change, or not in a way that concerns a step."""
    home = kind.__module__
    if issubclass(kind, DistributedOp) or (home.startswith("hyper_parallel.") and is_library(home)):
        return not issubclass(kind, (DTensor, Wrapper, Iterator, Mapping)) and not is_module_class(kind)
    is_descriptor = home == "builtins" and kind.__name__.endswith("descriptor")
    return is_descriptor or issubclass(kind, (type, ModuleType, *_constant_types))


kind_of: Callable[[object], Any] = type  # mypy does not take a class to be hashable


def is_constant(value: Any) -> bool:
    """Whether a tape may hold `value` itself."""
    kind = kind_of(value)
    if kind is BuiltinMethodType:
        return value.__self__ is None or isinstance(value.__self__, (ModuleType, type))
    return all(map(is_constant, value)) if kind is tuple else _is_fixed(kind)


def items_of(value: Any) -> Sequence[Any] | None:
    """What an object holds besides its attributes, if anything. A dict's keys and values alternate."""
    if isinstance(value, dict):
        return list(chain.from_iterable((OrderedDict if isinstance(value, OrderedDict) else dict).items(value)))
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    kind = type(value)
    if kind is CellType:
        return [content_of(value)]
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is BuiltinMethodType:
        return value.__name__, value.__self__
    if kind in (staticmethod, classmethod, property):
        return (value.fget, value.fset) if kind is property else (value.__func__,)
    if kind in (ContextVar, weakref.ref):
        return [content_of(value)]
    return list(chain.from_iterable(value.items())) if kind is MappingProxyType else None


def content_of(holder: Any) -> object:
    """What a cell, a context variable or a weak reference holds."""
    try:
        if type(holder) is CellType:
            return holder.cell_contents
        return holder.get() if type(holder) is ContextVar else holder()
    except (ValueError, LookupError):
        return MISSING


@functools.lru_cache(maxsize=4096)
def slots_of(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType) and name[:2] != "__")


def attributes_of(value: object) -> dict[str, Any]:
    own = getattr(value, "__dict__", None)
    attributes = dict(own) if isinstance(own, dict) and own is not value else {}
    return attributes | {name: getattr(value, name) for name in slots_of(kind_of(value)) if hasattr(value, name)}


def tags_of(tensor: object) -> list[str]:
    """The attributes that the user has put on a tensor."""
    names = getattr(tensor, "__dict__", ())
    return [name for name in names if name[0] != "_" and name not in ("shards", "spec", "whole_strides")]


def digest(buffer: Any) -> Hashable:
    values = np.asarray(buffer)
    return values.dtype, values.shape, values.tobytes() if values.nbytes <= 4096 else zlib.crc32(values.tobytes())


class Same:
    """Stands in a signature for an object that can only be told by its identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__} at {id(self.value):#x}"


def _key_of(constant: Any) -> Hashable:
    if isinstance(constant, (float, complex, np.generic)):
        return repr(constant)  # 0.0 equals -0.0, and NaN nothing
    try:
        hash(constant)
    except TypeError:
        return Same(constant)
    hashable: Hashable = constant
    return hashable


class Walk:
    """All the objects in some values. Two walks have equal signatures if only tensors and identities tell them apart.

    `leaves` are the tensors and the `opaque` objects. `outside` may give the signature of an object to stay out of.
    """

    def __init__(self, opaque: tuple[type, ...], outside: Callable[[object], Hashable] | None = None) -> None:
        self.signature: list[Hashable] = []
        self.paths: list[Path] = []  # of each item of the signature
        self.objects: list[Any] = []  # that are no constants, leaves included
        self.places: dict[int, int] = {}  # in `objects`, by id
        self.leaves: list[Any] = []
        self.leaf_paths: list[Path] = []
        self.buffers: list[tuple[Any, Hashable]] = []  # with their digests
        self._opaque, self._outside = opaque, outside

    def visit(self, value: Any, path: Path = None) -> None:
        kind = kind_of(value)
        self.paths.append(path)
        if kind in _SCALARS:
            self.signature.append((kind, value))
        elif kind is tuple:
            self.signature.append((kind, len(value)))
            for place, item in enumerate(value):
                self.visit(item, (path, place))
        elif id(value) in self.places:
            self.signature.append(("the same as object", self.places[id(value)]))
        elif is_constant(value):
            self.signature.append((kind, _key_of(value)))
            self._note_code(value, path)
        elif self._outside is not None and (found := self._outside(value)) is not None:
            self.signature.append(("input", found))
        elif len(self.signature) > MOST_OBJECTS:
            raise Unrecordable(f"can reach over {MOST_OBJECTS} objects, such as {spelled(path)}")
        else:
            self.places[id(value)] = len(self.objects)
            self.objects.append(value)
            self._enter(value, path)

    def _enter(self, value: Any, path: Path) -> None:
        kind = kind_of(value)
        if isinstance(value, BUFFERS):
            self.buffers.append((value, digest(value)))
            self.signature.append((kind, self.buffers[-1][1]))
            for name, item in self._attributes(value, path).items():  # a subclass may have some, such as a mask
                self.visit(item, (path, name))
        elif isinstance(value, (DTensor, self._opaque)) or find_framework(value) is not None:
            self.leaves.append(value)
            self.leaf_paths.append(path)
            self._enter_leaf(value, path)
        elif kind is FunctionType:
            self.signature.append((kind, Same(value.__code__), Same(value.__globals__)))
            self.visit((value.__defaults__, value.__kwdefaults__), (path, "__defaults__"))
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                self.visit(cell, (None, name))
            self._note_code(value, path)
        elif isinstance(value, Wrapper):
            self.signature.append((kind, None))
            self.visit(value.__wrapped__, path)
        elif isinstance(value, Iterator):
            raise Unrecordable(f"can reach the iterator {spelled(path)}, which a replay would not advance")
        else:
            self._enter_object(value, path)

    def _enter_leaf(self, value: Any, path: Path) -> None:
        self.signature.append(("a leaf", kind_of(value)))

    def _enter_object(self, value: Any, path: Path) -> None:
        kind = type(value)
        items, attributes = items_of(value), {} if kind in (list, dict) else self._attributes(value, path)
        is_readable = items is not None or bool(attributes) or hasattr(value, "__dict__")
        self.signature.append((kind, len(items or ()), *attributes) if is_readable else (kind, Same(value)))
        for place, item in enumerate(items or ()):
            key = [items[place & ~1]] if items and isinstance(value, dict) else place
            self.visit(item, path if kind is CellType else (path, key))
        for name, item in attributes.items():
            self.visit(item, (path, name))
        self._note_class(kind)

    def _attributes(self, value: Any, path: Path) -> Mapping[str, Any]:
        return attributes_of(value)

    def _note_code(self, value: object, path: Path) -> None:
        """`value` may be a class, a module or a function, through which a step reaches more."""

    def _note_class(self, kind: type) -> None:
        """The walk has met an instance of `kind`."""


class Arguments(Walk):
    """The walk that every call takes. It leaves models and code, which are large and seldom change, to a `Snapshot`."""

    def __init__(self, opaque: tuple[type, ...]) -> None:
        super().__init__(opaque)
        self.roots: list[Any] = []
        self.root_paths: list[Path] = []

    def _enter(self, value: Any, path: Path) -> None:
        if _is_root(kind_of(value)) or isinstance(value, self._opaque):
            self.signature.append(("state", None))
            self._add_root(value, path)
        else:
            super()._enter(value, path)

    def _enter_leaf(self, value: Any, path: Path) -> None:
        tags = tags_of(value)
        self.signature.append(("a leaf", type(value), *tags))
        for name in tags:
            self.visit(vars(value)[name], (path, name))

    def _note_code(self, value: object, path: Path) -> None:
        if isinstance(value, ModuleType):
            self._add_root(value, path)
        elif isinstance(value, type):
            self._note_class(value)

    def _note_class(self, kind: type) -> None:
        if not is_library(kind.__module__):
            self._add_root(kind, None)

    def _add_root(self, value: object, path: Path) -> None:
        self.roots.append(value)
        self.root_paths.append(path)


@functools.lru_cache(maxsize=4096)
def _is_root(kind: type) -> bool:
    """Whether this is a function, a model, or an object of the user's with methods, such as a trainer."""
    if kind is FunctionType or is_module_class(kind):
        return True
    has_methods = any(isinstance(member, FunctionType) and name[:2] != "__" for name, member in vars(kind).items())
    return has_methods and is_users(kind)


def is_users(kind: type) -> bool:
    """Whether only the user's own code reads the attributes of this class's objects."""
    return not any(is_library(base.__module__) for base in kind.__mro__[:-1]) and "__dataclass_fields__" not in dir(
        kind
    )


def spelled(path: Path) -> str:
    """A path as Python code."""
    if path is None:
        return ""
    holder, key = spelled(path[0]), path[1]
    if isinstance(key, str):
        return f"{holder}.{key}" if holder else key
    return f"{holder}[{key[0] if isinstance(key, list) else key!r}]"
