"""Reads the autograd graph as a backward pass begins, and plans where its sums are and what they overlap.

Both frameworks run the latest node that is ready, so the graph tells the order of everything. The ranks compare their
plans, and where those differ, as a branch on the rank can make them, all do without.
"""

import enum
import heapq
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hyper_parallel.layout import DeviceMesh
from hyper_parallel.tensor.communicate import hosted, share_checksums
from hyper_parallel.tensor.gradients import buckets
from hyper_parallel.tensor.gradients.placement import UNKNOWN, Stop, placed_sums
from hyper_parallel.tensor.gradients.roles import Axes, Even, Gathered, Mark, Product, Role, Sum
from hyper_parallel.tensor.gradients.schedule import UNPLANNED, Bucket, Leaf, Receiver, Schedule
from hyper_parallel.tensor.replicas import before_gradients
from hyper_parallel.tensor.strict import Why

Node = Any
"""A node of a framework's graph, which is hashable and lists its edges in `next_functions`."""

_WHY = Why("backward", "ranks compare their plans for the backward pass")
_UNKNOWN = frozenset([UNKNOWN])


class Kind(enum.Enum):
    KERNEL = "the backward of a local kernel"
    UNREPEATABLE = "one that may add in no fixed order, and so make equal terms differ"
    OPAQUE = "code that may do anything, and communicate"


Meaning = Kind | Mark | Product | Gathered | Leaf


def _fed_by(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


class Graph(NamedTuple):
    """A framework's graph, as a pass is about to run it."""

    roots: Iterable[tuple[Node, Even | None]]  # each with what is known of its seed
    wanted: Collection[Node] | None  # the nodes of the tensors whose gradients are asked for, unless all are
    meaning: Callable[[Node], Meaning]
    age: Callable[[Node], float]  # greater for a node that was made later, and greatest for a leaf
    fed_by: Callable[[Node], list[Node]] = _fed_by


def planned(
    graph: Graph | None, receiver: Receiver | None, is_deferred: bool, polled: Collection[DeviceMesh] | None
) -> Schedule:
    """The schedule of a pass. Without a `receiver`, leaves' gradients are to be had only when it ends.

    `polled` are the meshes whose ranks have just polled each other and will compare plans in any case, even if the
    `graph` could not be read. It is None for a pass inside another.
    """
    if graph is not None and _is_local(graph):
        return UNPLANNED
    survey = _Survey(graph, is_deferred)
    meshes = survey.meshes() if graph else list(polled or ())
    if not meshes:
        return UNPLANNED
    chosen = placed_sums(tuple(survey.stops))
    overlap = _Overlap.of(survey, chosen, is_deferred) if receiver else _Overlap()
    widest = set(max(meshes, key=DeviceMesh.size).rank_list)
    is_shared = graph is not None and all(widest.issuperset(mesh.rank_list) for mesh in meshes)  # else not all hear
    if polled is not None:
        before_gradients([mesh for mesh in meshes if mesh not in polled])
    own = [_checksum(survey.outline(chosen)), _checksum(overlap.outline)] if is_shared else [-1, -1]
    groups = sorted({tuple(sorted(mesh.rank_list)) for mesh in meshes})
    rows = [row for ranks in groups for row in share_checksums(ranks, own, _WHY)]
    if not is_shared or any(row[0] != own[0] for row in rows):
        return UNPLANNED
    schedule = Schedule(dict(zip(survey.numbers, chosen)))
    if receiver and all(row == own for row in rows):
        schedule.overlap(receiver, overlap.buckets, overlap.weights, overlap.marks)
    return schedule


def _is_local(graph: Graph) -> bool:
    """Whether no node has a sum to place. Finding that out takes a fraction of a survey's time, and stops early."""
    stack = [node for node, _ in graph.roots]
    seen = {None, *stack}
    while stack:
        node = stack.pop()
        meaning = graph.meaning(node)
        if type(meaning) is Mark or (type(meaning) is Leaf and meaning.spec.layout.replicated_axes):
            return False
        for each, _ in node.next_functions:
            if each not in seen:
                seen.add(each)
                stack.append(each)
    return True


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode()) >> 1


