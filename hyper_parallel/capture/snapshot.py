"""All that a step can reach through its code and its models, and a quick test that none of it has been replaced."""

import dis
import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from hyper_parallel.base.generators import PLAIN_GENERATORS, Rng, rng_of
from hyper_parallel.capture.state import (
    CONTAINERS,
    MISSING,
    Arguments,
    Path,
    Unrecordable,
    Walk,
    attributes_of,
    content_of,
    digest,
    is_library,
    is_users,
    kind_of,
    slots_of,
    spelled,
    tags_of,
)

_READS_ANY_NAME = frozenset({"vars", "__dict__", "getattr"})
_ENTRY_POINTS = frozenset({"forward", "backward", "construct", "bprop", "setup_context"})
_NEVER_ALIKE = frozenset({"time", "datetime", "secrets", "uuid"})  # modules
# A recording cannot see a call that leaves a generator as it was, and a later call might not.
_SEEDING = frozenset({"manual_seed", "manual_seed_all", "set_seed", "set_rng_state"})


class _Namespace(NamedTuple):
    """Members of which only the named ones are reachable."""

    members: Mapping[str, Any]
    path: Path
    is_instance: bool
    read: set[str]


class _Variable(NamedTuple):
    """A place that a replay cannot store to."""

    read: Callable[[], object]
    value: object
    path: Path


