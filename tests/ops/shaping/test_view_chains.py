"""Random chains of views over random layouts, against NumPy on the whole array."""

import math
import random

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base.dtypes import dtype_named
from hyper_parallel.ops.shaping import slicing
from hyper_parallel.tensor.shapes import check_shards
from hyper_parallel.tools.layout_cases import MESHES, laid_out, layouts_of
from tests.support.frameworks import to_numpy
from tests.support.views import numbered

pytestmark = pytest.mark.unmeasured

SHAPES = [(6, 4), (2, 3, 4), (1, 12), (5, 1, 6), (36,), (4, 4, 2)]
ALL_MESHES = [*MESHES, hp.Layout((6, 1), ("x", "y")), hp.Layout((3, 2), ("x", "y")), hp.Layout((1, 2), ("x", "y"))]


def random_shape(rng, size):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1]))
        size //= shape[-1]
    return (*shape, size)


def random_view(rng, shape):
    kind, dim = rng.choice(["reshape"] * 3 + ["slice"] * 2 + ["permute", "select"]), rng.randrange(len(shape))
    if kind == "permute":
        dims = rng.sample(range(len(shape)), len(shape))
        return lambda x: x.transpose(dims)
    if kind == "slice":
        start, stop = (rng.choice([None, rng.randint(0, shape[dim])]) for _ in range(2))
        chosen = slice(start, stop, rng.choice([1, 1, 1, 2, 3, 4]))
        return lambda x: slicing.sliced_dim(x, dim, chosen)
    if kind == "select" and len(shape) > 1 and shape[dim]:
        index = rng.randrange(shape[dim])
        return lambda x: slicing.select(x, dim, index)
    target = random_shape(rng, math.prod(shape))
    return lambda x: x.reshape(target)


def random_copy(rng, shape):
    dim, n = rng.randrange(len(shape)), rng.randrange(3)
    widths = [(n, 1) if each == dim else (0, 0) for each in range(len(shape))]
    mode = rng.choice(["constant", "edge", "reflect", "wrap", "symmetric"]) if all(shape) else "constant"
    return rng.choice(
        [
            lambda x: np.concatenate([x, slicing.sliced_dim(x, dim, slice(n, None))], dim),
            lambda x: np.roll(x, n + 1, dim),
            lambda x: np.flip(x, dim),
            lambda x: np.repeat(x, n + 1, dim),
            lambda x: np.tile(x, n + 1),
            lambda x: np.pad(x, widths, mode),
        ]
    )


def random_tensor(rng):
    whole = numbered(*rng.choice(SHAPES))
    layouts = layouts_of(rng.choice(ALL_MESHES), whole.shape, dtype_named("int32"))
    return whole, laid_out(whole, rng.choice([x for x in layouts if all(axis.size > 1 for axis in x.pending_axes)]))


@pytest.mark.parametrize("seed", range(10))
def test_chains_give_the_same_values(seed):
    rng = random.Random(seed)
    for _ in range(20):
        whole, x = random_tensor(rng)
        for _ in range(6):
            step = (random_copy if rng.random() < 0.25 else random_view)(rng, whole.shape)
            whole, x = step(whole), step(x)
            check_shards(x.shards, x.layout, "the chain")
        np.testing.assert_array_equal(to_numpy(x), whole, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_a_write_after_a_chain_reaches_the_base_as_on_one_device_or_raises(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(20):
        whole_base, base = whole, x = random_tensor(rng)
        for _ in range(4):
            step = random_view(rng, whole.shape)
            whole, x = step(whole), step(x)
        whole += 100
        try:
            x += 100
        except hp.LayoutError:
            refused += 1
        else:
            np.testing.assert_array_equal(to_numpy(base), whole_base)
            np.testing.assert_array_equal(to_numpy(x), whole)
    assert refused <= 2


@pytest.mark.parametrize("seed", range(5))
def test_flattening_is_free_and_so_is_undoing_it(seed):
    rng = random.Random(seed)
    for _ in range(20):
        whole, x = random_tensor(rng)
        with hp.strict():
            back = x.reshape(-1).reshape(whole.shape)
        for rank in x.layout.rank_list:
            np.testing.assert_array_equal(back.to_local(rank).ravel(), x.to_local(rank).ravel())
