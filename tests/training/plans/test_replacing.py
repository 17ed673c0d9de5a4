"""A sharded model stays split as its plan said when its parameters, their data or its layers are replaced."""

import copy
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, ms, nn, to_numpy, torch
from tests.support.processes import Ranks

MESH = hp.DeviceMesh((2, 4), ("dp", "tp"))
COLUMNS = hp.Layout.from_device_mesh(MESH)(None, "dp")
PLAN = {"0": hp.ColumnParallel("tp", unit=2)}
SHARDERS = pytest.mark.parametrize("shard", [hp.shard_module, hp.fully_shard])


def network(rows=8, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, rows, bias=False), torch.nn.Tanh())


def assert_as_if_sharded_now(model, reference, shard, mesh=MESH):
    assert isinstance(model[0].weight, torch.nn.Parameter)
    assert model[0].weight.layout == shard(copy.deepcopy(reference), mesh, plan=PLAN)[0].weight.layout
    for each in (model, reference):
        each.zero_grad()
        each(torch.tensor(floats(4, 3), dtype=reference[0].weight.dtype)).square().sum().backward()
    torch.testing.assert_close(model[0].weight.full_tensor(), reference[0].weight.data)
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad)


def after_deleting(model, value):
    del model[0].weight
    model[0].weight = torch.nn.Parameter(value)


def after_freeing(model, value):
    model[0].weight.data = torch.empty(0)
    model[0].weight.data = value


def as_a_layer(model, value):
    layer = torch.nn.Linear(3, len(value), bias=False)
    layer.weight = torch.nn.Parameter(value)
    model[0] = layer


REPLACEMENTS = {
    "data": lambda model, value: setattr(model[0].weight, "data", value),
    "attribute": lambda model, value: setattr(model[0], "weight", torch.nn.Parameter(value)),
    "register": lambda model, value: model[0].register_parameter("weight", torch.nn.Parameter(value)),
    "swap": lambda model, value: torch.utils.swap_tensors(model[0].weight, torch.nn.Parameter(value)),
    "deleted": after_deleting,
    "freed": after_freeing,
    "layer": as_a_layer,
}


@pytest.mark.parametrize("how", REPLACEMENTS)
@pytest.mark.parametrize(("rows", "is_distributed"), [(8, True), (10, False), (10, True)])
def test_a_replacement_is_split_as_planned(how, rows, is_distributed):
    model, reference = hp.shard_module(network(), MESH, PLAN), network(rows, seed=1)
    value = reference[0].weight.detach().clone()
    REPLACEMENTS[how](model, hp.distribute_tensor(value, COLUMNS) if is_distributed else value)
    assert_as_if_sharded_now(model, reference, hp.shard_module)


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_also_in_a_pickle_of_a_fully_sharded_model(how):
    model, reference = hp.fully_shard(hp.shard_module(network(), MESH, PLAN), MESH), network(16, seed=1)
    model = pickle.loads(pickle.dumps(model))
    REPLACEMENTS[how](model, reference[0].weight.detach().clone())
    assert_as_if_sharded_now(model, reference, hp.fully_shard)
    with hp.trace() as traced:
        model(torch.ones(4, 3))
    assert [record.op for record in traced.collectives] == ["fully_shard"]


@pytest.fixture(params=[False, True], ids=["set", "swapped"])
def conversion(request):
    from torch.__future__ import set_swap_module_params_on_conversion

    set_swap_module_params_on_conversion(request.param)
    yield
    set_swap_module_params_on_conversion(False)


@SHARDERS
@pytest.mark.parametrize("assign", [False, True])
def test_loading_and_converting(shard, assign, conversion):
    model, reference = shard(network(), MESH, plan=PLAN), network(seed=1)
    model.load_state_dict(network(seed=1).state_dict(), assign=assign)
    assert_as_if_sharded_now(model, reference, shard)
    assert_as_if_sharded_now(model.half().double(), reference.half().double(), shard)
    other = hp.shard_module(network(seed=2).double(), MESH, {"0.weight": COLUMNS})
    model.zero_grad()
    model.to("meta").to_empty(device="cpu").load_state_dict(other.state_dict(), assign=assign)
    assert_as_if_sharded_now(model, network(seed=2).double(), shard)