class Snapshot(Walk):
    """A walk from the roots of a call.

    Of the user's modules, classes and plain objects, only the members that the user's code names are reachable. Of an
    opaque object, only the attributes that are `exposed`.
    """

    def __init__(self, given: Arguments, opaque: tuple[type, ...], exposed: Collection[str]) -> None:
        super().__init__(opaque)
        self.roots, self.generators = given.roots, dict[str, Rng]()
        self._exposed = exposed
        self._containers: list[Any] = []
        self._probes: list[Callable[[], object]] = []
        self._variables: list[_Variable] = []
        self._names: set[str] = set()
        self._namespaces: dict[int, _Namespace] = {}  # by the id of the owner
        self._globals: dict[int, _Namespace] = {}  # which only their own module's functions name
        for root, path in zip(given.roots, given.root_paths):
            self.visit(root, path)
        while self._follow_names():
            pass
        self._filled = [each for each in self._containers if each]
        self._dicts = [each for each in self._filled if isinstance(each, dict)]
        self._sized = self._containers + [each.members for each in self._namespaces.values()]
        self._lengths, self._members = list(map(len, self._sized)), list(self._current_members())

    def holds(self) -> bool:
        return (
            list(map(len, self._sized)) == self._lengths
            and all(map(operator.is_, self._current_members(), self._members))
            and all(digest(buffer) == old for buffer, old in self.buffers)
        )

    def has_roots(self, roots: list[Any]) -> bool:
        return len(roots) == len(self.roots) and all(map(operator.is_, roots, self.roots))

    def changed_variable(self) -> str | None:
        """The name of a global or the like that has another value now."""
        return next((spelled(path) for read, value, path in self._variables if read() is not value), None)

    def _current_members(self) -> Iterable[object]:
        return chain(*self._filled, *map(dict.values, self._dicts), [probe() for probe in self._probes])

    def _probe(self, read: Callable[..., object], *args: object) -> Callable[[], object]:
        self._probes.append(functools.partial(read, *args))
        return self._probes[-1]

    def _variable(self, path: Path, read: Callable[..., object], *args: object) -> object:
        probe = self._probe(read, *args)
        self._variables.append(_Variable(probe, probe(), path))
        return self._variables[-1].value

    def _enter_leaf(self, value: Any, path: Path) -> None:
        names = self._exposed if isinstance(value, self._opaque) else tags_of(value)
        self.signature.append(("a leaf", type(value), *names))
        for name in names:
            self.visit(self._variable((path, name), vars(value).get, name), (path, name))

    def _enter_object(self, value: Any, path: Path) -> None:
        if isinstance(value, CONTAINERS):
            self._containers.append(value)
        elif type(value) is CellType:
            self._probe(content_of, value)
        elif type(value) in (ContextVar, weakref.ref):
            self._variable(path, content_of, value)
        elif isinstance(value, PLAIN_GENERATORS) and (generator := rng_of(value)) is not None:
            self.generators[spelled(path)] = generator
        super()._enter_object(value, path)

    def _attributes(self, value: Any, path: Path) -> Mapping[str, Any]:
        kind, own = kind_of(value), getattr(value, "__dict__", None)
        if kind is MethodType:
            return {}
        slots = {name: self._probe(getattr, value, name, MISSING)() for name in slots_of(kind)}
        if isinstance(own, dict) and is_users(kind):
            self._namespaces[id(value)] = _Namespace(own, path, True, set())
            return slots
        if isinstance(own, dict):
            self._containers.append(own)
        return attributes_of(value)

    def _note_code(self, value: Any, path: Path) -> None:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if home in _NEVER_ALIKE:
            raise Unrecordable(f"uses {spelled(path)}, whose results a replay would not ask for again")
        if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__", "")):
            self._note_function(value, path)
        elif isinstance(value, ModuleType) and not is_library(value.__name__):
            self._namespaces.setdefault(id(value), _Namespace(vars(value), path, False, set()))
        elif isinstance(value, type):
            self._note_class(value, is_called=True)

    def _note_function(self, function: FunctionType, path: Path) -> None:
        scope, names = function.__globals__, _names_in(function.__code__)
        for name in _SEEDING.intersection(names):
            raise Unrecordable(f"calls {name} in {function.__name__}, which a replay would not")
        for name in ("__code__", "__defaults__"):
            self._variable((path, name), getattr, function, name)
        self._names.update(names)
        self._namespaces[id(function)] = _Namespace(vars(function), path, False, set())
        used = _operands(function.__code__, "_GLOBAL")  # not `names`: ``optimizer.step()`` reads no global `step`
        namespace = self._globals.setdefault(id(scope), _Namespace(scope, None, False, set()))
        self._read(namespace, [name for name in scope if name[:2] != "__"] if "globals" in used else used)
        for name in _operands(function.__code__, "IMPORT_NAME"):
            self.visit(sys.modules.get(name), (None, name))
        if "environ" in names or "getenv" in names:
            self.visit(os.environ, (None, "os.environ"))

    def _note_class(self, kind: type, is_called: bool = False) -> None:
        """Read the members that Python or a library calls by itself."""
        if is_library(kind.__module__) or (id(kind) in self._namespaces and not is_called):
            return
        namespace = self._namespaces.setdefault(id(kind), _Namespace(vars(kind), (None, kind.__name__), False, set()))
        inherited = {name for base in kind.__mro__ if is_library(base.__module__) for name in vars(base)}
        names = [
            name
            for name, member in vars(kind).items()
            if (callable(member) if name[:2] == "__" else name in inherited or name in _ENTRY_POINTS)
        ]
        self._read(namespace, [name for name in names if is_called or name != "__init__"])
        for base in kind.__bases__:
            self._note_class(base, is_called)

    def _read(self, namespace: _Namespace, names: Iterable[str]) -> bool:
        members, path, is_instance, read = namespace
        new = [name for name in dict.fromkeys(names) if name not in read]
        read.update(new)
        for name in new:
            place, arguments = (path, name), (members.get, name, MISSING)
            self.visit(name, place)
            self.visit(self._probe(*arguments)() if is_instance else self._variable(place, *arguments), place)
        return bool(new)

    def _follow_names(self) -> bool:
        """Read the members that have been named since the last time. Returns whether there were any."""
        reads_any, found = not _READS_ANY_NAME.isdisjoint(self._names), False
        for namespace in list(self._namespaces.values()):
            names = [name for name in namespace.members if name in self._names or (reads_any and name[:2] != "__")]
            found |= self._read(namespace, names)
        return found


@functools.lru_cache(maxsize=4096)
def _operands(code: CodeType, ending: str) -> tuple[str, ...]:
    """The names in the instructions whose own names have this ending."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith(ending)]
    return (*own, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _operands(each, ending)))


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that this code may name."""
    names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())]
    return (*names, *chain.from_iterable(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
