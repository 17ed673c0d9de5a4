"""Attention over a split sequence, against PyTorch on whole tensors."""

import contextlib
import itertools

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.ops.attention import attend, blocks, patterns
from tests.support.frameworks import F, Tensors, floats, integers, ms, ops, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE, sweep

SP, BOTH = (None, None, "sp", None), (None, None, ("tp", "sp"), None)
WHOLE, HEADS = (None,) * 4, (None, "tp", "sp", None)
# Those of the query, and of the key and the value.
PLACES = [
    (SP, SP),
    (BOTH, BOTH),
    (HEADS, HEADS),
    (HEADS, SP),
    (("tp", None, "sp", None),) * 2,
    (WHOLE, BOTH),
    (BOTH, SP),
    ((None, None, "tp", None), SP),
    (SP, (None, None, hp.Blocked("sp", groups=1, unit=1), "tp")),
]
SIZES = [(1, 1, 13, 13), (4, 2, 9, 9), (6, 3, 2, 2), (3, 1, 7, 12), (4, 4, 1, 11)]  # heads, key heads, queries, keys
MASKS = {
    "none": lambda *_: None,
    "causal": lambda *_: "causal",
    "padding": lambda heads, rows, columns: integers(2, 1, 1, columns) > 1,
    "dense": lambda heads, rows, columns: integers(rows, columns) > 2,
    "bias": lambda heads, rows, columns: floats(1, heads, rows, columns),
    "lowest": lambda heads, rows, columns: np.finfo("f4").min * (1 - np.tri(rows, columns, -1, "f4")),
}


def grid(shape=(3, 2)):
    return hp.Layout.from_device_mesh(hp.init_device_mesh("cpu", shape, mesh_dim_names=("sp", "tp")))


def operands(heads, key_heads, rows, columns, batch=2, depth=4):
    shapes = (heads, rows), (key_heads, columns), (key_heads, columns)
    return [floats(batch, *shape, depth, seed=seed) for seed, shape in enumerate(shapes)]


def outcome(call, data, layouts=(), framework="torch"):
    """The result of `call`, and the gradients of all its floats."""
    make = Tensors(framework)
    tensors = [make(x) if on is None else make.distribute(x, on) for x, on in itertools.zip_longest(data, layouts)]
    places = [i for i, x in enumerate(data) if x.dtype.kind == "f"]

    def loss(*arguments):
        result = call(*arguments)
        return (result * make(floats(*result.shape, seed=9))).sum(), result

    if framework == "mindspore":
        (_, result), gradients = ms.value_and_grad(loss, places and tuple(places), has_aux=True)(*tensors)
    else:
        wanted = [tensors[i].requires_grad_() for i in places]
        total, result = loss(*tensors)
        gradients = torch.autograd.grad(total, wanted)
    return [to_numpy(x) for x in (result, *gradients)]


def assert_close(found, wanted, tolerance=2e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def sdpa(mask=None, **options):
    return lambda *tensors: F.scaled_dot_product_attention(
        *tensors, is_causal=mask == "causal", enable_gqa=True, **options
    )


def by_formula():
    """The fused kernel's own gradients are wrong where a mask swallows the scores."""
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)


@pytest.fixture(autouse=True)
def small_tiles(request, monkeypatch):
    if "long" not in request.node.name:
        monkeypatch.setattr(blocks, "_MOST_SCORES", {True: 0})
        monkeypatch.setattr(blocks, "_SMALLEST_TILE", 12)
        monkeypatch.setattr(patterns, "_EDGE", 2)


def check(place, sizes, kind, on):
    mask = MASKS[kind](sizes[0], *sizes[2:])
    data = operands(*sizes) + ([mask] if isinstance(mask, np.ndarray) else [])
    with by_formula():
        wanted = outcome(sdpa(kind), data)
    with by_formula() if kind == "lowest" else contextlib.nullcontext():
        assert_close(outcome(sdpa(kind), data, [on(*place[0]), on(*place[1]), on(*place[1])]), wanted)


@pytest.mark.parametrize(("case", "sizes"), sweep(itertools.product(PLACES, MASKS), SIZES), ids=str)
def test_values_and_gradients(case, sizes):
    check(case[0], sizes, case[1], grid())


def on_four_ranks():
    for place, sizes, kind in [
        (PLACES[1], SIZES[0], "causal"),
        (PLACES[1], SIZES[2], "causal"),
        (PLACES[2], SIZES[3], "bias"),
        (PLACES[5], SIZES[4], "padding"),
    ]:
        check(place, sizes, kind, grid((2, 2)))


test_on_mpi = Ranks(4, "mpiexec").test(on_four_ranks)
test_on_gloo = Ranks(4, "torchrun").test(on_four_ranks)


