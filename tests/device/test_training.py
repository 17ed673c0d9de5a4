"""Training on a device mesh, against the same steps on one device."""

import copy
import itertools
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.tensor.gradients import buckets
from hyper_parallel.transport.simulated import SimulatedTransport
from tests.device.support import HAS_GPU, TAKES_ALL, assert_same, devices_of, thinned
from tests.frameworks.torch.autograd import test_sparse
from tests.frameworks.torch.test_transformers import MASK, PLANS, TOKENS, build
from tests.ops.networks import test_expert_layer
from tests.support.overlap import at_small_scale

PLAN = {"0": hp.ColumnParallel("tp"), "3": hp.RowParallel("tp")}
SHARDINGS = {
    "shard_module": lambda model, mesh, plan: hp.shard_module(model, mesh, plan),
    "fully_shard": lambda model, mesh, plan: hp.fully_shard(model, mesh, "dp", plan=plan),
}
INPUTS, LABELS = torch.randn(5, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 2, 1, 2, 0])


def network(dropout=0.0):
    hp.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.GELU(), nn.Dropout(dropout), nn.Linear(7, 3), nn.LayerNorm(3))


def one_rank(device):
    """The reference for a run with dropout, whose masks are the same on every mesh."""
    return hp.Layout.from_device_mesh(hp.init_device_mesh(device, (1, 1), mesh_dim_names=("dp", "tp")))


def batch(layout):
    return hp.distribute_tensor(INPUTS, layout("dp", None)), hp.distribute_tensor(LABELS, layout("dp"))


def train(model, optimizer, inputs, labels, autocast=None, scaler=None):
    """Two steps with clipping. Returns all that they computed."""
    device, seen = inputs.device.type, []
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            logits = model(inputs)
            loss = functional.cross_entropy(logits.float(), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        seen += [logits, loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        scaler.step(optimizer)
        scaler.update()
    return seen, dict(model.state_dict()), [parameter.grad for parameter in model.parameters()]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


@pytest.mark.parametrize("sharding", thinned(reversed(SHARDINGS), 2))
def test_steps_under_autocast(sharding, layout, device):
    model, plain = SHARDINGS[sharding](network(), layout, PLAN), network().to(device)
    expected = train(plain, sgd(plain), INPUTS.to(device), LABELS.to(device), torch.bfloat16)
    assert_same(train(model, sgd(model), *batch(layout), torch.bfloat16), expected, tolerance=5e-2)


@at_small_scale()
def test_gradients_travel_while_the_backward_pass_goes_on(layout, device):
    plain = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4), network()).to(device)
    model = hp.shard_module(copy.deepcopy(plain), layout, {f"2.{name}": style for name, style in PLAN.items()})
    expected = train(plain, sgd(plain), INPUTS.to(device), LABELS.to(device))
    spy = mock.patch.object(SimulatedTransport, "start", autospec=True, side_effect=SimulatedTransport.start)
    with mock.patch.object(buckets, "LEAST_BUCKET_BYTES", 40), spy as start:
        assert_same(train(model, sgd(model), *batch(layout)), expected)
    assert {call.args[1].axes for call in start.call_args_list} == {("dp",), ("tp",)}


@pytest.mark.parametrize(("sharding", "autocast"), [("shard_module", torch.bfloat16), ("fully_shard", None)])
def test_steps_with_dropout(sharding, autocast, layout, device):
    def run(layout):
        model = SHARDINGS[sharding](network(dropout=0.4), layout, PLAN)
        return train(model, sgd(model), *batch(layout), autocast)

    assert_same(run(layout), run(one_rank(device)), tolerance=5e-2 if autocast else 1e-4)


@pytest.mark.parametrize("options", thinned([{"foreach": True}, {"foreach": False}, {"fused": True}], 2), ids=str)
@pytest.mark.parametrize("kind", thinned([torch.optim.AdamW, torch.optim.SGD], 2))
def test_optimizers(kind, options, layout, device):
    def run(model, *data):
        return train(model, kind(model.parameters(), 0.01, weight_decay=0.1, **options), *data)

    found = run(hp.fully_shard(network(), layout, "dp", plan=PLAN), *batch(layout))
    assert_same(found, run(network().to(device), INPUTS.to(device), LABELS.to(device)))


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflows_on_one_rank(fused, layout, device):
    def run(model, *data):
        factors = iter([torch.tensor([1.0] * 6 + [torch.inf]), torch.ones(7)])
        model[0].bias.register_hook(lambda grad: grad * next(factors).to(device))
        scaler, optimizer = torch.amp.GradScaler(device, 64.0), torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        _, state, _ = train(model, optimizer, *data, torch.float16, scaler)
        assert scaler.get_scale() == 32
        return state

    found = run(hp.shard_module(network(), layout, PLAN), *batch(layout))
    assert_same(found, run(network().to(device), INPUTS.to(device), LABELS.to(device)), tolerance=2e-3)


