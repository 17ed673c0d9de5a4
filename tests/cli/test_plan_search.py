"""``hyper-parallel plan`` as it searches."""

import json
import re

import pytest

import hyper_parallel as hp
from hyper_parallel.cli.arguments import parse_size
from hyper_parallel.cli.main import main
from hyper_parallel.search import find
from hyper_parallel.search.survey import Survey
from tests.search.models import SLOW, mlp

GPT2 = {"model_type": "gpt2", "vocab_size": 500, "n_embd": 64, "n_layer": 1, "n_head": 4, "n_positions": 32}


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(find, "_CALLS_TO_TRY", 0)
    (tmp_path / "<b>").mkdir()
    (tmp_path / "<b>" / "config.json").write_text(json.dumps(GPT2))
    SLOW.to_json("machine.json")
    return lambda flags: (main(["plan", "<b>", "--machine", "machine.json", *flags.split()]), *capsys.readouterr())


def test_the_winner_is_printed_plotted_written_and_can_be_priced_again(plan, tmp_path):
    (tmp_path / "plan.json").write_text("edited by hand")
    status, out, progress = plan("--devices 2 --memory 1 GiB --html page.html")
    found = hp.FoundPlan.load("plan-2.json")
    assert status == 0 and found.plan and (tmp_path / "plan.json").read_text() == "edited by hand"
    assert "a training step on 2 x 32 tokens" in out and all(pattern in out for pattern in found.plan)
    assert "dp=2: about" in progress and "plan-2.json" in progress
    page = (tmp_path / "page.html").read_text()
    assert "<circle" in page and "&lt;b&gt;" in page and "<b>" not in page
    [report] = json.loads(plan("--plan plan-2.json --json")[1])
    assert f"{report['step_seconds']:.3g} s a step" in out


def test_a_given_mesh_is_searched_with_a_limit(plan):
    status, out, _ = plan("--mesh rows=2 --memory 1g --batch 10 --micro-batches 5 --json -o mine.json")
    [found] = json.loads(out)
    assert (status, found["mesh"], found["micro_batches"]) == (0, {"rows": 2}, 5)
    assert found["report"]["memory"]["peak"] < 2**30 and hp.FoundPlan.load("mine.json").micro_batches == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 4 --memory 80", "Cannot read the size '80'"),
        ("--devices 4 --recompute", "--recompute is for the usual plan"),
        ("--devices 99999999", "the limit is 65536"),
        ("--devices 2 --micro-batches 3", "has no 3 micro-batches"),
        ("--devices 2 -o <b>", "it is a folder"),
        ("--mesh dp=2 -o plan.json", "--output is for a search"),
        ("--plan plan.json --memory 1g", "--memory does not go with --plan"),
        ("--plan machine.json", "holds no plan"),
    ],
)
def test_what_does_not_go_together_is_named(plan, flags, message):
    status, _, error = plan(flags)
    assert status == 1 and message in error


def surveyed(ranks, limit, batch=16, machine=SLOW):
    def loss(model, parts):
        return mlp(-(-batch // parts) * 50)[1](model)

    told = []
    survey = Survey(mlp()[0], loss, batch, machine, limit, told.append)
    survey.run(ranks, None)
    return survey, "\n".join(told)


def test_micro_batches_are_tried_only_while_memory_is_short(monkeypatch):
    monkeypatch.setattr(find, "_CALLS_TO_TRY", 0)
    roomy, told = surveyed(4, 1e9)
    assert roomy.best[0].mesh == {"dp": 2, "tp": 2} and "dp=2,tp=2, 4 micro" not in told
    assert all(point.peak < roomy.best[0].report.memory.peak for point in roomy.leaner())
    tight, told = surveyed(2, 80_000, machine=hp.Machine({"dp": 1e3}, flops=1e8))
    assert "dp=2: nothing fits" in told and "pp=2, 16 micro-batches" in told
    assert tight.best[0].micro_batches > 1 and all(each.report.memory.peak <= 80_000 for each in tight.best)
    with pytest.raises(hp.LayoutError, match="The least that would do") as caught:
        surveyed(2, 100, 2)
    assert surveyed(2, int(re.search(r"(\d+) bytes", str(caught.value))[1]), 2)[0].best


def test_abridged_micro_batches_cost_what_all_of_them_do():
    mesh, found = hp.DeviceMesh((2,), ("x",)), hp.FoundPlan({"x": 2}, {":input": ("x", None)}, ("x",))
    reports = []
    for found.micro_batches in (2, 3, 7):
        reports.append(find.Subject(*mlp()).dry_run(found, mesh, SLOW))
    for figure in ("bytes", "flops", "step_seconds"):
        two, three, seven = (getattr(report, figure) for report in reports)
        assert seven == pytest.approx(three + 4 * (three - two), rel=1e-3) and three > two


@pytest.mark.parametrize(
    ("text", "size"),
    [("80GB", 80e9), (" 80 GiB", 80 * 2**30), ("80g", 80 * 2**30), ("80Gi", 80 * 2**30), ("79.5 gb", 79.5e9),
     ("8e10", 8e10), ("512MiB", 2**29), ("1T", 2**40), ("20000 bytes", 2e4)],
)  # fmt: skip
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "80", "0GB", "-1GB", "80,5GB", "80 GBs", "1e999g", "lots"])
def test_sizes_that_could_mean_anything_are_refused(text):
    with pytest.raises(ValueError, match="Cannot read the size"):
        parse_size(text)
