"""Where a backward pass sums, and what it overlaps. Most scenarios run simulated and on four processes."""

import copy
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.frameworks.torch.autograd import planning
from hyper_parallel.layout import current_rank
from hyper_parallel.tensor.gradients import borders, placement
from hyper_parallel.tensor.gradients.roles import Product
from tests.frameworks.torch.autograd.test_gradients import L, randn, whole
from tests.support.overlap import at_small_scale, without_overlap
from tests.support.processes import Ranks

RANKS = Ranks(4, "mpiexec")
IDS = torch.tensor([3, 90, 3])  # uneven over two ranks
TABLE_BYTES = 101 * 32 * 8


def everywhere(scenario):
    return RANKS.everywhere(at_small_scale()(scenario))


def tied(table, inner, ids=IDS):
    """Between the two uses of the table, a sharded layer makes the ranks' gradients differ."""
    x = F.embedding(ids, table)
    x += 1
    return F.linear(((x @ inner).sin() @ inner.T).tanh(), table).logsumexp(-1).sum()


def large_collectives(program, table_layout=None):
    """The axes of the collectives that carry the table's gradient, once `program` has matched one device."""
    plain = [randn(101, 32).requires_grad_(), (randn(32, 5, seed=1) / 4).requires_grad_()]
    spread = [hp.distribute_tensor(x, at) for x, at in zip(plain, (table_layout or L(None, None), L(None, "tp")))]
    with hp.trace() as traced:
        actual = [*(program(*spread) or ()), *(x.grad for x in spread)]
    for found, wanted in zip(actual, [*(program(*plain) or ()), *(x.grad for x in plain)], strict=True):
        assert_close(found if found is None else whole(found), wanted if wanted is None else whole(wanted))
    return [record.axes for record in traced.collectives if record.bytes >= TABLE_BYTES]


@everywhere
def test_a_tied_table_is_never_all_reduced():
    def steps(table, inner):
        kept = []  # each step's graph stays alive, and with it the alias
        for _ in range(3):
            kept.append(tied(table, inner))
            kept[-1].backward()
            table.data = table.data - 0.01 * table.grad

    assert large_collectives(steps) == []
    assert large_collectives(lambda *leaves: torch.autograd.grad(tied(*leaves), leaves)) == []
    assert large_collectives(lambda *leaves: (tied(*leaves) * tied(*leaves, IDS[:0]).exp()).backward()) == []
    for again in (False, True):

        def recomputed(table, inner, again=again):
            checkpoint(lambda x: tied(table, x), inner, use_reentrant=again).backward()

        assert large_collectives(recomputed) == []


@everywhere
def test_only_the_axes_along_which_all_operands_are_replicas_are_spared():
    def batched(table, inner):
        ids = hp.distribute_tensor(IDS, L("dp")) if isinstance(table, hp.DTensor) else IDS
        tied(table, inner, ids).backward()

    assert large_collectives(batched) == [("dp",)]
    assert large_collectives(lambda *leaves: tied(*leaves).backward(), L("dp", None)) == []


@everywhere
def test_any_other_use_of_the_weight_is_all_reduced():
    def also(table, inner):
        (tied(table, inner) + (table @ inner).square().sum()).backward()

    def accumulated(table, inner):
        with hp.deferred_reduction():
            (table @ inner).square().sum().backward()
        tied(table, inner).backward()

    def long(table, inner):
        tied(table, inner, torch.arange(101).repeat(2)).backward()

    assert large_collectives(also) == large_collectives(long)[-1:] == [("tp",)]  # along dp, all work is replicated
    assert large_collectives(accumulated) == [("dp", "tp")]


@everywhere
def test_gradients_that_are_views_of_one_tensor_are_scaled_once_each():
    def program(rows, first, second, third, fourth):
        (first[None] + second[None]).square().sum().backward()
        (rows @ ((third * 2)[None] + fourth[None]).mT).square().sum().backward()  # a bucket starts before the end

    plain = [randn(3, 40), *(randn(4, 40, seed=seed).requires_grad_() for seed in (1, 2, 3, 4))]
    spread = [hp.distribute_tensor(x, L(None if x.requires_grad else "dp", None)) for x in plain]
    program(*plain), program(*spread)
    assert_close([whole(x.grad) for x in spread[1:]], [x.grad for x in plain[1:]])


