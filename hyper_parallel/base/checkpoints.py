"""What a framework's ``checkpoints.read_checkpoint(path)`` returns: nested state with these in place of tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.base.dtypes import DType
from hyper_parallel.base.framework import Array, framework_of


class ForeignChunk(NamedTuple):
    """A block of a saved tensor. `read` gives it as `Framework.to_numpy` would, mapped from its file if possible."""

    path: Path
    ranges: tuple[range, ...]
    read: Callable[[], np.ndarray]


@dataclass(frozen=True)
class ForeignTensor:
    """A tensor in a checkpoint that a framework wrote itself."""

    dtype: DType
    shape: tuple[int, ...]
    chunks: tuple[ForeignChunk, ...]

    @classmethod
    def of(cls, x: Array, path: Path) -> "ForeignTensor":
        """One that has been read whole."""
        xp, shape = framework_of(x), tuple(x.shape)
        return cls(xp.dtype(x), shape, (ForeignChunk(path, tuple(map(range, shape)), lambda: xp.to_numpy(x)),))


@dataclass(frozen=True)
class Unreadable:
    """Stands for a saved value that cannot be read, which matters only if it is asked for."""

    reason: str
