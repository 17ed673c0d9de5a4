"""Checkpoints on real processes: what each rank reads, and errors that reach all of them."""

import shutil
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.training.checkpoint import CheckpointError, load, save
from hyper_parallel.training.checkpoint.stored import Stored
from tests.support.frameworks import floats, torch
from tests.support.processes import Ranks, run_script
from tests.training.checkpoint.support import from_rank_0, shared_folder

RANKS = Ranks(3)
LINE = hp.Layout((3,), ("x",), rank_list=(2, 0, 1))
PAIR = hp.Layout((2,), ("x",), rank_list=(1, 2))
DATA = floats(4, 6)  # rows split as 2, 2, 0


def rank():
    return LINE.rank_list[LINE.mesh.get_local_rank()]


@RANKS.test
def test_a_rank_reads_only_its_slices():
    read, pieces = [], Stored._pieces

    def counting(self, box):
        for piece in pieces(self, box):
            read.append(piece[1].size)
            yield piece

    with shared_folder() as folder, mock.patch.object(Stored, "_pieces", counting):
        save({"w": hp.distribute_tensor(DATA, LINE("x", None))}, folder)
        x = load({"w": hp.distribute_tensor(DATA * 0, LINE(None, "x"))}, folder)["w"]
    np.testing.assert_array_equal(x.full_tensor(), DATA)
    assert sum(read) == 2 * DATA.size // 3  # once to verify, and once to load


@RANKS.test
def test_a_pytorch_model_on_a_mesh_of_some_ranks():
    torch.manual_seed(0)
    saved, loaded = torch.nn.Linear(6, 3), torch.nn.Linear(6, 3)
    expected = saved.weight.tolist()
    for model in (saved, loaded):
        hp.shard_module(model, PAIR.mesh, {"": hp.ColumnParallel("x")})
    with shared_folder() as folder:
        save({"model": saved}, folder)
        load({"model": loaded}, folder)
    loaded.load_state_dict(loaded.state_dict())
    assert loaded.weight.detach().redistribute(LINE(None, None)).tolist() == expected


@RANKS.test
def test_tied_pending_and_plain_tensors_and_meshes_of_some_ranks():
    tied, other = (hp.distribute_tensor(DATA * n, LINE("x", None)) for n in (1, 2))
    pending = hp.DTensor.from_local(np.full((4, 6), rank(), np.float32), LINE(None, None).with_partial("x"))
    state = {
        "a": tied,
        "b": other,
        "c": tied,
        "d": pending,
        "e": hp.distribute_tensor(DATA, PAIR("x", None)),
        "f": DATA,
    }
    with shared_folder() as folder:
        save(state, folder)
        assert '["c",{"tensor":"a"}]' in (folder / "index.json").read_text()
        loaded = load({name: hp.distribute_tensor(DATA * 0, PAIR(None, "x")) for name in state}, folder)
    for name, expected in zip(state, (DATA, DATA * 2, DATA, DATA * 0 + 3, DATA, DATA)):
        np.testing.assert_array_equal(loaded[name].redistribute(LINE(None, None)).to_local(), expected)


@RANKS.test_each(["flipped bit", "missing file", "one rank's copy", "one rank's state"])
def test_a_fault_that_one_rank_sees_raises_on_all(fault):
    x = hp.distribute_tensor(DATA * 0, LINE("x" if "copy" not in fault else None, None))
    with shared_folder() as folder:
        save({"w": hp.distribute_tensor(DATA, LINE("x", None))}, folder)
        state = {} if fault == "one rank's state" and rank() == 0 else {"w": x}
        if fault == "one rank's copy" and rank() == 0:
            folder = shutil.copytree(folder, folder / "copy")
        file = folder / "save1-rank0.safetensors"
        if rank() == 0 and fault == "missing file":
            file.unlink()
        elif rank() == 0 and state:
            file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
        from_rank_0(None)
        with pytest.raises(CheckpointError, match="Only some ranks load 'w'" if "state" in fault else file.name):
            load(state or {"v": 0}, folder, allow_missing=True, allow_unread=True)
    assert not x.to_local().any()


@RANKS.test
def test_ranks_that_disagree_save_nothing():
    with shared_folder() as folder:
        for state in ({"w": np.full(2, rank())}, {"w": rank()}, {"w": 1} if rank() else {}):
            with pytest.raises(CheckpointError, match="'w' differs between ranks"):
                save(state, folder)
        with pytest.raises(CheckpointError, match="rank 0 cannot see it"):
            (folder / str(rank())).mkdir()
            save({"w": hp.distribute_tensor(DATA, LINE("x", None))}, folder / str(rank()))
        assert not list(folder.rglob("index.json"))


KILLED = """
import os, signal, sys, numpy as np, hyper_parallel as hp
from hyper_parallel.training.checkpoint import save
mesh = hp.init_device_mesh("cpu", (2,))
victim, suffix = int(sys.argv[2]), sys.argv[3]
replace = os.replace
os.replace = lambda a, b: os.kill(os.getpid(), 9) if b.name.endswith(suffix) else replace(a, b)
if mesh.get_local_rank() != victim:
    os.replace = replace
save({"w": hp.distribute_tensor(np.full(4, 2), mesh, [hp.Shard(0)])}, sys.argv[1])
"""


@pytest.mark.processes
@pytest.mark.parametrize(("victim", "suffix"), [(1, "safetensors"), (0, "index.json")])
def test_a_rank_killed_in_a_save_leaves_the_last_checkpoint_whole(victim, suffix, tmp_path):
    folder = tmp_path / "checkpoint"
    save({"w": np.full(4, 1)}, folder)
    (tmp_path / "job.py").write_text(KILLED)
    assert f"Rank {victim} was killed" in run_script(2, [tmp_path / "job.py", folder, victim, suffix]).output
    assert load({}, folder)["w"].tolist() == [1] * 4
    save({"w": np.full(4, 3)}, folder)
    assert sorted(path.name for path in folder.iterdir()) == ["index.json", "save3-rank0.safetensors"]
