"""`hp.compile` with the rest of PyTorch and of the library: the same bits and traces as eager, and replayed."""

import copy
import functools
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

import hyper_parallel as hp
from hyper_parallel.capture import CallOut
from hyper_parallel.capture.compiled import Statistics
from tests.support.compiling import LAYOUT, assert_identical, compare, seen, spread, without_code_generation
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

MESH, MPI = LAYOUT.mesh, Ranks(4, "mpiexec")
PLAN = {"*.up": hp.ColumnParallel("tp"), "*.down": hp.RowParallel("tp")}


@pytest.fixture(params=["eager", "inductor"] if EXHAUSTIVE else ["eager"])
def check(request):
    """`compare` for each backend."""
    if request.param == "eager":
        yield compare
        return
    case = set(request.node.callspec.params.values())
    if "grad" in case:
        pytest.skip("a graph has no second derivative")
    with without_code_generation():  # a graph adds gradients in another order, which shows in bfloat16
        yield functools.partial(compare, backend="inductor", tolerance=2e-2 if "fully sharded" in case else 1e-5)


class Block(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 7), nn.Linear(7, 4)
        self.reentrant = reentrant

    def forward(self, x):
        def branch(y):
            return self.down(functional.dropout(self.up(y).relu(), 0.25, self.training)) * gate

        gate = x.sigmoid()
        gate = gate.detach() if self.reentrant else gate
        y = self.norm(x)
        return x + (branch(y) if self.reentrant is None else checkpoint(branch, y, use_reentrant=self.reentrant))


def test_a_generator_of_the_users_goes_on():
    hp.shard_loader(torch.utils.data.DataLoader([0]), MESH, "dp")  # from here on, PyTorch's generators are known
    outcomes = []
    for compile_ in (lambda step: step, hp.compile):
        source, x = torch.Generator().manual_seed(1), hp.distribute_tensor(torch.ones(3), MESH)
        step = compile_(lambda x, source=source: x + torch.randn(3, generator=source))
        outcomes.append([step(x).tolist() for _ in range(3)])
    assert outcomes[0] == outcomes[1] and step.compile_statistics.replayed == 2


def blocks(reentrant=None):
    return nn.Sequential(Block(reentrant), Block(reentrant))


def trained(compile_, model, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.amp.GradScaler("cpu", enabled=autocast)

    @compile_
    def step(x):
        model.zero_grad()
        for part, is_last in ((x[:2], False), (x[2:], True)):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(part).square().mean()
            with hp.deferred_reduction(not is_last):
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        return loss.detach(), norm

    for _ in range(3):  # the second is the first to find gradients to clear
        yield step(spread(5, 4, layout=("dp", None))), [(p, p.grad) for p in model.parameters()]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="`checkpoint` is no decorator yet")
def test_a_function_that_checkpoint_decorates():
    def program(compile_):
        model = hp.shard_module(blocks(), MESH, PLAN)
        recomputed = checkpoint(use_reentrant=False)(model)
        step = compile_(lambda x: recomputed(x).square().sum())
        for _ in range(3):
            step(spread(5, 4, layout=("dp", None))).backward()
            yield [p.grad for p in model.parameters()]

    assert compare(program, places=False) == Statistics(replayed=2, recorded=1)


SHARDINGS = {
    "tensor-parallel": lambda: hp.shard_module(blocks(), MESH, PLAN),
    "recomputed": lambda: hp.shard_module(blocks(False), MESH, PLAN),
    "reentrant": lambda: hp.shard_module(blocks(True), MESH, PLAN),
    "fully sharded": lambda: hp.fully_shard(blocks(), MESH, "dp", param_dtype=torch.bfloat16),
    "all": lambda: hp.fully_shard(hp.shard_module(blocks(False), MESH, PLAN), MESH, "dp"),
}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_whole_training_step(check, sharding):
    def program(compile_):
        return trained(compile_, SHARDINGS[sharding](), autocast=sharding in ("tensor-parallel", "all"))

    assert check(program, places=sharding == "tensor-parallel") == Statistics(replayed=1, recorded=2)


