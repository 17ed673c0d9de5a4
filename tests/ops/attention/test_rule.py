import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.layout import Split, entry_of
from tests.support.borrowed import against_torch
from tests.support.frameworks import F, Tensors, floats, integers, ms, ops, to_numpy, torch
from tests.support.samples import Sample, verified


def operands(heads, key_heads, batch=(2,), length=5, depth=4):
    return [floats(*batch, count, length, depth, seed=i) for i, count in enumerate((heads, key_heads, key_heads))]


def attention(note, *args, **options):
    def call(query, key, *others):
        # hp.verify also tries the call on bare shards, and PyTorch's kernel crashes on heads that do not divide.
        assert key.shape[-3] and query.shape[-3] and query.shape[-3] % key.shape[-3] == 0
        return F.scaled_dot_product_attention(query, key, *others, **options)

    # Fused kernels differ among themselves in how far they spread a NaN.
    return Sample("attention", *args, note=note, torch=call, non_finite=False)


def flash(note, layout, heads, key_heads, *extra, keys=5, sees=None, **options):
    """`extra` is a bias of the scores, or a mask of the keys to hide. `sees(query, key)` is what the options allow."""
    order = {"BNSD": (0, 1, 2, 3), "SBH": (2, 0, 1, 3)}.get(layout, (0, 2, 1, 3))
    data = [operands(heads, key_heads)[0], *operands(heads, key_heads, length=keys)[1:]]
    data = [x.transpose(order) for x in data]
    shapes, name = [x.shape for x in data], "attn_mask" if extra and extra[0].dtype == bool else "real_shift"

    def call(query, key, value, *given):
        named = {**options, **({name: given[0]} if given else {})}
        if options.get("sparse_mode", 0) > 1:
            named["attn_mask"] = ms.Tensor(~np.tri(2048, dtype=bool))
        return ops.flash_attention_score(query, key, value, heads, input_layout=layout, scalar_value=0.3, **named)

    def reference(*tensors):
        query, key, value = (x.reshape(shape).permute(*np.argsort(order)) for x, shape in zip(tensors, shapes))
        bias = torch.zeros(5, keys) if sees is None else torch.tensor(sees(*np.indices((5, keys)))).float().log()
        for given in tensors[3:]:
            bias = bias + (given if name == "real_shift" else (~given).float().log())
        result = F.scaled_dot_product_attention(query, key, value, bias, scale=0.3, enable_gqa=True)
        return result.permute(order).reshape(tensors[0].shape)

    data = [x.reshape(*x.shape[:2], -1) if len(layout) == 3 else x for x in data]
    either = against_torch(call, reference)
    return Sample("attention", *data, *extra, note=note, mindspore=either, non_finite=False, limit=4)


HIDDEN = (integers(2, 1, 5, 5) > 2) & ~np.eye(5, dtype=bool)
SAMPLES = [
    attention("causal", *operands(3, 3), is_causal=True),
    attention("bool mask", *operands(3, 3), integers(2, 1, 5, 5) > 1, scale=0.3),
    attention("float mask", floats(3, 2, 4), floats(1, 5, 4), floats(1, 5, 3), floats(2, 5)),
    attention("grouped", *operands(9, 3), is_causal=True, enable_gqa=True),
    attention("grouped with a mask", *operands(4, 2, batch=()), floats(4, 5, 5), enable_gqa=True),
    attention("one key head", *operands(3, 1), enable_gqa=True),
    flash("plain", "BSH", 3, 3),
    flash("mask", "BNSD", 4, 2, HIDDEN, sparse_mode=1),
    flash(
        "mask in a band", "SBH", 3, 1, HIDDEN[0, 0], pre_tokens=2, next_tokens=0, sees=lambda q, k: abs(q - k - 1) < 2
    ),
    flash("causal", "BSND", 6, 3, keys=4, sparse_mode=2, sees=lambda q, k: k <= q),
    flash("causal with a bias", "BNSD", 4, 2, floats(1, 4, 5, 5), sparse_mode=3, sees=lambda q, k: k <= q),
    flash("causal from the end", "BSH", 4, 2, keys=7, sparse_mode=3, sees=lambda q, k: k <= q + 2),
    flash(
        "band", "BNSD", 2, 2, keys=6, sparse_mode=4, pre_tokens=1, next_tokens=1, sees=lambda q, k: abs(q + 1 - k) < 2
    ),
]
test_matches_one_device = verified(SAMPLES)

LINE = hp.Layout((2,), ("tp",))
WHOLE, BATCH, HEADS, SEQUENCE = (LINE(*["tp" if i == dim else None for i in range(4)]) for dim in (None, 0, 1, 2))