@at_small_scale()
def test_a_hook_that_writes_its_gradient_does_not_reach_a_postponed_product():
    def program(x, scale, first, second):
        h = (x * scale).redistribute(L("dp", None)) if isinstance(x, hp.DTensor) else x * scale
        y = h @ first
        y.register_hook(lambda grad: grad.mul_(3))
        (y + h @ second).sin().sum().backward()

    plain = [randn(2, 40), *(randn(*shape, seed=len(shape)).requires_grad_() for shape in ([40], [40, 4], [40, 4]))]
    layouts = L("dp", "tp"), L("tp"), L(None, "tp"), L(None, "tp")
    spread = [hp.distribute_tensor(x, layout) for x, layout in zip(plain, layouts)]
    program(*plain), program(*spread)
    assert_close([whole(x.grad) for x in spread[1:]], [x.grad for x in plain[1:]])


@pytest.mark.parametrize(("rows", "is_put_off"), [(511, False), (512, True)])
def test_a_weights_gradient_is_put_off_only_if_that_hides_enough_work(rows, is_put_off):
    x = hp.distribute_tensor(torch.ones(rows, 256), L("dp", None)).requires_grad_()
    weight = hp.distribute_tensor(torch.ones(256, 256), L("tp", None)).requires_grad_()
    result = F.linear(x, weight)
    assert isinstance(getattr(result.shards[0].grad_fn, "label", None), Product) == is_put_off
    result.sum().backward()
    assert whole(weight.grad).eq(rows).all() and whole(x.grad).eq(256).all()


def test_a_pass_with_nothing_distributed_is_not_planned(monkeypatch):
    monkeypatch.setattr(planning, "planned", mock.Mock(wraps=planning.planned))
    monkeypatch.setattr(planning, "_meaning", mock.Mock(wraps=planning._meaning))
    monkeypatch.setattr(borders, "has_exits", threading.Event())
    plain = randn(3).requires_grad_()
    spread = hp.distribute_tensor(plain, L("dp"))
    plain.sum().backward()
    assert not planning._meaning.called
    loss = spread.full_tensor().sum()
    plain.sum().backward()
    assert not planning.planned.called
    loss.backward()
    assert planning.planned.call_count == 1


@everywhere
def test_a_weight_that_is_listed_twice_gets_its_gradient_twice():
    large_collectives(lambda table, inner: torch.autograd.grad(tied(table, inner), [table, table]))


@everywhere
def test_a_weight_that_was_converted_is_reached_while_an_older_graph_lives():
    def converted(table, inner):
        older = tied(table, inner)
        table.data = table.data.float()
        table.data = table.data.double()
        return older, *torch.autograd.grad(tied(table, inner), [table])

    assert large_collectives(converted) == []


@everywhere
def test_second_derivatives_reach_the_weight_unequal():
    def penalised(table, inner):
        [slope] = torch.autograd.grad(tied(table, inner), [inner], create_graph=True)
        slope.square().sum().backward()
        tied(table, inner).backward()

    assert large_collectives(penalised) == [("dp", "tp")]  # and the pass after it is spared again


@at_small_scale()
def test_a_plan_serves_only_graphs_of_its_form(monkeypatch):
    placing = mock.Mock(wraps=placement.placed_sums)
    monkeypatch.setattr("hyper_parallel.tensor.gradients.planning.placed_sums", placing)

    def crossed(is_late):
        def program(table, inner):
            first, second = table.sin(), table.cos().detach()
            early, late = (second, first) if is_late else (first, second)
            ((early @ inner).sum() + late.sum()).backward()

        return program

    for program in (lambda table, inner: tied(table, inner).backward(), crossed(True), crossed(False)):
        assert large_collectives(program) == large_collectives(program)
    assert placing.call_count == 3


@at_small_scale()
def test_the_weight_is_freed_with_its_graph():
    table = hp.distribute_tensor(randn(101, 32).requires_grad_(), L(None, None))
    F.embedding(IDS, table).sum().backward()
    shard = weakref.ref(table.shards[0])
    del table
    gc.collect()
    assert shard() is None


@at_small_scale()
def test_a_dry_run_reports_the_same_collectives():
    def step(_=None):
        table, inner = (
            hp.distribute_tensor(torch.zeros(shape, requires_grad=True), layout)
            for shape, layout in (((101, 32), L(None, None)), ((32, 5), L(None, "tp")))
        )
        tied(table, inner, torch.zeros(3, dtype=torch.int64)).backward()

    with hp.trace() as traced:
        step()
    report = hp.dry_run(lambda mesh: mesh, step, L.mesh)
    assert [(each.op, each.bytes) for each in report.collectives] == [(e.op, e.bytes) for e in traced.collectives]
    assert "embedding" in [each.op for each in report.collectives]


