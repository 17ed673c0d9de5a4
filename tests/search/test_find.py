"""Plans that are found: they are the best, they fit, and they train as one device does."""

import copy
import dataclasses
import functools
import itertools
import math
import re
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.search import find
from hyper_parallel.search.graph import Role
from hyper_parallel.tensor import Why, share_values
from tests.search.models import SLOW, cells, check_training, losses, mesh_of, mlp, transformer
from tests.support.frameworks import F, floats, integers, ms, nn, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

RANKS = Ranks(4, "mpiexec")


@pytest.fixture
def one_trial(monkeypatch):
    """As for a large model, whose plans are too dear to dry-run many."""
    monkeypatch.setattr(find, "_CALLS_TO_TRY", 0)


def on_meta(make):
    with torch.device("meta"):
        return make()


@pytest.mark.parametrize(("batch", "inner"), [(4, 400), (400, 12)])
def test_no_plan_of_a_small_graph_is_quicker_by_dry_run(batch, inner):
    model, step = mlp(batch, inner)
    subject, mesh, layouts = find.Subject(model, step), hp.DeviceMesh((2,), ("x",)), [None, ("x", None), (None, "x")]
    reports = []
    pins = layouts if EXHAUSTIVE else [("x", None)]
    for *entries, axes in itertools.product(layouts[: 2 + EXHAUSTIVE], layouts, layouts, pins, [(), ("x",)]):
        plan = {key: entry for key, entry in zip((":input", "0.weight", "2.weight", "2:output"), entries) if entry}
        if not (axes and {"0.weight", "2.weight"} <= set(plan)):
            reports.append(subject.dry_run(hp.FoundPlan({"x": 2}, plan, axes), mesh, SLOW))
    quickest = min(reports, key=lambda report: report.step_seconds)
    for limit in {quickest.memory.peak, min(report.memory.peak for report in reports)}:
        report = hp.find_plan(model, step, mesh, memory=limit, machine=SLOW).report
        assert report.memory.peak <= limit
        assert report.step_seconds <= 1.002 * min(each.step_seconds for each in reports if each.memory.peak <= limit)


def test_heads_fused_projections_and_repeated_layers_are_found_without_names(one_trial):
    make = functools.partial(transformer, 3, 1)
    found = hp.find_plan(*on_meta(make), {"x": 2}, machine=dataclasses.replace(SLOW, bandwidth=1e12))
    assert all(pattern.startswith(("a", "b.*", "c", ":")) for pattern in found.plan)
    assert set(found.reasons) >= set(found.plan)
    check_training(make, found)
    dims = find.Subject(*make()).along(2).dims
    cuts = {dims.cut((variable, 0)) for variable, shape in enumerate(dims.shapes) if shape == (72, 24)}
    assert cuts == {(3, 8)}


def test_every_call_of_a_transformer_works_in_every_layout_that_is_tried():
    along = find.Subject(*transformer()).along(3)
    assert len(along._outcomes) > 100 and None not in along._outcomes.values()


def test_the_model_and_the_generator_are_left_as_they_are(one_trial):
    model, step = mlp()
    model.last_loss = step(model)  # which deepcopy refuses
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    hp.find_plan(model, step, {"x": 2}, machine=SLOW)
    assert torch.equal(torch.get_rng_state(), state) and not model._forward_hooks
    for name, parameter in model.named_parameters():
        assert type(parameter) is torch.nn.Parameter and parameter.grad is None and torch.equal(parameter, before[name])


def test_the_report_is_the_dry_run_of_the_plan_with_adamw(one_trial):
    found = hp.find_plan(*mlp(), {"x": 2, "y": 1}, bandwidth={"x": 1e12}, flops=1e3)

    def build(mesh):
        model = found.apply(mlp()[0], mesh)
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        mlp()[1](model).backward()
        optimizer.step()
        optimizer.zero_grad()

    report = hp.dry_run(build, lambda *built: step(*built), found.mesh, bandwidth={"x": 1e12}, flops=1e3)
    assert found.plan and (report.bytes, report.seconds) == (found.report.bytes, found.report.seconds)
    assert report.memory.optimizer == found.report.memory.optimizer >= 2 * report.memory.parameters


