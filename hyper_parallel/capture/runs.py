"""Finds the stretches of a tape that are pure functions of plain tensors, which a pass is free to rewrite."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from hyper_parallel.base import Array
from hyper_parallel.capture.frontend import Frontend
from hyper_parallel.capture.replay import Replay
from hyper_parallel.capture.tape import Compute, Glue, Input, Move, Node, Tape
from hyper_parallel.capture.templates import Value, values_in


class Run(NamedTuple):
    """Kernels and moves with no write, draw or call-out among them. So no alias of a value can change it meanwhile."""

    frontend: Frontend
    nodes: Sequence[Node]
    outputs: list[Value]  # that the rest of the tape reads

    @property
    def inputs(self) -> list[Value]:
        own = {value for node in self.nodes for value in node.sets()}
        return list(dict.fromkeys(value for node in self.nodes for value in node.reads() if value not in own))

    def function(self, nodes: Sequence[Node]) -> Callable[..., list[Array]]:
        """From the inputs to the outputs, by way of `nodes`. It is called in the modes of the run's first node."""
        takes = [Input(operator.getitem, (0, place), {}, value) for place, value in enumerate(self.inputs)]
        run: Any = Replay(Tape(self.frontend, [*takes, *nodes], self.outputs, self.nodes[0].modes or (), ())).run
        return lambda *inputs: run(SimpleNamespace(lists=[inputs]))

    def as_node(self, function: Callable[..., list[Array]]) -> Node:
        """The node that stands for the whole run, given such a function."""
        return Node(function, tuple(self.inputs), {}, self.outputs, self.nodes[0].modes, has_effects=True)


Joins = Callable[[Sequence[Node], Node], bool]
"""Whether a kernel or a move may come after these in one run, which it may begin if there are none."""


def with_runs_rewritten(tape: Tape, joins: Joins, rewrite: Callable[[Run], Sequence[Node]]) -> Tape:
    """Bookkeeping amid a run goes before it, or after it if it needs something of the run's."""
    readers: defaultdict[Value, set[Node | None]] = defaultdict(set)
    for reader, values in [(None, values_in(tape.result)), *((node, node.reads()) for node in tape.nodes)]:
        for value in values:
            readers[value].add(reader)
    nodes: list[Node] = []
    body: list[Node] = []
    after: list[Node] = []
    made: dict[Value, bool] = {}  # whether in `body`, and not in `after`

    def close() -> None:
        inside = set(body)
        outputs = [value for node in body for value in node.sets() if not readers[value] <= inside]
        nodes.extend([*(rewrite(Run(tape.frontend, body[:], outputs)) if body else ()), *after])
        for each in (body, after, made):
            each.clear()

    for node in tape.nodes:
        if isinstance(node, (Input, Glue)) and not node.has_effects:
            is_late = any(value in made for value in node.reads())
            (after if is_late else nodes).append(node)
            made.update(dict.fromkeys(node.sets() if is_late else (), False))
        elif _is_pure(node) and joins((), node):
            if not all(made.get(value, True) for value in node.reads()) or not joins(body, node):
                close()
            body.append(node)
            made.update(dict.fromkeys(node.sets(), True))
        else:
            close()
            nodes.append(node)
    close()
    return replace(tape, nodes=nodes)


def _is_pure(node: Node) -> bool:
    takes_only_tensors = all(value.description is not None for value in node.reads())
    return isinstance(node, (Compute, Move)) and not node.has_effects and takes_only_tensors
