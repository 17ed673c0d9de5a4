"""The checkpoints of PyTorch and MindSpore, which their own readers open."""

import contextlib
import importlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hyper_parallel.base import install_command, tree
from hyper_parallel.base.checkpoints import ForeignChunk, ForeignTensor, Unreadable
from hyper_parallel.training.checkpoint.boxes import box_shape, box_size
from hyper_parallel.training.checkpoint.errors import CheckpointError
from hyper_parallel.training.checkpoint.files import damaged
from hyper_parallel.training.checkpoint.state import walk
from hyper_parallel.training.checkpoint.stored import Chunk, Saved, Stored
from hyper_parallel.training.checkpoint.tensor_file import Entry, TensorFile, host_dtype, is_storable

_FORMATS = {"torch": "a torch.distributed.checkpoint", "mindspore": "a MindSpore checkpoint"}


@dataclass(frozen=True, eq=False)
class _Foreign(Stored):
    sources: tuple[ForeignChunk, ...]

    def _values(self, number: int) -> np.ndarray:
        chunk = self.chunks[number]
        with _blaming(chunk.path, str(self.framework)):
            values = self.sources[number].read()
        if values.shape != box_shape(chunk.box) or values.dtype != host_dtype(self.entry.dtype):
            raise damaged(chunk.path, f"its part of {self.key!r} is not the one that the metadata describes")
        return values


def read_foreign(framework: str, path: Path) -> dict[Hashable, Saved]:
    """The state that `framework` has saved at `path`, with a `Stored` for each tensor."""
    try:
        reader = importlib.import_module(f"hyper_parallel.frameworks.{framework}.checkpoints")
    except ImportError as error:
        raise CheckpointError(
            f"{path} is {_FORMATS[framework]}, whose reader cannot be loaded ({error}). "
            f"Run {install_command(framework)}."
        ) from error
    with _blaming(path, framework):
        state = reader.read_checkpoint(path)
    stored = [_stored(name, node, framework, path) for name, node in walk(state) if isinstance(node, ForeignTensor)]
    return dict(tree.replace_leaves(state, stored, lambda node: isinstance(node, ForeignTensor)))


def _stored(name: str, tensor: ForeignTensor, framework: str, path: Path) -> Stored | Unreadable:
    if not is_storable(tensor.dtype):
        return Unreadable(f"hp.load does not know its type, {tensor.dtype}")
    chunks = tuple(
        Chunk(each.path, tuple(((size, r.start, r.stop),) for size, r in zip(tensor.shape, each.ranges)), None)
        for each in tensor.chunks
    )
    if sum(box_size(chunk.box) for chunk in chunks) != math.prod(tensor.shape):
        return Unreadable(f"{path} has only a part of it")
    return _Foreign(name, Entry(tensor.dtype, tensor.shape), framework, chunks, TensorFile, tensor.chunks)


@contextlib.contextmanager
def _blaming(path: Path, framework: str) -> Iterator[None]:
    """A reader may raise anything, and all ranks must hear of it."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"{path} cannot be read as part of {_FORMATS[framework]} ({type(error).__name__}: {error}). See that every "
            "rank has all of it, and that it was not written by a newer release of the framework."
        ) from error
