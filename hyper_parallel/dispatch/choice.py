"""Decides, once for each kind of call, which moves an op needs and what it yields."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from hyper_parallel.base import ArgumentError, Kernel, LayoutError
from hyper_parallel.dispatch.registry import library_ops
from hyper_parallel.dispatch.write import writable_layout
from hyper_parallel.layout import DeviceMesh, Layout, Split, Stage, clash, first_clash
from hyper_parallel.plan.planner import on_common_root, plan_move, settling_cost
from hyper_parallel.tensor import TensorSpec, Why

if TYPE_CHECKING:
    from hyper_parallel.dispatch.op import DistributedOp

Layouts = tuple[Layout, ...]

_MAX_TRIALS = 512


class NeedsPhases(LayoutError):
    """Raised by `infer_layout` for layouts that no one kernel can serve, but that the op's `phases` can."""


class Invocation(NamedTuple):
    """What the phases of an `Offer` learn of a call, besides its arguments."""

    func: Kernel
    writes: tuple[int, ...]
    why: Why


class Offer(NamedTuple):
    """Phases that serve a call whose layouts the rule refuses, at a price that follows from shapes alone."""

    layouts: Layouts  # of the operands, which move there first
    bytes: int  # what the phases then move, summed over all ranks
    phases: Kernel  # takes an `Invocation` and the call's arguments, and leaves nothing pending


class Verdict(NamedTuple):
    """An op's answer for one choice of input layouts. `outputs` is None where it runs in phases."""

    cache_values: Any
    result: Any
    outputs: Layouts | None


@dataclass(frozen=True)
class Choice:
    """The input layouts that an op will run on."""

    layouts: Layouts
    verdict: Verdict
    reason: str = ""  # why the layouts that it was given would not do
    offer: Offer | None = None


def choose(
    op: "DistributedOp",
    specs: Sequence[TensorSpec],
    describe: Callable[[Layouts], Any],
    written: Sequence[int] = (),
    offered: Callable[[Layouts], Iterable[Offer]] = lambda _: (),
) -> Choice:
    """The cheapest input layouts that `op` accepts. `describe` gives its `cache_values` for any input layouts.

    `written` numbers the operands that the op overwrites, whose layouts its outputs must have. Phases that are
    `offered` for the given layouts compete with all moves, each with the sums that it would leave to settle.
    """

    def judge(layouts: Layouts) -> Verdict:
        cache_values = describe(layouts)
        try:
            result = op.infer_layout(cache_values)
        except NeedsPhases:
            return Verdict(cache_values, None, None)
        outputs = _checked_outputs(op.op_name, result)
        if library_ops.get(op.op_name) is not op:
            op._check_partial_inputs(layouts)  # a rule that forgets to would run its kernel on each term
        for position, output in zip(written, outputs):
            _check_keeps(op.op_name, layouts[position], output)
        return Verdict(cache_values, result, outputs)

    given = tuple(spec.layout for spec in specs)
    start = _on_one_mesh(specs, written)
    try:
        reason = "" if start == given else f"{op.op_name} needs its inputs on one mesh"
        return Choice(start, judge(start), reason)
    except ArgumentError:
        raise
    except LayoutError as error:
        refusal = error.with_traceback(None)  # the frames would keep the operands alive in a cycle

    def cost(position: int, layout: Layout) -> tuple[int, int]:
        plans = [plan_move(*on_common_root(given[position], layout))]
        if position in written and layout != given[position]:
            plans.append(plan_move(*on_common_root(layout, writable_layout(given[position]))))
        return sum(p.elements for p in plans) * specs[position].dtype.itemsize, sum(p.collectives for p in plans)

    def accepted(candidates: Iterable[Layouts]) -> Iterator[Choice]:
        for layouts in candidates:
            try:
                yield Choice(layouts, judge(layouts), str(refusal))
            except LayoutError:
                continue

    def moving(layouts: Layouts) -> tuple[int, int]:
        moved, collectives = map(sum, zip(*map(cost, itertools.count(), layouts)))
        return moved, collectives

    def price(choice: Choice) -> tuple[int, int]:
        moved, collectives = moving(choice.layouts)
        if choice.offer is not None:
            return moved + choice.offer.bytes, collectives + 1
        debt = _debt(specs, choice, op.prices_own_sums or bool(offers)) if moved else 0
        return moved + debt, collectives + bool(debt)

    offers = [Choice(offer.layouts, Verdict(None, None, None), str(refusal), offer) for offer in offered(start)]
    choices = list(accepted(dict.fromkeys(map(tuple, op.propose_layouts(describe(start), start)))))
    if not choices and offers:
        limit = min(map(price, offers))
        choices += accepted(itertools.takewhile(lambda each: moving(each) <= limit, _cheapest_first(start, cost)))
    elif not choices:
        choices += itertools.islice(accepted(_cheapest_first(start, cost)), 1)
    if not choices and not offers:
        raise refusal
    return min([*choices, *offers], key=price)


