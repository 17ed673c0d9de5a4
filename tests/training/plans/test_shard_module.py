import copy

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, ms, nn, to_numpy, torch
from tests.support.processes import Ranks

MESH = hp.DeviceMesh((2, 2), ("dp", "tp"))
LAYOUT = hp.Layout.from_device_mesh(MESH)
STYLES = {"embed": hp.VocabParallel("tp"), "up": hp.ColumnParallel("tp", unit=2), "down": hp.RowParallel("tp", unit=2)}
IDS = np.arange(12).reshape(4, 3) % 7


def torch_model():
    class RMSNorm(torch.nn.Module):
        def forward(self, x):
            return x * (x * x).mean(-1, keepdim=True).rsqrt()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = torch.nn.Embedding(7, 4), RMSNorm()
            self.up, self.down, self.head = torch.nn.Linear(4, 6), torch.nn.Linear(6, 4), torch.nn.Linear(4, 7, False)
            self.head.weight = self.embed.weight
            self.register_buffer("scale", torch.arange(4.0))

        def forward(self, ids):
            return self.head(self.down(self.up(self.norm(self.embed(ids))).relu()) * self.scale)

    torch.manual_seed(0)
    return Model()


def mindspore_model():
    class Model(nn.Cell):
        def __init__(self):
            super().__init__()
            self.embed, self.up, self.down = nn.Embedding(7, 4), nn.Dense(4, 6), nn.Dense(6, 4)
            self.table = self.embed.embedding_table
            self.shifts = ms.ParameterTuple([ms.Parameter(ms.Tensor(floats(7)), name="shift")])
            self.register_buffer("scale", ms.Tensor(floats(4)))

        def construct(self, ids):
            return (self.down(self.up(self.embed(ids)).tanh()) * self.scale) @ self.table.T + self.shifts[0]

    return Model()


def test_shorthands_ties_and_buffers_in_pytorch():
    model = torch_model()
    reference, ids = copy.deepcopy(model), torch.tensor(IDS)
    assert hp.shard_module(model, MESH, {**STYLES, ":input": ("dp", None)}) is model
    assert model.head.weight is model.embed.weight
    assert {name: value.layout.tensor_map for name, value in model.named_parameters()} == {
        "embed.weight": (0, -1),
        "up.weight": (0, -1),
        "up.bias": (0,),
        "down.weight": (-1, 0),
        "down.bias": (-1,),
    }
    assert not isinstance(model.scale, hp.DTensor)
    with hp.trace() as traced:
        logits = model(ids)
    assert [record.kind for record in traced.collectives] == ["all_reduce"] * 2
    assert logits.layout.tensor_map == (1, -1, 0)
    logits.square().sum().backward()
    reference(ids).square().sum().backward()
    for sharded, whole in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4)


def test_shorthands_ties_and_buffers_in_mindspore():
    model, ids = mindspore_model(), ms.Tensor(IDS)
    expected = model(ids).asnumpy()
    hp.shard_module(model, LAYOUT, {**STYLES, "shift": "tp", "scale": [hp.Shard(0), hp.Replicate()]})
    assert model.table is model.embed.embedding_table
    assert (model.table.layout.tensor_map, model.shifts[0].layout.tensor_map) == ((0, -1), (0,))
    assert model.scale.layout.tensor_map == (1,)
    assert len(model.trainable_params()) == 6
    np.testing.assert_allclose(to_numpy(model(ids)), expected, atol=1e-6)


def test_inputs_and_outputs_give_sequence_parallelism():
    model, by_sequence = torch_model(), (None, "tp", None)
    expected = model(torch.tensor(IDS))
    plan = {"embed:output": by_sequence, "up:input": [LAYOUT(None, None, None)], "down:output": by_sequence}
    hp.shard_module(model, MESH, {**STYLES, **plan, "head:input": [hp.Replicate(), hp.Replicate()]})
    with hp.trace() as traced, hp.strict():
        logits = model(torch.tensor(IDS))
    assert [record.kind for record in traced.collectives] == ["reduce_scatter", "all_gather"] * 2
    torch.testing.assert_close(logits.full_tensor(), expected)


