"""The work and the time that dry runs report, against formulas."""

import dataclasses
import json
import xml.etree.ElementTree as ET

import pytest

import hyper_parallel as hp
from hyper_parallel.base.ledger import Work
from hyper_parallel.tools.dry_run import counted_work
from hyper_parallel.training.pipeline import step as scheduling
from tests.support.frameworks import F, mint, ms, nn, ops, torch
from tests.support.sweeps import EXHAUSTIVE

WIDTH, ROWS = 2048, 4096
PRODUCT, WEIGHT = 2 * ROWS * WIDTH**2, 4 * WIDTH**2
# A product takes one second, and nothing else takes any time.
IDEAL = hp.Machine(1e30, 0, PRODUCT, 1e30, 0, 0, 0, overlap=1, asynchronous=False)


def empty(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def training(function):
    return lambda: function().sum().backward()


def attention(**options):
    return F.scaled_dot_product_attention(empty(2, 4, 99, 16), empty(2, 2, 99, 16), empty(2, 2, 99, 16), **options)


def grouped():
    ends = torch.tensor([8, 24, 64], dtype=torch.int32)
    product = torch._grouped_mm(empty(64, 32, dtype=torch.bfloat16), empty(3, 32, 48, dtype=torch.bfloat16), ends)
    return product * 2


TORCH_FLOPS = {
    "linear": (lambda: F.linear(empty(5, 70, 30), empty(40, 30), empty(40)), 2 * 5 * 70 * 30 * 40, 3),
    "batched": (lambda: empty(5, 70, 30) @ empty(5, 30, 40), 2 * 5 * 70 * 30 * 40, 3),
    "convolution": (lambda: F.conv2d(empty(2, 6, 20, 20), empty(8, 3, 3, 3), groups=2), 2 * 2 * 8 * 18**2 * 27, 3),
    "transposed": (lambda: F.conv_transpose1d(empty(2, 6, 200), empty(6, 8, 3)), 2 * 2 * 6 * 200 * 24, 3),
    "attention": (lambda: attention(enable_gqa=True), 4 * 8 * 99 * 99 * 16, 3.5),
    "causal": (lambda: attention(enable_gqa=True, is_causal=True), 4 * 8 * 99 * 50 * 16, 3.5),
    "grouped": (grouped, 2 * 64 * 32 * 48, 3),
}


@pytest.mark.parametrize("case", TORCH_FLOPS)
def test_the_flops_of_pytorchs_kernels(case):
    function, flops, with_backward = TORCH_FLOPS[case]
    assert counted_work(function, "torch").flops == flops
    assert counted_work(training(function), "torch").flops == flops * with_backward


def test_the_traffic_of_pytorchs_kernels():
    def traffic(function):
        work = counted_work(lambda: function(torch.empty(1000, 50), torch.empty(30, dtype=torch.int64)), "torch")
        return work.traffic / 4, work.kernels

    assert traffic(lambda x, _: x.t()[2:].unsqueeze(0).expand(3, -1, -1)) == (0, 0)
    assert traffic(lambda x, _: x + x[0].expand(1000, 50)) == (100050, 1)
    assert traffic(lambda x, _: x.mul_(2)) == (100000, 1)
    assert traffic(lambda x, _: x.zero_()) == traffic(lambda x, _: torch.ones_like(x)) == (50000, 1)
    assert traffic(lambda x, index: F.embedding(index, x)) == (2 * 30 * 50 + 60, 1)
    assert traffic(lambda x, index: x.index_add_(0, index, x[:30])) == (3 * 30 * 50 + 60, 1)


def hollow(*shape):
    return mint.empty(shape, dtype=ms.float16)


def flash(mode):
    query, key, mask = hollow(2, 4, 128, 16), hollow(2, 2, 128, 16), mint.empty((2048, 2048), dtype=ms.bool)
    options = {"attn_mask": mask, "sparse_mode": mode} if mode else {}
    return ops.flash_attention_score(query, key, key, 4, input_layout="BNSD", **options)


MINDSPORE_FLOPS = {
    "legacy": (lambda: ops.MatMul(True, True)(hollow(30, 70), hollow(40, 30)), 2 * 70 * 30 * 40),
    "batched": (lambda: mint.matmul(hollow(5, 70, 30), hollow(5, 30, 40)), 2 * 5 * 70 * 30 * 40),
    "dense": (lambda: mint.nn.functional.linear(hollow(5, 70, 30), hollow(40, 30)), 2 * 5 * 70 * 30 * 40),
    "convolution": (lambda: ops.Conv2D(8, 3)(hollow(2, 3, 20, 20), hollow(8, 3, 3, 3)), 2 * 2 * 8 * 18**2 * 27),
    "attention": (lambda: flash(0), 4 * 8 * 128 * 128 * 16),
    "causal": (lambda: flash(2), 2 * 8 * 128 * 128 * 16),
}


@pytest.mark.parametrize("case", MINDSPORE_FLOPS)
def test_the_flops_of_mindspores_kernels(case):
    function, flops = MINDSPORE_FLOPS[case]
    assert counted_work(function, "mindspore").flops == flops


def test_the_traffic_of_mindspores_kernels():
    assert counted_work(lambda: hollow(1000, 50).reshape(50, 1000).transpose(1, 0), "mindspore") == Work()
    assert counted_work(lambda: hollow(1000, 50) + hollow(50), "mindspore") == Work(0, 2 * 100050, 1)
    rows = counted_work(lambda: ops.gather(hollow(1000, 50), mint.empty((30,), dtype=ms.int32), 0), "mindspore")
    assert rows == Work(0, 2 * 2 * 30 * 50 + 4 * 30, 1)


def test_tiles_of_attention_that_are_left_out_are_counted():
    """A mask of floats makes the ring go by the formula, in many tiles."""

    def step(mesh):
        query = hp.zeros((1, 1, 16384, 8), hp.Layout.from_device_mesh(mesh)(None, None, "sp", None), framework="torch")
        F.scaled_dot_product_attention(query, query, query, torch.zeros(1, 1, 1, 16384))

    assert hp.dry_run(lambda mesh: mesh, step, {"sp": 4}).flops == 4 * 16384**2 * 8 // 4


def layers(count, framework="torch"):
    if framework == "torch":
        return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))
    return nn.SequentialCell([nn.Dense(WIDTH, WIDTH, has_bias=False) for _ in range(count)])


