"""Ascend's fused ops. The CPU has no kernel to compare with, so their documented formulas are written in PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base import is_array, tree
from tests.support.borrowed import against_torch
from tests.support.frameworks import F, Lazy, Tensors, floats, integers, mint, ms, ops, to_numpy, torch
from tests.support.samples import Sample, verified

ADAPTERS = "hyper_parallel.frameworks.mindspore.adapters"
generated = Lazy("mindspore.ops.auto_generate")


def fused(name, call, reference, *args):
    return Sample(name, *args, mindspore=against_torch(call, reference), non_finite=False, limit=12)


def swiglu(x, dim):
    gates, values = x.chunk(2, dim)
    return F.silu(gates) * values


def add_rms_norm(x, residual, gamma):
    total = x + residual
    return F.rms_norm(total, gamma.shape, gamma, 1e-3), (total.square().mean(-1, True) + 1e-3).rsqrt(), total


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def interleaved(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def rotary_pair(positions):
    def reference(query, key, cos, sin):
        cos, sin = (table[positions].reshape(*query.shape[:-1], 1, 4) for table in (cos, sin))
        return tuple(by_halves(x.unflatten(-1, (-1, 4)), cos, sin).flatten(-2) for x in (query, key))

    return reference


def apply_rotary(*lengths):
    return lambda *tensors: ops.ApplyRotaryPosEmb(2)(*tensors, ms.Tensor(lengths, ms.int32))


def permute(tokens, experts):
    copies = experts.flatten().argsort(stable=True)
    return tokens.repeat_interleave(experts.numel() // len(tokens), 0)[copies], copies.argsort().int()


def unpermute(permuted, places, weights=None):
    rows = permuted[places]
    return rows if weights is None else (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1)


def init_routing(tokens, numbers, experts, active):
    experts, copies = experts.flatten().sort(stable=True)
    names, places = numbers.flatten()[copies], torch.zeros(len(copies), dtype=torch.int32)
    places[names] = torch.arange(len(copies), dtype=torch.int32)
    return tokens[names % len(tokens)][: active * numbers.shape[1]], places, experts


def finalize_routing(expanded, skip, second_skip, bias, weights, places, experts):
    count, choices = weights.shape
    terms = [
        sum(weights[i, k] * (expanded[places[i + k * count]] + bias[experts[i, k]]) for k in range(choices))
        for i in range(count)
    ]
    return skip + second_skip + torch.stack(terms)


def by_runs(x, matrices, ends, bias=None):
    experts = torch.searchsorted(ends, torch.arange(len(x)), right=True)
    return torch.einsum("mk,mkn->mn", x, matrices[experts]) + (0 if bias is None else bias[experts])


def grouped_matmul(x, matrices, ends, bias=None, **options):
    biases = None if bias is None else [bias]
    return generated.grouped_matmul([x], [matrices], biases, group_list=ends, split_item=3, group_type=0, **options)[0]


def by_counts(x, matrices, counts, listed=1, **options):
    form = {"split_item": 3, "group_type": 0, "group_list_type": listed}
    return generated.grouped_matmul_v4([x], [matrices], group_list=counts, **form, **options)[0]


def attention(query, key, value, visible=None):
    """On (batch, sequence, hidden), with heads of 2 features."""
    heads = (x.unflatten(2, (-1, 2)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads, visible, scale=0.3, enable_gqa=True).transpose(1, 2).flatten(2)


def heads_first(reference):
    def run(query, key, value, *rest):
        flat = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
        return reference(*flat, *rest).unflatten(2, (-1, 2)).transpose(1, 2)

    return run


def within(lengths, length=5):
    return (torch.arange(length) < torch.as_tensor(lengths)[:, None])[:, None, None]


def paged(query, key, value, blocks, lengths):
    key, value = (x[blocks].flatten(1, 2).flatten(2) for x in (key, value))
    return attention(query.flatten(1)[:, None], key, value, within(lengths, 4)).reshape(query.shape)


def prompt(*tensors, **options):
    return ops.prompt_flash_attention(*tensors, **HEADS, **options)


def incremental(query, key, value, *rest, **options):
    return ops.incre_flash_attention(query, [key], [value], *rest, **HEADS, **options)


def paged_attention(*tensors):
    return generated.PagedAttention(6, 0.3, 3)(*tensors)


def three(first, second):
    return floats(*first), floats(*second, seed=1), floats(*second, seed=2)


HEADS = {"num_heads": 6, "num_key_value_heads": 3, "scale_value": 0.3}
TOKENS, WEIGHTS, EXPERTS = floats(5, 4), floats(5, 2), integers(5, 2, high=3, dtype=np.int32)
PLACES = np.random.default_rng(0).permutation(10).astype(np.int32)
NUMBERS = np.arange(10, dtype=np.int32).reshape(2, 5).T
ROTARY, PROMPT, STEP = three((2, 3, 3, 4), (1, 3, 1, 4)), three((3, 4, 12), (3, 5, 6)), three((3, 1, 12), (3, 5, 6))
HIDDEN = (integers(3, 4, 5) > 2) & (np.arange(5) > 0)
PAGES = (*three((3, 6, 2), (5, 2, 3, 2)), np.int32([[4, 1], [0, -1], [2, 3]]), np.int32([3, 2, 4]))
GROUPS = TOKENS, floats(4, 4, 3), np.array([2, 2, 3, 5])
FINAL = (floats(10, 4), TOKENS, floats(5, 4, seed=1), floats(3, 4), WEIGHTS, PLACES, EXPERTS)

SAMPLES = [
    fused("swiglu", lambda x: ops.swiglu(x), lambda x: swiglu(x, -1), floats(3, 2, 6)),
    fused("swiglu of rows", lambda x: ops.swiglu(x, 0), lambda x: swiglu(x, 0), floats(6, 3)),
    fused(
        "add_rms_norm", lambda *args: ops.add_rms_norm(*args, 1e-3), add_rms_norm, *three((3, 5), (3, 5))[:2], floats(5)
    ),
    fused("rotary", lambda *args: ops.rotary_position_embedding(*args), by_halves, *ROTARY),
    fused("interleaved rotary", lambda *args: ops.rotary_position_embedding(*args, 1), interleaved, *ROTARY),
    fused("rotary pair", apply_rotary(7, 2, 9), rotary_pair([0, 1, 2]), floats(3, 8), *three((3, 4), (3, 4))),
    fused("rotary table", apply_rotary(1, 3), rotary_pair([0, 0, 1, 2]), floats(1, 4, 12), *three((1, 4, 4), (6, 4))),
    fused("permute", lambda *args: ops.moe_token_permute(*args), permute, TOKENS, EXPERTS),
    fused("permute once", lambda *args: ops.moe_token_permute(*args), permute, floats(40, 2), integers(40, high=3)),
    fused("unpermute", lambda *args: ops.moe_token_unpermute(*args), unpermute, floats(10, 4), PLACES, WEIGHTS),
    fused("unpermute unweighted", lambda *args: ops.moe_token_unpermute(*args), unpermute, floats(10, 4), PLACES),
    fused(
        "init_routing",
        lambda *args: generated.moe_init_routing(*args, 4),
        lambda *args: init_routing(*args, 4),
        *(TOKENS, NUMBERS, EXPERTS),
    ),
    fused("finalize_routing", lambda *args: generated.moe_finalize_routing(*args), finalize_routing, *FINAL),
    fused("grouped", grouped_matmul, by_runs, *GROUPS),
    fused(
        "grouped and transposed",
        lambda *args: grouped_matmul(*args, transpose_b=True),
        lambda x, matrices, *rest: by_runs(x, matrices.mT, *rest),
        *(TOKENS, floats(4, 3, 4), GROUPS[2], floats(4, 3)),
    ),
    fused(
        "counted", by_counts, lambda x, w, counts: by_runs(x, w, counts.cumsum(0)), *GROUPS[:2], np.array([0, 3, 2, 0])
    ),
    fused(
        "pairs",
        lambda x, y, v, w, bias: generated.grouped_matmul([x, y], [v, w], [bias, bias]),
        lambda x, y, v, w, bias: (x @ v + bias, y @ w + bias),
        *(TOKENS, floats(2, 3, 2), floats(4, 3), floats(2, 3), floats(3)),
    ),
    fused("prompt", prompt, attention, *PROMPT),
    fused(
        "masked prompt",  # by default no query sees a later key
        prompt,
        lambda query, key, value, hidden: attention(query, key, value, (~hidden).tril()[:, None]),
        *(*PROMPT, HIDDEN),
    ),
    fused(
        "causal prompt",
        lambda *args: prompt(*args, ms.Tensor(~np.tri(2048, dtype=bool)), input_layout="BNSD", sparse_mode=3),
        heads_first(lambda *args: attention(*args, torch.ones(4, 5).tril(1).bool())),
        *three((2, 6, 4, 2), (2, 3, 5, 2)),
    ),
    fused(
        "incremental",
        incremental,
        lambda query, key, value, hidden, lengths: attention(query, key, value, ~hidden[:, None] & within(lengths)),
        *(*STEP, HIDDEN[:, :1], np.array([2, 5, 4])),
    ),
    fused(
        "incremental by heads",
        lambda *args: incremental(*args, None, [3, 1], input_layout="BNSD"),
        heads_first(lambda *args: attention(*args, within([3, 1]))),
        *three((2, 6, 1, 2), (2, 3, 5, 2)),
    ),
    fused("incremental of all", incremental, attention, *STEP),
    fused("paged", paged_attention, paged, *PAGES),
]
test_matches_its_formula = verified(SAMPLES)

CALLS = {sample.op: sample for sample in SAMPLES}
GRID = hp.Layout((2, 3), ("dp", "tp"))
BY_HEADS = hp.Blocked("tp", unit=4)
FEATURES = GRID(None, "tp")


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("swiglu", [GRID("dp", None, hp.Blocked("tp", groups=2))]),
        ("add_rms_norm", [GRID(("dp", "tp"), None)] * 2),
        ("rotary", [GRID("dp", None, "tp", None)]),
        ("interleaved rotary", [GRID(None, "dp", "tp", None)]),
        ("rotary pair", [GRID("dp", BY_HEADS), GRID("dp", None)]),
        ("rotary table", [GRID(None, "dp", "tp")]),
        ("permute", [FEATURES]),
        ("unpermute", [FEATURES]),
        ("init_routing", [FEATURES]),
        ("finalize_routing", [FEATURES] * 4),
        ("grouped", [GRID("dp", None), GRID("tp", None, None)]),
        ("prompt", [GRID("dp", None, "tp")] * 3),
        ("incremental", [GRID("dp", None, "tp")] * 3),
        ("incremental by heads", [GRID("dp", "tp", None, None)] * 3),
        ("paged", [GRID("dp", "tp", None), *[GRID(None, None, "tp", None)] * 2]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_these_splits_are_kept_and_move_nothing(name, layouts, dtype):
    make, call = Tensors("mindspore"), CALLS[name].calls["mindspore"]
    args = [make(x).astype(getattr(ms, dtype)) if x.dtype.kind == "f" else make(x) for x in CALLS[name].args]
    split = list(map(hp.distribute_tensor, args, layouts))
    with hp.trace() as traced:
        result = tree.leaves(call(*split, *args[len(split) :]), is_array)[0]
    expected = tree.leaves(call(*(x.float() if x.is_floating_point() else x for x in args)), is_array)[0]
    assert (traced.bytes, traced.fallbacks, result.dtype) == (0, [], args[0].dtype)
    assert result.layout.dim_axes == layouts[0].dim_axes
    np.testing.assert_allclose(to_numpy(result.float()), to_numpy(expected), rtol=0.02, atol=0.04)


def by_torch(reference, *tensors):
    return against_torch(reference)(*tensors)[0]


def incremental_kernel(query, keys, values, hidden, lengths, *, num_heads, num_key_value_heads, input_layout, **_):
    by_heads = input_layout == "BNSD"
    assert query.shape[1 if by_heads else 2] * num_key_value_heads == keys[0].shape[1 if by_heads else 2] * num_heads
    assert query.size == query.shape[0] * num_heads * 2
    visible = within(lengths.asnumpy()) & (True if hidden is None else ~torch.tensor(hidden.asnumpy())[:, None, None])
    reference = heads_first(attention) if by_heads else attention
    return by_torch(lambda *tensors: reference(*tensors, visible), query, *keys, *values)


def paged_kernel(heads, scale, key_heads):
    def reference(query, key, *rest):
        assert (query.shape[1], scale, key.shape[2]) == (heads, 0.3, key_heads)
        return paged(query, key, *rest)

    return lambda *tensors: by_torch(reference, *tensors)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("swiglu", GRID("dp", None, hp.Blocked("tp", groups=2))),
        ("rotary pair", GRID("dp", BY_HEADS)),
        ("grouped", GRID("dp", "tp")),
        ("incremental", GRID("dp", None, "tp")),
        ("incremental by heads", GRID("dp", "tp", None, None)),
        ("paged", GRID("dp", "tp", None)),
    ],
)
def test_a_device_kernel_gets_the_shards_in_its_own_form(name, layout, monkeypatch):
    """Formulas that take each kernel's arguments stand in for it."""
    make, call = Tensors("mindspore"), CALLS[name].calls["mindspore"]
    first, *rest = map(make, CALLS[name].args)
    kernels = SimpleNamespace(
        swiglu=lambda x, dim: by_torch(lambda x: swiglu(x, dim), x),
        rotary_position_embedding=lambda x, cos, sin, _: by_torch(by_halves, x, cos, sin) if x.ndim == 4 else None,
        incre_flash_attention=incremental_kernel,
        auto_generate=SimpleNamespace(
            grouped_matmul=lambda xs, weights, group_list, **_: [by_torch(by_runs, *xs, *weights, group_list)]
        ),
    )
    for module in ("fused", "decoding", "grouped_matmul"):
        monkeypatch.setattr(f"{ADAPTERS}.{module}.host", SimpleNamespace(uses_cpu_kernels=lambda _: False))
        monkeypatch.setattr(f"{ADAPTERS}.{module}.ops", kernels)
    monkeypatch.setattr(f"{ADAPTERS}.decoding._paged_primitive", paged_kernel)
    found, expected = (tree.leaves(call(x, *rest), is_array)[0] for x in (hp.distribute_tensor(first, layout), first))
    np.testing.assert_allclose(to_numpy(found), to_numpy(expected), atol=1e-5)


