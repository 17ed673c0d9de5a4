"""The mixtures of experts train on a mesh as they do on one device."""

import runpy

import pytest

import hyper_parallel as hp
from tests.support.processes import ROOT

pytestmark = pytest.mark.unmeasured


def printed_losses(example, capsys, *argv):
    with hp.trace() as trace:
        example["main"](["--ep=2", "--tp=2", "--steps=3", *argv])
    assert not trace.fallbacks
    assert {each.kind for each in trace.collectives if each.op == "experts"} == {"all_to_all"}
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("model", ["mixtral", "qwen3_moe"])
def test_transformers_gives_the_losses_of_its_own_experts(model, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "experts_torch.py"))
    expected = list(example["train"](example["build"](model), 3))
    assert printed_losses(example, capsys, "--model", model) == pytest.approx(expected, abs=1e-4)


def test_mindspore_gives_the_losses_of_one_device(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "experts_mindspore.py"))
    expected = list(example["train"](example["Mixture"](), 3))
    assert printed_losses(example, capsys) == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < expected[0]