@MPI.test
def test_a_whole_training_step_on_processes():
    assert compare(lambda compile_: trained(compile_, SHARDINGS["all"]()), places=False).replayed == 1


@MPI.test
def test_a_replay_still_checks_plain_operands():
    step, x = hp.compile(lambda x, plain: (x * plain).sum().exp()), spread(4, 4)
    step(x, torch.ones(4))
    with pytest.raises(hp.CollectiveError, match="differs"):
        step(x, torch.ones(4) * hp.current_rank())


@pytest.mark.parametrize("sharding", ["tensor-parallel", "fully sharded"])
def test_a_model_is_differentiated_later(check, sharding):
    def program(compile_):
        model = compile_(SHARDINGS[sharding]())
        for _ in range(2):
            first, second = (model(spread(5, 4, layout=("dp", None))) for _ in range(2))
            (first * second).sum().backward()
            yield first, second, {name: p.grad for name, p in model.named_parameters()}

    assert check(program, places=False) == Statistics(replayed=3, recorded=1)


def test_a_replay_dispatches_nothing_and_frees_as_it_goes(monkeypatch):
    model, x, sums = hp.compile(SHARDINGS["tensor-parallel"]().eval()), spread(5, 4, layout=("dp", None)), []
    expected = seen(model(x))
    monkeypatch.setattr("hyper_parallel.dispatch.executor.Executable.run", None)
    result = model(x)
    assert_identical(seen(result), expected)
    sums.append(weakref.ref(result.shards[0]))
    del result
    assert sums[0]() is None


def test_layers_that_are_gathered_or_recomputed_replay_too():
    model, x = hp.compile(SHARDINGS["all"]()), spread(5, 4, layout=("dp", None))
    for _ in range(2):
        model(x).sum().backward()

    def caches(cache):
        yield cache
        for node in (node for each in cache.recordings for node in each.tape.nodes if isinstance(node, CallOut)):
            for build in (arg for arg in node.args if getattr(arg, "function", None) is functools.partial):
                yield from caches(build.args[0].args[0])

    found = list(caches(type(model).__call__.cache))
    assert len(found) >= 5 and all(cache.statistics.replayed for cache in found)


def test_a_compiled_model_is_the_model():
    model = SHARDINGS["tensor-parallel"]()
    twin, x = hp.compile(model), spread(5, 4, layout=("dp", None))
    twin.eval()
    assert (
        isinstance(twin, nn.Sequential) and not model.training and list(twin.state_dict()) == list(model.state_dict())
    )
    for other in copy.deepcopy(twin), pickle.loads(pickle.dumps(twin)):
        assert_identical(seen([other(x), other(x)]), seen([model(x)] * 2))
        assert other.compile_statistics.replayed == 1 and other[0].up.weight is not model[0].up.weight


def test_torch_compile_of_a_sharded_model_replays():
    model, x = SHARDINGS["tensor-parallel"]().eval(), spread(5, 4, layout=("dp", None))
    optimized = torch.compile(model)
    assert_identical(seen([optimized(x), optimized(x)]), seen([model(x)] * 2))
    assert optimized.forward.compile_statistics.replayed == 1
    assert all(name.startswith("_orig_mod.") for name in optimized.state_dict())
    assert not hasattr(torch.compile(blocks()).forward, "compile_statistics")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


class Scaler:
    @hp.compile
    def __call__(self, x):
        return x * 3


def _hooked(x, ids, factor=3):
    y = x * 2
    handle = y.register_hook(lambda grad: grad * 7)
    y.register_hook(lambda grad: grad * factor * x.detach())
    handle.remove()
    return y


def _experts(x, ids):
    up, down = (hp.randn((4, 4, 4), LAYOUT("dp", None, None), framework="torch") for _ in range(2))
    return hp.experts(x, ids[:12].view(6, 2) % 4, x[:, :2].softmax(1), up, down, functional.relu)


