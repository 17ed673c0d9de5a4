"""The memory of loading a 1 GB model of `transformers` on four ranks, and of saving it.

The model has experts, which are fused as they are read. A peak is the kernel's count of resident memory (so Linux
only), which includes mapped files, above that of a rank which has imported everything and holds no model.
"""

import ctypes
import gc
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, MixtralConfig
from transformers.utils.logging import disable_progress_bar

import hyper_parallel as hp
from benchmarks.fully_shard_memory import resident
from benchmarks.harness import Result, world

RANKS = 4
PLACINGS = {"tensor parallelism": {"tp": "x"}, "experts and fully_shard": {"ep": "x", "fully_shard": "x"}}


def new_model(mesh: hp.DeviceMesh, width: int) -> Any:
    sizes = {"vocab_size": 32 * width, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 6}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(MixtralConfig(**sizes, num_attention_heads=8), dtype=torch.bfloat16)
    hp.shard_module(model, mesh, hp.hf.plan(model, tp="x"), initialize=False)
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(row_of(number, parameter))
    return model


def row_of(number: int, parameter: Any) -> Any:
    """What each row of the parameter of this number holds."""
    return ((torch.arange(parameter.shape[-1]) + number) % 7).to(parameter.dtype)


def check(model: Any) -> None:
    with torch.no_grad():
        if any((parameter != row_of(number, parameter)).any() for number, parameter in enumerate(model.parameters())):
            raise AssertionError("The weights that were loaded are not those that were saved.")


def peak_of(call: Callable[[], Any]) -> tuple[Any, int, float]:
    """The result, the most that any rank's memory rose, and the seconds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # else freed memory is reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # restarts the count of the peak
    before, start = resident("VmRSS"), time.perf_counter()
    result = call()
    return result, max(world().allgather(resident("VmHWM") - before)), time.perf_counter() - start


def measure() -> Iterator[Result]:
    disable_progress_bar()
    mesh, folder = (
        hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("x",)),
        Path(os.environ["BENCH_FOLDER"], "model"),
    )
    new_model(mesh, 16).save_pretrained(folder)
    hp.hf.from_pretrained(folder, mesh, tp="x")  # imports and connections are no part of the model's memory

    model = new_model(mesh, 1024)
    share = model.get_memory_footprint() / RANKS

    def row(measure: str, peak: int, seconds: float, target: float | None = None) -> Result:
        detail = f"{peak / 1e6:.0f} MB for a share of {share / 1e6:.0f} MB, in {seconds:.1f} s"
        return Result.of(f"{measure}, over a rank's share", [peak / share], target, detail=detail)

    yield row(
        "Extra memory of `save_pretrained` of 1 GB on four ranks", *peak_of(lambda: model.save_pretrained(folder))[1:]
    )
    for name, axes in PLACINGS.items():
        model = None
        model, peak, seconds = peak_of(lambda axes=axes: hp.hf.from_pretrained(folder, mesh, **axes))
        check(model)
        yield row(f"Peak memory of loading 1 GB on four ranks with {name}", peak, seconds, 1.3)
