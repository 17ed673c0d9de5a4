"""A seeded handful of the sweep over language models, and proof that the sweep notices faults."""

import random

import pytest
import torch

import hyper_parallel as hp
from tests.conformance import causal_lms
from tests.conformance.causal_lms import Outcome, check
from tests.conformance.tiny_models import declares_a_plan, model_types
from tests.support.processes import Ranks
from tests.training.checkpoint.support import shared_folder

pytestmark = pytest.mark.unmeasured

RANKS = Ranks(2)


def test_a_sample_of_the_models_matches_one_device(tmp_path):
    kinds = random.Random(3).sample(model_types(), 8)
    outcomes = [check(kind, tmp_path) for kind in [*filter(declares_a_plan, kinds)][:3]]
    assert outcomes == [Outcome(each.name) for each in outcomes] != []


def test_a_model_with_experts_and_a_split_sequence(tmp_path):
    mesh = hp.init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("dp", "sp", "tp"))
    assert check("mixtral", tmp_path, mesh) == Outcome("mixtral")


@RANKS.test_each(["qwen3 1 2", "mixtral 2 1"])
def test_on_real_processes(case):
    kind, dp, tp = case.split()
    with shared_folder() as folder:
        mesh = hp.init_device_mesh("cpu", (int(dp), int(tp)), mesh_dim_names=("dp", "tp"))
        assert check(kind, folder, mesh) == Outcome(kind)


class OnShards(hp.DistributedOp):
    def infer_layout(self, cache_values):
        return (cache_values[0].layout,), None


def test_a_planted_fault_fails_the_sweep(capsys):
    OnShards("rsqrt").get_expand_impl = lambda *_: lambda x: torch.rsqrt(x) + x - x.detach()
    assert causal_lms.main(["llama"]) == 1
    assert "wrong   llama: backward" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("others", "passes"),
    [
        ([Outcome("a", "refused"), Outcome("b", "unbuilt")], True),
        ([Outcome("a", "refused"), Outcome("b", fallbacks={"op"})], False),
        ([Outcome("a", "wrong")], False),
    ],
)
def test_the_gate(others, passes):
    assert causal_lms.passes([Outcome("right")] * 19 + others) == passes
