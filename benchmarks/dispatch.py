"""The time that we and DTensor add to small ops, on 8x8 shards."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, Timings, check_agreement, geometric_mean, medians, meshes, race

OPS: dict[str, Callable[..., Any]] = {
    "pointwise": lambda x, w, i: x + x,
    "scalar": lambda x, w, i: x * 2.0,
    "matmul": lambda x, w, i: x @ w,
    "linear": lambda x, w, i: F.linear(x, w),
    "view": lambda x, w, i: x.view(-1, 2, 4),
    "transpose": lambda x, w, i: x.transpose(0, 1),
    "sum": lambda x, w, i: x.sum(1),
    "softmax": lambda x, w, i: x.softmax(1),
    "index": lambda x, w, i: x.index_select(1, i),
}


def operands(rows: int) -> dict[str, list[Any]]:
    """Rows sharded over the ranks, a replicated matrix and an index, for each contestant and for one device."""
    ours, theirs = MESHES
    torch.manual_seed(0)
    whole = [torch.randn(rows * RANKS, 8), torch.randn(8, 8) / 3, torch.tensor([5, 0, 2, 7])]
    return {
        "whole": whole,
        "plain": [whole[0][:rows].clone(), whole[1].clone(), whole[2]],
        "DTensor": [
            dt.distribute_tensor(x, theirs, [dt.Replicate() if i else dt.Shard(0)], src_data_rank=None)
            for i, x in enumerate(whole)
        ],
        "ours": [hp.distribute_tensor(x, ours, [hp.Replicate() if i else hp.Shard(0)]) for i, x in enumerate(whole)],
    }


def contest(op: Callable[..., Any], tensors: dict[str, list[Any]]) -> dict[str, Callable[[], Any]]:
    calls = {name: lambda x=x, w=w, i=i: op(x, w, i) for name, (x, w, i) in tensors.items()}
    check_agreement({name: calls[name] for name in ("DTensor", "ours")}, calls.pop("whole")())
    return calls


def added(timings: Timings) -> Any:
    return (timings["ours"] - timings["plain"]) / (timings["DTensor"] - timings["plain"])


def first_calls(op: Callable[..., Any], rows: Iterator[int], rounds: int, calls: int) -> Timings:
    fresh = [operands(next(rows)) for _ in range(rounds * calls)]
    queues = {name: iter([tensors[name] for tensors in fresh]) for name in ("plain", "DTensor", "ours")}
    return race({name: lambda queue=queue: op(*next(queue)) for name, queue in queues.items()}, rounds, calls, 0)


def chain(x: Any, w: Any, _: Any) -> Any:
    """40 ops forward, and their backward pass to the sharded input."""
    y = leaf = x.detach().requires_grad_()
    for _ in range(8):
        y = ((y @ w).tanh() * 0.5 + y).softmax(1)
    y.backward(y.detach())
    return leaf.grad


def measure() -> Iterator[Result]:
    cached = {name: race(contest(op, operands(8)), 15, 1000) for name, op in OPS.items()}
    yield Result.of("time added to a cached op, to DTensor's", geometric_mean([*map(added, cached.values())]), 0.5)
    yield from (Result.of(name, added(timings), detail=medians(timings, "µs")) for name, timings in cached.items())
    rows = itertools.count(9)
    first = {name: first_calls(op, rows, 9, 4) for name, op in OPS.items()}
    yield Result.of("the same on the first call with a new shape", geometric_mean([*map(added, first.values())]), 0.2)
    yield from (Result.of(name, added(timings), detail=medians(timings, "µs")) for name, timings in first.items())
    timings = race(contest(chain, operands(8)), 15, 50)
    yield Result.of("time added to 40 ops, forward and backward", added(timings), 0.3, detail=medians(timings, "µs"))


MESHES = meshes()