def rows(mesh, count, framework="torch"):
    layout = hp.Layout.from_device_mesh(mesh)("dp", None)
    return hp.zeros((count * ROWS * mesh.size("dp"), WIDTH), layout, dtype="float32", framework=framework)


def trained(spread, **options):
    def step(model, mesh):
        model(rows(mesh, 1)).sum().backward()

    return hp.dry_run(lambda mesh: (spread(layers(4), mesh), mesh), step, {"dp": 2}, **options)


def parts(report):
    return pytest.approx((report.computation_seconds, report.exposed_seconds, report.idle_seconds), abs=1e-3)


def replicated(model, mesh):
    return hp.shard_module(model, mesh, {})


def test_only_the_communication_that_the_code_does_not_hide_takes_time():
    """The all-reduce of a layer takes half a second, and its gather or reduce-scatter a quarter."""
    report = trained(replicated, machine=IDEAL, bandwidth=2 * WEIGHT)
    assert (report.flops, report.seconds, report.stages, report.idle_share) == (11 * PRODUCT, 2, [], 0)
    assert parts(report) == (11, 0.5, 0) and report.step_seconds == pytest.approx(11.5)
    # The first gather and the last reduce-scatter are exposed.
    assert parts(trained(hp.fully_shard, machine=IDEAL, bandwidth=2 * WEIGHT)) == (11, 0.5, 0)
    busy = dataclasses.replace(IDEAL, overlap=0, latency=0.25)
    assert parts(trained(replicated, machine=busy, bandwidth=2 * WEIGHT, flops=2 * PRODUCT)) == (5.5, 4, 0)
    slow_host = dataclasses.replace(IDEAL, collective_overhead=0.125)
    assert parts(trained(replicated, machine=slow_host)) == (11, 0.5, 0)
    assert parts(trained(replicated, machine=dataclasses.replace(slow_host, asynchronous=True))) == (11, 0, 0)
    # On a slow link the reductions queue up behind the first, which starts after the last layer's products.
    assert trained(replicated, machine=IDEAL, bandwidth=WEIGHT / 10).step_seconds == pytest.approx(6 + 40)


def test_a_step_has_a_time_without_any_figures():
    report = trained(replicated)
    assert report.seconds is None and report.step_seconds > report.flops / hp.Machine().flops > 0
    assert json.loads(report.to_json())["step_seconds"] == report.step_seconds
    with pytest.raises(TypeError, match=r"Machine\.load"):
        trained(replicated, machine="machine.json")


def test_the_host_runs_ahead_of_a_queue():
    def step(x):
        x @ x
        for _ in range(3):
            x[:1] + 1

    def seconds(**changes):
        machine = dataclasses.replace(IDEAL, flops=2 * WIDTH**3, **changes)
        return hp.dry_run(lambda mesh: torch.empty(WIDTH, WIDTH), step, {"dp": 1}, machine=machine).step_seconds

    assert seconds(kernel_overhead=0.2) == pytest.approx(1.8)
    assert seconds(kernel_overhead=0.2, asynchronous=True) == pytest.approx(1)
    assert seconds(kernel_overhead=0.5, asynchronous=True) == pytest.approx(2)


def pipelined(framework, schedule, micro_batches, stages=2, count=4, **options):
    """Build and step. Each layer costs one product forward and two backward, but the first has no input gradient."""

    def build(mesh):
        model = hp.pipeline(layers(count, framework), mesh, stages=stages, **options)
        if framework == "torch":
            return model, torch.optim.SGD(model.parameters()), mesh
        return model, nn.SGD(model.trainable_params()), mesh

    def step(model, optimizer, mesh):
        batch, params = rows(mesh, micro_batches, framework), None if framework == "torch" else optimizer.parameters
        if schedule is None:
            model(batch).sum().backward()
        else:
            found = hp.pipeline_step(lambda x: model(x).sum(), batch, micro_batches, schedule, params=params)
        optimizer(found[1]) if params else (optimizer.step(), optimizer.zero_grad())

    return build, step


