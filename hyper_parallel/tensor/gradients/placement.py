"""Chooses where a backward pass sums the terms of its gradients, for the fewest bytes.

Left alone, a pass sums as late as it can: in the backward of each move, and at each leaf. An early sum costs a
collective, and spares all those behind it that no unequal term reaches. For each axis that is a minimum cut::

    norm -> column-parallel layer        before: the norm's input and its weight are each summed
                                         after:  only the norm's result is
"""

from collections.abc import Sequence
from typing import NamedTuple

from hyper_parallel.layout import Axis, DeviceMesh
from hyper_parallel.tensor.gradients.min_cut import Network, Vertex
from hyper_parallel.tensor.gradients.roles import Axes, EarlySum, Even, Role, Sum

COLLECTIVE_BYTES = 1 << 16
"""What a collective costs besides its bytes. Leaves share theirs, so an early sum must spare them at least so much."""

MICRO_BATCHES = 8
"""A guess at how many passes share one deferred sum."""

UNKNOWN = -1
"""The origin of terms about which nothing is known."""


class Stop(NamedTuple):
    """A node with a role, or a leaf. Those of a pass are numbered so that each comes after its origins."""

    role: Role
    origins: frozenset[int]  # the stops whose gradients reach this one through kernels alone
    is_leaf: bool = False
    is_deferred: bool = False  # whether a later pass will pay for the leaf's sum


def placed_sums(stops: Sequence[Stop]) -> list[Axes]:
    """For each stop, the axes along which its `EarlySum` averages, or along which its `Sum` is spared."""
    chosen: list[Axes] = [()] * len(stops)
    sums = [stop.role for stop in stops if isinstance(stop.role, Sum) and UNKNOWN not in stop.origins]
    for mesh, axis in dict.fromkeys((role.mesh, axis) for role in sums for axis in role.axes):
        early = _worthwhile(stops, chosen, mesh, axis)
        gives_equal = {UNKNOWN: False}
        for number, (role, origins, *_) in enumerate(stops):
            gets_equal, applies = all(gives_equal[each] for each in origins), role.mesh == mesh and axis in role.axes
            if applies and (gets_equal if isinstance(role, Sum) else number in early and not gets_equal):
                chosen[number] += (axis,)
            if isinstance(role, Sum):
                gives_equal[number] = gets_equal and role.mesh == mesh and axis in role.keeps
            else:
                gives_equal[number] = applies and (gets_equal or isinstance(role, Even) or number in early)
    return chosen


def _worthwhile(stops: Sequence[Stop], chosen: list[Axes], mesh: DeviceMesh, axis: Axis) -> set[int]:
    """The stops that should average along `axis`. Unequal terms flow from `UNKNOWN` to the sums that they spoil."""
    network, candidates = Network(), []
    savings: dict[Vertex, float] = {}
    for number, stop in enumerate(stops):
        role, way_in = stop.role, (number, "in")
        for origin in stop.origins:
            network.connect(origin, way_in)
        applies = role.mesh == mesh and axis in role.axes
        if applies and isinstance(role, EarlySum):
            network.connect(way_in, number, _price(stop, (*chosen[number], axis)) - _price(stop, chosen[number]))
            candidates.append(number)
        elif isinstance(role, Sum) and role.mesh == mesh and axis in role.keeps:
            network.connect(way_in, number)
        elif not (applies and isinstance(role, Even)):
            network.connect(UNKNOWN, number)
        if applies and isinstance(role, Sum) and UNKNOWN not in stop.origins:
            saving = _price(stop, chosen[number]) - _price(stop, (*chosen[number], axis))
            savings[way_in] = max(saving // MICRO_BATCHES, 1) if stop.is_deferred else max(saving, 0)
    equal = network.cut_off(UNKNOWN, savings)
    return {number for number in candidates if number in equal and (number, "in") not in equal}


def _price(stop: Stop, axes: Axes) -> int:
    assert not isinstance(stop.role, Even)
    plan = stop.role.plan(axes)
    return plan.elements * stop.role.itemsize + (0 if stop.is_leaf else plan.collectives * COLLECTIVE_BYTES)
