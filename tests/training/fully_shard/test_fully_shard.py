import copy
import gc
import weakref

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.training.fully_shard import bundles
from tests.support.frameworks import floats, ms, nn, to_numpy, torch
from tests.support.processes import Ranks

GRID = hp.DeviceMesh((3, 2), ("dp", "tp"))
LINE = hp.DeviceMesh((4,), ("dp",))
STYLES = {"blocks.*.up": hp.ColumnParallel("tp", groups=2), "blocks.*.down": hp.RowParallel("tp", groups=2)}
IDS = np.arange(15).reshape(5, 3) % 7  # five rows leave one of four ranks without any


def torch_model(recompute=None, reentrant=False, frozen=False):
    from torch.utils.checkpoint import checkpoint

    def call(place, module, x):
        return checkpoint(module, x, use_reentrant=reentrant) if place == recompute else module(x)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = torch.nn.LayerNorm(5), torch.nn.Linear(5, 8), torch.nn.Linear(8, 5)
            self.unused, self.gate = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.tensor(0.5))
            self.up.weight.requires_grad = not frozen

        def forward(self, x):
            return x + self.gate * self.down(call("inside", self.up, self.norm(x)).tanh())

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = torch.nn.Embedding(7, 5), torch.nn.ModuleList([Block(), Block()])
            self.head = torch.nn.Linear(5, 7, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            x = self.embed(ids)
            for block in self.blocks:
                x = call("around", block, x)
            return self.head(x).square().mean()

    torch.manual_seed(0)
    return Model()


def mindspore_model(recompute=None, frozen=False):
    class Block(nn.Cell):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm((5,)), nn.Dense(5, 8), nn.Dense(8, 5)
            self.unused, self.gate = nn.Dense(2, 1), ms.Parameter(ms.Tensor(floats(5)), name="gate")
            self.up.weight.requires_grad = not frozen

        def construct(self, x):
            return x + self.gate * self.down(self.up(self.norm(x)).tanh())

    class Model(nn.Cell):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = nn.Embedding(7, 5), nn.CellList([Block(), Block()])

        def construct(self, ids):
            x = self.embed(ids)
            for block in self.blocks:
                x = block(x)
            return (x * x).mean()

    model = Model()
    for seed, parameter in enumerate(model.get_parameters()):
        parameter.set_data(ms.Tensor(floats(*parameter.shape, seed=seed) / 2))
    for block in model.blocks if recompute else ():
        (block if recompute == "around" else block.up).recompute()
    return model


def batch(tensor, mesh):
    return hp.distribute_tensor(tensor, hp.Layout.from_device_mesh(mesh)("dp", *[None] * (tensor.ndim - 1)))


def assert_same_gradients(model, reference):
    for sharded, whole in zip(model.parameters(), reference.parameters()):
        assert (sharded.grad is None) == (whole.grad is None)
        if whole.grad is not None:
            assert sharded.grad.layout == sharded.layout
            torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-5)


def check_torch(mesh, plan=None, frozen=False, **options):
    model, reference = (
        hp.fully_shard(torch_model(frozen=frozen, **options), mesh, plan=plan),
        torch_model(frozen=frozen),
    )
    with hp.trace() as traced:
        model(batch(torch.tensor(IDS), mesh)).backward()
    reference(torch.tensor(IDS)).backward()
    assert_same_gradients(model, reference)
    return [record.kind for record in traced.collectives if record.op == "fully_shard"]


def check_mindspore(mesh, plan=None, recompute=None, frozen=False):
    model, reference = (
        hp.fully_shard(mindspore_model(recompute, frozen), mesh, plan=plan),
        mindspore_model(None, frozen),
    )
    with hp.trace() as traced:
        _, grads = hp.value_and_grad(model, model.trainable_params())(batch(ms.Tensor(IDS), mesh))
    expected = ms.grad(reference, None, reference.trainable_params())(ms.Tensor(IDS))
    for parameter, grad, whole in zip(model.trainable_params(), grads, expected):
        assert grad.layout == parameter.layout and "dp" in str(grad.layout)
        np.testing.assert_allclose(to_numpy(grad), whole.asnumpy(), rtol=1e-4, atol=1e-5)
    return [record.kind for record in traced.collectives if record.op == "fully_shard"]


@pytest.mark.parametrize("options", [{}, {"recompute": "around"}])
def test_a_layer_costs_two_gathers_and_a_reduce_scatter_in_pytorch(options):
    again = ["all_gather", "reduce_scatter"]
    assert check_torch(LINE, **options) == ["all_gather"] * 4 + again * 3 + ["reduce_scatter"]


@pytest.mark.parametrize("recompute", [None, "around"])
def test_a_layer_costs_two_gathers_and_a_reduce_scatter_in_mindspore(recompute):
    again = ["all_gather", "reduce_scatter"]
    assert check_mindspore(LINE, recompute=recompute) == ["all_gather"] * 3 + again * 2 + ["reduce_scatter"]


