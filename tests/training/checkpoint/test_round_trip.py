"""What is saved in one layout and framework comes back in any other, bit for bit."""

import collections
import cProfile
import itertools
import json
import math
import pstats
import types
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hyper_parallel as hp
from hyper_parallel.base.dtypes import dtype_named
from hyper_parallel.training.checkpoint import CheckpointError, boxes, load, save
from tests.support.frameworks import FRAMEWORKS, Tensors, floats, ms, nn, to_numpy, torch

GRID = hp.Layout((2, 2), ("dp", "tp"))
LINE = hp.Layout((5,), ("x",), rank_list=(4, 2, 0, 1, 3))
LAYOUTS = [
    None,
    GRID(None, None),
    GRID("dp", "tp"),
    GRID(("tp", "dp"), None),
    GRID(None, hp.Blocked("tp", groups=3)),
    GRID(hp.Blocked("dp", groups=2), hp.Blocked("tp", groups=2, unit=2)),
    GRID("tp", None).with_partial("dp"),
    LINE("x", None),  # 2, 2, 2, 0, 0
    LINE(None, hp.Blocked("x", sizes=(1, 0, 7, 3, 1))),
]
DATA = floats(6, 12)


def placed(fw, data, layout):
    return fw(data) if layout is None else fw.distribute(data, layout)


def stored_elements(folder):
    return sum(array.size for file in Path(folder).glob("*.safetensors") for array in load_file(file).values())


@pytest.mark.parametrize("source", LAYOUTS, ids=str)
def test_any_layout_loads_into_any_other(source, tmp_path):
    fw = Tensors("numpy")
    save({"w": placed(fw, DATA, source)}, tmp_path)
    assert stored_elements(tmp_path) == DATA.size
    for layout in LAYOUTS:
        target = placed(fw, np.ones_like(DATA), layout)
        with hp.trace() as trace:
            assert load({"w": target}, tmp_path)["w"] is target
        assert not trace.collectives
        np.testing.assert_array_equal(to_numpy(target), DATA)


