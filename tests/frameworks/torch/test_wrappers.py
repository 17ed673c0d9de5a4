"""Tools that would distribute a sharded model again. `Trainer` is in tests/hf."""

import pytest

import hyper_parallel as hp
from tests.support.frameworks import torch


def layer():
    mesh = hp.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    return hp.shard_module(torch.nn.Linear(4, 3), mesh, {"": hp.ColumnParallel("tp")})


@pytest.mark.parametrize("name", ["DistributedDataParallel", "DataParallel"])
def test_a_data_parallel_wrapper_names_the_remedy(name):
    with pytest.raises(hp.LayoutError, match=rf"^{name} cannot take a Linear that is on .*tp=2.* hp\.shard_loader"):
        getattr(torch.nn.parallel, name)(module=layer())


def test_a_plain_model_is_still_wrapped():
    plain = torch.nn.Linear(4, 3)
    assert layer() and torch.nn.DataParallel(plain).module is plain


def test_an_accelerator_works_alone_and_raises_among_others(monkeypatch):
    from accelerate import Accelerator, DistributedType

    model, accelerator = layer(), Accelerator()
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    before = model.bias.full_tensor()
    accelerator.backward(prepared(torch.ones(2, 4)).sum())
    optimizer.step()
    torch.testing.assert_close(model.bias.full_tensor(), before - 2)

    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType.MULTI_CPU)
    with pytest.raises(hp.LayoutError, match=r"accelerator\.prepare on several processes .* hp\.hf\.Trainer"):
        accelerator.prepare(optimizer, layer())
