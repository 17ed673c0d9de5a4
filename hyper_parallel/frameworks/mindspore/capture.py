"""Shows `hp.compile` the calls that a step makes in MindSpore.

A dispatch mode is shown other objects than the caller's, so calls are caught where Python makes them. The mode only
notices an op that has come some other way, and then the step runs eagerly.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, amp, nn
from mindspore.experimental import optim

from hyper_parallel.base import Array, Kernel
from hyper_parallel.base.callers import InheritedVar
from hyper_parallel.base.recording import Kind, listener, not_replayable, recorded, under_way, unrecorded
from hyper_parallel.base.tree import Tree
from hyper_parallel.capture import Frontend, Mode, Recorder
from hyper_parallel.capture.state import add_constant_types, is_library
from hyper_parallel.capture.windows import with_fewer_waits
from hyper_parallel.frameworks.mindspore import host, private, watching
from hyper_parallel.frameworks.mindspore.autograd.gradients import is_higher_order
from hyper_parallel.frameworks.mindspore.call_kinds import UNRECORDED, kind_of
from hyper_parallel.frameworks.mindspore.loops.train_step import call_cell
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.modules import MODULES
from hyper_parallel.frameworks.mindspore.operators import SHORTCUTS
from hyper_parallel.frameworks.mindspore.parameter import DistributedParameter
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK, READERS, MindSporeDTensor
from hyper_parallel.frameworks.mindspore.watching import Member
from hyper_parallel.tensor import is_strict
from hyper_parallel.tensor.gradients.deferral import deferring
from hyper_parallel.tensor.strict import strict

_ASSIGN = private.SEAMS["assign value"].name
_CALL_OUTS: dict[type, tuple[str, ...]] = {
    Tensor: (*private.PLAIN_READERS, _ASSIGN, "set_dtype", "requires_grad_", "move_to", "register_hook"),
    MindSporeDTensor: (
        *READERS,
        *private.INTERNAL_READERS,
        _ASSIGN,
        "assign_value",
        "contiguous",
        "__copy__",
        "__repr__",
    ),
    DistributedParameter: (_ASSIGN, "assign_value", "set_data", "set_dtype", "clone"),
    ms.Generator: private.GENERATOR_METHODS,
}
_SHARING_MEMORY = ((Tensor, "asnumpy"), (Tensor, "get_bytes"), (Tensor, "to_dlpack"), (host, "memory_of"))
_OPAQUE: dict[type, tuple[str, ...]] = {  # and the methods that are call-outs, besides calling the object
    nn.Optimizer: ("get_lr",),
    optim.Optimizer: (),
    optim.lr_scheduler.LRScheduler: ("step", "get_last_lr"),
    amp.LossScaler: ("scale", "unscale", "adjust"),
}
_CALLING_BACK = ("cell backward hook", "overflow status", "all finite", "sync batch norm", "mint sync batch norm")

_casting: ContextVar[object] = ContextVar("casting", default=None)
"""What the innermost running Cell that `to_float` was called on casts to."""

_is_updating = ContextVar("is_updating", default=False)
"""Whether an optimizer that is compiled on its own is running."""


def _recorder() -> Any:
    return listener.get() if under_way else None


def _op(name: str, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    recorder = _recorder()
    if recorder is None:
        return function(*args, **kwargs)
    if name in UNRECORDED:
        with unrecorded():
            return function(*args, **kwargs)
    return recorder.call(kind_of(name, function, args, kwargs), function, args, kwargs)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any] | InheritedVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Missed(ms.MsDispatchMode):
    def __ms_dispatch__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        not_replayable(f"calls {func.name} through a function that it took from MindSpore earlier")
        return func(*args, **kwargs or {})


def _members() -> Iterator[Member]:
    """All that is replaced while a step is recorded."""
    yield from watching.ops_through(_op)
    for name in (*SHORTCUTS, "__getitem__", "__setitem__"):
        yield watching.through(_op, MindSporeDTensor, name)
    for owner, names in _CALL_OUTS.items():
        yield from ((owner, name, recorded(Kind.CALL_OUT)(getattr(owner, name))) for name in names)
    yield from ((Tensor, name, recorded(Kind.QUESTION)(getattr(Tensor, name))) for name in private.MEMORY_QUESTIONS)
    yield from (watching.through(_sharing_memory, owner, name) for owner, name in _SHARING_MEMORY)
    yield from ((owner, "__getattribute__", _watching_attributes(methods)) for owner, methods in _OPAQUE.items())
    for owner, kind in (MindSporeDTensor, Kind.CALL_OUT), (Tensor, Kind.PURE):
        data = inspect.getattr_static(owner, "data")
        yield owner, "data", property(recorded(kind)(data.__get__), recorded(Kind.CALL_OUT)(data.__set__))
    yield Tensor, "from_numpy", staticmethod(recorded(Kind.PURE)(Tensor.from_numpy))
    yield type(Tensor), "__call__", _constructing(type(Tensor).__call__)
    owner, name = private.CUSTOM_APPLY
    yield owner, name, staticmethod(recorded(Kind.CALLS_BACK)(getattr(owner, name)))


def _sharing_memory(name: str, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    not_replayable(f"hands a tensor's memory to other code, with {name}")
    return function(*args, **kwargs)


def _constructing(construct: Kernel) -> Kernel:
    """A tensor of another class is not seen to be made, so a step that uses one runs eagerly."""

    def call(kind: type, *args: Any, **kwargs: Any) -> Any:
        function = functools.partial(construct, kind)
        return _op("Tensor", function, args, kwargs) if kind is Tensor else function(*args, **kwargs)

    return call


def _watching_attributes(methods: tuple[str, ...]) -> Kernel:
    def attribute(self: object, name: str) -> Any:
        if (recorder := _recorder()) is not None:
            if name in methods:
                return functools.partial(recorded(Kind.CALLS_BACK)(_call_method), self, name)
            for exposed in private.SLOT_TABLES if name == "__dict__" else (name,):  # a Cell's way to its parameters
                recorder.note_exposure(exposed)
        return object.__getattribute__(self, name)

    return attribute


def _call_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _calling_back(original: Original, /, *args: Any, **kwargs: Any) -> Tree:
    return _as(Kind.CALLS_BACK, original, *args, **kwargs)


def _as(kind: Kind, function: Kernel, /, *args: Any, **kwargs: Any) -> Tree:
    recorder = _recorder()
    return function(*args, **kwargs) if recorder is None else recorder.call(kind, function, args, kwargs)


def _loss(original: Original, /, *args: Any, **kwargs: Any) -> Tree:
    is_distributed = holds_dtensor((args, *kwargs.values()))
    return _as(Kind.DISTRIBUTED, original, *args, **kwargs) if is_distributed else original(*args, **kwargs)


def _jit_call(original: Original, executor: private.JitExecutor, /, *args: Any, **kwargs: Any) -> Tree:
    if _is_updating.get() and holds_dtensor(args):  # so it runs uncompiled
        return original(executor, *args, **kwargs)
    return _as(Kind.CALLS_BACK, functools.partial(original, executor), *args, **kwargs)


def _optimizer_step(original: Original, optimizer: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    """MindSpore's own optimizers keep all that changes in tensors, so their steps are compiled on their own."""
    if _recorder() is None or _is_updating.get():
        return original(optimizer, *args, **kwargs)
    if is_library(type(optimizer).__module__) and holds_dtensor(args):
        return _as(Kind.WRAPS, _call_method, functools.partial(_update, optimizer), "__call__", *args, **kwargs)
    return _calling_back(original, optimizer, *args, **kwargs)


