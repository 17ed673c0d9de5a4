"""A layer of gated experts, forward and backward, with tokens and experts split over the two ranks.

The rival is the expert parallelism of transformers: its all-to-all dispatch around its grouped products.
"""

import copy
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, check_agreement, geometric_mean, medians, meshes, race
from hyper_parallel.hf.experts import RoutedExperts

TOKENS, WIDTH = 2048, 512
LAYERS = {"2 of 8 wide experts": (2, 8, 1024), "8 of 64 narrow experts": (8, 64, 128)}  # choices, experts, features


def parallel_in_transformers(layer: MixtralExperts) -> torch.nn.Module:
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    mesh = init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("ep", "tp"))
    plan = {"0.gate_up_proj": "grouped_gemm", "0.down_proj": "grouped_gemm", "0": "ep_dispatch_experts"}
    return apply_expert_parallelism(torch.nn.Sequential(copy.deepcopy(layer)), mesh["ep"], mesh["tp"], plan)[0]


def step(layer: torch.nn.Module, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor):
    """The gradient of the tokens."""
    layer.zero_grad()
    tokens.grad = weights.grad = None
    result = layer(tokens, chosen, weights)
    result.backward(result.detach())
    return tokens.grad


def measure() -> Iterator[Result]:
    mesh, rows = meshes()[0], []
    for name, (choices, experts, inner) in LAYERS.items():
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": inner, "num_local_experts": experts}
        layer = MixtralExperts(MixtralConfig(**sizes, experts_implementation="grouped_mm"))
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.05)
        weights, chosen = torch.randn(TOKENS, experts).softmax(1).topk(choices)
        inputs = torch.randn(TOKENS, WIDTH).requires_grad_(), chosen, weights.requires_grad_()
        own = [x.detach().chunk(RANKS)[dist.get_rank()].requires_grad_(x.requires_grad) for x in inputs]
        spread = [hp.distribute_tensor(x, mesh, [hp.Shard(0)]) for x in inputs]
        theirs = functools.partial(step, parallel_in_transformers(layer), *own)
        sharded = hp.shard_module(copy.deepcopy(layer), mesh, {"": RoutedExperts(ep="tp")})
        ours = functools.partial(step, sharded, *spread)

        expected = step(layer, *inputs)
        check_agreement({"transformers": theirs}, expected.chunk(RANKS)[dist.get_rank()])
        check_agreement({"ours on gloo": ours}, expected)
        timings = race({"transformers": theirs, "ours on gloo": ours}, 11, 2, warm_up=1)
        rows.append((name, timings["ours on gloo"] / timings["transformers"], medians(timings, "ms")))
    yield Result.of("an expert layer, to that of transformers", geometric_mean([ratios for _, ratios, _ in rows]), 1.0)
    yield from (Result.of(name, ratios, detail=detail) for name, ratios, detail in rows)
