"""Reads a ``torch.distributed.checkpoint`` folder, with no process group.

Each chunk is a ``torch.save`` archive within a rank's file. `FileSystemReader` reads one whole for any part of it, so
after a change of layout every rank would read everything. So ``torch.load`` only says where a chunk's elements lie, and
they are mapped from there.
"""

import functools
import io
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner, ReadItem, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from hyper_parallel.base import dtype_named, find_framework, tree
from hyper_parallel.base.checkpoints import ForeignChunk, ForeignTensor, Unreadable
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.torch import FRAMEWORK, private


def read_checkpoint(folder: Path) -> dict[Hashable, Tree]:
    reader = _Reader(folder)
    flat = {
        name: reader.tensor(name, item) if isinstance(item, TensorStorageMetadata) else reader.value(name)
        for name, item in reader.metadata.state_dict_metadata.items()
    }
    paths = reader.metadata.planner_data or {}
    return dict(_nested([(paths.get(name, (name,)), value) for name, value in flat.items()]))


def _nested(items: Sequence[tuple[Sequence[Hashable], Tree]]) -> Tree:
    """The state that has these values at these paths. A number is a place in a list; empty dicts were not saved."""
    if items and not items[0][0]:
        return items[0][1]
    groups: dict[Hashable, list[tuple[Sequence[Hashable], Tree]]] = {}
    for path, value in items:
        groups.setdefault(path[0], []).append((path[1:], value))
    if places := [key for key in groups if isinstance(key, int)]:
        return [_nested(groups.get(place, [])) for place in range(max(places) + 1)]
    return {key: _nested(group) for key, group in groups.items()}


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, FileSystemReader(folder)
        self.metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self.metadata, is_coordinator=False)
        self._places = self.metadata.storage_data  # each item's file, offset and length

    def tensor(self, name: str, item: TensorStorageMetadata) -> ForeignTensor:
        chunks = []
        for chunk in (each for each in item.chunks if all(each.sizes)):
            index = MetadataIndex(name, chunk.offsets)
            ranges = tuple(range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes))
            chunks.append(ForeignChunk(self._file(index), ranges, functools.partial(self._elements, index)))
        dtype = dtype_named(str(item.properties.dtype).removeprefix("torch."))
        return ForeignTensor(dtype, tuple(item.size), tuple(chunks))

    def value(self, name: str) -> Tree:
        """What was pickled whole. It may be of a class that this program lacks."""
        index = MetadataIndex(name)
        try:
            value = torch.load(self._archive(index), map_location="cpu", weights_only=False)
            return tree.map_leaves(
                lambda x: ForeignTensor.of(x, self._file(index)), value, lambda x: bool(find_framework(x))
            )
        except Exception as error:
            return Unreadable(f"loading it from {self._file(index)} raised {type(error).__name__}: {error}")

    def _file(self, index: MetadataIndex) -> Path:
        return self._folder / self._places[index].relative_path

    def _elements(self, index: MetadataIndex) -> np.ndarray:
        place = self._places[index]
        if not place.transform_descriptors:
            with open(self._file(index), "rb", buffering=0) as file:
                if (size := file.seek(0, io.SEEK_END)) < place.offset + place.length:
                    raise EOFError(f"it is truncated to {size} bytes")
                x = torch.load(private.file_view(file, place.offset, place.length), "meta", weights_only=True)
            if not (x.is_conj() or x.is_neg()):
                return _mapped(x, np.memmap(str(self._file(index)), np.uint8, "r", place.offset, (place.length,)))
        return FRAMEWORK.to_numpy(torch.load(self._archive(index), "cpu", weights_only=True))

    def _archive(self, index: MetadataIndex) -> io.BytesIO:
        """An item's bytes, decompressed if need be."""
        sink, zero = _Sink(), torch.Size((0,))
        item = ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)
        self._reader.read_data(LoadPlan([item]), sink).wait()
        return sink.content


def _mapped(x: torch.Tensor, archive: np.ndarray) -> np.ndarray:
    """The elements of `x`, a meta tensor that was loaded from `archive`."""
    dtype = FRAMEWORK.to_numpy(torch.empty(0, dtype=x.dtype, device="cpu")).dtype
    start = private.archive_offset(x.untyped_storage()) + x.storage_offset() * x.itemsize
    return np.ndarray(x.shape, dtype, archive, start, [stride * x.itemsize for stride in x.stride()])


class _Sink(LoadPlanner):
    """Takes the bytes of one item."""

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.content = value
