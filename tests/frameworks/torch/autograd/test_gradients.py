"""Gradients in PyTorch. Each scenario runs simulated and on four processes, and must match one device in both."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.dispatch import fallback
from hyper_parallel.frameworks.torch.autograd.accumulators import deferred_reduction
from hyper_parallel.tensor.communicate import hosted
from tests.support.processes import Ranks
from tests.support.sweeps import sweep

RANKS = Ranks(4, "mpiexec")
L = hp.Layout((2, 2), ("dp", "tp"))
ROWS, COLUMNS, BOTH, NESTED, WHOLE = L("dp", None), L(None, "tp"), L("dp", "tp"), L(("tp", "dp"), None), L(None, None)
LAYOUTS = [ROWS, COLUMNS, BOTH, NESTED, WHOLE]  # five rows leave NESTED uneven, and one row leaves shards empty


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def whole(x):
    return (x.full_tensor() if isinstance(x, hp.DTensor) else x).detach()


def moved(x, layout):
    return x.redistribute(layout) if isinstance(x, hp.DTensor) else x


def same(program, *layouts, shape=(5, 3)):
    """`program` takes a leaf for each layout and returns tensors, which are compared along with the leaves' `.grad`."""
    plain = [randn(*shape, seed=i).requires_grad_() for i in range(len(layouts))]
    spread = [
        hp.distribute_tensor(x, layout) if layout else x.detach().clone().requires_grad_()
        for x, layout in zip(plain, layouts)
    ]
    expected = [*(program(*plain) or ()), *(x.grad for x in plain)]
    actual = [*(program(*spread) or ()), *(x.grad for x in spread)]
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found if found is None else whole(found), wanted if wanted is None else whole(wanted))
    for x, layout in zip(spread, layouts):
        assert x.grad is None or (
            x.grad.layout == x.layout.with_pending(()) if layout else type(x.grad) is torch.Tensor
        )


def score(x):
    return (x * randn(*x.shape, seed=9)).sin().sum()


@RANKS.everywhere
def test_every_redistribution():
    pending = [WHOLE.with_partial("tp", op) for op in ("sum", "avg", "max")] + [ROWS.with_partial("tp")]
    for source, target, rows in sweep(LAYOUTS + pending, LAYOUTS + pending, (5, 1), at_least=40):
        same(lambda x, target=target: score(moved(x, target)).backward(), source, shape=(rows, 3))


@RANKS.everywhere
def test_every_pending_reduction():
    reductions = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "prod": torch.prod}
    for name, reduce in reductions.items():
        terms = randn(2, 5, 3).round().requires_grad_()  # with ties and zeros
        reduce(terms, 0).backward(randn(5, 3))
        own = [terms[L.mesh.get_local_rank("tp", rank)].detach().requires_grad_() for rank in hosted(L.mesh)]
        hp.DTensor.from_local(own, WHOLE.with_partial("tp", name)).backward(randn(5, 3))
        for rank, term in zip(hosted(L.mesh), own):
            assert_close(term.grad, terms.grad[L.mesh.get_local_rank("tp", rank)])


@RANKS.everywhere
def test_moves_between_a_mesh_and_its_sub_mesh():
    part = hp.Layout.from_device_mesh(L.mesh["tp"])("tp", None)
    same(lambda x: score(moved(moved(x, part) * 2, COLUMNS)).backward(), ROWS)


@RANKS.everywhere
def test_lookups_with_repeats_and_ranks_that_own_no_index():
    index = torch.tensor([0, 0, 1, 0])
    lookups = [
        lambda x: x.index_select(0, index),
        lambda x: F.embedding(index.view(2, 2), x),
        lambda x: F.embedding(index, x, padding_idx=1),
        lambda x: x.gather(0, index.view(2, 2)),
    ]
    for lookup, layout, rows in sweep(lookups, LAYOUTS, (5, 2), at_least=16):
        same(lambda x, lookup=lookup: score(lookup(x)).backward(), layout, shape=(rows, 3))


