"""Tensors that share memory go on sharing it when they are sharded, or sharding raises."""

import copy

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, ms, nn, to_numpy, torch
from tests.support.processes import Ranks

MESH = hp.DeviceMesh((2, 4), ("dp", "tp"))  # five rows on tp are 2, 2, 1 and 0

# The views of a (5, 6) matrix that `a` and `b` are, and a plan that lets them stay tied.
TIES = {
    "same": (lambda w: (w, w), {"a": ("tp", None)}),
    "transposed": (lambda w: (w, w.T), {"b": (None, "tp")}),
    "columns": (lambda w: (w, w[:, 1::2]), {"a": ("tp", None), "b": ("tp", None)}),
    "overlapping rows": (lambda w: (w[:3], w[2:]), {"a": (None, hp.Blocked("tp", groups=2))}),
    "overlapping and flat": (lambda w: (w.view(-1)[:20].view(4, 5), w.view(-1)[14:]), {}),
    "regrouped": (lambda w: (w, w.view(5, 2, 3)), {"a": ("tp", None)}),
    "one row": (lambda w: (w[:1], w[:1].T), {"a": ("tp", None)}),
    "one element": (lambda w: (w, w[2, 3]), {}),
}


def pair(views):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = map(torch.nn.Parameter, views(torch.tensor(floats(5, 6))))

        def forward(self):
            return self.a.sin().sum() + self.b.pow(3).sum()

        def reset_parameters(self):
            torch.nn.init.ones_(self.a)
            torch.nn.init.zeros_(self.b)

    return Pair()


def assert_trains_alike(model, reference, **options):
    for each in (model, reference):
        optimizer = torch.optim.AdamW(each.parameters(), 0.1, **options)
        for _ in range(2):
            optimizer.zero_grad()
            each().backward()
            optimizer.step()
    for found, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(to_numpy(found.grad), to_numpy(wanted.grad), atol=1e-5)
        np.testing.assert_allclose(to_numpy(found), to_numpy(wanted), atol=1e-5)


@pytest.mark.parametrize("kind", TIES)
@pytest.mark.parametrize("shard", [hp.shard_module, hp.fully_shard])
def test_tied_parameters_train_as_on_one_device(shard, kind):
    views, plan = TIES[kind]
    model = shard(pair(views), MESH, plan=plan)
    assert model.a is not model.b
    assert {axis.name for axis in model.b.layout.sharded_axes} >= ({"tp"} if plan else set())
    assert_trains_alike(model, pair(views))


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_list_optimizers_on_a_transposed_tie(options):
    views, plan = TIES["transposed"]
    assert_trains_alike(hp.shard_module(pair(views), MESH, plan), pair(views), **options)


@pytest.mark.parametrize("kind", ["same", "transposed", "columns"])
def test_ties_last_through_a_second_sharding_and_a_checkpoint(kind, tmp_path):
    views, plan = TIES[kind]
    model, reference = hp.fully_shard(hp.shard_module(pair(views), MESH, plan), MESH), pair(views)
    assert len(model.a.layout.sharded_axes) == len(model.b.layout.sharded_axes) == 2
    assert_trains_alike(model, reference)
    hp.save(model, tmp_path)
    loaded = hp.shard_module(pair(views), MESH, {"a": ("dp", None)})
    hp.load(loaded, tmp_path)
    assert_trains_alike(loaded, reference)


def test_a_deep_copy_unties_parameters_as_on_one_device():
    views, plan = TIES["same"]
    assert_trains_alike(copy.deepcopy(hp.shard_module(pair(views), MESH, plan)), copy.deepcopy(pair(views)))


@pytest.mark.parametrize("views", [lambda w: (w[:2], w[2:]), lambda w: (w[:, :3], w[:, 3:])])
def test_disjoint_slices_are_no_tie(views):
    model = hp.shard_module(pair(views), MESH, {"a": ("tp", None), "b": (None, "dp")})
    assert_trains_alike(model, pair(views))


@pytest.mark.parametrize(
    ("views", "plan"),
    [
        (lambda w: (w, w), {"a": ("tp", None), "b": (None, "tp")}),
        (lambda w: (w, w), {"a": ("tp", None), "b": (None, None)}),
        (lambda w: (w[:3], w[2:]), {"a": ("tp", None)}),
        (lambda w: (w, w.view(-1)), {"a": ("tp", None)}),
        (lambda w: (w, w.view(torch.float16)), {}),
    ],
)
def test_a_tie_that_cannot_be_kept_is_named_and_changes_nothing(views, plan):
    model = pair(views)
    with pytest.raises(hp.LayoutError, match="a, b share memory"):
        hp.shard_module(model, MESH, plan)
    assert not any(isinstance(parameter, hp.DTensor) for parameter in model.parameters())


