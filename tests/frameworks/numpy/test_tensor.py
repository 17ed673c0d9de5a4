import copy
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import Tensors
from tests.support.views import TWO, checked, numbered

SQUARE = hp.Layout((2, 2), ("dp", "tp"))
WHOLE = np.arange(6.0).reshape(3, 2)


@pytest.fixture
def x():
    return hp.distribute_tensor(WHOLE, SQUARE("dp", None).with_partial("tp"))


def test_metadata_is_global(x):
    assert (x.shape, x.ndim, x.size, x.dtype, x.itemsize, x.nbytes, len(x)) == ((3, 2), 2, 6, np.float64, 8, 48, 3)
    with hp.strict():
        assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x, np.int8)) == ((3, 2), 2, 6, np.float64)
    with pytest.raises(TypeError, match="0-d"):
        len(x.sum())


def test_reading_gives_the_global_value(x):
    total = x.sum()
    assert (total.item(), float(total), int(total), bool(total), f"{total:.1f}") == (15, 15, 15, True, "15.0")
    assert x.tolist() == np.asarray(x).tolist() == [row.tolist() for row in x] == WHOLE.tolist()
    assert 5 in x
    assert f"{x}" == repr(x)
    with pytest.raises(ValueError, match="without a copy"):
        x.__array__(copy=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(x, duplicate):
    y = duplicate(x)
    y += 1
    assert (y.layout, y.tolist(), x.tolist()) == (x.layout, (WHOLE + 1).tolist(), WHOLE.tolist())


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: np.add(x, [1, 2], out=out),
        lambda x, out: np.negative(x[0], out=out),
        lambda x, out: np.divmod(x, 2, out=(None, out)),
        lambda x, out: np.add(x, 1, out=out, where=WHOLE > 2),
        lambda x, out: np.cumsum(x, axis=0, out=out),
        lambda x, out: np.add(x, 1j, out=out),
        lambda x, out: np.sum(x, axis=0, out=out),
        lambda x, out: np.add.at(out, [0, 0], x[0]),
        lambda x, out: out.sort(axis=0),
        lambda x, out: np.copyto(out, x),
    ],
)
def test_out_and_in_place_forms(call):
    assert hp.verify(call, WHOLE, -WHOLE, limit=10, non_finite=False).cases == 10


def test_arrays_that_carry_more_than_numbers_are_refused():
    with pytest.raises(TypeError, match="MaskedArray"):
        hp.distribute_tensor(np.ma.array([1, 2]), SQUARE("dp"))


@pytest.mark.parametrize(
    "pick",
    [np.sum, np.argmax, lambda x: x[1, 1], lambda x: x.max().copy(), lambda x: x[0, 1, ...], lambda x: x[1, 1] + 1],
)
def test_augmented_assignment_replaces_a_scalar_and_writes_an_array(pick):
    def add(x):
        total = first = pick(x)
        total += np.float32(0.5)
        return x, np.array(first), np.array(total)

    checked(Tensors("numpy"), add, (numbered(4, 2), TWO(None, None)))


def test_a_write_to_asarray_raises_where_it_would_be_lost():
    x = hp.distribute_tensor(numbered(4, 2), TWO("x", None))
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 0
    copy = np.array(x)
    copy[0] = 0
    np.testing.assert_array_equal(x.full_tensor(), numbered(4, 2))


@pytest.mark.parametrize("mode", ["wrap", "clip"])
def test_take_wraps_or_clips_without_moving_the_table(mode):
    _, moved = checked(
        Tensors("numpy"), lambda x: np.take(x, [-9, -1, 3, 7], 0, mode=mode), (numbered(5, 2), TWO("x", None))
    )
    assert moved == 0


def test_dot_with_a_scalar_promotes_as_on_one_device():
    checked(Tensors("numpy"), lambda x: np.dot(x, 2), (numbered(5, 2), TWO("x", None)))
