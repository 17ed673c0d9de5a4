"""Reads the autograd graph as a backward pass begins, and plans where its sums are and what they overlap.

Both frameworks run the latest node that is ready, so the graph tells the order of everything. The ranks compare their
plans, and where those differ, as a branch on the rank can make them, all do without. A plan is kept for the next graph
of the same form.
"""

import heapq
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyper_parallel.base import BoundedCache
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.tensor.communicate import hosted, share_checksums
from hyper_parallel.tensor.gradients import buckets
from hyper_parallel.tensor.gradients.graphs import Graph, Kind, Meaning, NumberedGraph
from hyper_parallel.tensor.gradients.placement import UNKNOWN, Stop, placed_sums
from hyper_parallel.tensor.gradients.roles import Axes, Even, Gathered, Mark, Product, Role, Sum
from hyper_parallel.tensor.gradients.schedule import UNPLANNED, Bucket, Leaf, Receiver, Schedule
from hyper_parallel.tensor.replicas import before_gradients
from hyper_parallel.tensor.strict import Why

_WHY = Why("backward", "ranks compare their plans for the backward pass")
_UNKNOWN = frozenset([UNKNOWN])

plans: BoundedCache["_Plan"] = BoundedCache(32)


def planned(
    graph: Graph | None, receiver: Receiver | None, is_deferred: bool, polled: Collection[DeviceMesh] | None
) -> Schedule:
    """The schedule of a pass. Without a `receiver`, leaves' gradients are to be had only when it ends.

    `polled` are the meshes whose ranks have just polled each other and will compare plans in any case, even if the
    `graph` could not be read. It is None for a pass inside another.
    """
    if graph is None:
        _compared(list(polled or ()), None, polled)
        return UNPLANNED
    if not graph.has_any(_has_sum):
        return UNPLANNED
    numbered = NumberedGraph(graph)
    key = numbered.form(), is_deferred, receiver is not None
    plan = plans.get(key)
    if plan is None or any(hosted(mesh) != ranks for mesh, ranks in plan.hosted.items()):
        plan = plans.put(key, _Plan(numbered, is_deferred, receiver is not None))
    agrees_on_sums, agrees_on_overlap = _compared(plan.meshes, plan.checksums, polled)
    return plan.schedule(numbered.meanings, receiver if agrees_on_overlap else None) if agrees_on_sums else UNPLANNED


def _has_sum(meaning: Meaning) -> bool:
    return isinstance(meaning, Mark) or (type(meaning) is Leaf and bool(meaning.spec.layout.replicated_axes))


def _compared(
    meshes: list[DeviceMesh], checksums: list[int] | None, polled: Collection[DeviceMesh] | None
) -> tuple[bool, bool]:
    """Whether all ranks of these meshes have the first of the checksums, and whether they have both."""
    if not meshes:
        return False, False
    widest = set(max(meshes, key=DeviceMesh.size).rank_list)
    is_shared = all(widest.issuperset(mesh.rank_list) for mesh in meshes)  # else not all hear
    if polled is not None:
        before_gradients([mesh for mesh in meshes if mesh not in polled])
    own = checksums if checksums and is_shared else [-1, -1]
    groups = sorted({tuple(sorted(mesh.rank_list)) for mesh in meshes})
    rows = [row for ranks in groups for row in share_checksums(ranks, own, _WHY)]
    return own is checksums and all(row[0] == own[0] for row in rows), all(row == own for row in rows)


class _Plan:
    """A schedule for any graph of one form, with places in the graph for its marks, products and leaves."""

    def __init__(self, graph: NumberedGraph, is_deferred: bool, overlaps: bool) -> None:
        survey = _Survey(graph, is_deferred)
        self.hosted = {stop.role.mesh: hosted(stop.role.mesh) for stop in survey.stops}
        self.meshes = survey.meshes()
        chosen = placed_sums(survey.stops) if self.meshes else []
        overlap = _Overlap.of(survey, chosen, is_deferred) if overlaps and self.meshes else _Overlap()
        self.checksums = [_checksum(survey.outline(chosen)), _checksum(overlap.outline)]
        places = {_key_of(meaning): place for place, meaning in enumerate(graph.meanings)}
        shards = {id(each.shard): place for place, each in enumerate(graph.meanings) if isinstance(each, Leaf)}
        self._chosen = [(places[key], axes) for key, axes in zip(survey.numbers, chosen) if axes]
        self._buckets = [
            ([places[owner] for owner in each.owners], [shards[key] for key in each.awaited])
            for each in overlap.buckets
        ]
        self._weights = [(places[product], shards[id(leaf.shard)]) for product, leaf in overlap.weights.items()]
        self._marks = [places[mark] for mark in overlap.marks]

    def schedule(self, meanings: list[Any], receiver: Receiver | None) -> Schedule:
        schedule = Schedule({_key_of(meanings[place]): axes for place, axes in self._chosen})
        if receiver is not None:
            filling = [
                Bucket([meanings[place].owner for place in owners], {id(meanings[place].shard) for place in awaited})
                for owners, awaited in self._buckets
            ]
            weights = {meanings[product]: meanings[leaf] for product, leaf in self._weights}
            schedule.overlap(receiver, filling, weights, {meanings[place] for place in self._marks})
        return schedule


