"""Checkpoints that PyTorch and MindSpore wrote, every type of safetensors, and paths that point into a checkpoint."""

import copy
import importlib
import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.training.checkpoint import export
from tests.support.frameworks import floats, ms, nn, to_numpy, torch
from tests.support.processes import Ranks
from tests.training.checkpoint.support import shared_folder

GLOO = Ranks(4, "torchrun")
LINE = hp.Layout((3,), ("tp",))
DATA = floats(5, 4)


def dcp_save(state, folder):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that there is one process
        dcp.save(state, checkpoint_id=folder)


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 5), torch.nn.Linear(5, 5))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.from_numpy(DATA)).square().sum().backward()
    optimizer.step()


def assert_same_parameters(model, expected):
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        np.testing.assert_allclose(to_numpy(found), to_numpy(wanted), atol=1e-5)


@GLOO.test
def test_an_fsdp2_job_resumes_on_another_mesh():
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    theirs = fully_shard(network(0), mesh=init_device_mesh("cpu", (4,)))  # rows split as 2, 2, 1, 0
    ours, whole = hp.fully_shard(network(1), mesh, "dp", plan={"2.weight": (None, "tp")}), network(0)
    optimizers = [torch.optim.AdamW(each.parameters(), lr) for each, lr in ((theirs, 0.1), (ours, 9.0), (whole, 0.1))]
    train(theirs, optimizers[0])
    with shared_folder() as folder:
        dcp_save(dict(zip(("model", "optimizer"), get_state_dict(theirs, optimizers[0])), step=1), folder)
        assert hp.load({"model": ours, "optimizer": optimizers[1], "step": 0}, folder)["step"] == 1
    assert all(optimizers[1].state[each]["exp_avg"].layout == each.layout for each in ours.parameters())
    train(ours, optimizers[1])
    for _ in range(2):
        train(whole, optimizers[2])
    assert_same_parameters(ours, whole)


