"""What the library's autograd nodes do to the terms of a gradient, as far as the plan of a backward pass must know.

The gradient of a replica is a pending sum. If its terms are *equal* along an axis, summing them there is a product
with the axis's size, and takes no communication. A kernel whose result is replicated is the same function on all
replicas, so its backward leaves equal terms equal.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from hyper_parallel.base import Array
from hyper_parallel.layout import Axis, DeviceMesh, Layout
from hyper_parallel.plan.planner import Plan, plan_move

Axes = tuple[Axis, ...]


class Even(NamedTuple):
    """Gives equal terms along `axes`, whatever it gets."""

    mesh: DeviceMesh
    axes: Axes


class Sum(NamedTuple):
    """Moves gradients from the layout `terms` to `result`: the backward of a move, or a leaf's reduction."""

    terms: Layout
    result: Layout
    itemsize: int
    axes: Axes  # along which equal terms spare it the sum
    keeps: Axes = ()  # along which equal terms come out equal

    @property
    def mesh(self) -> DeviceMesh:
        return self.terms.mesh

    def plan(self, spared: Axes) -> Plan:
        return plan_move(_without_pending(self.terms, spared) if spared else self.terms, self.result)


class EarlySum(NamedTuple):
    """Can average the gradient of a tensor in `layout` along any replicated axes, which makes the terms equal."""

    layout: Layout
    itemsize: int

    @property
    def mesh(self) -> DeviceMesh:
        return self.layout.mesh

    @property
    def axes(self) -> Axes:
        return real_axes(self.layout.replicated_axes)

    def plan(self, summed: Axes) -> Plan:
        return plan_move(_summing(self.layout, summed), _summing(self.layout, ()))


@functools.lru_cache(maxsize=4096)
def _without_pending(layout: Layout, axes: Axes) -> Layout:
    return layout.with_pending(item for item in layout.pending if item[0] not in axes)


@functools.lru_cache(maxsize=4096)
def _summing(layout: Layout, axes: Axes) -> Layout:
    return layout.with_pending((axis, "sum") for axis in axes)


Role = Even | Sum | EarlySum


class Mark:
    """Stands for one autograd node of the library's, which a framework keeps it on."""

    __slots__ = ("role",)

    def __init__(self, role: Role) -> None:
        self.role = role


class CompiledMark(Mark):
    """Stands for such a node within a compiled graph, where no other work can be done while it communicates."""

    __slots__ = ()


class Product:
    """Stands for the node of a product with a weight, its second input, whose gradient can be computed later."""


class Gathered:
    """Stands for the node whose outputs are gathered copies of leaves, which it reaches through one more node.

    Each output's gradient is summed along axes that split its leaf, so along the others equal terms stay equal.
    """

    def __init__(self, shards: Sequence[Array]) -> None:
        self.outputs = {id(shard): number for number, shard in enumerate(shards)}


def real_axes(axes: Axes) -> Axes:
    return tuple(axis for axis in axes if axis.size > 1)


@functools.lru_cache(maxsize=1024)
def even_along_replicas(layout: Layout) -> Even:
    """The role of whatever shares a true gradient among the replicas of a tensor in `layout`."""
    return Even(layout.mesh, real_axes(layout.replicated_axes))
