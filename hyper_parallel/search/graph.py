"""A step as a graph of calls on distributed tensors, and the same with its repeated layers folded into one."""

import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from hyper_parallel.base import DType, Kernel, tree
from hyper_parallel.base.ledger import Work
from hyper_parallel.base.tree import Tree
from hyper_parallel.tensor import DTensor, is_dtensor

Item = TypeVar("Item", bound=Hashable)


class Form(NamedTuple):
    """A tensor without its layout or its data."""

    shape: tuple[int, ...]
    dtype: DType
    needs_grad: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Role(enum.Enum):
    """A plan decides the layouts of parameters, inputs and pins, and the ops' rules decide the rest."""

    PARAMETER = enum.auto()
    INPUT = enum.auto()  # of the outermost module that the step calls
    PIN = enum.auto()  # the output of a module, which a plan may move
    CONSTANT = enum.auto()  # a distributed tensor that was not seen to be made
    CALL = enum.auto()


class Gap(NamedTuple):
    """Stands for an operand in a call's arguments."""

    number: int


@dataclass(eq=False)
class Op:
    """All calls that do the same to tensors of the same forms. The figures are those of whole tensors."""

    role: Role
    operands: tuple[Form, ...]
    results: tuple[Form, ...]
    name: str = "its call"  # of the library's op that it comes down to, once that is known
    function: Kernel | None = None
    arguments: Tree = None  # positional and named, with a `Gap` for each operand
    modes: tuple[Hashable, ...] = ()
    written: tuple[int, ...] = ()  # the operands that it overwrites, which are its first results
    made: tuple[int, ...] = ()  # the other results, numbered among the distributed tensors that it returns
    is_view: bool = False
    work: Work = field(default_factory=Work)
    private_bytes: int = 0  # what it saves for the backward pass, besides operands and results

    @property
    def forms(self) -> tuple[Form, ...]:
        return self.operands + self.results

    def results_among(self, operands: Sequence[DTensor], returned: Tree) -> list[DTensor]:
        tensors = tree.leaves(returned, is_dtensor)
        return [operands[number] for number in self.written] + [tensors[number] for number in self.made]

    @property
    def is_differentiated(self) -> bool:
        return any(form.needs_grad for form in self.results)

    def backward(self, forward: Work) -> Work:
        """The work of the backward pass, which repeats a product for each factor that needs a gradient."""
        times = min(sum(form.needs_grad for form in self.operands), 2) if self.is_differentiated else 0
        return Work(forward.flops * times, forward.traffic * (times + bool(times)) / 2, forward.kernels * times)


@dataclass(eq=False)
class Value:
    """One tensor of the step. What is said of its memory is said of its `base`, if it is a view."""

    form: Form
    base: "Value | None" = None
    born_in: str | None = None  # the path of a module, as are the next two
    readers: set[str | None] = field(default_factory=set)
    savers: set[str | None] = field(default_factory=set)
    is_inspected: bool = False  # whether the step's own code looks at its values, or at any that follow from them

    @property
    def root(self) -> "Value":
        return self.base or self


class Call(NamedTuple):
    op: Op
    owner: str | None  # the innermost running module that has parameters, or that which has this parameter
    place: Hashable  # in the owner: a number among its calls, or the name of a parameter, an argument or its output
    operands: tuple[Value, ...]
    results: tuple[Value, ...]


class Layer(NamedTuple):
    """A module with parameters."""

    kind: type
    matrices: int  # its parameters of several dims, with those of its children
    is_listed: bool  # whether it is an item of one of the outermost lists of layers
    can_recompute: bool


class Recording(NamedTuple):
    calls: list[Call]
    layers: dict[str, Layer]  # by path, parents first
    state_ratio: float  # the optimizer's bytes for each byte of a parameter
    traffic_ratio: float  # and those that its step reads and writes


@dataclass(eq=False)
class Node:
    """The calls that stand at one place in layers that are alike. They all get the same layouts."""

    op: Op
    calls: list[Call]
    variables: tuple[int, ...] = ()  # of the operands, and then of the results
    is_fixed: bool = False  # for an input or a pin that is inspected, or whose module is also called with other shapes

    @property
    def operands(self) -> tuple[int, ...]:
        return self.variables[: len(self.op.operands)]

    @property
    def results(self) -> tuple[int, ...]:
        return self.variables[len(self.op.operands) :]


