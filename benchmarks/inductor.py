"""The training step of `compiling`'s Llama with the backend "inductor", and DTensor's under `torch.compile`.

It takes some minutes while Inductor's cache is empty.
"""

import copy
import time
from collections.abc import Callable, Iterator

import torch
from transformers import LlamaForCausalLM

import hyper_parallel as hp
from benchmarks.compiling import CONFIG, stepper, with_dtensor, with_ours
from benchmarks.harness import ENGINES, Result, check_agreement, engine_of, medians, race


def seconds_of(step: Callable[[], torch.Tensor], name: str) -> float:
    with engine_of(name):
        start = time.perf_counter()
        step()
        return time.perf_counter() - start


def measure() -> Iterator[Result]:
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    steps = {f"ours on {engine}": hp.compile(stepper(with_ours(model)), "inductor") for engine in ENGINES}
    steps["DTensor"] = stepper(torch.compile(with_dtensor(model)))
    first = {name: [seconds_of(step, name) for _ in range(2)] for name, step in steps.items()}
    reference = stepper(copy.deepcopy(model))
    for _ in range(2):
        reference()
    check_agreement(steps, reference())
    timings = race(steps, 9, 8)
    for name in (f"ours on {engine}" for engine in ENGINES):
        recording, compiling = first[name]
        detail = (
            f"{medians({each: timings[each] for each in ('DTensor', name)}, 'ms')}; recording {recording:.1f} s, "
            f"compiling {compiling:.0f} s, DTensor's compiling {sum(first['DTensor']):.0f} s"
        )
        measure = f"a Llama step under Inductor {name.removeprefix('ours ')}, to DTensor's under torch.compile"
        yield Result.of(measure, timings[name] / timings["DTensor"], 1.0, detail=detail)
