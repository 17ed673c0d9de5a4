"""Keeps DTensors out of MindSpore's compilers, which never call the hook and would compute on the shell.

A function under `ms.jit` that meets a DTensor runs uncompiled. The other ways of compiling raise.
"""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from mindspore import nn

from hyper_parallel.base import LayoutError
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, MindSporeDTensor

_TRACE = 'ms.jit(capture_mode="trace")'
_BYTECODE = 'ms.jit(capture_mode="bytecode")'


class _MetDTensor(LayoutError):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"A DTensor cannot enter {how}, because compiled graphs bypass its layout. Use PyNative mode, where a "
            "function under the default ms.jit runs uncompiled, or compile a function inside hp.custom_shard."
        )


class _Sightings:
    """Tells whether a compiler came across a DTensor, be it in a closure, a global or an attribute."""

    def __init__(self) -> None:
        self.seen = False
        self.owners: weakref.WeakSet[object] = weakref.WeakSet()  # a second call skips the compiler, and sees nothing

    def note(self) -> None:
        self.seen = True

    def refuse_if_seen(self, owner: object, how: str) -> None:
        if self.seen or owner in self.owners:
            self.owners.add(owner)
            raise _MetDTensor(how)

    def watch(self, compile: Callable[[], object], owner: object, how: str) -> object:
        self.seen = False
        try:
            return compile()
        finally:
            self.refuse_if_seen(owner, how)


_sightings = _Sightings()


def is_sharded(block: object) -> bool:
    """Whether `block` is a Cell with distributed parameters."""
    return isinstance(block, nn.Cell) and holds_dtensor(block.get_parameters())


def _jit_call(original: Original, executor: private.JitExecutor, *args: Any, **kwargs: Any) -> object:
    if not (
        holds_dtensor((args, *kwargs.values())) or is_sharded(executor.obj) or _owner(executor) in _sightings.owners
    ):
        try:
            return original(executor, *args, **kwargs)
        except _MetDTensor:
            pass
    if private.is_graph_transform(executor.fn):
        raise _MetDTensor("a graph transform such as ms.vmap, ms.jacrev or ms.jacfwd")
    return executor.fn(*args, **kwargs)


def _owner(executor: private.JitExecutor) -> object:
    return executor.obj if isinstance(executor.obj, nn.Cell) else executor.fn


def _jit_compile(original: Original, executor: private.JitExecutor, *args: Any, **kwargs: Any) -> object:
    return _sightings.watch(lambda: original(executor, *args, **kwargs), _owner(executor), "ms.jit")


def _cell_compile(
    original: Original, executor: private.CellCompiler, cell: nn.Cell, *args: Any, **kwargs: Any
) -> object:
    if holds_dtensor((args, *kwargs.values())) or is_sharded(cell):
        raise _MetDTensor("graph mode")
    return _sightings.watch(lambda: original(executor, cell, *args, **kwargs), cell, "graph mode")


def _bytecode_begin(original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if holds_dtensor((args, *kwargs.values())) or any(map(is_sharded, args)):
        raise _MetDTensor(_BYTECODE)
    _sightings.seen = False
    original(args, kwargs)


def _bytecode_end(original: Original, context: private.BytecodeCapture, *error: Any) -> None:
    original(context, *error)
    _sightings.refuse_if_seen(context, _BYTECODE)


def _refuse_in_trace(*_: Any) -> NoReturn:
    private.abandon_trace()
    raise _MetDTensor(_TRACE)


def _trace_begin(original: Original, name: str, *args: Any, **kwargs: Any) -> object:
    """A trace would record the local ops, and bake in whatever the collectives gave the first time."""
    if holds_dtensor(args):
        raise _MetDTensor(_TRACE)
    started = original(name, *args, **kwargs)
    vars(ADAPTERS)["call"] = _refuse_in_trace
    return started


def _trace_end(original: Original, *args: Any, **kwargs: Any) -> object:
    vars(ADAPTERS).pop("call", None)
    return original(*args, **kwargs)


def install() -> None:
    private.on_compiler_visit(MindSporeDTensor, _sightings.note)
    private.around("jit call", _jit_call)
    # Uncompiled, nn.Adam would log for each parameter in each step that MindSpore's own code makes a deprecated call.
    private.around("python type", lambda _, obj: private.dtype_of_python_type(obj))
    private.around("jit compile", _jit_compile)
    private.around("cell compile", _cell_compile)
    private.around("bytecode begin", _bytecode_begin)
    private.around("bytecode end", _bytecode_end)
    private.around("trace begin", _trace_begin)
    private.around("trace end", _trace_end)