def test_a_layer_writes_its_gathered_parameters(layout, device):
    def run(model, *data):
        def constrain(layer, _):
            next(layer.parameters()).data.clamp_(max=0.2)
            alias.mul_(0.5)

        alias = model[0].bias.data
        model[0].register_forward_pre_hook(constrain)
        return train(model, sgd(model), *data)

    found = run(hp.fully_shard(network(), layout, "dp", plan=PLAN), *batch(layout))
    assert_same(found, run(network().to(device), INPUTS.to(device), LABELS.to(device)))


@pytest.mark.parametrize("reshard", thinned([None, False], 2))
def test_steps_with_float32_shards_and_bfloat16_layers(reshard, layout, device):
    options = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32, "reshard_after_forward": reshard}
    model, plain = hp.fully_shard(network(), layout, "dp", plan=PLAN, **options), network().to(device)

    def with_casts(x):
        casts = {name: each.bfloat16() for name, each in plain.named_parameters()}
        return torch.func.functional_call(plain, casts, x.bfloat16())

    with_casts.parameters, with_casts.state_dict = plain.parameters, plain.state_dict
    expected = train(with_casts, sgd(plain), INPUTS.to(device), LABELS.to(device))
    assert_same(train(model, sgd(model), *batch(layout)), expected, tolerance=5e-2)


def test_sync_batch_norm(layout, device):
    plain = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model = hp.fully_shard(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), layout, "dp")
    expected = train(plain.to(device), sgd(plain), INPUTS.to(device), LABELS.to(device))
    assert_same(train(model, sgd(model), *batch(layout)), expected)


@pytest.mark.parametrize("sharding", thinned(SHARDINGS, 2))
def test_buffers_follow_the_parameters_to_the_device(sharding, layout, device):
    plain = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model = SHARDINGS[sharding](copy.deepcopy(plain), layout, {"0": hp.ColumnParallel("tp")})
    expected = train(plain.to(device), sgd(plain), INPUTS.to(device), LABELS.to(device))
    assert_same(train(model, sgd(model), *batch(layout)), expected)
    assert not isinstance(model[1].running_mean, hp.DTensor)


def test_a_model_declared_without_storage_is_initialised_on_the_device(layout, device):
    def state(mesh):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7))
        hp.manual_seed(0)
        return dict(hp.shard_module(model, mesh, {"0": hp.ColumnParallel("tp")}).state_dict())

    on_host = state(hp.Layout((1,), ("tp",)))
    assert_same(state(layout), {name: value.to(device) for name, value in on_host.items()}, tolerance=1e-6)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def test_custom_functions_and_hooks_run_on_the_autograd_thread(layout, device):
    def run(model, inputs):
        threads, seen = set(), []

        def doubled(grad):
            threads.add(threading.get_ident())
            return grad * 2

        hidden = model[0](inputs)
        hidden.register_hook(doubled)
        model[3].weight.register_hook(doubled)
        model[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        model[3](hidden + Cube.apply(hidden)).square().sum().backward()
        assert threads and threading.get_ident() not in threads
        return seen, [parameter.grad for parameter in model[:4].parameters()]

    found = run(hp.shard_module(network(), layout, PLAN), batch(layout)[0])
    assert_same(found, run(network().to(device), INPUTS.to(device)))


@pytest.mark.parametrize(("sharding", "reentrant"), thinned(itertools.product(SHARDINGS, [True, False]), 3))
def test_recomputation_repeats_the_dropout(sharding, reentrant, layout):
    def gradients(call):
        model, inputs = SHARDINGS[sharding](network(dropout=0.4), layout, PLAN), batch(layout)[0].requires_grad_()
        call(model, inputs)[:, 0].sum().backward()
        return [inputs.grad, *(parameter.grad for parameter in model.parameters())]

    found = gradients(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert_same(found, gradients(lambda model, x: model(x)))


def test_the_autograd_thread_is_traced_and_defers_reductions(layout, device):
    def run(layout):
        model = hp.shard_module(network(), layout, PLAN)
        with hp.trace() as traced:
            with hp.deferred_reduction():
                model(batch(layout)[0])[:, 0].sum().backward()
            model(batch(layout)[0])[:, 1].sum().backward()
        gradients = [parameter.grad.to(device) for parameter in model.parameters()]
        return gradients, [(record.kind, record.bytes) for record in traced.collectives]

    (found, collectives), (expected, on_host) = run(layout), run(hp.Layout(layout.mesh_shape, layout.alias_name))
    assert_same(found, expected)
    assert collectives == on_host


def test_training_resumes_from_a_checkpoint_on_another_mesh(layout, device, tmp_path):
    def job(layout, sharding):
        model = SHARDINGS[sharding](network(dropout=0.4), layout, PLAN)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01, fused=True)}

    first, second = job(layout, "fully_shard"), job(one_rank(device), "shard_module")
    train(*first.values(), *batch(layout))
    hp.save({**first, "random": hp.get_rng_state()}, tmp_path)
    expected = train(*first.values(), *batch(layout))
    hp.set_rng_state(hp.load({**second, "random": hp.get_rng_state()}, tmp_path)["random"])
    assert_same(train(*second.values(), *batch(one_rank(device))), expected)


