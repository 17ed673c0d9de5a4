"""Keeps the recordings of a step, and replays one only where all that it assumed still holds."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

from hyper_parallel.base import Kernel, framework_of
from hyper_parallel.base.callsite import user_frame
from hyper_parallel.base.ledger import ledgers
from hyper_parallel.base.modules import Module, is_module, modules_of
from hyper_parallel.base.recording import listener, under_way
from hyper_parallel.capture.frontend import Frontend, frontend_named
from hyper_parallel.capture.inputs import Inputs, Signature, signature_of
from hyper_parallel.capture.modes import current_modes
from hyper_parallel.capture.recorder import Recorder
from hyper_parallel.capture.replay import Miss, Replay
from hyper_parallel.capture.resuming import Stop
from hyper_parallel.capture.snapshot import Snapshot
from hyper_parallel.capture.state import Arguments, Unrecordable, Wrapper
from hyper_parallel.capture.tape import Tape
from hyper_parallel.dispatch import Args, Kwargs, registry
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Stage, acting_rank
from hyper_parallel.tensor import DTensor
from hyper_parallel.tensor.moves.ballot import Ballots
from hyper_parallel.tensor.stages import running

BACKENDS = ("eager", "inductor")
MOST_RECORDINGS = 16  # of one function, and of ways on from one of those
PATIENCE = 8  # the calls in a row that record, after which most such calls just run
MOST_FAILURES = 3  # to record for one key. The first call of a step often sets something up

_registrations = [0]
registry.on_change(lambda: _registrations.__setitem__(0, _registrations[0] + 1))


class CompileWarning(UserWarning):
    """A compiled function records again and again, or runs eagerly."""


class Key(NamedTuple):
    """All that a recording assumed."""

    given: Signature
    state: Signature
    shared: tuple[int | None, ...]  # where each object of the arguments is in the state
    settings: Hashable

    def difference(self, old: "Key") -> str:
        found = self.given.difference(old.given) or self.state.difference(old.state)
        return found or ("a mode or setting changed" if self.shared == old.shared else "its arguments alias its state")


@dataclasses.dataclass
class Recording:
    """A tape, and the tapes that go on from its misses."""

    tape: Tape
    replay: Replay
    branches: "dict[Hashable, Recording]" = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Entry:
    recording: Recording | None = None
    failures: int = 0
    branches: int = 0


@dataclasses.dataclass
class Statistics:
    """How the calls of a compiled function were served."""

    replayed: int = 0
    recorded: int = 0
    eager: int = 0


class Cache:
    """The recordings of one step."""

    def __init__(self, name: str, backend: str, outer: "Cache | None" = None) -> None:
        self.name, self.backend, self.statistics = name, backend, Statistics()
        self._outer = outer  # the cache of the step, if this is that of one of its layers
        self._frontend: Frontend | None = outer._frontend if outer else None
        self._entries: dict[Key, _Entry] = {}
        self._exposed: list[str] = []
        self._state: Snapshot | None = None
        self._described: tuple[list[Hashable], Signature] | None = None
        self._last_key: Key | None = None
        self._misses = 0  # in a row
        self._refusals = 0  # to even look at a call, in a row
        self._has_warned = False

    @property
    def recordings(self) -> list[Recording]:
        return [entry.recording for entry in self._entries.values() if entry.recording is not None]

    def run_step(self, function: Kernel, args: Args, kwargs: Kwargs, replays: bool = True) -> Any:
        """``function(*args, **kwargs)``. For the check of plain operands, this counts as one call of a model."""
        if (under_way and listener.get() is not None) or acting_rank.get() is not None or ledgers:  # or in a dry run
            return function(*args, **kwargs)
        try:
            found = self._look_up(function, args, kwargs) if self._refusals < MOST_FAILURES else None
        except (Unrecordable, RecursionError) as error:
            self._refusals += 1
            self._warn(f"runs eagerly, because it {error if isinstance(error, Unrecordable) else 'nests too deeply'}")
            found = None
        if found is not None:
            inputs, entry = found
            if entry.recording is None:
                return self._record(entry, inputs, (function, args, kwargs), None, [])
            if replays:
                result = entry.recording.replay.run(inputs)
                if type(result) is Miss:
                    return self._resume(entry, inputs, (function, args, kwargs), result)
                self.statistics.replayed += 1
                return result
        self.statistics.eager += 1
        return function(*args, **kwargs)

    def _look_up(self, function: Kernel, args: Args, kwargs: Kwargs) -> tuple[Inputs, _Entry] | None:
        """None if the call is to run eagerly."""
        frontend = self._frontend = self._frontend or self._find_frontend(function, args, kwargs)
        if not frontend.can_record() or running.turn is not None:
            return None
        inputs, key = self._inputs(frontend, function, args, kwargs)
        entry, last, self._last_key = self._entries.pop(key, None), self._last_key, key
        if entry is None and any(map(_is_on_stage, (*inputs.given.leaves, *inputs.state.leaves))):
            raise Unrecordable("uses a tensor on a stage of a pipeline")
        self._refusals = 0
        self._misses = 0 if entry else self._misses + 1
        is_impatient = self._misses > PATIENCE
        if is_impatient and last is not None:
            self._warn(f"has been recorded {PATIENCE} times in a row, last because {key.difference(last)}")
        self._entries[key] = entry = entry or _Entry()  # the most recent comes last
        if len(self._entries) > MOST_RECORDINGS:
            self._warn(f"has over {MOST_RECORDINGS} recordings, the last because {key.difference(last or key)}")
            del self._entries[next(iter(self._entries))]
        return None if is_impatient or entry.failures >= MOST_FAILURES else (inputs, entry)

    def _inputs(self, frontend: Frontend, function: Kernel, args: Args, kwargs: Kwargs) -> tuple[Inputs, Key]:
        given, state = _walked(frontend.opaque, function, args, kwargs), self._state
        if state is None or not state.has_roots(given.roots) or not state.holds():
            self._state = self._described = None
            state = self._state = Snapshot(given, frontend.opaque, self._exposed)
        descriptions = list(map(frontend.describe, state.leaves))
        if self._described is None or self._described[0] != descriptions:
            self._described = descriptions, signature_of(state, descriptions)
        own = signature_of(given, list(map(frontend.describe, given.leaves)))
        settings = current_modes(frontend), frontend.settings(), current_transport(), _registrations[0]
        key = Key(own, self._described[1], tuple(map(state.places.get, given.places)), settings)
        return Inputs(frontend, given, state), key

    def _find_frontend(self, function: Kernel, args: Args, kwargs: Kwargs) -> Frontend:
        given = _walked((), function, args, kwargs)
        tensors = given.leaves or Snapshot(given, (), ()).leaves
        names = [x.spec.xp.name if isinstance(x, DTensor) else framework_of(x).name for x in tensors]
        frontend = frontend_named(
            next(iter(names or [name for name in ("torch", "mindspore") if name in sys.modules]), "numpy")
        )
        if self.backend not in frontend.backends:
            raise ValueError(
                f"{frontend.xp.name} has no backend {self.backend!r}. Use one of {list(frontend.backends)}."
            )
        return frontend

    def _resume(self, entry: _Entry, inputs: Inputs, call: tuple[Kernel, Args, Kwargs], result: Any) -> Any:
        """Go on from a miss: on a tape that is there, or else in Python."""
        recording, stops = entry.recording, list[Stop]()
        while type(result) is Miss:
            assert recording is not None
            stops.append(Stop(recording.tape, inputs, result))
            inputs = inputs._replace(carried=stops[-1].carried)
            if stops[-1].key not in recording.branches:
                return self._record(entry, inputs, call, recording, stops)
            recording = recording.branches[stops[-1].key]
            result = recording.replay.run(inputs)
        self.statistics.replayed += 1
        return result

    def _record(
        self,
        entry: _Entry,
        inputs: Inputs,
        call: tuple[Kernel, Args, Kwargs],
        trunk: Recording | None,
        stops: Sequence[Stop],
    ) -> Any:
        self.statistics.recorded += 1
        recorder = Recorder(inputs, self._nest, [answer for stop in stops for answer in stop.past()])
        entry.failures += 1  # also if it raises, as a recomputation does to stop early
        result, tape = recorder.run(*call)
        if not recorder.exposed.issubset(self._exposed):
            self._exposed, self._state = sorted(recorder.exposed.union(self._exposed)), None
            self._entries.clear()
        elif tape is None:
            if entry.failures == MOST_FAILURES:
                self._warn(f"runs eagerly, because it {recorder.obstacle}")
        elif trunk is None:
            entry.recording, entry.failures = self._built(inputs.frontend, tape), 0
        elif entry.branches < MOST_RECORDINGS:
            trunk.branches[stops[-1].key] = self._built(inputs.frontend, tape)
            entry.branches, entry.failures = entry.branches + 1, 0
        else:
            entry.failures = MOST_FAILURES
            self._warn(f"runs eagerly, because the value or size at {stops[-1].check.line} keeps changing")
        return result

    def _built(self, frontend: Frontend, tape: Tape) -> Recording:
        rewritten = functools.reduce(lambda each, rewrite: rewrite(each), frontend.backends[self.backend], tape)
        return Recording(tape, Replay(rewritten))

    def _nest(self) -> tuple[Kernel, Kernel]:
        inner = Cache(self.name, self.backend, self)
        return functools.partial(_run_in, inner, False), functools.partial(_run_in, inner, True)

    def _warn(self, problem: str) -> None:
        if self._outer is not None:
            self._outer._warn(problem if problem.startswith("has a layer") else f"has a layer that {problem}")
        elif not self._has_warned:
            self._has_warned = True
            remedy = (
                "Its results are right. To have it replayed, pass what changes as a tensor, or move it out of the step."
            )
            warnings.warn(f"The compiled {self.name} {problem}. {remedy}", CompileWarning, user_frame()[1])


def _is_on_stage(x: object) -> bool:
    return isinstance(x, DTensor) and isinstance(x.spec.layout.mesh, Stage)


def _run_in(cache: Cache, replays: bool, function: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return cache.run_step(function, args, kwargs, replays)


def _walked(opaque: tuple[type, ...], function: Kernel, args: Args, kwargs: Kwargs) -> Arguments:
    given = Arguments(opaque)
    given.visit(function, (None, "self"))
    given.visit(args, (None, "args"))
    given.visit(tuple(kwargs), (None, "kwargs"))
    for name, value in kwargs.items():
        given.visit(value, (None, name))
    return given


class Compiled(Wrapper):
    """What `hp.compile` makes of a function."""

    def __init__(self, function: Kernel, backend: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self.cache = Cache(getattr(function, "__name__", type(function).__name__), backend)
        self._ballots = Ballots()

    @property
    def compile_statistics(self) -> Statistics:
        return self.cache.statistics

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._ballots.around(self.cache.run_step, self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)


def _compiled_module(module: Module, backend: str) -> Module:
    """An instance of a subclass that shares all attributes with `module`, so that its `generate` replays too."""
    kind: Any = type(module)
    compiled = Compiled(module, backend)
    members = {
        "__call__": staticmethod(compiled),
        "__reduce_ex__": lambda *_: (compile, (module, backend)),
        "__module__": kind.__module__,
        "compile_statistics": compiled.compile_statistics,
    }
    twin = modules_of(module).blank(type(kind)(kind.__name__, (kind,), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def compile(fn_or_module: Any = None, backend: str = "eager") -> Any:
    """A function or model that gives the same results, and that replays its first call's kernels with no dispatch.

    It records again whenever something that a recording assumed has changed. Without `fn_or_module` it is a decorator.

    Args:
        backend: "eager" replays the local kernels, and "inductor" has PyTorch's compiler fuse them.
    """
    if backend not in BACKENDS:
        raise ValueError(f"hp.compile has no backend {backend!r}. Use one of {list(BACKENDS)}.")
    if fn_or_module is None:
        return functools.partial(compile, backend=backend)
    if not callable(fn_or_module):
        raise TypeError(
            f"hp.compile takes a function or a model, but got {fn_or_module!r}. Name a backend with backend=."
        )
    return _compiled_module(fn_or_module, backend) if is_module(fn_or_module) else Compiled(fn_or_module, backend)
