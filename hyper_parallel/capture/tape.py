"""A recording: the straight list of calls that a step made on this process, to be made again with autograd live.

A DTensor is *boxed* if the object exists in the replay, as inputs, outputs and the arguments of call-outs do. Of the
others only the shards exist.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from hyper_parallel.base import Kernel
from hyper_parallel.capture.templates import Template, Value, values_in

if TYPE_CHECKING:
    from hyper_parallel.capture.frontend import Frontend

Modes = tuple[Hashable, ...]
"""The value of each of a frontend's modes."""


@dataclass(frozen=True, eq=False)
class Node:
    """``results = function(*args, **kwargs)``."""

    function: Kernel
    args: tuple[Template, ...] = ()
    kwargs: dict[str, Template] = field(default_factory=dict)
    results: Template = None  # a value, None for what is not kept, or a list of results
    modes: Modes | None = None  # in which it runs, if that matters
    site: tuple[str, str] | None = None  # the user's line and layer, for traces
    has_effects: bool = False  # beyond its results, as a write or a draw has. It is never dropped or reordered

    def reads(self) -> Iterator[Value]:
        return values_in((self.args, self.kwargs))

    def sets(self) -> Iterator[Value]:
        return values_in(self.results)


class Input(Node):
    """Takes an object from the arguments or the state of the step. `args` are the numbers of the list and the item."""


class Glue(Node):
    """Bookkeeping that computes nothing: it boxes a tensor, takes the shards of one, or notes a write."""


class Compute(Node):
    """A kernel or a framework's function, on plain tensors."""


class Move(Node):
    """A `primitive` on lists of hosted shards, differentiable and perhaps collective.

    Its function is the `__wrapped__` of `move`, `replicated_shards`, `note_plain`, `move_across` or `with_early_sum`.
    """


class CallOut(Node):
    """A call on boxed tensors that is made eagerly. It may do anything, so nothing is moved across it."""


@dataclass(frozen=True, eq=False)
class Check(Node):
    """Leaves the tape unless the result of a call-out, its one argument, is like the recorded one.

    Its results are the tensors in that. It reads what the step's Python code held at this point, which goes on from
    there after a miss. So nothing is moved across it either.
    """

    expected: Any = None  # see `Inputs.outline`
    same: tuple[tuple[int, Value], ...] = ()  # the results that must be tensors which the tape had already
    live: dict[Value, Template] = field(default_factory=dict)
    calls: int = 0  # that the step had made, this one included
    line: str = ""

    def reads(self) -> Iterator[Value]:
        return values_in((self.args, [value for _, value in self.same], self.live))


class Answer(NamedTuple):
    """What one of the step's own calls returned. Without a `function`, the step cannot be resumed after it."""

    function: Kernel | None
    result: Template


@dataclass(frozen=True, eq=False)
class Tape:
    """Passes rewrite `nodes`, with `dataclasses.replace`. They must keep setting the values that the rest reads."""

    frontend: "Frontend"
    nodes: Sequence[Node]
    result: Template
    modes: Modes  # at the start
    answers: Sequence[Answer]


def needed(nodes: Sequence[Node], results: Iterable[Value], droppable: type[Node] = Node) -> list[Node]:
    """`nodes`, without those of a class that have no effects and that `results` do not depend on."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if node.has_effects or not isinstance(node, droppable) or not wanted.isdisjoint(node.sets()):
            wanted.update(node.reads())
            kept.append(node)
    return kept[::-1]


def without_unused_glue(tape: Tape) -> Tape:
    return replace(tape, nodes=needed(tape.nodes, values_in(tape.result), Glue))
