"""Batches that are read on the host land on the mesh's device."""

import pytest
import torch
from torch.utils.data import DataLoader

import hyper_parallel as hp
from tests.device.support import assert_same

pytestmark = pytest.mark.unmeasured


def test_local_batches_are_joined_and_padded_on_the_device(device, layout):
    parts = [torch.ones(2, 1), None, torch.ones(1, 2, device=device)]
    parts = [None if x is None else {"x": x, "scale": torch.tensor(2.0)} for x in parts]
    expected = {"x": torch.tensor([[1.0, 7], [1, 7], [1, 1]], device=device), "scale": torch.tensor(2.0, device=device)}
    assert_same(hp.local_batch(parts, layout.mesh, "tp", pad={"x": 7}), expected)


@pytest.mark.parametrize("collate", [None, torch.cat])
def test_a_sharded_loader_gives_batches_on_the_device(collate, device, layout):
    loader = DataLoader(torch.randn(7, 2), 3, collate_fn=collate)
    assert_same(list(hp.shard_loader(loader, layout.mesh, "dp")), [batch.to(device) for batch in loader])
