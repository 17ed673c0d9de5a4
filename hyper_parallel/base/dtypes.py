"""Element types, described the same way for every framework."""

import functools
import math
import re
from typing import NamedTuple

_KINDS = {"bool": "b", "int": "i", "uint": "u", "float": "f", "bfloat": "f", "complex": "c"}


class DType(NamedTuple):
    """An element type under its NumPy-style name, such as ``float32`` or ``bfloat16``."""

    name: str
    kind: str  # NumPy's letters: b(ool), i(nt), u(nsigned), f(loat), c(omplex); "?" for anything else
    itemsize: int

    @property
    def is_inexact(self) -> bool:
        return self.kind in "fc"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    def identity(self, reduction: str) -> bool | int | float | complex:
        """The value that leaves every element unchanged under `reduction`, bit for bit."""
        if reduction == "prod":
            return True if self.kind == "b" else 1
        if reduction in ("max", "min"):
            return self._limits()[reduction == "min"]
        # -0.0 + x is x for every x, while 0.0 + -0.0 loses the sign.
        return {"b": False, "f": -0.0, "c": complex(-0.0, -0.0)}.get(self.kind, 0)

    def _limits(self) -> tuple[bool | int | float, bool | int | float]:
        bits = 8 * self.itemsize
        if self.kind == "b":
            return False, True
        if self.kind == "u":
            return 0, 2**bits - 1
        if self.kind == "i":
            return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        return -math.inf, math.inf

    def __str__(self) -> str:
        return self.name


@functools.cache
def dtype_named(name: str) -> DType:
    """The element type called `name`."""
    match = re.match(r"(bool|u?int|b?float|complex)(\d*)", name)
    if match is None:
        return DType(name, "?", 8)
    return DType(name, _KINDS[match[1]], max(int(match[2] or 8) // 8, 1))
