"""The backend "inductor". Its graphs run as they were traced, except in the exhaustive tests, which compile them."""

import contextlib
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.frameworks.torch import private
from hyper_parallel.launch.world import current_transport
from tests.support.compiling import LAYOUT, compare, spread, without_code_generation
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

MPI = Ranks(4, "mpiexec")
PLAN = {"up": hp.ColumnParallel("tp"), "down": hp.RowParallel("tp")}


@pytest.fixture
def graphs():
    with without_code_generation() as graphs:
        yield graphs


def check(program, **options):
    return compare(program, backend="inductor", tolerance=1e-5, **options)


def collectives_in(graph):
    return sum(node.target is torch.ops.hyper_parallel.communicate.default for node in graph.graph.nodes)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 7), nn.Linear(7, 4)

    def forward(self, x):
        with torch.no_grad():
            scale = torch.arange(4.0).cos()
        return (x + self.down(self.up(self.norm(x)).relu())).tanh() * scale


def training(compile_, apart=False):
    """With `apart`, the first rank records the third call while the others replay it."""
    model = hp.shard_module(Block(), LAYOUT.mesh, PLAN)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @compile_
    def step(x, _):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for call in range(3):
        x = spread(5, 4, layout=("dp", None)).requires_grad_()
        yield step(x, apart and call == 2 and not hp.current_rank()), x.grad, [(p, p.grad) for p in model.parameters()]


def differentiated_later(compile_):
    """Two calls of one graph in one pass, of which only the second gets equal terms."""
    model = compile_(hp.shard_module(Block(), LAYOUT.mesh, PLAN))
    for _ in range(2):
        x = spread(5, 4, layout=("dp", None)).requires_grad_()
        first, second = model(x), model(x * 2)
        (first.redistribute(LAYOUT("dp", "tp")).exp().sum() + second.sum()).backward()
        yield first, second, x.grad, [p.grad for p in model.parameters()]


def test_a_whole_step_has_one_graph_each_way(graphs):
    assert check(training).replayed == 2
    forward, backward = (graph for graph in graphs if "layer_norm" in graph.code)
    assert "tanh" in forward.code and "tanh_backward" in backward.code
    assert collectives_in(forward) == 1 and collectives_in(backward) == 0  # whose terms are equal


def test_a_model_is_differentiated_later(graphs):
    assert check(differentiated_later, places=False).replayed == 3
    assert sorted(collectives_in(graph) for graph in graphs if "tanh_backward" in graph.code) == [0, 1]


@MPI.test
def test_on_processes():
    with contextlib.nullcontext() if EXHAUSTIVE else without_code_generation():
        check(lambda compile_: training(compile_, apart=True))


@MPI.test
def test_ranks_plan_alike_where_all_that_has_a_sum_is_inside_a_graph():
    """No leaf is replicated, or none is distributed. In the third call the first rank records."""

    def program(compile_):
        for make in (lambda: spread(4, 4), lambda: torch.ones(4, 4)):
            step, other = compile_(lambda x, y, _: (x * y).sum(1).exp().full_tensor().sum()), spread(4, 4)
            for call in range(3):
                x = make().requires_grad_()
                yield torch.autograd.grad(step(x, other, call == 2 and not hp.current_rank()), x)

    with without_code_generation():
        check(program)


@pytest.mark.parametrize("is_shared", [False, True])
def test_from_local_sees_the_history_of_replicas_through_a_graph(graphs, is_shared):
    def step(leaves):
        return hp.DTensor.from_local([x.exp() for x in leaves], LAYOUT(None))

    def program(compile_):
        compiled = compile_(step)
        for _ in range(2):
            leaves = [torch.ones(3, requires_grad=True) for _ in range(4)]
            leaves = leaves[:1] * 4 if is_shared else leaves
            yield torch.autograd.grad(compiled(leaves).sum(), leaves)

    assert check(program).replayed == 1 and graphs


@MPI.test
def test_a_graph_still_checks_plain_operands():
    step, x = hp.compile(lambda x, plain: (x * plain.neg()).sum().exp(), "inductor"), spread(4, 4)
    with without_code_generation(), pytest.raises(hp.CollectiveError, match="differs"):
        for plain in (torch.ones(4), torch.ones(4) * hp.current_rank()):
            step(x, plain)


