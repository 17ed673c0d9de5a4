"""Which rank the running code speaks for."""

from collections.abc import Callable

from hyper_parallel.base import InheritedVar

acting_rank: InheritedVar[int | None] = InheritedVar("acting_rank", default=None)
"""The hosted rank whose `preprocess` or kernel is running, and None outside an op."""

_process_rank_source: list[Callable[[], int | None]] = []


def set_process_rank_source(source: Callable[[], int | None]) -> None:
    """Let the transport layer say which rank this process is (None when it simulates them all)."""
    _process_rank_source[:] = [source]


def current_rank() -> int | None:
    """The acting rank inside an op, else this process's rank, and None in a simulation."""
    rank = acting_rank.get()
    return _process_rank_source[0]() if rank is None else rank


class acting_as:
    """A context in which `to_local()` and `get_local_rank()` mean `rank`."""

    __slots__ = ("_rank", "_token")

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def __enter__(self) -> None:
        self._token = acting_rank.set(self._rank)

    def __exit__(self, *_: object) -> None:
        acting_rank.reset(self._token)
