"""Model folders come in, and exports go out, as transformers has them."""

import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hyper_parallel as hp
from hyper_parallel.cli.main import main
from hyper_parallel.training.checkpoint import CheckpointError, export, load, save
from tests.support.frameworks import floats, to_numpy, torch

LINE = hp.Layout((3,), ("tp",))


def small_gpt2(seed):
    import transformers

    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=19, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("max_shard_size", ["1GB", "1KB"])
def test_a_model_goes_from_transformers_to_shards_and_back(max_shard_size, tmp_path, capsys):
    original, model = small_gpt2(0), small_gpt2(1)
    original.save_pretrained(tmp_path / "hub", max_shard_size=max_shard_size)
    (tmp_path / "hub" / "tokenizer.json").write_text("{}")
    assert (tmp_path / "hub" / "model.safetensors").exists() == (max_shard_size == "1GB")
    plan = {"*wte.weight": ("tp", None), "*c_attn.weight": (None, hp.Blocked("tp", groups=3))}
    hp.shard_module(model, LINE.mesh, plan)
    load(model.state_dict(), max((tmp_path / "hub").glob("model.safetensors*")))
    load(model.state_dict(), tmp_path / "hub")  # which leaves out the tied lm_head.weight
    for name, value in original.state_dict().items():
        np.testing.assert_array_equal(to_numpy(model.state_dict()[name]), value, name)

    save({"model": model, "step": 1}, tmp_path / "saved")
    assert (
        main(["export", *(str(tmp_path / name) for name in ("saved", "out")), "--config", str(tmp_path / "hub")]) == 0
    )
    assert "Wrote 17 tensors" in capsys.readouterr().out and (tmp_path / "out" / "tokenizer.json").exists()
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(type(original).from_pretrained(tmp_path / "out")(ids).logits, original(ids).logits)


def test_a_single_file_or_a_link_loads_into_any_framework(fw, tmp_path):
    save_file({"w": floats(5, 2)}, tmp_path / "blob")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.safetensors").symlink_to("../blob")
    for path in ("blob", "snapshot"):
        state = load({"w": fw.distribute(np.zeros((5, 2), np.float32), LINE("tp", None))}, tmp_path / path)
        np.testing.assert_array_equal(to_numpy(state["w"]), floats(5, 2))


@pytest.mark.parametrize(
    ("index", "said"),
    [
        ({"weight_map": {"w": "../part.safetensors"}}, "not inside its folder"),
        ({"weight_map": {"w": "other.safetensors"}}, r"other\.safetensors is missing"),
        ({"weight_map": {"v": "part.safetensors"}}, "it lacks 'v'"),
        ({}, "it lacks 'weight_map'"),
        (None, "is a pickle"),
    ],
)
def test_a_bad_model_folder_is_named(index, said, tmp_path):
    save_file({"w": floats(2)}, tmp_path / "part.safetensors")
    (tmp_path / ("pytorch_model.bin" if index is None else "model.safetensors.index.json")).write_text(
        json.dumps(index)
    )
    with pytest.raises(CheckpointError, match=said):
        load({"w": np.zeros(2, np.float32)}, tmp_path)


def test_export_chooses_a_part_and_a_config(tmp_path, capsys):
    saved, out = tmp_path / "saved", tmp_path / "out"
    save({"model": {"w": floats(2)}, "ema": {"w": floats(3)}, "config": {"n_layer": 2}}, saved)
    export(saved, out, key="ema")
    np.testing.assert_array_equal(load_file(out / "model.safetensors")["w"], floats(3))
    export(saved, tmp_path / "again", config=out / "config.json")
    assert json.loads((tmp_path / "again" / "config.json").read_text()) == {"n_layer": 2}
    with pytest.raises(CheckpointError, match=r"no tensors under 'net'\. Its keys are 'model', 'ema', 'config'"):
        export(saved, out, key="net")
    with pytest.raises(CheckpointError, match="holds a checkpoint"):
        export(saved, saved)
    save({"w": floats(2)}, saved)
    assert main(["export", str(saved), str(tmp_path / "bare")]) == 0
    assert "also needs a config.json" in capsys.readouterr().out


def test_export_verifies_and_holds_one_tensor_at_a_time(tmp_path):
    data = floats(1024, 1024)
    save({str(i): hp.distribute_tensor(data + i, LINE(None, "tp")) for i in range(6)}, tmp_path / "saved")
    tracemalloc.start()
    export(tmp_path / "saved", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * data.nbytes
    file = tmp_path / "saved" / "save1-rank1.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(CheckpointError, match="do not match their checksum"):
        export(tmp_path / "saved", tmp_path / "out")
    np.testing.assert_array_equal(load_file(tmp_path / "out" / "model.safetensors")["5"], data + 5)
