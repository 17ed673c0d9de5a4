"""Finds the user's own code on the stack."""

import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hyper_parallel.base.callers import stack_tops
from hyper_parallel.base.modules import Module, is_module, modules_of

_LIBRARIES = ("hyper_parallel", "mindspore", "torch", "numpy", "contextlib")
_CALLING_MODELS = {
    "_call_impl": "torch.nn.modules.module",
    "__call__": "mindspore.nn.cell",
    "call": "hyper_parallel.training.fully_shard.layers",
    "run_step": "hyper_parallel.capture.compiled",
}  # and where they are
_last_paths: dict[int, str] = {}  # of the layers of the model that was walked last, by their ids

Line = tuple[str, int]
"""A file and the number of a line in it."""


def user_frame(start: FrameType | None = None) -> tuple[FrameType, int]:
    """The innermost frame outside this library and the frameworks, and its `stacklevel` as seen by the caller."""
    frame, level = start or sys._getframe(1), 1
    while frame.f_back is not None and _is_library(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_line(start: FrameType | None = None) -> str:
    """The user's "file:line" that led here, or to `start`, which may be a running frame of another thread."""
    for top in [start] if start else stack_tops(sys._getframe(1)):
        frame, _ = user_frame(top)
        if not _is_library(frame.f_globals.get("__name__", "")):
            break
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_stack() -> tuple[Line, ...]:
    """All the user's lines that led here, from the innermost. Without any, the thread's outermost line."""
    lines = []
    frame: FrameType | None
    for frame in stack_tops(sys._getframe(1)):  # with its own, all their locals would last until a garbage collection
        while frame is not None:
            if not _is_library(frame.f_globals.get("__name__", "")):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            outermost, frame = frame, frame.f_back
    return tuple(lines) or ((outermost.f_code.co_filename, outermost.f_lineno),)


def model_call() -> dict[str, Any] | None:
    """The locals of the running call of the outermost model. What is added to them lasts as long as that call."""
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame is not None:
        name = frame.f_code.co_name
        if name in _CALLING_MODELS and frame.f_globals.get("__name__") == _CALLING_MODELS[name]:
            outermost = frame
        frame = frame.f_back
    return None if outermost is None else outermost.f_locals


def called_name(default: str) -> str:
    """The framework's function that the user called. A frame that serves one has its name in the local `user_call`."""
    frame, (user, _) = sys._getframe(1), user_frame()
    while frame is not user and frame.f_back is not None:
        if "user_call" in frame.f_code.co_varnames:
            default = frame.f_locals["user_call"]
        frame = frame.f_back
    return default


def running_module() -> str:
    """The path of the innermost layer whose code is running, within the outermost model. Empty outside a model."""
    running = []
    for frame in _frames(sys._getframe(1)):
        if frame.f_code.co_name in ("forward", "construct", "__call__", "_call_impl", "_wrapped_call_impl"):
            running += [owner for owner in [frame.f_locals.get("self")] if is_module(owner)]
    if not running:
        return ""
    layer, model = running[0], running[-1]
    return _path_in(model, layer) or type(layer).__name__


def _path_in(model: Module, layer: Module) -> str:
    """A walk for each call would make the cost of a trace grow with the square of the layers."""
    modules, found = modules_of(model), model
    path = _last_paths.get(id(layer), "")
    for name in path.split(".") if path else ():
        found = None if found is None else modules.children(found).get(name)
    if found is not layer:
        _last_paths.clear()
        _last_paths.update((id(module), path) for path, module in reversed(list(modules.walk(model))))
    return _last_paths.get(id(layer), "")


def _frames(start: FrameType) -> Iterator[FrameType]:
    """From `start` outwards. Those of a backward pass on another thread go on with the ones that started it."""
    frame: FrameType | None
    for frame in stack_tops(start):
        while frame is not None:
            yield frame
            frame = frame.f_back


@functools.cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("hyper_parallel.demo")
