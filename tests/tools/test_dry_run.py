import html.parser
import json

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.launch.world import current_transport
from tests.support.frameworks import ms, nn, torch

MESH = {"dp": 2, "tp": 3}


def mlp(mesh, width=10, hidden=17):
    layers = torch.nn.Linear(width, hidden), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(hidden, width)
    model = hp.shard_module(
        torch.nn.Sequential(*layers), mesh, {"0": hp.ColumnParallel("tp"), "3": hp.RowParallel("tp")}
    )
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, batch=5):
    x = hp.randn((batch, model[0].in_features), layout_of(model[0].weight)("dp", None), framework="torch")
    model(x).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def layout_of(x):
    return hp.Layout.from_device_mesh(x.device_mesh)


def matrix(fw):
    return lambda mesh: fw.distribute(np.ones((5, 7), np.float32), hp.Layout.from_device_mesh(mesh)("dp", "tp"))


def moves(x):
    layout = layout_of(x)
    x.redistribute(layout("tp", "dp"))
    x.redistribute(layout(None, "tp"))
    x.sum(0).redistribute(layout(("tp", "dp")))
    x.sum(1).redistribute(layout("dp"))


def traced(build, step, mesh):
    built = build(mesh)
    with hp.trace() as trace:
        step(*built) if isinstance(built, tuple) else step(built)
    return trace


def test_a_training_step_has_the_collectives_of_a_real_one():
    report = hp.dry_run(mlp, train, MESH)
    real = traced(mlp, train, report.mesh)
    assert report.collectives == real.collectives
    assert report.bytes == real.bytes == sum(report.bytes_by_axis.values()) > 0


def test_each_framework_has_the_collectives_of_a_real_run_and_the_ranks_bytes_add_up(fw):
    reports = [hp.dry_run(matrix(fw), moves, MESH, rank=rank, framework=fw.name) for rank in range(6)]
    real = traced(matrix(fw), moves, reports[0].mesh).collectives
    assert {record.kind for record in real} >= {"all_to_all", "all_gather", "reduce_scatter", "all_reduce"}
    assert all(report.collectives == real for report in reports)
    assert np.sum([report.received for report in reports], 0).tolist() == [record.bytes for record in real]
    assert [report.memory.parameters for report in reports] == [36, 36, 12, 24, 24, 8]
    assert (reports[0].memory.peak is None) == ("not measured" in str(reports[0])) == (fw.name == "numpy")


def test_a_mindspore_training_step():
    def build(mesh):
        model = nn.SequentialCell(nn.Dense(4, 6), nn.ReLU(), nn.Dense(6, 4))
        hp.shard_module(model, mesh, {"0": hp.ColumnParallel("tp"), "2": hp.RowParallel("tp")})
        return model, nn.Adam(model.trainable_params())

    def step(model, optimizer):
        x = hp.ones((4, 4), layout_of(model[0].weight)("dp", None), dtype=ms.float32)
        optimizer(hp.value_and_grad(lambda: model(x).mean(), model.trainable_params())()[1])

    report = hp.dry_run(build, step, MESH, framework="mindspore")
    assert report.collectives == traced(build, step, report.mesh).collectives != []
    assert report.memory.parameters == 4 * (8 + 2 + 8 + 4)
    assert 0 <= report.memory.optimizer - 2 * report.memory.parameters < 64  # two moments, and a few scalars