def _checked_outputs(name: str, result: object) -> Layouts:
    outputs = result[0] if isinstance(result, (tuple, list)) and len(result) == 2 else None
    if not isinstance(outputs, (tuple, list)) or not all(isinstance(layout, Layout) for layout in outputs):
        raise TypeError(f"infer_layout of {name} must return ((layout, ...), extra), but it returned {result!r}.")
    return tuple(layout.interned() for layout in outputs)


def _check_keeps(name: str, layout: Layout, output: Layout) -> None:
    if output.shape not in (None, layout.shape):
        raise ArgumentError(
            f"{name} gives a result of shape {output.shape}, which cannot be written in place to a tensor of shape "
            f"{layout.shape}. Use the form that returns a new tensor."
        )
    if output.with_shape(layout.sizes) != layout:
        raise LayoutError(f"{name} writes in place to {layout}, which keeps its layout, but the result is {output}.")


def _debt(specs: Sequence[TensorSpec], choice: Choice, with_own: bool) -> int:
    """The bytes that it will cost to settle the reductions which a choice passes on, and perhaps those it opens."""
    passed = {axis for layout in choice.layouts for axis in layout.pending_axes}
    itemsize = max((spec.dtype.is_inexact, spec.dtype.itemsize) for spec in specs)[1]  # an index is not summed
    return itemsize * sum(
        settling_cost(output, [axis for axis in output.pending_axes if with_own or axis in passed])
        for output in choice.verdict.outputs or ()
        if output.shape is not None
    )


def common_mesh(specs: Sequence[TensorSpec], written: Sequence[int] = ()) -> DeviceMesh:
    """The mesh on which operands meet: their own if they share one, and otherwise a root that spares the most.

    In a pipeline it is the stage of what is written, and else the latest stage among them.
    """
    meshes = {spec.layout.mesh for spec in specs}
    if len(meshes) == 1:
        return meshes.pop()
    if stages := [mesh for mesh in meshes if isinstance(mesh, Stage)]:
        home = specs[written[0]].layout.mesh if written else None
        return home if isinstance(home, Stage) else max(stages, key=lambda stage: stage.number)
    heaviest = specs[written[0]] if written else max(specs, key=lambda spec: int(spec.layout.local_sizes().sum()))
    return heaviest.layout.mesh.root


def _on_one_mesh(specs: Sequence[TensorSpec], written: Sequence[int]) -> Layouts:
    mesh = common_mesh(specs, written)

    def rehomed(layout: Layout) -> Layout:
        if layout.mesh == mesh:
            return layout
        if set(layout.mesh.axes) <= set(mesh.axes):
            return Layout.of(mesh, layout.splits, layout.pending if layout.mesh.root == mesh else ())
        return Layout.replicated(mesh, layout.sizes)

    return tuple(rehomed(spec.layout) for spec in specs)


def _cheapest_first(start: Layouts, cost: Callable[[int, Layout], tuple[int, int]]) -> Iterator[Layouts]:
    """Combinations of each operand's `_alternatives` by rising cost, and at last all operands replicated."""
    options = [
        sorted(((cost(position, each), each) for each in _alternatives(layout, start)), key=lambda option: option[0])
        for position, layout in enumerate(start)
    ]
    first = (0,) * len(start)
    heap, seen = [((0, 0), first)], {first}
    for _ in range(_MAX_TRIALS):
        if not heap:
            break
        _, picks = heapq.heappop(heap)
        yield tuple(each[pick][1] for each, pick in zip(options, picks))
        for position, pick in enumerate(picks):
            following = (*picks[:position], pick + 1, *picks[position + 1 :])
            if pick + 1 < len(options[position]) and following not in seen:
                seen.add(following)
                moved, collectives = map(sum, zip(*(each[pick][0] for each, pick in zip(options, following))))
                heapq.heappush(heap, ((moved, collectives), following))
    yield tuple(Layout.replicated(layout.mesh, layout.sizes) for layout in start)


def _alternatives(layout: Layout, operands: Layouts) -> list[Layout]:
    """What an operand might become: split by default or as another operand is, with any axes settled or unsharded."""
    evened = [
        Split.chunked(split.size, split.axes) if all(axis.is_whole for axis in split.axes) else Split.whole(split.size)
        for split in layout.splits
    ]
    bases = [layout, layout.with_splits(evened)]
    for other in dict.fromkeys(operands):
        # Dims line up from the right, as in broadcasting.
        theirs = dict(zip(range(layout.ndim - 1, -1, -1), reversed(other.splits)))
        splits = [
            theirs[dim] if dim in theirs and theirs[dim].size == split.size else split.without(other.sharded_axes)
            for dim, split in enumerate(layout.splits)
        ]
        axes = [axis for split in splits for axis in split.axes]
        if first_clash(axes) is None:
            bases.append(Layout.of(layout.mesh, splits, [item for item in layout.pending if not clash(item[0], axes)]))
    found = {}
    for base in dict.fromkeys(bases):
        used = base.sharded_axes + base.pending_axes
        for size in range(len(used) + 1):
            found.update(dict.fromkeys(base.without(dropped) for dropped in itertools.combinations(used, size)))
    return list(found)
