"""Keeps `torch.compile` out of the library, so that compiled code runs distributed ops eagerly between its graphs."""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch


def exempt_from_compilation() -> None:
    """Mark the library's code directly: `torch.compiler.disable` takes seconds to import and slows every call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)  # and all that it calls
    for name, module in list(sys.modules.items()):
        if name.startswith("hyper_parallel.") and not name.startswith("hyper_parallel.demo"):
            for code in _code_in(module, name):
                frames.set_code_exec_strategy(code, skip)


def _code_in(namespace: Any, module: str) -> Iterator[CodeType]:
    for member in vars(namespace).values():
        if isinstance(member, (property, classmethod, staticmethod)):
            member = member.fget if isinstance(member, property) else member.__func__
        if isinstance(member, FunctionType) and member.__module__ == module:
            yield member.__code__
        elif isinstance(member, type) and member.__module__ == module and not isinstance(namespace, type):
            yield from _code_in(member, module)
