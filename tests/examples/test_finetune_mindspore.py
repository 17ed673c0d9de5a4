"""examples/finetune_mindspore.py on a small GPT-2 with dropout, whose heads and vocabulary divide unevenly."""

import functools
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.frameworks import floats
from tests.support.processes import ROOT, Ranks, run_script
from tests.support.sweeps import EXHAUSTIVE

pytestmark = pytest.mark.unmeasured

STEPS = 20 if EXHAUSTIVE else 4  # on one mesh. A run that is stopped and resumed always takes all 20.
WORDS = [f"w{number}" for number in range(13)]
SIZES = {"vocab_size": len(WORDS), "n_positions": 8, "n_layer": 1, "n_head": 3, "n_embd": 12, "n_inner": 19}


def prepare(folder, **settings):
    """Write a model and a text to `folder`, and return the options that train on them."""
    import tokenizers

    from hyper_parallel.demo import files, gpt2

    (folder / "config.json").write_text(json.dumps(SIZES | settings))
    parameters = enumerate(gpt2.GPT2(files.read_config(folder)).parameters_and_names())
    weights = {gpt2.checkpoint_name(name): floats(*x.shape, seed=seed) / 2 for seed, (name, x) in parameters}
    save_file(weights, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").write_text(" ".join(WORDS[number**2 % 11] for number in range(200)))
    # At four times this rate, training amplifies rounding errors past 1e-3 even on one rank.
    return [folder / "text", "--model", folder, "--batch", 3, "--length", 7, "--lr", 0.005]


def trained(*arguments, **settings):
    from examples.finetune_mindspore import main

    with tempfile.TemporaryDirectory() as folder:
        return main(list(map(str, [*prepare(Path(folder), **settings), *arguments])))


def on_processes(ranks, folder, *arguments):
    status, output = run_script(ranks, [ROOT / "examples" / "finetune_mindspore.py", *prepare(folder), *arguments])
    assert status == 0, output
    assert "FallbackWarning" not in output
    return [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", output)]


@functools.cache
def curve():
    return trained("--mesh", "1x1")


def test_it_learns_and_dropout_is_on():
    assert len(curve()) == 20
    assert np.mean(curve()[-3:]) < 0.7 * curve()[0]
    [without] = trained("--mesh", "1x1", "--stop", 1, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)
    assert abs(without - curve()[0]) > 0.01


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2", "dp=2,tp=2"])
def test_simulated_meshes_give_one_curve(mesh):
    assert trained("--mesh", mesh, "--stop", STEPS) == pytest.approx(curve()[:STEPS], abs=1e-3)


on_four = Ranks(4).add(trained, "--mesh", "dp=2,tp=2", "--stop", STEPS)


@pytest.mark.processes
def test_four_processes_give_that_curve():
    assert on_four() == [pytest.approx(curve()[:STEPS], abs=1e-3)] * 4


@pytest.mark.processes
def test_stopping_and_resuming_on_another_mesh_continues_it(tmp_path):
    first = on_processes(2, tmp_path, "--mesh", "tp=2", "--stop", 10, "--save", tmp_path / "run")
    second = on_processes(2, tmp_path, "--mesh", "dp=2", "--resume", tmp_path / "run")
    assert first + second == pytest.approx(curve(), abs=1e-3)
    assert trained("--mesh", "1x1", "--resume", tmp_path / "run") == pytest.approx(curve()[10:], abs=1e-3)


def test_it_resumes_with_another_batch_size(tmp_path):
    trained("--mesh", "1x1", "--stop", 1, "--save", tmp_path)
    with pytest.warns(UserWarning, match="The text starts over.*batch_size is 2 here but was 3"):
        assert len(trained("--mesh", "1x1", "--stop", 2, "--batch", 2, "--resume", tmp_path)) == 1


@pytest.mark.parametrize(("flag", "value"), [("--mesh", "pp=2"), ("--length", "9")])
def test_bad_arguments_are_named(flag, value):
    with pytest.raises(ValueError, match=f"{flag} is {value}"):
        trained(flag, value)
