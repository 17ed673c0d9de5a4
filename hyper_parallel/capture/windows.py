"""Applies the `passes` to each *window*: a run whose collectives are all among one group of ranks.

A replay keeps a window in both forms, and takes the rewritten one only if the whole group votes for it.
"""

import functools
import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.base import Array
from hyper_parallel.capture import passes
from hyper_parallel.capture.passes import Load, Start, Transfer, Wait
from hyper_parallel.capture.runs import Run, with_runs_rewritten
from hyper_parallel.capture.tape import Compute, Move, Node, Tape
from hyper_parallel.capture.templates import Value
from hyper_parallel.plan.planner import Plan
from hyper_parallel.tensor import hosted, replicated_shards
from hyper_parallel.tensor.gradients.early_sums import with_early_sum
from hyper_parallel.tensor.moves.ballot import Group, current_ballot
from hyper_parallel.tensor.moves.move import attached, move

VOTE_BYTES = passes.SMALL_BYTES
"""What a vote costs, as a collective. A window is rewritten only if that spares or hides more."""

_MOVE, _LOCAL = inspect.unwrap(move), (inspect.unwrap(replicated_shards), inspect.unwrap(with_early_sum))


def with_fewer_waits(tape: Tape) -> Tape:
    """The pass that drops, merges and overlaps collectives."""
    return with_runs_rewritten(tape, _joins, _rewritten)


def _plan(node: Node) -> Plan | None:
    """That of a move which communicates."""
    return node.args[2] if node.function is _MOVE and node.args[2].elements else None


def _group(plan: Plan) -> Group:
    return plan.steps[0].route(hosted(plan.source.mesh)[0]).group


def _joins(run: Sequence[Node], node: Node) -> bool:
    if run and node.modes != run[0].modes:
        return False
    plan = _plan(node)
    if plan is None:
        return not isinstance(node, Move) or node.function in (_MOVE, *_LOCAL)
    mesh = plan.source.mesh
    is_linear = not plan.opened and all(reduction == "sum" for _, reduction in plan.settled)
    if len(plan.steps) > 1 or not is_linear or plan.target.mesh != mesh or not hosted(mesh):
        return False
    last = next(filter(None, map(_plan, reversed(run))), plan)
    return last.source.mesh == mesh and last.steps[0].group_axes == plan.steps[0].group_axes


def _rewritten(run: Run) -> Sequence[Node]:
    if not any(map(_plan, run.nodes)):
        return run.nodes
    before = _with_transfers(run)
    # A kernel that autograd records must stay, or a recomputation would save other tensors than the first run did.
    kernels = [value for node in run.nodes if isinstance(node, Compute) for value in node.sets()]
    wanted = [*run.outputs, *(value for value in kernels if run.frontend.is_tracked(value.description))]
    after = passes.overlapped(passes.merged(passes.without_repeats(passes.without_unused(before, wanted))))
    if _cost(before) - _cost(after) <= VOTE_BYTES:
        return run.nodes
    plans = list(filter(None, map(_plan, run.nodes)))
    outline = [
        (type(node).__name__, [(load.number, load.plan.elements) for load in node.loads])
        for node in after
        if isinstance(node, Transfer)
    ]
    checksum = zlib.crc32(repr((len(plans), outline)).encode()) >> 1 or 1
    forms = run.function(after), run.function(run.nodes)
    return [run.as_node(functools.partial(_run_agreed, _group(plans[0]), checksum, len(plans), *forms))]


def _with_transfers(run: Run) -> list[Node]:
    """The run's nodes, with each collective move as a transfer and, in the same place, its autograd node."""
    frontend, nodes, number = run.frontend, list[Node](), 0
    for node in run.nodes:
        if _plan(node) is None:
            nodes.append(node)
            continue
        xp, shards, plan, why, *_ = node.args
        like, is_tracked = frontend.stand_in(shards[0].description), frontend.is_tracked(node.results[0].description)
        results = [Value() for _ in node.results] if is_tracked else node.results
        load, number = Load(number, shards, results, plan, why, xp.dtype(like), xp.accelerator(like)), number + 1
        nodes.append(passes.transfer(frontend, [load], node))
        if is_tracked:
            nodes.append(Move(attached, (xp, shards, results, plan, why), {}, node.results, node.modes, node.site))
    return nodes


def _cost(nodes: Sequence[Node]) -> int:
    """The bytes that would travel in the time for which a rank waits. A started transfer is taken to be hidden."""
    waited = [node for node in nodes if isinstance(node, Transfer) and not isinstance(node, (Start, Wait))]
    return sum(passes.SMALL_BYTES + node.nbytes for node in waited)


def _run_agreed(
    group: Group, checksum: int, count: int, new: Callable[..., Any], old: Callable[..., Any], *inputs: Array
) -> Any:
    ballot = current_ballot.get()
    if ballot is None:
        return old(*inputs)
    return ballot.run_either(group, checksum, count, lambda: new(*inputs), lambda: old(*inputs))
