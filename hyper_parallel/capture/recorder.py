"""Turns one eager call of a step into a tape.

Recording changes nothing that the step does, and a replay issues the collectives that the eager call would. So ranks
stay in step whichever of them records, replays or has given up.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from hyper_parallel.base import Kernel, is_array, tree
from hyper_parallel.base.callsite import running_module, user_line
from hyper_parallel.base.generators import GLOBAL_RNGS, states_of
from hyper_parallel.base.recording import Kind, listener, under_way
from hyper_parallel.capture.inputs import Inputs
from hyper_parallel.capture.lowering import Lowering
from hyper_parallel.capture.modes import current_modes
from hyper_parallel.capture.registers import Registers
from hyper_parallel.capture.state import Same, Unrecordable, Walk
from hyper_parallel.capture.stores import Stores, store
from hyper_parallel.capture.tape import Answer, CallOut, Check, Compute, Glue, Tape, without_unused_glue
from hyper_parallel.capture.templates import Build, Template, Value
from hyper_parallel.dispatch import Args, Kwargs
from hyper_parallel.dispatch.dispatcher import observed
from hyper_parallel.dispatch.executor import Executable
from hyper_parallel.tensor.trace import active_traces

Templates = tuple[Template, Template]
"""Of the positional and the named arguments of a call."""

Past = Callable[[Kernel], Any]
"""Gives the result of a call that a replay has made already, if it is a call of this function."""

Nest = Callable[[], tuple[Kernel, Kernel]]
"""Makes a cache for the function that a call-out wraps. Both results take ``(function, *args)``; the second replays."""


class Recorder:
    """Hears of each call that a step makes. It first answers those in `past`, and makes and records the others.

    After an `obstacle` it only makes them.
    """

    def __init__(self, inputs: Inputs, nest: Nest, past: Sequence[Past] = ()) -> None:
        self.inputs = inputs
        self.obstacle: str | None = None
        self.exposed: set[str] = set()  # the attributes of opaque objects that the step has used
        self._frontend, self._nest, self._past = inputs.frontend, nest, deque(past)
        self._registers, self._stores = Registers(inputs), Stores(inputs)
        self._lowering: Lowering | None = None
        self._answers: list[Answer] = []
        self._undoing: list[Value] = []  # what the stores so far have replaced
        self._kept: list[tuple[object, object]] = []  # what a replay copies for others to keep, and its outline
        self._shared: set[Same] = set()  # the objects in those
        self._is_resumable = True
        self._modes, self._settings = current_modes(self._frontend), self._frontend.settings()
        self._read_surroundings = self._frontend.surroundings(inputs.state.objects + inputs.given.objects)
        self._surroundings, self._traces = self._read_surroundings(), len(active_traces)
        self._generators = {**GLOBAL_RNGS, **inputs.state.generators}
        self._draws = states_of(self._generators)
        self._caller = user_line()

    @property
    def is_listening(self) -> bool:
        return listener.get() is self

    @property
    def is_inside_call(self) -> bool:
        return self._lowering is not None

    def run(self, function: Kernel, args: Args, kwargs: Kwargs) -> tuple[Any, Tape | None]:
        """The step's result, and its tape unless there was an `obstacle`."""
        token = listener.set(self)
        under_way.append(self)
        try:
            with self._frontend.watching(self):
                result = function(*args, **kwargs)
        finally:
            under_way.remove(self)
            listener.reset(token)
        if self._past:
            self._past[0](Recorder)  # which raises, since the step has taken another way
        with self._giving_up():
            if self.obstacle is None:
                return result, self._finished(result)
        return result, None

    def _finished(self, result: object) -> Tape:
        self._check_surroundings()
        if current_modes(self._frontend) != self._modes:
            raise Unrecordable("leaves a mode, such as that for gradients, changed")
        for name, state in states_of(self._generators).items():
            if state != self._draws[name]:
                raise Unrecordable(f"draws from the generator {name}, which a replay would not")
        self._add_stores()
        if any(self._outline(value) != outline for value, outline in self._kept):
            raise Unrecordable("changes an object of its own after storing it or handing it to a hook")
        self._keep(result)
        template = self._registers.template_of(result)
        return without_unused_glue(Tape(self._frontend, self._registers.nodes, template, self._modes, self._answers))

    def interrupt(self, cause: str) -> None:
        """The step does something that no node stands for. Within a call, that makes the call a call-out."""
        if self._lowering is not None:
            self._lowering.has_failed = True
        elif self.obstacle is None:
            line = user_line()
            self.obstacle = cause if line == self._caller else f"{cause}, as seen at {line}"

    def note_exposure(self, name: str) -> None:
        """The step uses this attribute of an opaque object."""
        if self._lowering is None:
            self.exposed.add(name)

    def call(self, kind: Kind, function: Kernel, args: Args, kwargs: Kwargs, run: Kernel | None = None) -> Any:
        """Make ``function(*args, **kwargs)``. `run` makes a distributed call so that the calls in it are heard too."""
        if self._lowering is not None:
            return self._inner_call(self._lowering, kind, function, args, kwargs, run)
        with self._frontend.deaf():
            if self._past:
                return self._past.popleft()(function)
            if self.obstacle is None:
                with self._giving_up():
                    self._check_surroundings()
                    record = self._prepared(kind, function, args, kwargs, run)
            if self.obstacle is not None:
                return function(*args, **kwargs)
        try:
            return record()
        except BaseException:
            self.interrupt("catches an exception")  # or else nobody asks
            raise
        finally:
            with self._frontend.deaf():
                self._surroundings = self._read_surroundings()

    def primitive(self, function: Kernel, args: Args, kwargs: Kwargs) -> Any:
        """Make a move, which only a call's lowering may."""
        with self._frontend.deaf():
            if self._lowering is not None:
                return self._lowering.move(function, args, kwargs, self._site())
            self.interrupt("moves shards outside of any op")
            return function(*args, **kwargs)

    def execute(self, executable: Executable, func: Kernel, args: Args, kwargs: Kwargs) -> Any:
        """Run the executable that an op was dispatched to, and note its kernels and writes."""
        assert self._lowering is not None
        return self._lowering.execute(executable, func, args, kwargs)

    def _inner_call(
        self, lowering: Lowering, kind: Kind, function: Kernel, args: Args, kwargs: Kwargs, run: Kernel | None
    ) -> Any:
        if kind is Kind.DISTRIBUTED and not lowering.has_failed:
            return (run or function)(*args, **kwargs)
        with self._frontend.deaf():
            if kind is Kind.PURE:
                return lowering.compute(function, args, kwargs, is_optional=True)
            lowering.has_failed |= kind is not Kind.QUESTION
            return function(*args, **kwargs)

    def _prepared(self, kind: Kind, function: Kernel, args: Args, kwargs: Kwargs, run: Kernel | None) -> Kernel:
        """A function that makes and records a call. What it needs to know of the arguments is taken now."""
        arguments, calls_back = (tuple(args), dict(kwargs)), kind in (Kind.CALLS_BACK, Kind.WRAPS)
        if kind is Kind.DISTRIBUTED:
            lowering = Lowering(self._registers, self._frontend.deaf, arguments)
            return functools.partial(self._distributed, lowering, function, args, kwargs, run or function)
        templates = self._registers.template_of(arguments, by_content=not calls_back)
        if calls_back:
            args, templates = self._before_callback(kind, args, kwargs, templates)
            return functools.partial(self._calling_back, function, args, kwargs, templates)
        return functools.partial(self._plain, kind, function, args, kwargs, templates)

    def _plain(self, kind: Kind, function: Kernel, args: Args, kwargs: Kwargs, templates: Templates) -> Any:
        with self._frontend.deaf():
            tensors, version = tree.leaves((args, kwargs), self._registers.is_leaf), self._frontend.xp.version
            is_static, before = kind in (Kind.PURE, Kind.WRITE), self._metadata(tensors)
            versions = [version(x) for x in tensors] if is_static else []
            result = function(*args, **kwargs)
            self._is_resumable &= self._metadata(tensors) == before
            with self._giving_up():
                if not is_static or not _holds_only_tensors(result):
                    self._add_call_out(function, templates, result)
                    return result
                has_effects = kind is Kind.WRITE or versions != list(map(version, tensors))
                has_effects |= self._read_surroundings() != self._surroundings
                results, modes = self._registers.bind(result), current_modes(self._frontend)
                self._registers.nodes.append(Compute(function, *templates, results, modes, None, has_effects))
                self._answer(function, result)
        return result

    def _metadata(self, tensors: list[Any]) -> list[Hashable]:
        """What resumed code could see of a call too early. That an input of its own needs gradients does no harm."""
        describe, place_of = self._frontend.describe, self.inputs.place_of
        return [describe(x) if place_of(x) else tuple(getattr(x, "shape", ())) for x in tensors]

    def _distributed(self, lowering: Lowering, function: Kernel, args: Args, kwargs: Kwargs, run: Kernel) -> Any:
        shapes = [x.spec.shape for x in lowering.tensors]
        self._lowering, token = lowering, observed.set([])  # which takes the call past the call cache
        try:
            result = run(*args, **kwargs)
        finally:
            self._lowering = None
            observed.reset(token)
        self._is_resumable &= shapes == [x.spec.shape for x in lowering.tensors]
        with self._frontend.deaf(), self._giving_up():
            if self._read_surroundings() == self._surroundings and lowering.commit(result):
                self._answer(function, result)
            else:
                self._add_call_out(function, lowering.boxed_arguments(), result)
        return result

    def _before_callback(self, kind: Kind, args: Args, kwargs: Kwargs, templates: Templates) -> tuple[Args, Templates]:
        """The code that a call-out runs may read what the step has stored so far."""
        self._add_stores()
        functions = [each for each in (*args, *kwargs.values()) if callable(each) and not isinstance(each, type)]
        if kind is Kind.CALLS_BACK:
            self._keep(tuple(functions))
        place = next((place for place, arg in enumerate(args) if functions and arg is functions[0]), None)
        if kind is Kind.CALLS_BACK or place is None:
            return args, templates
        self._kept.append((args[place], self._outline(args[place])))
        (record, replay), listed, parts = self._nest(), list(args), list(templates[0])
        listed[place] = functools.partial(record, args[place])
        parts[place] = Build(functools.partial, (replay, parts[place]))
        return listed, (tuple(parts), templates[1])

    def _calling_back(self, function: Kernel, args: Args, kwargs: Kwargs, templates: Templates) -> Any:
        with self._frontend.deaf():
            passed = _data_among(args, kwargs)
            before = self._outline(passed)
            result = function(*args, **kwargs)
            with self._giving_up():
                if stores := self._stores.taken():
                    raise Unrecordable(f"has a hook or a layer that changes a {type(stores[0][0]).__name__}")
                if self._outline(passed) == before:
                    self._add_call_out(function, templates, result)
                else:  # such as a cache that the step has made
                    self._is_resumable = False
                    self._add_call_out(_with_arguments, ((function, *templates), {}), (result, passed))
        return result

    def _add_stores(self) -> None:
        stores = self._stores.taken()
        self._keep(tuple((items, tuple(attributes.values())) for _, items, attributes, _ in stores))
        for arguments in self._registers.template_of(tuple(stores)):
            self._undoing.append(Value())
            self._registers.nodes.append(Glue(store, arguments, {}, self._undoing[-1], has_effects=True))

    def _add_call_out(self, function: Kernel, templates: Templates, result: object) -> None:
        registers, raw, site = self._registers, Value(), self._site()
        registers.nodes.append(CallOut(function, *templates, raw, current_modes(self._frontend), site, True))
        expected, leaves = self.inputs.outline(result)
        if not self._is_resumable and isinstance(result, (bool, int, float, list)) and not leaves:
            raise Unrecordable("reads a value after it has changed a tensor's shape or flags, or a cache, in place")
        same = tuple((place, value) for place, x in enumerate(leaves) if (value := registers.find(x)) is not None)
        live, calls = registers.live() | {value: value for value in self._undoing}, len(self._answers) + 1
        results = registers.rebind(leaves)
        check = Check(Inputs.outline, (raw,), {}, results, None, None, True, expected, same, live, calls, user_line())
        registers.nodes.append(check)
        self._answer(function, result)

    def _answer(self, function: Kernel, result: object) -> None:
        self._answers.append(Answer(function if self._is_resumable else None, self._registers.answer_of(result)))

    def _walked(self, value: object) -> Walk:
        walk = Walk(self._frontend.opaque, self.inputs.place_of)
        walk.visit(value)
        return walk

    def _outline(self, value: object) -> object:
        """Changes whenever something that the step has made, and that is reachable from `value`, does."""
        walk = self._walked(value)
        return walk.signature, list(map(Same, walk.leaves))

    def _keep(self, value: object) -> None:
        """A replay makes a copy of `value` that outlives the call. No other such copy may share an object with it."""
        walk = self._walked(value)
        own = {Same(each) for each in walk.objects if not isinstance(each, (FunctionType, MethodType))}
        own -= set(map(Same, walk.leaves))
        if not own.isdisjoint(self._shared):
            raise Unrecordable("shares an object of its own between a hook, its result and its state")
        self._shared |= own
        self._kept.append((value, self._outline(value)))

    def _site(self) -> tuple[str, str]:
        """A step with no code of the user's is put down to the line that calls it, which may change."""
        line = user_line()
        return "" if line == self._caller else line, running_module()

    def _check_surroundings(self) -> None:
        if self._read_surroundings() != self._surroundings:
            raise Unrecordable("seeds a generator, or sets hooks for saved tensors")
        if self._frontend.settings() != self._settings or len(active_traces) != self._traces:
            raise Unrecordable("changes a global setting, or starts a trace")

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except Unrecordable as error:
            self.interrupt(str(error))


def _holds_only_tensors(result: object) -> bool:
    if isinstance(result, (tuple, list)):
        return all(map(_holds_only_tensors, result))
    return result is None or is_array(result)


def _data_among(args: Args, kwargs: Kwargs) -> list[Any]:
    return [arg for arg in (*args, *kwargs.values()) if not callable(arg)]


def _with_arguments(function: Kernel, args: Args, kwargs: Kwargs) -> tuple[Any, list[Any]]:
    return function(*args, **kwargs), _data_among(args, kwargs)
