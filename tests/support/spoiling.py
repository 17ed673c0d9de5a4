"""The simulator that all tests use. It holds a started operation to the rules that real engines do not check.

Until the wait, the result's buffers hold garbage. At the wait, what was sent must be as it was at the start.
"""

import numpy as np

from hyper_parallel.transport.handle import Handle
from hyper_parallel.transport.simulated import SimulatedTransport


class Spoiler:
    def __init__(self):
        self.started = []  # every collective that was started
        self.unfinished = {}  # those not waited for yet, by their place in `started`
        self.most_unfinished = 0
        self.skips = lambda collective: False  # for whose wait to remove, on purpose

    def install(self, patch):
        patch.setattr(SimulatedTransport, "start", lambda *arguments: self._start(*arguments))
        return self

    def _start(self, transport, collective, xp, posts):
        if any(xp.accelerator(post.buffer) or not xp.has_values(post.buffer) for post in posts):
            return Handle(lambda: transport.run(collective, xp, posts))  # a look at the values would be a host's wait
        number, sent = len(self.started), [_bits(xp, post.buffer) for post in posts]
        self.started.append(collective)
        self.unfinished[number] = collective
        self.most_unfinished = max(self.most_unfinished, len(self.unfinished))

        def finish():
            del self.unfinished[number]
            assert [_bits(xp, post.buffer) for post in posts] == sent, f"written before its wait: {collective}"
            results = transport.run(collective, xp, posts)
            return [_spoiled(xp, result) for result in results] if self.skips(collective) else results

        return Handle(finish)


def _bits(xp, buffer):
    return np.ascontiguousarray(xp.to_numpy(buffer)).tobytes()


def _spoiled(xp, buffer):
    return xp.full(buffer.shape, np.nan if xp.dtype(buffer).is_inexact else 101, buffer)
