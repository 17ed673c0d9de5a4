"""Many moves within one mesh for the price of one collective."""

import math
from collections.abc import Sequence

from hyper_parallel.base import Array, Framework
from hyper_parallel.plan.exchange import Exchange
from hyper_parallel.plan.planner import Plan
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.moves.move import move
from hyper_parallel.tensor.moves.steps import OwnPart, carry
from hyper_parallel.tensor.strict import Why
from hyper_parallel.transport.base import Collective, Post, parts_of


def move_together(xp: Framework, moves: Sequence[tuple[list[Array], Plan]], why: Why) -> list[list[Array]]:
    """The results of moves of one mesh and element type, outside autograd.

    Those that are a single exchange share an all-to-all, which delivers the same bytes as they would apart.
    """
    parts = {
        place: OwnPart(xp, plan.steps[0], shards)
        for place, (shards, plan) in enumerate(moves)
        if len(plan.steps) == 1 and isinstance(plan.steps[0], Exchange) and plan.elements and hosted(plan.source.mesh)
    }
    received = dict(zip(parts, _exchanged(xp, list(parts.values()), why))) if parts else {}
    return [
        parts[place].assembled(received[place]) if place in parts else move(xp, shards, plan, why)
        for place, (shards, plan) in enumerate(moves)
    ]


def sum_together(xp: Framework, moves: Sequence[tuple[list[Array], Plan]], why: Why) -> list[list[Array]]:
    """The same for moves that are each one all-reduce, or each one reduce-scatter, over the same axes."""
    parts = [OwnPart(xp, plan.steps[0], shards) for shards, plan in moves]
    step, by_rank = parts[0].step, list(zip(*(part.posts() for part in parts)))
    elements = sum(part.step.elements for part in parts)
    collective = Collective(step.kind, step.axes, elements, why.op, why.reason, step.reduction, step.ranks)
    merged = [
        posts[0]._replace(buffer=xp.concat([post.buffer for post in posts], 0))
        if step.kind == "all_reduce"
        else _merged(xp, posts, [step.kind] * len(posts), posts[0].group)
        for posts in by_rank
    ]
    totals = [
        parts_of(xp, buffer, [post.result_length(step.kind) for post in posts])
        for buffer, posts in zip(carry(collective, xp, merged), by_rank)
    ]
    return [part.assembled(list(map(xp.clone, buffers))) for part, buffers in zip(parts, zip(*totals))]


def _exchanged(xp: Framework, parts: list[OwnPart], why: Why) -> list[list[Array]]:
    """For each part, what its own collective would give each hosted rank."""
    mesh, kinds = parts[0].step.source.mesh, [part.step.kind for part in parts]
    by_rank = list(zip(*(part.posts() for part in parts)))
    axes = tuple(name for name in mesh.mesh_dim_names if any(name in part.step.axes for part in parts))
    elements = sum(part.step.elements for part in parts)
    collective = Collective("all_to_all", axes, elements, why.op, why.reason, None, parts[0].step.ranks)
    is_one_group = len({part.step.group_axes for part in parts}) == 1
    groups = [posts[0].group if is_one_group else mesh.rank_list for posts in by_rank]
    buffers = carry(collective, xp, [_merged(xp, posts, kinds, group) for posts, group in zip(by_rank, groups)])
    return list(map(list, zip(*(_parted(xp, *each) for each in zip(buffers, by_rank, groups)))))


def _merged(xp: Framework, posts: Sequence[Post], kinds: list[str], ranks: tuple[int, ...]) -> Post:
    """One rank's posts as one, which has for each peer what each of them had."""
    outgoing: dict[int, list[Array]] = {rank: [] for rank in ranks}
    incoming = dict.fromkeys(ranks, 0)
    for post, kind in zip(posts, kinds):
        is_shared = kind == "all_gather"
        pieces = [post.buffer] * len(post.group) if is_shared else parts_of(xp, post.buffer, post.send_counts)
        for peer, piece, count in zip(post.group, pieces, post.receive_counts):
            outgoing[peer].append(piece)
            incoming[peer] += count
    sends = [sum(math.prod(piece.shape) for piece in pieces) for pieces in outgoing.values()]
    buffer = xp.concat([piece for pieces in outgoing.values() for piece in pieces], 0)
    return Post(posts[0].rank, ranks, buffer, sends, list(incoming.values()))


def _parted(xp: Framework, buffer: Array, posts: Sequence[Post], ranks: tuple[int, ...]) -> list[Array]:
    """The opposite, for what the rank received."""
    counts = [dict(zip(post.group, post.receive_counts)) for post in posts]
    order = [(place, peer) for peer in ranks for place, each in enumerate(counts) if peer in each]
    pieces = dict(zip(order, parts_of(xp, buffer, [counts[place][peer] for place, peer in order])))
    return [xp.concat([pieces[place, peer] for peer in post.group], 0) for place, post in enumerate(posts)]
