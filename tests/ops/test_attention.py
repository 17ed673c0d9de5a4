import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import F, Tensors, floats, integers, to_numpy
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


SAMPLES = [
    attention("causal", *operands(3, 3), is_causal=True),
    attention("bool mask", *operands(3, 3), integers(2, 1, 5, 5) > 1, scale=0.3),
    attention("float mask", floats(3, 2, 4), floats(1, 5, 4), floats(1, 5, 3), floats(2, 5)),
    attention("grouped", *operands(9, 3), is_causal=True, enable_gqa=True),
    attention("grouped with a mask", *operands(4, 2, batch=()), floats(4, 5, 5), enable_gqa=True),
    attention("one key head", *operands(3, 1), enable_gqa=True),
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