def _in_order(graph: Graph) -> dict[Node, list[Node]]:
    """The nodes that the pass will reach, in its order, each with those that it feeds."""
    feeds: dict[Node, list[Node]] = {}
    stack = [node for node, _ in graph.roots]
    while stack:
        node = stack.pop()
        if node not in feeds:
            feeds[node] = following = graph.fed_by(node)
            stack += following
    unfed = Counter(itertools.chain.from_iterable(feeds.values()))
    ready = sorted((-graph.age(node), id(node), node) for node in feeds if node not in unfed)
    order = {}
    while ready:
        node = heapq.heappop(ready)[2]
        order[node] = following = feeds[node]
        for each in following:
            unfed[each] -= 1
            if not unfed[each]:
                heapq.heappush(ready, (-graph.age(each), id(each), each))
    if graph.wanted is None:
        return order
    needed: dict[Node, list[Node]] = {}
    for node, following in reversed(order.items()):
        if (fed := [each for each in following if each in needed]) or node in graph.wanted:
            needed[node] = fed
    return dict(reversed(needed.items()))


@dataclass
class _Tensor:
    """What reaches the shards of one leaf."""

    leaves: list[Leaf] = field(default_factory=list)
    origins: frozenset[int] = frozenset()


class _Copies:
    """The origins of the gradient of each gathered copy, which its node keeps apart from those of its other outputs."""

    def __init__(self, meanings: Mapping[Node, Meaning], order: Mapping[Node, list[Node]], roots: set[Node]) -> None:
        found = {node: each for node, each in meanings.items() if isinstance(each, Gathered) and node not in roots}
        self.origins = {node: defaultdict[int, frozenset[int]](frozenset) for node in found}  # by output
        self.behind = {each: (found[node], self.origins[node]) for node in found for each in order[node]}

    def feed(self, consumer: Node, node: Node, given: frozenset[int]) -> None:
        for each, output in consumer.next_functions:
            if each == node:
                self.origins[node][output] |= given

    def origins_of(self, leaf: Meaning, node: Node) -> frozenset[int]:
        """What a `node` that lies `behind` some copies passes on to this one's leaf."""
        gathered, origins = self.behind[node]
        output = gathered.outputs.get(id(leaf.shard)) if isinstance(leaf, Leaf) else None
        return _UNKNOWN if output is None else origins[output]


