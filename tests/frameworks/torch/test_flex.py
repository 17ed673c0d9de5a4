"""`flex_attention` on distributed tensors, against the same call on whole ones."""

import copy
import functools

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import hyper_parallel as hp
from hyper_parallel.frameworks.torch.captures import changed_captures, with_whole_captures
from hyper_parallel.frameworks.torch.flex import _flex_attention
from tests.conformance.causal_lms import batch
from tests.hf.test_plans import tiny
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

pytestmark = pytest.mark.filterwarnings("ignore:.*(without torch.compile|return_lse|_compile flag)")
ON = hp.Layout((2, 2), ("dp", "tp"))
SPLIT, WHOLE = ("dp", "tp", None, None), (None,) * 4
CASES = {  # heads, key heads, rows of the keys, and the layouts of the query and of the keys
    "uneven": (3, 3, 3, SPLIT, SPLIT),
    "grouped": (6, 3, 3, SPLIT, WHOLE),
    "empty": (1, 1, 3, SPLIT, SPLIT),
    "shared keys": (4, 2, 1, SPLIT, (None, "tp", None, None)),
    "sequence": (4, 2, 3, ("dp", None, "tp", None), ("dp", None, "tp", None)),
    "sequence of one head": (1, 1, 3, (None, None, ("dp", "tp"), None), (None, None, "tp", "dp")),
}


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    """PyTorch otherwise traces the modifiers for each shape, which takes seconds."""
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", not EXHAUSTIVE)


def attended(query, key, value, slopes, lengths, **options):
    def score_mod(score, row, head, q, k):
        return score + slopes[head] * (k - q) + row * k / 7

    def mask_mod(row, head, q, k):
        return (k < lengths[row]) & (k <= q + head)

    mask = create_block_mask(mask_mod, *query.shape[:3], key.shape[2], "cpu", BLOCK_SIZE=2)
    return flex_attention(query, key, value, score_mod, mask, enable_gqa=True, **options)


def both(case, on=ON, **options):
    heads, key_heads, rows, of_query, of_keys = CASES[case]
    torch.manual_seed(0)
    plain = [torch.randn(3, heads, 5, 8), *torch.randn(2, rows, key_heads, 5, 8), torch.rand(heads), torch.arange(2, 5)]
    layouts = on(*of_query), on(*of_keys), on(*of_keys), on("tp"), on("dp")
    return attended(*map(hp.distribute_tensor, plain, layouts), **options), attended(*plain, **options)


@pytest.mark.parametrize("case", CASES)
def test_modifiers_see_global_indices(case):
    found, wanted = both(case)
    torch.testing.assert_close(found.full_tensor(), wanted)
    assert found.layout.dim_axes[2] == ON(*CASES[case][3]).dim_axes[2]


@Ranks(2).test
def test_on_real_processes():
    found, wanted = both("empty", hp.Layout((1, 2), ("dp", "tp")))
    torch.testing.assert_close(found.full_tensor(), wanted)


def test_split_batches_and_heads_move_nothing():
    x = hp.distribute_tensor(whole := torch.randn(2, 2, 3, 8), ON(*SPLIT))
    with hp.strict():
        found = flex_attention(x, key=x, value=x, scale=0.3)
    torch.testing.assert_close(found.full_tensor(), flex_attention(whole, whole, whole, scale=0.3))


@pytest.mark.parametrize("options", [{"return_lse": True}, {"return_aux": AuxRequest(lse=True)}], ids=str)
def test_the_log_sum_exp(options):
    found, wanted = both("empty", **options)
    torch.testing.assert_close(torch.utils._pytree.tree_map_only(hp.DTensor, hp.DTensor.full_tensor, found), wanted)


def test_gradients_reach_operands_and_captured_tensors():
    """PyTorch has no backward pass on the CPU, so a formula stands in for it."""

    def formula(query, key, value, score_mod, _=None):
        scores = query @ key.mT
        indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        return score_mod(scores, *indices).softmax(3) @ value

    def gradients(call, x, slopes, bias):
        result = call(x, x, x, lambda score, row, head, q, k: score * slopes[head] + bias[row, k])
        return torch.autograd.grad(result.square().sum(), (x, slopes, bias))

    plain = [torch.randn(shape, requires_grad=True) for shape in ((1, 3, 4, 2), (3,), (1, 4))]
    split = *map(hp.distribute_tensor, plain, (ON(*SPLIT), ON("tp"))), plain[2]
    *found, of_bias = gradients(functools.partial(_flex_attention, formula), *split)
    torch.testing.assert_close([*(x.full_tensor() for x in found), of_bias], gradients(formula, *plain))


def test_what_shards_would_hide_raises():
    x = hp.distribute_tensor(torch.randn(4, 4, 3, 8), ON(*SPLIT))
    with pytest.raises(ValueError, match="4 query heads and 2 key heads"):
        flex_attention(x, x[:, :2], x[:, :2])
    with pytest.raises(ValueError, match="matching tensors"):
        flex_attention(x, x[:2], x[:2])
    with pytest.raises(ValueError, match="for the whole batch"):
        flex_attention(x, x, x, block_mask=create_block_mask(flex.noop_mask, 2, None, 3, 3, "cpu"))


def test_transformers():
    plain, inputs = tiny("gemma2").requires_grad_(False), batch()
    plain.set_attn_implementation("flex_attention")
    model = hp.shard_module(copy.deepcopy(plain), ON, hp.hf.plan(plain, tp="tp"))
    with torch.compiler.set_stance("default" if EXHAUSTIVE else "force_eager"):
        found = model(**{name: hp.distribute_tensor(x, ON("dp", None)) for name, x in inputs.items()}).logits
        torch.testing.assert_close(found.full_tensor(), plain(**inputs).logits)


SHIFT = torch.ones(())


class Slopes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.tables = torch.nn.Parameter(torch.ones(())), {"a": [torch.ones(())]}

    def forward(self, one=SHIFT):
        return self.weight + self.tables["a"][0] + one


class Scaled:
    def __init__(self):
        self.factor = torch.ones(())

    def __call__(self, x):
        return self.factor + x


def test_captured_tensors_are_found_wherever_code_can_reach_them():
    module, partial = Slopes(), functools.partial(Scaled(), torch.ones(()))
    method = module.forward

    def total(again=True):
        return total(False) * 0 + SHIFT + method() + partial() if again else 0

    with changed_captures(lambda x: 2 * x, total) as doubled:
        assert (doubled(), SHIFT) == (12, 2)
    assert total() == 6


def test_a_compiled_call_compiles_the_kernel_and_reads_a_distributed_global_anew(monkeypatch):
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", False)
    torch.compiler.reset()  # earlier tests may have used up the compilations that a function is allowed
    graphs, whole = [], torch.randn(1, 2, 3, 8)
    compiled = torch.compile(flex_attention, backend=lambda graph, _: graphs.append(graph.code) or graph)
    x = hp.distribute_tensor(whole, ON(None, "tp", None, None))

    def score_mod(score, row, head, q, k):
        return score * SHIFT[head]

    for slopes in torch.rand(2, 2):
        monkeypatch.setitem(globals(), "SHIFT", hp.distribute_tensor(slopes, ON("tp")))
        wanted = torch.nn.functional.scaled_dot_product_attention(whole * slopes[:, None, None], whole, whole)
        for modifier in (score_mod, with_whole_captures(score_mod)):  # the second as in a mask of transformers
            torch.testing.assert_close(compiled(x, x, x, modifier).full_tensor(), wanted)
    assert any("higher_order.flex_attention" in code for code in graphs)
