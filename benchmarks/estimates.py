"""A calibrated dry run's time for a step, against the measured one, for several plans of a decoder on two ranks."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, race
from benchmarks.models import COLUMNS, ROWS, Decoder
from hyper_parallel.tools.calibration import calibrate, node_mesh

VOCABULARY, BATCH, LENGTH, MICRO_BATCHES = 1024, 8, 128, 4
TENSOR_PARALLEL = {f"blocks.*.{name}": hp.ColumnParallel("tp") for name in COLUMNS} | {
    f"blocks.*.{name}": hp.RowParallel("tp") for name in ROWS
}


def decoder() -> Decoder:
    torch.manual_seed(0)
    return Decoder(layers=4, width=256, hidden=768, vocabulary=VOCABULARY, llama=True)


def recomputing(model: Decoder) -> Decoder:
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return model


Spread = Callable[[Decoder, hp.DeviceMesh], nn.Module]
PLANS: dict[str, tuple[str, Spread]] = {
    "data parallel": ("dp", lambda model, mesh: hp.shard_module(model, mesh, {})),
    "fully sharded": ("dp", hp.fully_shard),
    "fully sharded with recomputation": ("dp", lambda model, mesh: hp.fully_shard(recomputing(model), mesh)),
    "tensor parallel": ("tp", lambda model, mesh: hp.shard_module(model, mesh, TENSOR_PARALLEL)),
    "pipeline": ("pp", hp.pipeline),
}


def batch() -> Tensor:
    return torch.randint(VOCABULARY, (BATCH, LENGTH + 1))


def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def build(spread: Spread, mesh: hp.DeviceMesh) -> tuple[nn.Module, torch.optim.Optimizer, Tensor]:
    model, ids = spread(decoder(), mesh), batch()
    if "dp" in mesh.mesh_dim_names:
        ids = hp.distribute_tensor(ids, mesh, [hp.Shard(0)])
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4), ids


def step(is_pipeline: bool, model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    if is_pipeline:
        hp.pipeline_step(lambda part: loss_of(model, part) / MICRO_BATCHES, ids, MICRO_BATCHES)
    else:
        loss_of(model, ids).backward()
    optimizer.step()
    optimizer.zero_grad()


def compared(link: str) -> Iterator[Result]:
    """The real steps run between the parts of the calibration, since a shared host's speed wanders within seconds."""
    runs = {}
    for name, (axis, spread) in PLANS.items():
        mesh = hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=(axis,))
        runs[name] = functools.partial(build, spread), functools.partial(step, axis == "pp"), mesh
    steps = {name: functools.partial(each, *built(mesh)) for name, (built, each, mesh) in runs.items()}
    race(steps, 1, 1, warm_up=0)
    races = []

    def take_steps(_: str = "") -> None:
        races.append(race(steps, 1, 1, warm_up=0))

    machine = calibrate(node_mesh("cpu", RANKS), "torch", "float32", take_steps)
    take_steps()
    take_steps()
    estimates = {name: hp.dry_run(*run, machine=machine).step_seconds for name, run in runs.items()}
    timings = {name: np.concatenate([each[name] for each in races]) for name in steps}
    measured = {name: float(np.median(times)) for name, times in timings.items()}
    fastest = min(measured, key=measured.get)
    found, to_fastest = found_against(steps[fastest], machine)
    chosen = min(estimates, key=estimates.get)
    estimates["found"], measured["found"] = found.report.step_seconds, np.median(to_fastest) * measured[fastest]

    worst = max(abs(estimates[name] / measured[name] - 1) for name in estimates)
    detail = ", ".join(f"{name} {estimates[name]:.2f} for {measured[name]:.2f}" for name in estimates) + " s"
    yield Result.of(f"the worst error of a step's estimated time, {link}", [worst], 0.25, detail=detail)
    measure = f"the time of the hand plan that is ranked first {link}, to the fastest's"
    yield Result.of(measure, timings[chosen] / timings[fastest], 1.1, detail=f"{chosen}, to {fastest}")
    yield Result.of(f"the time of find_plan's plan {link}, to the fastest hand plan's", to_fastest, 1.1, detail=fastest)


def found_against(rival: Callable[[], None], machine: hp.Machine) -> tuple[hp.FoundPlan, np.ndarray]:
    """The plan that is found for `machine`, and for each round the time of its step to that of `rival`."""
    mesh = hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ranks",))
    found = hp.find_plan(decoder(), lambda model: loss_of(model, batch()), mesh, machine=machine)
    timings = race({"found": functools.partial(step, False, *build(found.apply, mesh)), "rival": rival}, 7, 1, 0)
    return found, (timings["found"] / timings["rival"])[2:]  # the first rounds warm it up


def measure() -> Iterator[Result]:
    yield from compared("over loopback")