def _key_of(meaning: Meaning) -> Hashable:
    return meaning.owner if isinstance(meaning, Leaf) else meaning


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode()) >> 1


def _in_order(graph: NumberedGraph) -> dict[int, list[int]]:
    """The nodes that the pass will reach, in its order, each with those that it feeds."""
    feeds = [[each for each, _ in edges] for edges in graph.edges]
    turns = {node: turn for turn, node in enumerate(graph.latest_first)}
    unfed = Counter(itertools.chain.from_iterable(feeds))
    ready = [turn for node, turn in turns.items() if node not in unfed]
    order = {}
    while ready:
        node = graph.latest_first[heapq.heappop(ready)]
        order[node] = following = feeds[node]
        for each in following:
            unfed[each] -= 1
            if not unfed[each]:
                heapq.heappush(ready, turns[each])
    if graph.wanted is None:
        return order
    needed: dict[int, list[int]] = {}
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

    def __init__(self, graph: NumberedGraph, order: Mapping[int, list[int]], roots: set[int]) -> None:
        self._edges = graph.edges
        found = {
            node: each for node in order if isinstance(each := graph.meanings[node], Gathered) and node not in roots
        }
        self.origins = {node: defaultdict[int, frozenset[int]](frozenset) for node in found}  # by output
        self.behind = {each: (found[node], self.origins[node]) for node in found for each in order[node]}

    def feed(self, consumer: int, node: int, given: frozenset[int]) -> None:
        for each, output in self._edges[consumer]:
            if each == node:
                self.origins[node][output] |= given

    def origins_of(self, leaf: Meaning, node: int) -> frozenset[int]:
        """What a `node` that lies `behind` some copies passes on to this one's leaf."""
        gathered, origins = self.behind[node]
        output = gathered.outputs.get(id(leaf.shard)) if isinstance(leaf, Leaf) else None
        return _UNKNOWN if output is None else origins[output]


class _Survey:
    """The stops of a pass, and the order of all in it that has a meaning."""

    def __init__(self, graph: NumberedGraph, is_deferred: bool) -> None:
        self.stops: list[Stop] = []
        self.numbers: dict[Hashable, int] = {}  # of each stop, by its mark or by the owner of its leaf
        self.events: list[Meaning] = []
        self.weights: dict[Product, Leaf] = {}  # those to which their product alone gives a gradient
        self.tensors: dict[Hashable, _Tensor] = {}
        self._follow(graph, _in_order(graph))
        for owner, tensor in sorted(self.tensors.items(), key=lambda item: item[1].leaves[0].serial):
            leaf = tensor.leaves[0]
            role = buckets.leaf_sum(leaf.spec, leaf.equal)
            is_whole = len(tensor.leaves) == len(hosted(role.mesh))
            self._add(owner, role, tensor.origins if is_whole else _UNKNOWN, True, is_deferred)

    def _follow(self, graph: NumberedGraph, order: Mapping[int, list[int]]) -> None:
        origins: dict[int, frozenset[int]] = {}
        seeds: dict[Even | None, frozenset[int]] = {None: _UNKNOWN}
        for node, role in graph.roots:
            if role is not None and role not in seeds:
                seeds[role] = self._add(role, role, frozenset())
            origins[node] = origins.get(node, frozenset()) | seeds[role]
        is_shared = set(origins)  # the nodes that more than one edge feeds
        products: dict[int, Product] = {}  # by their weights' nodes
        meanings, copies = graph.meanings, _Copies(graph, order, is_shared)
        for node, following in order.items():
            meaning, given = meanings[node], origins[node]
            if isinstance(meaning, Leaf):
                tensor = self.tensors.setdefault(meaning.owner, _Tensor())
                tensor.leaves.append(meaning)
                tensor.origins |= given
                if node in products and node not in is_shared:
                    self.weights[products[node]] = meaning
            elif isinstance(meaning, Product):
                products[graph.edges[node][1][0]] = meaning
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
