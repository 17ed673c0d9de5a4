"""Records one step of a model whose parameters are replicated, at the level of the calls that its own code makes."""

import contextlib
import functools
import inspect
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

from hyper_parallel.base import Array, Kernel, LayoutError, framework_of, tree
from hyper_parallel.base.dry import DataDependentError
from hyper_parallel.base.ledger import Ledger
from hyper_parallel.base.modules import Module, modules_of
from hyper_parallel.base.recording import Kind, listener, under_way
from hyper_parallel.base.tree import Tree
from hyper_parallel.capture import Recorder
from hyper_parallel.capture.frontend import frontend_named
from hyper_parallel.capture.modes import current_modes
from hyper_parallel.dispatch import first_shard, is_tensor
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.search.copies import (
    OptimizerFactory,
    Step,
    as_first_rank,
    framework_name,
    hollow_copy,
    stepping,
    trained_parameters,
)
from hyper_parallel.search.graph import Call, Form, Gap, Layer, Op, Recording, Role, Value, is_within
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.tensor import DTensor, is_dtensor, replicated, storage_of
from hyper_parallel.training.fully_shard.layers import default_layers
from hyper_parallel.training.plans.hooks import Arguments, LayoutHook, arguments_of
from hyper_parallel.training.plans.recomputing import obstacle_in, state_of

_MESH = DeviceMesh((1,), ("ranks",))
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
# What these read must stay whole: a collective would hold up each step, and leaves a dry run without the values.
_READERS = re.compile(r"item|tolist|(as)?numpy|is_nonzero|equal|allclose|full_tensor|__(bool|int|float|index|array)__")


def record(model: Module, step: Step, optimizer: OptimizerFactory) -> Recording:
    framework = framework_name(model)
    with as_first_rank(_MESH, framework) as ledger:
        copy = FoundPlan({}, {}).apply(hollow_copy(model), _MESH)
        recorder, trained = _Recorder(copy, framework, ledger), trained_parameters(copy)
        ledger.counts_meta = True
        stepping(framework).with_gradients_on(functools.partial(recorder.run, step), trained)
        return Recording(recorder.calls, recorder.layers, *_optimizer_ratios(optimizer, trained, framework, ledger))


def _optimizer_ratios(
    optimizer: OptimizerFactory, trained: list[Array], framework: str, ledger: Ledger
) -> tuple[float, float]:
    """Its state and the traffic of its step, for each byte of the largest parameter."""
    steps, largest = stepping(framework), max(trained, key=lambda parameter: math.prod(parameter.shape))
    held, nbytes = ledger.total, max(_form(largest).nbytes, 1)
    made = optimizer([largest])
    for _ in range(2):
        gradients = steps.differentiate(lambda: (largest * largest).sum(), [largest])[1]
        traffic = ledger.traffic
        try:
            steps.update(made, gradients)
        except DataDependentError as error:
            raise DataDependentError(
                f"{type(made).__name__} reads values in its step, and find_plan has only shapes. Give it an optimizer "
                "whose state is about as large, such as SGD for one that keeps next to none."
            ) from error
    del gradients
    return max(ledger.total - held, 0) / nbytes, (ledger.traffic - traffic) / nbytes


def _form(x: DTensor) -> Form:
    return Form(x.spec.shape, x.spec.dtype, x.spec.xp.needs_grad(x.shards[0]))


