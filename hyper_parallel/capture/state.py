"""Finds what a step can read: its arguments, and all that is reachable from its code. Guards are made of that."""

import enum
import functools
import io
import logging
import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from hyper_parallel.base import find_framework
from hyper_parallel.base.generators import Rng, rng_of
from hyper_parallel.base.modules import is_module_class
from hyper_parallel.dispatch import DistributedOp
from hyper_parallel.tensor import DTensor

MOST_OBJECTS = 500_000
_LIBRARIES = sys.stdlib_module_names | {
    *("hyper_parallel", "numpy", "torch", "torch_npu", "mindspore", "mpi4py"),
    *("transformers", "peft", "accelerate", "huggingface_hub", "einops", "pytest", "_pytest"),
}
_SCALARS = frozenset({type(None), bool, int, str, bytes, range, type(...)})
_READS_ANY_NAME = frozenset({"vars", "__dict__", "globals", "eval", "getattr"})
_ENTRY_POINTS = frozenset({"forward", "backward", "construct", "bprop", "setup_context"})
_MISSING = object()

Path = tuple[Any, Any] | None
"""The path of a value's holder, and the value's key in that."""


class Unrecordable(Exception):
    """A replay could differ from the eager call. The message completes "the step ..."."""


class Wrapper:
    """A function of the library's that is an object, and that reads what its `__wrapped__` does."""

    __wrapped__: Callable[..., Any]


@functools.cache
def _is_library(module: str | None) -> bool:
    """Code that is taken not to change, and to keep its state in the objects that it is given."""
    return module is None or (module.partition(".")[0] in _LIBRARIES and not module.startswith("hyper_parallel.demo"))


@functools.lru_cache(maxsize=4096)
def _is_fixed(kind: type) -> bool:
    """Whether objects of this class never change, or not in a way that concerns a step."""
    if kind in _SCALARS or issubclass(
        kind, (float, complex, np.generic, np.dtype, enum.Enum, logging.Logger, io.IOBase)
    ):
        return True
    if (kind.__module__.startswith("hyper_parallel.") and _is_library(kind.__module__)) or issubclass(
        kind, DistributedOp
    ):
        return not issubclass(kind, (DTensor, Wrapper, Iterator, Mapping)) and not is_module_class(kind)
    is_descriptor = kind.__module__ == "builtins" and kind.__name__.endswith(("descriptor", "wrapper"))
    return is_descriptor or issubclass(kind, tuple(constant_types))


constant_types: list[type] = []
"""The frameworks' values that never change, such as element types."""


def add_constant_types(*kinds: type) -> None:
    constant_types.extend(kinds)
    _is_fixed.cache_clear()


def is_constant(value: object) -> bool:
    """Whether a tape may hold `value` itself."""
    kind = type(value)
    if kind is BuiltinMethodType:
        owner = value.__self__  # type: ignore[attr-defined]
        return owner is None or isinstance(owner, (ModuleType, type))
    if kind is tuple:
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return _is_fixed(kind) or isinstance(value, (type, ModuleType))


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    names = [name for name, member in members if isinstance(member, MemberDescriptorType) and name[:2] != "__"]
    return (*names, "maxlen") if issubclass(kind, deque) else tuple(names)


