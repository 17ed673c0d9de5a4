"""A fully sharded step over the slow link, against PyTorch's `fully_shard` of each block."""

from collections.abc import Iterator

from torch import nn
from torch.distributed import fsdp

import hyper_parallel as hp
from benchmarks.harness import Result, meshes
from benchmarks.link_step import compared
from benchmarks.models import Decoder


def measure() -> Iterator[Result]:
    mesh, native_mesh = meshes()

    def theirs(model: Decoder) -> nn.Module:
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, mesh=native_mesh)
        return model

    # Of two ranks, each sends half of the model in both gathers and in the reduce-scatter.
    yield from compared(
        "fully_shard step",
        "PyTorch",
        theirs,
        lambda model: hp.fully_shard(model, mesh, "tp"),
        mesh,
        models_sent=1.5,
        target=0.8,
    )
