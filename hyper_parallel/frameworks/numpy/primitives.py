"""NumPy's local primitives."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from hyper_parallel.base import Array, DType, Framework, Index, Kernel, dtype_named, outer_index
from hyper_parallel.layout import norm_order

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class NumpyPrimitives(Framework):
    """NumPy returns scalars for 0-d results. Here they become arrays again, so that shards can be written."""

    name = "numpy"
    wrapping_lookups = frozenset({"take", "index_select", "embedding", "gather", "gather_nd"})

    def __init__(self) -> None:
        super().__init__()
        self._dtypes: dict[np.dtype, DType] = {}

    def function_named(self, name: str) -> Kernel | None:
        return getattr(np, name, None) or getattr(np.linalg, name, None)

    def dtype(self, x: Array) -> DType:
        native = x.dtype
        if native not in self._dtypes:
            known = native.kind in "biufc"
            self._dtypes[native] = dtype_named(native.name) if known else DType(str(native), "?", native.itemsize)
        return self._dtypes[native]

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        return np.empty(shape, like.dtype)

    def full(self, shape: Sequence[int], value: complex, like: Array) -> Array:
        return np.full(shape, value, like.dtype)

    def blank(self, shape: Sequence[int], like: Array) -> Array:
        return np.zeros(shape, like.dtype)

    def from_numpy(self, array: np.ndarray, like: Array | None = None, dtype: DType | None = None) -> Array:
        return array if dtype is None else array.view(dtype.name)

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def adopt(self, x: Array, copy: bool = False) -> Array:
        if isinstance(x, np.ma.MaskedArray | np.matrix) or x.dtype.hasobject:
            raise TypeError(f"A {type(x).__name__} of {x.dtype} cannot be distributed. Use a plain array of numbers.")
        return np.array(x) if copy else np.asarray(x)

    def clone(self, x: Array) -> Array:
        return np.array(x, order="C")

    def cast(self, x: Array, dtype: DType) -> Array:
        return np.asarray(x, dtype.name)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return np.asarray(x).reshape(shape)

    def concat(self, arrays: Sequence[Array], dim: int) -> Array:
        return np.concatenate(arrays, dim)

    def read(self, x: Array, index: Index) -> Array:
        return x[outer_index(index, x.shape)]

    def write(self, x: Array, index: Index, value: Array) -> None:
        x[outer_index(index, x.shape)] = value

    def assign(self, x: Array, value: Array) -> None:
        x[...] = value

    def keep(self, mask: Array | bool, x: Array, fill: complex) -> Array:
        return np.where(mask, x, np.array(fill, x.dtype))

    def reduce_first(self, x: Array, reduction: str) -> Array:
        order = norm_order(reduction)
        if order is not None:
            return np.asarray(np.linalg.norm(x.astype(np.promote_types(x.dtype, "float32")), order, 0), x.dtype)
        # Without `initial`, a sum would start from 0.0 and lose the sign of -0.0.
        start = np.array(self.dtype(x).identity(reduction), x.dtype)
        with np.errstate(all="ignore"):
            return np.asarray(_UFUNCS[reduction].reduce(x, 0, x.dtype, initial=start))

    def divide(self, x: Array, divisor: int) -> Array:
        return np.asarray(x / divisor, x.dtype)

    def take_rows(self, x: Array, positions: Array) -> Array:
        return x.take(positions, 0)

    def add_rows(self, rows: Array, positions: Array, length: int) -> Array:
        sums = np.full((length, *rows.shape[1:]), self.dtype(rows).identity("sum"), rows.dtype)
        width = math.prod(rows.shape[1:])
        with np.errstate(all="ignore"):  # `at` is many times quicker on flat arrays
            np.add.at(sums.reshape(-1), np.add.outer(positions * width, np.arange(width)).ravel(), rows.reshape(-1))
        return sums

    def bucket_of(self, values: Array, bounds: Array) -> Array:
        return np.searchsorted(bounds, values, "right") - 1

    def distinct(self, keys: Array, bounds: Array) -> tuple[Array, Array, Array]:
        bits = len(keys).bit_length()
        if keys.min() >= 0 and keys.max() < 1 << (63 - bits):  # sorting keys with their places beats an argsort
            packed = np.sort(keys << bits | np.arange(len(keys)))
            ascending, order = packed >> bits, packed & ((1 << bits) - 1)
        else:
            order = np.argsort(keys)
            ascending = keys[order]
        is_first = np.concatenate([[True], ascending[1:] != ascending[:-1]])
        found, slots = ascending[is_first], np.empty_like(keys)
        slots[order] = np.cumsum(is_first) - 1
        return found, slots, np.searchsorted(found, bounds)

    def shares_memory(self, a: Array, b: Array) -> bool:
        return a is b or np.may_share_memory(a, b)

    def place_of(self, x: Array) -> Hashable:
        return x.__array_interface__["data"][0], x.strides

    def read_only(self, x: Array) -> Array:
        view = x.view()
        view.flags.writeable = False
        return view
