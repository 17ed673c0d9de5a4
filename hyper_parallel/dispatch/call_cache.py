"""A look-up in front of the dispatcher, which takes a repeated call straight to the executable that it ended in.

That skips the adapter, whose translation of a view or a reduction takes longer than the kernel. The terms for a cached
function are that it reads nothing but its settings and the specs and strides of its tensors, and that it passes its
tensors on in their order.
"""

import functools
import marshal
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hyper_parallel.base import BoundedCache, LayoutError, name_the_call
from hyper_parallel.dispatch import registry
from hyper_parallel.dispatch.describe import NUMERIC
from hyper_parallel.dispatch.dispatcher import Dispatched, observed
from hyper_parallel.dispatch.executor import Args, Kwargs
from hyper_parallel.dispatch.keys import argument_keys
from hyper_parallel.launch.world import on_transport_change
from hyper_parallel.tensor import DTensor

Function = Callable[..., Any]

_SETTINGS = (int, bool, str, type(None))


class _Entry(NamedTuple):
    run: Callable[[Args, Kwargs], Any]  # of the executable
    settings: Args  # the op's arguments, with gaps for the operands
    places: tuple[tuple[int, int], ...]  # of each operand among the op's arguments, and among the function's
    strides: tuple[int, ...] | None  # of the result


calls: BoundedCache[_Entry | tuple[()]] = BoundedCache(4096)
"""An empty entry stands for a call that has to take the whole way each time."""

_recent = calls.recent
on_transport_change(calls.clear)
registry.on_change(calls.clear)


def cached(
    function: Function, name: str, operands: tuple[type, ...] = (), unless: Callable[[], bool] = bool
) -> Function:
    """`function`, known to users as `name`, behind the cache. No call is looked up while `unless()` holds.

    Numbers and plain tensors of the types `operands` are treated as DTensors are: passed on, with their values unread.
    """
    keys, counts_ints = argument_keys(NUMERIC), int not in operands

    def run(*args: Any, **kwargs: Any) -> Any:
        if unless() or observed.get() is not None:  # an outer call must see the dispatch
            return function(*args, **kwargs)
        if kwargs and float in map(type, kwargs.values()):  # which is no setting
            return function(*args, **kwargs)
        parts: list[Hashable] = [function, _settings_key(kwargs) if kwargs else None]
        for arg in args:
            kind = type(arg)
            if kind is int and counts_ints:
                parts.append(arg)
            elif isinstance(arg, DTensor):
                parts += arg.spec, arg.whole_strides
            else:
                parts.append(keys[kind](arg) if kind in operands else _settings_key(arg))
        key = tuple(parts)
        entry = _recent.get(key)
        if not entry:
            return _first_call(key, function, args, kwargs, operands) if entry is None else function(*args, **kwargs)
        execute, settings, places, strides = entry
        arguments = list(settings)
        for place, source in places:
            arguments[place] = args[source]
        try:
            result = execute(arguments, {})
        except LayoutError as error:
            name_the_call(error, name)
            raise
        if strides:
            result.whole_strides = strides
        return result

    return functools.wraps(function)(run)


def cached_operator(
    function: Function, name: str, operands: tuple[type, ...], unless: Callable[[], bool] = bool
) -> Function:
    """`cached`, with a quicker way to the entries of a binary operator on contiguous tensors."""
    keys, general = argument_keys(NUMERIC), cached(function, name, operands, unless)

    def run(x: DTensor, other: Any) -> Any:
        kind, entry = type(other), None
        if kind is type(x):
            entry = _recent.get((function, None, x.spec, x.whole_strides, other.spec, other.whole_strides))
        elif kind in operands:
            entry = _recent.get((function, None, x.spec, x.whole_strides, keys[kind](other)))
        if not entry or entry.strides or unless() or observed.get() is not None:
            return general(x, other)
        try:
            return entry.run((x, other), {})
        except LayoutError as error:
            name_the_call(error, name)
            raise

    return functools.wraps(function)(run)


def exempt() -> None:
    """Say that the call being served breaks the cache's terms, so that its repeats must take the whole way too."""
    dispatched = observed.get()
    if dispatched is not None:
        dispatched.append(None)


def _settings_key(value: object) -> Hashable:
    try:
        return marshal.dumps(value, 2)  # type: ignore[arg-type]  # tells 1, 1.0 and True apart
    except ValueError:
        return b""  # it is no setting, and so no entry has this key


def _is_setting(value: Any) -> bool:
    """Whether `value` holds only numbers that count, flags and names. A float may change with every step."""
    kind = type(value)
    return kind in _SETTINGS or (kind in (tuple, list) and all(map(_is_setting, value)))


def _split(args: Args, operands: tuple[type, ...]) -> tuple[list[int], list[Any]]:
    """The places of the operands, and the arguments with None in those."""
    places, settings = [], list(args)
    for place, arg in enumerate(args):
        if isinstance(arg, DTensor) or type(arg) in operands:
            places.append(place)
            settings[place] = None
    return places, settings


def _first_call(key: Hashable, function: Function, args: Args, kwargs: Kwargs, operands: tuple[type, ...]) -> Any:
    """Run a call, and make an entry for it if it was one op on the call's own operands, and nothing else."""
    sources, settings = _split(args, operands)
    if not _is_setting([*settings, *kwargs.values()]):
        return function(*args, **kwargs)
    dispatched: list[Dispatched | None] = []
    token = observed.set(dispatched)
    try:
        result = function(*args, **kwargs)
    finally:
        observed.reset(token)
    call = dispatched[0] if len(dispatched) == 1 else None
    is_one_op = call is not None and call.result is result and isinstance(result, DTensor) and not call.kwargs
    calls.put(key, _entry_of(call, args, sources, operands) if call and is_one_op else ())
    return result


def _entry_of(call: Dispatched, args: Args, sources: list[int], operands: tuple[type, ...]) -> _Entry | tuple[()]:
    (places, settings), decision = _split(call.args, operands), call.executable.decision
    pairs = tuple(zip(places, sources))
    if (
        len(places) != len(sources)
        or any(call.args[place] is not args[source] for place, source in pairs)
        or not _is_setting(settings)
        or not getattr(call.func, "lasts", True)
        or (decision.returns_view and call.executable.moves)  # its errors name the call, which only the adapter knows
    ):
        return ()
    settings = marshal.loads(marshal.dumps(settings))  # the caller may change a list of them
    return _Entry(call.executable.run, settings, pairs, None if decision.writes else call.result.whole_strides)
