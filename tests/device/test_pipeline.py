"""Pipelines on the device."""

import copy

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from tests.device.support import assert_same


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_step_matches_one_device(schedule, device):
    mesh = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    reference = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4))
    reference[3].weight = reference[0].weight
    model, x = hp.pipeline(copy.deepcopy(reference), mesh), torch.randn(7, 4).to(device)
    loss = hp.pipeline_step(lambda rows: model(rows).square().sum(), x, 3, schedule)
    expected = reference.to(device)(x).square().sum()
    expected.backward()
    found, wanted = ([each.grad for each in module.parameters()] for module in (model, reference))
    assert_same([loss, *found], [expected.detach(), *wanted], 1e-4)
