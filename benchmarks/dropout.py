"""Dropout of a sharded tensor, forward and backward, against PyTorch's own on a plain tensor of a shard's size."""

import os
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch.nn import functional

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, check_agreement, medians, meshes, race


def stepper(x: torch.Tensor, compiling: str) -> Callable[[], torch.Tensor]:
    ones = torch.ones_like(x)

    def step() -> torch.Tensor:
        torch.default_generator.manual_seed(0)
        with mock.patch.dict(os.environ, HYPER_PARALLEL_COMPILE=compiling):
            y = functional.dropout(x, 0.1)
        torch.autograd.grad(y, x, ones)
        return y.detach()

    return step


def measure(rounds: int = 8) -> Iterator[Result]:
    mesh, _ = meshes()
    hp.manual_seed(0)
    shape = (4, 512, 768)
    x = hp.randn((RANKS * shape[0], *shape[1:]), mesh, [hp.Shard(0)], framework="torch").requires_grad_()
    ours = {"fused": stepper(x, "1"), "separate": stepper(x, "0")}
    check_agreement(ours, ours["separate"]().full_tensor(), tolerance=0)
    timings = race({**ours, "plain": stepper(torch.randn(shape, requires_grad=True), "0")}, rounds, 3, warm_up=1)
    yield Result.of("fused dropout, to plain", timings["fused"] / timings["plain"], 1.5, detail=medians(timings, "ms"))
    yield Result.of("dropout without a compiler, to plain", timings["separate"] / timings["plain"])
