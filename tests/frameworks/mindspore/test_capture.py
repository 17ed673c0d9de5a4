"""hp.compile in MindSpore, against eager calls of the same step."""

import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base import is_array, tree
from hyper_parallel.capture import CallOut
from tests.support.compiling import rewriting
from tests.support.frameworks import floats, integers, mint, ms, nn, ops

PLAN = {"0": hp.ColumnParallel("tp"), "3": hp.RowParallel("tp")}


@pytest.fixture
def layout():
    return hp.Layout((2, 2), ("dp", "tp"))


def rows(layout, seed, count=3):
    return hp.distribute_tensor(ms.Tensor(floats(count, 4, seed=seed)), layout("dp", None))


def network(layout, shard=hp.shard_module):
    model = nn.SequentialCell(nn.Dense(4, 5), nn.Tanh(), nn.Dropout(p=0.3), nn.Dense(5, 4)).set_train()
    for seed, parameter in enumerate(model.trainable_params()):
        parameter.set_data(ms.Tensor(floats(*parameter.shape, seed=seed)))
    return shard(model, layout.mesh, PLAN)


def fully_sharded(model, mesh, plan):
    return hp.fully_shard(model, mesh, "dp", plan=plan)


def values(result):
    return [(getattr(x, "layout", None), x.dtype, x.asnumpy().tobytes()) for x in tree.leaves(result, is_array)]


def outcomes(step, calls, state):
    hp.manual_seed(1)
    found = []
    for arguments in calls():
        with hp.trace() as traced:
            result = step(*arguments)
        records = [(each.kind, each.axes, each.bytes, each.op, each.module) for each in traced.collectives]
        found.append((values((result, arguments, state)), records))
    return found, hp.get_rng_state()["mindspore"].tobytes()


def assert_replays(make, calls, replayed=True):
    """`make` gives a step and its state. The compiled one must do just what the eager one does."""
    eager, (step, state) = outcomes(*(lambda step, state: (step, calls, state))(*make())), make()
    compiled = hp.compile(step)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if replayed else "ignore", hp.CompileWarning)
        assert outcomes(compiled, calls, state) == eager
    assert bool(compiled.compile_statistics.replayed) == replayed
    return compiled


def batches(layout, count=4):
    return lambda: [(rows(layout, seed), rows(layout, 9 - seed)) for seed in range(count)]


def test_a_cell_is_replayed_without_dispatch_and_differentiated_later(layout, monkeypatch):
    model = network(layout).set_train(False)
    compiled, weights, x = hp.compile(model), model.trainable_params(), rows(layout, 0)
    assert isinstance(compiled, nn.SequentialCell) and compiled.trainable_params()[0] is weights[0]
    for _ in range(3):
        ours, theirs = (hp.value_and_grad(lambda x, f=f: f(x).square().sum(), weights)(x) for f in (compiled, model))
        assert values(ours) == values(theirs)
    expected = values([model(x), compiled(x)])[:1]
    with monkeypatch.context() as patch:
        patch.setattr("hyper_parallel.dispatch.executor.Executable.run", None)
        result = compiled(x)
    assert values(result) == expected


def test_calls_whose_types_are_found_by_trial_are_replayed_with_no_dispatch(layout):
    def step(x, y):
        return x.sum(1), (x * y).mean(), x.astype(ms.float16), y.astype(ms.float32)

    compiled = assert_replays(lambda: (step, ()), batches(layout))
    assert not any(isinstance(node, CallOut) for node in compiled.cache.recordings[0].tape.nodes)


def with_hp(model, loss):
    optimizer = nn.AdamWeightDecay(model.trainable_params(), nn.ExponentialDecayLR(0.1, 0.5, 1))

    def step(x, y):
        value, gradients = hp.value_and_grad(lambda: loss(model(x), y), optimizer.parameters)()
        optimizer(ops.clip_by_global_norm(gradients, 0.5))
        return value

    return step


def with_ms(model, loss):
    optimizer = nn.SGD(model.trainable_params(), 0.1, 0.9)
    forward = ms.value_and_grad(lambda x, y: (loss(model(x), y), x + 1), 0, optimizer.parameters, has_aux=True)

    def step(x, y):
        value, (of_input, gradients) = forward(x, y)
        optimizer(gradients)
        return value, of_input

    return step


def with_cell(model, loss):
    return nn.TrainOneStepCell(nn.WithLossCell(model, loss), nn.SGD(model.trainable_params(), 0.1), 2.0)


def with_loss_scale(model, loss):
    scale = nn.DynamicLossScaleUpdateCell(4.0, 2, 2)
    return nn.TrainOneStepWithLossScaleCell(nn.WithLossCell(model, loss), nn.SGD(model.trainable_params(), 0.1), scale)


def recomputed(model, loss):
    model[0].recompute()
    return with_hp(model, lambda x, y: ms.recompute(lambda x: loss(ops.dropout(x, 0.2), y), x, use_reentrant=False))


def mixed(level):
    return lambda model, loss: with_hp(ms.amp.auto_mixed_precision(model, level), loss)


@pytest.mark.parametrize(
    ("trainer", "shard"),
    [
        *((each, hp.shard_module) for each in (with_hp, with_ms, with_loss_scale, mixed("O3"), mixed("auto"))),
        *((each, fully_sharded) for each in (with_cell, recomputed)),
    ],
)
def test_training_steps(layout, trainer, shard):
    def make():
        model = network(layout, shard)
        return trainer(model, nn.MSELoss()), model.trainable_params()

    assert_replays(make, batches(layout, 5))


