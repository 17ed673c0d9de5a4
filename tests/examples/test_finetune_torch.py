"""The example's training loop on a small GPT-2, with dropout on and with heads and a vocabulary that split unevenly."""

import functools
import runpy
import tempfile

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.tensor.communicate import share_values
from hyper_parallel.tensor.strict import Why
from tests.support.frameworks import torch
from tests.support.processes import ROOT, Ranks
from tests.support.sweeps import EXHAUSTIVE

pytestmark = pytest.mark.unmeasured


@functools.cache
def example():
    return runpy.run_path(str(ROOT / "examples" / "finetune_torch.py"))


def losses(*argv):
    from transformers import GPT2Config

    options = example()["arguments"]().parse_args(["--batch=3", "--length=6", "--lr=0.02", *argv])
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 12, "n_layer": 1, "n_head": 3}
    config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    assert min(config.attn_pdrop, config.embd_pdrop, config.resid_pdrop) > 0
    mesh = hp.init_device_mesh("cpu", options.mesh, mesh_dim_names=("dp", "tp"))
    hp.manual_seed(options.seed)
    model = example()["sharded_model"](config, mesh)
    return [loss for _, loss in example()["train"](model, mesh, torch.arange(50) % 11, options)]


def stopped_and_resumed(first, second):
    with tempfile.TemporaryDirectory() as own:
        ranks = (0, 1) if hp.current_rank() is not None else (0,)
        folder = share_values(ranks, own, Why("test", "ranks share a folder"))[0]
        before = losses("--mesh", first, "--stop=10", "--save", folder)
        return before + losses("--mesh", second, "--seed=1", "--resume", folder)


@pytest.fixture(scope="module")
def curve():
    values = losses("--mesh=1x1")
    assert len(values) == 20 and values[-1] < values[0] - 0.5
    return values


def test_a_checkpoint_without_a_place_in_the_text_resumes(tmp_path):
    losses("--stop=1", "--save", str(tmp_path))
    state = hp.load(
        {"model": None, "optimizer": None, "schedule": None, "random": None, "step": None},
        tmp_path,
        allow_unread=["loader"],
    )
    hp.save(state, tmp_path)
    with pytest.warns(UserWarning, match="The text starts over.*lacks 'loader"):
        assert len(losses("--stop=3", "--resume", str(tmp_path))) == 2


STEPS = 20 if EXHAUSTIVE else 4  # on one mesh. A run that is stopped and resumed always takes all 20.
TWO, FOUR = Ranks(2), Ranks(4)
RUNS = {
    **{
        mesh: (functools.partial(losses, "--mesh", mesh, f"--stop={STEPS}"), STEPS)
        for mesh in ("dp=2", "tp=2", "dp=2,tp=2")
    },
    "dp=2, then tp=2": (functools.partial(stopped_and_resumed, "dp=2", "tp=2"), 20),
}
ON_RANKS = {name: (FOUR if name == "dp=2,tp=2" else TWO).add(run) for name, (run, _) in RUNS.items()}


@pytest.mark.parametrize("name", RUNS)
def test_the_curve_is_the_same_simulated(name, curve):
    run, steps = RUNS[name]
    np.testing.assert_allclose(run(), curve[:steps], atol=1e-3, rtol=0)


@pytest.mark.processes
@pytest.mark.parametrize("name", RUNS)
def test_the_curve_is_the_same_on_processes(name, curve):
    _, steps = RUNS[name]
    for values in ON_RANKS[name]():
        np.testing.assert_allclose(values, curve[:steps], atol=1e-3, rtol=0)
