"""Finds the user's own code on the stack."""

import sys
from types import FrameType

_LIBRARIES = ("hyper_parallel", "mindspore", "torch", "numpy", "contextlib")


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this library and the frameworks, and its `stacklevel` as seen by the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and _is_library(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line() -> str:
    frame, _ = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("hyper_parallel.demo")