@pytest.mark.parametrize(("saver", "loader"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_every_type_crosses_frameworks(saver, loader, tmp_path):
    names = ["bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128"]
    data = {
        name: (np.arange(15).reshape(5, 3) % 4 * (1 + 1j if "complex" in name else 1)).astype(name) for name in names
    }
    data["float32"][0] = [-0.0, np.nan, -np.inf]
    save({name: Tensors(saver).distribute(value, GRID("tp", "dp")) for name, value in data.items()}, tmp_path)
    state = {name: Tensors(loader).distribute(np.ones_like(value), LINE(None, "x")) for name, value in data.items()}
    load(state, tmp_path)
    assert {name: to_numpy(x).tobytes() for name, x in state.items()} == {n: x.tobytes() for n, x in data.items()}


def test_float_types_convert(fw, tmp_path):
    values = np.array([1.5, -0.25, 384.0], np.float32)
    half = torch.tensor(values).bfloat16()
    save({"a": half, "b": half[0].clone(), "c": values}, tmp_path)
    c = fw([0.0] * 3, np.float32) if fw.name != "numpy" else fw([0.0] * 3, np.float16)
    c = c if fw.name == "numpy" else fw.xp.cast(c, dtype_named("bfloat16"))
    state = load({"a": fw.distribute([0.0] * 3, LINE("x"), np.float32), "b": fw(0.0), "c": c}, tmp_path)
    np.testing.assert_array_equal(to_numpy(state["a"]), values)
    assert to_numpy(state["b"]) == 1.5
    np.testing.assert_array_equal(to_numpy(fw.xp.cast(c, dtype_named("float32"))), values)


def test_scalars_empty_strided_and_big_endian_tensors(tmp_path):
    state = {"0-d": np.array(3.0), "empty": np.zeros((0, 4)), "strided": DATA.T[::2], "big": DATA.astype(">f4")}
    save({**state, "dist": hp.distribute_tensor(np.array(7), GRID())}, tmp_path)
    loaded = load({}, tmp_path)
    assert loaded.pop("dist") == 7
    for name, value in state.items():
        np.testing.assert_array_equal(loaded[name], value)


def test_plain_values_keep_their_types(tmp_path):
    values = {"step": 2**70, "lr": 0.1, "best": -math.inf, "on": True, "name": "é", "none": None, "z": 1j, "raw": b"\0"}
    nested = {"betas": (0.9, (1, 2)), "losses": [1.0, 2.0, 3.0], "by number": {1: "a", "b": {}}, "f": np.float32(0.5)}
    save({**values, **nested}, tmp_path)
    json.loads((tmp_path / "index.json").read_text(), parse_constant=pytest.fail)
    by_number = collections.OrderedDict()
    state = {**dict.fromkeys(values, 0), "betas": (), "losses": [9.0], "by number": by_number, "f": None}
    assert load(state, tmp_path) is state
    assert state == {**values, **nested} and state["by number"] is by_number
    assert [type(state[name]) for name in values] == [type(value) for value in values.values()]


def test_containers_of_tensors_are_filled(tmp_path):
    Pair = collections.namedtuple("Pair", "tensor number")
    save({"pair": Pair(DATA, 1), "list": [DATA + 1, 2], "tuple": (DATA + 2, 3), "map": {"n": 4}}, tmp_path)
    a, b, c = np.zeros((3, *DATA.shape), DATA.dtype)
    state = {"pair": Pair(a, 0), "list": [b, 0], "tuple": (c, 0), "map": types.MappingProxyType({"n": 0})}
    load(state, tmp_path)
    assert (state["pair"].number, state["list"][1], state["tuple"][1], state["map"]) == (1, 2, 3, {"n": 4})
    np.testing.assert_array_equal([a, b, c], [DATA, DATA + 1, DATA + 2])


def test_replicas_share_the_writing(tmp_path):
    save({str(i): hp.distribute_tensor(DATA + i, GRID(None, None)) for i in range(8)}, tmp_path)
    assert [len(load_file(file)) for file in tmp_path.glob("*.safetensors")] == [2] * 4


def test_tied_tensors_are_stored_once_but_other_views_are_not_taken_for_ties(fw, tmp_path):
    tied, flat = fw.distribute(DATA, LINE("x", None)), fw(np.arange(8.0))
    first, second = fw.xp.read(flat, (slice(0, 4),)), fw.xp.read(flat, (slice(2, 6),))
    save({"a": tied, "b": tied, "c": first, "d": second, "e": fw.xp.read(flat, (slice(0, 4),))}, tmp_path)
    assert stored_elements(tmp_path) == DATA.size + 8
    loaded = load({}, tmp_path)
    assert type(loaded["c"]) is type(fw(0.0))
    np.testing.assert_array_equal(to_numpy(loaded["b"]), DATA)
    assert [to_numpy(loaded[name]).tolist() for name in "cde"] == [[0, 1, 2, 3], [2, 3, 4, 5], [0, 1, 2, 3]]


def test_unread_and_missing_keys_raise_unless_allowed(tmp_path):
    save({"model": {"fc.weight": DATA, "fc.bias": DATA[0]}, "step": 3}, tmp_path)
    weight = np.zeros_like(DATA)
    with pytest.raises(CheckpointError, match=r"no place for 'model\.fc\.bias', 'step'"):
        load({"model": {"fc.weight": weight}}, tmp_path)
    with pytest.raises(CheckpointError, match=r"no place for 'step'"):
        load({"model": {"fc.weight": weight}}, tmp_path, allow_unread=["*.bias"])
    with pytest.raises(CheckpointError, match=r"lacks 'fc\.weight'\. It has 'model\.fc\.weight'"):
        load({"fc.weight": weight}, tmp_path, allow_unread=True)
    with pytest.raises(CheckpointError, match="rename gives both"):
        load({"w": weight}, tmp_path, rename=lambda name: "w")
    assert not weight.any()
    assert load({"step": 0, "new": 5}, tmp_path, allow_unread="model", allow_missing=True) == {"step": 3, "new": 5}
    load({"fc": {"weight": weight}}, tmp_path, allow_unread=True, rename=lambda name: name.removeprefix("model."))
    np.testing.assert_array_equal(weight, DATA)


def test_a_mindspore_cell_and_its_optimizer_load_in_place(tmp_path):
    def made(seed):
        cell = nn.Dense(12, 6, weight_init=ms.Tensor(floats(6, 12, seed=seed)), bias_init="zeros")
        return cell, nn.Momentum(cell.trainable_params(), 0.1, 0.9)

    cell, optimizer = made(0)
    optimizer.moments[0].set_data(ms.Tensor(DATA * 2))
    save({"model": cell, "optimizer": optimizer}, tmp_path)
    cell, optimizer = made(1)
    load({"model": cell, "optimizer": optimizer}, tmp_path)
    np.testing.assert_array_equal(cell.weight.asnumpy(), DATA)
    np.testing.assert_array_equal(optimizer.moments[0].asnumpy(), DATA * 2)


def test_checksums_of_parts_add_up_and_see_any_change():
    values = np.random.default_rng(0).random((700, 300))
    whole = boxes.checksum(values, [range(700), range(300)])
    odd, even = np.arange(1, 300, 2), np.arange(0, 300, 2)
    assert sum(boxes.checksum(values[:, part], [range(700), part]) for part in (odd, even)) % 2**64 == whole
    for changed in (-values, values[::-1], np.roll(values, 1, 1)):
        assert boxes.checksum(changed, [range(700), range(300)]) != whole


def test_the_checksum_is_the_documented_one():
    def weight(dim, index):
        z = (index + 1 + dim * 2**48) * 0x9E3779B97F4A7C15 % 2**64
        return (z ^ z >> 32) * 0x9E3779B97F4A7C15 % 2**64 | 1

    values = np.array([[1.5, -2.0]])
    words = values.view("<u4").reshape(2, 2).tolist()
    terms = [words[j][k] * weight(0, 3) * weight(1, 5 + j) * weight(2, k) for j in range(2) for k in range(2)]
    assert boxes.checksum(values, [range(3, 4), range(5, 7)]) == sum(terms) % 2**64


def test_a_version_1_checkpoint_still_loads(fw):
    weight = fw.distribute(np.zeros((5, 6), np.float32), LINE(None, "x"))
    state = load(
        {"model": {"weight": weight, "tied": None}, "step": 0, "betas": None}, Path(__file__).parent / "version1"
    )
    np.testing.assert_array_equal(to_numpy(weight), np.arange(30).reshape(5, 6))
    np.testing.assert_array_equal(state["model"]["tied"], np.arange(30).reshape(5, 6))
    assert (state["step"], state["betas"]) == (10, (0.9, math.inf))


def test_the_safetensors_package_reads_the_values_of_every_type(tmp_path):
    from safetensors.torch import load_file as load_torch_file

    names = ("bool", "uint8", "int16", "int64", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64")
    wholes = {name: torch.arange(15.0).reshape(5, 3).to(getattr(torch, name)) for name in names}
    rows = hp.Layout((2,), ("x",))("x", None)
    save({name: hp.distribute_tensor(whole, rows) for name, whole in wholes.items()}, tmp_path)
    files = [load_torch_file(file) for file in sorted(tmp_path.glob("*.safetensors"))]
    for name, whole in wholes.items():
        assert [(file[name].dtype, file[name].tolist()) for file in files] == [
            (whole.dtype, part.tolist()) for part in whole.chunk(2)
        ]


def test_a_random_state_loads_in_a_job_that_has_imported_more_frameworks(tmp_path):
    hp.manual_seed(1)
    saved = hp.get_rng_state()["numpy"]
    save({"random": {"numpy": saved}}, tmp_path)
    hp.manual_seed(2)
    loaded = load({"random": hp.get_rng_state()}, tmp_path)["random"]
    np.testing.assert_equal(loaded, {**hp.get_rng_state(), "numpy": saved})
    with pytest.raises(CheckpointError, match=r"lacks 'random\.torch'"):
        load({"random": {"numpy": saved, "torch": np.zeros(3)}}, tmp_path)


def test_only_the_same_view_of_one_memory_is_a_tie(tmp_path):
    x = torch.complex(*torch.arange(8.0).reshape(2, 2, 2))
    state = {"x": x, "same": x.detach(), "transposed": x.T, "conjugate": x.conj(), "first": x[0], "second": x[1]}
    save(state, tmp_path)
    loaded = load({}, tmp_path)
    assert all(torch.equal(loaded[name], value) for name, value in state.items())
    assert '["same",{"tensor":"x"}]' in (tmp_path / "index.json").read_text()


def test_a_model_with_its_own_way_to_load_is_asked(tmp_path):
    class Counting(torch.nn.Module):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    counting, hooked, seen = torch.nn.Sequential(Counting()), torch.nn.Linear(2, 2), []
    hooked.register_load_state_dict_post_hook(lambda *_: seen.append("hook"))
    counting[0].count = 5
    save({"counting": counting, "hooked": hooked}, tmp_path)
    counting[0].count = 0
    load({"counting": counting, "hooked": hooked}, tmp_path)
    assert counting[0].count == 5 and seen == ["hook"]


def test_ten_times_the_layers_take_ten_times_the_calls(tmp_path):
    def calls(layers):
        model = torch.nn.ModuleList(torch.nn.Linear(2, 2, bias=False) for _ in range(layers))
        model.weights = list(model.parameters())
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        saved = {**optimizer.state_dict(), "state": {i: {"momentum_buffer": torch.ones(2, 2)} for i in range(layers)}}
        steps = [
            lambda: hp.shard_module(model, hp.Layout((1,), ("tp",)), {"*.weight": ("tp", None)}),
            lambda: save({"model": model, "optimizer": saved}, tmp_path / str(layers)),
            lambda: load({"model": model, "optimizer": optimizer.state_dict()}, tmp_path / str(layers)),
        ]
        counts = []
        for step in steps:
            with cProfile.Profile() as profile:
                step()
            counts.append(pstats.Stats(profile).total_calls)
        assert all(weight is layer.weight for weight, layer in zip(model.weights, model))
        return np.array(counts)

    calls(1)
    assert (calls(200) < 10.2 * calls(20)).all()