ROWS = LAYOUT("dp", None)
CALLS = {
    "routed": lambda x, ids: functional.embedding(hp.distribute_tensor(ids, LAYOUT("dp")), x.repeat(200, 8)),
    "experts": _experts,
    "function": lambda x, ids: Doubled.apply(x) + Doubled.apply(x.full_tensor()),
    "hooks": _hooked,
    "local": lambda x, ids: hp.custom_shard(torch.tanh, [ROWS], [ROWS])(x).redistribute(LAYOUT(None, "tp")),
    "fallback": lambda x, ids: torch.linalg.pinv(x),
    "withheld": lambda x, ids: functional.l1_loss(x.full_tensor(), torch.ones(6, 4), weight=ids[:24].view(6, 4) + 1.0),
    "tuples": lambda x, ids: x.max(1).values + torch.cat(x.chunk(2, 1)[::-1], 1).sum(1) + ids.sort().values[:6],
    "random": lambda x, ids: x * torch.rand_like(x) + torch.randn(4),
    "nested": lambda x, ids, inner=Scaler(): inner(x),  # noqa: B008
    "grad": lambda x, ids: torch.autograd.grad((x**3).sum(), x, create_graph=True)[0],
}


@pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")
@pytest.mark.parametrize("call", CALLS)
def test_calls_that_are_made_eagerly(check, call):
    def program(compile_):
        step = compile_(CALLS[call])
        for _ in range(3):
            x = spread(6, 4, layout=("dp", None)).requires_grad_()
            y = step(x, torch.randint(1200, (40,)))
            yield y, torch.autograd.grad(y.square().sum(), x)

    assert check(program, places=call not in ("function", "hooks")).replayed == 2


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=31, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("fully", [False, True], ids=["tensor-parallel", "fully sharded"])
def test_transformers_checks_its_masks(check, fully):
    def program(compile_):
        model = llama()
        model = hp.shard_module(model, MESH, hp.hf.plan(model, tp="tp"))
        model = compile_(hp.fully_shard(model, MESH, "dp") if fully else model)
        for padding in (0, 2, 0, 1):
            ids, mask = torch.randint(31, (2, 5)), (torch.arange(5) >= torch.tensor([[0], [padding]])).long()
            ids, mask = (hp.distribute_tensor(each, ROWS) for each in (ids, mask))
            output = model(ids, attention_mask=mask, labels=ids)
            output.loss.backward()
            yield output.logits, output["past_key_values"].layers[0].keys, model.lm_head.weight.grad

    assert check(program, places=not fully).replayed >= 2


def test_decoding_with_a_static_cache(check):
    def program(compile_):
        model = llama().eval()
        model = compile_(hp.shard_module(model, MESH, hp.hf.plan(model, tp="tp")))
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": "static", "do_sample": True}
        yield model.generate(torch.randint(31, (2, 3)), **options)

    assert check(program) == Statistics(replayed=4, recorded=2)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_static_cache_is_split_as_its_keys_are(window, is_early):
    def written(place):
        layer = StaticLayer(7) if window is None else StaticSlidingWindowLayer(7, window)
        if is_early:
            layer.lazy_initialization(*[torch.empty(3, 5, 0, 2)] * 2)
        return [[x.clone() for x in layer.update(place(new), place(-new))] for new in states.split([3, 1, 1, 2], 2)]

    states, heads = torch.randn(3, 5, 7, 2), LAYOUT("dp", "tp", None, None)
    with hp.trace() as trace:
        found = written(lambda x: hp.distribute_tensor(x, heads))
    assert not trace.collectives and all(x.placements == heads.placements for pair in found for x in pair)
    assert_identical([[x.full_tensor() for x in pair] for pair in found], written(lambda x: x))


