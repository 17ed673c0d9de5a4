"""What it costs to plan a Llama of 8 billion parameters, and how that grows. It runs on one rank."""

import resource
import time
from collections.abc import Iterator

import hyper_parallel as hp
from benchmarks.harness import Result
from benchmarks.plan_cases import llama_8b


def seconds(**changes) -> float:
    case, start = llama_8b(**changes), time.process_time()
    found = hp.find_plan(case.model, case.step, case.mesh, memory=case.memory, bandwidth=case.bandwidth)
    assert found.report.memory.peak <= case.memory
    return time.process_time() - start


def measure() -> Iterator[Result]:
    first = seconds()
    yield Result.of("CPU seconds to plan an 8-billion Llama on 64 ranks", [first], 10)
    yield Result.of("GiB for that, with the imports", [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20], 1)
    again = seconds()  # with the caches that the others find too
    for name, changes in {"layers": {"layers": 64}, "ranks": {"dp": 16}}.items():
        doubled = seconds(**changes)
        detail = f"{again:.1f} and {doubled:.1f} s"
        yield Result.of(f"planning for twice the {name}, to that", [doubled / again], 2, detail=detail)
