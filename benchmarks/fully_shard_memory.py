"""The memory of training with `fully_shard` on four real processes, against one device and PyTorch's own.

    python -m benchmarks.fully_shard_memory [--layers 8] [--width 768] [--bfloat16]

Each contestant is a job of its own, which declares a transformer on the meta device and takes two AdamW steps. The
peak is the kernel's count of resident memory (so Linux only), above what the process held before the model was made.
The status is 1 if a bound is missed, or if the losses or the gradients' norms are not those of one device.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import hyper_parallel as hp
from benchmarks.harness import Result, world
from hyper_parallel.launch.local_job import launch

RANKS, VOCABULARY, LENGTH, LAYERS, WIDTH = 4, 8192, 64, 8, 768
MMAP_THRESHOLD, _M_MMAP_THRESHOLD = 65536, -3  # larger blocks go back to the kernel, or they would be reused unseen
STATE_BOUND, PEAK_BOUND, TOLERANCE = 0.30, 1.25, 1e-3
MIXED_PEAK_BOUND, MIXED_TOLERANCE = 1.0, 2e-2
MIXED_LENGTH = 2  # most CPUs emulate bfloat16, a hundred times slower
CONTESTANTS = {"one device": 1, "PyTorch's fully_shard": RANKS, "hp.fully_shard": RANKS}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def declared(layers: int, width: int):
    import torch
    from torch import nn

    with torch.device("meta"):
        blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers)]
        return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def filled(model, place=lambda whole, parameter: whole):
    """All contestants start from the same values. One whole tensor at a time stays far below the peak of a step."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            whole = torch.empty(parameter.shape).normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
            parameter.copy_(place(whole, parameter))
    return model


def prepare(name: str, folder: str, is_mixed: bool):
    """How this contestant shards a model, and its batch, which has one sequence for each rank."""
    import torch

    batch = torch.arange(RANKS * (MIXED_LENGTH if is_mixed else LENGTH)).reshape(RANKS, -1)
    types = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32} if is_mixed else {}
    if name == "one device":
        return lambda model: filled(model.to_empty(device="cpu")), batch
    mesh = hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("dp",))
    if name == "hp.fully_shard":
        rows = hp.distribute_tensor(batch, mesh, [hp.Shard(0)])
        return lambda model: filled(hp.fully_shard(model, mesh, initialize=False, **types)), rows

    from torch.distributed import fsdp, init_process_group
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor

    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # about in-place ops, of which this model has none
    rank = mesh.get_local_rank()
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    native_mesh = init_device_mesh("cpu", (RANKS,))

    def place(whole, parameter):
        return distribute_tensor(whole, native_mesh, parameter.placements, src_data_rank=None)

    def shard(model):
        for module in (*model, model):
            fsdp.fully_shard(module, mesh=native_mesh, mp_policy=fsdp.MixedPrecisionPolicy(**types))
        return filled(model.to_empty(device="cpu"), place)

    return shard, batch[rank : rank + 1]


def local(x):
    return x.to_local() if hasattr(x, "to_local") else x


def train(model, batch) -> dict:
    """This rank's bytes of parameters, gradients and optimizer state, its peak, and what it computed."""
    import torch

    optimizer, losses = torch.optim.AdamW(model.parameters(), foreach=False), []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    peak = resident("VmHWM")
    with torch.no_grad():
        tensors = [x for each in model.parameters() for x in (each, each.grad, *optimizer.state[each].values())]
        storages = [local(x).untyped_storage() for x in tensors]
        squares = [local(each.grad).double().square().sum().item() for each in model.parameters()]
    state = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return {"state": state, "peak": peak, "losses": losses, "squares": squares}


def trained(name: str, folder: str, layers: int, width: int, is_mixed: bool) -> dict:
    shard, batch = prepare(name, folder, is_mixed)
    train(shard(declared(1, 8)), batch)  # imports and connections are no part of the model's memory
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the count of the peak
    before = resident("VmRSS")
    row = train(shard(declared(layers, width)), batch)
    return row | {"peak": row["peak"] - before}


def summary(rows: list[dict]) -> tuple[float, float, np.ndarray]:
    """The state and the peak in MiB, on the ranks that have most, and the whole job's losses and gradient norms."""
    state, peak, losses, squares = (np.array([row[key] for row in rows]) for key in rows[0])
    return state.max() / 2**20, peak.max() / 2**20, np.concatenate([losses.mean(0), np.sqrt(squares.sum(0))])


def measure() -> Iterator[Result]:
    """The row of `make bench`: both contestants in turn in one job, in bfloat16."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
    rows = [trained(name, os.environ["BENCH_FOLDER"], LAYERS, WIDTH, True) for name in list(CONTESTANTS)[1:]]
    (_, theirs, expected), (_, ours, result) = (summary(world().allgather(row)) for row in rows)
    np.testing.assert_allclose(result, expected, rtol=MIXED_TOLERANCE)
    detail = f"PyTorch {theirs:.0f} MiB, ours {ours:.0f} MiB"
    yield Result.of(
        "peak memory of fully_shard in bfloat16, to PyTorch's", [ours / theirs], MIXED_PEAK_BOUND, detail=detail
    )


def launched(name: str) -> tuple[float, float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        env = {"MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD), "OMP_NUM_THREADS": "1"}
        launch(
            CONTESTANTS[name], ["-m", __spec__.name, *sys.argv[1:], "--contestant", name, "--folder", folder], env=env
        )
        return summary([json.loads(file.read_text()) for file in Path(folder).glob("*.json")])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument("--bfloat16", action="store_true", help="gather and compute in bfloat16, and sum in float32")
    parser.add_argument("--contestant", choices=CONTESTANTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contestant:
        row = trained(arguments.contestant, arguments.folder, arguments.layers, arguments.width, arguments.bfloat16)
        Path(arguments.folder, f"{os.getpid()}.json").write_text(json.dumps(row))
        return 0
    print(f"{'':<24}{'state, MiB':>12}{'peak, MiB':>12}{'relative error':>16}")
    figures, errors = [], []
    tolerance, peak_bound = (MIXED_TOLERANCE, MIXED_PEAK_BOUND) if arguments.bfloat16 else (TOLERANCE, PEAK_BOUND)
    for name in CONTESTANTS:
        figures.append(launched(name))
        state, peak, result = figures[-1]
        errors.append(np.abs(result / figures[0][2] - 1).max())
        print(f"{name:<24}{state:>12.1f}{peak:>12.1f}{errors[-1]:>16.1e}", flush=True)
    if not all(error <= tolerance for error in errors):
        sys.exit(f"The losses or gradients differ from one device's by more than {tolerance}, so the figures are void.")
    (whole, _, _), (_, native_peak, _), (state, peak, _) = figures
    print(f"The state is {state / whole:.1%} of one device's, and the bound is {STATE_BOUND:.0%}.")
    print(f"The peak is {peak / native_peak:.2f} times PyTorch's, and the bound is {peak_bound}.")
    return int(state > STATE_BOUND * whole or peak > peak_bound * native_peak)


if __name__ == "__main__":
    sys.exit(main())
