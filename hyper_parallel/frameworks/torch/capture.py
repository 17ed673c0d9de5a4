"""Shows `hp.compile` the calls that a step makes in PyTorch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from hyper_parallel.base import Array, Kernel
from hyper_parallel.base.recording import Kind, listener, recorded
from hyper_parallel.capture import Frontend, Mode, Recorder, Tape
from hyper_parallel.capture.state import add_constant_types
from hyper_parallel.capture.windows import with_fewer_waits
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import accumulators
from hyper_parallel.frameworks.torch.call_kinds import kind_of
from hyper_parallel.frameworks.torch.defaults import with_withheld
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK, TorchDTensor
from hyper_parallel.tensor import DTensor, is_strict
from hyper_parallel.tensor.gradients.deferral import deferring
from hyper_parallel.tensor.strict import strict

# What a DTensor does for itself, where no mode sees it.
_MEMBERS = (
    *("grad", "data", "requires_grad_", "detach_", "retain_grad", "set_", "share_memory_", "numpy", "__array__"),
    *("item", "tolist", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__"),
    *("__format__", "__repr__", "__copy__", "__deepcopy__", "register_hook", "register_post_accumulate_grad_hook"),
    *("is_leaf", "retains_grad", private.GRAD_ALIAS, *private.TENSOR_ATTRIBUTES),
)
_OPAQUE: dict[type, tuple[str, ...]] = {  # and the methods that are call-outs
    torch.optim.Optimizer: ("step", "zero_grad"),
    torch.optim.lr_scheduler.LRScheduler: ("step", "get_last_lr"),
    torch.amp.GradScaler: ("scale", "unscale_", "step", "update", "get_scale"),
    RemovableHandle: ("remove",),
}
_ABSENT = object()


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._is_alone = recorder, not _other_modes()

    def __torch_function__(
        self, func: Kernel, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = with_withheld(func, kwargs or {})
        is_distributed = any(issubclass(each, DTensor) for each in types)
        kind = kind_of(func, args, kwargs, is_distributed) if self._recorder.is_listening else None
        if kind is None:
            return func(*args, **kwargs)
        types = [each for each in types if each is not torch.Tensor]  # which only functions written in Python list
        if kind is Kind.DISTRIBUTED and not (self._is_alone and all(issubclass(each, TorchDTensor) for each in types)):
            kind = Kind.CALL_OUT  # another mode or subclass must see the call
        return self._recorder.call(kind, func, args, kwargs, functools.partial(self._inside, func, types))

    def _inside(self, func: Kernel, types: Sequence[type], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return types[0].__torch_function__(func, types, args, kwargs)  # type: ignore[attr-defined]


def _other_modes() -> list[TorchFunctionMode]:
    return [mode for mode in private.function_modes() if not isinstance(mode, _Watcher)]


class _Patches:
    """What must be intercepted only while some thread records."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _apply(self) -> None:
        for name in _MEMBERS:
            self._set(TorchDTensor, name, _as_call_out(getattr(TorchDTensor, name)))
        for owner, methods in _OPAQUE.items():
            self._set(owner, "__getattribute__", _watching_attributes(methods))
        self._undo.enter_context(private.checkpoints_through(recorded(Kind.WRAPS)))

    def _set(self, owner: type, name: str, member: object) -> None:
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, member)
        self._undo.callback(*((delattr, owner, name) if old is _ABSENT else (setattr, owner, name, old)))


def _as_call_out(member: Any) -> Any:
    if isinstance(member, property):
        return property(*(part and _as_call_out(part) for part in (member.fget, member.fset, member.fdel)))
    return recorded(Kind.CALLS_BACK if "hook" in member.__name__ else Kind.CALL_OUT)(member)


