"""The memory of a dry run of a MindSpore model of 7 billion parameters, with the imports. It runs on one rank."""

import resource
import time
from collections.abc import Iterator

import mindspore as ms
from mindspore import nn

import hyper_parallel as hp
from benchmarks.harness import Result
from hyper_parallel.demo import files, gpt2, sharding

CONFIG = files.Config(50257, 2048, layers=34, heads=32, width=4096, inner_width=16384, epsilon=1e-5)
MESH, BATCH = {"dp": 16, "tp": 8}, 64


def build(mesh):
    model = hp.fully_shard(sharding.shard(gpt2.GPT2(CONFIG), mesh), mesh, "dp")
    return model, nn.AdamWeightDecay(model.trainable_params()), hp.Layout.from_device_mesh(mesh)


def step(model, optimizer, layout):
    ids = hp.zeros((BATCH, CONFIG.positions + 1), layout("dp", None), dtype=ms.int32)
    optimizer(hp.value_and_grad(model.loss, optimizer.parameters)(ids)[1])


def measure() -> Iterator[Result]:
    sizes, start = [], time.process_time()

    def counting(mesh):
        built = build(mesh)
        sizes.extend(each.size for each in built[0].trainable_params())
        return built

    report = hp.dry_run(counting, step, MESH, framework="mindspore")
    assert sum(sizes) > 7e9 and report.memory.peak > report.memory.activations > 0
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    detail = f"{time.process_time() - start:.0f} s; the step's peak is {report.memory.peak / 2**30:.0f} GiB a rank"
    yield Result.of("GiB for a dry run of 7 billion MindSpore parameters", [resident], 1.0, detail=detail)