def test_buffers_and_attributes_that_view_a_parameter_follow_it():
    def build():
        model = pair(lambda w: (w, w.clone()))
        model.register_buffer("column", model.a.data[:, 2])
        model.views = {"transposed": model.a.T, "repeated": model.a.data.expand(2, 5, 6)}
        model.forward = lambda: (model.views["transposed"] * model.column).sum() + model.b.sum()
        return model

    model, reference = hp.shard_module(build(), MESH, {"a": ("tp", None)}), build()
    assert_trains_alike(model, reference)
    np.testing.assert_allclose(to_numpy(model.views["repeated"]), reference.views["repeated"], atol=1e-5)


def test_a_tie_on_the_meta_device_is_initialised_once():
    with torch.device("meta"):
        model = pair(TIES["transposed"][0])
    hp.fully_shard(model, MESH, plan={"a": ("tp", None)})
    assert (to_numpy(model.b) == 1).all()
    model.a.data.fill_(7)
    assert (to_numpy(model.b) == 7).all()


def test_ties_made_after_sharding():
    views = TIES["same"][0]
    model = hp.shard_module(pair(lambda w: (w, w.clone())), MESH, {"a": ("tp", None), "b": (None, "tp")})
    model.b.data = model.a.data
    assert_trains_alike(hp.fully_shard(model, MESH), pair(views))
    model = hp.shard_module(pair(lambda w: (w, w.clone())), MESH, {"b": ("tp", None)})
    with pytest.raises(hp.LayoutError, match=r"b is planned as .* cannot be tied to a"):
        model.b.data = model.a.data
    model.a.data = model.b.data.T
    with pytest.raises(hp.LayoutError, match="different views of it after"):
        hp.fully_shard(model, MESH)


def cells(view=lambda table: table):
    a, b = nn.Dense(6, 5, has_bias=False), nn.Dense(6, 5, has_bias=False)
    a.weight.set_data(ms.Tensor(floats(5, 6)))
    b.weight.set_data(view(a.weight))
    return nn.CellList([a, b])


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("shard", [hp.shard_module, hp.fully_shard])
def test_mindspore_ties_train_as_on_one_device(shard, is_later):
    reference, x = cells(), ms.Tensor(floats(3, 6))
    model = shard(cells(lambda table: table * 0) if is_later else cells(), MESH, plan={"*.weight": ("tp", None)})
    if is_later:
        model[1].weight.set_data(model[0].weight)
    for each in (model, reference):
        optimizer = nn.SGD(each.trainable_params(), 0.1)
        step = hp.value_and_grad(lambda m=each: m[0](x).sin().sum() + m[1](x).square().sum(), optimizer.parameters)
        for _ in range(2):
            optimizer(step()[1])
    for cell in model:
        np.testing.assert_allclose(to_numpy(cell.weight), reference[0].weight.asnumpy(), atol=1e-4)


def test_mindspore_buffers_may_be_any_view_but_parameters_only_the_whole():
    model = cells()
    model.register_buffer("rows", model[0].weight[1:])
    hp.shard_module(model, MESH, {"0.weight": (None, "tp")})[0].weight.copy_(ms.Tensor(floats(5, 6) * 2))
    np.testing.assert_array_equal(to_numpy(model.rows), floats(5, 6)[1:] * 2)
    for view in (lambda table: table.T, lambda table: table[1:]):
        with pytest.raises(hp.LayoutError, match=r"would lose updates to the view 1\.weight"):
            hp.shard_module(cells(view), MESH, {})
    model = hp.shard_module(cells(lambda table: table * 0), MESH, {})
    with pytest.raises(hp.LayoutError, match="cannot be a part or a transpose"):
        model[1].weight.set_data(model[0].weight.T)


RANKS = Ranks(2)


@RANKS.test
def test_ties_on_processes():
    mesh = hp.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    for kind in ("transposed", "one row"):
        views, plan = TIES[kind]
        model, reference = hp.shard_module(pair(views), mesh, plan), pair(views)
        assert_trains_alike(model, reference)
        assert_trains_alike(hp.shard_module(model, mesh, {"a": (None, "tp")}), reference)


@RANKS.test
def test_ranks_take_ties_in_one_order_wherever_they_lie_in_memory():
    memory, model = np.zeros(8, np.float32), torch.nn.Module()
    first, second = (memory[:2], memory[5:]) if hp.current_rank() else (memory[6:], memory[:3])
    for name, part in {"a": first, "b": first, "c": second, "d": second}.items():
        model.register_parameter(name, torch.nn.Parameter(torch.from_numpy(part)))
    hp.shard_module(model, hp.Layout((2,), ("tp",)), {"a": ("tp",), "c": ("tp",)})
    (model.b.sum() + model.d.sum()).backward()  # which compares what each rank has distributed
    assert model.d.grad.full_tensor().tolist() == [1, 1, 1]