def test_terabytes_on_more_ranks_than_a_simulation_takes():
    width, hidden = 2**18, 2**22
    report = hp.dry_run(lambda mesh: mlp(mesh, width, hidden), lambda *built: train(*built, 256), {"dp": 256, "tp": 8})
    held = 4 * ((2 * width + 1) * hidden // 8 + width)
    memory = report.memory
    assert (memory.parameters, memory.gradients, memory.optimizer) == (held, held, 2 * held + 4 * 4)
    assert 4 * hidden // 8 < memory.activations < 10 * 4 * hidden // 8
    assert memory.peak > 4 * held
    assert report.received_by_axis["dp"] == pytest.approx(2 * held * 255 / 256, rel=1e-4)


def test_a_model_may_start_on_the_meta_device():
    def build(mesh):
        with torch.device("meta"):
            model = torch.nn.Sequential(torch.nn.Linear(10, 17))
        hp.shard_module(model, mesh, {"0": hp.ColumnParallel("tp")})
        return model, torch.optim.SGD(model.parameters(), momentum=0.9)

    memory = hp.dry_run(build, train, MESH).memory
    assert (memory.parameters, memory.optimizer) == (4 * 6 * 11, 4 * 6 * 11)


def test_time_is_this_ranks_bytes_over_the_slowest_axis():
    def step(mesh):
        layout = hp.Layout.from_device_mesh(mesh)
        for axes in ("dp", "tp", ("dp", "tp")):
            hp.zeros(60, layout(axes)).full_tensor()

    def run(bandwidth):
        return hp.dry_run(lambda mesh: mesh, step, MESH, bandwidth=bandwidth, framework="numpy")

    report = run({"dp": 10, "tp": 100})
    assert report.received_by_axis == {"dp": 120, "tp": 160, "dp+tp": 200}
    assert report.seconds_by_axis == {"dp": 12, "tp": 1.6, "dp+tp": 20}
    assert "33.60 s" in str(report)
    assert (run(48).seconds, run(None).seconds) == (10, None)


def test_notes_name_fallbacks_and_sizes_that_are_guessed():
    def step(x):
        np.nonzero(x)
        np.linalg.qr(x)

    def build(mesh):
        return hp.ones((4, 3), hp.Layout.from_device_mesh(mesh)("dp", None))

    with pytest.warns(hp.FallbackWarning):
        report = hp.dry_run(build, step, hp.DeviceMesh((2,), ("dp",), [5, 3], "cuda"), framework="numpy")
    assert report.rank == 5
    assert "qr has no rule" in str(report)
    assert "The size of nonzero depends on each rank's data" in str(report)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_every_form(tmp_path):
    axis, layer = "<i>[red]", "<img src=x>&amp;[/b]"

    def build(mesh):
        model = torch.nn.Sequential()
        model.add_module(layer, torch.nn.LayerNorm(4))
        return hp.shard_module(model, mesh, {}), hp.ones((2, 4), mesh, [hp.Partial()], framework="torch")

    report = hp.dry_run(build, lambda model, x: model(x), {axis: 2}, bandwidth=1e9)
    report.to_html(tmp_path / "report.html")
    for page in Page((tmp_path / "report.html").read_text()), Page(report._repr_html_()):
        assert axis in page.text and layer in page.text
        assert not page.tags & {"i", "img", "script", "link"}
    assert axis in str(report) and layer in str(report)
    saved = json.loads(report.to_json())
    assert (saved["mesh"], saved["bytes"], saved["collectives"][0]["module"]) == ({axis: 2}, report.bytes, layer)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"build": None}, TypeError, "a function that builds the model"),
        ({"mesh": (2, 3)}, TypeError, "Expected a mesh"),
        ({"rank": 6}, hp.LayoutError, "Rank 6 is not in"),
        ({"framework": "jax"}, ValueError, "Unknown framework"),
        ({"bandwidth": {"dp": 1e9}}, ValueError, r"also needs one for \['tp'\]"),
        ({"bandwidth": 0}, ValueError, "positive number"),
        ({"build": lambda mesh: hp.ones(3, mesh)}, TypeError, "Pass framework='numpy'"),
        ({"build": lambda mesh: hp.init_device_mesh("cpu", (4,))}, hp.LayoutError, "does not fit this dry run"),
    ],
)
def test_bad_arguments(change, error, message):
    before = current_transport()
    with pytest.raises(error, match=message):
        hp.dry_run(**{"build": mlp, "step": train, "mesh": MESH, **change})
    assert current_transport() is before