@MPI.test
def test_a_rank_that_has_compiled_waits_for_a_slower_one():
    step, x, transport = hp.compile(lambda x: x.sum().exp(), "inductor"), spread(4, 4), current_transport()
    settings, expected = transport.settings, step(x).full_tensor()

    transport.excuse_waits(0)

    def slowly(graph, _):
        time.sleep(0 if hp.current_rank() else 1.5)  # the watchdog looks once a second
        return graph.forward

    with without_code_generation(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(private, "compile_graph", slowly)
        patch.setattr(transport, "settings", settings._replace(timeout=0.1))
        found = step(x)
    transport.excuse_waits(0)
    torch.testing.assert_close(found.full_tensor(), expected)


def test_only_the_gradients_that_are_asked_for_are_computed(graphs):
    def program(compile_):
        step = compile_(lambda x, y: (x.sum(1).exp(), (y * 0).sqrt(), (y.sum(0) + x.sum(0)).sin()))
        for _ in range(2):
            x, y = (spread(3, 2).requires_grad_() for _ in range(2))
            first, _, third = step(x, y)
            first.sum().backward(retain_graph=True)
            yield x.grad, y.grad, torch.autograd.grad(third.sum(), y)

    check(program)


def test_views_writes_draws_and_intermediate_gradients(graphs):
    def step(x, plain):
        hidden = x.exp()
        result = (hidden * 2).t()
        x.detach()[:, None].sum()
        plain.add_(torch.rand(3))
        return hidden, result, result[None], plain[1:], x.t()

    def program(compile_):
        compiled = compile_(step)
        for _ in range(2):
            x, plain = spread(3, 2).requires_grad_(), torch.zeros(3)
            hidden, result, view, tail, _ = compiled(x, plain)
            view.mul_(3), tail.zero_()
            yield result, plain, torch.autograd.grad(result.sum() + hidden.sum(), [hidden, x])

    assert check(program).replayed == 1


def test_a_write_to_what_a_graph_has_saved_is_noticed(graphs):
    step = hp.compile(lambda x: (x * 2).t().sin().t() * x.t().t(), "inductor")
    for _ in range(2):
        x = torch.ones(2, 3, requires_grad=True) * 1
        y = step(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_modes(graphs, mode):
    def program(compile_):
        step, weight = compile_(lambda x, w: (x @ w).relu()), spread(2, 3, layout=("tp", None)).requires_grad_()
        for _ in range(2):
            with mode():
                y = step(spread(3, 2), weight)
            yield y, y.requires_grad and torch.autograd.grad(y.float().sum(), weight)

    check(program)
    assert graphs


def test_what_cannot_be_traced_stays_between_the_graphs(graphs):
    def program(compile_):
        step, table = compile_(lambda i, w: torch.fft.fft(torch.embedding(w, i).exp()).abs() * 2), torch.randn(4, 3)
        for _ in range(2):
            y = step(torch.tensor([1, 3, 1]), table.requires_grad_())
            yield y, torch.autograd.grad(y.sum(), table)

    check(program)
    assert not any("fft" in graph.code for graph in graphs)
    assert any("hyper_parallel.embedding_backward" in graph.code for graph in graphs)


def test_a_graph_gets_the_arguments_that_a_function_withholds_from_modes(graphs):
    def program(compile_):
        step = compile_(lambda x, weight: nn.functional.l1_loss(x, x.sin(), weight=weight))
        yield from (step(torch.randn(3), torch.rand(3)) for _ in range(2))

    assert check(program).replayed == 1 and graphs


def test_a_recomputed_layer_saves_what_it_did_when_it_was_recorded(graphs):
    def program(compile_):
        step = compile_(lambda x: checkpoint(lambda y: y.sum(1).sin().cos(), x.exp(), use_reentrant=False))
        for _ in range(2):
            x = spread(3, 2).requires_grad_()
            yield torch.autograd.grad(step(x).sum(), x)

    check(program, places=False)


def test_fully_sharded_layers(graphs):
    def program(compile_):
        model = compile_(hp.fully_shard(nn.Sequential(Block()), LAYOUT.mesh, "dp"))
        for _ in range(2):
            model(spread(5, 4, layout=("dp", None))).sum().backward()
            yield [p.grad for p in model.parameters()]

    check(program, places=False)
    assert any("layer_norm_backward" in graph.code for graph in graphs)


def test_a_result_never_aliases_an_input_by_the_compilers_doing(graphs, monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda *_: lambda x: (x, None))
    step, x = hp.compile(lambda x: x * 1, "inductor"), torch.ones(2)
    for _ in range(3):
        assert step(x).add_(1).tolist() == [2, 2]


def test_a_second_derivative_is_refused(graphs):
    step, x = hp.compile(lambda x: x.sin().sum(), "inductor"), torch.ones(2, requires_grad=True)
    step(x)
    with pytest.raises(RuntimeError, match=r'create_graph=True.*backend="eager"'):
        torch.autograd.grad(step(x), x, create_graph=True)


def test_a_missing_compiler_is_named():
    step, x = hp.compile(lambda x: x.sin().cos().exp().neg(), "inductor"), torch.ones(2)
    step(x)
    missing = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*CXX"):
        step(x)


@pytest.mark.skipif(not EXHAUSTIVE, reason="compiles C++")
@pytest.mark.parametrize("program", [training, differentiated_later])
def test_compiled_for_real(program):
    check(program, places=program is training)
