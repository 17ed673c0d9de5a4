"""Pipelined PyTorch models against the same models on one device."""

import contextlib
import copy
import random

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.dispatch import fallback
from hyper_parallel.launch.world import current_transport
from tests.support.frameworks import F, torch
from tests.support.processes import Ranks, run_script
from tests.support.stand_in import gloo_in_place_of_nccl

RANKS = Ranks(4, "mpiexec")
PLAN = {"blocks.*.up": hp.ColumnParallel("tp"), "blocks.*.down": hp.RowParallel("tp")}
ROWS = (slice(0, 3), slice(3, 5), slice(5, 7))  # of seven, in three micro-batches


def build(dropout=0.0, checkpoints=False):
    """It has a tied head, a skip connection over all stages, a keyword argument, and an unused parameter."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 9), nn.Linear(9, 6)

        def __call__(self, *args, **kwargs):
            if checkpoints:  # around the hooks, as transformers does it
                return torch.utils.checkpoint.checkpoint(super().__call__, *args, use_reentrant=False, **kwargs)
            return super().__call__(*args, **kwargs)

        def forward(self, x, *, scale):
            return x + F.dropout(self.down(self.up(self.norm(x)).relu()), dropout) * scale

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = nn.Embedding(11, 6), nn.ModuleList(Block() for _ in range(4))
            self.unused, self.head = nn.Linear(1, 1), nn.Linear(6, 11, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            x = first = self.embed(ids)
            for block in self.blocks:
                x = block(x, scale=torch.tensor(0.5))
            return self.head(x + first)

    hp.manual_seed(0)
    return Model()


def mesh_of(**sizes):
    return hp.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def tokens(rows=7, length=5):
    return torch.randint(0, 11, (rows, length), generator=torch.Generator().manual_seed(length))


def loss_of(model):
    return lambda ids: F.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())


def assert_close(found, expected):
    torch.testing.assert_close(found.full_tensor(), expected, atol=2e-5, rtol=1e-4)


def assert_same_gradients(model, reference):
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            assert_close(found.grad, expected.grad)


def assert_step_matches(model, reference, loss_of, batch, parts, **options):
    loss = hp.pipeline_step(loss_of(model), batch, **options)
    expected = sum(map(loss_of(reference), parts))
    expected.backward()
    assert_close(loss, expected.detach())
    assert_same_gradients(model, reference)


def assert_trains(mesh, schedule, stages=None, checkpoints=False, **options):
    model, reference, ids = build(checkpoints=checkpoints), build(), tokens()
    hp.pipeline(model, mesh, "pp", stages, **options)
    assert model.head.weight is model.embed.weight
    batch = ids
    if "dp" in mesh.mesh_dim_names:
        batch = hp.distribute_tensor(ids, hp.Layout.from_device_mesh(mesh)("dp", "None"))
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3) for each in (model, reference)]
    for _ in range(2):
        if schedule is None:
            losses = loss_of(model)(batch), loss_of(reference)(ids)
            for loss in losses:
                loss.backward()
            assert losses[0].item() == pytest.approx(losses[1].item(), 1e-5)
            assert_same_gradients(model, reference)
        else:
            parts = [ids[rows] for rows in ROWS]
            assert_step_matches(model, reference, loss_of, batch, parts, micro_batches=3, schedule=schedule)
        assert_close(*(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model(ids), reference(ids))


@RANKS.everywhere
def test_no_schedule():
    assert_trains(mesh_of(pp=4), None)
    assert_trains(mesh_of(tp=2, pp=2), None, plan=PLAN, checkpoints=True)


@RANKS.everywhere
def test_one_forward_one_backward_with_fewer_micro_batches_than_stages():
    assert_trains(mesh_of(pp=4), "1f1b", checkpoints=True)


@RANKS.everywhere
def test_interleaved_with_replicas():
    assert_trains(mesh_of(dp=2, pp=2), "interleaved", "blocks.[123]")


@RANKS.everywhere
def test_zero_bubble_with_a_plan():
    assert_trains(mesh_of(pp=2, tp=2), "zero_bubble", plan=PLAN)


@RANKS.everywhere
def test_fully_sharded_stages():
    assert_trains(mesh_of(pp=2, dp=2), None, fully_shard="dp")
    assert_trains(mesh_of(pp=2, dp=2), "zero_bubble", 4, fully_shard="dp")


@RANKS.test
def test_checking_does_not_deadlock_a_schedule():
    transport = current_transport()
    before, transport.checking = transport.checking, True
    try:
        assert_trains(mesh_of(dp=2, pp=2), "interleaved", 4)
    finally:
        transport.checking = before


@RANKS.everywhere
def test_micro_batches_of_different_shapes():
    model, parts = hp.pipeline(build(), mesh_of(pp=4)), [tokens(2, 3), tokens(1, 6), tokens(3, 2)]
    assert_step_matches(model, build(), loss_of, parts, parts)


@RANKS.everywhere
def test_values_and_shapes_that_only_one_stage_knows():
    def loss_of(model):
        def loss(ids):
            embedded = model.embed(ids)
            scale = embedded.abs().max().item() + len(embedded[embedded > 1])  # of the first stage, for all
            logits = model(ids)
            total = logits[logits > 0].sum() / scale  # of the last, so the others stop here
            return total.full_tensor() if isinstance(total, hp.DTensor) and total.item() else total

        return loss

    model, reference, ids = hp.pipeline(build(), mesh_of(pp=4)), build(), tokens()
    assert_step_matches(model, reference, loss_of, ids, [ids[rows] for rows in ROWS], micro_batches=3)
    for each in model, reference:
        loss_of(each)(ids).backward()
    assert_same_gradients(model, reference)


@RANKS.everywhere
def test_dropout_depends_on_neither_stages_nor_schedule():
    def losses(mesh, stages=None, schedule="1f1b"):
        model = hp.pipeline(build(dropout=0.3), mesh, "pp", stages)
        return [hp.pipeline_step(loss_of(model), tokens(), 3, schedule).item() for _ in range(2)]

    expected = losses(mesh_of(pp=1, dp=4))
    assert expected[0] != expected[1]
    assert losses(mesh_of(pp=4)) == pytest.approx(expected, 1e-5)
    assert losses(mesh_of(pp=2, dp=2), 4, "zero_bubble") == pytest.approx(expected, 1e-5)
    unscheduled = loss_of(hp.pipeline(build(dropout=0.3), mesh_of(pp=4)))(tokens()).item()
    assert unscheduled == pytest.approx(loss_of(hp.shard_module(build(0.3), mesh_of(dp=4), {}))(tokens()).item(), 1e-5)


@RANKS.everywhere
def test_random_numbers_are_those_of_a_loop_over_the_micro_batches():
    def run(model, step):
        def loss(ids):
            noise = torch.randn(()) + random.random() + np.random.rand()  # for the first stage and for the last
            return (model.blocks[3](model.blocks[0](model.embed(ids) + noise, scale=1), scale=1) * noise).mean()

        hp.manual_seed(1)
        random.seed(1)
        return step(loss).item(), torch.rand(()).item(), random.random(), np.random.rand()

    parts, model = list(tokens().chunk(3)), hp.pipeline(build(0.3), mesh_of(pp=2, dp=2), "pp", 4)
    expected = run(hp.shard_module(build(0.3), mesh_of(dp=4), {}), lambda loss: sum(map(loss, parts)))
    assert run(model, lambda loss: hp.pipeline_step(loss, parts)) == pytest.approx(expected, 1e-5)


@RANKS.everywhere
def test_stages_draw_alike_after_a_read_and_from_unseeded_generators():
    def loss(ids):
        seen.append(random.random())
        value = model(ids).mean()
        return value * 0 + value.item() * 0 + seen[-1] + random.random() * 0  # earlier stages miss this draw

    seen, model = [], hp.pipeline(build(), mesh_of(pp=2, dp=2), "pp", 4)
    random.seed(current_transport().rank)
    for _ in range(2):
        seen.clear()
        total = hp.pipeline_step(loss, tokens(), 3).item()
        assert len(set(seen[1:])) == 3 and total == pytest.approx(sum(set(seen[1:])))
    state = random.getstate(), torch.get_rng_state().tolist()
    hp.pipeline_step(lambda ids: model(ids).sum().item() + torch.zeros(()), tokens(), 3)
    assert state == (random.getstate(), torch.get_rng_state().tolist())


@RANKS.everywhere
def test_ops_on_the_batch_wait_for_no_other_stage():
    def loss_of(model):
        def loss(ids):
            turned = ids.redistribute(grid(("tp", "dp"), None)) if isinstance(ids, hp.DTensor) else ids
            return model(ids).mean() * len(turned[turned > 4]) * ids[ids[:, 0] % len(ids)].sum()

        return loss

    mesh, ids = mesh_of(pp=2, dp=2, tp=1 if current_transport().rank is not None else 2), tokens()
    grid, model = hp.Layout.from_device_mesh(mesh), hp.pipeline(build(), mesh, "pp", 4)
    batch, parts = hp.distribute_tensor(ids, grid("dp", None)), [ids[rows] for rows in ROWS]
    assert_step_matches(model, build(), loss_of, batch, parts, micro_batches=3)


@Ranks(4, "torchrun").test
def test_channels_that_connect_on_first_use():
    """Like NCCL's, a group of gloo's blocks until all its members make it."""
    with gloo_in_place_of_nccl():
        assert_trains(mesh_of(dp=2, pp=2), "interleaved", "blocks.[123]")
        model, parts = hp.pipeline(build(), mesh_of(pp=4)), [tokens()]

        def loss_of(model):
            return lambda ids: model.embed(ids).sum().item() * model(ids).mean()

        assert_step_matches(model, build(), loss_of, parts, parts)

        def writing(model):
            return lambda ids: torch.zeros(()).add_(model(ids).mean()) * model.embed(ids).sum()

        assert_step_matches(hp.pipeline(build(), mesh_of(pp=4)), build(), writing, parts, parts)


def test_a_buffer_is_written_once_for_each_micro_batch_or_the_step_raises():
    nn = torch.nn

    class Counting(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3))
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return super().forward(x).pow(3).sum()

    reference, x = Counting(), torch.randn(8, 3)
    model = hp.pipeline(copy.deepcopy(reference), mesh_of(pp=2), plan={"calls": (None,)})
    assert_step_matches(model, reference, lambda model: model, x, x.chunk(2), micro_batches=2)
    for found, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(found, expected)
    with pytest.raises(hp.LayoutError, match=r"writes to its buffer calls.*plan=\{'calls': \(None,\)\}"):
        hp.pipeline_step(hp.pipeline(Counting(), mesh_of(pp=2)), x, 2)


@RANKS.everywhere
def test_ops_that_pass_no_rule_and_writes_to_new_plain_tensors():
    def loss_of(model):
        def loss(ids):
            first, last = model.embed(ids), model(ids)
            total = torch.zeros(2)
            total[0] = F.embedding_bag(ids.flatten(), model.embed.weight, torch.tensor([0, 3])).sum()
            for hidden in last, first:  # the first stage has work after each write
                total = total + torch.zeros(2).scatter_add_(0, hidden.argmax(2).flatten() % 2, hidden[..., 0].flatten())
            square = last[0, :3, :3] / 50 + torch.eye(3)
            return total.square().sum() / 100 + last.max() + first.min() + torch.linalg.inv(square).sum()

        return loss

    plan, parts = {"embed.weight": ("tp", None)}, [tokens(2), tokens(3)]
    assert_step_matches(hp.pipeline(build(), mesh_of(pp=2, tp=2), plan=plan), build(), loss_of, parts, parts)


def test_a_tensor_from_outside_that_loss_fn_writes_to_is_refused():
    model, count = hp.pipeline(build(), mesh_of(pp=2)), torch.zeros(())
    with pytest.raises(hp.LayoutError, match="write only to tensors that it makes"):
        hp.pipeline_step(lambda ids: count.add_(model(ids).sum().detach()) * 1, tokens(), 2)


def test_large_layers_send_the_gradient_of_their_input_first(monkeypatch):
    from hyper_parallel.frameworks.torch.autograd.passes import TorchPasses

    def add_product(*args):
        sent.append(len(trace.collectives))
        native(*args)

    reference, x = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(2))), torch.randn(4, 256)
    model, sent, native = hp.pipeline(copy.deepcopy(reference), mesh_of(pp=2)), [], TorchPasses.add_product
    monkeypatch.setattr(TorchPasses, "add_product", add_product)
    with hp.trace() as trace:
        assert_step_matches(model, reference, lambda m: lambda x: m(x).square().mean(), x, x.chunk(2), micro_batches=2)
    assert len(sent) == 1 and "backward" in trace.collectives[sent[0] - 1].reason


@RANKS.everywhere
def test_buffers_writes_and_inputs_with_gradients():
    nn = torch.nn

    class Model(nn.Sequential):
        def forward(self, x):
            x = self[1](self[0](x)).clone()
            x += self[3](self[2](x.clone()))  # x is on the first stage
            return x

    def pair():
        torch.manual_seed(0)
        reference = Model(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3))
        return hp.pipeline(copy.deepcopy(reference), mesh_of(pp=2, dp=2), "pp", "2"), reference

    (model, reference), x = pair(), torch.randn(8, 3)
    assert_step_matches(model, reference, lambda m: lambda x: m(x).pow(3).sum(), x, x.chunk(2), micro_batches=2)
    for found, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(found, expected)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for each, given in zip(pair(), inputs):
        each(given).pow(3).sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad, atol=1e-4, rtol=1e-4)


@RANKS.everywhere
def test_from_the_meta_device():
    def declared():
        with torch.device("meta"):
            return build()

    expected = hp.shard_module(declared(), mesh_of(dp=4), {})(tokens()).full_tensor()
    assert_close(hp.pipeline(declared(), mesh_of(pp=2, dp=2), fully_shard="dp")(tokens()), expected)


@RANKS.everywhere
def test_autocast_and_ops_without_rules():
    def loss_of(model):
        def loss(ids):
            with torch.autocast("cpu"):
                hidden = model.blocks[0].up(model.embed(ids))
            assert hidden.dtype == torch.bfloat16
            with pytest.warns(hp.FallbackWarning) if model is pipelined else contextlib.nullcontext():
                fallback.warned.clear()
                hidden = torch.fft.rfft(hidden.float()).real if model is not pipelined else whole_op(hidden.float())
            return (model(ids).mean() * hidden.mean()).square()

        return loss

    def whole_op(x):
        return fallback.fall_back("spectrum", lambda x: torch.fft.rfft(x).real, (x,), {})

    pipelined, reference, parts = hp.pipeline(build(), mesh_of(pp=4)), build(), [tokens()]
    assert_step_matches(pipelined, reference, loss_of, parts, parts)
    for each in pipelined, reference:
        loss_of(each)(tokens()).backward()
    assert_same_gradients(pipelined, reference)


def test_a_step_sends_a_tied_weight_once_and_sums_gradients_once():
    mesh = mesh_of(pp=2, dp=2)
    model, batch = hp.pipeline(build(), mesh), hp.distribute_tensor(tokens(8), mesh, [hp.Replicate(), hp.Shard(0)])
    with hp.trace() as trace:
        hp.pipeline_step(lambda ids: model(ids).sum(), batch, 4)
    reasons = [event.reason for event in trace.collectives]
    assert sum("tied" in reason for reason in reasons) == 2
    assert sum("replicas are summed" in reason for reason in reasons) == 2  # one for each stage
    assert sum("enters a later stage" in reason for reason in reasons) == 4 * 2 * 2  # and the skip, there and back


def test_a_step_without_gradients_gives_a_tied_weight_none():
    model = hp.pipeline(build(), mesh_of(pp=2))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_close(hp.pipeline_step(loss_of(model), [tokens()]), loss_of(build())(tokens()))
    assert all(each.grad is None for each in model.parameters())


def test_a_stack_of_layers_inside_a_list_is_cut_too():
    nn = torch.nn
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 4, enable_nested_tensor=False)
    hp.pipeline(nn.Sequential(nn.Embedding(3, 4), stack, nn.Linear(4, 3)), mesh_of(pp=2))
    assert [layer.linear1.weight.device_mesh.number for layer in stack.layers] == [0, 0, 1, 1]


def test_stages_follow_the_order_in_which_modules_run():
    nn = torch.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.LayerNorm(3)
            self.layers, self.norm = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), nn.LayerNorm(3)

        def prepared(self, x):
            return self.norm(x)

        def forward(self, x):
            return self.head(self.layers(self.prepared(x))).sum()

    for stages in None, "layers.1":
        model = hp.pipeline(Model(), mesh_of(pp=2), "pp", stages)
        with hp.trace() as trace:
            hp.pipeline_step(model, [torch.ones(2, 3)])
        assert sum("enters a later stage" in each.reason for each in trace.collectives) == 2  # there and back


def test_stages_are_balanced_by_products():
    model = hp.pipeline(build(), mesh_of(pp=2))
    ranks = {name: parameter.device_mesh.rank_list for name, parameter in model.named_parameters()}
    assert [ranks[f"blocks.{i}.up.weight"] for i in range(4)] == [(0,), (0,), (1,), (1,)]
    assert ranks["embed.weight"] == (0,)
    assert_close(copy.deepcopy(model)(tokens()), build()(tokens()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stages": 3}, hp.LayoutError, "has 2 ranks, but stages is 3"),
        ({"stages": 12}, hp.LayoutError, "too few for 12 stages"),
        ({"stages": "blocks.[12]"}, hp.LayoutError, "into 3 stages"),
        ({"stages": [1, 2]}, TypeError, "must be a number, or patterns"),
        ({"fully_shard": "pp"}, hp.LayoutError, "cannot use it"),
        ({"layers": "blocks.*"}, TypeError, "only hp.fully_shard takes"),
        ({"plan": {"embed.weight": ("pp", "None")}}, hp.LayoutError, "must lie within stage 0"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = build()
    with pytest.raises(error, match=message):
        hp.pipeline(model, mesh_of(pp=2, dp=2), **options)
    assert not any(isinstance(each, hp.DTensor) for each in model.parameters())


def test_what_a_schedule_cannot_do_is_refused():
    mesh, ids, weight = mesh_of(pp=2, dp=1), tokens(), torch.ones((), requires_grad=True)
    model, other = hp.pipeline(build(), mesh), hp.pipeline(build(), mesh, "pp", 4)
    spread, across = hp.distribute_tensor(weight, mesh), hp.distribute_tensor(ids, mesh, [hp.Shard(0), hp.Replicate()])
    for message, loss_fn in {
        "called no pipelined model": loss_of(build()),
        "must return one number": model,
        "lies on no stage": lambda ids: model(ids).sum() * weight,
        "but lies on no stage": lambda ids: model(ids).sum() * spread,
        "which had to stop at": lambda ids: model(ids).sum().item() * model(ids).sum(),
        "only go on to later stages": lambda ids: model(ids).sum().redistribute(model.embed.weight.device_mesh),
        "at other micro-batches": lambda ids: model(ids).redistribute(mesh),
        "needs a collective along 'pp'": lambda ids: model(across).sum(),
        "Give them the same stages": lambda ids: model(ids).sum() + other(ids).sum(),
        "inside another": lambda ids: model(ids).sum() + hp.pipeline_step(model, ids, 1),
    }.items():
        with pytest.raises((hp.LayoutError, TypeError), match=message):
            hp.pipeline_step(loss_fn, ids, 2)
    for message, arguments in {
        r"batch\['a'\] has 7, batch\['b'\] has 2": ({"a": ids, "b": ids[:2]}, 2),
        "at least 1": (ids, 0),
        "must be a list of micro-batches": (ids,),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            hp.pipeline_step(loss_of(model), *arguments)
    with pytest.raises(TypeError, match="is for MindSpore"):
        hp.pipeline_step(loss_of(model), ids, 2, params=model.parameters())
    with pytest.raises(hp.LayoutError, match="not sharded yet"):
        hp.pipeline(model, mesh)
    with pytest.raises(hp.LayoutError, match="sub-mesh"):
        hp.pipeline(build(), mesh["pp"])


@pytest.mark.processes
def test_a_fault_in_one_stage_ends_all_ranks_with_its_cause(tmp_path):
    script = tmp_path / "fault.py"
    script.write_text(
        "import torch, hyper_parallel as hp\n"
        "mesh = hp.init_device_mesh('cpu', (2,), mesh_dim_names=('pp',))\n"
        "torch.manual_seed(0)\n"
        "model = hp.pipeline(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), mesh, stages='1')\n"
        "loss = lambda batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])\n"
        "hp.pipeline_step(loss, (torch.ones(4, 2), torch.tensor([0, 1, 0, 1])), 4)\n"
        "hp.pipeline_step(loss, (torch.ones(4, 2), torch.tensor([0, 1, 7, 1])), 4)\n"
    )
    status, output = run_script(2, [script], "torchrun", timeout=120)
    assert status != 0
    assert "Rank 1 failed" in output
    assert "out of bounds" in output
    assert "forward of micro-batch 2 on stage 1" in output
