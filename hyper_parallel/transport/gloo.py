"""Every collective as gloo's messages between pairs of ranks, on host memory.

Each message lands where it belongs in the result, so nothing is staged, no group has to be set up, and the order of
a group costs nothing. Terms are reduced by their receiver in the group's order, as the simulator reduces them.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from hyper_parallel.base import Array, DType, Framework
from hyper_parallel.transport.base import Collective, Post, even_counts, spans
from hyper_parallel.transport.gloo_threads import DeferringThreads
from hyper_parallel.transport.handle import Handle
from hyper_parallel.transport.host import Channel, Finish, HostEngine, Posted

SWAP_BYTES = 1 << 22  # up to here two ranks swap whole buffers: one round beats two that each add half as much
_SMALL_BYTES = 1 << 16  # about what a socket takes at once

_ARITHMETIC: dict[str, tuple[Any, Any]] = {
    "sum": (np.add, torch.add),
    "prod": (np.multiply, torch.mul),
    "max": (np.maximum, torch.maximum),
    "min": (np.minimum, torch.minimum),
}
_TAG = 0x6870  # keeps our messages apart from the script's own on a group that it started

Request = Any
"""Gloo's handle on a message that is under way."""


class Gloo(HostEngine):
    """Gloo's send and recv run on the calling thread and copy nothing, which none of its collectives can match."""

    def __init__(self, backend: Any, patience: timedelta) -> None:
        super().__init__()
        self._send, self._receive, self._patience = backend.send, backend.recv, patience
        self._deferring = DeferringThreads()

    def run(self, collective: Collective, xp: Framework, post: Post) -> Array:
        with self._deferring:
            return super().run(collective, xp, post)

    def start(self, collective: Collective, xp: Framework, post: Post) -> Handle[Array]:
        with self._deferring:
            return super().start(collective, xp, post)

    def exchange(self, kind: str, data: np.ndarray, post: Post) -> Posted:
        result, place = np.empty(sum(post.receive_counts), data.dtype), post.group.index(post.rank)
        sends = [data] * len(post.group) if kind in ("all_gather", "broadcast") else _cut(data, post.send_counts)
        slots = _cut(result, post.receive_counts)
        requests = self._swap(post, Channel.CALLER, sends, slots)
        slots[place][:] = sends[place]

        def finish() -> np.ndarray:
            self._wait(requests)
            return result

        return Posted(finish)

    def reduce(
        self, collective: Collective, xp: Framework, dtype: DType, data: np.ndarray, post: Post, channel: Channel
    ) -> Finish:
        """The caller posts the terms, so the link has work while the background thread adds up earlier ones."""
        reduction, members, place = collective.reduction, len(post.group), post.group.index(post.rank)
        assert reduction is not None
        is_scattered = collective.kind == "reduce_scatter"
        result = np.empty(post.send_counts[place] if is_scattered else data.size, data.dtype)
        if is_scattered:
            return self._reduce(reduction, dtype, post, _cut(data, post.send_counts), result)
        if members == 2 and data.nbytes <= SWAP_BYTES:
            return self._reduce(reduction, dtype, post, [data, data], result)
        counts = even_counts(data.size, members)
        slots = _cut(result, counts)
        reduced = self._reduce(reduction, dtype, post, _cut(data, counts), slots[place])

        def finish() -> np.ndarray:
            self._wait(self._swap(post, channel, [reduced()] * members, slots))
            return result

        return finish

    def _reduce(self, reduction: str, dtype: DType, post: Post, parts: list[np.ndarray], out: np.ndarray) -> Finish:
        """Send each member its part, and reduce this rank's into `out`, where the first term to come arrives."""
        group, place = post.group, post.group.index(post.rank)
        terms = [out, *(np.empty_like(out) for _ in group[2:])][: len(group) - 1]
        terms.insert(place, parts[place])
        requests = self._swap(post, Channel.CALLER, parts, terms)

        def finish() -> np.ndarray:
            self._wait(requests)
            total = terms[0]
            for term in terms[1:]:
                self._combine(reduction, dtype, total, term, out)
                total = out
            if total is not out:
                out[:] = total
            return out

        return finish

    def _swap(self, post: Post, channel: Channel, sends: list[np.ndarray], slots: list[np.ndarray]) -> list[Request]:
        """A peer sends once it hears of our receive, and that notice would queue behind a long message of ours, so
        that the link carried one direction at a time. Short messages are sent first, which stalls gloo's thread less.
        """
        group, place, tag = post.group, post.group.index(post.rank), _TAG + channel + 2 * post.channel
        others = range(place + 1 - len(group), place)  # from the next member on, so that all do not start on one
        calls = [(self._send, sends), (self._receive, slots)]
        if any(sends[i].nbytes > _SMALL_BYTES for i in others):
            calls.reverse()
        return [call([_bytes(parts[i])], group[i], tag) for call, parts in calls for i in others if parts[i].size]

    def _wait(self, requests: list[Request]) -> None:
        for request in requests:
            request.wait(self._patience)

    def _combine(self, reduction: str, dtype: DType, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        """Reduce two buffers into `out`, which may be one of them."""
        in_numpy, in_torch = _ARITHMETIC[reduction]
        if out.dtype.kind == dtype.kind and dtype.name != "float16":
            with np.errstate(all="ignore"):
                in_numpy(a, b, out=out)
        elif out.size:  # NumPy lacks the type, or only emulates it
            first, second, total = (_bytes(each).view(getattr(torch, dtype.name)) for each in (a, b, out))
            in_torch(first, second, out=total)


def _cut(array: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    return [array[span] for span in spans(counts)]


def _bytes(array: np.ndarray) -> Array:
    return torch.from_numpy((array if array.flags.writeable else array.copy()).view(np.uint8))
