"""Where each dim is best cut: between heads, and alike in each of several fused projections. Views show both."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hyper_parallel.ops.shaping.dim_map import reshaped
from hyper_parallel.search.graph import Graph, Node, Partition

Dim = tuple[int, int]
"""A variable, and one of its dims."""


class Cut(NamedTuple):
    """The arguments of `Blocked`."""

    groups: int = 1
    unit: int = 1


class Dims:
    """The dims of a graph, in classes whose members the ops' rules split alike."""

    def __init__(self, graph: Graph, ties: Iterable[Iterable[Dim]]) -> None:
        self.shapes = graph.shapes
        self.classes: Partition[Dim] = Partition()
        for tied in ties:
            self.classes.join(tied)
        self._factors: dict[Dim, list[Dim]] = {}  # what a view makes of a dim, or made it from
        self._parts: dict[Dim, Dim] = {}  # one of the equal parts that a dim is cut into
        self._unbound: set[Dim] = set()  # those whose every index is taken by itself
        taken: Counter[tuple[Dim, int | None]] = Counter()
        for node in graph.nodes:
            if len(node.operands) == 1 and not node.op.written:
                for result in node.results:
                    self._note(node, result, taken)
        self.cut = functools.cache(self._cut)

    def _note(self, node: Node, result: int, taken: Counter[tuple[Dim, int | None]]) -> None:
        [operand], classes = node.operands, self.classes
        old, new = self.shapes[operand], self.shapes[result]
        if math.prod(old) == math.prod(new):
            for flat, deep in ((operand, result), (result, operand)) if sorted(old) != sorted(new) else ():
                self._note_reshape(flat, deep)
            return
        dim = next((dim for dim, (a, b) in enumerate(zip(old, new)) if a != b), len(new))
        if not node.op.is_view or dim >= len(old):
            return
        if old[:dim] + old[dim + 1 :] == new:
            taken[(operand, dim), None] += 1
            if taken[(operand, dim), None] == old[dim]:
                self._unbound.add(classes[operand, dim])
        elif len(old) == len(new) and old[dim + 1 :] == new[dim + 1 :] and new[dim] < old[dim]:
            taken[(operand, dim), new[dim]] += new[dim]
            if taken[(operand, dim), new[dim]] == old[dim]:
                self._parts.setdefault(classes[operand, dim], classes[result, dim])

    def _note_reshape(self, flat: int, deep: int) -> None:
        for group in reshaped(self.shapes[deep], self.shapes[flat]):
            sources = [self.classes[deep, dim] for dim in group.sources if self.shapes[deep][dim] > 1]
            if len(sources) > 1 and sum(size > 1 for size in group.sizes) == 1:
                outer = math.prod(self.shapes[deep][: group.sources[0]])
                shape = self.shapes[flat]
                dim = next(dim for dim, size in enumerate(shape) if math.prod(shape[:dim]) == outer and size > 1)
                self._factors.setdefault(self.classes[flat, dim], sources)

    def size(self, dim: Dim) -> int:
        return self.shapes[dim[0]][dim[1]]

    def _cut(self, dim: Dim) -> Cut:
        """Parts and factors are smaller than their dims, so this ends."""
        dim = self.classes[dim]
        if dim in self._parts:
            inner = self.cut(self._parts[dim])
            return Cut(self.size(dim) // self.size(self._parts[dim]) * inner.groups, inner.unit)
        factors = self._factors.get(dim, [])
        for number, factor in enumerate(factors):
            if factor not in self._unbound and self.pieces(factor) > 1:
                sizes, inner = list(map(self.size, factors)), self.cut(factor)
                return Cut(math.prod(sizes[:number]) * inner.groups, inner.unit * math.prod(sizes[number + 1 :]))
        return Cut()

    def pieces(self, dim: Dim) -> int:
        """Among how many ranks a dim can be shared."""
        return self.size(dim) // math.prod(self.cut(dim))