def test_the_examples_in_mindspores_documentation():
    def split(data, dtype=np.float32):
        return Tensors("mindspore").distribute(data, GRID("dp", None), dtype)

    experts = ms.Tensor([5, 0, 3, 1, 2, 4], ms.int32)
    permuted, places = ops.moe_token_permute(split([[1], [7], [2], [1], [2], [3]]), experts)
    assert (permuted.tolist(), places.tolist()) == ([[7], [1], [2], [2], [3], [1]], [5, 0, 3, 1, 2, 4])
    merged = generated.moe_finalize_routing(
        *(split([[0.1], [0.2], [0.3]] * 2), split([[1], [0.2], [0.3]]), None, split([[0.1], [0.2], [0.3], [0.4]])),
        split([[0.7, 0.3], [0.8, 0.2], [0.8, 0.2]]),
        ms.Tensor([2, 3, 1, 0, 5, 4], ms.int32),
        split([[0, 1], [0, 2], [1, 3]], np.int32),
    )
    np.testing.assert_allclose(to_numpy(merged), [[1.37], [0.48], [0.74]], rtol=1e-6)


def test_groups_that_overlap_are_refused():
    make = Tensors("mindspore")
    with pytest.raises(ValueError, match="follow each other"):
        grouped_matmul(make.distribute(TOKENS, GRID("dp", None)), make(GROUPS[1]), make([3, 2, 4, 5]))


