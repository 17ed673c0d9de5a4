import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import ms, torch
from tests.support.gpt2 import PROMPT

IDS = [PROMPT, PROMPT[::-1], [1, 1, 2, 3, 5, 8]]


def sharded(folder, shape):
    from hyper_parallel.demo.files import read_config
    from hyper_parallel.demo.gpt2 import GPT2, load_weights
    from hyper_parallel.demo.sharding import shard

    layout = hp.Layout(shape, ("dp", "tp"))
    model = load_weights(shard(GPT2(read_config(folder)), layout.mesh), folder)
    return model, hp.distribute_tensor(ms.Tensor(IDS), layout("dp", "None"))


@pytest.mark.parametrize("shape", [(1, 2), (2, 2), (1, 5)])
def test_sharded_gradients_match_pytorchs_unsharded_ones(small, shape):
    from hyper_parallel.demo.gpt2 import checkpoint_name

    model, ids = sharded(small.folder, shape)
    loss, gradients = hp.value_and_grad(model.loss, model.trainable_params())(ids)
    wanted = small.model(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    theirs = dict(small.model.transformer.named_parameters())
    expected = dict(zip(theirs, torch.autograd.grad(wanted, list(theirs.values()))))
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    for (name, parameter), gradient in zip(model.parameters_and_names(), gradients, strict=True):
        assert gradient.layout == parameter.layout
        np.testing.assert_allclose(gradient.asnumpy(), expected[checkpoint_name(name)], atol=2e-5, err_msg=name)


def test_a_block_costs_two_all_reduces_each_way_and_nothing_is_gathered(small):
    model, ids = sharded(small.folder, (1, 2))
    activation = 2 * np.size(IDS) * 12 * 4  # each of two ranks receives (batch, length, width) in float32
    with hp.trace() as forward:
        logits, _ = model(ids)
    assert [(each.kind, each.bytes) for each in forward.collectives] == [("all_reduce", activation)] * 5
    assert logits.layout.alias_tensor_map[2] == "tp"
    np.testing.assert_allclose(logits.asnumpy(), small.model(torch.tensor(IDS)).logits.detach(), atol=1e-4)
    with hp.trace() as both:
        hp.value_and_grad(lambda: model(ids)[0], model.trainable_params())()
    assert [each.kind for each in both.collectives] == ["all_reduce"] * 10


def test_a_shard_keeps_no_more_memory_than_its_own_elements(small):
    model, _ = sharded(small.folder, (1, 2))
    for parameter in model.get_parameters():
        for rank in range(2):
            nbytes = 4 * np.prod(parameter.layout.local_shape(rank))
            assert parameter.to_local(rank).untyped_storage().nbytes() == nbytes
