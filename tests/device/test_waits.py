"""The host waits for a device no more often than it does without us, and no check is lost by that."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import hyper_parallel as hp
from hyper_parallel.base import framework_named
from hyper_parallel.dispatch.fallback import fall_back
from hyper_parallel.tensor import backlog
from hyper_parallel.tensor.gradients import agreement
from tests.device import stand_in, test_routing
from tests.device.support import HAS_GPU, assert_same, thinned
from tests.device.test_training import PLAN, SHARDINGS, batch, network
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")
counting = pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts copies")
DATA = torch.arange(12.0).view(4, 3)


@pytest.fixture(autouse=True)
def _short_backlogs(monkeypatch):
    monkeypatch.setattr(backlog, "FIRST_CHECKS", 1)
    backlog.read_backlog()
    backlog._seen.clear()


@pytest.fixture
def line(device):
    return hp.Layout.from_device_mesh(hp.init_device_mesh(device, (2,), mesh_dim_names=("x",)))


def steady_waits(step):
    step()
    with stand_in.blocking_copies() as copies:
        step()
    return copies


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, foreach=False),
    "RMSprop": torch.optim.RMSprop,
}
LOSSES = {
    "sharded": lambda logits, labels: functional.cross_entropy(logits, labels),
    "full_tensor": lambda logits, _: logits.full_tensor().square().mean(),
    "to_local": lambda logits, _: sum(logits.to_local(rank).square().sum() for rank in range(6)),
}


@counting
@pytest.mark.parametrize(("sharding", "optimizer", "loss"), sweep(SHARDINGS, OPTIMIZERS, LOSSES))
def test_a_steady_dense_step_never_waits(sharding, optimizer, loss, layout):
    def step():
        optimizer.zero_grad()
        LOSSES[loss](model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    model, (inputs, labels) = SHARDINGS[sharding](network(dropout=0.3), layout, PLAN), batch(layout)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    assert steady_waits(step) == {}


@counting
def test_batches_reach_the_device_without_a_wait(layout):
    loader = hp.shard_loader(torch.utils.data.DataLoader(torch.randn(7, 2), 3), layout.mesh, "dp")
    assert steady_waits(lambda: (list(loader), hp.local_batch([DATA, DATA[:1]], layout.mesh, "dp"))) == {}


@counting
@pytest.mark.parametrize("name", thinned(test_routing.CALLS, 3))
def test_a_routed_op_waits_once_on_each_rank(name, line):
    rows, width, count = test_routing.ROWS, test_routing.WIDTH, test_routing.IDS
    table, updates = (hp.distribute_tensor(torch.randn(size, width), line("x", None)) for size in (20 * rows, count))
    ids = hp.distribute_tensor(torch.randint(rows, (count,)), line("x"))
    table.requires_grad_()
    routes = 2 if name == "embedding" else 1  # scale_grad_by_freq counts the indices by a route of its own
    assert steady_waits(lambda: test_routing.CALLS[name](table, ids, updates).sum().backward()) == {"read": 2 * routes}


@counting
@pytest.mark.parametrize("tokens", ["x", None])
def test_a_layer_of_experts_waits_once_on_each_rank(tokens, line):
    x, weights, chosen = (
        hp.distribute_tensor(each, line(tokens, None))
        for each in (torch.randn(6, 4), torch.rand(6, 2), torch.randint(5, (6, 2)))
    )
    up, down = (hp.randn((5, *size), line("x", None, None), framework="torch") for size in ((6, 4), (4, 3)))
    up.requires_grad_()
    assert steady_waits(lambda: hp.experts(x, chosen, weights, up, down, activation=torch.relu).sum().backward()) == {
        "read": 2
    }


@counting
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("given", ["x", None])
def test_custom_shard_never_waits(mode, given, line):
    doubled = hp.custom_shard(lambda x: x * 2, [line("x", None)], line("x", None))
    with mode():
        x = hp.distribute_tensor(DATA, line(given, None))
        assert steady_waits(lambda: doubled(x)) == {}


@counting
def test_the_fallback_never_waits(line):
    x = hp.distribute_tensor(DATA, line("x", None))
    assert steady_waits(lambda: torch.linalg.multi_dot([x, x.T])) == {}


def silently_add(x, amount):
    x.data.add_(amount)
    return x * 1


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_the_fallback_carries_back_every_write_of_a_kernel_that_has_no_version(mode, line, device):
    with mode():
        x = hp.distribute_tensor(DATA, line("x", None))
        for amount in (1, 0, 0, 2):
            fall_back("always_writing", silently_add, (x, amount), {})
        assert_same(x, DATA.to(device) + 3)


def test_a_write_that_the_host_did_not_wait_for_raises_later(line, monkeypatch):
    monkeypatch.setattr(backlog, "LONGEST_BACKLOG", 3)
    x = hp.distribute_tensor(DATA, line("x", None))
    for amount in (0, 1, 0):
        fall_back("seldom_writing", silently_add, (x, amount), {})
    with pytest.raises(hp.LayoutError, match=r"earlier call of seldom_writing.*HYPER_PARALLEL_CHECK=1"):
        fall_back("seldom_writing", silently_add, (x, 0), {})


def test_late_checks_are_read_before_a_save_and_at_exit(line, tmp_path, monkeypatch, capsys):
    x, statuses = hp.distribute_tensor(DATA, line("x", None)), []
    for amount in (0, 1):
        fall_back("writing_last", silently_add, (x, amount), {})
    with pytest.raises(hp.LayoutError, match="earlier call of writing_last"):
        hp.save({"x": x}, tmp_path)
    assert not list(tmp_path.iterdir())
    fall_back("writing_last", silently_add, (x, 1), {})
    monkeypatch.setattr(backlog.os, "_exit", statuses.append)
    backlog._read_at_exit()
    assert statuses == [1] and "earlier call of writing_last" in capsys.readouterr().err


@torch.inference_mode()
def test_custom_shard_sees_writes_in_inference_mode(line, device):
    write = hp.custom_shard(lambda x: x.add_(1) * 1, [line("x", None)], line("x", None))
    x = hp.distribute_tensor(DATA, line("x", None))
    write(x)
    assert_same(x, DATA.to(device) + 1)
    with pytest.raises(hp.LayoutError, match="write would be lost"):
        write(hp.distribute_tensor(DATA, line(None, "x")))
    copy = x.diagonal()
    write(x)
    with pytest.raises(hp.LayoutError, match="stale"):
        copy + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_gradients_that_differ_in_one_late_step_raise(dtype, line, device, monkeypatch):
    def check(*factors):
        grads = [DATA.to(dtype).to(device) * factor for factor in factors]
        agreement.check_agreement(framework_named("torch"), grads, line.mesh, line.mesh.axes)

    monkeypatch.setattr(backlog, "LONGEST_BACKLOG", 3)
    with pytest.raises(hp.LayoutError, match=r"different gradients.*local_batch\.$"):
        check(1, 2)
    for factors in ((1, 1), (2, 2), (3, 3), (1, 1), (1, -1)):
        check(*factors)
    with pytest.raises(hp.LayoutError, match=r"\[4, 3\] from to_local.*different gradients.*some calls late"):
        check(1, 1)
