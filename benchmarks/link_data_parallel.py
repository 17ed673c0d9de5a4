"""A data-parallel step over the slow link, against DistributedDataParallel with its default settings."""

from collections.abc import Iterator

from torch.nn.parallel import DistributedDataParallel

import hyper_parallel as hp
from benchmarks.harness import Result, meshes
from benchmarks.link_step import compared


def measure() -> Iterator[Result]:
    mesh, _ = meshes()
    yield from compared(
        "data-parallel step",
        "DDP",
        DistributedDataParallel,
        lambda model: hp.shard_module(model, mesh, {}),
        mesh,
        models_sent=1,
        target=1.0,
    )