def dry_pipeline(framework, *settings, mesh=None, **options):
    steps = pipelined(framework, *settings)
    return hp.dry_run(*steps, mesh or {"pp": 2, "dp": 1}, framework=framework, **{"machine": IDEAL, **options})


@pytest.mark.parametrize("framework", ["torch", "mindspore"])
def test_a_pipeline_takes_the_time_of_its_schedule(framework):
    report = dry_pipeline(framework, "1f1b", 8)
    first, last = report.stages
    assert report.step_seconds == pytest.approx(2 + 8 * 6 + 1)  # the first stage's last turn overlaps two products
    assert [(each.rank, each.stages, each.flops / PRODUCT) for each in (first, last)] == [(0, (0,), 40), (1, (1,), 48)]
    assert (first.idle_seconds, last.idle_seconds, report.idle_share) == pytest.approx((11, 3, 7 / 51))
    sizes = first.memory.parameters, first.memory.gradients, last.memory.gradients
    assert sizes == pytest.approx([2 * WEIGHT] * 3)
    actions = [(activity.kind[0], activity.micro_batch) for activity, start, end in last.timeline if end > start + 1]
    assert actions == [(kind, micro_batch) for micro_batch in range(8) for kind in "fb"]


def test_the_memory_is_that_of_the_worst_stage_unless_a_rank_is_named():
    steps = pipelined("torch", "1f1b", 2, "1")
    report, named = (hp.dry_run(*steps, {"dp": 2, "pp": 2}, rank=rank) for rank in (None, 2))
    assert [each.rank for each in report.stages + named.stages] == [0, 1, 2, 3]
    assert (report.rank, report.memory.parameters, named.memory.parameters) == (0, 3 * WEIGHT, WEIGHT)
    assert report.memory.peak == report.stages[1].memory.peak > named.memory.peak
    assert named.step_seconds == pytest.approx(report.step_seconds) and named.idle_share > report.idle_share
    assert report.received_by_axis["dp"] > WEIGHT > report.received_by_axis["dp+pp"]


def test_better_schedules_leave_less_idle_time():
    alone, usual, interleaved, putting_off = (
        dry_pipeline("torch", *settings).step_seconds
        for settings in ((None, 4), ("1f1b", 4), ("interleaved", 4, 4), ("zero_bubble", 4))
    )
    assert (alone, usual) == pytest.approx((44, 27))
    assert 24 <= min(interleaved, putting_off) <= max(interleaved, putting_off) < usual


SHORTENED = [("torch", "zero_bubble", 9, 2, None), ("torch", "interleaved", 12, 4, "dp")]
SHORTENED += [("torch", "1f1b", 9, 2, "dp"), ("mindspore", "1f1b", 9, 2, "dp")] * EXHAUSTIVE


@pytest.mark.parametrize(("framework", "schedule", "micro_batches", "stages", "shards"), SHORTENED)
def test_counting_a_steady_state_equals_running_it(monkeypatch, framework, schedule, micro_batches, stages, shards):
    build, step = pipelined(framework, schedule, micro_batches, stages, fully_shard=shards)
    turns, make, reports = [], scheduling.StageTurn, []
    monkeypatch.setattr(scheduling, "StageTurn", lambda *args: turns.append(len(reports)) or make(*args))
    for abridged in scheduling.abridged, lambda spans, *_: spans.items():
        monkeypatch.setattr(scheduling, "abridged", abridged)
        reports.append(hp.dry_run(build, step, {"pp": 2, "dp": 2}, framework=framework))
    short, whole = reports
    assert turns.count(0) < turns.count(1) / 2
    assert (short.collectives, short.received) == (whole.collectives, whole.received)
    for ours, theirs in zip(short.stages, whole.stages):
        assert ours.flops == theirs.flops and vars(ours.memory) == pytest.approx(vars(theirs.memory))
    assert short.step_seconds == pytest.approx(whole.step_seconds, rel=0.01)


def test_the_schedule_is_drawn():
    report = dry_pipeline("torch", "1f1b", 3, 2, 2)  # of 10 seconds, so that one is 10 columns
    text = str(report)
    first, last = (line.split("|")[1] for line in text.splitlines() if line.startswith("rank "))
    assert last.replace("-", "").replace("=", "") == "." * 10 + "F0B0F1B1F2B2"
    assert first.startswith("F0--------F1--------...") and first.endswith("...B2========")
    assert "idle for 25% of a step" in text and "pipeline idle" in text
    page = report.to_html()
    picture = ET.fromstring(page[page.index("<svg") : page.index("</svg>")] + "</svg>")
    boxes = {box.findtext("title"): box for box in picture.iter("rect")}
    assert float(boxes["backward of micro-batch 1 on stage 1: 2.00 s"].get("width")) == pytest.approx(2040 / 10, abs=2)
    assert json.loads(report.to_json())["stages"][1]["timeline"][-1]["end"] <= report.step_seconds