def test_another_optimizer_needs_less(one_trial):
    found = hp.find_plan(*mlp(), {"x": 1}, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    assert found.report.memory.optimizer == 0 and "Everything is replicated" in str(found)


def test_adafactor_keeps_only_its_statistics_and_leaves_other_values_unread(one_trial):
    found = hp.find_plan(*mlp(), {"x": 1}, optimizer=torch.optim.Adafactor)
    assert found.report.memory.optimizer == 2 * 4 * (40 + 10 + 1)

    def build(mesh):
        model = mlp()[0]
        return model, torch.optim.Adafactor(model.parameters())

    def step(model, optimizer):
        (loss := mlp()[1](model)).backward()
        optimizer.step()
        loss.item()

    with pytest.raises(hp.DataDependentError, match="item"):
        hp.dry_run(build, step, {"x": 1})


def test_a_penalty_on_the_gradient_of_an_input_is_a_loss(one_trial):
    def step(model):
        rows = torch.from_numpy(floats(60, 10)).requires_grad_()
        return torch.autograd.grad(model(rows).sum(), rows, create_graph=True)[0].square().mean()

    found = hp.find_plan(mlp()[0], step, {"x": 2}, machine=SLOW)
    assert found.plan
    check_training(lambda: (mlp()[0], step), found)
    with torch.no_grad(), pytest.raises(RuntimeError, match="gradients are off"):
        hp.find_plan(*mlp(), {"x": 2})


def test_the_tables_know_which_pins_move_and_hold_plain_data_parallelism():
    search = find.Search(find.Subject(*mlp(400)), hp.DeviceMesh((2, 2), ("x", "y")), SLOW, 1)
    space = search._space(None)
    plain = space.data_parallel(math.inf, math.inf)
    assert plain.is_data_parallel and search.written(plain).plan == {":input": {"input": ("x+y", None)}}
    for each in (each for each in plain.made if each.node.op.role is Role.PIN):
        rows = (space.tables.strategies(each, row).values() for row in range(each.table.start, each.table.rows.stop))
        assert each.is_named.tolist() == [any(len(set(one.layouts)) > 1 for one in row) for row in rows]


def test_a_call_of_many_operands_has_strategies_in_proportion():
    model = torch.nn.LSTM(4, 4, 3)
    along = find.Subject(model, lambda model: model(torch.ones(1, 2, 4))[0].sum()).along(2)
    node = max(along.of, key=lambda node: len(node.operands))
    assert len(node.operands) > 12 and len(along.of[node]) < 8 * len(node.operands)


def test_an_impossible_limit_names_the_least_that_does(one_trial):
    make = functools.partial(transformer, 3, 32)
    with pytest.raises(hp.LayoutError, match=r"No plan fits in 1000 B .* of parameters, .* of activations") as caught:
        hp.find_plan(*make(), {"x": 2}, memory=1000, machine=SLOW)
    least = int(re.search(r"(\d+) bytes", str(caught.value))[1])
    assert hp.find_plan(*make(), {"x": 2}, memory=least, machine=SLOW).report.memory.peak <= least
    roomier = hp.find_plan(*make(), {"x": 2}, memory=1.5 * least, machine=SLOW)
    assert 0 < int(re.search(r"(\d) of 3 blocks", str(roomier))[1]) < 3 and roomier.report.memory.peak <= 1.5 * least
    check_training(make, roomier)


def test_a_layer_that_writes_its_buffers_is_not_recomputed():
    def block(norm):
        return torch.nn.Sequential(torch.nn.Linear(4, 4), norm(4), torch.nn.Linear(4, 4))

    class Block(torch.nn.Module):
        def __init__(self, norm, first):
            super().__init__()
            self.inner, self.first = block(norm), first

        def forward(self, x):
            return self.inner(self.first(x))

    kinds = [(torch.nn.LayerNorm, torch.relu), (torch.nn.BatchNorm1d, torch.relu), (torch.nn.LayerNorm, torch.relu_)]
    model = torch.nn.Sequential(*(Block(*kind) for kind in kinds))
    assert find.Subject(model, lambda model: model(torch.ones(3, 4)).sum()).graph.blocks == ["0"]


@pytest.mark.parametrize("make", [functools.partial(transformer, 4), cells], ids=["torch", "mindspore"])
def test_slow_links_and_many_micro_batches_call_for_a_pipeline(one_trial, make):
    found = hp.find_plan(*make(), {"x": 2}, machine=dataclasses.replace(SLOW, bandwidth=1e6), micro_batches=6)
    assert found.pipeline == "x" and len(found.report.stages) == 2
    for plan in found, dataclasses.replace(found, pipeline=None, fully_shard=("x",)):
        model, step = make()
        plan.apply(model, mesh_of(found.mesh))
        result = plan.accumulate(model, lambda _: step(model), [(), ()])  # noqa: B023
        twin = make()[0]
        if isinstance(model, nn.Cell):
            (loss, gradients), expected = result, hp.value_and_grad(lambda: step(twin), twin.trainable_params())()  # noqa: B023
        else:
            (once := step(twin)).backward()
            loss, gradients = result, [each.grad for each in model.parameters()]
            expected = once, [each.grad for each in twin.parameters()]
        for got, single in zip([loss, *gradients], [expected[0], *expected[1]]):
            np.testing.assert_allclose(to_numpy(got), 2 * to_numpy(single), rtol=1e-4, atol=1e-6)


def test_three_axes_are_all_used(one_trial):
    make = functools.partial(mlp, 16, 32)
    found = hp.find_plan(*make(), {"x": 2, "y": 2, "z": 2}, machine=SLOW)
    whole = hp.find_plan(*make(), {"x": 1}, machine=SLOW)
    assert found.report.flops == whole.report.flops / 8
    check_training(make, found)
    with pytest.raises(hp.LayoutError, match="No plan fits"):
        hp.find_plan(*make(), found.mesh, memory=100)


def test_a_users_op_takes_part_through_its_rule_alone(one_trial):
    class ByRows(hp.DistributedOp):
        def infer_layout(self, call):
            x, weight = (each.layout for each in call.tensors)
            if x.splits[1].axes or weight.sharded_axes:
                raise hp.LayoutError("by_rows splits only rows.")
            return (x.with_dims({1: weight.splits[1]}),), None

    op = ByRows("by_rows", torch.matmul)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.from_numpy(floats(8, 200)))

        def forward(self, *inputs):
            return op(inputs[1], self.w).square().mean() + inputs[0].sum()

    def make():
        return Model(), lambda model: model(torch.ones(1), torch.from_numpy(floats(64, 8)))

    found = hp.find_plan(*make(), {"x": 2}, machine=SLOW)
    assert found.plan[":input"] == [None, ("x", None)]
    check_training(make, found)


