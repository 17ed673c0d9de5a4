"""Reductions that are no sum, which are settled by bringing their terms together."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, to_numpy, torch


@pytest.mark.parametrize("reduce", ["norm", "prod"])
def test_many_terms_cost_what_an_all_reduce_does(reduce):
    whole = torch.tensor(floats(8, 3, 1001), requires_grad=True)
    split = hp.distribute_tensor(whole.detach(), hp.Layout((8,), ("x",))("x", None, None)).requires_grad_()
    with hp.trace() as trace:
        results = [getattr(x, reduce)(dim=0).square() for x in (split, whole)]
    assert trace.bytes == 2 * 7 * 3003 * 4
    for result in results:
        result.sum().backward()
    for found, wanted in [results, (split.grad, whole.grad)]:
        np.testing.assert_allclose(to_numpy(found), to_numpy(wanted), 1e-5, 1e-6)