def test_an_exact_name_overrules_wildcards_and_a_second_plan_moves_parameters():
    model = hp.shard_module(torch_model(), MESH, {"*.weight": ("tp", None), "up.weight": (None, "dp")})
    assert (model.up.weight.layout.tensor_map, model.down.weight.layout.tensor_map) == ((-1, 1), (0, -1))
    down = model.down.weight
    hp.shard_module(model, MESH, {"up.weight": ("tp", "dp"), "down.weight": ("tp", None)})
    assert model.down.weight is down
    assert isinstance(model.up.weight, torch.nn.Parameter)
    assert model.up.weight.layout.tensor_map == (0, 1)
    torch.testing.assert_close(model.up.weight.full_tensor(), torch_model().up.weight)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (
            {"upp.weight": ("tp", None)},
            "'upp.weight' matches no parameter or buffer. The nearest names are 'up.weight'",
        ),
        ({"dwn": hp.RowParallel("tp")}, "matches no module. The nearest names are 'down'"),
        ({"norm": hp.RowParallel("tp")}, "'norm' is a RMSNorm with no weight"),
        ({"up.weight": ("tp",)}, r"does not fit up.weight of shape \(6, 4\)"),
        ({"up.weight": ("pp", None)}, "no axis 'pp'"),
        ({"up:out": ("tp", None)}, '":input" or ":output"'),
        ({"up:input": ("pp", None)}, "no axis 'pp'"),
        ({"up:input": hp.RowParallel("tp")}, "describes a layer"),
        ({"embed.weight": ("tp", None), "head.weight": (None, "tp")}, r"\(tied to head.weight\) different layouts"),
        ({"u*.weight": ("tp", None), "*p.weight": (None, "tp")}, "up.weight different layouts"),
    ],
)
def test_a_bad_plan_is_named_and_changes_nothing(plan, message):
    model = torch_model()
    with pytest.raises(hp.LayoutError, match=message):
        hp.shard_module(model, MESH, {"down.bias": ("tp",), **plan})
    assert not any(isinstance(parameter, hp.DTensor) for parameter in model.parameters())


@pytest.mark.parametrize(
    ("spec", "message"), [(("tp",), "entry for up:input does not fit"), ([None, ("tp",)], "2 layouts for up:input")]
)
def test_an_input_layout_that_does_not_fit_is_named_when_it_is_used(spec, message):
    model = hp.shard_module(torch_model(), MESH, {"up:input": spec})
    with pytest.raises(hp.LayoutError, match=message):
        model(torch.tensor(IDS))


def test_what_refers_to_a_parameter_follows_it():
    model, ids, seen = torch_model(), torch.tensor(IDS), []
    model.decayed = [model.up.weight]
    model.up.weight.group = "first"
    handle = model.up.weight.register_hook(torch.zeros_like)
    model.up.bias.register_post_accumulate_grad_hook(seen.append)
    for plan in (STYLES, {"up.weight": (None, "dp"), "up.bias": ("dp",)}):
        hp.shard_module(model, MESH, plan)
        model(ids).sum().backward()
        assert model.decayed[0] is model.up.weight
        assert model.up.weight.group == "first"
        assert seen.pop() is model.up.bias
        assert not model.up.weight.grad.full_tensor().any()
    handle.remove()
    model(ids).sum().backward()
    assert model.up.weight.grad.full_tensor().any()


def test_an_optimizer_built_before_sharding_raises():
    model = torch_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hp.shard_module(model, MESH, STYLES)(torch.tensor(IDS)).sum().backward()
    with pytest.raises(hp.LayoutError, match="SGD was built before the model was sharded"):
        optimizer.step()


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="but got dict"):
        hp.shard_module({}, MESH, {})
    with pytest.raises(TypeError, match="A plan maps"):
        hp.shard_module(torch_model(), MESH, ["up"])


RANKS = Ranks(2)


@RANKS.test
def test_processes_that_built_different_models_are_told():
    mesh, model = hp.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), torch_model()
    model.up.bias.data += mesh.get_local_rank()
    with pytest.raises(hp.CollectiveError, match=r"up\.bias differs"):
        hp.shard_module(model, mesh, STYLES)
    logits = hp.shard_module(torch_model(), mesh, STYLES)(torch.tensor(IDS))
    torch.testing.assert_close(logits.full_tensor(), torch_model()(torch.tensor(IDS)))


def test_an_exact_name_is_looked_up_and_not_compared_with_every_other(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    monkeypatch.delattr("fnmatch.fnmatchcase")
    hp.shard_module(model, hp.Layout((2,), ("tp",)), {"0": hp.RowParallel("tp"), "1.weight": ("tp", None)})
    monkeypatch.undo()
    assert [tuple(layer.weight.shards[0].shape) for layer in model] == [(2, 1), (1, 2), (2, 2)]
