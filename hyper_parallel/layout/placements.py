"""DTensor's spelling of a layout: what happens along each mesh axis."""

from dataclasses import dataclass, field

from hyper_parallel.layout.entries import Entry
from hyper_parallel.layout.reductions import canonical_reduction


class Placement:
    """What a tensor does along one mesh axis."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclass(frozen=True)
class Shard(Placement):
    """The axis splits tensor dim `dim`."""

    dim: int
    # What a dim number cannot say (bounds, the order of nested axes), so that a layout's placements rebuild it.
    _entries: tuple[tuple[int, Entry], ...] = field(default=(), compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Replicate(Placement):
    """All ranks along the axis hold the same values."""


@dataclass(frozen=True)
class Partial(Placement):
    """The value is the `reduce_op` of what the ranks along the axis hold: sum, avg, max, min, prod or "2-norm"."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        object.__setattr__(self, "reduce_op", canonical_reduction(self.reduce_op))
