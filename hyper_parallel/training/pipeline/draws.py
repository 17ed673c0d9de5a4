"""The random numbers of a step: those of a loop over the micro-batches, whichever stage's turn it is.

Each stage sees every draw of a micro-batch, also those of the ops that it only infers. So it is enough to give each
stage its own copy of the global generators.
"""

import contextlib
import json
import zlib
from collections.abc import Collection, Iterator

from hyper_parallel.base import Framework
from hyper_parallel.base.generators import set_states, states_of
from hyper_parallel.base.tree import Json, JsonObject
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.ops.creation.random import global_rngs
from hyper_parallel.tensor import Why
from hyper_parallel.tensor.communicate import share_checksums

_WHY = Why("pipeline_step", "ranks agree on their random numbers")
_MOST_GENERATORS = 4  # those of Python, NumPy and the framework, and of a device that only some ranks may have used


class Draws:
    """The global generators during one step. One that differs between ranks is made the same for that long."""

    def __init__(self, xp: Framework, mesh: DeviceMesh, hosted_stages: int) -> None:
        self._takes_turns = hosted_stages > 1  # else the generators simply go on, which saves 1% of a step
        self._rngs = global_rngs([xp.name])
        self._own = states_of(self._rngs)
        seeds = [*map(_seed, self._own.values()), *[0] * _MOST_GENERATORS][:_MOST_GENERATORS]
        columns = dict(zip(self._own, zip(*share_checksums(tuple(sorted(mesh.rank_list)), seeds, _WHY))))
        self._private = [name for name, column in columns.items() if len(set(column)) > 1]
        for name in self._private:
            self._rngs[name].seed(columns[name][0])
        self._first = self._latest = states_of(self._rngs)
        self._by_stage: dict[int, JsonObject] = {}
        self._at_read: JsonObject | None = None
        self._drawn: set[str] = set()

    @contextlib.contextmanager
    def forward_pass(self, stage: int) -> Iterator[None]:
        """The block around that stage's next micro-batch."""
        start, self._at_read = self._by_stage.get(stage, self._first), None
        if self._takes_turns:
            set_states(self._rngs, start)
        yield
        if not self._takes_turns and self._at_read is None:
            return
        end = states_of(self._rngs)
        self._drawn.update(name for name in end if end[name] != start[name])
        if self._at_read is not None:
            for name, state in self._at_read.items():
                self._rngs[name].seed(_seed(state))
            end = states_of(self._rngs)
        self._by_stage[stage] = self._latest = end

    def note_read(self) -> None:
        """Earlier stages stop where a value is read, so the next micro-batch is seeded by the last state all saw."""
        if self._at_read is None:
            self._at_read = states_of(self._rngs)

    def drawn(self) -> list[str]:
        """The generators that this process has seen advance, once all its passes are over."""
        if not self._takes_turns:
            before, self._latest = self._latest, states_of(self._rngs)
            self._drawn.update(name for name in before if self._latest[name] != before[name])
        return sorted(self._drawn)

    def finish(self, drawn: Collection[str]) -> None:
        """Advance the generators that any process has `drawn` from, and put the others back."""
        set_states(self._rngs, {name: (self._latest if name in drawn else self._own)[name] for name in self._own})
        for name in filter(drawn.__contains__, self._private):
            self._rngs[name].seed(_seed(self._own[name]))


def _seed(state: Json) -> int:
    return zlib.crc32((state if isinstance(state, str) else json.dumps(state)).encode()) >> 1  # which fits int32
