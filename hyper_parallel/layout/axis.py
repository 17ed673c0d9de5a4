"""Mesh axes and their sub-axes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    """A mesh axis, or one digit of its coordinate: ``coordinate // stride % size``.

    Reshaping 8 elements on 4 ranks to (2, 4) puts the high digit of the coordinate on dim 0 and the low one on dim 1.
    """

    name: str
    size: int
    stride: int
    extent: int  # the size of the whole mesh axis

    @property
    def is_whole(self) -> bool:
        return self.size == self.extent

    def divided(self, major: int) -> tuple["Axis", "Axis"]:
        """This axis as two digits, of which the first has size `major`."""
        minor = self.size // major
        return self._replace(size=major, stride=self.stride * minor), self._replace(size=minor)

    def clashes(self, other: "Axis") -> bool:
        """Whether the two coordinates depend on each other, so that one layout cannot use both."""
        if self.name != other.name:
            return False
        if self == other:
            return True
        return bool(self.stride % (other.stride * other.size) and other.stride % (self.stride * self.size))

    def common(self, other: "Axis") -> "Axis | None":
        """The digit that both axes contain, if there is one."""
        if self == other:
            return self
        low = math.lcm(self.stride, other.stride)
        high = math.gcd(self.stride * self.size, other.stride * other.size)
        shared = self.name == other.name and high > low and high % low == 0
        return self._replace(size=high // low, stride=low) if shared else None

    def minus(self, others: Iterable["Axis"]) -> list["Axis"]:
        """What is left of this axis, major first, without those of `others` that are digits of it."""
        digits = sorted((axis for axis in others if self.clashes(axis)), key=lambda axis: -axis.stride)
        if not digits:
            return [self]
        highs = [self.stride * self.size, *(digit.stride for digit in digits)]
        lows = [*(digit.stride * digit.size for digit in digits), self.stride]
        return [self._replace(size=high // low, stride=low) for high, low in zip(highs, lows) if high > low]

    def __str__(self) -> str:
        return self.name if self.is_whole else f"{self.name}//{self.stride}%{self.size}"


def count(axes: Iterable[Axis]) -> int:
    """How many coordinates the axes span together."""
    return math.prod([axis.size for axis in axes])


def clash(axis: Axis, others: Iterable[Axis]) -> bool:
    return any(axis.clashes(other) for other in others)


def first_clash(axes: Sequence[Axis]) -> Axis | None:
    """An axis that clashes with an earlier one, if there is any."""
    if len({axis.name for axis in axes}) == len(axes):
        return None
    return next((axis for i, axis in enumerate(axes) if clash(axis, axes[:i])), None)


def joined(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes, with neighbouring digits of one mesh axis merged again."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].name == axis.name and result[-1].stride == axis.stride * axis.size and axis.size > 1:
            result[-1] = axis._replace(size=result[-1].size * axis.size)
        else:
            result.append(axis)
    return tuple(result)


def names(axes: Iterable[Axis]) -> tuple[str, ...]:
    """The mesh axes that these axes belong to, each once."""
    return tuple(dict.fromkeys(axis.name for axis in axes))
