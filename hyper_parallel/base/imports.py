"""Other libraries are optional: imports what needs them, and acts on theirs if and when the program imports them."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hyper_parallel.base.errors import install_command


def import_with_extra(name: str, extra: str) -> ModuleType:
    """Import a module of this package that needs the libraries of `extra`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{name} cannot be loaded ({error}). Run {install_command(extra)}.") from error


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module `name`: now if it is loaded, and otherwise as soon as it has been."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watch(name, action))


class _Watch:
    """A finder that lets the others find the module, and has their loader call the action."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, native: Any, action: Callable[[ModuleType], None]) -> None:
        self._native, self._action = native, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__loader__"] = vars(module)["__spec__"].loader = self._native  # some go by the loader's type
        self._native.exec_module(module)
        self._action(module)