@pytest.mark.parametrize("is_viewed", [False, True])
def test_a_parameter_assigned_twice_is_a_tie(is_viewed):
    layers = torch.nn.ModuleList([torch.nn.Linear(3, 8) for _ in range(3)])
    hp.shard_module(layers, MESH, {"1": hp.ColumnParallel("tp"), "2.weight": COLUMNS})
    weight = torch.nn.Parameter(torch.ones(8, 3))
    view = weight.T if is_viewed else None
    layers[0].weight = layers[1].weight = weight
    assert layers[0].weight is layers[1].weight and layers[0].weight.layout.tensor_map == (0, -1)
    assert (layers[0].weight is weight) == (view is None)
    with pytest.raises(hp.LayoutError, match=r"2\.weight is planned as .* cannot be tied to 1\.weight"):
        layers[2].weight = weight


def test_what_does_not_fit_is_named_and_changes_nothing():
    model = hp.shard_module(network(), MESH, {"0": hp.ColumnParallel("tp", groups=2)})
    with pytest.raises(hp.LayoutError, match=r"of 0\.weight does not fit the shape \(7, 3\)"):
        model[0].weight.data = torch.ones(7, 3)
    with pytest.raises(hp.LayoutError, match=r"of 0\.weight does not fit the shape \(24,\)"):
        model[0].weight = torch.nn.Parameter(torch.ones(24))
    torch.testing.assert_close(model[0].weight.full_tensor(), network()[0].weight.data)


def test_buffers_and_hooks_follow_the_plan_too():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(5))
    hp.shard_module(model, MESH, {"0.running_mean": "tp", "0:output": ("dp", None)})
    model[0] = torch.nn.BatchNorm1d(6).eval()
    model[0].running_mean, model[0].running_var = torch.ones(6), torch.ones(6)
    assert model[0].running_mean.layout.tensor_map == (0,) and not isinstance(model[0].running_var, hp.DTensor)
    result = model(torch.ones(4, 6))
    assert result.layout.tensor_map == (1, -1) and not result.full_tensor().any()


@SHARDERS
def test_functional_call_and_parametrizations_are_left_alone(shard):
    model, reference, x = shard(network(), MESH, plan=PLAN), network(), torch.tensor(floats(4, 3))
    given, weight = dict(network(seed=1).named_parameters()), model[0].weight
    result = torch.func.functional_call(model, given, x)
    np.testing.assert_allclose(to_numpy(result), to_numpy(network(seed=1)(x)), atol=1e-6)
    assert model[0].weight is weight and type(given["0.weight"]) is torch.nn.Parameter
    for each in (model, reference):
        torch.nn.utils.parametrize.register_parametrization(each[0], "weight", torch.nn.Softplus())
    np.testing.assert_allclose(to_numpy(model(x)), to_numpy(reference(x)), atol=1e-6)
    for each in (model, reference):
        torch.nn.utils.parametrize.remove_parametrizations(each[0], "weight")
    assert_as_if_sharded_now(model, reference, shard)


@pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")  # it factorises the covariance of the rows
@pytest.mark.parametrize(("shard", "is_tied"), [(hp.shard_module, False), (hp.fully_shard, True)])
def test_resize_token_embeddings(shard, is_tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=200, **sizes, tie_word_embeddings=is_tied))
    plan = dict.fromkeys(("*.embed_tokens", "lm_head"), hp.VocabParallel("tp"))
    model, ids = shard(copy.deepcopy(reference), MESH, plan=plan), torch.tensor([[0, 199, 209]])
    for each in (model, reference):
        torch.manual_seed(0)
        each.resize_token_embeddings(210, mean_resizing=is_tied)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    for weight in (model.lm_head.weight, model.model.embed_tokens.weight):
        assert weight.shape == (210, 8) and len(weight.shards[0]) <= 53
    torch.testing.assert_close(model(ids).logits.full_tensor(), reference(ids).logits, atol=1e-4, rtol=0)


