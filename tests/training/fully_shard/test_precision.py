"""`param_dtype`, `reduce_dtype` and autocast, against one device that computes with casts of its parameters."""

import copy
import functools

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import F, floats, ms, nn, ops, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE
from tests.training.fully_shard.test_fully_shard import (
    GRID,
    IDS,
    LINE,
    STYLES,
    assert_same_gradients,
    batch,
    mindspore_model,
    torch_model,
)

RANKS = Ranks(4)
PAIR = hp.DeviceMesh((2,), ("dp",))
REPLICAS = hp.DeviceMesh((2, 2), ("copies", "dp"))


def with_casts(model, *inputs):
    """The one-device equivalent of bfloat16 as `param_dtype`."""
    casts = {name: each.bfloat16() for name, each in model.named_parameters()}
    return torch.func.functional_call(model, casts, tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs))


def assert_near(found, expected, share=0.03):
    """Within a few roundings of the largest element."""
    assert found.dtype == expected.dtype
    found, expected = (to_numpy(each.float()) for each in (found, expected))
    np.testing.assert_allclose(found, expected, atol=share * np.abs(expected).max())


def check_gradients(mesh, plan=None, **options):
    model, reference = torch_model(**options), torch_model(frozen=options.get("frozen", False))
    for each in model, reference:
        each.blocks[1].norm.requires_grad_(False)  # frozen vectors are not split, and nor is the scalar gate
    hp.fully_shard(model, mesh, plan=plan, param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for _ in range(2):
        loss, expected = model(batch(torch.tensor(IDS), mesh)), with_casts(reference, torch.tensor(IDS))
        loss.backward()
        expected.backward()
    assert_near(loss, expected)
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert ours.dtype == torch.float32 and (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, 0.05)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (LINE, {"frozen": True}),
        (LINE, {"recompute": "inside"}),
        (LINE, {"recompute": "inside", "reentrant": True}),
        (LINE, {"plan": {"*.up.weight": ("dp", None)}}),
        (GRID, {"plan": STYLES, "recompute": "around"}),
        (REPLICAS, {}),
        (hp.DeviceMesh((1,), ("dp",)), {}),
    ],
)
def test_gradients_are_those_of_casts_on_one_device(mesh, options):
    check_gradients(mesh, **options)


def check_mindspore(mesh, plan=None, **options):
    model = hp.fully_shard(mindspore_model(**options), mesh, plan=plan, param_dtype=ms.float16, reduce_dtype="float32")
    reference = mindspore_model(frozen=options.get("frozen", False))
    for each in reference.get_parameters():
        each.set_dtype(ms.float16)
    expected, wanted = ms.value_and_grad(reference, None, reference.trainable_params())(ms.Tensor(IDS))
    for _ in range(2):
        loss, grads = hp.value_and_grad(model, model.trainable_params())(batch(ms.Tensor(IDS), mesh))
    assert_near(loss, expected, 0.005)
    for parameter, ours, theirs in zip(model.trainable_params(), grads, wanted):
        assert parameter.dtype == ms.float32 and ours.layout == parameter.layout
        assert_near(ours, theirs.float(), 0.01)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [(LINE, {"frozen": True}), (GRID, {"plan": STYLES, "recompute": "around"}), (REPLICAS, {})][
        : 3 if EXHAUSTIVE else 1
    ],
)
def test_gradients_in_mindspore(mesh, options):
    check_mindspore(mesh, **options)


@RANKS.test_each(["torch", "mindspore"])
def test_processes_with_replicas_and_half_precision(framework):
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "dp"))
    (check_gradients if framework == "torch" else check_mindspore)(mesh)


@pytest.mark.parametrize("framework", ["torch", "mindspore"])
def test_bytes_follow_the_types(framework):
    def sent(**options):
        with hp.trace() as traced:
            if framework == "torch":
                hp.fully_shard(torch_model(), LINE, **options)(batch(torch.tensor(IDS), LINE)).backward()
            else:
                model = hp.fully_shard(nn.Dense(3, 5), PAIR, **options)
                hp.value_and_grad(model, model.trainable_params())(batch(ms.Tensor(floats(4, 3)), PAIR))
        own = [record for record in traced.collectives if record.op == "fully_shard"]
        return [sum(each.bytes for each in own if each.kind == kind) for kind in ("all_gather", "reduce_scatter")]

    half, (gathered, reduced) = "bfloat16" if framework == "torch" else np.float16, sent()
    assert sent(param_dtype=half) == [gathered / 2, reduced / 2]
    assert sent(param_dtype=half, reduce_dtype="float32") == [gathered / 2, reduced]
    assert sent(reduce_dtype="bfloat16") == [gathered, reduced / 2]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("reduce_dtype", "total"), [(None, 256), ("float32", 257)])
def test_gradients_are_summed_in_the_type_that_was_asked_for(reduce_dtype, total, bias):
    model = hp.fully_shard(torch.nn.Linear(1, 2, bias), PAIR, param_dtype="bfloat16", reduce_dtype=reduce_dtype)
    model(batch(torch.tensor([[256.0], [1.0]]), PAIR)).sum().backward()
    assert model.weight.grad.tolist() == [[total], [total]]