class Block(torch.nn.Module):
    """Its norms are fused and written out, and each of its products has another spelling."""

    def __init__(self, hidden):
        super().__init__()
        self.norm, self.scale = torch.nn.LayerNorm(8), torch.nn.Parameter(torch.rand(8))
        self.q, self.k, self.out = torch.nn.Linear(8, hidden), torch.nn.Linear(8, hidden), torch.nn.Linear(hidden, 8)
        self.up, self.gate, self.shift, self.down = (
            torch.nn.Parameter(torch.randn(shape) / 4) for shape in ((8, hidden), (8, hidden), hidden, (hidden, 8))
        )

    def forward(self, x):
        y = self.norm(x)
        x = x + self.out(self.q(y).sin() * self.k(y))
        x = x.redistribute(x.layout.with_pending(())) if isinstance(x, hp.DTensor) else x
        y = (1 + self.scale) * (x * x.square().mean(-1, keepdim=True).rsqrt())
        return x + (torch.addmm(self.shift, y, self.up).tanh() * (y @ self.gate)) @ self.down


class Model(torch.nn.Module):
    def __init__(self, hidden=5):
        super().__init__()
        self.embed, self.unused, self.norm = torch.nn.Embedding(99, 8), torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)
        self.blocks = torch.nn.ModuleList(Block(hidden) for _ in range(3))

    def forward(self, ids, call=lambda block, x: block(x)):
        x = self.embed(ids)
        for block in self.blocks:
            x = call(block, x)
        return F.linear(self.norm(x), self.embed.weight).logsumexp(-1).sum()


PLAN = {
    **dict.fromkeys(("blocks.*.q", "blocks.*.k"), hp.ColumnParallel("tp")),
    **dict.fromkeys(("blocks.*.up", "blocks.*.gate"), (None, "tp")),
    "blocks.*.out": hp.RowParallel("tp"),
    "blocks.*.shift": ("tp",),
    "blocks.*.down": ("tp", None),
}


def models(hidden=5, rows=3):
    """The model and its batch, on one device and split over both axes."""
    torch.manual_seed(0)
    plain, ids = Model(hidden).double(), torch.arange(rows) * 4 % 11
    return (plain, ids), (hp.shard_module(copy.deepcopy(plain), L.mesh, PLAN), hp.distribute_tensor(ids, L("dp")))


def gradients(program, model, ids):
    found = [*(program(model, ids) or ()), *(each.grad for each in model.parameters())]
    return [each if each is None else whole(each) for each in found]


def backward(model, ids):
    model(ids).backward()


def with_hooks(model, ids):
    seen = []

    def call(block, x):
        x = block(x)
        x.register_hook(lambda grad: grad * 2)
        return x

    model.blocks[1].q.weight.register_hook(lambda grad: grad + 1)
    model.blocks[2].scale.register_post_accumulate_grad_hook(lambda scale: seen.append(scale.grad.clone()))
    model(ids, call).backward()
    return seen


def reading_on_the_way(model, ids):
    """The hook runs when the last block's gradients are complete, and one of them is being put off."""
    seen, block = [], model.blocks[2]

    def look(_):
        seen.extend(each.grad.clone() for each in (block.q.weight, block.down))
        block.up.grad = None

    block.norm.register_forward_hook(lambda _, __, y: y.register_hook(look) and None)
    backward(model, ids)
    return seen


def deferring(model, ids):
    with hp.deferred_reduction():
        backward(model, ids)
    backward(model, (ids + 1) % 11)
    backward(model, ids)


def recomputing(is_reentrant):
    return lambda model, ids: model(ids, lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant)).backward()


