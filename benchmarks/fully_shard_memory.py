"""The memory of training with `fully_shard` on four real processes, against one device and PyTorch's own.

    python benchmarks/fully_shard_memory.py [--layers 8] [--width 768]

Each contestant is a job of its own, which declares a transformer on the meta device and takes two AdamW steps. The
peak is the kernel's count of resident memory (so Linux only), above what the process held before the model was made.
The status is 1 if a bound is missed.
"""

import argparse
import json
import os
import re
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import hyper_parallel as hp
from hyper_parallel.transport.launch import launch

RANKS, VOCABULARY, LENGTH = 4, 8192, 64
STATE_BOUND, PEAK_BOUND = 0.30, 1.25
CONTESTANTS = {"one device": 1, "PyTorch's fully_shard": RANKS, "hp.fully_shard": RANKS}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def declared(layers: int, width: int):
    import torch
    from torch import nn

    with torch.device("meta"):
        blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers)]
        return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def given_storage(model):
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(0.01)
    return model


def prepare(name: str, folder: str):
    """How this contestant shards a model, and its batch, which has one sequence for each rank."""
    import torch

    batch = torch.arange(RANKS * LENGTH).reshape(RANKS, LENGTH)
    if name == "one device":
        return given_storage, batch
    mesh = hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("dp",))
    if name == "hp.fully_shard":
        return lambda model: hp.fully_shard(model, mesh), hp.distribute_tensor(batch, mesh, [hp.Shard(0)])

    from torch.distributed import fsdp, init_process_group
    from torch.distributed.device_mesh import init_device_mesh

    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # about in-place ops, of which this model has none
    rank = mesh.get_local_rank()
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    native_mesh = init_device_mesh("cpu", (RANKS,))

    def shard(model):
        for module in (*model, model):
            fsdp.fully_shard(module, mesh=native_mesh)
        return given_storage(model)

    return shard, batch[rank : rank + 1]


def train(model, batch) -> int:
    """The bytes of storage behind this rank's parameters, gradients and optimizer state."""
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        tensors = [x for each in model.parameters() for x in (each, each.grad, *optimizer.state[each].values())]
        storages = [(x.to_local() if hasattr(x, "to_local") else x).untyped_storage() for x in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(arguments: argparse.Namespace) -> None:
    shard, batch = prepare(arguments.contestant, arguments.folder)
    train(shard(declared(1, 8)), batch)  # imports and connections are no part of the model's memory
    Path("/proc/self/clear_refs").write_text("5")  # restarts the count of the peak
    before = resident("VmRSS")
    state = train(shard(declared(arguments.layers, arguments.width)), batch)
    Path(arguments.folder, f"{os.getpid()}.json").write_text(json.dumps([state, resident("VmHWM") - before]))


def launched(name: str) -> list[float]:
    """The state and the peak in MiB, on the ranks that have most."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}  # else freed memory is reused unseen
        launch(CONTESTANTS[name], [*sys.argv, "--contestant", name, "--folder", folder], env=env)
        rows = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    return [max(column) / 2**20 for column in zip(*rows)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--contestant", choices=CONTESTANTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contestant:
        measure(arguments)
        return 0
    print(f"{'':<24}{'state, MiB':>12}{'peak, MiB':>12}")
    figures = []
    for name in CONTESTANTS:
        figures.append(launched(name))
        print(f"{name:<24}{figures[-1][0]:>12.1f}{figures[-1][1]:>12.1f}", flush=True)
    (whole, _), (_, native_peak), (state, peak) = figures
    print(f"The state is {state / whole:.1%} of one device's, and the bound is {STATE_BOUND:.0%}.")
    print(f"The peak is {peak / native_peak:.2f} times PyTorch's, and the bound is {PEAK_BOUND}.")
    return int(state > STATE_BOUND * whole or peak > PEAK_BOUND * native_peak)


if __name__ == "__main__":
    sys.exit(main())
