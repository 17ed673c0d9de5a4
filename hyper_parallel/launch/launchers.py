"""Recognises the launcher that started this process, from what it left in the environment."""

import os
import sys
from typing import NamedTuple


class Launcher(NamedTuple):
    """What a launcher says about this process. The engine has the last word on the rank and the size."""

    name: str
    transport: str
    rank: int | None
    world_size: int | None


# A variable that marks the launcher, its name, its transport, and the variables with the rank and the world size.
# torchrun and msrun come first, since on a cluster srun or mpiexec often starts them in turn.
_MARKS = (
    ("TORCHELASTIC_RUN_ID", "torchrun", "torch", "RANK", "WORLD_SIZE"),
    ("MS_ROLE", "msrun", "mindspore", "MS_NODE_ID", "MS_WORKER_NUM"),
    ("OMPI_COMM_WORLD_SIZE", "mpiexec", "mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_SIZE", "mpiexec", "mpi", "PMI_RANK", "PMI_SIZE"),
    ("PMI_PORT", "mpiexec", "mpi", "PMI_ID", "PMI_SIZE"),
    ("PMIX_RANK", "mpiexec", "mpi", "PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)


def find_launcher() -> Launcher | None:
    """The launcher of this process, or None if it runs alone."""
    for mark, name, transport, rank, size in _MARKS:
        if mark in os.environ:
            return Launcher(name, transport, _number(rank), _number(size))
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return Launcher("a torch.distributed launcher", "torch", _number("RANK"), _number("WORLD_SIZE"))
    if (_number("SLURM_STEP_NUM_TASKS") or 1) > 1:  # a step of one task is usually an interactive shell
        return Launcher("srun", "mpi", _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS"))
    return None


def find_process_group() -> Launcher | None:
    """The torch.distributed group that the script has set up itself, if any."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return Launcher("torch.distributed", "torch", distributed.get_rank(), distributed.get_world_size())


def tell_mindspore(launcher: Launcher) -> None:
    """Set the variables that MindSpore's `get_rank` and `get_group_size` read while its own engine is not started."""
    if launcher.rank is not None and launcher.world_size is not None:
        os.environ.setdefault("RANK_ID", str(launcher.rank))
        os.environ.setdefault("RANK_SIZE", str(launcher.world_size))


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