def _update(optimizer: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    with _setting(_is_updating, True):
        return optimizer(*args, **kwargs)


def _gradient_function(original: Original, op: private.GradOp, fn: Kernel, *settings: Any, **named: Any) -> Kernel:
    """The function is compiled on its own, unless it is a Cell whose forward pass may have been recorded already."""
    if _recorder() is None or not private.runs_eagerly(op):
        return original(op, fn, *settings, **named)
    kind = Kind.CALLS_BACK if isinstance(fn, nn.Cell) and fn.requires_grad else Kind.WRAPS
    return functools.partial(_as, kind, functools.partial(_gradients, original, op), fn, settings, named)


def _gradients(
    original: Original, op: private.GradOp, fn: Kernel, settings: Tree, named: Tree, /, *args: Any, **kwargs: Any
) -> Tree:
    return original(op, fn, *settings, **named)(*args, **kwargs)


def _recompute(original: Original, /, *args: Any, **kwargs: Any) -> Tree:
    """Without distributed arguments, only the block itself shows that it is sharded."""
    return _as(Kind.WRAPS if holds_dtensor((args, *kwargs.values())) else Kind.CALLS_BACK, original, *args, **kwargs)


def _cell_bprop(original: Original, cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    if private.recomputed_block(cell) is not None and holds_dtensor((args, *kwargs.values())):
        return original(cell, *args, **kwargs)  # which ends in `_recompute`
    return _calling_back(original, cell, *args, **kwargs)


def _cell_call(original: Original, cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    """A Cell that starts a forward pass or casts changes MindSpore's state, and its body is compiled on its own."""
    if _recorder() is not None:
        return _as(Kind.WRAPS, _call_with, functools.partial(private.run_cell, cell), cell, *args, **kwargs)
    with _setting(_casting, cell.mixed_precision_type or _casting.get()):
        return original(cell, *args, **kwargs)


def _call_with(body: Kernel, cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    return _cell_call(functools.partial(call_cell, functools.partial(private.call_with, body)), cell, *args, **kwargs)


class MindSporeFrontend(Frontend):
    xp = FRAMEWORK
    opaque = tuple(_OPAQUE)
    modes = (
        Mode(is_strict, strict),
        Mode(deferring.get, functools.partial(_setting, deferring)),
        Mode(private.amp_strategy, private.casting_by),
        Mode(private.is_grad_enabled, private.grad_enabled),
    )

    def __init__(self) -> None:
        self.backends, self._is_watching = {"eager": (with_fewer_waits,)}, False

    @contextlib.contextmanager
    def watching(self, recorder: Recorder) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._is_watching:
                members = [*_members(), (self, "_is_watching", True)]
                stack.enter_context(watching.replaced(members))
                stack.enter_context(_Missed())
            yield

    def unwatched(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def describe_plain(self, x: Array) -> Hashable:
        return private.description_of(x)

    def stand_in(self, description: Any) -> Array:
        shape, dtype, *_ = description
        return Tensor.from_numpy(np.empty(shape, host.value_type(dtype)))

    def is_tracked(self, description: Any) -> bool:
        return bool(description[3])

    def detached(self, x: Array) -> Array:
        return x.data if private.is_tracked(x) else x

    def settings(self) -> Hashable:
        return private.is_in_forward(), private.is_nested(), is_higher_order.get(), _casting.get()

    def surroundings(self, reachable: Sequence[object]) -> Callable[[], object]:
        """The methods of generators are call-outs, so their state needs no watching."""
        return MODULES.saving_hooks

    def can_record(self) -> bool:
        return private.is_in_pynative_mode()


for _seam in _CALLING_BACK:
    private.around(_seam, _calling_back)
for _seam in ("optimizer step", "experimental optimizer step"):
    private.around(_seam, _optimizer_step)
for _seam in (*private.LOSSES, "get_loss"):
    private.around(_seam, _loss)
for _seam in ("grad", "grad operation"):
    private.around(_seam, _gradient_function)
private.around("jit call", _jit_call)
private.around("recompute", _recompute)
private.around("cell bprop", _cell_bprop)
private.around("cell call", _cell_call)
add_constant_types(ms.Type, ms.Generator)
FRONTEND = MindSporeFrontend()
