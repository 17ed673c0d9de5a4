"""Keeps `accelerate` from starting a process group that cannot start.

Asked for the CPU, as by ``TrainingArguments(use_cpu=True)``, it takes MPI's variables as a call for a gloo group, and
fails because no MASTER_ADDR comes with them. The ranks of this library need no such group.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from hyper_parallel.launch.launchers import find_process_group

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def hide_mpi(module: ModuleType) -> None:
    """Patch `accelerate.state`."""
    native = module.PartialState.__init__

    @functools.wraps(native)
    def start(*args: Any, **kwargs: Any) -> None:
        names = () if _can_have_group() else _SIZES
        hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
        try:
            native(*args, **kwargs)
        finally:
            os.environ.update(hidden)

    module.PartialState.__init__ = start


def _can_have_group() -> bool:
    distributed = sys.modules["torch"].distributed
    return "MASTER_ADDR" in os.environ or bool(find_process_group() or distributed.is_mpi_available())
