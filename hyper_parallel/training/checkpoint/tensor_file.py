"""The safetensors format: a header's length, a JSON header, and the tensors' bytes.

The safetensors package wants all of a file's tensors in memory to write it, and cannot give NumPy bfloat16.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import DType, dtype_named
from hyper_parallel.training.checkpoint.errors import CheckpointError
from hyper_parallel.training.checkpoint.files import damaged, parsed_json, reading, whole_numbers, written

_CODES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_DTYPES = {code: dtype_named(name) for name, code in _CODES.items()}
_MAX_HEADER = 100_000_000


class Entry(NamedTuple):
    """A tensor's type and shape."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_file(self) -> "Entry":
        """The format lacks complex128, which is stored as pairs of float64."""
        return Entry(dtype_named("float64"), (*self.shape, 2)) if self.dtype.name == "complex128" else self

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_storable(dtype: DType) -> bool:
    return dtype.name in _CODES or dtype.name == "complex128"


def host_dtype(dtype: DType) -> np.dtype:
    """How NumPy holds `dtype`: as unsigned bit patterns where it lacks the type."""
    lacking = dtype.name == "bfloat16" or dtype.name.startswith("float8")
    return np.dtype(f"u{dtype.itemsize}" if lacking else dtype.name).newbyteorder("<")


def write_tensors(
    path: Path, entries: Mapping[str, Entry], values: Callable[[str], np.ndarray | Iterator[np.ndarray]]
) -> None:
    """Write a file, asking for one tensor's `values` at a time. They may come in consecutive blocks."""
    names = sorted(entries, key=lambda name: -entries[name].in_file().dtype.itemsize)  # keeps all aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}  # transformers insists on a format
    end = 0
    for name in names:
        entry = entries[name].in_file()
        start, end = end, end + entry.nbytes
        header[name] = {"dtype": _CODES[entry.dtype.name], "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with written(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            given = values(name)
            for block in given if isinstance(given, Iterator) else [given]:
                file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
            del given  # before the next is made


class TensorFile:
    """A file whose header has been read and agrees with its length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self._offsets: dict[str, int] = {}
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Every rank must see all files of the folder: copy it whole.")
        size = path.stat().st_size
        with open(path, "rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > min(size, _MAX_HEADER):
                raise damaged(path, f"it is truncated or no safetensors file, with no header in its {size} bytes")
            header = parsed_json(file.read(start - 8), path)
        header.pop("__metadata__", None)
        with reading(path):
            end = self._read_header(header, start)
        if end != size:
            raise damaged(path, f"it {'is truncated to' if size < end else 'has'} {size} bytes instead of {end}")

    def _read_header(self, header: dict[str, dict], start: int) -> int:
        end = 0
        for name, item in sorted(header.items(), key=lambda pair: whole_numbers(pair[1]["data_offsets"])):
            if item["dtype"] not in _DTYPES:
                raise CheckpointError(f"{self.path} holds {name!r} as {item['dtype']}, which is not a known type.")
            entry = Entry(_DTYPES[item["dtype"]], whole_numbers(item["shape"]))
            if item["data_offsets"] != [end, end + entry.nbytes]:
                raise ValueError(f"{name!r} is {entry}, which does not fit its place {item['data_offsets']}")
            self.entries[name], self._offsets[name] = entry, start + end
            end += entry.nbytes
        return start + end

    def mapped(self, name: str, entry: Entry) -> np.ndarray:
        """A tensor with elements, of which only the pages that are used get read."""
        if self.entries.get(name) != entry.in_file():
            raise damaged(self.path, f"it should hold {name!r} as {entry}, but has {self.entries.get(name, 'none')}")
        flat = np.memmap(self.path, host_dtype(entry.dtype), "r", self._offsets[name], (math.prod(entry.shape),))
        return np.asarray(flat).reshape(entry.shape)
