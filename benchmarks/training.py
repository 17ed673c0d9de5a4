"""A tensor-parallel training step at GPT-2's size: 124M parameters, 128 tokens, SGD."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from mpi4py import MPI

from benchmarks.harness import ENGINES, Result, check_agreement, medians, meshes, race, world
from benchmarks.models import Decoder, by_hand, with_dtensor, with_ours

VOCABULARY = 50257
ALL_REDUCES = {"gloo": dist.all_reduce, "MPI": lambda x: world().Allreduce(MPI.IN_PLACE, x.numpy())}


def stepper(model: Decoder) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    ids = torch.randint(VOCABULARY, (1, 129), generator=torch.Generator().manual_seed(0))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids[:, :-1])[0], ids[0, 1:])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def measure() -> Iterator[Result]:
    ours, theirs = meshes()
    torch.manual_seed(0)
    model = Decoder(layers=12, width=768, hidden=3072, vocabulary=VOCABULARY, llama=False)
    steps = {"DTensor": stepper(with_dtensor(model, theirs))}
    for engine in ENGINES:
        steps[f"by hand on {engine}"] = stepper(by_hand(model, ALL_REDUCES[engine]))
        steps[f"ours on {engine}"] = stepper(with_ours(model, ours))
    reference = stepper(model)
    for _ in range(2):  # the second loss depends on the first step's gradients
        check_agreement(steps, reference())
    timings = race(steps, 10, 1, warm_up=1)
    for engine in ENGINES:
        pair = {name: timings[name] for name in (f"by hand on {engine}", f"ours on {engine}")}
        ratios = pair[f"ours on {engine}"] / pair[f"by hand on {engine}"]
        yield Result.of(f"GPT-2 training step on {engine}, to one by hand", ratios, 1.05, detail=medians(pair, "s"))
    ratios, detail = timings["ours on gloo"] / timings["DTensor"], medians({"DTensor": timings["DTensor"]}, "s")
    yield Result.of("the same on gloo, to DTensor's", ratios, 1.0, detail=detail)
