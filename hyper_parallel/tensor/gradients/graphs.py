"""An autograd graph as the plan of a backward pass reads it, and its form, by which that plan is kept."""

import enum
import operator
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.base import cached_property
from hyper_parallel.tensor.gradients.roles import Even, Gathered, Mark, Product
from hyper_parallel.tensor.gradients.schedule import Leaf

Node = Any
"""A node of a framework's graph, which is hashable."""


class Kind(enum.Enum):
    KERNEL = "the backward of a local kernel"
    UNREPEATABLE = "one that may add in no fixed order, and so make equal terms differ"
    OPAQUE = "code that may do anything, and communicate"


Meaning = Kind | Mark | Product | Gathered | Leaf


class Graph(NamedTuple):
    """A framework's graph, as a pass is about to run it."""

    roots: Sequence[tuple[Node, Even | None]]  # each with what is known of its seed
    wanted: Collection[Node] | None  # the nodes of the tensors whose gradients are asked for, unless all are
    meaning: Callable[[Node], Meaning]
    age: Callable[[Node], float]  # greater for a node that was made later, and greatest for a leaf
    edges: Callable[[Node], Iterable[tuple[Node | None, int]]] = operator.attrgetter("next_functions")
    kernels: Container[type] = ()  # classes whose nodes all mean `Kind.KERNEL`, which spares most calls of `meaning`

    def has_any(self, test: Callable[[Meaning], bool]) -> bool:
        """Whether a node's meaning passes `test`. It stops at the first."""
        nodes = [node for node, _ in self.roots]
        seen, meaning, edges, kernels = {None, *nodes}, self.meaning, self.edges, self.kernels
        for node in nodes:
            if type(node) not in kernels and (found := meaning(node)) is not Kind.KERNEL and test(found):
                return True
            for each, _ in edges(node):
                if each not in seen:
                    seen.add(each)
                    nodes.append(each)
        return False


class NumberedGraph:
    """A graph that has been read once. Each node is known by its place in these lists."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(dict.fromkeys(node for node, _ in graph.roots))
        places, links = {node: place for place, node in enumerate(nodes)}, list[int]()
        for consumer, edges in enumerate(map(graph.edges, nodes)):
            for each, output in edges:
                if each is not None:
                    if each not in places:
                        places[each] = len(nodes)
                        nodes.append(each)
                    links += consumer, places[each], output
        self._links = tuple(links)  # flat, since most passes only compare them with those of a plan that is kept
        self.roots = tuple([(places[node], role) for node, role in graph.roots])
        self.wanted = (
            None if graph.wanted is None else frozenset(places[each] for each in graph.wanted if each in places)
        )
        kernel, kernels, meaning = Kind.KERNEL, graph.kernels, graph.meaning
        self.meanings = [kernel if type(node) in kernels else meaning(node) for node in nodes]
        self.latest_first = tuple(sorted(range(len(nodes)), key=list(map(graph.age, nodes)).__getitem__, reverse=True))

    @cached_property
    def edges(self) -> list[list[tuple[int, int]]]:
        """Those of each node: to a node, and to one of its outputs."""
        edges: list[list[tuple[int, int]]] = [[] for _ in self.meanings]
        for consumer, node, output in zip(self._links[::3], self._links[1::3], self._links[2::3]):
            edges[consumer].append((node, output))
        return edges

    def form(self) -> Hashable:
        """All that a plan depends on. The graphs of a loop's steps have one form, though they share no node."""
        kernel = Kind.KERNEL
        notable = [(place, each) for place, each in enumerate(self.meanings) if each is not kernel]
        leaves = {id(each.shard): (place, each) for place, each in notable if type(each) is Leaf}
        owners = {serial: number for number, serial in enumerate(sorted({each.serial for _, each in leaves.values()}))}

        def described(meaning: Meaning) -> object:
            if isinstance(meaning, Leaf):
                return meaning.spec, meaning.equal, owners[meaning.serial]
            if isinstance(meaning, Mark):
                return type(meaning), type(meaning.role), meaning.role
            if isinstance(meaning, Gathered):
                return tuple([(leaves[key][0], output) for key, output in meaning.outputs.items() if key in leaves])
            return Product if isinstance(meaning, Product) else meaning

        meanings = tuple([(place, described(each)) for place, each in notable])
        return self.roots, self.wanted, self._links, self.latest_first, meanings