def test_experts_of_transformers_are_routed(one_trial):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=19, num_hidden_layers=2, num_local_experts=4, **sizes)

    def make():
        torch.manual_seed(0)
        tokens = torch.from_numpy(integers(4, 5, high=19))
        return transformers.MixtralForCausalLM(config), lambda model: model(tokens, labels=tokens).loss

    found = hp.find_plan(on_meta(lambda: transformers.MixtralForCausalLM(config)), make()[1], {"x": 2}, machine=SLOW)
    assert "model.layers.*.mlp.experts.down_proj" in found.plan and not found.report.fallbacks
    found.plan["model.layers.?:recompute"] = True
    check_training(make, found)


@pytest.mark.parametrize("framework", ["torch", "mindspore"])
def test_an_input_that_the_model_branches_on_stays_whole(one_trial, framework):
    def forward(self, x, lengths):
        return self.inner(x)[:, : int(lengths.max())] * lengths[:, None]

    def make():
        if framework == "torch":
            model, tensor = type("Model", (torch.nn.Module,), {"forward": forward})(), torch.from_numpy
            model.inner = mlp()[0]
        else:
            model, tensor = type("Model", (nn.Cell,), {"construct": forward})(), ms.Tensor
            model.inner = nn.Dense(10, 40, ms.Tensor(floats(40, 10)), has_bias=False)
        return (
            model,
            lambda model: model(tensor(floats(400, 10)), tensor(np.arange(400, dtype="f") % 3)).square().mean(),
        )

    found = hp.find_plan(*make(), {"x": 2}, machine=SLOW)
    assert found.plan[":input"] == {"x": ("x", None)}
    assert [node.is_fixed for node in find.Subject(*make()).graph.nodes if node.op.role is Role.INPUT] == [False, True]
    check_training(make, found)