def test_an_optimizer_is_replayed_and_follows_its_settings(layout, monkeypatch):
    def run(compile_):
        weights = network(layout).trainable_params()
        optimizer, gradients = nn.AdamWeightDecay(weights, 0.1), tuple(weight * 2 for weight in weights)
        step = compile_(lambda gradients: optimizer(gradients))
        for _ in range(3):
            step(gradients)
        ops.assign(optimizer.learning_rate, ms.Tensor(0.5))
        with monkeypatch.context() as patch:
            if compile_ is hp.compile:
                patch.setattr("hyper_parallel.dispatch.executor.Executable.run", None)
            step(gradients)
        optimizer.beta1 = ms.Tensor([0.1])
        optimizer.optim_filter = (False, *optimizer.optim_filter[1:])
        step(gradients)
        return values(weights)

    assert run(hp.compile) == run(lambda step: step)


@pytest.mark.parametrize("small_bytes", [0, 1000])
def test_collectives_are_merged_and_overlapped(layout, small_bytes):
    def run(compile_):
        gather = compile_(lambda x, y: [each.redistribute(layout(None, None)).tanh() for each in (x, y.exp(), x, y)])
        step = hp.value_and_grad(lambda x, y: ops.stack(gather(x, y)).square().sum(), grad_position=(0, 1))
        return outcomes(step, batches(layout, 3), ())[0][-1]

    with rewriting(small_bytes):
        (found, records), (expected, eager_records) = run(hp.compile), run(lambda step: step)
    assert found == expected and len(eager_records) - len(records) == (3 if small_bytes else 1)


def written(x, plain):
    x[0] = plain[1]
    plain[:, 0] = 2.0
    plain.assign_value(plain * 2)
    return x.data, plain.data


def branching(x, plain):
    return x * 2 if plain.sum() > 0 else x - float(x.sum())


STEPS = {
    "subscripts": lambda x, p: (x[1:] + p[0], p[..., None], list(p), x[ms.Tensor([2, 0])]),
    "sequences": lambda x, p: (ops.stack([x, p]), ops.addn([p, p]), ops.cat([p, x]), mint.cat([p, p])),
    "constructors": lambda x, p: x + ms.Tensor(p) + ms.Tensor.from_numpy(np.ones(4, np.float32)) + ops.arange(4),
    "plain on the left": lambda x, p: (p.mul(x), p @ x.T, 1 - p, -p, p.sum(axis=1), ops.Sort()(p)),
    "one name in two forms": lambda x, p: (x.reshape(2, 6), ops.reshape(x, (4, 3)), x.sum(0), mint.sum(x, 1)),
    "sizes from values": lambda x, p: (p[p > 0].shape[0] * x, ops.nonzero(x > 0), ops.ones(3)[: (p[0, :3] > 0).sum()]),
    "writes": written,
    "branches": branching,
}


@pytest.mark.parametrize("name", STEPS)
def test_calls_that_reach_no_hook_are_not_stale(layout, name):
    def calls():
        return [(rows(layout, seed), ms.Tensor(floats(3, 4, seed=seed))) for seed in (0, 1, 2, 0, 1, 2)]

    assert_replays(lambda: (STEPS[name], ()), calls)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, p: x * float(p.asnumpy().sum()),
        lambda x, p: x + ms.Tensor.__base__.sum(p),
        lambda x, p: x + ops.dropout(p, 0.5) * 0,
    ],
)
def test_what_cannot_be_recorded_runs_eagerly(layout, step):
    def calls():
        return [(rows(layout, seed), ms.Tensor(floats(3, 4, seed=seed))) for seed in range(5)]

    assert_replays(lambda: (step, ()), calls, replayed=False)


def test_changes_of_the_model_are_noticed(layout):
    model, x = network(layout), rows(layout, 0)
    compiled = hp.compile(model)
    changes = [
        lambda: model.set_train(False),
        lambda: model[0].weight.set_data(ms.Tensor(floats(5, 4, seed=7))),
        lambda: model[0].register_forward_hook(lambda cell, args, output: output * 3),
        lambda: model.append(nn.ReLU()),
        lambda: model.to_float(ms.float16),
    ]
    for change in changes:
        change()
        assert values([compiled(x), compiled(x), compiled(x)]) == values([model(x)] * 3)
    assert compiled.compile_statistics.replayed >= len(changes)


def test_a_sum_that_a_replay_has_paid_is_not_paid_again(layout):
    def run(compile_):
        model = network(layout).set_train(False)
        forward = compile_(lambda x: (y := model(x), y.tanh()))

        def loss(x):
            pending, settled = forward(x)
            return (pending.exp() + settled).sum()

        return outcomes(hp.value_and_grad(loss, model.trainable_params()), lambda: [(rows(layout, 0),)] * 3, ())

    assert run(hp.compile) == run(lambda step: step)


def test_experts_with_changing_routes(layout):
    def make():
        up, down = (hp.distribute_tensor(ms.Tensor(floats(4, 4, 4, seed=s)), layout("dp", None, None)) for s in (0, 1))
        weights = [ms.Parameter(up, "up"), ms.Parameter(down, "down")]

        def loss(x, chosen):
            return hp.experts(x, chosen, x[:, :2], *weights, activation=ops.tanh).square().sum()

        return hp.value_and_grad(loss, weights), weights

    def calls():
        chosen = (ms.Tensor(integers(3, 2, high=4, seed=seed)) for seed in range(4))
        return [(rows(layout, 0), hp.distribute_tensor(each, layout("dp", None))) for each in chosen]

    assert_replays(make, calls)


def test_inductor_is_refused(layout):
    with pytest.raises(ValueError, match=r"mindspore has no backend 'inductor'. Use one of \['eager'\]"):
        hp.compile(ops.tanh, backend="inductor")(rows(layout, 0))
