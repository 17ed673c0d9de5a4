import dataclasses
import gc
import json
import tempfile
from pathlib import Path

import pytest
from transformers import AutoConfig

import hyper_parallel as hp
from hyper_parallel.hf.configs import model_config
from hyper_parallel.hf.workload import Workload
from tests.support.frameworks import torch
from tests.support.processes import Ranks

SETTINGS = {
    "gpt2": {"vocab_size": 301, "n_embd": 96, "n_layer": 2, "n_head": 3, "bos_token_id": 0, "eos_token_id": 0},
    "llama": {
        "vocab_size": 301,
        "hidden_size": 96,
        "intermediate_size": 250,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
    },
}
CASES = {
    "gpt2": ("gpt2", {"tp": 2}, {}),
    "gpt2-inference": ("gpt2", {"dp": 2}, {"inference": True}),
    "llama": ("llama", {"dp": 2}, {"fully_shard": True, "recompute": True}),
    "llama-pipeline": ("llama", {"pp": 2}, {"micro_batches": 5}),
}
RANKS = Ranks(2, "mpiexec")


def workload_of(family, options, batch=5, seq=64):
    return Workload(model_config({"model_type": family, **SETTINGS[family]}), batch, seq, "float32", **options)


def facts(collectives):
    """All but the line, which for a step's last collectives is the caller's."""
    return [dataclasses.replace(record, where="") for record in collectives]


def mesh_of(axes):
    return hp.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def profiled_peak(profile):
    """The most bytes that PyTorch's allocator had given out at once."""
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    start = next(event["ts"] for event in events if event["name"] == "second step")
    blocks, peak = {}, 0
    for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"]):
        blocks[event["args"]["Addr"]] = max(event["args"]["Bytes"], 0)  # a freed block may predate the profile
        if event["ts"] >= start and event["args"]["Bytes"] > 0:
            peak = max(peak, sum(blocks.values()))
    return peak


def real_step(case):
    family, axes, options = CASES[case]
    workload = workload_of(family, options)
    hp.manual_seed(0)
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        built = workload.build(mesh_of(axes))
        workload.step(*built)
        gc.collect()
        with torch.profiler.record_function("second step"), hp.trace() as trace:
            workload.step(*built)
    return trace.collectives, profiled_peak(profile)


REAL = {case: RANKS.add(real_step, case) for case in CASES}


@pytest.mark.processes
@pytest.mark.parametrize("case", CASES)
def test_collectives_and_peak_memory_are_those_of_a_real_rank(case):
    family, axes, options = CASES[case]
    workload = workload_of(family, options)
    for rank, (collectives, peak) in enumerate(REAL[case]()):
        report = hp.dry_run(workload.build, workload.step, axes, rank=rank)
        assert facts(report.collectives) == facts(collectives)
        assert report.memory.peak == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize(
    ("family", "axes", "options"),
    [
        ("gpt2", {"dp": 2, "tp": 2}, {"fully_shard": True}),
        ("llama", {"dp": 2, "sp": 2, "tp": 2}, {}),
        ("llama", {"tp": 4}, {"inference": True}),
    ],
)
def test_collectives_are_those_of_a_simulation(family, axes, options):
    workload = workload_of(family, options, 3, 7)
    report = hp.dry_run(workload.build, workload.step, axes)
    built = workload.build(mesh_of(axes))
    if workload.fully_shard:
        workload.step(*built)  # a dry run reports the second step, which gathers ahead
    with hp.trace() as trace:
        workload.step(*built)
    assert facts(report.collectives) == facts(trace.collectives) != []


def test_a_config_is_read_as_transformers_wrote_it():
    written = AutoConfig.for_model("mamba2", num_hidden_layers=1).to_json_string(use_diff=False)
    assert "__float__" in written and model_config(json.loads(written)).time_step_limit[1] == float("inf")