def penalising(model, ids):
    slopes = torch.autograd.grad(model(ids), list(model.blocks[1].parameters()), create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()


def asking_for_some(model, ids):
    loss = model(ids)
    loss.backward(inputs=list(model.blocks[1:].parameters()), retain_graph=True)
    return torch.autograd.grad(loss, [model.embed.weight, model.blocks[0].scale, model.blocks[0].up])


def from_a_plain_loss(model, ids):
    loss = model(ids)
    (loss.full_tensor() if isinstance(loss, hp.DTensor) else loss).sqrt().backward()


def sharing_a_block(model, ids):
    model(ids, lambda _, x: model.blocks[0](x)).backward()


def raising(model, ids):
    def call(block, x):
        if block is model.blocks[0]:
            x.register_hook(lambda _: 1 / 0)
        return block(x)

    with pytest.raises(ZeroDivisionError):
        model(ids, call).backward()
    for each in model.blocks[2].parameters():
        each.grad = None  # without reading it first
    model.zero_grad()
    backward(model, ids)


PROGRAMS = [
    *(backward, with_hooks, reading_on_the_way, deferring, recomputing(False), recomputing(True)),
    *(penalising, asking_for_some, from_a_plain_loss, sharing_a_block, raising),
]


@everywhere
def test_a_planned_pass_gives_the_gradients_of_one_device():
    for turn, program in enumerate([*PROGRAMS, backward]):
        plain, spread = models(*((1, 1) if turn % 3 == 2 else ()))  # which leaves shards empty along both axes
        assert_close(gradients(program, *spread), gradients(program, *plain), msg=f"program {turn}")


@at_small_scale()
@pytest.mark.parametrize("program", [backward, with_hooks, deferring, recomputing(False)])
def test_overlap_changes_no_bit(program, spoiler):
    with without_overlap():
        expected = gradients(program, *models()[1])
    assert not spoiler.started
    assert_close(gradients(program, *models()[1]), expected, rtol=0, atol=0)
    assert {collective.axes for collective in spoiler.started} == {("dp",), ("tp",)} and spoiler.most_unfinished > 1


@at_small_scale()
@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_the_simulator_catches_a_wait_that_is_removed(axis, spoiler):
    spoiler.skips = lambda collective: collective.axes == (axis,)
    assert any(grad is not None and grad.isnan().any() for grad in gradients(backward, *models()[1]))


@at_small_scale()
def test_sums_start_before_the_pass_ends_and_weights_gradients_are_computed_meanwhile(spoiler):
    model, ids = models()[1]
    travelling = []

    def call(block, x):
        x.shards[0].register_hook(lambda _: travelling.append([each.axes for each in spoiler.unfinished.values()]))
        return block(x)

    class Products(TorchDispatchMode):
        hidden = 0

        def __torch_dispatch__(self, func, _, args, kwargs=None):
            self.hidden += func is torch.ops.aten.mm.default and ("tp",) in [
                c.axes for c in spoiler.unfinished.values()
            ]
            return func(*args, **kwargs or {})

    loss = model(ids, call)
    with Products() as products:
        loss.backward()
    assert all(("dp",) in each for each in travelling) and len(travelling) == 3
    assert products.hidden == 3 * 4 * 4  # blocks, column-parallel weights, ranks


@at_small_scale()
@pytest.mark.parametrize("program", [backward, deferring, recomputing(False)])
def test_the_tensor_parallel_axis_carries_the_bytes_of_megatron(program):
    model, ids = models()[1]
    with hp.trace() as traced:
        program(model, ids)
    over_tp = [record for record in traced.collectives if "tp" in record.axes]
    backward_sums = [
        record.bytes for record in over_tp if record.reason.startswith(("a replicated", "backward", "the"))
    ]
    assert backward_sums == [2 * 3 * 8 * 8] * 6 * (3 if program is deferring else 1)


@at_small_scale()
@pytest.mark.parametrize("program", [backward, deferring, recomputing(False), sharing_a_block])
def test_fully_sharded_norms_and_biases_are_not_summed_over_the_tensor_parallel_axis(program):
    plain, (_, ids) = models()
    model = hp.fully_shard(hp.shard_module(copy.deepcopy(plain[0]), L.mesh, PLAN), L.mesh, "dp")
    with hp.trace() as traced:
        found = gradients(program, model, ids)
    assert_close(found, gradients(program, *plain))
    assert not [record for record in traced.collectives if record.reason == "the gradients of replicas are summed"]


@at_small_scale()
def test_a_gathered_result_with_equal_terms_is_sliced_in_backward():
    w = hp.distribute_tensor(randn(4, 5).requires_grad_(), L(None, "tp"))
    loss = w.redistribute(L(None, None)).logsumexp(-1).sum()
    with hp.trace() as traced:
        loss.backward()
    assert not traced.collectives
    assert_close(whole(w.grad), randn(4, 5).softmax(-1))


@at_small_scale()
def test_a_product_under_autocast_computes_what_pytorch_does():
    def program(model, ids):
        with torch.autocast("cpu"):
            loss = model.float().blocks[0].q(model.embed(ids)).sum()
        loss.backward()

    plain, spread = models()
    assert_close(gradients(program, *spread), gradients(program, *plain), rtol=0.02, atol=0.02)


@everywhere
def test_ranks_whose_graphs_differ_do_without_a_plan():
    def lopsided(x, scale):
        return x * scale if (current_rank() or 0) % 2 else x * 0

    scale, x = hp.distribute_tensor(randn(3).requires_grad_(), L(None)), randn(2, 3, seed=1)
    spread = hp.distribute_tensor(x, L("tp", None)).requires_grad_()
    own = hp.custom_shard(lopsided, [spread.layout, scale.layout], spread.layout)(spread, scale)
    (own.sum().redistribute(L()) + scale.square().sum()).backward()
    assert_close(whole(scale.grad), x[1] + 2 * randn(3))
