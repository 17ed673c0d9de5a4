"""A few numbers that stand for a tensor when ranks compare their copies of it.

A tensor is cut into chunks, and each chunk is projected on fixed random directions. Integer projections are hashes,
exact in any order. Float projections differ by about as much as the chunks do, so that a few roundings can be
told from another row. All of it is computed where the tensor lies, and the host waits only when it reads the result.
"""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import Array, DType, Framework, dtype_named, framework_named, framework_of

_CHUNKS, _DIRECTIONS = 32, 4
_FEW_ELEMENTS = 1024
_LARGEST = 1e15  # whose square, summed over a chunk, still fits float32
_SMALLEST = 1e-20  # below which squares vanish, and a norm says nothing

_weights: dict[tuple[Framework, str | None, bool, int], Array] = {}


class Reading(NamedTuple):
    """A digest on the host, in values that JSON can carry."""

    text: str  # the type and the shape, and the checksum of integers. It must be equal
    sketch: list[list[float]]  # of floats. It must be close
    tolerance: float

    def __str__(self) -> str:
        return f"{self.text} with norm {math.hypot(*self.sketch[0]):.6g}" if self.sketch else self.text

    def matches(self, other: "Reading") -> bool:
        return self.text == other.text and are_close([self.sketch, other.sketch], self.tolerance)


class Digest:
    """What a plain tensor holds now. It does not keep the tensor.

    Of a small one on the host it keeps a copy, which takes a tenth of the time of a sketch, and is seldom read.
    """

    def __init__(self, xp: Framework, x: Array) -> None:
        self._shape, self._dtype = x.shape, xp.dtype(x)
        self.size = math.prod(self._shape)
        self._copy: np.ndarray | None = None
        self._sketch: tuple[Framework, Array] | None = None
        if self._dtype.kind in "biufc" and xp.is_dense(x) and xp.has_values(x) and self.size:
            if self.size <= _FEW_ELEMENTS and xp.accelerator(x) is None and not _is_narrow(self._dtype):
                self._copy = xp.to_numpy(x).copy()
            else:
                self._sketch = self._sketched(xp, x)

    def _sketched(self, xp: Framework, x: Array) -> tuple[Framework, Array]:
        xp, flat = _flattened(xp, x)
        if self._dtype.is_inexact:  # a NaN or a mask's infinity must not hide the other values
            flat = xp.keep(abs(flat) < _LARGEST, flat, -1)
        return xp, _projected(xp, flat)

    def drop_values(self) -> None:
        """Keep only the type and the shape."""
        self._copy = self._sketch = None

    def fingerprint(self) -> object:
        """A value that JSON can carry. Where those of two digests are equal, so are their readings."""
        if self._copy is None:
            return self.read()
        return self._dtype.name, self._copy.shape, zlib.crc32(self._copy.tobytes())

    def read(self) -> Reading:
        text = f"{self._dtype}{list(self._shape)}"
        found = self._sketch if self._copy is None else self._sketched(framework_named("numpy"), self._copy)
        if found is None:
            return Reading(text, [], 0)
        sketch = found[0].to_numpy(found[1])
        if self._dtype.is_inexact:
            return Reading(text, sketch.tolist(), tolerance_of(self._dtype))
        return Reading(f"{text} with checksum {zlib.crc32(sketch.tobytes()):08x}", [], 0)


def _is_narrow(dtype: DType) -> bool:
    """Whether these are floats of under 32 bits, which NumPy may lack."""
    return dtype.is_inexact and dtype.itemsize < (8 if dtype.kind == "c" else 4)


def sketch_of(xp: Framework, x: Array) -> Array:
    """The norms of the chunks of a float tensor with elements, and then their projections. It lies where `x` does."""
    return _projected(*_flattened(xp, x))


def read_sketches(sketches: Sequence[Array]) -> list[list[list[float]]]:
    """Sketches of one framework and device, with one wait for them all."""
    xp = framework_of(sketches[0])
    ends = np.cumsum([sketch.shape[1] for sketch in sketches])
    return [each.tolist() for each in np.split(xp.to_numpy(xp.concat(sketches, 1)), ends[:-1], 1)]