@pytest.mark.parametrize("limits", [(0, 4), (0, 0)])
def test_experts_are_counted_where_they_lie(limits):
    experts = Tensors("mindspore").distribute(EXPERTS, GRID("dp", "tp"), np.int64)  # some shards are empty
    counts = mint.histc(experts, 4, *limits)
    assert counts.layout.pending
    assert counts.tolist() == np.histogram(EXPERTS, 4, limits if any(limits) else None)[0].tolist()


def test_what_a_cache_holds_beyond_a_sequence_is_not_read():
    make, (query, key, value, blocks, lengths) = Tensors("mindspore"), PAGES
    expected = paged(*map(torch.tensor, PAGES)).numpy()
    key, value, blocks = key.copy(), value.copy(), np.where(blocks < 0, 99, blocks)
    key[1, 1] = value[1, 1] = np.nan
    result = paged_attention(make.distribute(query, GRID("dp", "tp", None)), *map(make, (key, value, blocks, lengths)))
    np.testing.assert_allclose(to_numpy(result), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "args"),
    [
        (lambda x: ops.swiglu(x), [floats(2, 5)]),
        (lambda *args: ops.add_rms_norm(*args), [floats(3, 5), floats(5), floats(5)]),
        (lambda *args: ops.rotary_position_embedding(*args, 2), ROTARY),
        (lambda *args: ops.rotary_position_embedding(*args), three((1, 3, 1, 4), (2, 3, 1, 4))),
        (lambda *args: ops.ApplyRotaryPosEmb(1)(*args), [floats(3, 8), *three((3, 4), (3, 4)), np.int32([3])]),
        (apply_rotary(3), [floats(3, 6), *three((3, 4), (3, 4))]),
        (apply_rotary(1, 1), [floats(3, 8), *three((3, 4), (6, 4))]),
        (lambda *args: ops.moe_token_permute(*args, 7), [TOKENS, EXPERTS]),
        (lambda *args: ops.moe_token_unpermute(*args), [floats(7, 4), PLACES]),
        (lambda *args: ops.moe_token_unpermute(*args), [floats(10, 4), PLACES, floats(4, 2)]),
        (lambda *args: generated.moe_init_routing(*args, 0), [TOKENS, NUMBERS, EXPERTS]),
        (lambda *args: generated.moe_finalize_routing(*args), FINAL[:3]),
        (lambda *args: generated.moe_finalize_routing(*args), [floats(9, 4), *FINAL[1:]]),
        (lambda *args: generated.moe_finalize_routing(*args), [FINAL[0].astype(np.float16), *FINAL[1:]]),
        (lambda *args: prompt(*args, actual_seq_lengths=[1, 2, 3]), PROMPT),
        (prompt, three((3, 4, 12), (3, 5, 12))),
        (lambda *args: grouped_matmul(*args, transpose_a=True), GROUPS),
        (grouped_matmul, [*GROUPS[:2], np.array([2, 5])]),
        (grouped_matmul, [*GROUPS, floats(3)]),
        (grouped_matmul, [*GROUPS, floats(4, 3, dtype=np.float16)]),
        (lambda *args: by_counts(*args, act_type=1), GROUPS),
        (lambda *args: by_counts(*args, listed=2), GROUPS),
        (lambda x, w, _: generated.grouped_matmul([x], [w]), GROUPS),
        (lambda x, w, _: generated.grouped_matmul([x, x], [w]), GROUPS),
        (lambda x: mint.histc(x, 3, 1, 1), [TOKENS]),
        (lambda *args: incremental(*args, pse_shift=ms.Tensor(floats(1, 6, 1, 5))), STEP),
        (incremental, PROMPT),
        (incremental, [*STEP, HIDDEN]),
        (lambda *args: incremental(*args, input_layout="BNSD"), STEP),
        (lambda *args: paged_attention(*args, None, None, ms.Tensor(floats(3, 4))), PAGES),
        (paged_attention, PAGES[:2]),
        (paged_attention, [floats(3, 12), *PAGES[1:]]),
        (lambda *args: generated.PagedAttention(6, 0.3, 2)(*args), PAGES),
    ],
)
def test_other_forms_are_left_to_mindspore(call, args):
    make = Tensors("mindspore")
    first = make.distribute(args[0], GRID("dp", *[None] * (args[0].ndim - 1)))
    with hp.strict(), pytest.raises((hp.LayoutError, RuntimeError, ValueError), match=r"no rule|unregistered|must be"):
        call(first, *map(make, args[1:]))


