import gc
import weakref

import numpy as np
import pytest

from hyper_parallel.base import callsite


@pytest.mark.parametrize(
    "look", [callsite.user_stack, callsite.user_line, callsite.running_module, callsite.model_call]
)
def test_looking_at_the_stack_keeps_no_local_alive(look):
    def layer():
        activation = np.zeros(3)
        look()
        return weakref.ref(activation)

    gc.disable()
    try:
        assert layer()() is None
    finally:
        gc.enable()
