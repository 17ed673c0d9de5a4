"""Keeps `torch.compile` out of the library.

A sharded model goes to `hp.compile` instead, and other compiled code runs distributed ops eagerly between its graphs.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from torch import nn

from hyper_parallel.capture.compiled import Compiled
from hyper_parallel.frameworks.torch import private
from hyper_parallel.tensor import is_dtensor


def exempt_from_compilation() -> None:
    """Mark the library's code directly: `torch.compiler.disable` takes seconds to import and slows every call."""
    private.skip_compilation(
        code
        for name, module in list(sys.modules.items())
        if name.startswith("hyper_parallel.") and not name.startswith("hyper_parallel.demo")
        for code in _code_in(module, name)
    )
    private.intercept_compiled_modules(_replaying)


def _replaying(model: nn.Module) -> Compiled | None:
    return Compiled(model, "eager") if any(map(is_dtensor, model.parameters())) else None


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """PyTorch calls some of our closures directly."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _code_in(namespace: ModuleType | type, module: str) -> Iterator[CodeType]:
    for member in vars(namespace).values():
        if isinstance(member, (property, classmethod, staticmethod)):
            member = member.fget if isinstance(member, property) else member.__func__
        if isinstance(member, FunctionType) and member.__module__ == module:
            yield from _with_inner(member.__code__)
        elif isinstance(member, type) and member.__module__ == module and not isinstance(namespace, type):
            yield from _code_in(member, module)