@pytest.mark.parametrize("recompute", [None, "around", "inside"])
@pytest.mark.parametrize("check", [check_torch, check_mindspore])
def test_it_composes_with_tensor_parallelism_and_recomputation(check, recompute):
    check(GRID, STYLES, recompute=recompute)


@pytest.mark.parametrize("recompute", ["around", "inside"])
def test_reentrant_recomputation_and_a_replicated_axis(recompute):
    check_torch(hp.DeviceMesh((2, 2), ("copies", "dp")), recompute=recompute, reentrant=True)


@pytest.mark.parametrize("meshes", [(GRID, GRID), (GRID["tp"], GRID)], ids=["whole", "part"])
def test_it_splits_further_what_shard_module_has_split(meshes):
    model, reference = hp.shard_module(torch_model(), meshes[0], STYLES), torch_model()
    hp.fully_shard(model, meshes[1], layers="blocks.1")
    assert model.head.weight is model.embed.weight
    assert {axis.name for axis in model.blocks[0].up.weight.layout.sharded_axes} == {"dp", "tp"}
    model(batch(torch.tensor(IDS), GRID)).backward()
    reference(torch.tensor(IDS)).backward()
    assert_same_gradients(model, reference)


def test_nothing_is_gathered_that_the_plan_splits_over_the_axis_or_on_one_rank():
    assert not check_torch(hp.DeviceMesh((1,), ("dp",)))
    model = hp.fully_shard(torch.nn.Linear(4, 4, bias=False), LINE, plan={"weight": ("dp", None)})
    with hp.trace() as traced:
        model(torch.ones(2, 4))
    assert not traced.collectives


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("recompute", [None, "around", "inside"])
@pytest.mark.parametrize("framework", ["torch", "mindspore"])
def test_gathered_weights_are_freed_when_their_layer_has_run(framework, recompute, frozen, monkeypatch):
    buffers, gather = [], bundles.Bundle.start_gather

    def watching(bundle, xp, *args):
        return gather(bundle, xp, *args).then(lambda gathered: watched(xp, gathered))

    def watched(xp, gathered):
        """Each shard is backed by a NumPy array, which dies with the last tensor that uses its memory."""
        alive.append({layer for layer, ref in buffers if ref() is not None})
        arrays = [[xp.to_numpy(shard).copy() for shard in member] for member in gathered]
        buffers.extend((len(alive), weakref.ref(array)) for member in arrays for array in member)
        return [list(map(xp.from_numpy, member)) for member in arrays]

    alive = []
    monkeypatch.setattr(bundles.Bundle, "start_gather", watching)
    gc.disable()
    try:
        (check_torch if framework == "torch" else check_mindspore)(LINE, recompute=recompute, frozen=frozen)
    finally:
        gc.enable()
    # A layer's frozen weights are gathered right after its others.
    assert len(alive) >= 5 and all(layers <= ({count} if frozen else set()) for count, layers in enumerate(alive))
    assert not frozen or sum(map(bool, alive)) <= 4


def test_frozen_weights_second_derivatives_and_a_retained_graph():
    def run(model, ids):
        model.blocks[0].up.requires_grad_(False)
        loss = model(ids)
        [slope] = torch.autograd.grad(loss, model.blocks[1].up.weight, create_graph=True)
        loss.backward(retain_graph=True)
        slope.square().sum().backward()
        return model

    model = copy.deepcopy(hp.fully_shard(torch_model(), LINE))
    assert_same_gradients(run(model, batch(torch.tensor(IDS), LINE)), run(torch_model(), torch.tensor(IDS)))


def test_layers_that_read_or_write_weights_in_their_own_way():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.attention = torch.nn.Embedding(7, 4, max_norm=1.0), torch.nn.MultiheadAttention(4, 2)
            self.scales = torch.nn.ParameterList([torch.rand(4)])

        def forward(self, ids):
            x = self.embed(ids) * self.scales[0]
            return self.attention(x, x, x)[0].square().sum()

    reference = Model()
    model = hp.fully_shard(copy.deepcopy(reference), LINE)
    with hp.trace() as traced:
        model(torch.tensor(IDS)).backward()
    reference(torch.tensor(IDS)).backward()
    assert {record.op for record in traced.collectives if record.kind == "all_gather"} == {"fully_shard"}
    torch.testing.assert_close(model.embed.weight.full_tensor(), reference.embed.weight)
    assert_same_gradients(model, reference)


def test_a_layer_that_recomputes_all_its_parts_is_gathered_only_twice():
    from torch.utils.checkpoint import checkpoint

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 5)

        def forward(self, x):
            return checkpoint(self.linear, x, use_reentrant=False)

    model = hp.fully_shard(torch.nn.Sequential(Block()), LINE)
    with hp.trace() as traced:
        model(batch(torch.ones(4, 4, requires_grad=True), LINE)).sum().backward()
    assert [record.kind for record in traced.collectives] == ["all_gather", "all_gather", "reduce_scatter"]