@RANKS.everywhere
def test_backward_from_any_tensor():
    for layout in LAYOUTS:
        same(lambda x, y: score(moved(x * y, WHOLE)).backward(), layout, None)
        same(lambda x: (x * x).backward(randn(5, 3)), layout)
        same(lambda x: (x * x).sum(0).backward((x * 3).detach().sum(0)), layout)
        same(lambda x: x.amax().backward(), layout)
        same(lambda x: x.mean().backward(), layout)
        same(lambda x: torch.autograd.grad(moved(x, ROWS).sgn().sum() + x.sgn().sum(), x), layout)
        same(lambda x: torch.autograd.backward([score(x), x.exp()], [None, x.detach()]), layout)
    same(lambda x: score(x.full_tensor() if isinstance(x, hp.DTensor) else x).backward(), ROWS)
    same(lambda x, y: score(x * y).backward(inputs=[y]), ROWS, COLUMNS)


@RANKS.everywhere
def test_accumulation():
    def program(x, y, unused):
        loss = score(x * y)
        loss.backward(retain_graph=True)
        first, kept = x.grad.clone(), x.grad
        loss.backward()
        assert x.grad is kept
        y.grad = None
        score(y).backward()
        x.grad = x.grad * 2 + torch.ones(5, 3)
        score(x).backward()
        return [first]

    for layout in LAYOUTS:
        same(program, layout, WHOLE, ROWS)


@RANKS.everywhere
def test_replicas_are_reduced_together_and_can_wait_for_the_last_micro_batch():
    def program(*weights):
        with hp.trace() as traced:
            for step in range(3):
                with deferred_reduction(step < 2):
                    sum(w * w for w in weights).backward(randn(5, 3, seed=step))
        assert [record.kind for record in traced.collectives] == ["all_reduce"] * isinstance(weights[0], hp.DTensor)
        with deferred_reduction():
            (weights[0] * weights[1]).backward(randn(5, 3))
        weights[1].grad = None

    same(program, COLUMNS, COLUMNS, COLUMNS)


@RANKS.everywhere
def test_autograd_grad():
    def program(x, y, unused):
        middle = x * y
        grads = torch.autograd.grad(score(middle), [x, y, middle, unused], allow_unused=True)
        assert grads[3] is None
        with pytest.raises(RuntimeError, match="not have been used"):
            torch.autograd.grad(score(x), unused)
        return [*grads, *torch.autograd.grad(score(x), unused, materialize_grads=True)]

    for layout in LAYOUTS:
        same(program, layout, None, layout)