def test_a_checkpoint_crosses_between_host_and_device(layout, device, tmp_path):
    saved = hp.shard_module(network().bfloat16(), layout, PLAN)
    hp.save(saved, tmp_path)
    on_host = network().bfloat16().requires_grad_(False)
    on_host[0].weight.zero_()
    hp.load(on_host, tmp_path)
    assert devices_of(list(on_host.parameters())) == [{"cpu"}] * 6
    assert_same(dict(saved.state_dict()), dict(on_host.to(device).state_dict()), tolerance=0)


def test_a_save_in_the_background_has_copied_the_device_state(layout, tmp_path):
    model, expected, loaded = (hp.shard_module(network(), layout, PLAN).requires_grad_(False) for _ in range(3))
    pending = hp.save(model, tmp_path, wait=False)
    for each in (model, loaded):
        each[0].weight.zero_()
    pending.wait()
    assert_same(dict(hp.load(loaded, tmp_path).state_dict()), dict(expected.state_dict()), tolerance=0)


def on_one_device(name, device):
    model = build(name).to(device)
    model.tie_weights()  # the move to the stand-in unties them
    return model


@pytest.mark.parametrize(("name", "sharding"), thinned(itertools.product(PLANS, SHARDINGS), 4))
def test_a_transformers_model(name, sharding, layout, device):
    def run(model, tokens):
        output = model(tokens, attention_mask=MASK.to(device), labels=tokens)
        output.loss.backward()
        return output.logits, output.loss, {name: parameter.grad for name, parameter in model.named_parameters()}

    found = run(SHARDINGS[sharding](build(name), layout, PLANS[name]), hp.distribute_tensor(TOKENS, layout("dp", None)))
    assert_same(found, run(on_one_device(name, device), TOKENS.to(device)))


@pytest.mark.skipif(not TAKES_ALL, reason="slow on the stand-in")
@pytest.mark.parametrize("name", PLANS)
def test_a_transformers_model_generates(name, layout, device):
    def text(model):
        return model.generate(TOKENS.to(device), attention_mask=MASK.to(device), max_new_tokens=3, do_sample=False)

    assert_same(text(hp.shard_module(build(name), layout, PLANS[name])), text(on_one_device(name, device)))


@pytest.mark.skipif(not TAKES_ALL, reason="slow on the stand-in")
@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformers_model_with_dropout(autocast, layout, device):
    def run(layout):
        model = hp.fully_shard(build("gpt2").train(), layout, "dp", plan=PLANS["gpt2"])
        tokens = hp.distribute_tensor(TOKENS, layout("dp", None))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters()]

    assert_same(run(layout), run(one_rank(device)), tolerance=5e-2 if autocast else 1e-4)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_ties_and_replaced_parameters_land_on_the_device(sharding, layout, device):
    def changed(model):
        model[3].weight = nn.Parameter(torch.ones(3, 7, device=model[3].weight.device).tril())
        model[4].weight.data = torch.arange(3.0, device=model[4].weight.device)
        return model

    model, plain = network(), network().to(device)
    for each in (model, plain):
        each[4].bias.data = each[3].bias.data
    model, plain = changed(SHARDINGS[sharding](model, layout, PLAN)), changed(plain)
    assert model[3].weight.layout.sharded_axes
    assert_same(
        train(model, sgd(model), *batch(layout)), train(plain, sgd(plain), INPUTS.to(device), LABELS.to(device))
    )


@pytest.mark.parametrize("fully", [False, True])
def test_a_mixture_of_experts(device, fully):
    test_expert_layer.check_model(device, fully, autocast=fully)


@pytest.mark.skipif(not HAS_GPU, reason="the stand-in has no sparse tensors")
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("layout", test_sparse.LAYOUTS)
def test_sparse_gradients(device, layout):
    test_sparse.check_steps(test_sparse.Pair(*layout, device), torch.optim.SparseAdam)
