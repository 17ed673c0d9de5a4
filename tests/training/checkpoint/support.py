"""A folder that all ranks of a test's job share."""

import contextlib
import os
import tempfile
from pathlib import Path

from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor import Why, share_values


def from_rank_0(value):
    ranks = tuple(range(current_transport().world_size or 1))
    return share_values(ranks, value, Why("test", "ranks keep in step"))[0]


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield Path(from_rank_0(own))
        from_rank_0(None)


def names_in(folder):
    return sorted(os.listdir(folder))
