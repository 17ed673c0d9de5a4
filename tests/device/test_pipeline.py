"""Pipelines on the device."""

import copy

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from tests.device.support import assert_same

pytestmark = pytest.mark.unmeasured


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_step_matches_one_device(schedule, device):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    reference = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4))
    model, x = copy.deepcopy(reference), torch.randn(7, 4).to(device)
    for each in model, reference.to(device):
        each[3].weight = each[0].weight
    hp.pipeline(model, mesh)
    loss = hp.pipeline_step(lambda rows: model(rows).square().sum(), x, 3, schedule)
    expected = reference(x).square().sum()
    expected.backward()
    found, wanted = ([each.grad for each in module.parameters()] for module in (model, reference))
    assert_same([loss, *found], [expected.detach(), *wanted], 1e-4)