def _watching_attributes(methods: tuple[str, ...]) -> Kernel:
    def attribute(self: object, name: str) -> Any:
        recorder = listener.get()
        if isinstance(recorder, Recorder) and name != "__class__":
            if name in methods:
                return functools.partial(recorded(Kind.CALLS_BACK)(_call_method), self, name)
            recorder.note_exposure(name)
        return object.__getattribute__(self, name)

    return attribute


def _call_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


@functools.cache
def _device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


def _autocast_types() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple(
        [(each, torch.get_autocast_dtype(each)) for each in _device_types() if torch.is_autocast_enabled(each)]
    )


@contextlib.contextmanager
def _autocasting(types: tuple[tuple[str, torch.dtype], ...]) -> Iterator[None]:
    wanted = dict.fromkeys(dict(_autocast_types())) | dict(types)
    with contextlib.ExitStack() as stack:
        for device, dtype in wanted.items():
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        yield


@contextlib.contextmanager
def _deferring(enabled: bool) -> Iterator[None]:
    token = deferring.set(enabled)
    try:
        with accumulators.deferred_reduction(enabled):
            yield
    finally:
        deferring.reset(token)


def _generator_states(generators: Sequence[torch.Generator]) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in generators]


def _with_graphs(tape: Tape) -> Tape:
    from hyper_parallel.frameworks.torch.inductor.regions import with_graphs  # which takes seconds to import

    return with_graphs(tape)


class TorchFrontend(Frontend):
    xp = FRAMEWORK
    opaque = tuple(_OPAQUE)
    modes = (
        Mode(is_strict, strict),
        Mode(deferring.get, _deferring),
        Mode(torch.is_inference_mode_enabled, torch.inference_mode),
        Mode(_autocast_types, _autocasting),
        Mode(torch.is_grad_enabled, torch.set_grad_enabled),
    )

    def __init__(self) -> None:
        self.backends = {"eager": (with_fewer_waits,), "inductor": (_with_graphs,)}
        self._patches = _Patches()

    @contextlib.contextmanager
    def watching(self, recorder: Recorder) -> Iterator[None]:
        with self._patches.applied(), _Watcher(recorder):
            yield

    def unwatched(self) -> contextlib.AbstractContextManager[object]:
        modes = private.function_modes()
        return private.without_top_mode() if modes and isinstance(modes[-1], _Watcher) else contextlib.nullcontext()

    def describe_plain(self, x: Array) -> Hashable:
        if x.layout is not torch.strided or x.is_nested:
            return x.size() if not x.is_nested else None, None, x.dtype, x.device, x.requires_grad
        return x.shape, x.stride(), x.dtype, x.device, x.requires_grad

    def stand_in(self, description: Any) -> Array:
        shape, strides, dtype, device, requires_grad = description
        x = torch.empty_strided(shape or (), strides or [0] * len(shape or ()), dtype=dtype, device=device)
        return x.requires_grad_(requires_grad)

    def is_tracked(self, description: Any) -> bool:
        return bool(description[-1])

    def detached(self, x: Array) -> Array:
        return self.xp.untracked(x)

    def settings(self) -> Hashable:
        modes = [getattr(mode, "device", type(mode)) for mode in _other_modes()] if private.is_mode_active() else ()
        return torch.get_default_dtype(), private.attention_kernels(), *modes

    def surroundings(self, reachable: Sequence[object]) -> Callable[[], object]:
        generators = [torch.default_generator, *(each for each in reachable if isinstance(each, torch.Generator))]
        for backend in (getattr(torch, each, None) for each in _device_types()[1:]):
            generators += getattr(backend, "default_generators", ())

        def read() -> object:
            with private.without_any_torch_function(), private.without_torch_dispatch():
                return _generator_states(generators), private.saving_hooks()

        return read

    def can_record(self) -> bool:
        return not (private.is_transforming() or private.is_in_forward_mode() or any(private.GLOBAL_MODULE_HOOKS))


add_constant_types(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, *private.OPERATOR_TYPES)
FRONTEND = TorchFrontend()
