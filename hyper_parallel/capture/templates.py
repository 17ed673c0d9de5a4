"""Arguments and results with holes, which a replay fills with its own tensors."""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from hyper_parallel.base import Kernel
from hyper_parallel.capture.state import Unrecordable, attributes_of, contents_of, is_constant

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
        return blank, value.__defaults__, value.__kwdefaults__, tuple(map(contents_of, value.__closure__ or ()))
    if kind in (set, frozenset):
        return kind, list(value)
    if isinstance(value, tuple):
        return getattr(kind, "_make", kind), tuple(value)
    if kind.__name__ == "ndarray":
        return (value.copy().copy,)
    base = next(each for each in kind.__mro__ if each in _BASES or not each.__flags__ & _WRITTEN_IN_PYTHON)
    if base not in _BASES or (base is object and kind.__new__ is not object.__new__ and not hasattr(value, "__dict__")):
        raise Unrecordable(f"makes a {kind.__name__}, which a replay cannot make again")
    return functools.partial(_instance, kind, base), items_of(value), attributes_of(value)


_BASES = (OrderedDict, defaultdict, dict, list, deque, object)
_WRITTEN_IN_PYTHON = 1 << 9


def _partial(function: Kernel, args: tuple[Any, ...], keywords: dict[str, Any]) -> Kernel:
    return functools.partial(function, *args, **keywords)


def _function(code: Any, scope: dict[str, Any], defaults: Any, keywords: Any, contents: tuple[Any, ...]) -> Kernel:
    function = FunctionType(code, scope, None, defaults, tuple(map(CellType, contents)))
    function.__kwdefaults__ = keywords
    return function


def items_of(value: Any) -> list[Any]:
    """What `refill` takes of a container."""
    if isinstance(value, dict):
        return list((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))
    return list(value) if isinstance(value, (list, deque, set)) else []


def _instance(kind: type, base: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
    instance = base.__new__(kind)
    if base is deque:
        deque.__init__(instance, (), attributes.get("maxlen"))
    return refill(instance, items, attributes)


def refill(value: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
    """Give `value` these items and attributes and no others, without running the methods of its class."""
    base: Any = next((each for each in (OrderedDict, dict, list, deque, set) if isinstance(value, each)), None)
    if base is not None:
        base.clear(value)
    if isinstance(value, dict):
        for key, item in items:
            base.__setitem__(value, key, item)
    elif base is not None:
        (set.update if base is set else base.extend)(value, items)
    own = getattr(value, "__dict__", None)
    if own is not None and own is not value:
        own.clear()
    for name, item in attributes.items():
        if own is not None and not hasattr(type(value), name):
            own[name] = item
        elif not (base is deque and name == "maxlen"):
            object.__setattr__(value, name, item)
    return value
