"""The cheapest edges whose removal parts a source from some sinks."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping

Vertex = Hashable


class Network:
    """Vertices with capacities between them. Paths are searched from each sink, which is quick where they are short."""

    def __init__(self) -> None:
        self._room: defaultdict[Vertex, dict[Vertex, float]] = defaultdict(dict)  # by head, and then by tail

    def connect(self, tail: Vertex, head: Vertex, capacity: float = math.inf) -> None:
        self._room[head][tail] = capacity
        self._room[tail].setdefault(head, 0)

    def cut_off(self, source: Vertex, sinks: Mapping[Vertex, float]) -> set[Vertex]:
        """The smallest far side of a minimum cut. It costs `sinks[vertex]` to leave that vertex with the source."""
        unsatisfied = []
        for sink, demand in sinks.items():
            while demand and source in (next_on_path := self._leading_to([sink], source)):
                path = [source]
                while path[-1] != sink:
                    path.append(next_on_path[path[-1]])
                flow = min(demand, *(self._room[head][tail] for tail, head in itertools.pairwise(path)))
                for tail, head in itertools.pairwise(path):
                    self._room[head][tail] -= flow
                    self._room[tail][head] += flow
                demand -= flow
            if demand:
                unsatisfied.append(sink)
        return set(self._leading_to(unsatisfied, source))

    def _leading_to(self, ends: Iterable[Vertex], source: Vertex) -> dict[Vertex, Vertex]:
        """The vertices that can still send to `ends`, each with its next step. The search stops at `source`."""
        found = {end: end for end in ends}
        waiting = deque(found)
        while waiting and source not in found:
            head = waiting.popleft()
            for tail, room in self._room[head].items():
                if room and tail not in found:
                    found[tail] = head
                    waiting.append(tail)
        return found
