"""A tensor on disk, as chunks in files, and the reading of any box of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import outer_index
from hyper_parallel.training.checkpoint.boxes import MODULUS, Box, Common, box_shape, checksum, common
from hyper_parallel.training.checkpoint.files import damaged
from hyper_parallel.training.checkpoint.tensor_file import Entry, TensorFile, host_dtype

Saved = Any
"""A state as a checkpoint holds it, with a `Stored` for each tensor."""


class Chunk(NamedTuple):
    path: Path
    box: Box
    checksum: int | None  # only our own files have one


@dataclass(frozen=True, eq=False)
class Stored:
    """Each of its chunks lies under `key` in its file. Tied tensors are one object with several names."""

    key: str
    entry: Entry
    framework: str | None
    chunks: tuple[Chunk, ...]
    open_file: Callable[[Path], TensorFile]

    def _values(self, number: int) -> np.ndarray:
        chunk = self.chunks[number]
        return self.open_file(chunk.path).mapped(self.key, Entry(self.entry.dtype, box_shape(chunk.box)))

    def _pieces(self, box: Box) -> Iterator[tuple[int, np.ndarray, Common]]:
        for number, chunk in enumerate(self.chunks):
            shared = common(chunk.box, box)
            if shared is not None:
                values = self._values(number)
                yield number, values[outer_index(shared.in_first, values.shape)], shared

    def read(self, box: Box) -> np.ndarray:
        """The elements of `box`, in a new array."""
        result = np.empty(box_shape(box), host_dtype(self.entry.dtype))
        for _, values, shared in self._pieces(box):
            result[outer_index(shared.in_second, result.shape)] = values
        return result

    def checksums(self, box: Box) -> list[tuple[int, int]]:
        """The number of each chunk that meets `box`, with the checksum of what they share.

        A chunk that was stored without one is left out, and only opened to see that it can be.
        """
        return [
            (number, checksum(values, shared.indices))
            for number, values, shared in self._pieces(box)
            if self.chunks[number].checksum is not None
        ]

    def verify(self, number: int, total: int) -> None:
        """Raise unless the checksums of all parts of a chunk add up to `total`, as they did when it was written."""
        if self.chunks[number].checksum != total % MODULUS:
            raise damaged(self.chunks[number].path, f"the values of {self.key!r} do not match their checksum")
