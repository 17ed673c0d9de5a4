"""Walks over PyTorch's autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

Edge = tuple[Any, int]
"""A node, and which of its forward results is meant."""


def edge_of(tensor: Any) -> Edge:
    """Where the gradient of a plain tensor that requires one flows in."""
    if isinstance(tensor, torch.Tensor):
        tensor = torch.autograd.graph.get_gradient_edge(tensor)
    return tensor.node, tensor.output_nr


def edges_behind(roots: Iterable[Edge], stop: Callable[[Edge], bool]) -> Iterator[tuple[Any, int, Edge]]:
    """Every edge that `roots` lead to, with the node that it leaves (None for a root) and its position there."""
    stack, seen = [(None, position, edge) for position, edge in enumerate(roots)], set()
    while stack:
        yield (found := stack.pop())
        node = found[2][0]
        if node not in seen and not stop(found[2]):
            seen.add(node)
            stack += [(node, i, edge) for i, edge in enumerate(node.next_functions) if edge[0] is not None]
