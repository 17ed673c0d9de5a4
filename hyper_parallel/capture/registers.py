"""Which value of a tape stands for each object that a step handles while it is recorded."""

import operator
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyper_parallel.base import Array, is_array
from hyper_parallel.capture.inputs import Inputs
from hyper_parallel.capture.state import Unrecordable, tags_of
from hyper_parallel.capture.tape import Glue, Input, Node
from hyper_parallel.capture.templates import Build, Template, Templating, Value
from hyper_parallel.tensor import DTensor, Storage, TensorSpec, storage_of
from hyper_parallel.tensor.dtensor import Settlement, settlement_of, with_settlement
from hyper_parallel.tensor.storage import find_storage

_SHARDS = operator.attrgetter("shards")


@dataclass
class Register:
    """What the tape has of one tensor."""

    value: Value
    owner: "weakref.ref[Any]"
    is_boxed: bool = True  # a plain tensor always is
    shards: list[Value] = field(default_factory=list)  # those of a boxed tensor may change in any call-out
    settled: list[Value] = field(default_factory=list)  # the shards that an unboxed pending tensor remembers


@dataclass(frozen=True)
class Shell:
    """An unboxed tensor as it was at one moment."""

    register: Register
    spec: TensorSpec
    strides: tuple[int, ...] | None
    storage: Storage | None
    settlement: Settlement | None  # with values for its shards


