"""A bad checkpoint is named before anything changes, and a failed save leaves the last one whole."""

import errno
import json
import os
import sys

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.training.checkpoint import CheckpointError, load, save
from tests.support.frameworks import floats, to_numpy, torch

GRID = hp.Layout((2, 2), ("dp", "tp"))
TILED = GRID("dp", "tp")
DATA = floats(6, 4)
FILE = "save1-rank3.safetensors"


def state_of(value, layout=TILED):
    return {"step": value, "first": np.full(3, value, np.int32), "w": hp.distribute_tensor(DATA * value, layout)}


def assert_holds(state, value):
    assert state["step"] == value and state["first"].tolist() == [value] * 3
    np.testing.assert_array_equal(to_numpy(state["w"]), DATA * value)


def in_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def replaced(name, old, new):
    return in_bytes(name, lambda data: data.replace(old, new, 1))


def renamed(file):
    return replaced("index.json", json.dumps(FILE).encode(), json.dumps(file).encode())


DAMAGE = [
    (lambda folder: (folder / FILE).unlink(), f"{FILE} is missing"),
    (lambda folder: (folder / "index.json").unlink(), "index.json.* is missing"),
    (in_bytes(FILE, lambda data: data[:-1]), f"{FILE} is damaged: it is truncated"),
    (in_bytes(FILE, lambda data: data[:20]), f"{FILE} is damaged: it is truncated"),
    (in_bytes(FILE, lambda data: b""), f"{FILE} is damaged: it is truncated"),
    (in_bytes(FILE, lambda data: data + b"\0"), f"{FILE} is damaged: it has"),
    (in_bytes(FILE, lambda data: data[:-1] + bytes([data[-1] ^ 128])), f"{FILE} is damaged: the values of 'w'"),
    (replaced(FILE, b"F32", b"I32"), f"{FILE} is damaged: it should hold 'w' as float32"),
    (replaced(FILE, b"F32", b"F64"), f"{FILE} is damaged: 'w' is float64"),
    (replaced(FILE, b"F32", b"Q32"), "holds 'w' as Q32"),
    (replaced(FILE, b"shape", b"shake"), f"{FILE} is damaged: it lacks 'shape'"),
    (in_bytes("index.json", lambda data: data[:50]), "index.json is damaged: its JSON"),
    (in_bytes("index.json", lambda data: b"[]"), "index.json is damaged: its JSON is no object"),
    (in_bytes("index.json", lambda data: b"{}"), "not the index of a checkpoint"),
    (replaced("index.json", b'"version":1', b'"version":2'), "format version 2.*Upgrade"),
    (replaced("index.json", b'["step",1]', b'["step",7]'), "index.json is damaged: it does not match its checksum"),
    (replaced("index.json", b"float32", b"object"), "unknown type object"),
    (replaced("index.json", b"[6,3,6]", b"[6,3,5]"), "chunks of 'w' do not make up"),
    (replaced("index.json", b"[6,3,6]", b"[6,4,7]"), "does not lie in"),
    (replaced("index.json", b"[6,4]", b"[6,-4]"), "no list of whole numbers"),
    *((renamed(name), "not inside its folder") for name in (f"../{FILE}", f"/{FILE}", f"..\\{FILE}", "C:x", "", 5)),
]


@pytest.mark.parametrize(("damage", "said"), DAMAGE, ids=[said for _, said in DAMAGE])
def test_damage_is_named_and_nothing_changes(damage, said, tmp_path):
    save(state_of(1), tmp_path)
    damage(tmp_path)
    state = state_of(2, GRID(("tp", "dp"), None))
    with pytest.raises(CheckpointError, match=said):
        load(state, tmp_path)
    assert_holds(state, 2)


@pytest.mark.parametrize(
    ("key", "make", "said"),
    [
        ("w", lambda: np.zeros((4, 6), np.float32), r"'w' has the shape \(4, 6\) here, but was saved with \(6, 4\)"),
        ("w", lambda: np.zeros((6, 4), np.int32), "'w' is int32 here, but was saved as float32"),
        ("w", lambda: np.broadcast_to(np.float32(0), (6, 4)), "'w' is read-only"),
        ("w", lambda: torch.empty(6, 4, device="meta"), "'w' is on the meta device"),
        ("step", lambda: np.zeros(()), "'step' is a tensor here"),
        ("other", lambda: np.zeros(2), "lacks 'other'"),
    ],
)
def test_a_state_that_does_not_fit_is_named_and_nothing_changes(key, make, said, tmp_path):
    save(state_of(1), tmp_path)
    state = state_of(2)
    with pytest.raises(CheckpointError, match=said):
        load({**state, key: make()}, tmp_path)
    assert_holds(state, 2)


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"schedule": {"f": len}}, r"'schedule\.f' is a builtin_function_or_method, and nothing is pickled"),
        ({(1, 2): 3}, "a key of"),
        ({"a": {"b": 1}, "a.b": 2}, r"'a\.b' is taken"),
        ({"words": np.array(["a"])}, "which safetensors lacks"),
        (DATA, "Put it in a dict"),
    ],
)
def test_what_cannot_be_saved_is_named(state, said, tmp_path):
    with pytest.raises(CheckpointError, match=said):
        save(state, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_bfloat16_needs_a_framework_that_has_it(tmp_path, monkeypatch):
    save({"w": torch.ones(2).bfloat16()}, tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(CheckpointError, match="bfloat16, which NumPy lacks"):
        load({"w": None}, tmp_path)


def test_a_save_touches_only_its_own_files(tmp_path):
    (tmp_path / "index.json").write_text('{"pages": []}')
    with pytest.raises(CheckpointError, match="belongs to something else"):
        save(state_of(1), tmp_path)
    (tmp_path / "index.json").rename(tmp_path / "model.safetensors")
    for value in (1, 2):
        save(state_of(value, GRID("dp", None) if value == 2 else GRID("dp", "tp")), tmp_path)
    assert {path.name[:5] for path in tmp_path.iterdir()} == {"index", "model", "save2"}
    assert_holds(load(state_of(0), tmp_path), 2)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_disk_that_fills_at_any_point_leaves_one_whole_checkpoint(call, tmp_path, monkeypatch):
    real, failures = getattr(os, call), 0
    for allowed in range(11):
        folder, calls = tmp_path / str(allowed), iter(range(100))
        save(state_of(1), folder)
        before = sorted(folder.iterdir())

        def filling(*args, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, filling)
            try:
                save(state_of(2), folder)
                expected = 2
            except CheckpointError as error:
                assert "No space left" in str(error) and sorted(folder.iterdir()) == before
                expected, failures = 1, failures + 1
        assert_holds(load(state_of(0), folder), expected)
    assert 5 <= failures < 11
