"""Muon and Adafactor, against the same on one device."""

import importlib
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.tensor.moves import owners
from tests.support.frameworks import floats, to_numpy, torch
from tests.support.processes import Ranks

# Tall and wide, uneven, with empty shards, fused, replicated, and plain.
MATRICES = [
    ((21, 10), ("dp", "tp")),
    ((10, 33), (None, "tp")),
    ((1, 40), (("tp", "dp"), None)),
    ((24, 9), (hp.Blocked("tp", groups=3), None)),
    ((17, 17), (None, None)),
    ((17, 17), ("dp", None)),
    ((6, 5), None),
]


def grid():
    return hp.Layout.from_device_mesh(hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")))


def trained(make, cases, on=None, dtype="float32"):
    """The optimizer after two steps, and the trace of each."""

    def tensor(shape, seed):
        return torch.tensor(floats(*shape, seed=seed)).to(getattr(torch, dtype))

    parameters = [torch.nn.Parameter(tensor(shape, 0)) for shape, _ in cases]
    parameters = [hp.distribute_tensor(x, on(*dims)) if on and dims else x for x, (_, dims) in zip(parameters, cases)]
    optimizer, traces = make(parameters), [hp.trace(), hp.trace()]
    for seed, trace in enumerate(traces, 1):
        for parameter in parameters:
            parameter.grad = tensor(parameter.shape, seed)
        with trace:
            optimizer.step()
    return optimizer, traces


def assert_same(found, wanted, tolerance):
    for ours, theirs in zip(found.param_groups[0]["params"], wanted.param_groups[0]["params"], strict=True):
        assert found.state[ours].keys() == wanted.state[theirs].keys() and type(found.state[ours]) is dict
        for a, b in [(ours, theirs), *zip(found.state[ours].values(), wanted.state[theirs].values())]:
            np.testing.assert_allclose(*(to_numpy(torch.as_tensor(x).float()) for x in (a, b)), tolerance, tolerance)


def muon_on_owners(dtype="float32", **options):
    def make(parameters):
        return torch.optim.Muon(parameters, **{"lr": 0.1, **options})

    found, traces = trained(make, MATRICES, grid(), dtype)
    assert_same(found, trained(make, MATRICES, dtype=dtype)[0], 0 if dtype == "float32" else 1e-2)
    assert [record.kind for record in traces[0].collectives] == ["all_to_all"] * 2


test_muon_gives_one_devices_bits_in_two_exchanges = Ranks(4, "mpiexec").everywhere(muon_on_owners)


def test_muon_with_other_options():
    muon_on_owners(nesterov=False, adjust_lr_fn="match_rms_adamw", ns_steps=3, lr=torch.tensor([0.05]))
    muon_on_owners("bfloat16")


def test_muon_repeats_what_pytorch_does_to_a_bfloat16_buffer():
    cases = [((4, 6), ("dp", None))]
    runs = [trained(lambda p: torch.optim.Muon(p, nesterov=False), cases, on, "bfloat16")[0] for on in (grid(), None)]
    assert_same(*runs, 1e-2)


def test_muon_spreads_the_work_and_bounds_what_a_rank_holds(monkeypatch):
    monkeypatch.setattr(owners, "ROUND_BYTES", 2 * 8 * 8 * 2)
    cases = [((8, 8), ("dp", "tp"))] * 16
    found, traces = trained(torch.optim.Muon, cases, grid())
    assert_same(found, trained(torch.optim.Muon, cases)[0], 0)
    assert [record.bytes for record in traces[0].collectives] == [8 * 48 * 2] * 4  # an owner lacks 3 quarters
    rounds = owners._rounds(found.param_groups[0]["params"][:6], [1, 9, 1, 3, 3, 3])
    assert next(rounds) == {1: 0, 3: 1, 4: 2, 5: 3}


ADAFACTORS = {
    "torch": lambda p: torch.optim.Adafactor(p, 0.1, weight_decay=0.1),
    "foreach": lambda p: torch.optim.Adafactor(p, 0.1, foreach=True),
    "transformers": lambda p: importlib.import_module("transformers.optimization").Adafactor(
        p, beta1=0.9, weight_decay=0.1
    ),
}


@pytest.mark.parametrize("make", ADAFACTORS.values(), ids=ADAFACTORS)
def test_adafactor_moves_only_its_statistics(make):
    cases = [*MATRICES, ((3, 5, 4), ("dp", None, "tp")), ((7,), ("tp",))]
    assert_same(trained(make, cases, grid())[0], trained(make, cases)[0], 1e-5)
    for dims in [("dp", "tp"), (("dp", "tp"), None)]:
        for trace in trained(make, [((300, 2100), dims)], grid())[1]:
            assert trace.bytes < 4 * 6 * (300 + 2100)


def test_adafactor_resumes_on_another_mesh(tmp_path):
    make, cases = ADAFACTORS["torch"], [((30, 21), ("dp", "tp"))]
    first = trained(make, cases, grid())[0]
    hp.save({"optimizer": first}, tmp_path)
    second = trained(make, [((30, 21), (None, "x"))], hp.Layout((3,), ("x",)))[0]
    hp.load({"optimizer": second}, tmp_path)
    first.step()
    with hp.trace() as trace:
        second.step()
    assert_same(second, first, 1e-5)
    assert trace.bytes < 4 * 30 * 21


def test_a_step_that_raises_leaves_a_state_that_can_be_stored():
    optimizer = trained(ADAFACTORS["torch"], MATRICES[:1], grid())[0]
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert type(pickle.loads(pickle.dumps(optimizer.state_dict()))["state"][0]) is dict