class _Survey:
    """The stops of a pass, and the order of all in it that has a meaning."""

    def __init__(self, graph: Graph | None, is_deferred: bool) -> None:
        self.stops: list[Stop] = []
        self.numbers: dict[Hashable, int] = {}  # of each stop, by its mark or by the owner of its leaf
        self.events: list[Meaning] = []
        self.weights: dict[Product, Leaf] = {}  # those to which their product alone gives a gradient
        self.tensors: dict[Hashable, _Tensor] = {}
        if graph is not None:
            self._follow(graph, _in_order(graph))
        for owner, tensor in sorted(self.tensors.items(), key=lambda item: item[1].leaves[0].serial):
            leaf = tensor.leaves[0]
            role = buckets.leaf_sum(leaf.spec, leaf.equal)
            is_whole = len(tensor.leaves) == len(hosted(role.mesh))
            self._add(owner, role, tensor.origins if is_whole else _UNKNOWN, True, is_deferred)

    def _follow(self, graph: Graph, order: Mapping[Node, list[Node]]) -> None:
        origins: dict[Node, frozenset[int]] = {}
        seeds: dict[Even | None, frozenset[int]] = {None: _UNKNOWN}
        for node, role in graph.roots:
            if role is not None and role not in seeds:
                seeds[role] = self._add(role, role, frozenset())
            origins[node] = origins.get(node, frozenset()) | seeds[role]
        is_shared = set(origins)  # the nodes that more than one edge feeds
        products: dict[Node, Product] = {}  # by their weights' nodes
        meanings = {node: graph.meaning(node) for node in order}
        copies = _Copies(meanings, order, is_shared)
        for node, following in order.items():
            meaning, given = meanings[node], origins[node]
            if isinstance(meaning, Leaf):
                tensor = self.tensors.setdefault(meaning.owner, _Tensor())
                tensor.leaves.append(meaning)
                tensor.origins |= given
                if node in products and node not in is_shared:
                    self.weights[products[node]] = meaning
            elif isinstance(meaning, Product):
                products[graph.fed_by(node)[1]] = meaning
            elif isinstance(meaning, Mark):
                given = self._add(meaning, meaning.role, given) if following else _UNKNOWN
            elif meaning is not Kind.KERNEL:
                given = _UNKNOWN
            if meaning is not Kind.KERNEL and (following or isinstance(meaning, Leaf)):
                self.events.append(Kind.OPAQUE if isinstance(meaning, Gathered) else meaning)
            for each in following:
                if each in copies.origins:
                    copies.feed(node, each, given)
                elif node in copies.behind:
                    given = copies.origins_of(meanings[each], node)
                if each in origins:
                    is_shared.add(each)
                    origins[each] |= given
                else:
                    origins[each] = given

    def _add(self, key: Hashable, role: Role, origins: frozenset[int], *traits: bool) -> frozenset[int]:
        self.numbers[key] = len(self.stops)
        self.stops.append(Stop(role, _UNKNOWN if UNKNOWN in origins else origins, *traits))
        return frozenset([self.numbers[key]])

    def meshes(self) -> list[DeviceMesh]:
        """Those on which this process is sure to communicate in the pass, unless it is spared that."""
        roles = dict.fromkeys(stop.role for stop in self.stops if isinstance(stop.role, Sum) and not stop.is_deferred)
        return list(dict.fromkeys(role.mesh for role in roles if hosted(role.mesh) and role.plan(()).elements))

    def outline(self, chosen: list[Axes]) -> list[tuple[int, Axes]]:
        return [(number, axes) for number, axes in enumerate(chosen) if axes]


@dataclass
class _Overlap:
    """What is done while collectives travel."""

    buckets: list[Bucket] = field(default_factory=list)
    weights: dict[Product, Leaf] = field(default_factory=dict)
    marks: set[Mark] = field(default_factory=set)
    outline: list[object] = field(default_factory=list)  # all that decides the order of collectives, in plain values

    @classmethod
    def of(cls, survey: _Survey, chosen: list[Axes], is_deferred: bool) -> "_Overlap":
        """A bucket takes leaves in the order in which their gradients come. What fills none waits for the end."""
        plans = {
            key: stop.role.plan(axes)
            for key, stop, axes in zip(survey.numbers, survey.stops, chosen)
            if not isinstance(stop.role, Even) and not (stop.is_leaf and is_deferred)
        }
        moving = {key for key, plan in plans.items() if plan.elements}
        sizes = {key: buckets.shard_bytes(each.leaves[0].spec) for key, each in survey.tensors.items() if key in moving}
        limit, overlap, bucket, filled = buckets.early_limit(sum(sizes.values())), cls(), Bucket(), 0
        products: list[Product] = []  # since the last node that may communicate
        for event in survey.events:
            if isinstance(event, Product) and event in survey.weights:
                products.append(event)
            elif isinstance(event, Leaf):
                leaves = survey.tensors[event.owner].leaves
                if event.owner in sizes and event is leaves[-1]:
                    bucket.owners.append(event.owner)
                    bucket.awaited.update(id(leaf.shard) for leaf in leaves)
                    filled += sizes[event.owner]
                if filled >= limit:
                    overlap._close(bucket, survey, bool(products))
                    bucket, filled = Bucket(), 0
            elif event is Kind.OPAQUE or event in moving:
                if products and type(event) is Mark:
                    overlap.weights.update((product, survey.weights[product]) for product in products)
                    overlap.marks.add(event)
                overlap.outline.append(event in overlap.marks)
                products = []
        if not overlap.buckets and not overlap.marks:
            overlap.outline.clear()
        return overlap

    def _close(self, bucket: Bucket, survey: _Survey, is_held: bool) -> None:
        bucket.owners.sort(key=survey.numbers.__getitem__)
        self.buckets.append(bucket)
        self.outline.append((is_held, [survey.numbers[owner] for owner in bucket.owners]))
