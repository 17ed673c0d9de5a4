"""The engine for devices, on a machine without any."""

import contextlib
from datetime import timedelta

import pytest

from hyper_parallel.launch.world import current_transport


@contextlib.contextmanager
def gloo_in_place_of_nccl():
    """A group with NCCL alone, as far as the transport can tell: the same calls, answered by gloo on the host."""
    from hyper_parallel.transport.torch_distributed import DeviceEngine

    transport = current_transport()
    if not hasattr(transport, "stand_in"):
        transport.stand_in = DeviceEngine(transport.rank, "cpu", "nccl", timedelta(seconds=60))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "_host", None)
        patch.setattr(transport, "_devices", {"cpu": transport.stand_in})
        yield
