"""Arguments and results with holes, which a replay fills with its own tensors."""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from hyper_parallel.base import Kernel
from hyper_parallel.capture.state import MISSING, Unrecordable, attributes_of, is_constant, items_of, kind_of, slots_of

Template = Any
"""A `Value`, a `Build`, a tuple, list or dict of templates, or else a constant."""


class Value:
    """A variable of a tape, which one node sets. It holds a plain tensor, a DTensor or another object."""

    __slots__ = ("description",)

    def __init__(self, description: Any = None) -> None:
        self.description = description  # of a tensor, by the frontend, as it was when the node had run


@dataclass(frozen=True, eq=False)
class Build:
    """The object ``function(*args)``. It is made once for each template that has it, however often."""

    function: Kernel
    args: tuple[Template, ...]


def _parts(template: Template) -> Any:
    kind = type(template)
    if kind is Build:
        return template.args
    return template.values() if kind is dict else template if kind in (tuple, list) else ()


def values_in(template: Template) -> Iterator[Value]:
    if type(template) is Value:
        yield template
    for part in _parts(template):
        yield from values_in(part)


def _rebuilt(template: Template, find: Callable[[Value], Any], build: Kernel, built: dict[Build, Any]) -> Any:
    kind = type(template)
    if kind is Value:
        return find(template)
    if kind not in (Build, dict, tuple, list):
        return template
    if kind is Build and template in built:
        return built[template]
    parts = [_rebuilt(part, find, build, built) for part in _parts(template)]
    if kind is Build:
        return built.setdefault(template, build(template.function, tuple(parts)))
    return dict(zip(template, parts)) if kind is dict else kind(parts)


def evaluate(template: Template, find: Callable[[Value], Any]) -> Any:
    """What `template` stands for, given what each of its values does."""
    return _rebuilt(template, find, lambda function, args: function(*args), {})


def substituted(template: Template, replacements: Mapping[Value, Template]) -> Template:
    return _rebuilt(template, lambda value: replacements.get(value, value), Build, {})


class Templating:
    """Makes templates. `known` gives those of tensors and of objects that outlive the step, and None for the rest."""

    def __init__(self, known: Callable[[object], Template | None]) -> None:
        self._known = known
        self._made: dict[int, tuple[object, Template]] = {}
        self._open: set[int] = set()

    def of(self, value: Any) -> Template:
        if type(value) is tuple:
            return tuple(map(self.of, value))
        if is_constant(value):
            return value
        if id(value) not in self._made:
            if id(value) in self._open:
                raise Unrecordable(f"makes a {type(value).__name__} that contains itself")
            self._open.add(id(value))
            found = self._known(value)
            self._made[id(value)] = value, self._made_in_step(value) if found is None else found
        return self._made[id(value)][1]

    def _made_in_step(self, value: Any) -> Template:
        kind = type(value)
        if kind is list:
            return list(map(self.of, value))
        if kind is dict and all(map(is_constant, value)):
            return {key: self.of(item) for key, item in value.items()}
        if kind is FunctionType and not value.__closure__ and not value.__defaults__ and not value.__kwdefaults__:
            return value
        function, *args = _recipe(value)
        return Build(function, tuple(map(self.of, args)))


def _recipe(value: Any) -> tuple[Any, ...]:
    """A function and its arguments, which make an object like `value`."""
    kind = type(value)
    if kind is slice:
        return slice, value.start, value.stop, value.step
    if kind is MethodType:
        return MethodType, value.__func__, value.__self__
    if kind is BuiltinMethodType:
        return getattr, value.__self__, value.__name__
    if kind is functools.partial:
        return _partial, value.func, value.args, dict(value.keywords)
    if kind is FunctionType:
        blank = functools.partial(_function, value.__code__, value.__globals__)
        return blank, value.__defaults__, value.__kwdefaults__, value.__closure__ or ()
    if kind is CellType:
        return _cell, items_of(value)
    if kind is deque:
        return deque, list(value), value.maxlen
    if kind is defaultdict:
        return defaultdict, value.default_factory, dict(value)
    if kind in (set, frozenset):
        return kind, list(value)
    if isinstance(value, tuple):
        return getattr(kind, "_make", kind), tuple(value)
    if isinstance(value, np.ndarray):
        return (value.copy().copy,)
    base: Any = next((each for each in (OrderedDict, dict, list) if isinstance(value, each)), object)
    try:
        base.__new__(kind)  # which refuses a class that has state of its own in C
    except TypeError:
        raise Unrecordable(f"makes a {kind.__name__}, which a replay cannot make again") from None
    return functools.partial(_instance, kind, base), items_of(value), attributes_of(value)


def _partial(function: Kernel, args: tuple[Any, ...], keywords: dict[str, Any]) -> Kernel:
    return functools.partial(function, *args, **keywords)


def _function(code: Any, scope: dict[str, Any], defaults: Any, keywords: Any, cells: tuple[CellType, ...]) -> Kernel:
    function = FunctionType(code, scope, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function


def _cell(items: Sequence[Any]) -> Any:
    return refill(CellType(), items, {})


def _instance(kind: type, base: Any, items: Sequence[Any] | None, attributes: dict[str, Any]) -> Any:
    return refill(base.__new__(kind), items, attributes)


def refill(value: Any, items: Sequence[Any] | None, attributes: dict[str, Any]) -> Any:
    """Give `value` these `items_of`, if any, and just these attributes, without running the methods of its class."""
    base: Any = next((each for each in (OrderedDict, dict, list, deque, set) if isinstance(value, each)), None)
    if items is not None and base is not None:
        base.clear(value)
        for part in zip(items[::2], items[1::2]) if isinstance(value, dict) else zip(items):
            (base.__setitem__ if isinstance(value, dict) else set.add if base is set else base.append)(value, *part)
    elif items is not None:
        value.cell_contents = items[0]
        if items[0] is MISSING:
            del value.cell_contents
    own, slots = getattr(value, "__dict__", None), slots_of(kind_of(value))
    if own is not None and own is not value:
        own.clear()
        own.update({name: item for name, item in attributes.items() if name not in slots})
    for name in slots:
        if name in attributes and not is_unchanged(getattr(value, name, MISSING), attributes[name]):
            object.__setattr__(value, name, attributes[name])
    return value


def is_unchanged(old: object, new: object) -> bool:
    """An attribute that is a number in C, such as a generator's address, is a new object each time that it is read."""
    return old is new or (type(old) is type(new) and type(old) in (int, float) and repr(old) == repr(new))
