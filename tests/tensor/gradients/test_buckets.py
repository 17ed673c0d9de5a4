import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.tensor.dtensor import wrap
from hyper_parallel.tensor.gradients.buckets import local_gradients, reduce_gradients, spared
from tests.support.frameworks import floats, to_numpy

L = hp.Layout((2, 3), ("dp", "tp"))
PARAMETERS = [  # layout, shape, element type
    (L("tp", None), (2, 3), np.float32),
    (L(None), (4,), np.float32),
    (L("dp", "tp"), (3, 4), np.float32),
    (L(None, "tp"), (5, 7), np.float32),
    (L("tp"), (4,), np.float64),
    (L(), (), np.float32),
    (L("tp").with_partial("dp", "avg"), (5,), np.float32),
    (L("tp").with_partial("dp"), (5,), np.float32),
]


@pytest.mark.parametrize(("limit", "collectives"), [(1 << 20, 3), (1, 6)])
def test_gradients_share_a_collective_if_they_have_axes_and_type_in_common_and_fit(fw, limit, collectives):
    wanted = [floats(*shape, dtype=dtype) for _, shape, dtype in PARAMETERS]
    layouts = [layout.with_shape(shape) for layout, shape, _ in PARAMETERS]
    items = [(local_gradients(fw(grad), layout), layout) for grad, layout in zip(wanted, layouts)]
    with hp.trace() as traced:
        results = reduce_gradients(fw.xp, items, limit)
    assert [record.kind for record in traced.collectives] == ["all_reduce"] * collectives
    for shards, layout, grad in zip(results, layouts, wanted):
        np.testing.assert_allclose(to_numpy(wrap(fw.xp, shards, layout.with_pending(()))), grad, rtol=1e-6)


def test_a_spared_gradient_shares_no_buffer_whose_length_differs_between_its_replicas():
    layout = hp.Layout((3, 2), ("dp", "tp"))
    uneven, even, whole = (
        hp.distribute_tensor(np.ones(size), layout(axis)) for size, axis in ((3, "tp"), (4, "tp"), (2, None))
    )
    tp = tuple(whole.layout.mesh.axes_named("tp"))
    items = [(uneven.shards, uneven.layout), (even.shards, even.layout), spared((whole.shards, whole.layout), tp)]
    with hp.trace() as traced:
        totals = reduce_gradients(whole.spec.xp, items)
    assert len(traced.collectives) == 2 and [each[0].tolist() for each in totals] == [[3, 3], [3, 3], [6, 6]]
