"""A training step over the slow link, against PyTorch's: a decoder of 15M parameters, with 384 tokens on each rank."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyper_parallel as hp
from benchmarks import link
from benchmarks.harness import ENGINES, RANKS, Result, check_agreement, engine_of, medians, race, world
from benchmarks.models import Decoder

VOCABULARY, ROWS, LENGTH = 1024, 3, 128
BUSY = 0.6
"""The time that the link needs for a step's bytes, to the time of the step's computation."""

Step = Callable[[], Tensor]


def stepper(model: nn.Module, ids: Tensor) -> Step:
    """A step of SGD, which returns the gradient of the first block's largest weight."""
    optimizer, inputs, labels = torch.optim.SGD(model.parameters(), lr=1e-2), ids[:, :-1], ids[:, 1:].flatten()
    watched = next(each for name, each in model.named_parameters() if name.endswith("blocks.0.up.weight"))

    def step() -> Tensor:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs).flatten(0, 1), labels).backward()
        optimizer.step()
        return watched.grad

    return step


def compared(
    what: str,
    rival: str,
    theirs: Callable[[Decoder], nn.Module],
    ours: Callable[[Decoder], nn.Module],
    mesh: hp.DeviceMesh,
    models_sent: float,
    target: float,
) -> Iterator[Result]:
    """Race two ways to spread a model. In a step, a rank must send `models_sent` times the model's bytes."""
    torch.manual_seed(0)
    model = Decoder(layers=8, width=384, hidden=1536, vocabulary=VOCABULARY, llama=False)
    ids = torch.randint(VOCABULARY, (RANKS * ROWS, LENGTH + 1))
    own, split = ids.chunk(RANKS)[world().rank], hp.distribute_tensor(ids, mesh, [hp.Shard(0)])
    steps = {rival: stepper(theirs(copy.deepcopy(model)), own)}
    for engine in ENGINES:
        with engine_of(engine):
            steps[f"ours on {engine}"] = stepper(ours(copy.deepcopy(model)), split)
    needed = models_sent * sum(each.nbytes for each in model.parameters())
    alone = {"computation alone": stepper(copy.deepcopy(model), own)}
    _check(steps, stepper(model, ids), needed)

    rate = needed / (BUSY * np.median(race(alone, 3, 1, warm_up=0)["computation alone"]))
    link.throttle(rate)
    timings = race(steps | alone, 20, 1, warm_up=0)
    for engine, bound in zip(ENGINES, (target, None)):
        name = f"ours on {engine}"
        shown = {each: timings[each] for each in (*alone, rival, name)}
        detail = f"{medians(shown, 's')} at {8e-6 * rate:.0f} Mbit/s"
        measure = f"{what} on a slow link on {engine}, to {rival}'s"
        yield Result.of(measure, timings[name] / timings[rival], bound, detail=detail)


def _check(steps: dict[str, Step], reference: Step, needed: float) -> None:
    """Raise unless each contestant gets one device's gradients, twice, and sends its bytes over the link."""
    for _ in range(2):
        expected = reference()
        for name, step in steps.items():
            before = link.sent_bytes()
            check_agreement({name: step}, expected, tolerance=1e-6)
            world().Barrier()
            sent = link.sent_bytes() - before
            if sent < 0.9 * needed:
                raise RuntimeError(f"{name} sent only {sent} of its {needed:.0f} bytes over the link.")