def cells(rows=8):
    return nn.SequentialCell(nn.Dense(3, rows, weight_init=ms.Tensor(floats(rows, 3)), has_bias=False))


MINDSPORE_REPLACEMENTS = {
    "set_data": lambda model, value: model[0].weight.set_data(value),
    "data": lambda model, value: setattr(model[0].weight, "data", value),
    "tensor": lambda model, value: setattr(model[0], "weight", value),
    "parameter": lambda model, value: setattr(model[0], "weight", ms.Parameter(value, "new")),
    "register": lambda model, value: model[0].insert_param_to_cell("weight", ms.Parameter(value, "new")),
    "cell": lambda model, value: model.__setitem__(0, nn.Dense(3, 16, ms.Tensor(value.asnumpy()), has_bias=False)),
}


@pytest.mark.parametrize("how", MINDSPORE_REPLACEMENTS)
@pytest.mark.parametrize(("shard", "is_distributed"), [(hp.shard_module, True), (hp.fully_shard, False)])
def test_a_mindspore_replacement_is_split_as_planned(how, shard, is_distributed):
    model, reference, value = shard(cells(), MESH, plan=PLAN), cells(16), ms.Tensor(floats(16, 3))
    MINDSPORE_REPLACEMENTS[how](model, hp.distribute_tensor(value, COLUMNS) if is_distributed else value)
    assert model[0].weight.shape == (16, 3)
    assert model[0].weight.layout == shard(cells(16), MESH, plan=PLAN)[0].weight.layout
    found, wanted = (hp.value_and_grad(m, m.trainable_params())(ms.Tensor(floats(4, 3))) for m in (model, reference))
    np.testing.assert_allclose(to_numpy(found[0]), to_numpy(wanted[0]), atol=1e-5)
    np.testing.assert_allclose(to_numpy(found[1][0]), to_numpy(wanted[1][0]), atol=1e-5)


def test_mindspore_types_and_loading():
    model = hp.shard_module(cells(), MESH, PLAN)
    weight, layout = model[0].weight, model[0].weight.layout
    assert model.to(ms.float16)[0].weight.dtype == ms.float16
    assert weight.set_dtype(ms.float32) == weight.dtype == ms.float32
    np.testing.assert_array_equal(to_numpy(weight), floats(8, 3).astype(np.float16))
    ms.load_param_into_net(model, {weight.name: ms.Parameter(hp.distribute_tensor(ms.Tensor(floats(8, 3)), COLUMNS))})
    with pytest.raises(hp.LayoutError, match=r"of 0\.weight does not fit"):
        model[0].weight = ms.Parameter(ms.Tensor(floats(8)))
    assert model[0].weight is weight and weight.layout == layout
    np.testing.assert_array_equal(to_numpy(weight), floats(8, 3))


RANKS = Ranks(2)


@RANKS.test
def test_replacements_on_processes():
    mesh = hp.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    for replace in REPLACEMENTS.values():
        model, reference = hp.shard_module(network(), mesh, PLAN), network(2, seed=1)  # one rank has no rows
        replace(model, reference[0].weight.detach().clone())
        assert_as_if_sharded_now(model, reference, hp.shard_module, mesh)


def test_a_plain_parameter_becomes_distributed_with_its_data():
    parameter = torch.nn.Parameter(torch.zeros(3, 2))
    parameter.note = "kept"
    row = hp.distribute_tensor(torch.ones(3, 4), hp.Layout((2,), ("x",))(None, "x"))
    parameter.data = row @ torch.ones(4, 2)
    (parameter * parameter).sum().backward()
    assert (parameter.note, parameter.layout.pending) == ("kept", ())
    assert parameter.grad.full_tensor().tolist() == [[8.0, 8.0]] * 3