@pytest.mark.parametrize("count", [5, 1])
def test_an_expert_layer_keeps_its_tokens_split(count):
    def layer(tokens, matrices, weights):
        permuted, places = ops.moe_token_permute(tokens, experts)
        return ops.moe_token_unpermute(ops.swiglu(by_counts(permuted, matrices, counts)), places, weights)

    def reference(tokens, matrices, weights):
        each = swiglu(torch.einsum("tk,tckn->tcn", tokens, matrices[EXPERTS[:count]]), -1)
        return (each * weights[..., None]).sum(1)

    make, by_tokens = Tensors("mindspore"), GRID("dp", None)
    data = TOKENS[:count], floats(3, 4, 6), WEIGHTS[:count]
    experts, counts = make.distribute(EXPERTS[:count], by_tokens), make(np.bincount(EXPERTS[:count].ravel(), None, 3))
    split = list(map(make.distribute, data, (by_tokens, GRID(None, None, hp.Blocked("tp", groups=2)), by_tokens)))
    found, expected = (
        hp.value_and_grad(call, None, grad_position=(0, 1, 2))(*args)
        for call, args in ((layer, split), (against_torch(reference), map(make, data)))
    )
    assert found[0].layout.dim_axes == GRID("dp", "tp").dim_axes
    for ours, theirs in zip(tree.leaves(found, is_array), tree.leaves(expected, is_array), strict=True):
        np.testing.assert_allclose(to_numpy(ours), to_numpy(theirs), atol=1e-4)