class Registers:
    """The nodes so far, and the tensors that they have set. It keeps no tensor alive, and so knows which are."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.nodes = inputs, list[Node]()
        self.entered: set[Hashable] = set()  # the plain tensors that the ranks are to compare
        self._registers: dict[int, Register] = {}
        self._taken: dict[tuple[int, int], Value] = {}
        self._carried = {id(each): (2, place) for place, each in enumerate(inputs.carried)}
        self._storages: weakref.WeakKeyDictionary[Storage, Value] = weakref.WeakKeyDictionary()
        self._unboxed: list[Register] = []  # the boxed tensors whose shards the tape has taken

    def is_leaf(self, value: object) -> bool:
        return isinstance(value, (DTensor, *self.inputs.frontend.opaque)) or (
            is_array(value) and not isinstance(value, (np.ndarray, np.generic))
        )

    def add(self, x: Any, value: Value | None = None, shards: list[Value] | None = None) -> Register:
        """Have a value stand for `x`. With `shards`, it is unboxed."""
        key, registers = id(x), self._registers
        owner = weakref.ref(x, lambda _: registers.pop(key, None))
        value = value or Value(self.inputs.frontend.describe(x))
        registers[key] = Register(value, owner, shards is None, shards or [])
        return registers[key]

    def has(self, x: object) -> bool:
        return id(x) in self._registers

    def find(self, x: object) -> Value | None:
        """The value that holds the very object `x`, if a node has set one."""
        register = self._registers.get(id(x))
        return register.value if register is not None and register.is_boxed else None

    def register_of(self, x: object) -> Register:
        if id(x) not in self._registers:
            value = self.input_value(x)
            if value is None:
                raise Unrecordable(
                    f"uses a {type(x).__name__} that it was not given, cannot reach and was not seen to make"
                )
            self.add(x, value)
        return self._registers[id(x)]

    def input_value(self, x: object) -> Value | None:
        place = self.inputs.place_of(x) or self._carried.get(id(x))
        if place is not None and place not in self._taken:
            self._taken[place] = Value(self.inputs.frontend.describe(x) if self.is_leaf(x) else None)
            self.nodes.append(Input(operator.getitem, place, {}, self._taken[place]))
        return None if place is None else self._taken[place]

    def bind(self, result: Any) -> Template:
        """The results of a node that has returned these plain tensors. One that it was given needs no new value."""
        if isinstance(result, (tuple, list)):
            return list(map(self.bind, result))
        is_known = result is None or id(result) in self._registers
        return None if is_known else self.add(result).value

    def rebind(self, leaves: Sequence[Any]) -> list[Value]:
        """The values for what a call-out has returned. It may also have given any boxed tensor other shards."""
        for register in self._unboxed:
            register.shards = []
        self._unboxed.clear()
        return [self.add(x).value for x in leaves]

    def shards_of(self, register: Register, shards: list[Array]) -> list[Value]:
        if not register.shards:
            register.shards = [Value(self.inputs.frontend.describe(shard)) for shard in shards]
            self.nodes.append(Glue(_SHARDS, (register.value,), {}, list(register.shards)))
            self._unboxed.append(register)
        return register.shards

    def storage_value(self, tensor: DTensor, make: bool = False) -> Value | None:
        """The value that holds the `Storage` of `tensor`, if a boxed tensor has that, or with `make` might get it."""
        register = self.register_of(tensor)
        storage = storage_of(tensor) if make and register.is_boxed else find_storage(tensor)
        if storage is not None and storage not in self._storages and register.is_boxed:
            self._storages[storage] = self.glue(storage_of, register.value)
        return None if storage is None else self._storages.get(storage)

    def glue(self, function: Any, *args: Template, result: Value | None = None) -> Value:
        result = result or Value()
        self.nodes.append(Glue(function, args, {}, result))
        return result

    def shell_of(self, tensor: DTensor) -> Shell:
        register, settlement = self.register_of(tensor), settlement_of(tensor)
        settlement = settlement and settlement._replace(shards=register.settled)
        return Shell(register, tensor.spec, tensor.whole_strides, find_storage(tensor), settlement)

    def box(self, shell: Shell) -> None:
        """Make the tensor itself in the replay, for good."""
        register, storage = shell.register, shell.storage
        if storage is not None and storage not in self._storages:
            self._storages[storage] = self.glue(Storage)
        self.glue(_boxed, *self._parts(shell, {}), result=register.value)
        register.is_boxed, register.settled = True, []  # from here on, any call-out may have it remember another sum
        self._unboxed.append(register)

    def _parts(self, shell: Shell, storages: dict[Storage, Build]) -> tuple[Template, ...]:
        storage, settlement = shell.storage, shell.settlement
        held = storage and (self._storages.get(storage) or storages.setdefault(storage, Build(Storage, ())))
        memo = settlement and Build(Settlement, tuple(settlement))
        return shell.spec, list(shell.register.shards), shell.strides, held, memo

    def live(self) -> dict[Value, Template]:
        """How to make each tensor that the step has computed and still holds."""
        inputs, storages, live = set(self._taken.values()), dict[Storage, Build](), {}
        for register in list(self._registers.values()):
            if (x := register.owner()) is not None and register.value not in inputs:
                is_held = register.is_boxed
                live[register.value] = (
                    register.value if is_held else Build(_boxed, self._parts(self.shell_of(x), storages))
                )
        return live

    def other_value(self, x: object) -> Value | None:
        """`input_value` for an op's argument. Its lists count by their content, which may have changed for a while."""
        return None if type(x) in (list, dict) else self.input_value(x)

    def template_of(self, value: object, by_content: bool = False) -> Template:
        """The template of a result or of arguments, whose DTensors get boxed."""

        def known(x: object) -> Value | None:
            if not self.is_leaf(x):
                return self.other_value(x) if by_content else self.input_value(x)
            register = self.register_of(x)
            if not by_content and not self.inputs.place_of(x) and is_array(x) and (tags := tags_of(x)):
                raise Unrecordable(f"hands on a tensor with the attribute {tags[0]}")
            if not register.is_boxed:
                self.box(self.shell_of(x))  # type: ignore[arg-type]
            return register.value

        return Templating(known).of(value)

    def answer_of(self, result: object) -> Template:
        """The same with nothing boxed, as only a miss needs it."""
        return Templating(lambda x: self.register_of(x).value if self.is_leaf(x) else self.input_value(x)).of(result)


def _boxed(
    spec: TensorSpec,
    shards: list[Array],
    strides: tuple[int, ...] | None,
    storage: Storage | None,
    settlement: Settlement | None,
) -> DTensor:
    tensor: DTensor = spec.xp.wrap(shards, spec)
    if strides:
        tensor.whole_strides = strides
    if storage is not None:
        storage.add(tensor)
    return tensor if settlement is None else with_settlement(tensor, settlement)