class Partition(Generic[Item]):
    """Disjoint sets, in which any item that has not been joined is alone."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def __getitem__(self, item: Item) -> Item:
        """The item that stands for its set."""
        while (parent := self._parents.get(item, item)) != item:
            item = self._parents[item] = self._parents.get(parent, parent)
        return item

    def join(self, items: Iterable[Item]) -> None:
        first, *others = (self[item] for item in items)
        self._parents.update({other: first for other in others if other != first})


class Graph:
    """The nodes of a step, in the order of their first calls. A variable is the tensors that must have one layout."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        twins = _twins(recording)
        nodes: dict[Hashable, Node] = {}
        kinds: dict[Hashable, set[Op]] = {}
        for call in recording.calls:
            site = twins.get(call.owner, call.owner), call.place
            nodes.setdefault((site, call.op), Node(call.op, [])).calls.append(call)
            kinds.setdefault(site, set()).add(call.op)
        self.nodes = list(nodes.values())
        for call in reversed(recording.calls):
            for value in call.operands:
                value.is_inspected |= any(result.is_inspected for result in call.results)
        alike: Partition[Value] = Partition()
        for node in self.nodes:
            for values in zip(*(call.operands + call.results for call in node.calls)):
                alike.join(values)
        numbers: dict[Value, int] = {}
        for node in self.nodes:
            call = node.calls[0]
            node.variables = tuple(numbers.setdefault(alike[x], len(numbers)) for x in call.operands + call.results)
            node.is_fixed = len(kinds[twins.get(call.owner, call.owner), call.place]) > 1
            node.is_fixed |= any(value.is_inspected for each in node.calls for value in each.results)
        self.shapes = [value.form.shape for value in numbers]
        passes = (each for call in recording.calls for each in (call.op.work, call.op.backward(call.op.work)))
        self.work = Work(*map(sum, zip(*passes)))  # of one device
        self.pinned: set[int] = set()  # the variables that a plan can move, and what views make of those
        for node in self.nodes:
            if (node.op.role is Role.PIN and not node.is_fixed) or (
                node.op.is_view and node.operands[0] in self.pinned
            ):
                self.pinned.update(node.results)
        self.blocks = _blocks(recording, twins)
        self._block_numbers = {path: self._innermost(path) for path in recording.layers}

    def _innermost(self, path: str) -> int:
        return next((i for i, block in enumerate(self.blocks) if is_within(path, block)), len(self.blocks))

    def block_of(self, path: str | None) -> int:
        """The number of the block that a module lies in, and outside them all the number of blocks."""
        return len(self.blocks) if path is None else self._block_numbers[path]


def is_within(path: str | None, outer: str) -> bool:
    return path is not None and (not outer or path == outer or path.startswith(f"{outer}."))


def _twins(recording: Recording) -> dict[str | None, str]:
    """For each module, the one whose choices it follows: its match in the first sibling that does just the same.

    A layer with one matrix stays alone, since the best layouts of a chain of those alternate.
    """
    layers = recording.layers
    doings: dict[str, list[Hashable]] = {path: [] for path, layer in layers.items() if path and layer.matrices > 1}
    for call in recording.calls:
        path = call.owner
        while path:
            if path in doings:
                doings[path].append(((call.owner or "")[len(path) :], call.place, call.op))
            path = path.rpartition(".")[0]
    twins: dict[str | None, str] = {"": ""}
    firsts: dict[Hashable, str] = {}
    for path in filter(None, layers):
        parent, _, name = path.rpartition(".")
        twins[path] = f"{twins.get(parent, parent)}.{name}".lstrip(".")
        if path in doings:
            twins[path] = firsts.setdefault((twins.get(parent), layers[path].kind, *doings[path]), twins[path])
    return twins


def _blocks(recording: Recording, twins: Mapping[str | None, str]) -> list[str]:
    """The outermost layers that may be recomputed, in the order in which they run."""
    layers = recording.layers
    repeated = {twin for path, twin in twins.items() if twin != path}
    parents = {path.rpartition(".")[0] for path in layers}
    starts: dict[str, None] = {}
    for owner in dict.fromkeys(call.owner for call in recording.calls if call.op.role is Role.CALL and call.owner):
        names = owner.split(".")
        for path in (".".join(names[: end + 1]) for end in range(len(names))):
            layer = layers.get(path)
            if layer and layer.can_recompute and path in parents and (layer.is_listed or twins[path] in repeated):
                starts[path] = None
                break
    return list(starts)