def test_a_write_to_the_output_does_not_keep_it_from_gathering_again():
    """Ranks could fall out of step if they waited for the first use of a weight, of which this layer has none."""
    model = hp.fully_shard(torch.nn.Linear(4, 5), LINE)
    loss = model(batch(torch.ones(4, 3, 4), LINE)).relu_().sum()
    with hp.trace() as traced:
        loss.backward()
    assert [record.kind for record in traced.collectives] == ["all_gather", "reduce_scatter"]


def test_a_custom_function_autocast_and_inference():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad * weight, (grad * x).sum(0)

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu"):
                x = torch.nn.functional.linear(x, self.weight)
            return Product.apply(x.float(), self.bias)

    torch.manual_seed(0)
    reference, x = Scaled(3, 5), torch.eye(3)
    model = hp.fully_shard(copy.deepcopy(reference), LINE)
    model(batch(x, LINE)).sum().backward()
    reference(x).sum().backward()
    assert_same_gradients(model, reference)
    with torch.inference_mode():
        torch.testing.assert_close(model(x).full_tensor(), reference(x))


@pytest.mark.parametrize("kind", ["hp.experts", "grouped"])
def test_ranks_share_the_products_of_experts(kind):
    from torch.utils.flop_counter import FlopCounterMode

    class Mixture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = (torch.nn.Parameter(torch.tensor(floats(3, 4, 4, seed=i))) for i in range(2))

        def forward(self, x, chosen):
            if kind == "hp.experts":
                return hp.experts(x, chosen, x[:, :2], self.up, self.down, torch.tanh)
            experts, order = chosen.flatten().sort(stable=True)  # as transformers does
            ends = experts.float().histc(3, 0, 2).cumsum(0, dtype=torch.int32)
            return torch._grouped_mm(torch._grouped_mm(x[order // 2], self.up, ends).tanh(), self.down, ends)

    def run(model, *inputs):
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: rows}) as counter:
            result = model(*inputs)
        result.square().sum().backward()
        return counter.get_total_flops()

    def rows(shape, *_, **__):
        return shape[0]

    inputs = torch.tensor(floats(5, 4)), torch.tensor(IDS[:, :2] % 3)
    model, reference = hp.fully_shard(Mixture(), LINE), Mixture()
    assert run(model, *(batch(each, LINE) for each in inputs)) == run(reference, *inputs) > 0  # over all ranks
    assert_same_gradients(model, reference)


def test_running_statistics_are_kept_in_mindspore():
    reference, model, x = nn.BatchNorm1d(5).set_train(), nn.BatchNorm1d(5).set_train(), ms.Tensor(floats(6, 5))
    hp.fully_shard(model, LINE)
    np.testing.assert_allclose(to_numpy(model(batch(x, LINE))), reference(x).asnumpy(), atol=1e-5)
    np.testing.assert_allclose(to_numpy(model.moving_mean), reference.moving_mean.asnumpy(), atol=1e-6)


def test_other_hooks_on_saved_tensors_see_all_but_the_weights():
    shapes = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape) or [x], lambda box: box[0]):
        model = hp.fully_shard(torch.nn.Linear(5, 8), LINE)
        x = batch(torch.ones(12, 5, requires_grad=True), LINE)
        model(x).sum().backward()
    assert shapes == {(3, 5)}
    torch.testing.assert_close(x.grad.full_tensor()[0], model.weight.full_tensor().sum(0))


@pytest.mark.parametrize("changed", ["parameter", "tensor of shape"])
def test_a_write_before_the_backward_pass_raises_as_on_one_device(changed):
    model, x = hp.fully_shard(torch.nn.Linear(5, 8), LINE), batch(torch.ones(8, 5, requires_grad=True), LINE) * 2
    loss = model(x).sum()
    with torch.no_grad():
        (model.weight if changed == "parameter" else x).mul_(2)
    with pytest.raises(RuntimeError, match=f"{changed}.* modified by an inplace operation"):
        loss.backward()


def test_an_interrupted_call_leaves_the_parameters_sharded():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = hp.fully_shard(torch_model(), LINE)
    weight = model.blocks[0].up.weight
    with model.blocks[0].down.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.tensor(IDS))
    assert model.blocks[0].up.weight is weight


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: hp.fully_shard(model, LINE, "data"), "no axis 'data'"),
        (lambda model: hp.fully_shard(model, LINE, layers=["block.*"]), "matches no module"),
        (lambda model: hp.fully_shard(hp.fully_shard(model, LINE), LINE), "already been applied"),
        (lambda model: hp.fully_shard(hp.shard_module(model, GRID, {}), LINE), "the same mesh"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(hp.LayoutError, match=message):
        call(torch_model())


RANKS = Ranks(4)


@RANKS.test_each(["torch", "mindspore"])
def test_processes_stay_in_step_with_empty_shards_and_unused_parameters(framework):
    check = check_torch if framework == "torch" else check_mindspore
    check(hp.init_device_mesh("cpu", (4,), mesh_dim_names=("dp",)))
    check(hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), STYLES, recompute="around")