def run(data, layouts, **options):
    make = Tensors("torch")
    tensors = [make.distribute(x, layout) for x, layout in zip(data, layouts)]
    with hp.trace() as traced:
        result = F.scaled_dot_product_attention(*tensors, **options)
    expected = F.scaled_dot_product_attention(*map(make, data), **options)
    np.testing.assert_allclose(to_numpy(result), to_numpy(expected), atol=1e-5)
    return result, traced


@pytest.mark.parametrize(
    ("heads", "layouts"),
    [
        ((3, 3), [BATCH] * 3),
        ((3, 3), [HEADS] * 3),
        ((1, 1), [HEADS] * 3),
        ((3, 3), [SEQUENCE, WHOLE, WHOLE]),
        ((9, 3), [HEADS, WHOLE, WHOLE]),
        ((9, 3), [LINE(None, hp.Blocked("tp", unit=3), None, None), HEADS, HEADS]),
    ],
)
def test_these_layouts_move_nothing(heads, layouts):
    result, traced = run(operands(*heads), layouts, is_causal=True, enable_gqa=True)
    assert traced.bytes == 0
    assert result.layout == layouts[0].with_shape(result.shape)


@pytest.mark.parametrize("heads", [8, 6, 4])
def test_ranks_that_share_a_key_head_split_its_queries(heads):
    line = hp.Layout((4,), ("tp",))
    across, within = line.mesh.axes_named("tp")[0].divided(2)
    keys = Split.chunked(2, [across])
    splits = Split.of(keys.factors + Split.chunked(heads // 2, [within]).factors), keys, keys
    layouts = [line(None, entry_of(split), None, None) for split in splits]
    result, traced = run(operands(heads, 2), layouts, is_causal=True, enable_gqa=True)
    assert (traced.bytes, result.layout) == (0, layouts[0].with_shape(result.shape))


def test_only_the_query_head_that_strays_from_its_group_moves():
    _, traced = run(operands(9, 3), [HEADS] * 3, enable_gqa=True)
    assert traced.bytes == 2 * 5 * 4 * 4


def test_sequence_shards_go_through_all_to_alls_and_come_back():
    data = operands(4, 4, batch=(1,), length=8)
    result, traced = run(data, [SEQUENCE] * 3, is_causal=True)
    assert [each.kind for each in traced.collectives] == ["all_to_all"] * 4
    assert traced.bytes == 4 * data[0].nbytes // 2
    assert result.layout == SEQUENCE.with_shape(result.shape)


@pytest.mark.parametrize(
    "data", [operands(4, 3), [*operands(4, 2), floats(2, 5, 5)], [floats(2, 4, 5, 4), *operands(4, 4, depth=3)[1:]]]
)
def test_bad_shapes_raise_as_on_one_device(data):
    make = Tensors("torch")
    with pytest.raises(RuntimeError):
        F.scaled_dot_product_attention(make.distribute(data[0], HEADS), *map(make, data[1:]), enable_gqa=True)


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": True, "scale": 0.3}),
        (np.tri(5, k=-1, dtype=bool), {}),
        (np.where(np.tri(5, k=-1), floats(5, 5), -np.inf).astype(np.float32), {}),
    ],
)
def test_dropout_drops_the_same_weights_in_every_layout(mask, options):
    make = Tensors("torch")
    query, key, _ = operands(4, 2, depth=5)
    data = query, key, np.broadcast_to(np.eye(5, dtype=np.float32), key.shape)  # the result is then the weights
    options = {**options, "attn_mask": None if mask is None else make(mask), "enable_gqa": True}
    results = []
    for layout in (WHOLE, HEADS, SEQUENCE):
        hp.manual_seed(1)
        tensors = [make.distribute(x, layout) for x in data]
        results.append(to_numpy(F.scaled_dot_product_attention(*tensors, dropout_p=0.5, **options)))
    weights = to_numpy(F.scaled_dot_product_attention(*map(make, data), **options))
    kept = results[0] != 0
    assert 0.3 < kept[weights != 0].mean() < 0.7
    for result in results:
        np.testing.assert_allclose(result, 2 * weights * kept, atol=1e-5)


def test_flash_attention_sharded_by_heads_moves_nothing_and_other_forms_run_whole():
    by_heads = LINE(None, None, "tp")
    query, key = (Tensors("mindspore").distribute(floats(2, 5, size), by_heads) for size in (16, 8))
    with hp.strict():
        assert ops.flash_attention_score(query, key, key, 4).layout == by_heads.with_shape(query.shape)
        for options in ({"prefix": [1, 2]}, {"input_layout": "TND"}):
            with pytest.raises(hp.LayoutError, match="no rule"):
                ops.flash_attention_score(query, key, key, 4, **options)
    with pytest.raises(RuntimeError):
        ops.flash_attention_score(query, key, key, 5)
