"""Attention on operands that lie as their `Rings` say: one autograd node, in which blocks travel while others are used.

The backward pass fetches the blocks again and returns their gradients to the owners, so a rank saves only its share.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.layout import Layout, Split, count, names
from hyper_parallel.ops.attention.blocks import Noise, Queries, Totals, add_to, finished, place, rescaled
from hyper_parallel.ops.attention.rings import Rings
from hyper_parallel.ops.attention.schedule import Transfer, halves
from hyper_parallel.plan.planner import plan_move
from hyper_parallel.tensor import Why, hosted, start_collective
from hyper_parallel.tensor.moves.move import move
from hyper_parallel.tensor.replicas import before_collective
from hyper_parallel.tensor.trace import traced_from_here
from hyper_parallel.transport.base import Collective, Post, parts_of
from hyper_parallel.transport.handle import Handle

Shards = list[Array]
"""One for each hosted rank."""


class _Block(NamedTuple):
    """Keys and values at some positions, or their gradients, on the way to or from the member `peer`."""

    peer: int
    positions: range
    arrays: list[Array]


class Circulation:
    """One call, for the hosted ranks. `noise` gives the dropout of each."""

    def __init__(
        self, xp: Framework, rings: Rings, scale: float, noise: Callable[[int], Noise] | None, why: Why
    ) -> None:
        self._xp, self._rings, self._scale, self._noise, self._why = xp, rings, scale, noise, why
        mesh = rings.result.mesh
        self._ranks = hosted(mesh)
        self._groups = [mesh.group(rings.axes, rank) for rank in self._ranks]
        self._places = [group.index(rank) for rank, group in zip(self._ranks, self._groups)]
        self._schedules = list(map(rings.schedule, self._ranks))
        self._held = [schedule.keys[at] for schedule, at in zip(self._schedules, self._places)]

    def run(self, operands: Sequence[Shards]) -> Shards:
        xp, rings = self._xp, self._rings
        query, key, value, *masks = operands
        picks = [(slice(None), rings.key_heads(rank)) for rank in self._ranks]
        key, value = (list(map(xp.read, shards, picks)) for shards in (key, value))
        query = self._traded(query, rings.layouts[0], self._why)
        masks = [self._traded(mask, layout, self._why) for mask, layout in zip(masks, rings.layouts[3:])]
        inputs = [shard for shards in (query, key, value, *masks) for shard in shards]
        self._tracked = [xp.needs_grad(shards[0]) for shards in masks]
        if not any(map(xp.needs_grad, inputs)):
            result = self._forward(inputs)[0]
        else:
            backward = traced_from_here(lambda arguments: self._backward(*arguments))
            result = xp.saving_node(self._forward, lambda *arguments: backward(arguments), inputs)
        return self._traded(result, rings.result, self._why, back=True)

    def _forward(self, inputs: list[Array]) -> tuple[Shards, list[Array]]:
        """The result, and what the backward pass needs."""
        queries, owned = self._operands(inputs)
        totals = [each.no_totals(value.shape[3]) for each, (_, value) in zip(queries, owned)]
        for _, arrived in self._blocks(owned, self._why):
            for each, own, blocks in zip(queries, totals, arrived):
                for block in blocks:
                    each.absorb(own, block.arrays, block.positions)
        done = [finished(self._xp, each, query) for each, query in zip(self._merged(totals), inputs)]
        return [each.values for each in done], [*inputs, *(array for each in done for array in each)]

    def _backward(self, gradients: Shards, saved: list[Array]) -> list[Array | None]:
        xp, hosts, why = self._xp, len(self._ranks), self._why.backward()
        inputs, kept = saved[: -3 * hosts], saved[-3 * hosts :]
        if any(map(xp.needs_grad, inputs)):
            raise LayoutError(
                "Attention over a split sequence has no second derivative. Redistribute its keys and values so that "
                "their sequence is whole, or differentiate it once."
            )
        totals = [Totals(*kept[3 * i : 3 * i + 3]) for i in range(hosts)]
        given = self._settled(gradients, "sum", why)
        queries, owned = self._operands(inputs)
        wanted = [True, True, True, *self._tracked]
        sums = [
            [each.zeros(x.shape) if is_wanted else None for x, is_wanted in zip(inputs[i::hosts], wanted)]
            for i, each in enumerate(queries)
        ]
        returning: Handle[list[list[_Block]]] = Handle.done([])
        for step, arrived in self._blocks(owned, why):
            found = [
                [
                    block._replace(arrays=each.differentiate(own, g, [to[0], *to[3:]], block.arrays, block.positions))
                    for block in blocks
                ]
                for each, own, g, to, blocks in zip(queries, totals, given, sums, arrived)
            ]
            self._collect(sums, returning.wait())
            returning = Handle.done(found) if step is None else self._start(step, found, owned, why, back=True)
        self._collect(sums, returning.wait())
        flat = [own[operand] for operand in range(len(wanted)) for own in sums]
        return [None if total is None else xp.cast(total, xp.dtype(x)) for total, x in zip(flat, inputs)]

    def _collect(self, sums: list[list[Array]], returned: list[list[_Block]]) -> None:
        for own, held, blocks in zip(sums, self._held, returned):
            for block in blocks:
                for total, part in zip(own[1:3], block.arrays):
                    if math.prod(part.shape):
                        add_to(self._xp, total, place(block.positions, held.start), part)

    def _operands(self, inputs: list[Array]) -> tuple[list[Queries], list[list[Array]]]:
        """Each hosted rank's queries, and its keys and values."""
        queries, owned = [], []
        for i, (rank, schedule, at) in enumerate(zip(self._ranks, self._schedules, self._places)):
            query, key, value, *masks = inputs[i :: len(self._ranks)]
            noise = None if self._noise is None else self._noise(rank)
            settings = schedule.queries[at], self._rings.pattern, self._scale, noise
            queries.append(Queries(self._xp, query, masks, *settings))
            owned.append([key, value])
        return queries, owned

    # Communication

    def _blocks(self, owned: list[list[Array]], why: Why) -> Iterator[tuple[int | None, list[list[_Block]]]]:
        """Each hosted rank's own block, and then those of each step. The next step's are under way meanwhile.

        In a zigzag, early ranks have far more to do with their own keys than late ones, which would wait for their next
        block. So the second half of those keys comes last.
        """
        xp, last = self._xp, None
        current = self._own_half(owned, 0) if self._rings.zigzag else self._own(owned)
        for step in (step for step, elements in enumerate(self._rings.step_elements) if elements):
            outgoing = [
                [
                    _Block(each.reader, each.keys, [xp.read(x, place(each.keys, held.start)) for x in arrays])
                    for each in schedule.steps[step]
                    if each.owner == at
                ]
                for schedule, at, held, arrays in zip(self._schedules, self._places, self._held, owned)
            ]
            coming = self._start(step, outgoing, owned, why)
            yield last, current
            last, current = step, coming.wait()
        yield last, current
        if self._rings.zigzag:
            yield None, self._own_half(owned, 1)

    def _own(self, owned: list[list[Array]]) -> list[list[_Block]]:
        return [[_Block(at, held, arrays)] for at, held, arrays in zip(self._places, self._held, owned)]

    def _own_half(self, owned: list[list[Array]], half: int) -> list[list[_Block]]:
        return [
            [_Block(at, keys, [self._xp.read(x, place(keys, held.start)) for x in arrays])] if keys else []
            for [(at, held, arrays)] in self._own(owned)
            for keys in [halves(held)[half]]
        ]

    def _start(
        self, step: int, outgoing: list[list[_Block]], likes: list[list[Array]], why: Why, back: bool = False
    ) -> Handle[list[list[_Block]]]:
        """Send blocks from their owners to the readers of a step, or `back`, in the type of `likes`."""
        incoming = [
            [_slot(each, back, like) for each in schedule.steps[step] if (each.owner if back else each.reader) == at]
            for schedule, at, like in zip(self._schedules, self._places, likes)
        ]
        return self._exchange(outgoing, incoming, [key for key, _ in likes], self._rings.step_elements[step], why)

    def _traded(self, shards: Shards, layout: Layout, why: Why, back: bool = False) -> Shards:
        """Rows that lie as the queries do, in the order that the ranks work on them, or `back`."""
        if not self._rings.zigzag or layout.sizes[2] == 1:
            return shards
        xp, elements = self._xp, self._rings.traded_elements(layout)

        def trade(arrays: Shards) -> Shards:
            kept, outgoing, incoming = [], [], []
            for x, schedule, at in zip(arrays, self._schedules, self._places):
                partner, first = len(schedule.queries) - 1 - at, len(schedule.queries[at][0])
                rows = schedule.queries[partner if back else at][1]
                kept.append(xp.read(x, place(range(first), 0)))
                outgoing.append([_Block(partner, rows, [xp.read(x, place(range(first, x.shape[2]), 0))])])
                incoming.append([_Block(partner, rows, [(*x.shape[:2], len(rows), x.shape[3])])])
            arrived = self._exchange(outgoing, incoming, arrays, elements, why).wait()
            return [xp.concat([own, *block.arrays], 2) for own, [block] in zip(kept, arrived)]

        if not any(map(xp.needs_grad, shards)):
            return trade(shards)
        adjoint = traced_from_here(lambda grads: self._traded(grads, layout, why.backward(), not back))
        return xp.differentiable(trade, adjoint, shards)

    def _exchange(
        self, outgoing: list[list[_Block]], incoming: list[list[_Block]], likes: Shards, elements: int, why: Why
    ) -> Handle[list[list[_Block]]]:
        """Start one collective. The `incoming` blocks have shapes in place of their arrays."""
        xp, posts = self._xp, []
        outgoing, incoming = ([sorted(own, key=_order) for own in each] for each in (outgoing, incoming))
        for rank, group, sent, wanted, like in zip(self._ranks, self._groups, outgoing, incoming, likes):
            sends, receives, flat = [0] * len(group), [0] * len(group), [xp.empty((0,), like)]
            for block in sent:
                flat += [xp.reshape(xp.cast(x, xp.dtype(like)), (math.prod(x.shape),)) for x in block.arrays]
                sends[block.peer] += sum(math.prod(x.shape) for x in block.arrays)
            for block in wanted:
                receives[block.peer] += sum(map(math.prod, block.arrays))
            posts.append(Post(rank, group, xp.concat(flat, 0), sends, receives))
        everyone = tuple(sorted(self._rings.result.mesh.rank_list))
        collective = Collective("permute", names(self._rings.axes), elements, why.op, why.reason, None, everyone)
        before_collective(collective, posts[0].group)
        return start_collective(collective, xp, posts).then(lambda flats: list(map(self._filled, incoming, flats)))

    def _filled(self, blocks: list[_Block], flat: Array) -> list[_Block]:
        parts = iter(parts_of(self._xp, flat, [math.prod(shape) for block in blocks for shape in block.arrays]))
        return [
            each._replace(arrays=[self._xp.reshape(next(parts), shape) for shape in each.arrays]) for each in blocks
        ]

    def _merged(self, totals: list[Totals]) -> list[Totals]:
        """The totals over all keys, where those have stayed on their ranks."""
        if count(self._rings.merged_axes) == 1:
            return totals
        xp, peaks = self._xp, self._settled([each.peak for each in totals], "max", self._why, width=1)
        scaled = [rescaled(xp, own, peak) if math.prod(peak.shape) else own for own, peak in zip(totals, peaks)]
        width = self._rings.result.sizes[3]
        sums = self._settled([xp.concat([each.values, each.mass], 3) for each in scaled], "sum", self._why, width + 1)
        values, mass = ((*[slice(None)] * 3, part) for part in (slice(0, width), slice(width, None)))
        return [Totals(peak, xp.read(both, mass), xp.read(both, values)) for peak, both in zip(peaks, sums)]

    def _settled(self, terms: Shards, reduction: str, why: Why, width: int | None = None) -> Shards:
        """The reduction, over the axes of a merge, of arrays that have the rows of the result."""
        layout = self._rings.result
        layout = layout if width is None else layout.with_dims({3: Split.whole(width)})
        pending = layout.with_pending((axis, reduction) for axis in self._rings.merged_axes)
        return move(self._xp, terms, plan_move(pending, layout), why, own=False)


def _slot(transfer: Transfer, back: bool, likes: list[Array]) -> _Block:
    shapes = [(*x.shape[:2], len(transfer.keys), x.shape[3]) for x in likes]
    return _Block(transfer.reader if back else transfer.owner, transfer.keys, shapes)


def _order(block: _Block) -> tuple[int, int]:
    return block.peer, block.positions.start
