"""A seeded part of the OpInfo sweep, and proof that the sweep notices faults."""

import random

import pytest
import torch

import hyper_parallel as hp


@pytest.fixture(scope="module")
def opinfo():
    from tests.conformance import opinfo  # takes seconds, which collecting tests should not

    return opinfo


@pytest.mark.parametrize("part", range(4))
def test_a_sample_of_the_entries_matches_one_device(opinfo, part):
    chosen = random.Random(0).sample(opinfo.entries(), 120)[part::4]
    outcomes = [opinfo.check(op, samples=2) for op in chosen]
    assert sum(outcome.calls > 0 for outcome in outcomes) > 20
    assert [(each.name, each.reason) for each in outcomes if each.verdict != "right"] == []


class OnShards(hp.DistributedOp):
    def infer_layout(self, cache_values):
        return (cache_values[0].layout,), None


@pytest.mark.parametrize(
    ("kernel", "line"),
    [(torch.cos, "wrong   sin: sample 0, values"), (lambda x: x.sin() + x - x.detach(), "wrong   sin: sample 0, grad")],
)
def test_a_planted_fault_fails_the_sweep(opinfo, capsys, kernel, line):
    assert opinfo.main(["sin", "--fallbacks"]) == 0
    OnShards("sin").get_expand_impl = lambda *_: kernel
    assert opinfo.main(["sin"]) == 1
    assert line in capsys.readouterr().out
