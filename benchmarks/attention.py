"""Long causal attention with one head, forward and backward, with the sequence split over the two ranks."""

import functools
from collections.abc import Iterator

import torch
from torch.nn import functional

import hyper_parallel as hp
from benchmarks.harness import ENGINES, Result, check_agreement, medians, meshes, race, world

TOKENS, DEPTH = 16_384, 64


def step(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The gradient of the keys."""
    result = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return torch.autograd.grad(result, (query, key, value), result.detach())[1]


def measure() -> Iterator[Result]:
    mesh = meshes()[0]
    torch.manual_seed(0)
    whole = [torch.randn(1, 1, TOKENS, DEPTH).requires_grad_() for _ in range(3)]
    split = [hp.distribute_tensor(x, mesh, [hp.Shard(2)]) for x in whole]
    ours = {f"ours on {engine}": functools.partial(step, *split) for engine in ENGINES}
    check_agreement(ours, step(*whole))
    timings = race({"one rank": lambda: world().rank or step(*whole), **ours}, 7, 1, warm_up=0)
    for name in ours:
        ratios, detail = timings["one rank"] / timings[name], medians(timings, "s")
        yield Result.of(f"causal attention's speed, {name}, to one rank's", ratios, 1.7, at_least=True, detail=detail)