@pytest.mark.parametrize("is_known", [True, False])
def test_an_attention_mask_needs_no_values(one_trial, is_known):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=19, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)

    def step(model, tokens=torch.from_numpy(integers(16, 5, high=19))):  # noqa: B008
        return model(tokens, attention_mask=tokens > 2, labels=tokens).loss

    def make():
        torch.manual_seed(0)
        return transformers.BertForMaskedLM(config), step

    dry_step = step if is_known else lambda model: step(model, torch.randint(19, (16, 5)))
    found = hp.find_plan(make()[0], dry_step, {"x": 2}, machine=SLOW)
    assert found.plan[":input"]["input_ids"] == ("x", None)
    check_training(make, found)


def test_transformers_does_not_look_for_padding_in_tokens_that_have_no_values():
    import transformers

    config = transformers.GPT2Config(vocab_size=19, n_embd=8, n_layer=1, n_head=1, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    graph = find.Subject(model, lambda model: model(torch.randint(19, (2, 5))).logits.sum()).graph
    assert graph.blocks == ["transformer.h.0"]


def test_a_step_that_cannot_run_on_stages_gets_another_plan(one_trial):
    def make():
        model = torch.nn.Sequential(mlp(inner=400)[0], mlp(inner=400)[0])
        model.register_buffer("calls", torch.zeros(()))
        return model, lambda model: model(torch.from_numpy(floats(4, 10))).square().mean()

    def counting(model):
        model.calls += 1  # which each stage would do again
        return step(model)

    (model, step), machine = make(), dataclasses.replace(SLOW, bandwidth=1e6, latency=3e-4)
    found = [hp.find_plan(model, each, {"x": 2}, machine=machine, micro_batches=8) for each in (step, counting)]
    assert [each.pipeline for each in found] == ["x", None]
    check_training(make, found[1])


def test_a_compiled_model_is_planned_as_it_runs_eagerly(one_trial):
    model, step = mlp()
    found, eager = (hp.find_plan(each, step, {"x": 2}, machine=SLOW) for each in (hp.compile(mlp()[0]), model))
    assert found == eager and found.report.bytes == eager.report.bytes


def test_the_dry_run_of_stages_that_take_turns_logs_nothing(capfd):
    mesh = hp.DeviceMesh((2,), ("x",))
    assert find.Subject(*cells(4)).dry_run(hp.FoundPlan({"x": 2}, {}, pipeline="x"), mesh, SLOW).stages
    assert "WARNING" not in capfd.readouterr().err


def test_a_reason_names_the_call_and_not_the_last_op_in_it(one_trial):
    def step(model):
        return model(*[torch.ones(2, 1, 64)] * 3)[0].sum()

    found = hp.find_plan(torch.nn.MultiheadAttention(64, 2), step, {"x": 2}, machine=SLOW)
    assert "multi_head_attention_forward" in found.reasons["in_proj_weight"]


@RANKS.test_each(["torch", "mindspore"])
def test_all_ranks_find_one_plan_and_train_to_one_devices_losses(framework):
    make = functools.partial(transformer if framework == "torch" else cells, 1)
    trials, find._CALLS_TO_TRY = find._CALLS_TO_TRY, 0
    try:
        found = hp.find_plan(*make(), mesh_of({"x": 2, "y": 2} if framework == "torch" else {"x": 4}), machine=SLOW)
    finally:
        find._CALLS_TO_TRY = trials
    assert found.plan
    check_training(make, found)


@RANKS.test
def test_ranks_that_apply_different_plans_raise():
    found = hp.FoundPlan({"x": 4}, {"0.weight": ("x", None)} if hp.current_rank() else {})
    with pytest.raises(hp.LayoutError, match="different plans"):
        found.apply(mlp()[0], mesh_of(found.mesh))


def narrow(framework, count):
    """Four layers, with three features and at most three rows, so that any split leaves one of four ranks empty."""
    weights, rows = [floats(3, 3, seed=seed) for seed in range(4)], floats(count, 3, seed=9)
    if framework == "mindspore":
        layers = [nn.Dense(3, 3, ms.Tensor(each), has_bias=False, activation="tanh") for each in weights]
        return nn.SequentialCell(layers), lambda model: model(ms.Tensor(rows)).square().mean()
    layers = [torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Tanh()) for _ in weights]
    for (layer, _), weight in zip(layers, weights):
        layer.weight.data = torch.from_numpy(weight)
    return torch.nn.Sequential(*layers), lambda model: model(torch.from_numpy(rows)).square().mean()


