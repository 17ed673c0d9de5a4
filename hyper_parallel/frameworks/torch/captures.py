"""Finds and replaces the tensors that a function has captured, for functions that run on plain tensors."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from hyper_parallel.tensor import is_dtensor

T = TypeVar("T")
_ORIGINAL = "__original_globals__"  # in a copy of a module's globals


@contextlib.contextmanager
def changed_captures(change: Callable[[Tensor], Tensor], holder: T) -> Iterator[T]:
    """A copy of `holder` with each tensor changed.

    Globals are changed in place during the block. Of a function with a copy of them, `torch.compile` would read the
    module's, or since 2.14 the copy that it met first.
    """
    walk = _Walk(change, copies_globals=False)
    changed = walk.visit(holder, frozenset())
    with contextlib.ExitStack() as stack:
        for scope, values in walk.scopes:
            stack.callback(scope.update, {name: scope[name] for name in values})
            scope.update(values)
        yield changed


def captured_by(holder: object) -> list[Tensor]:
    """Each once, in an order that is the same on all ranks."""
    walk = _Walk(lambda x: x)
    walk.visit(holder, frozenset())
    return list(walk.tensors.values())


def with_whole_captures(holder: T) -> T:
    """A copy of `holder` in which all tensors are plain. All ranks call this together."""
    return _Walk(lambda x: x.full_tensor() if is_dtensor(x) else x).visit(holder, frozenset())


class _Walk:
    """Follows containers, partials, methods, closures and defaults, and the globals and attributes that code names.

    Whatever leads to a changed tensor is copied, and nothing is written to.
    """

    def __init__(self, change: Callable[[Tensor], Tensor], copies_globals: bool = True) -> None:
        self._change, self._copies_globals = change, copies_globals
        self.tensors: dict[int, Tensor] = {}
        self.scopes: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each module's globals, and their new values
        self._open: set[int] = set()  # of what is being visited, which may lead back to itself

    def visit(self, value: Any, names: frozenset[str]) -> Any:
        """`names` are those in the code that has reached `value`."""
        if isinstance(value, Tensor):
            if id(value) not in self.tensors:
                self.tensors[id(value)] = self._change(value)
            return self.tensors[id(value)]
        if id(value) in self._open or isinstance(value, (type, ModuleType)):
            return value
        self._open.add(id(value))
        result = self._inside(value, names)
        self._open.remove(id(value))
        return result

    def _changed(self, items: dict[Any, Any], names: frozenset[str]) -> dict[Any, Any]:
        return {key: new for key, old in items.items() if (new := self.visit(old, names)) is not old}

    def _inside(self, value: Any, names: frozenset[str]) -> Any:
        if type(value) is dict:
            return value | changed if (changed := self._changed(value, names)) else value
        if type(value) in (tuple, list):
            changed = self._changed(dict(enumerate(value)), names)
            return type(value)(changed.get(i, old) for i, old in enumerate(value)) if changed else value
        if isinstance(value, FunctionType):
            return self._function(value, names)
        if isinstance(value, MethodType):
            new = self.visit(old := (value.__func__, value.__self__), names | _names_in(value))
            return value if new is old else MethodType(*new)
        if isinstance(value, functools.partial):
            new = self.visit(parts := (value.func, value.args, value.keywords), names | _names_in(value.func))
            return value if new is parts else functools.partial(new[0], *new[1], **new[2])
        return self._object(value, names)

    def _function(self, function: FunctionType, names: frozenset[str]) -> FunctionType:
        own, cells = _names_in(function), function.__closure__ or ()
        names |= own
        contents = self._changed({i: cell.cell_contents for i, cell in enumerate(cells) if _is_set(cell)}, names)
        is_torchs = (function.__module__ or "").startswith("torch.")  # whose globals hold nothing of the user's
        named = {} if is_torchs else {name: function.__globals__.get(name) for name in sorted(own)}
        scope, original = self._changed(named, names), function.__globals__.get(_ORIGINAL, function.__globals__)
        if not self._copies_globals:  # and those that an earlier walk has changed in a copy
            scope = {name: new for name, new in (named | scope).items() if new is not original.get(name, new)}
        defaults = self.visit(old := (function.__defaults__, function.__kwdefaults__), names)
        if not contents and not scope and defaults is old:
            return function
        self.scopes.append((original, scope))
        closure = tuple(CellType(contents[i]) if i in contents else cell for i, cell in enumerate(cells))
        if self._copies_globals:
            scope = function.__globals__ | scope | {_ORIGINAL: original} if scope else function.__globals__
        else:
            scope = original
        new = FunctionType(function.__code__, scope, function.__name__, defaults[0], closure)
        new.__kwdefaults__, new.__qualname__ = defaults[1], function.__qualname__
        return new

    def _object(self, value: Any, names: frozenset[str]) -> Any:
        held = dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):
            names |= _names_in(value.forward)
            held |= {name: getattr(value, name) for name in dir(value) if name in names - set(dir(type(value)))}
        elif callable(value):
            names |= _names_in(value.__call__)
        changed = self._changed({name: held[name] for name in sorted(names & held.keys())}, names)
        if changed:
            value = copy.copy(value)
            vars(value).update(changed)
        return value


def _names_in(function: object) -> frozenset[str]:
    def within(code: object) -> Iterator[str]:
        if isinstance(code, CodeType):
            yield from code.co_names
            for constant in code.co_consts:
                yield from within(constant)

    return frozenset(within(getattr(function, "__code__", None)))


def _is_set(cell: CellType) -> bool:
    """Empty cells are equal, and comparing one with a full cell does not look at what that holds."""
    return cell != CellType()