def test_list_ops_are_replayed_with_no_dispatch():
    def program(compile_):
        averages, rate = [spread(5, 4), spread(3, layout=("dp",))], torch.tensor(0.5)
        program.step = compile_(lambda xs: (torch._foreach_mul_(averages, rate), torch._foreach_add_(averages, xs)))
        for _ in range(3):
            rate.mul_(0.5)
            yield program.step([spread(5, 4, layout=("tp", None)), torch.randn(3)]), averages

    assert compare(program).replayed == 2
    assert not any(isinstance(node, CallOut) for node in program.step.cache.recordings[0].tape.nodes)


@pytest.mark.parametrize("rows", [None, "tp"])
def test_functions_written_in_python_are_replayed_with_no_dispatch_beside_plain_tensors(rows):
    def program(compile_):
        table = spread(5, 4, layout=(rows, None)).requires_grad_()
        program.step = compile_(lambda ids: functional.cross_entropy(functional.embedding(ids, table), ids % 4))
        for _ in range(3):
            loss = program.step(torch.randint(5, (3,)))
            yield loss, torch.autograd.grad(loss, table)

    assert compare(program).replayed == 2
    assert not any(isinstance(node, CallOut) for node in program.step.cache.recordings[0].tape.nodes)
    with pytest.raises(IndexError, match="out of range"):
        program.step(torch.tensor([0, 5, 1]))


def test_a_sum_that_a_call_out_has_renewed_is_not_taken_for_the_older_one():
    def step(x):
        total = x.sum(0)
        before = total.sin()
        total.data.mul_(2)
        total.add_(x.sum(0))
        return before, total.cos(), total.exp()

    def program(compile_):
        compiled = compile_(step)
        for _ in range(3):
            yield compiled(spread(5, 4))

    assert compare(program).replayed == 2


def test_attention_round_a_ring(check):
    def program(compile_):
        step = compile_(lambda x: functional.scaled_dot_product_attention(x * 2, x, x.sin(), is_causal=True).exp())
        for _ in range(2):
            x = spread(1, 1, 9, 2, layout=(None, None, ("dp", "tp"), None)).requires_grad_()
            yield (y := step(x)), torch.autograd.grad(y.sum(), x)

    assert check(program).replayed == 1


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_pipeline_runs_eagerly_and_says_so(whole_step):
    def program(compile_):
        model = hp.pipeline(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), MESH, "dp")
        square = compile_(lambda x: x * x)
        forward = model if whole_step else compile_(model)

        def step(x):
            return hp.pipeline_step(lambda part: square(forward(part)).sum(), x, micro_batches=2)

        step = compile_(step) if whole_step else step
        for _ in range(2):
            yield step(torch.randn(4, 4)), forward(torch.randn(2, 4)), [p.grad for p in model.parameters()]

    assert compare(program, warns="stage of a pipeline", places=False).replayed == 0


ARRAY = np.arange(4, dtype=np.float32)
MASKED = np.ma.masked_less(ARRAY, 1)
FROM_NUMPY = {
    "global": lambda x, given: x * torch.tensor(ARRAY),
    "argument": lambda x, given: x * torch.tensor(given),
    "made": lambda x, given: x * torch.tensor(np.linspace(0, 1, 4), dtype=x.dtype).exp(),
    "derived": lambda x, given: x * torch.tensor(given[::-1] * 2) + torch.as_tensor(given[1:2]),
    "scalars": lambda x, given: x * torch.tensor([given[0], given[1], 1, 2]) * torch.tensor(given[3]),
    "subscript": lambda x, given: x[np.array([2, 0])] * torch.ones(4)[np.argsort(given)],
    "masked": lambda x, given: x * torch.tensor(np.ma.masked_less(given, 2)) * float(MASKED.sum()),
    "returned": lambda x, given: torch.tensor(np.ones((2, 2))),
}


@pytest.mark.parametrize("name", FROM_NUMPY)
def test_tensors_from_arrays(check, name):
    def program(compile_):
        step = compile_(FROM_NUMPY[name])
        for shift in (0, 0, 0, 1):
            yield (y := step(spread(3, 4), ARRAY + shift))
            y.add_(1)

    assert check(program).replayed == 2