@RANKS.test
def test_found_pipelines_and_empty_shards_accumulate_to_one_devices_losses():
    """Each rank finds one of the plans alone. Only stages can share out a single row."""
    cases = list(itertools.product(["torch", "mindspore"], [3, 1]))
    machine = dataclasses.replace(SLOW, latency=0.01, flops=1e3)
    with mock.patch.object(find, "_CALLS_TO_TRY", 0):
        own = hp.find_plan(*narrow(*cases[hp.current_rank()]), {"x": 4}, machine=machine, micro_batches=6)
    for case, text in zip(cases, share_values((0, 1, 2, 3), own.to_json(), Why("test", "plans"))):
        found, expected = hp.FoundPlan.from_json(text), losses(*narrow(*case))
        assert found.pipeline if case[1] == 1 else found.plan and not found.pipeline
        for plan in [found] if found.pipeline else [found, dataclasses.replace(found, fully_shard="x")]:
            model, step = narrow(*case)
            plan.apply(model, mesh_of(plan.mesh))
            np.testing.assert_allclose(accumulated(plan, model, step), expected, rtol=2e-5)


def accumulated(found, model, step):
    """As `losses`, with each step in three micro-batches of unequal weight."""
    is_torch, totals = isinstance(model, torch.nn.Module), []
    optimizer = torch.optim.SGD(model.parameters(), 0.005) if is_torch else nn.SGD(model.trainable_params(), 0.005)
    for _ in range(3):
        result = found.accumulate(model, lambda weight: step(model) * weight, [0.5, 0.125, 0.375])
        if is_torch:
            optimizer.step()
            optimizer.zero_grad()
        else:
            optimizer(result[1])
        totals.append(to_numpy(result if is_torch else result[0]))
    return totals


class Cautious(torch.optim.SGD):
    def step(self):
        if self.param_groups[0]["params"][0].grad.isfinite().all():
            super().step()


def sharded():
    model, step = mlp()
    return hp.shard_module(model, mesh_of({"x": 2}), {}), step


def on_a_mesh():
    return mlp()[0], lambda model: model(hp.ones((4, 10), mesh_of({"x": 1}), dtype=torch.float32)).sum()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (mlp, {"memory": "80GB"}, "memory is the bytes"),
        (mlp, {"memory": float("nan")}, "memory is the bytes"),
        (mlp, {"micro_batches": 0}, "positive whole number"),
        (mlp, {"bandwidth": {"y": 1e9}}, r"needs one for \['x'\]"),
        (mlp, {"optimizer": "sgd"}, "must make one from a list"),
        (lambda: (mlp()[0], mlp()[0]), {}, "step must be a function"),
        (lambda: (mlp()[0], lambda model: model(torch.ones(3, 10))), {}, r"a tensor of shape \(3, 10\)"),
        (lambda: (mlp()[0], lambda model: None), {}, "gave a NoneType"),
        (lambda: (mlp()[0], lambda _: mlp()[1](mlp()[0])), {}, "gave one that does not"),
        (lambda: (mlp()[0], lambda model: (loss := mlp()[1](model)).backward() or loss), {}, "has run a backward pass"),
        (mlp, {"optimizer": Cautious}, "Cautious reads values"),
        (mlp, {"bandwidth": {"x": 25}}, "For 25 GB/s, write 25e9"),
        (lambda: (mlp()[0].requires_grad_(False), mlp()[1]), {}, "nothing to train"),
        (sharded, {}, "0.weight is distributed"),
        (on_a_mesh, {}, "give the model plain tensors"),
    ],
)
def test_bad_arguments_are_named(make, options, message):
    with pytest.raises((TypeError, ValueError, hp.DataDependentError), match=message):
        hp.find_plan(*make(), {"x": 2}, **options)


def test_a_step_may_make_its_batch_on_the_meta_device(one_trial):
    def step(model):
        return F.mse_loss(model(torch.empty(64, 10, device="meta")), torch.empty(64, 10, device="meta"))

    found = hp.find_plan(on_meta(mlp)[0], step, {"x": 2}, machine=SLOW)
    assert found.plan and found.report.flops == hp.find_plan(*mlp(64), {"x": 2}, machine=SLOW).report.flops
    assert losses(found.apply(mlp()[0], mesh_of(found.mesh)), mlp()[1]).all()
