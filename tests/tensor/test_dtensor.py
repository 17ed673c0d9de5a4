import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, to_numpy

FOUR, SQUARE = hp.Layout((4,), ("tp",)), hp.Layout((2, 2), ("dp", "tp"))


def test_both_spellings_make_the_same_tensor(fw):
    whole = floats(5, 3)
    x = fw.distribute(whole, SQUARE("dp", "None"))
    y = hp.distribute_tensor(fw(whole), SQUARE.mesh, [hp.Shard(0), hp.Replicate()])
    assert isinstance(x, hp.DTensor)
    assert (x.layout, x.placements, x.device_mesh) == (y.layout, (hp.Shard(0), hp.Replicate()), SQUARE.mesh)
    assert tuple(x.shape) == x.layout.shape == (5, 3)
    np.testing.assert_array_equal(to_numpy(x.to_local(rank=3)), whole[3:])
    np.testing.assert_array_equal(to_numpy(hp.distribute_tensor(y, SQUARE.mesh)), whole)


@pytest.mark.parametrize("rows", [(3, 3, 3, 1), (2, 3, 4, 5), (0, 2, 0, 1)], ids=str)
def test_from_local_keeps_shards_of_any_lengths(fw, rows):
    shards = [floats(n, 2, seed=i) for i, n in enumerate(rows)]
    with hp.trace() as traced, hp.strict():
        x = hp.DTensor.from_local(list(map(fw, shards)), FOUR("tp", None))
    assert tuple(x.shape) == (sum(rows), 2)
    assert [record.kind for record in traced.collectives] == ["all_gather"]
    np.testing.assert_array_equal(to_numpy(x), np.concatenate(shards))


def test_from_local_with_a_shape_or_groups():
    with hp.trace() as traced:
        x = hp.DTensor.from_local([np.ones(n) for n in (2, 2, 1, 0)], FOUR.mesh, [hp.Shard(0)], shape=(5,))
    assert (x.layout, traced.bytes) == (FOUR("tp").with_shape((5,)), 0)
    shards = [np.array([0, 1, 3, 4]), np.array([2, 5])]
    two = hp.Layout((2,), ("tp",))
    for entry in (hp.Blocked("tp", groups=2), hp.Blocked("tp", groups=2, sizes=(2, 1))):
        assert hp.DTensor.from_local(shards, two(entry)).tolist() == list(range(6))


def test_simulated_replicas_never_share_storage(fw):
    whole = fw([1.0, 2.0])
    for x in (hp.distribute_tensor(whole, FOUR(None)), hp.DTensor.from_local([fw([1.0, 2.0])] * 4, FOUR(None))):
        x += 1
        assert [to_numpy(x.to_local(rank)).tolist() for rank in range(4)] == [[2, 3]] * 4
    assert to_numpy(whole).tolist() == [1, 2]


def test_repr_shows_shards_and_moves_nothing(fw):
    x = fw.distribute([1.0, 2.0], SQUARE("dp").with_partial("tp"))
    with hp.trace() as traced:
        text = repr(x)
    assert "[2@dp] (pending sum over tp)" in text
    assert "shard of rank 3" in text
    assert not traced.collectives


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: hp.distribute_tensor([1, 2], FOUR("tp")), TypeError, "got list"),
        (lambda: hp.distribute_tensor(np.ones(2), ("tp",)), TypeError, "Expected a layout"),
        (lambda: hp.distribute_tensor(np.ones(2), FOUR), hp.LayoutError, "only names a mesh"),
        (lambda: hp.distribute_tensor(np.ones(2), FOUR("tp")).to_local(), hp.LayoutError, "rank=0"),
        (lambda: hp.DTensor.from_local(np.ones(2), FOUR("tp")), hp.LayoutError, "hosts 4 ranks.*got 1 shards"),
        (lambda: hp.DTensor.from_local([], FOUR("tp")), TypeError, "plain tensors"),
        (lambda: hp.DTensor.from_local([np.ones(2)] * 4, FOUR("tp"), shape=(7,)), hp.LayoutError, "rank 3 has a shard"),
        (lambda: hp.DTensor.from_local([np.ones((2, 2))] * 4, FOUR("tp")), hp.LayoutError, "shard of 2 dims"),
        (lambda: hp.DTensor.from_local([np.ones(n) for n in (1, 1, 2, 1)], FOUR(None)), hp.LayoutError, "rank 2"),
        (lambda: hp.DTensor.from_local([np.ones(1)] * 3 + [np.ones(1, int)], FOUR("tp")), hp.LayoutError, "types"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
