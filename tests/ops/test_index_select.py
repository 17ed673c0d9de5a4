import numpy as np

from hyper_parallel.ops.gather import index_select
from tests.support.frameworks import floats, integers, ops, torch
from tests.support.samples import Sample, verified

CALLS = {
    "numpy": index_select,
    "torch": lambda x, dim, index: torch.index_select(x, dim, index),
    "mindspore": lambda x, dim, index: ops.index_select(x, dim, index),
}
SAMPLES = [
    Sample("index_select", floats(6, 3), 0, np.array([5, 0, 2, 2, 1]), note="rows", tolerance=1e-6, **CALLS),
    Sample("index_select", integers(2, 5), -1, np.array([4, 0, 4]), note="columns", **CALLS),
]
test_matches_one_device = verified(SAMPLES)
