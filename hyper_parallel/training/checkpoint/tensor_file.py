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
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_NARROW_CODES = {"float4_e2m1fn": "F4", "float6_e2m3fn": "F6_E2M3", "float6_e3m2fn": "F6_E3M2"}
"""Types of less than a byte, which no framework has tensors of."""
_NAMES = {code: name for name, code in (_CODES | _NARROW_CODES).items()}
_PAIRED_FLOAT4 = dtype_named("float4_e2m1fn_x2")  # PyTorch's, with two values in each element
_MAX_HEADER = 100_000_000


class Entry(NamedTuple):
    """A tensor's type and shape."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = int(_NARROW_CODES[self.dtype.name][1]) if self.dtype.name in _NARROW_CODES else 8 * self.dtype.itemsize
        return math.prod(self.shape) * bits // 8

    def in_file(self) -> "Entry":
        """The format counts each 4-bit value. It lacks complex128, which is stored as pairs of float64."""
        if self.dtype == _PAIRED_FLOAT4:
            return Entry(dtype_named("float4_e2m1fn"), (*self.shape[:-1], 2 * self.shape[-1]))
        return Entry(dtype_named("float64"), (*self.shape, 2)) if self.dtype.name == "complex128" else self

    def in_memory(self) -> "Entry":
        """A file's entry as a framework would hold it."""
        if self.dtype.name == "float4_e2m1fn" and self.shape and self.shape[-1] % 2 == 0:
            return Entry(_PAIRED_FLOAT4, (*self.shape[:-1], self.shape[-1] // 2))
        return self

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_storable(dtype: DType) -> bool:
    return dtype.name in _CODES or dtype.name in ("complex128", _PAIRED_FLOAT4.name)


def host_dtype(dtype: DType) -> np.dtype:
    """How NumPy holds `dtype`: as unsigned bit patterns where it lacks the type."""
    lacking = dtype.name == "bfloat16" or dtype.name.startswith(("float8", "float6_", "float4"))
    return np.dtype(f"u{dtype.itemsize}" if lacking else dtype.name).newbyteorder("<")


def is_tensor_file(path: Path) -> bool:
    """Whether `path` is called a safetensors file, or begins like one."""
    with open(path, "rb") as file:
        start = file.read(9)
    return path.suffix == ".safetensors" or (start[8:] == b"{" and int.from_bytes(start[:8], "little") < _MAX_HEADER)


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
        code = _CODES.get(entry.dtype.name) or _NARROW_CODES[entry.dtype.name]
        header[name] = {"dtype": code, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with written(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(_bytes_of(values(name)))


def _bytes_of(values: np.ndarray | Iterator[np.ndarray]) -> Iterator[memoryview]:
    for block in values if isinstance(values, Iterator) else [values]:
        yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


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
            if item["dtype"] not in _NAMES:
                raise CheckpointError(f"{self.path} holds {name!r} as {item['dtype']}, which is not a known type.")
            entry = Entry(dtype_named(_NAMES[item["dtype"]]), whole_numbers(item["shape"])).in_memory()
            if item["data_offsets"] != [end, end + entry.nbytes]:
                raise ValueError(f"{name!r} is {entry}, which does not fit its place {item['data_offsets']}")
            self.entries[name], self._offsets[name] = entry, start + end
            end += entry.nbytes
        return start + end

    def mapped(self, name: str, entry: Entry) -> np.ndarray:
        """A tensor with elements, of which only the pages that are used get read."""
        if self.entries.get(name) != entry.in_file().in_memory():
            raise damaged(self.path, f"it should hold {name!r} as {entry}, but has {self.entries.get(name, 'none')}")
        if not is_storable(entry.dtype):
            raise CheckpointError(
                f"{self.path} holds {name!r} as {entry}, which no framework has. Leave it out, as allow_unread= does."
            )
        flat = np.memmap(str(self.path), host_dtype(entry.dtype), "r", self._offsets[name], (math.prod(entry.shape),))
        return np.asarray(flat).reshape(entry.shape)
