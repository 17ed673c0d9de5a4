"""Shows a dry run or a recording the ops that Python code calls, on plain tensors too, for the length of a block."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from hyper_parallel.base import Kernel
from hyper_parallel.frameworks.mindspore import private

Handler = Callable[[str, Kernel, Sequence[Any], dict[str, Any]], Any]
"""Makes a call, given its name, a function that makes it unwatched, and the arguments and keywords of that."""

Member = tuple[object, str, object]
"""A class or a module, a name, and what it is to have under that name."""

_ABSENT = object()


@contextlib.contextmanager
def replaced(members: Iterable[Member]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, member in members:
            old = vars(owner).get(name, _ABSENT)
            setattr(owner, name, member)
            stack.callback(*((delattr, owner, name) if old is _ABSENT else (setattr, owner, name, old)))
        yield


def through(handler: Handler, owner: object, name: str) -> Member:
    """The function or method `name`, whose calls go to `handler`."""
    function, label = getattr(owner, name), name.removesuffix("_instance")
    if name == "__call__":
        return (
            owner,
            name,
            lambda op, *args, **kwargs: handler(type(op).__name__, functools.partial(function, op), args, kwargs),
        )
    return owner, name, lambda *args, **kwargs: handler(label, function, args, kwargs)


def ops_through(handler: Handler) -> list[Member]:
    """A primitive is part of the function that the handler gets, as its first bound argument."""
    members: list[Member] = []
    for owner, name, takes_primitive in private.op_entry_points():
        if owner is private.Executor:
            members.append((owner, name, _legacy(handler, getattr(owner, name))))
        elif takes_primitive:
            members.append((owner, name, functools.partial(_with_primitive, handler, getattr(owner, name))))
        else:
            members.append(through(handler, owner, name))
    return members


def _with_primitive(handler: Handler, function: Kernel, primitive: Any, *args: Any) -> Any:
    return handler(primitive.name, functools.partial(function, primitive), args, {})


def _legacy(handler: Handler, function: Kernel) -> Kernel:
    def run(primitive: Any, executor: private.Executor, name: str, *args: Any) -> Any:
        return function(executor, primitive, name, args)

    return lambda executor, primitive, name, args: handler(
        name, functools.partial(run, primitive, executor, name), args, {}
    )