@RANKS.everywhere
def test_second_derivatives():
    def penalty(x, y):
        grads = torch.autograd.grad(score(x @ y.T), [x, y], create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()

    def accumulated(x):
        for _ in range(2):
            score(x).backward(create_graph=True)
        return torch.autograd.grad(x.grad.square().sum(), x)

    for first, second in sweep(LAYOUTS, (COLUMNS, WHOLE, None)):
        same(penalty, first, second)
    same(accumulated, ROWS)
    same(lambda x: penalty(*[x.full_tensor() if isinstance(x, hp.DTensor) else x] * 2), ROWS)


@RANKS.everywhere
def test_hooks_see_and_change_true_gradients():
    def program(x, y):
        seen, middle = [], x @ y.T
        early = score(middle)
        middle.register_hook(lambda grad: seen.append(grad.clone()))
        middle.register_hook(lambda grad: grad.clamp(-0.3, 0.3))
        middle.register_hook(lambda grad: grad * 100).remove()
        middle.retain_grad()
        x.register_hook(lambda grad: grad / grad.abs().max())
        y.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
        loss = early + score(middle.exp())
        loss.register_hook(lambda grad: seen.append(grad.clone()))
        seen += torch.autograd.grad(loss, x, retain_graph=True)
        (loss.full_tensor() if isinstance(loss, hp.DTensor) else loss).backward(retain_graph=True)
        loss.backward()
        assert middle.retains_grad
        return [*seen, middle.grad]

    for first, second in sweep(LAYOUTS, (COLUMNS, WHOLE)):
        same(program, first, second)


@RANKS.everywhere
def test_a_retained_gradient_follows_a_write():
    def program(x):
        middle = x * 2
        middle.retain_grad()
        score(middle.relu_()).backward()
        return [middle.grad]

    same(program, ROWS)


def locals_of(x, **options):
    return [x.to_local(rank, **options) for rank in hosted(x.device_mesh)]


@RANKS.everywhere
def test_round_trips_through_local_shards():
    def round_trip(x, fresh):
        if not isinstance(x, hp.DTensor):
            return x.sin()
        shards = [(x * 1).to_local(rank) for rank in hosted(L.mesh)] if fresh else locals_of(x)
        return hp.DTensor.from_local([shard.sin() for shard in shards], x.layout)

    def twice(x, fresh):
        [grad] = torch.autograd.grad(score(round_trip(x, fresh)), x, create_graph=True)
        score(grad).backward()

    for layout, fresh in sweep(LAYOUTS, (False, True)):
        same(lambda x, fresh=fresh: score(round_trip(x, fresh)).backward(), layout)
        same(lambda x, fresh=fresh: twice(x, fresh), layout)


@RANKS.everywhere
def test_a_replica_gets_its_whole_gradient_from_one_rank_or_from_all():
    for ranks in (hosted(L.mesh), hosted(L.mesh)[-1:]):
        x = hp.distribute_tensor(randn(5, 3).requires_grad_(), WHOLE)
        sum(x.to_local(rank).square().sum() for rank in ranks).backward()
        assert_close(whole(x.grad), 2 * whole(x))


@RANKS.everywhere
def test_a_tensor_behind_all_replicas_gets_its_gradient_once():
    for make in (lambda x: x, torch.clone):
        x = randn(5, 3).requires_grad_()
        hp.DTensor.from_local([make(x) for _ in hosted(L.mesh)], WHOLE).square().sum().backward()
        assert_close(x.grad, 2 * x.detach())


@RANKS.everywhere
def test_replicas_that_disagree_raise_unless_they_are_declared_to_sum():
    x = hp.distribute_tensor(randn(5, 3).requires_grad_(), WHOLE)

    def backward(shards):
        scales = [1 + L.mesh.get_local_rank("dp", rank) for rank in hosted(L.mesh)]
        sum(scale * shard.sum() for scale, shard in zip(scales, shards)).backward()

    with pytest.raises(hp.LayoutError, match=r"different gradients.*sum_over"):
        backward(locals_of(x))
    x.grad = None
    backward(locals_of(x, sum_over="dp"))
    assert_close(whole(x.grad), torch.full((5, 3), 3.0).double())


@RANKS.test
def test_ranks_that_use_a_full_tensor_differently_raise():
    x = hp.distribute_tensor(randn(100, 50).requires_grad_(), ROWS)
    with pytest.raises(hp.LayoutError, match="different gradients"):
        x.full_tensor()[hosted(L.mesh)[0]].sum().backward()


@RANKS.everywhere
def test_custom_shard():
    product = hp.custom_shard(lambda x, y: x @ y.T, [BOTH, COLUMNS], ROWS.with_partial("tp"))

    def program(x, y):
        score(product(x, y) if isinstance(x, hp.DTensor) else x @ y.T).backward()

    for second in (ROWS, None):
        same(program, NESTED, second)


@RANKS.everywhere
def test_a_closure_may_capture_a_distributed_parameter_but_no_plain_one():
    def program(x, w):
        scaled = hp.custom_shard(lambda rows: rows * w.to_local()[0], [ROWS], ROWS)
        score(scaled(x) if isinstance(x, hp.DTensor) else x * w[0]).backward()

    same(program, ROWS, WHOLE)
    x, plain = hp.distribute_tensor(randn(5, 3), ROWS), randn(3).requires_grad_()
    for captured in (plain, hp.distribute_tensor(plain, L(None)).full_tensor()):
        with pytest.raises(hp.LayoutError, match="none of its arguments"):
            hp.custom_shard(lambda rows, captured=captured: rows * captured, [ROWS], ROWS)(x)


@RANKS.everywhere
def test_the_fallback():
    for layout in LAYOUTS:
        fallback.warned.clear()
        with pytest.warns(hp.FallbackWarning):
            same(lambda x, y: score(torch.pdist(x * y)).backward(), layout, None)


@RANKS.everywhere
def test_a_random_op_with_no_rule_draws_what_the_first_rank_would():
    x = hp.distribute_tensor(torch.full((5, 3), 50.0), ROWS)
    own = 100 + hosted(L.mesh)[0]
    fallback.warned.clear()
    with pytest.warns(hp.FallbackWarning):
        torch.manual_seed(own)
        draws = [torch.poisson(x), torch.poisson(x), torch.poisson(x, torch.Generator().manual_seed(own))]
    torch.manual_seed(100)
    expected = [torch.poisson(whole(x)), torch.poisson(whole(x))]
    for draw, wanted in zip(draws, [*expected, expected[0]]):
        assert all(torch.equal(shard, wanted) for shard in locals_of(draw))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale, x > 0

    @staticmethod
    def backward(ctx, grad, _):
        x, scale = ctx.saved_tensors
        return (3 * x**2 * scale * grad).clamp(-1, 1), x**3 * grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


@RANKS.everywhere
def test_a_users_autograd_function_sees_whole_tensors():
    def twice(x, y):
        [grad] = torch.autograd.grad(score(Cube.apply(x, y)[0]), x, create_graph=True)
        score(grad).backward()

    for first, second in sweep([*LAYOUTS, WHOLE.with_partial("tp")], (COLUMNS, None)):
        same(lambda x, y: score(Cube.apply(x, y)[0]).backward(), first, second)
        same(twice, first, second)
    same(lambda x: score(Reversed.apply(x.amax(0))).backward(), BOTH)


@RANKS.everywhere
def test_activation_checkpointing():
    for reentrant, layout in itertools.product((True, False), (ROWS, COLUMNS, None)):

        def program(x, w, reentrant=reentrant):
            def block(x):
                return Cube.apply((x @ w.T).tanh() @ w, w)[0]

            score(checkpoint(block, x, use_reentrant=reentrant)).backward()

        same(program, layout, COLUMNS)


class Block(torch.nn.Module):
    """A transformer block with separate Q, K and V."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (torch.nn.Linear(8, 8) for _ in range(4))
        self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
        self.first, self.second = torch.nn.LayerNorm(8), torch.nn.LayerNorm(8)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (layer(h).view(3, 6, 4, 2).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(3, 6, 8))
        return x + self.down(F.gelu(self.up(self.second(x))))


@RANKS.everywhere
def test_a_tensor_parallel_block_costs_two_activation_all_reduces_each_way():
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(Block(), Block(), torch.nn.LayerNorm(8)).double()

    line, x = hp.Layout((4,), ("tp",)), randn(3, 6, 8)
    plan = {"*.[qkv]": hp.ColumnParallel("tp"), "*.up": hp.ColumnParallel("tp")}
    model = hp.shard_module(build(), line, {**plan, "*.o": hp.RowParallel("tp"), "*.down": hp.RowParallel("tp")})
    with hp.trace() as forward:
        loss = score(model(hp.distribute_tensor(x, line(None, None, None))))
    with hp.trace() as backward:
        loss.backward()
    activation = ("all_reduce", 2 * 3 * x.nbytes)
    assert [(record.kind, record.bytes) for record in forward.collectives] == [activation] * 4
    # The input needs no gradient, so the first norm's parameters are summed in place of a fourth, and no others.
    first_norm = ("all_reduce", 2 * 3 * 2 * 8 * 8)
    assert [(record.kind, record.bytes) for record in backward.collectives] == [activation] * 3 + [first_norm]
    score((reference := build())(x)).backward()
    for found, wanted in zip(model.parameters(), reference.parameters()):
        assert_close(whole(found.grad), wanted.grad)
