"""Greedy decoding with a KV cache, on a Llama of 4 layers of width 256 that is tensor-parallel over the ranks."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.harness import ENGINES, Result, check_agreement, meshes, race
from benchmarks.models import Decoder, with_dtensor, with_ours

TOKENS = 32


@torch.no_grad()
def generate(model: Decoder) -> torch.Tensor:
    tokens, start = list(range(8)), 0
    caches: list[list[torch.Tensor]] = [[] for _ in model.blocks]
    for _ in range(TOKENS):
        logits, start = model(torch.tensor([tokens[start:]]), start, caches), len(tokens)
        tokens.append(logits[0, -1].argmax().item())
    return torch.tensor(tokens)


def measure() -> Iterator[Result]:
    ours, theirs = meshes()
    torch.manual_seed(0)
    model = Decoder(layers=4, width=256, hidden=704, vocabulary=4096, llama=True)
    calls = {"DTensor": functools.partial(generate, with_dtensor(model, theirs))}
    calls |= dict.fromkeys(ENGINES, functools.partial(generate, with_ours(model, ours)))
    check_agreement(calls, generate(model), 0)
    timings = race(calls, 9, 2, warm_up=1)
    for engine in ENGINES:
        rates = ", ".join(f"{name} {TOKENS / np.median(timings[name]):.0f}" for name in ("DTensor", engine))
        ratios = timings["DTensor"] / timings[engine]
        measure = f"Llama tokens a second on {engine}, to DTensor's"
        yield Result.of(measure, ratios, 1.3, at_least=True, detail=f"{rates} tokens/s")