def attributes_of(value: object) -> dict[str, Any]:
    own = getattr(value, "__dict__", None)
    attributes = dict(own) if isinstance(own, dict) and own is not value else {}
    return attributes | {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that this code may name."""
    names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())]
    return (*names, *chain.from_iterable(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _digest(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, array.tobytes() if array.nbytes <= 4096 else zlib.crc32(array.tobytes())


class _Same:
    """Stands in a signature for an object that can only be told by its identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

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
        return _Same(constant)
    hashable: Hashable = constant
    return hashable


class Walk:
    """All the objects in some values. Two walks have equal signatures if only tensors and identities tell them apart.

    `leaves` are the tensors and the `opaque` objects. `outside` may give the signature of an object to stay out of.
    """

    def __init__(self, opaque: tuple[type, ...], outside: Callable[[object], Hashable] | None = None) -> None:
        self.signature: list[Hashable] = []
        self.paths: list[Path] = []  # of each item of the signature
        self.objects: list[Any] = []
        self.places: dict[int, int] = {}  # in `objects`, by id
        self.leaves: list[Any] = []
        self.leaf_paths: list[Path] = []
        self._opaque, self._outside = opaque, outside

    def visit(self, value: Any, path: Path = None) -> None:
        kind = type(value)
        self.paths.append(path)
        if kind in _SCALARS:
            self.signature.append((kind, value))
        elif kind is tuple:
            self.signature.append((kind, len(value)))
            for key, item in enumerate(value):
                self.visit(item, (path, key))
        elif id(value) in self.places:
            self.signature.append(("the same as object", self.places[id(value)]))
        elif is_constant(value):
            self.signature.append((kind, _key_of(value)))
            self._note_code(value, path)
        elif self._outside is not None and (place := self._outside(value)) is not None:
            self.signature.append(("input", place))
        else:
            self.places[id(value)] = len(self.objects)
            self.objects.append(value)
            if len(self.signature) > MOST_OBJECTS:
                raise Unrecordable(f"can reach over {MOST_OBJECTS} objects, such as {spelled(path)}")
            self._enter(value, path)

    def _enter(self, value: Any, path: Path) -> None:
        kind = type(value)
        if isinstance(value, np.ndarray):
            self.signature.append((kind, self._array(value)))
        elif isinstance(value, (DTensor, *self._opaque)) or find_framework(value) is not None:
            self.signature.append(("a leaf", kind))
            self.leaves.append(value)
            self.leaf_paths.append(path)
            self._enter_leaf(value, path)
        elif kind is FunctionType:
            self.signature.append((kind, _Same(value.__code__), _Same(value.__globals__)))
            self._enter_function(value, path)
        elif isinstance(value, Wrapper):
            self.signature.append((kind, None))
            self.visit(value.__wrapped__, path)
        elif isinstance(value, Iterator):
            raise Unrecordable(f"can reach the iterator {spelled(path)}, which a replay would not advance")
        else:
            self._enter_object(value, path)

    def _array(self, array: np.ndarray) -> Hashable:
        return _digest(array)

    def _enter_leaf(self, value: Any, path: Path) -> None:
        """A subclass may look inside."""

    def _note_code(self, value: object, path: Path) -> None:
        """`value` may be a class, a module or a function, through which the step reaches more."""

    def _enter_function(self, function: FunctionType, path: Path) -> None:
        self.visit((function.__defaults__, function.__kwdefaults__), (path, "__defaults__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.visit(self._cell(cell), (None, name))
        self._note_code(function, path)

    def _cell(self, cell: CellType) -> object:
        return contents_of(cell)

    def _enter_object(self, value: Any, path: Path) -> None:
        kind = type(value)
        items, attributes = self._items(value), {} if kind in (list, dict) else self._attributes(value, path)
        is_readable = items is not None or bool(attributes) or hasattr(value, "__dict__")
        name = value.__name__ if kind is BuiltinMethodType else None
        self.signature.append((kind, len(items or ()), name, *attributes) if is_readable else (kind, _Same(value)))
        if isinstance(value, dict):
            for key, item in dict.items(value):
                self.visit(key, (path, key))
                self.visit(item, (path, [key]))
        else:
            for place, item in enumerate(items or ()):
                self.visit(item, (path, place))
        for key, item in attributes.items():
            self.visit(item, (path, key))
        self._note_code(kind, path)

    def _items(self, value: Any) -> Collection[Any] | None:
        if type(value) is BuiltinMethodType:
            return (value.__self__,)
        if type(value) is MethodType:
            return value.__func__, value.__self__
        if isinstance(value, (property, staticmethod, classmethod)):
            return (value.fget, value.fset) if isinstance(value, property) else (value.__func__,)
        return value if isinstance(value, (dict, list, tuple, set, frozenset, deque)) else None

    def _attributes(self, value: Any, path: Path) -> Mapping[str, Any]:
        return attributes_of(value)


class Arguments(Walk):
    """The walk that every call takes. It leaves models and code, which are large and seldom change, to a `Snapshot`."""

    def __init__(self, opaque: tuple[type, ...]) -> None:
        super().__init__(opaque)
        self.roots: list[Any] = []
        self.root_paths: list[Path] = []

    def _enter(self, value: Any, path: Path) -> None:
        if _is_root(type(value)) or isinstance(value, self._opaque):
            self.signature.append(("state", None))
            self._add_root(value, path)
        else:
            super()._enter(value, path)

    def _note_code(self, value: object, path: Path) -> None:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if isinstance(value, (type, ModuleType)) and not _is_library(home):
            self._add_root(value, path)

    def _add_root(self, value: object, path: Path) -> None:
        self.roots.append(value)
        self.root_paths.append(path)


@functools.lru_cache(maxsize=4096)
def _is_root(kind: type) -> bool:
    is_own_object = not _is_library(kind.__module__) and not issubclass(kind, (tuple, list, dict))
    return kind is FunctionType or is_module_class(kind) or (is_own_object and any(map(_is_method, vars(kind).items())))


def _is_method(member: tuple[str, object]) -> bool:
    return isinstance(member[1], FunctionType) and member[0][:2] != "__"


class Snapshot(Walk):
    """All that is reachable from the roots of a call, and a quick test that none of it has been replaced.

    Of the user's modules, classes and plain objects, only the members that the user's code names are reachable. Of an
    opaque object, only the attributes that are `exposed`.
    """

    def __init__(self, given: Arguments, opaque: tuple[type, ...], exposed: Collection[str]) -> None:
        super().__init__(opaque)
        self.roots, self.generators = given.roots, dict[str, Rng]()
        self._exposed = exposed
        self._containers: list[Any] = []
        self._sized: list[Any] = []  # the dicts of which only the length and the named members matter
        self._probes: list[Callable[[], object]] = []
        self._arrays: list[np.ndarray] = []
        self._names: dict[str, None] = {}
        self._namespaces: dict[int, tuple[Mapping[str, Any], Path, set[str]]] = {}
        for root, path in zip(given.roots, given.root_paths):
            self.visit(root, path)
        while self._follow_names():
            pass
        self._filled = [each for each in self._containers if each]
        self._dicts = [each for each in self._filled if isinstance(each, dict)]
        self._sized += self._containers
        self._lengths, self._members = list(map(len, self._sized)), list(self._current_members())
        self._digests = list(map(_digest, self._arrays))

    def holds(self) -> bool:
        return (
            list(map(len, self._sized)) == self._lengths
            and all(map(operator.is_, self._current_members(), self._members))
            and list(map(_digest, self._arrays)) == self._digests
        )

    def has_roots(self, roots: list[Any]) -> bool:
        return len(roots) == len(self.roots) and all(map(operator.is_, roots, self.roots))

    def _current_members(self) -> Iterable[object]:
        return chain(*self._filled, *map(dict.values, self._dicts), [probe() for probe in self._probes])

    def _probed(self, read: Callable[..., object], *args: object) -> object:
        self._probes.append(functools.partial(read, *args))
        return read(*args)

    def _array(self, array: np.ndarray) -> Hashable:
        self._arrays.append(array)
        return _digest(array)

    def _cell(self, cell: CellType) -> object:
        return self._probed(contents_of, cell)

    def _enter_leaf(self, value: Any, path: Path) -> None:
        for name in self._exposed if isinstance(value, self._opaque) else ():
            if name in vars(value):
                self.visit(self._probed(vars(value).get, name), (path, name))

    def _enter_function(self, function: FunctionType, path: Path) -> None:
        if function.__module__ != "hyper_parallel.base.recording":
            super()._enter_function(function, path)

    def _enter_object(self, value: Any, path: Path) -> None:
        if isinstance(value, (dict, list, set, deque)):
            self._containers.append(value)
        elif (generator := rng_of(value)) is not None:
            self.generators[spelled(path)] = generator
        super()._enter_object(value, path)

    def _attributes(self, value: Any, path: Path) -> Mapping[str, Any]:
        kind, own = type(value), getattr(value, "__dict__", None)
        if kind is MethodType:
            return {}
        is_users = not any(_is_library(base.__module__) for base in kind.__mro__[:-1])
        if isinstance(own, dict) and is_users and not hasattr(kind, "__dataclass_fields__"):
            self._add_namespace(own, own, path)
            self._sized.append(own)
            return {name: self._probed(getattr, value, name, _MISSING) for name in _slots(kind)}
        if isinstance(own, dict):
            self._containers.append(own)
        for name in () if kind.__module__ == "builtins" else _slots(kind):
            self._probed(getattr, value, name, _MISSING)
        return attributes_of(value)

    def _note_code(self, value: object, path: Path) -> None:
        if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__", "")):
            names = _names_in(value.__code__)
            self._names.update(dict.fromkeys(names))
            self._read_names(self._add_namespace(value.__globals__, value.__globals__, None, follows=False), names)
        elif isinstance(value, ModuleType) and not _is_library(value.__name__):
            self._add_namespace(value, vars(value), path)
        elif isinstance(value, type) and not _is_library(value.__module__) and id(value) not in self._namespaces:
            inherited = {name for base in value.__mro__ if _is_library(base.__module__) for name in vars(base)}
            called = [name for name in vars(value) if name in inherited or name in _ENTRY_POINTS or name[:2] == "__"]
            called = [name for name in called if name not in ("__init__", "__dict__", "__annotations__")]
            called = [name for name in called if callable(vars(value)[name]) or name[:2] != "__"]
            self._read_names(self._add_namespace(value, vars(value), (None, value.__name__)), called)
            for base in value.__bases__:
                self._note_code(base, path)

    def _add_namespace(self, owner: object, members: Mapping[str, Any], path: Path, follows: bool = True) -> int:
        """Unless it `follows` all the names in the user's code, only those given to `_read_names` are read."""
        key = id(owner) if follows else -id(owner)
        self._namespaces.setdefault(key, (members, path, set()))
        return key

    def _read_names(self, key: int, names: Iterable[str]) -> bool:
        members, path, done = self._namespaces[key]
        new = [name for name in dict.fromkeys(names) if name not in done]
        done.update(new)
        for name in new:
            self.visit(self._probed(members.get, name, _MISSING), (path, name))
        return bool(new)

    def _follow_names(self) -> bool:
        """Read the members that have been named since the last time. Returns whether there were any."""
        found = False
        for key, (members, _, _) in list(self._namespaces.items()):
            is_instance = isinstance(members, dict) and "__name__" not in members
            reads_any = is_instance and not _READS_ANY_NAME.isdisjoint(self._names)
            if key > 0:
                found |= self._read_names(key, [name for name in members if reads_any or name in self._names])
        return found


def spelled(path: Path) -> str:
    """A path as Python code."""
    if path is None:
        return ""
    holder, key = spelled(path[0]), path[1]
    if isinstance(key, str):
        return f"{holder}.{key}" if holder else key
    return f"{holder}[{key[0] if isinstance(key, list) else key!r}]"
