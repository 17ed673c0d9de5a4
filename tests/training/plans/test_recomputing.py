"""A plan's ":recompute"."""

import copy

import numpy as np
import pytest

import hyper_parallel as hp
from tests.search.models import cells, check_training, losses, mesh_of, transformer
from tests.support.frameworks import torch


@pytest.mark.parametrize("axes", [(), ("x",)])
@pytest.mark.parametrize(("make", "blocks"), [(transformer, "b.?"), (cells, "[12]")])
def test_recomputed_blocks_train_as_one_device(make, blocks, axes):
    plan = {f"{blocks}:recompute": True, f"{blocks}.q.weight": ("x", None), f"{blocks}:output": None}
    check_training(make, hp.FoundPlan({"x": 2}, plan, axes))


class Counted(torch.nn.Linear):
    calls = 0

    def forward(self, x, *, early_stop=1.0, cache=None):
        self.calls += 1
        return torch.nn.functional.dropout(super().forward(x)).square() * early_stop


def test_a_module_runs_twice_with_its_keywords_and_its_random_numbers_and_so_does_a_copy():
    gradients = []
    for wanted in (False, True):
        torch.manual_seed(0)
        layer = hp.shard_module(Counted(3, 4), mesh_of({"x": 2}), {":recompute": wanted, "weight": ("x", None)})
        layer = copy.deepcopy(hp.shard_module(layer, mesh_of({"x": 2}), {":recompute": wanted, ":input": {"x": None}}))
        layer(torch.ones(5, 3), early_stop=2.0).sum().backward()
        with torch.no_grad():
            layer(torch.ones(5, 3), cache=object())
        assert layer.calls == 2 + wanted
        gradients.append(layer.weight.grad.full_tensor())
    np.testing.assert_array_equal(*gradients)


def test_what_would_happen_twice_is_refused():
    mesh = mesh_of({"x": 2})
    with pytest.raises(hp.LayoutError, match="gets a set, which it might change"):
        hp.shard_module(Counted(3, 4), mesh, {":recompute": True})(torch.ones(3), cache=set())
    model = hp.shard_module(torch.nn.Sequential(torch.nn.BatchNorm1d(3)), mesh, {"0:recompute": True})
    losses(model.eval(), lambda model: model(torch.rand(4, 3)).square().sum(), 1)
    with pytest.raises(hp.LayoutError, match=r"recomputes '0', but that writes (running_mean|num_batches_tracked)"):
        model.train()(torch.rand(4, 3))
    with pytest.raises(hp.LayoutError, match="True or False"):
        hp.shard_module(Counted(3, 4), mesh, {":recompute": "yes"})
