"""Walks over an autograd graph, whose nodes are hashable and list their edges in `next_functions`."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

Edge = tuple[Any, int]
"""A node, and which of its forward results is meant."""

EdgesOf = Callable[[Any], Iterable[Edge]]

_NEXT: EdgesOf = operator.attrgetter("next_functions")


def edges_behind(
    roots: Iterable[Edge], stop: Callable[[Edge], bool], edges_of: EdgesOf = _NEXT
) -> Iterator[tuple[Any, int, Edge]]:
    """Every edge that `roots` lead to, with the node that it leaves (None for a root) and its position there."""
    stack, seen = [(None, position, edge) for position, edge in enumerate(roots)], set()
    while stack:
        yield (found := stack.pop())
        node = found[2][0]
        if node not in seen and not stop(found[2]):
            seen.add(node)
            stack += [(node, i, edge) for i, edge in enumerate(edges_of(node)) if edge[0] is not None]


def sources_behind(
    roots: Iterable[Edge],
    ends: Collection[Edge],
    is_ours: Callable[[Any], bool],
    plain_leaf: Callable[[Any], Hashable],
    edges_of: EdgesOf = _NEXT,
) -> set[tuple[Hashable, Any]]:
    """`Framework.gradient_sources`. `plain_leaf` identifies the plain leaf that a node feeds, or gives None."""
    sources: set[tuple[Hashable, Any]] = set()
    for _, _, (node, output) in edges_behind(roots, lambda edge: edge in ends or is_ours(edge[0]), edges_of):
        if (node, output) in ends:
            continue
        if is_ours(node):
            sources.add((node, output))
        elif (leaf := plain_leaf(node)) is not None:
            sources.add((leaf, None))
    return sources