def traced(sizes, query=BOTH, key=BOTH, **options):
    on, make = grid((2, 2)), Tensors("torch")
    tensors = [make.distribute(x, on(*dims)) for x, dims in zip(operands(*sizes, batch=1), (query, key, key))]
    with hp.trace() as trace:
        result = F.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)
    assert result.layout == tensors[0].layout
    return [record.kind for record in trace.collectives], trace.bytes // (4 * 4)


def test_the_way_is_chosen_by_bytes():
    assert traced((8, 1, 32, 32)) == (["permute"] * 3, 2 * 3 * 32)
    assert traced((4, 4, 32, 32)) == (["all_to_all"] * 4, 4 * 4 * 32 * 3 // 4)
    assert traced((2, 2, 32, 32)) == (["all_to_all"] * 3 + ["permute", "all_to_all"], 4 * 2 * 32 // 2 + 2 * 2 * 32)


def test_decoding_leaves_a_split_cache_where_it_is():
    assert traced((4, 2, 1, 64), WHOLE) == traced((4, 2, 1, 6400), WHOLE) == (["all_reduce"] * 2, 2 * 3 * 4 * 6 // 4)


def test_strict_mode_refuses_the_ring_and_so_does_a_second_derivative():
    with hp.strict(), pytest.raises(hp.LayoutError, match="keys of other ranks"):
        traced((1, 1, 8, 8))
    x = Tensors("torch").distribute(floats(1, 1, 8, 4), grid()(*SP)).requires_grad_()
    with pytest.raises(hp.LayoutError, match="no second derivative"):
        torch.autograd.grad(sdpa()(x, x, x).sum(), x, create_graph=True)


def test_the_wait_for_a_block_is_needed_and_comes_after_the_last_ones_work(spoiler, monkeypatch):
    under_way, absorb = [], blocks.Queries.absorb
    monkeypatch.setattr(blocks.Queries, "absorb", lambda *a: (under_way.append(len(spoiler.unfinished)), absorb(*a)))
    traced((1, 1, 8, 8))
    assert under_way == [1] * 12 + [0] * 4
    spoiler.skips = lambda collective: True
    with pytest.raises(AssertionError, match="nan"):
        check(PLACES[0], SIZES[0], "none", grid())


@pytest.mark.parametrize("kind", ["causal", "padding"])
@pytest.mark.parametrize("sizes", SIZES[:2], ids=str)
def test_dropout_is_that_of_whole_keys(sizes, kind):
    mask, on = MASKS[kind](sizes[0], *sizes[2:]), grid((2, 2))
    data, results = operands(*sizes) + ([mask] if kind == "padding" else []), []
    for dims in (WHOLE, BOTH, HEADS):
        hp.manual_seed(3)
        results.append(outcome(sdpa(kind, dropout_p=0.3), data, [on(*dims)] * 3))
        assert_close(results[-1], results[0])


@pytest.mark.parametrize("kind", ["none", "causal", "dense"])
def test_a_block_whose_scores_all_overflow_has_no_weight(kind):
    query, key, value = operands(2, 1, 9, 9)
    key[:, :, 3:6] = -3e38
    data = [abs(query) + 1, key, value, *([MASKS[kind](2, 9, 9)] if kind == "dense" else [])]
    assert_close(outcome(sdpa(kind), data, [grid()(*SP)] * 3), outcome(sdpa(kind), data))


@pytest.mark.parametrize("ranks", [1, 2])
def test_long_causal_queries_build_no_mask_for_whole_keys(ranks):
    def step(mesh):
        on = hp.Layout.from_device_mesh(mesh)
        query, key = (hp.distribute_tensor(torch.empty(1, 1, 8192, 8), on(*dims)) for dims in (SP, WHOLE))
        sdpa("causal")(query, key, key)

    assert hp.dry_run(lambda mesh: mesh, step, {"sp": ranks}).memory.peak < 8192**2 / 10


def test_split_causal_queries_on_whole_keys_by_blocks(monkeypatch):
    monkeypatch.setattr(attend, "MOST_MASKED", 0)
    check((SP, WHOLE), SIZES[3], "causal", grid())


def test_fewer_dims_half_types_autocast_and_recomputation():
    on, data = grid(), [x[0] for x in operands(2, 1, 13, 13)]

    def call(*tensors):
        with torch.autocast("cpu", torch.bfloat16):
            result = torch.utils.checkpoint.checkpoint(sdpa("causal"), *tensors, use_reentrant=False)
        assert result.dtype == torch.bfloat16
        return result.float()

    assert_close(outcome(call, data, [on(None, "sp", None)] * 3), outcome(call, data), 5e-2)


def test_a_long_sequence_needs_no_whole_keys_and_a_rank_saves_its_own_share():
    from torch.utils._python_dispatch import TorchDispatchMode

    length, depth = 32_771 if EXHAUSTIVE else 4_099, 8
    data, made, saved = operands(1, 1, length, length, batch=1, depth=depth), [], {}

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            made.extend(x.numel() for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x))
            return result

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    layout = hp.Layout((4,), ("sp",))(*SP)
    tensors = [Tensors("torch").distribute(x, layout).requires_grad_() for x in data]
    gradient = Tensors("torch").distribute(floats(*data[0].shape, seed=9), layout)
    with Sizes(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        result = sdpa("causal")(*tensors)
        gradients = torch.autograd.grad(result, tensors, gradient)
    assert_close(map(to_numpy, (result, *gradients)), outcome(sdpa("causal"), data), 1e-4)
    assert max(made) < 0.51 * length * depth
    assert sum(saved.values()) == 4 * length * (4 * depth + 2)  # on all ranks: query, key, value, result, two totals


# MindSpore


def flash(heads, **options):
    options = {"input_layout": "BNSD", "scalar_value": 0.5, **options}
    if options.get("sparse_mode", 0) > 1:
        options["attn_mask"] = ms.Tensor(~np.tri(2048, dtype=bool))
    return lambda *tensors: ops.flash_attention_score(*tensors[:3], heads, *tensors[3:], **options)


def masked(sees):
    return lambda query, key, value, *bias: sdpa()(query, key, value, torch.tensor(sees).float().log() + sum(bias))


MODES = {
    "all": ({}, lambda query, key: key >= 0),
    "causal": ({"sparse_mode": 2}, lambda query, key: key <= query),
    "window": ({"sparse_mode": 4, "pre_tokens": 3, "next_tokens": 0}, lambda query, key: abs(query - 1.5 - key) < 2),
}


@pytest.mark.parametrize(("case", "sizes"), sweep(itertools.product(PLACES[1:6], MODES), SIZES[:3]), ids=str)
def test_mindspore(case, sizes):
    (place, mode), on = case, grid((2, 2))
    (options, sees), data = MODES[mode], operands(*sizes)
    data += [floats(1, sizes[0], *sizes[2:])] if mode == "causal" else []
    found = outcome(flash(sizes[0], **options), data, [on(*place[0]), on(*place[1]), on(*place[1])], "mindspore")
    assert_close(found, outcome(masked(sees(*np.indices(sizes[2:]))), data))


def mindspore_with_packed_documents():
    ends, data = [4, 5, 13], [x[0].transpose(1, 0, 2) for x in operands(2, 1, 13, 13)]
    query, key = np.indices((13, 13))
    reference = masked((key <= query) & (np.searchsorted(ends, query, "right") == np.searchsorted(ends, key, "right")))
    call = flash(2, input_layout="TND", sparse_mode=3, actual_seq_qlen=ends, actual_seq_kvlen=ends)
    found = outcome(call, data, [grid((2, 2))(("tp", "sp"), None, None)] * 3, "mindspore")
    assert_close(found, outcome(lambda *xs: reference(*(x.transpose(0, 1) for x in xs)).transpose(0, 1), data))


test_mindspore_with_packed_documents = Ranks(4, "mpiexec").everywhere(mindspore_with_packed_documents)


def test_mindspore_drops_the_same_weights_in_every_layout():
    query, key, _ = operands(2, 1, 9, 9, depth=9)
    data, on, results = [query, key, np.broadcast_to(np.eye(9, dtype="f4"), key.shape).copy()], grid((2, 2)), []
    for dims in (WHOLE, BOTH):
        hp.manual_seed(3)
        results.append(outcome(flash(2, keep_prob=0.5), data, [on(*dims)] * 3, "mindspore"))
    assert_close(*results)
    kept = results[0][0] != 0  # the result is the weights
    assert 0.3 < kept.mean() < 0.7
    assert_close([results[0][0]], [2 * kept * outcome(sdpa(scale=0.5), data)[0]])


def test_mindspore_decodes_against_a_split_cache_with_garbage_beyond_its_length():
    (query, key, value), lengths, make = operands(4, 2, 1, 200), np.array([200, 3]), Tensors("mindspore")
    wanted = outcome(masked(np.arange(200) < lengths.reshape(2, 1, 1, 1)), [query, key, value])[0]
    key[1, :, 3:] = value[1, :, 3:] = np.nan
    caches = [[make.distribute(x, grid()(*BOTH))] for x in (key, value)]
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale_value": 0.5}
    with hp.trace() as trace:
        result = ops.incre_flash_attention(make(query), *caches, None, make(lengths), **options)
    assert_close([to_numpy(result)], [wanted])
    assert trace.bytes < key.nbytes