def test_replicas_on_one_axis_and_shards_on_another():
    model, reference = hp.fully_shard(torch_model(), REPLICAS), torch_model()
    rows = hp.distribute_tensor(torch.tensor(IDS), REPLICAS, [hp.Shard(0)] * 2)
    for _ in range(2):
        with hp.trace() as traced:
            model(rows).backward()
        reference(torch.tensor(IDS)).backward()
    assert_same_gradients(model, reference)
    assert {record.axes for record in traced.collectives if record.op == "fully_shard"} == {("dp",)}
    # Only shards cross between the replicas: each gradient's elements go there and back once.
    crossing = sum(record.bytes for record in traced.collectives if record.axes == ("copies",))
    assert crossing == 2 * sum(each.nbytes for each in reference.parameters() if each.grad is not None and each.ndim)


def test_fifty_steps_follow_one_device():
    """The steps are too small for bfloat16 to hold, so shards in that type would stand still."""
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
    model = hp.fully_shard(copy.deepcopy(reference), PAIR, param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    x, target = torch.tensor(floats(9, 6)), torch.tensor(floats(9, 3))

    def losses(model, call):
        optimizer, seen = torch.optim.SGD(model.parameters(), 2e-3), []
        for _ in range(50):
            optimizer.zero_grad()
            loss = F.mse_loss(call().float(), target)
            loss.backward()
            optimizer.step()
            seen.append(loss.item())
        return np.array(seen)

    halved = copy.deepcopy(reference).bfloat16()
    expected = losses(reference, lambda: with_casts(reference, x))
    np.testing.assert_allclose(losses(model, lambda: model(batch(x, PAIR))), expected, rtol=2e-3)
    assert losses(halved, lambda: halved(x.bfloat16()))[-1] > 1.01 * expected[-1]


def test_steps_follow_one_device_in_mindspore():
    weight, x, target = floats(3, 6), ms.Tensor(floats(9, 6)), ms.Tensor(floats(9, 3))
    model = hp.fully_shard(nn.Dense(6, 3, ms.Tensor(weight), has_bias=False), PAIR, param_dtype=ms.float16)
    ours = hp.value_and_grad(lambda x: ((model(x).float() - target) ** 2).mean(), model.trainable_params())
    theirs = ms.value_and_grad(lambda w: ((ops.dense(x.half(), w.half()).float() - target) ** 2).mean())
    optimizer, rows = nn.SGD(model.trainable_params(), 0.02), batch(x, PAIR)
    for _ in range(50 if EXHAUSTIVE else 5):
        (loss, grads), (expected, grad) = ours(rows), theirs(ms.Tensor(weight))
        optimizer(grads)
        weight = weight - 0.02 * grad.asnumpy()
        assert loss.item() == pytest.approx(expected.item(), rel=5e-3)


def test_what_is_cast_and_what_is_not():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)
            self.codes = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
            self.table = torch.nn.Buffer(torch.ones(4))

        def forward(self, x, more):
            seen = [x, more["mask"], self.linear.weight, more["ids"], self.codes, self.table, self.norm.weight]
            return self.norm(self.linear(x)), [str(each.dtype)[6:] for each in seen]

    model = hp.fully_shard(Layer(), PAIR, layers="", param_dtype=torch.bfloat16)
    y, types = model(batch(torch.tensor(floats(5, 3)), PAIR), {"mask": torch.ones(2), "ids": torch.arange(2)})
    assert y.dtype == torch.bfloat16 and types == ["bfloat16"] * 3 + ["int64", "int8", "float32", "float32"]
    assert {each.dtype for each in (model.linear.weight, model.norm.running_mean)} == {torch.float32}


def test_a_cell_sees_the_gathered_type_and_its_writes_keep_the_shards_own():
    class Dense(nn.Dense):
        def construct(self, x):
            seen.extend([x.dtype, self.weight.dtype, self.weight.nbytes])
            self.weight.set_data(ms.Tensor(floats(4, 3, seed=1)))
            ops.assign(self.bias, ops.ones(4, ms.float16))
            return super().construct(x)

    model, seen = hp.fully_shard(Dense(3, 4), LINE, param_dtype=ms.float16), []
    assert model(ms.Tensor(floats(2, 3))).dtype == ms.float16 and seen == [ms.float16, ms.float16, 24]
    np.testing.assert_array_equal(to_numpy(model.weight), floats(4, 3, seed=1))
    assert model.bias.dtype == ms.float32 and model.bias.tolist() == [1] * 4


