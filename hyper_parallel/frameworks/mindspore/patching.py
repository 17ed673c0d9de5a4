"""Patches that prove, as they are made, that calls do come through them."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType, ModuleType
from typing import Any, NamedTuple

import mindspore as ms

from hyper_parallel.base import install_command

Original = Callable[..., Any]
"""MindSpore's own function, which a wrapper gets as its first argument."""

Probe = Callable[[], object]
"""Either makes a public call that must arrive at a patch, or returns what MindSpore's code would call there."""


class Seam(NamedTuple):
    """A function of MindSpore's that is wrapped, by its owner and name."""

    owner: type | ModuleType | CellType
    name: str
    probe: Probe
    interrupt: bool = True  # whether the probe's call ends when it arrives


class _Arrived(Exception):
    """Ends a probe's call at the patch, so that no kernel runs, no device starts and autograd records nothing."""


def ineffective(seam: str) -> ImportError:
    return ImportError(
        f"hyper_parallel cannot hook into {seam!r} of MindSpore {ms.__version__}, so DTensors could give wrong "
        f"results. Uninstall MindSpore, run {install_command('mindspore')}, and "
        "remove any other package that patches MindSpore."
    )


@contextlib.contextmanager
def reporting(seam: str) -> Iterator[None]:
    """For a block that patches or inspects `seam`, where any error means that MindSpore is not as expected."""
    try:
        yield
    except Exception as error:
        raise ineffective(seam) from error


class Patch:
    """Holds the function that patched calls go to, so that a probe can stand in for it for a moment."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target

    def prove(self, seam: str, probe: Probe, installed: object = None, interrupt: bool = True) -> None:
        """Raise unless `probe` arrives here, or returns `installed`, the function that leads here."""
        target, prober, arrived, found = self.target, threading.get_ident(), False, None

        def notice(*args: Any, **kwargs: Any) -> object:
            nonlocal arrived
            if threading.get_ident() == prober:
                arrived = True
                if interrupt:
                    raise _Arrived
            return target(*args, **kwargs)

        self.target = notice
        try:
            with reporting(seam), contextlib.suppress(_Arrived):
                found = probe()
        finally:
            self.target = target
        if not arrived and (installed is None or getattr(found, "__func__", found) is not installed):
            raise ineffective(seam)


def wrap(label: str, seam: Seam, wrapper: Callable[..., Any]) -> None:
    """Make calls through `seam` go to ``wrapper(original, *args, **kwargs)``, or raise ImportError."""
    patch = Patch(wrapper)
    with reporting(label):
        original = getattr(seam.owner, seam.name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> object:
            return patch.target(original, *args, **kwargs)

        setattr(seam.owner, seam.name, wrapped)
    patch.prove(label, seam.probe, wrapped, seam.interrupt)


def looked_up(caller: Callable[..., Any], path: str, on: type | None = None) -> Any:
    """What the dotted `path` in the code of `caller` stands for now: a global, or with `on` an attribute of `self`."""
    function = inspect.unwrap(caller)
    first, *rest = names = path.split(".")
    if not set(names) <= _names_in(function.__code__):
        raise LookupError(f"{function.__qualname__} does not use {path}.")
    return functools.reduce(getattr, rest, getattr(on, first) if on else function.__globals__[first])


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
