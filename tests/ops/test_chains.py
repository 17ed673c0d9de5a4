"""Random chains of ops over random layouts give what one device gives, in values and gradients."""

import random

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, ops, torch
from tests.support.sweeps import EXHAUSTIVE

pytestmark = pytest.mark.unmeasured

JOIN = {"numpy": np.concatenate, "torch": lambda xs, dim: torch.cat(xs, dim), "mindspore": lambda xs, d: ops.cat(xs, d)}
TANH = {"numpy": np.tanh, "torch": lambda x: x.tanh(), "mindspore": lambda x: x.tanh()}
LARGEST = {"numpy": lambda x, dim: x.max(dim), "torch": lambda x, dim: x.amax(dim), "mindspore": lambda x, d: x.amax(d)}


def step(fw, rng, x):
    """One op on `x`, chosen by `rng` and the global shape alone."""
    shape = tuple(x.shape)
    dim = rng.randrange(len(shape))
    size, before = shape[dim], (slice(None),) * dim
    start, seed = rng.randrange(size), rng.randrange(100)
    divisor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    choices = [
        lambda: x * 0.5 + 1,
        lambda: x - fw(floats(*shape[dim:], seed=seed)),
        lambda: TANH[fw.name](x) * x,
        lambda: x.swapaxes(dim, -1),
        lambda: x.reshape((*shape[:dim], -1)),
        lambda: x[(*before, slice(start, None, 1 + seed % 2))],
        lambda: x[(*before, fw([start, 0, size - 1, start]))],
        lambda: x @ fw(floats(shape[-1], 6, seed=seed) / shape[-1]) if len(shape) > 1 else -x,
        lambda: x.cumsum(dim) / size,
        lambda: JOIN[fw.name]([x, x * 2], dim),
    ]
    if len(shape) < 4:
        choices.append(lambda: x.reshape((*shape[:dim], divisor, -1, *shape[dim + 1 :])))
    if len(shape) > 1:
        choices += [lambda: x.sum(dim), lambda: x.mean(dim), lambda: x[(*before, start)]]
        choices.append(lambda: LARGEST[fw.name](x + fw(floats(*shape, seed=seed)), dim))
    return rng.choice(choices)()


@pytest.mark.parametrize("seed", range(200 if EXHAUSTIVE else 6))
def test_a_chain_matches_one_device(fw, seed):
    def chain(x, y):
        rng, x = random.Random(seed), x + y
        for _ in range(7):
            x = step(fw, rng, x)
        return x

    report = hp.verify(chain, fw(floats(4, 6, 5)), fw(floats(6, 1)), limit=5, seed=seed, non_finite=False)
    assert (report.cases, report.fallbacks) == (5, set())