def tolerance_of(dtype: DType) -> float:
    """Kernels that add in no fixed order leave replicas a few roundings apart."""
    return 3e-2 if _is_narrow(dtype) else 1e-4


def are_close(sketches: Sequence[list[list[float]]], tolerance: float) -> bool:
    """Whether sketches of tensors of one shape agree. Those that have overflowed prove nothing, and pass."""
    table = np.array(sketches)
    if not table.size or not np.isfinite(table).all():
        return True
    return bool(np.ptp(table, axis=0).max() <= tolerance * table[:, 0].max() + _SMALLEST)


def _flattened(xp: Framework, x: Array) -> tuple[Framework, Array]:
    """The elements as float32 or int64, outside autograd, and their framework: on the host, NumPy."""
    dtype = xp.dtype(x)
    wide = dtype_named({"f": "float32", "c": "complex64"}.get(dtype.kind, "int64"))
    if xp.accelerator(x) is not None:
        column = xp.reshape(xp.cast(xp.local.detach(x), wide), (math.prod(x.shape), 1))
        pairs = xp.concat([xp.local.real(column), xp.local.imag(column)], 1) if dtype.kind == "c" else column
        return xp, xp.reshape(pairs, (math.prod(pairs.shape),))
    with np.errstate(all="ignore"):
        values = xp.to_numpy(xp.cast(x, wide) if dtype.is_inexact and dtype.itemsize < wide.itemsize else x)
        flat = np.ascontiguousarray(values, wide.name).reshape(-1)
    return framework_named("numpy"), flat.view(flat.real.dtype)


def _projected(xp: Framework, flat: Array) -> Array:
    """A row for each direction and a column for each chunk. Floats have a first row of norms."""
    size, is_float = flat.shape[0], xp.dtype(flat).is_inexact
    chunks = min(_CHUNKS, size)
    length = -(-size // chunks)
    # A chunk is a matrix, and a direction the outer product of two short vectors.
    width = 1 << (length.bit_length() + 1) // 2 if length > 1024 else length
    height = -(-length // width)
    if chunks * height * width > size:
        flat = xp.concat([flat, xp.full((chunks * height * width - size,), 0, flat)], 0)
    body, rows = xp.reshape(flat, (chunks, height, width)), []
    weights = _weights_for(xp, flat, max(width, 1024))
    with np.errstate(all="ignore"):
        if is_float:
            rows.append(_dot(xp, body, body).sum(-1) ** 0.5)
        for direction in range(_DIRECTIONS if is_float else 1):
            across, down = weights[2 * direction][:width], weights[2 * direction + 1][:height]
            rows.append(_dot(xp, _dot(xp, body, across), down))
    return xp.reshape(xp.concat(rows, 0), (len(rows), chunks))


def _dot(xp: Framework, a: Array, b: Array) -> Array:
    """Along the last dim. A device's matmul lacks integers, and under autocast or TF32 it rounds too much."""
    if not xp.dtype(a).is_inexact:
        return (a * b // 2**32).sum(-1)  # the well-mixed half of each product. MindSpore adds integers as float64
    return np.einsum("...i,...i->...", a, b) if xp.name == "numpy" else (a * b).sum(-1)


def _weights_for(xp: Framework, like: Array, length: int) -> Array:
    """Vectors of odd integers, or of floats near 1 and -1, on the device of `like`."""
    is_float = xp.dtype(like).is_inexact
    key = xp, xp.accelerator(like), is_float, length
    if key not in _weights:
        _weights[key] = xp.from_numpy(_drawn(is_float, length), like)
    return _weights[key]


def _drawn(is_float: bool, length: int) -> np.ndarray:
    bits = np.random.PCG64(0).random_raw((2 * _DIRECTIONS, length)).view(np.int64) | 1
    return (bits / 2**63 + np.sign(bits) / 2).astype(np.float32) if is_float else bits
