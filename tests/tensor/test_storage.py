"""A view that had to move data is a copy, yet no write is lost and no stale value is read."""

import numpy as np
import pytest

import hyper_parallel as hp

FOUR = hp.Layout((4,), ("tp",))


def reversing_op(always_aliases):
    class Reverse(hp.FactorOp):
        returns_view = True

    op = Reverse("reverse", "n -> n", whole=("n",), func=lambda x: x[::-1])
    op.always_aliases = always_aliases
    return op


def sharded():
    return hp.distribute_tensor(np.arange(5.0), FOUR("tp"))


def test_a_write_is_carried_back_to_the_base():
    x, reverse = sharded(), reversing_op(True)
    view, sibling = reverse(x), reverse(x)
    view += np.array([10.0, 0, 0, 0, 0])
    assert (x.tolist(), view.tolist()) == ([0, 1, 2, 3, 14], [14, 3, 2, 1, 0])
    with pytest.raises(hp.LayoutError, match="stale"):
        sibling.tolist()


def test_a_write_that_cannot_reach_a_living_base_raises():
    x, reverse = sharded(), reversing_op(False)
    view = reverse(x)
    with pytest.raises(hp.LayoutError, match=r"comes from reverse.*would not reach its base"):
        view += 1
    del x
    view += 1
    assert view.tolist() == [5, 4, 3, 2, 1]


def test_a_write_is_carried_through_a_chain_of_copies():
    x, reverse = sharded(), reversing_op(True)
    once = reverse(x)
    twice = reverse(once[:4])
    twice += 10
    assert (x.tolist(), once.tolist()) == ([0, 11, 12, 13, 14], [14, 13, 12, 11, 0])


def test_views_of_a_copy_expire_with_it():
    x, reverse = sharded(), reversing_op(True)
    twice = reverse(reverse(x))
    x += 1
    for read in (twice.full_tensor, lambda: twice + 1, lambda: twice.to_local(0)):
        with pytest.raises(hp.LayoutError, match="base has been written since"):
            read()
