"""A compiled training step on the device."""

import copy

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from tests.device.support import assert_same
from tests.support.sweeps import EXHAUSTIVE


@pytest.mark.parametrize("backend", ["eager", "inductor"] if EXHAUSTIVE else ["eager"])
def test_a_replayed_step_matches_one_device(layout, device, backend):
    plain = nn.Sequential(nn.Linear(4, 7), nn.ReLU(), nn.Linear(7, 4)).to(device)
    plan = {"0": hp.ColumnParallel("tp"), "2": hp.RowParallel("tp")}
    model = hp.shard_module(copy.deepcopy(plain), layout.mesh, plan)

    def step(model, x):
        y = model(x) + torch.arange(4, device=x.device)
        loss = y.square().mean() if x.sum() > 0 else y.abs().mean()
        loss.backward()
        return loss.detach(), [p.grad for p in model.parameters()]

    compiled = hp.compile(step, backend)
    for sign in (1, 1, -1, -1):
        x = torch.rand(5, 4).to(device) * sign
        assert_same(compiled(model, hp.distribute_tensor(x, layout("dp", None))), step(plain, x))
    assert compiled.compile_statistics.replayed == 2