@pytest.mark.parametrize("spelling", ["numbers", "names", "names, reordered", "names, used", "names, dicts"])
def test_an_optimizer_resumes(spelling, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    old, new = network(0), hp.shard_module(network(1), LINE.mesh, {"2.weight": ("tp", None)})
    optimizer = torch.optim.Adam(old.parameters(), 0.1, (0.5, 0.6))
    fresh = torch.optim.Adam(list(new.parameters())[:: -1 if "reordered" in spelling else 1])
    train(old, optimizer)
    saved = optimizer.state_dict() if spelling == "numbers" else get_optimizer_state_dict(old, optimizer)
    dcp_save({"model": old.state_dict(), "optimizer": saved}, tmp_path)
    if "used" in spelling:
        train(new, fresh)
    if "dicts" in spelling:
        fresh.load_state_dict(
            hp.load({"model": new.state_dict(), "optimizer": fresh.state_dict()}, tmp_path)["optimizer"]
        )
    else:
        hp.load({"model": new, "optimizer": fresh}, tmp_path)
    assert all(fresh.state[each]["exp_avg"].layout == each.layout for each in new.parameters())
    train(old, optimizer)
    train(new, fresh)
    assert_same_parameters(new, old)


def test_an_optimizer_of_other_parameters_is_refused(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = network(0)
    saved, other = (torch.optim.Adam([model[0].bias, model[layer].bias]) for layer in (2, 3))
    dcp_save({"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, saved)}, tmp_path)
    with pytest.raises(hp.CheckpointError, match=r"parameters '3\.bias', which the saved one had not"):
        hp.load({"model": model, "optimizer": other}, tmp_path)


def test_values_views_and_types_come_back(fw, tmp_path):
    x = torch.from_numpy(DATA)
    tensors = {"w": x, "transposed": x.T, "half": x.bfloat16(), "conj": (x * 1j).conj(), "scalar": x[1, 1], "no": x[:0]}
    dcp_save({**tensors, "list": [{}, {"a": [1, 2]}, x], "pair": (x, "text")}, tmp_path)
    for path in tmp_path.iterdir():
        loaded = hp.load({"w": fw.distribute(DATA * 0, LINE(None, "tp"))}, path, allow_unread=True)
        np.testing.assert_array_equal(to_numpy(loaded["w"]), DATA)
    loaded = hp.load({}, tmp_path)
    assert all(torch.equal(loaded[name], value) for name, value in tensors.items())
    assert loaded["list"][:2] == [{}, {"a": [1, 2]}] and loaded["pair"][1] == "text"
    assert torch.equal(loaded["list"][2], x) and torch.equal(loaded["pair"][0], x)


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
def test_a_slice_of_a_chunk_is_mapped_and_not_read(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    dcp_save({"w": torch.ones(1024, 1024)}, tmp_path)
    w = hp.load({"w": hp.distribute_tensor(np.zeros((1024, 1024), np.float32), LINE("tp", None))}, tmp_path)["w"]
    before = bytes_read()
    hp.load({"w": w}, tmp_path)
    assert bytes_read() - before < 2**22 / 10 and to_numpy(w).all()


class Gone:
    pass


def test_what_cannot_be_read_matters_only_if_it_is_asked_for(tmp_path, monkeypatch):
    dcp_save({"w": torch.ones(2), "part": torch.ones(2), "odd": torch.ones(2), "args": Gone()}, tmp_path)
    monkeypatch.delattr(sys.modules[__name__], "Gone")
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.state_dict_metadata["part"].size = torch.Size([4])
    metadata.state_dict_metadata["odd"].properties.dtype = torch.complex32
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert hp.load({"w": None}, tmp_path, allow_unread=True)["w"].tolist() == [1, 1]
    for name, said in {"args": "AttributeError", "part": "only a part", "odd": "complex32"}.items():
        with pytest.raises(hp.CheckpointError, match=f"'{name}' cannot be read: .*{said}"):
            hp.load({name: None}, tmp_path, allow_unread=True)


@pytest.mark.parametrize(
    ("file", "length", "said"),
    [("__0_0.distcp", -9, "truncated"), ("__0_0.distcp", None, "FileNotFound"), (".metadata", 40, "cannot be read")],
)
def test_a_damaged_pytorch_checkpoint_changes_nothing(file, length, said, tmp_path):
    dcp_save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path)
    content = (tmp_path / file).read_bytes()
    (tmp_path / file).unlink() if length is None else (tmp_path / file).write_bytes(content[:length])
    state = {"a": torch.zeros(2), "b": torch.zeros(2)}
    with pytest.raises(hp.CheckpointError, match=said):
        hp.load(state, tmp_path)
    assert not any(each.any() for each in state.values())


@pytest.mark.parametrize("crc_check", [False, True])
def test_a_mindspore_checkpoint_loads_into_any_framework(fw, crc_check, tmp_path):
    saved, path = nn.Dense(4, 5, weight_init=ms.Tensor(DATA), bias_init="ones"), tmp_path / "net.ckpt"
    extras = {"epoch": 3, "note": "text", "half": ms.Tensor(DATA).astype(ms.bfloat16)}
    ms.save_checkpoint(saved, str(path), append_dict=copy.copy(extras), crc_check=crc_check)
    state = {"weight": fw.distribute(DATA * 0, LINE("tp", None)), "half": fw(DATA * 0), "epoch": None, "note": ""}
    hp.load(state, path, allow_unread="bias")
    np.testing.assert_array_equal(to_numpy(state["weight"]), DATA)
    np.testing.assert_array_equal(to_numpy(state["half"]), extras["half"].astype(ms.float32).asnumpy())
    assert int(state["epoch"]) == 3 and state["note"] == "text"
    content = path.read_bytes()
    path.write_bytes(content.replace(DATA.tobytes(), (-DATA).tobytes()) if crc_check else content[:-5])
    with pytest.raises(hp.CheckpointError, match="cannot be read as part of a MindSpore checkpoint"):
        hp.load(state, path, allow_unread=True)


def test_a_mindspore_checkpoint_fills_a_sharded_cell(tmp_path, monkeypatch):
    ms.save_checkpoint(nn.Dense(4, 5, weight_init=ms.Tensor(DATA)), str(tmp_path / "net.ckpt"))
    cell = hp.shard_module(nn.Dense(4, 5), LINE.mesh, {"weight": (None, "tp")})
    np.testing.assert_array_equal(to_numpy(hp.load(cell, tmp_path / "net.ckpt").weight), DATA)
    with pytest.raises(hp.CheckpointError, match=r"Give one of '.*net\.ckpt'"):
        hp.load(cell, tmp_path)
    monkeypatch.setitem(sys.modules, "hyper_parallel.frameworks.mindspore.checkpoints", None)
    with pytest.raises(hp.CheckpointError, match="pip install"):
        hp.load(cell, tmp_path / "net.ckpt")


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu", "e2m1fn_x2"])
def test_narrow_floats_keep_their_bits(name, tmp_path):
    library = importlib.import_module("safetensors.torch")
    dtype, bits = getattr(torch, f"float{4 if 'x2' in name else 8}_{name}"), torch.arange(200, 220).byte().view(5, 4)
    library.save_file({"q": bits.view(dtype), "w": torch.ones(2)}, tmp_path / "model.safetensors")
    assert hp.load({"w": np.zeros(2, np.float32)}, tmp_path, allow_unread="q")["w"].all()
    with pytest.raises(hp.CheckpointError, match="which NumPy lacks"):
        hp.load({}, tmp_path)
    state = {"q": hp.distribute_tensor(torch.zeros_like(bits).view(dtype), LINE(None, "tp"))}
    hp.save(hp.load(state, tmp_path, allow_unread="w"), tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "out")
    for found in (hp.load({}, tmp_path / "saved"), library.load_file(tmp_path / "out" / "model.safetensors")):
        assert found["q"].dtype == dtype and torch.equal(found["q"].view(torch.uint8), bits)


@pytest.mark.parametrize(("code", "shape"), [("F6_E2M3", [4]), ("F6_E3M2", [2, 2]), ("F4", [2, 3])])
def test_a_type_that_no_framework_has_can_be_left_out(code, shape, tmp_path):
    entries = {"q": (code, shape, [0, 3]), "w": ("U8", [1], [3, 4])}
    header = json.dumps({name: dict(zip(("dtype", "shape", "data_offsets"), each)) for name, each in entries.items()})
    content = len(header).to_bytes(8, "little") + header.encode() + bytes([1, 2, 3, 4])
    assert len(importlib.import_module("safetensors").deserialize(content)) == 2
    (tmp_path / "model.safetensors").write_bytes(content)
    assert hp.load({"w": None}, tmp_path, allow_unread="q")["w"].tolist() == [4]
    with pytest.raises(hp.CheckpointError, match="which no framework has"):
        export(tmp_path, tmp_path / "out")


def test_a_file_of_a_checkpoint_stands_for_it_or_names_it(tmp_path):
    folder = tmp_path / "step-1"
    hp.save({"w": hp.distribute_tensor(DATA, LINE("tp", None))}, folder)
    for path in folder.iterdir():
        np.testing.assert_array_equal(hp.load({}, path)["w"], DATA)
    (folder / "config.json").write_text('{"a": 1}')
    (tmp_path / "notes").write_text("")
    (tmp_path / "save1-rank0.safetensors").write_text("")
    torch.save({}, tmp_path / "lightning.ckpt")
    for path, said in {
        folder / "config.json": f"Give {folder}",
        tmp_path: f"Give one of .*{folder}",
        tmp_path / "notes": "is no checkpoint. Give a folder",
        tmp_path / "save1-rank0.safetensors": "whose index.json is missing",
        tmp_path / "lightning.ckpt": "is a pickle",
    }.items():
        with pytest.raises(hp.CheckpointError, match=said):
            hp.load({}, path)
