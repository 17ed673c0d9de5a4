import json

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import torch

TWO = hp.Layout((2,), ("tp",))


@pytest.fixture
def traced():
    x = hp.distribute_tensor(np.ones((32, 16)), TWO(None, None).with_partial("tp"))
    with hp.trace() as traced, pytest.warns(hp.FallbackWarning):
        np.polyder(np.exp(x)[0])
    return traced


def test_the_table_explains_each_collective_and_marks_fallbacks(traced):
    header, _, reduce, fallback, summary = str(traced).splitlines()
    assert header.split() == ["collective", "bytes", "axes", "op", "line", "module", "reason"]
    assert reduce.split()[:5] == ["all_reduce", "8.0", "KiB", "tp", "exp"]
    assert "test_trace.py:" in reduce
    assert "exp needs float64[32, 16] settled, but it is a pending sum over tp" in reduce
    assert fallback.split()[:3] == ["!!", "FALLBACK", "polyder"]
    assert summary == "collectives: 1, received: 8.0 KiB, FALLBACKS: 1"
    assert "FALLBACK" in traced._repr_html_()
    assert str(hp.trace()) == "collectives: 0, received: 0 B"


def test_exports(traced, tmp_path):
    traced.to_json(tmp_path / "trace.json")
    content = json.loads((tmp_path / "trace.json").read_text())
    assert (content["bytes"], content["fallbacks"]) == (8192, ["polyder"])
    assert [(each["kind"], each["axes"]) for each in content["collectives"]] == [("all_reduce", ["tp"])]
    events = json.loads(traced.to_chrome_trace())["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [
        ("all_reduce for exp", "X"),
        ("fallback for polyder", "X"),
    ]
    assert events[0]["ts"] <= events[1]["ts"]


def test_traces_nest_and_stop():
    x = hp.distribute_tensor(np.ones(4), TWO("tp"))
    with hp.trace() as outer:
        x.full_tensor()
        with hp.trace() as inner:
            x.full_tensor()
    x.full_tensor()
    assert (outer.bytes, inner.bytes) == (64, 32)


def test_a_backward_collective_names_the_line_and_layer_of_its_forward_op():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Sequential(torch.nn.Tanh()))
    hp.shard_module(model, TWO, {"0": hp.RowParallel("tp")})
    split = hp.distribute_tensor(torch.ones(2), TWO("tp"))  # so that the ranks' terms differ
    scale = hp.distribute_tensor(torch.ones((), requires_grad=True), TWO())
    with hp.trace() as traced:
        loss = (model(torch.ones(3, 4)) * (split * scale)).sum()
        loss.backward()
    forward, backward, gradients = traced.collectives
    assert (forward.module, forward.op, forward.where.rpartition(":")[0]) == ("1.0", "tanh", __file__)
    assert (backward.module, backward.op, backward.where) == ("1.0", "tanh", forward.where)
    assert backward.reason == f"backward of: {forward.reason}"
    assert (gradients.module, gradients.op) == ("", "backward")