def test_a_write_rounds_only_the_elements_that_it_changes():
    def write(layer, _):
        layer.weight.data[0] = 2
        layer.bias.data = layer.bias.data.sign()

    model = torch.nn.Linear(3, 3)
    weight, bias = model.weight.detach().clone(), model.bias.detach().sign()
    hp.fully_shard(model, LINE, param_dtype=torch.bfloat16).register_forward_pre_hook(write)
    assert model(torch.ones(1, 3))[0, 0].item() == 6 + bias[0]
    weight[0] = 2
    torch.testing.assert_close([model.weight.full_tensor(), model.bias.full_tensor()], [weight, bias], rtol=0, atol=0)


def test_a_custom_function_and_a_second_derivative():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.T @ grad

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Product.apply(Product.apply(super().forward(x).tanh(), self.frozen), self.weight)

    def run(model, call):
        [slope] = torch.autograd.grad(call(torch.eye(3)).square().sum(), model.weight, create_graph=True)
        slope.square().sum().backward()
        return model.weight.grad

    torch.manual_seed(0)
    reference = Layer(3, 3)
    reference.frozen = torch.nn.Parameter(torch.rand(3, 3), requires_grad=False)
    model = hp.fully_shard(copy.deepcopy(reference), PAIR, param_dtype=torch.bfloat16)
    assert_near(run(model, model), run(reference, lambda x: with_casts(reference, x)))


@pytest.mark.parametrize("value", ["int8", 16, "float8_e4m3fn"])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match=f"float type as reduce_dtype, but got {value!r}"):
        hp.fully_shard(torch.nn.Linear(3, 3), LINE, reduce_dtype=value)


def saved_shapes(framework):
    """A block, and the shapes of what autograd keeps in it."""
    shapes = set()
    hooks = torch.autograd.graph.saved_tensors_hooks if framework == "torch" else ms.saved_tensors_hooks
    return hooks(lambda x: shapes.add(tuple(x.shape)) or x, lambda x: x), shapes


@pytest.mark.parametrize("frozen", [False, True])
def test_autocast_keeps_no_cast_of_a_weight(frozen):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            signs = self.weight[:2].half()
            signs.data.sign_()  # now it is no mere cast, and must be kept
            return super().forward(x)[:, :5] @ self.weight.T[:, 1:4] + (x[:, None] * signs).sum((1, 2))[:, None]

    def run(model, x):
        with torch.autocast("cpu"):
            y = model(x)
        y.square().sum().backward()
        return x.grad

    torch.manual_seed(0)
    reference, x = Layer(5, 7), torch.tensor(floats(12, 5))
    reference.weight.requires_grad_(not frozen)
    model, (block, shapes) = hp.fully_shard(copy.deepcopy(reference), PAIR), saved_shapes("torch")
    with block:
        found = run(model, batch(x, PAIR).requires_grad_())
    assert {shape for shape in shapes if shape[0] != 6} == {(2, 5)}
    torch.testing.assert_close(found.full_tensor(), run(reference, x.requires_grad_()))


def test_a_checkpoint_inside_a_layer_recomputes_its_dropout_under_autocast():
    from torch.utils.checkpoint import checkpoint

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return call(lambda x: F.dropout(F.linear(x, self.weight), 0.5).tanh(), x)

    grads = []
    for call in (lambda function, x: function(x)), functools.partial(checkpoint, use_reentrant=False):  # noqa: B007
        hp.manual_seed(0)
        model = hp.fully_shard(Layer(3, 4), PAIR)
        with torch.autocast("cpu"):
            y = model(batch(torch.ones(4, 3), PAIR))
        y.sum().backward()
        grads.append(model.weight.grad.tolist())
    assert grads[0] == grads[1]


def test_mindspore_keeps_no_cast_of_a_weight():
    class Layer(nn.Dense):
        def construct(self, x):
            return ops.matmul(x.half(), self.weight.half()).float()

    model, reference = hp.fully_shard(Layer(5, 7, "ones"), PAIR), Layer(5, 7, "ones")
    x, (block, shapes) = ms.Tensor(floats(12, 7)), saved_shapes("mindspore")

    def loss(x):
        with block:
            return model(x).sum()

    assert_near(
        hp.value_and_grad(loss, grad_position=0)(batch(x, PAIR))[1], ms.grad(lambda x: reference(x).sum())(x), 0.005
    )
    assert (6, 7) in shapes and (7, 5) not in shapes


@pytest.mark.parametrize("options", [{}, {"param_dtype": "bfloat16"}])
def test_a_cast_is_never_made_again_from_other_values(options):
    model = hp.fully_shard(torch.nn.Linear(3, 4), PAIR, **options)
    with torch.autocast("cpu"):
        loss = model(torch.ones(2, 3, requires_grad=True)).sum()
    model.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="parameter weight, which is needed for the gradient, has been modified"):
        loss.backward()


def test_a_dry_run_under_autocast_peaks_no_higher():
    def peak(enabled):
        def build(mesh):
            return hp.fully_shard(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24))), mesh)

        def step(model):
            with torch.autocast("cpu", enabled=enabled):
                loss = model(torch.ones(1, 512)).sum()
            loss.backward()

        return hp.dry_run(build, step, {"dp": 64}).memory.peak

    assert peak(True) <= 1.1 * peak(False)
