"""Finds the kernels and moves that one call on DTensors comes down to, if it is nothing more than those."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hyper_parallel.base import Array, Kernel, is_array, tree
from hyper_parallel.capture.modes import current_modes
from hyper_parallel.capture.registers import Registers
from hyper_parallel.capture.state import Unrecordable, Walk
from hyper_parallel.capture.tape import Compute, Glue, Move, Node, needed
from hyper_parallel.capture.templates import Template, Templating, Value, values_in
from hyper_parallel.dispatch import Args, Kwargs
from hyper_parallel.dispatch.executor import Executable
from hyper_parallel.tensor import DTensor, Storage, is_copy, is_dtensor, note_plain
from hyper_parallel.tensor.dtensor import remembered_shards, replicated_shards

_REPLICATED, _NOTE = inspect.unwrap(replicated_shards), inspect.unwrap(note_plain)


class Lowering:
    """The nodes of one call. They join the tape if the call's results are made of theirs, and nothing else happened."""

    def __init__(
        self, registers: Registers, deaf: Callable[[], AbstractContextManager[None]], arguments: tuple[Args, Kwargs]
    ) -> None:
        self.has_failed = False
        self._registers, self._deaf, self._frontend = registers, deaf, registers.inputs.frontend
        self._modes = current_modes(self._frontend)
        self._nodes: list[Node] = []
        self._values: dict[int, tuple[Any, Value]] = {}  # of the plain tensors, which stay alive to keep their ids
        self._written: list[DTensor] = []
        self.tensors: list[DTensor] = []
        self._arguments = Templating(self._take).of((tuple(arguments[0]), dict(arguments[1])))
        self._shells = [registers.shell_of(x) for x in self.tensors if not registers.register_of(x).is_boxed]
        self._before = self._contents()

    def _take(self, x: Any) -> Value | None:
        """Note an argument, and the values of its shards."""
        registers = self._registers
        if not registers.is_leaf(x):
            return registers.other_value(x)
        register = registers.register_of(x)
        if not isinstance(x, DTensor):
            self._values[id(x)] = x, register.value
        elif type(x.shards) is list:
            self.tensors.append(x)
            pairs = (
                *zip(x.shards, registers.shards_of(register, x.shards)),
                *zip(remembered_shards(x), register.settled),
            )
            self._values.update((id(shard), (shard, value)) for shard, value in pairs)
        return register.value

    def _contents(self) -> list[object]:
        """What the call must leave as it is. Only the object of a boxed tensor can remember a sum."""
        is_boxed = [self._registers.register_of(x).is_boxed for x in self.tensors]
        memos = [list(map(id, remembered_shards(x))) for x, boxed in zip(self.tensors, is_boxed) if boxed]
        return [*((x.spec, x.whole_strides, id(x.shards)) for x in self.tensors), memos]

    def boxed_arguments(self) -> Template:
        """The arguments as they were before the call, for a call-out."""
        for shell in self._shells:
            self._registers.box(shell)
        return self._arguments

    def execute(self, executable: Executable, func: Kernel, args: Args, kwargs: Kwargs) -> Any:
        decision = executable.decision
        if decision.outputs is None:  # its phases are heard one by one
            return executable.run(args, kwargs)
        written = tree.leaves([args[place] for place in decision.writes], is_dtensor)
        has_shapes = all(layout.shape is not None for layout in decision.outputs)
        is_fixed = decision.is_trusted and has_shapes and getattr(func, "lasts", True) and not decision.takes_tensors
        if not is_fixed or (decision.writes and (not written or decision.ignores_old_values)):
            self.has_failed = True
        self._written += written
        writes = bool(decision.writes)
        return executable.with_kernels(lambda kernel: functools.partial(self._kernel, kernel, writes)).run(args, kwargs)

    def _kernel(self, kernel: Kernel, writes: bool, /, *args: Any, **kwargs: Any) -> Any:
        with self._deaf():
            return self.compute(kernel, args, kwargs, has_effects=writes)

    def compute(
        self, function: Kernel, args: Args, kwargs: Kwargs, has_effects: bool = False, is_optional: bool = False
    ) -> Any:
        """Call a function of plain tensors. One that `is_optional` may be a probe, whose results nothing needs."""
        return self._add(Compute, function, args, kwargs, None, has_effects, is_optional)

    def move(self, function: Kernel, args: Args, kwargs: Kwargs, site: tuple[str, str]) -> Any:
        return self._add(Move, function, args, kwargs, site)

    def _add(
        self,
        kind: type[Node],
        function: Kernel,
        args: Args,
        kwargs: Kwargs,
        site: tuple[str, str] | None,
        has_effects: bool = False,
        is_optional: bool = False,
    ) -> Any:
        result = function(*args, **kwargs)
        try:
            if current_modes(self._frontend) != self._modes:
                raise Unrecordable("changes modes")
            listed, named = Templating(self._value_of).of((tuple(args), kwargs))
            self._nodes.append(kind(function, listed, named, self._bind(result), self._modes, site, has_effects))
        except Unrecordable:
            self.has_failed |= not is_optional
        return result

    def _value_of(self, x: object) -> Template:
        if isinstance(x, DTensor):  # a kernel with operands in lists gets those lists too, for their structure
            return ()
        if id(x) in self._values:
            return self._values[id(x)][1]
        if self._registers.is_leaf(x):
            raise Unrecordable("uses a tensor of unknown origin")
        return None

    def _bind(self, result: Any) -> Template:
        if isinstance(result, (tuple, list)):
            return list(map(self._bind, result))
        if not is_array(result) or id(result) in self._values:
            return None
        self._values[id(result)] = result, Value(self._frontend.describe(result))
        return self._values[id(result)][1]

    def _is_new(self, node: Node) -> bool:
        """False for a plain tensor's second entry to a mesh, if that only has the ranks compare the same values."""
        if node.function not in (_REPLICATED, _NOTE) or any(node.sets()):
            return True
        plain, where = list(values_in(node.args)), node.args[2 if node.function is _REPLICATED else 0]
        versions = [self._frontend.xp.version(array) for array, each in self._values.values() if each in plain]
        entry, entered = (*plain, *versions, where, *node.kwargs.values()), self._registers.entered
        is_new = entry not in entered
        entered.add(entry)
        return is_new

    def _values_of(self, arrays: list[Array]) -> list[Value]:
        return [self._values[id(array)][1] for array in arrays]

    def commit(self, result: object) -> bool:
        """Put the nodes on the tape, if they can stand for the call."""
        registers, walk = self._registers, Walk(self._frontend.opaque)
        walk.visit(result)
        new = [x for x in walk.leaves if not registers.has(x)]
        tensors = [x for x in new if isinstance(x, DTensor)]
        holders = [
            x for x in (*self.tensors, *tensors) if not registers.has(x) or not registers.register_of(x).is_boxed
        ]
        arrays = [shard for x in new for shard in (x.shards if isinstance(x, DTensor) else [x])]
        arrays += [shard for x in holders for shard in remembered_shards(x)]
        if (
            self.has_failed
            or self._contents() != self._before
            or any(id(array) not in self._values for array in arrays)
            or any(map(is_copy, (*tensors, *self._written)))
        ):
            return False
        values = self._values_of
        registers.nodes += filter(self._is_new, needed(self._nodes, values(arrays), Compute))
        for x in new:
            if isinstance(x, DTensor):
                registers.add(x, shards=values(x.shards))
            else:
                registers.add(x, values([x])[0])
        for x in holders:
            registers.register_of(x).settled = values(remembered_shards(x))
        for x in self.tensors:
            registers.storage_value(x)  # a view may share it from now on
        for x in self._written:
            if registers.has(x) and (storage := registers.storage_value(x, make=True)) is not None:
                registers.nodes.append(Glue(Storage.after_write, (storage,), has_effects=True))
        return True
