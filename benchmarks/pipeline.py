"""A step of 8 micro-batches on two stages, against one rank and against torch.distributed.pipelining."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

import hyper_parallel as hp
from benchmarks.harness import ENGINES, RANKS, Result, check_agreement, medians, meshes, race, world

MICRO_BATCHES, ROWS, WIDTH, LAYERS = 8, 384, 320, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def one_rank(model: nn.Sequential, x: Tensor, y: Tensor) -> Tensor:
    """Like the others, it returns a gradient of the first layer."""
    model.zero_grad()
    for inputs, targets in zip(x.chunk(MICRO_BATCHES), y.chunk(MICRO_BATCHES)):
        functional.mse_loss(model(inputs), targets).backward()
    return model[0].up.weight.grad


def ours(model: nn.Sequential, x: Tensor, y: Tensor, schedule: str) -> Tensor:
    model.zero_grad()
    hp.pipeline_step(lambda batch: functional.mse_loss(model(batch[0]), batch[1]), (x, y), MICRO_BATCHES, schedule)
    return model[0].up.weight.grad


def peer(model: nn.Sequential, x: Tensor, y: Tensor) -> Callable[[], Tensor]:
    rank, each = world().rank, LAYERS // RANKS
    part = copy.deepcopy(model[rank * each : (rank + 1) * each])
    stage = PipelineStage(part, rank, RANKS, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, functional.mse_loss, scale_grads=False)

    def step() -> Tensor:
        part.zero_grad()
        schedule.step(target=y, return_outputs=False) if rank else schedule.step(x)
        return part[0].up.weight.grad

    return step


def measure() -> Iterator[Result]:
    meshes()
    mesh = hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("pp",))
    torch.manual_seed(0)
    whole, (x, y) = nn.Sequential(*(Block() for _ in range(LAYERS))), torch.randn(2, MICRO_BATCHES * ROWS, WIDTH)
    step = functools.partial(ours, hp.pipeline(copy.deepcopy(whole), mesh), x, y)
    plain = {f"1F1B on {engine}": functools.partial(step, "1f1b") for engine in ENGINES}
    contestants = {**plain, "zero bubble on gloo": functools.partial(step, "zero_bubble")}
    expected, theirs = one_rank(whole, x, y), peer(whole, x, y)
    check_agreement(contestants, expected)
    check_agreement({"torch": lambda: world().bcast(theirs())}, expected)
    others = {"one rank": lambda: world().rank or one_rank(whole, x, y), "torch": theirs}
    timings = race({**others, **contestants}, 30, 1, warm_up=0)  # they differ by less than two rounds of one do
    detail = medians(timings, "s")
    for name in plain:
        ratios = timings["one rank"] / timings[name]
        yield Result.of(f"a pipeline's speed, {name}, to one rank's", ratios, 1.55, at_least=True, detail=detail)
    usual = timings["1F1B on gloo"]
    yield Result.of("its time on gloo, to torch.distributed.pipelining's", usual / timings["torch"], 1)
    yield Result.of("the time of zero bubble, to 1F1B's", timings["zero bubble on gloo"] / usual, 1)
