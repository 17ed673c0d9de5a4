import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from hyper_parallel.tensor import fallback, registry
from tests.support.frameworks import FRAMEWORKS, Tensors

gc.set_threshold(100_000)  # a full collection walks the millions of objects that the frameworks load


@pytest.fixture(autouse=True)
def _fresh_state():
    """Ops that a test registers end with it, and every test may see the first warning of a fallback."""
    yield
    for name in list(registry.user_ops):
        registry.unregister(name)
    fallback.warned.clear()


@pytest.fixture(params=FRAMEWORKS)
def fw(request):
    """Each framework in turn."""
    return Tensors(request.param)