class _Recorder:
    """The `Listener` of one step. It keeps every tensor alive, so that an id stands for one."""

    is_inside_call = False

    def __init__(self, model: Module, framework: str, ledger: Ledger) -> None:
        self.calls: list[Call] = []
        self.layers: dict[str, Layer] = {}
        self._model, self._modules, self._ledger = model, modules_of(model), ledger
        self._frontend = frontend_named(framework)
        self._ops: dict[Hashable, Op] = {}
        self._values: dict[int, tuple[DTensor, Value]] = {}
        self._running: list[tuple[str | None, Iterator[int], object]] = [(None, itertools.count(), None)]
        self._pinned: set[Value] = set()
        self._called: set[str] = set()
        self._saves = True

    def _watch_modules(self) -> None:
        modules, seen = self._modules, set[int]()
        listed = set(map(id, default_layers(modules, self._model)))
        for path, module in modules.walk(self._model):
            parameters = [slot.tensor for slot in modules.slots(module) if slot.is_parameter]
            if parameters and id(module) not in seen:
                seen.add(id(module))
                matrices = sum(len(parameter.shape) > 1 for parameter in parameters)
                self.layers[path] = Layer(type(module), matrices, id(module) in listed, False)
                module.register_forward_pre_hook(functools.partial(self._enter, path), with_kwargs=True)
                module.register_forward_hook(functools.partial(self._leave, path))
        for first, *_ in modules.tied_slots(self._model):
            if first.is_parameter:
                self._add_source(Role.PARAMETER, first.tensor, first.path.rpartition(".")[0], first.attribute)

    def run(self, step: Step) -> Array:
        """Call it with gradients on, or MindSpore's parameters would not show that they need any."""
        self._watch_modules()
        with contextlib.ExitStack() as stack:
            stack.callback(listener.reset, listener.set(self))
            under_way.append(self)
            stack.callback(under_way.remove, self)
            stack.enter_context(self._frontend.watching(cast(Recorder, self)))
            loss = step(self._model)
        is_reached = any(call.op.role is Role.CALL and call.op.is_differentiated for call in self.calls)
        shard = first_shard(loss) if is_tensor(loss) else None  # a penalty on a plain input's gradient is plain
        if shard is None or math.prod(loss.shape) != 1 or not (is_reached and framework_of(shard).needs_grad(shard)):
            found = f"a tensor of shape {tuple(loss.shape)}" if is_tensor(loss) else f"a {type(loss).__name__}"
            found = "one that does not" if is_tensor(loss) and math.prod(loss.shape) == 1 else found
            raise TypeError(
                f"step(model) must return the loss, one number that depends on the trained parameters, but it gave "
                f"{found}. Call the model that it is given, and leave the backward pass and the optimizer out."
            )
        return loss

    # What the frameworks and the library report

    @property
    def is_listening(self) -> bool:
        return listener.get() is self

    def call(
        self, kind: Kind, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any], run: Kernel | None = None
    ) -> Any:
        if kind is Kind.WRAPS:  # a recomputed function
            saves, self._saves = self._saves, False
            try:
                return function(*args, **kwargs)
            finally:
                self._saves = saves
        operands = list({id(x): x for x in tree.leaves((args, kwargs), is_dtensor)}.values())
        if kind is Kind.CALLS_BACK and (isinstance(function, functools.partial) or not operands):
            return function(*args, **kwargs)  # a model's own code, such as that under `ms.jit`
        with self._frontend.deaf():
            if not operands or kind is Kind.QUESTION:
                return function(*args, **kwargs)
            return self._add_call(function, args, kwargs, operands)

    def primitive(self, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._frontend.deaf():
            return function(*args, **kwargs)

    def execute(self, executable: Any, func: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return executable.run(args, kwargs)

    def interrupt(self, cause: str) -> None:
        """Nothing is replayed, so nothing stands in the way."""

    def _add_call(self, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any], operands: list[DTensor]) -> Any:
        values, forms = tuple(map(self._value_of, operands)), tuple(map(_form, operands))
        versions, work, saved = [storage_of(x).version for x in operands], self._ledger.work, list[Array]()
        with self._modules.saving((functools.partial(_noted, saved), lambda x: x)):
            returned = function(*args, **kwargs)
        gaps = {id(x): Gap(number) for number, x in enumerate(operands)}
        op = Op(Role.CALL, forms, (), function=function, work=self._ledger.work.since(work))
        op.written = tuple(i for i, x in enumerate(operands) if storage_of(x).version != versions[i])
        op.made = tuple(i for i, x in enumerate(tree.leaves(returned, is_dtensor)) if id(x) not in gaps)
        if results := op.results_among(operands, returned):
            op.arguments = tree.map_leaves(lambda x: gaps[id(x)], (tuple(args), kwargs), is_dtensor)
            self._add_results(op, list(zip(operands, values)), results, saved if self._saves else [])
        elif _READERS.fullmatch(getattr(function, "__name__", "")):
            for x, value in zip(operands, values):
                value.is_inspected |= x.spec.xp.has_values(x.shards[0])
        for path in self._running_paths() if op.written else ():
            if not all(is_within(values[number].root.born_in, path) for number in op.written):
                self._cannot_recompute(path)
        return returned

    def _add_results(
        self, op: Op, operands: list[tuple[DTensor, Value]], results: list[DTensor], saved: list[Array]
    ) -> None:
        (owner, counter, _), xp = self._running[-1], results[0].spec.xp

        def holder(memory: Array, among: list[tuple[DTensor, Value]]) -> Value | None:
            return next((value.root for x, value in among if xp.shares_memory(x.shards[0], memory)), None)

        made = tuple(Value(_form(x), holder(x.shards[0], operands), owner) for x in results)
        for number, kept in enumerate(saved):
            if (value := holder(kept, [*operands, *zip(results, made)])) is not None:
                value.savers.add(owner)
            elif not any(xp.shares_memory(kept, earlier) for earlier in saved[:number]):
                op.private_bytes += math.prod(kept.shape) * xp.dtype(kept).itemsize
        op.results, op.modes = tuple(value.form for value in made), current_modes(self._frontend)
        op.is_view = not op.written and all(value.base for value in made)
        key = _identity(op.function), _key(op.arguments), op.forms, op.modes, op.private_bytes
        values = tuple(value for _, value in operands)
        self._add(Call(self._ops.setdefault(key, op), owner, next(counter), values, made), results)

    def _add(self, call: Call, results: Sequence[DTensor]) -> None:
        self.calls.append(call)
        for value in call.operands:
            value.root.readers.add(call.owner)
        self._values.update({id(x): (x, value) for x, value in zip(results, call.results)})

    def _add_source(self, role: Role, x: DTensor, owner: str | None, place: Hashable) -> None:
        form = _form(x)
        op = self._ops.setdefault((role, form), Op(role, (), (form,)))
        self._add(Call(op, owner, place, (), (Value(form),)), [x])

    def _value_of(self, x: DTensor) -> Value:
        if x.device_mesh != _MESH:
            raise LayoutError(
                f"The step has a tensor on {x.device_mesh}, but find_plan is to choose all layouts. Let it give the "
                "model plain tensors, of the whole batch."
            )
        if id(x) not in self._values:
            owner, counter, _ = self._running[-1]
            self._add_source(Role.CONSTANT, x, None, (owner, next(counter)))
        return self._values[id(x)][1]

    # Modules

    def _running_paths(self) -> list[str]:
        return [path for path, _, _ in self._running if path is not None]

    def _cannot_recompute(self, path: str) -> None:
        self.layers[path] = self.layers[path]._replace(can_recompute=False)

    def _enter(self, path: str, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if not self.is_listening:
            return None
        with self._frontend.deaf():
            if path not in self._called:
                self._called.add(path)
                self.layers[path] = self.layers[path]._replace(can_recompute=True)
            if obstacle_in(module, args, kwargs) is not None:
                self._cannot_recompute(path)
            is_outermost = len(self._running) == 1
            self._running.append((path, itertools.count(), state_of(module)))
            if not is_outermost:
                return None
            hook = _Inputs(functools.partial(self._add_input, path), arguments_of(self._modules, module))
            return hook.on_inputs(module, args, kwargs)

    def _add_input(self, path: str, place: Hashable, x: Array) -> Array:
        if is_dtensor(x) or not len(x.shape):
            return x
        tensor: DTensor = replicated(x, _MESH, "find_plan", checked=False)
        self._add_source(Role.INPUT, tensor, path, place)
        return tensor

    def _leave(self, path: str, module: Module, args: Tree, output: Tree) -> None:
        if not self.is_listening:
            return
        with self._frontend.deaf():
            if self._running.pop()[2] != state_of(module):
                self._cannot_recompute(path)
            first = next(iter(tree.leaves_with_paths(output, is_tensor).values()), None)
            if not isinstance(first, DTensor) or not first.spec.ndim:
                return
            value = self._value_of(first)
            if value not in self._pinned and is_within(value.born_in, path):
                op = self._ops.setdefault((Role.PIN, value.form), Op(Role.PIN, (value.form,), (value.form,)))
                pinned = Value(value.form, None, path)
                self._pinned.add(pinned)
                self._add(Call(op, path, "output", (value,), (pinned,)), [first])


class _Inputs(LayoutHook):
    """Visits a module's inputs as a plan's entry would. A place is an argument, a number in it, and one among all."""

    def __init__(self, visit: Kernel, arguments: Arguments) -> None:
        self._visit, self._arguments = visit, arguments

    def _placed(self, values: Tree) -> Tree:
        numbers: dict[Hashable, Iterator[int]] = {key: itertools.count() for key in values}
        overall = itertools.count()
        return tree.map_with_paths(
            lambda path, x: self._visit((path[0], next(numbers[path[0]]), next(overall)), x), values, is_tensor
        )


def _noted(saved: list[Array], x: Array) -> Array:
    saved.append(x)
    return x


def _identity(function: Kernel | None) -> Hashable:
    """Functions that one factory has made all look alike."""
    if isinstance(function, functools.partial):
        return _identity(function.func), _key((function.args, function.keywords))
    return function if inspect.isfunction(function) else _key(function)


def _key(value: Any) -> Hashable:
    """The same for arguments that make calls of one kind, whichever layer they belong to."""
    if value is None or type(value) in (int, bool, str, Gap):
        return value
    if isinstance(value, float):
        return float, value == 0
    if isinstance(value, functools.partial):
        return _key((value.func, value.args, value.keywords))
    if isinstance(value, (tuple, list, dict)):
        return tuple(map(_key, value.items() if isinstance(value, dict) else value))
    if is_tensor(value):
        return tuple(value.shape), str(first_shard(value).dtype)
    return _ADDRESS.sub("", repr(value))
