"""The tensors of a dry run. A hollow one lies on the meta device, or is a real one whose values would have changed.

All that is known about a tensor's memory is in a `Block`, which its views share. It is attached to the native tensor,
which autograd keeps when it saves one, so it dies when real memory would.
"""

from hyper_parallel.base import Array
from hyper_parallel.base.ledger import Ledger
from hyper_parallel.frameworks.mindspore import private

_BLOCK, _STRIDED = "hyper_parallel block", "hyper_parallel strided"

running: list[Ledger] = []
"""That of the dry run under way, if there is one."""


class Block:
    """The memory that a tensor holds, or would hold, which is counted for as long as this lives."""

    def __init__(self, nbytes: int, phase: str, has_values: bool, is_own: bool) -> None:
        self.ledger, self._nbytes, self._phase = running[-1], nbytes, phase
        self.has_values = has_values
        self.is_own = is_own  # made by the dry run, which may therefore write it
        self.ledger.allocate(nbytes, phase)

    def attach(self, x: Array, is_strided: bool = False) -> Array:
        """Views on the meta device are contiguous tensors of their own, since ops would not be shown real ones."""
        private.set_user_data(x, _BLOCK, self)
        private.set_user_data(x, _STRIDED, is_strided)
        return x

    def __del__(self) -> None:
        self.ledger.free(self._nbytes, self._phase)


def block_of(x: Array) -> Block | None:
    """That of a plain tensor, if the running dry run has met it."""
    block: Block | None = private.user_data(x, _BLOCK) if running else None
    return block if block is not None and block.ledger is running[-1] else None


def is_strided(x: Array) -> bool:
    """Whether `x` would not be contiguous."""
    return bool(private.user_data(x, _STRIDED))


def is_hollow(x: Array) -> bool:
    block = block_of(x)
    return block is not None and not block.has_values
