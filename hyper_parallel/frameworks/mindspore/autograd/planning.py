"""Plans one of MindSpore's backward passes from its graph, and takes the gradients that are summed as it goes on."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from hyper_parallel.base import Array
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.primitives import is_crossing
from hyper_parallel.frameworks.mindspore.private import GraphNode
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK as xp
from hyper_parallel.tensor import DTensor, Operand, TensorSpec
from hyper_parallel.tensor.gradients.buckets import Item, Travelling, spared
from hyper_parallel.tensor.gradients.graphs import Graph, Kind, Meaning
from hyper_parallel.tensor.gradients.planning import planned
from hyper_parallel.tensor.gradients.roles import even_along_replicas
from hyper_parallel.tensor.gradients.schedule import UNPLANNED, Leaf, Receiver, current_schedule

_USERS_CODE = re.compile("Hook|Custom|Recompute|Jit|Graph|Dynamic")
_UNREPEATABLE_ON_DEVICE = re.compile(
    "Index|Gather|Scatter|Embedding|Repeat|Conv|Attention|RNN|LSTM|GRU|Pool|Upsample|Resize|Pad|Grid|CTC|Cum|CopySlice"
)


class Pass:
    """The tensors that are asked for are known by their positions in `specs`, where a plain one has None."""

    def __init__(self, specs: Sequence[TensorSpec | None]) -> None:
        self._specs, self._schedule = specs, UNPLANNED
        self._shards: Sequence[Sequence[Array]] = ()
        self._early: dict[int, Array] = {}  # the local gradients that are known before the pass ends, by shards' ids
        self.travelling: Travelling[int] = Travelling()

    @contextlib.contextmanager
    def running(
        self, outputs: Sequence[Operand], shards: Sequence[Sequence[Array]], is_deferred: bool
    ) -> Iterator[None]:
        """Enter this once the forward pass has made `outputs` from the tensors' `shards`."""
        self._shards = shards
        meshes, receiver = [x.device_mesh for x in outputs if isinstance(x, DTensor)], Receiver(self._start, self._take)
        try:
            self._schedule = planned(self._graph(outputs), receiver, is_deferred, meshes)
        except private.UnreadableGraph:
            self._schedule = planned(None, None, is_deferred, meshes)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(current_schedule.reset, current_schedule.set(self._schedule))
            for shard in (shard for each in shards for shard in each if self._schedule.awaits(shard)):
                cleanup.callback(shard.register_hook(functools.partial(self._arrive, shard)).remove)
            yield
            self._schedule.catch_up()

    def _graph(self, outputs: Sequence[Operand]) -> Graph:
        roots = [
            (node, even_along_replicas(x.layout) if isinstance(x, DTensor) else None)
            for x in outputs
            for node, _ in private.edges_of(x.shards if isinstance(x, DTensor) else [x])
        ]
        asked = [
            (node, position, shard)
            for position, shards in enumerate(self._shards)
            for shard in shards
            for node, _ in private.edges_of([shard])
        ]
        times = Counter(node for node, _, _ in asked)
        leaves = {
            node: Leaf(position, shard, spec, position)
            for node, position, shard in asked
            if (spec := self._specs[position]) and times[node] == 1 and node.leaf_name is not None
        }
        on_host = private.current_device() == "CPU"
        return Graph(roots, times, lambda node: leaves.get(node) or _meaning(node, on_host), GraphNode.age)

    def _arrive(self, shard: Array, grad: Array | None) -> None:
        if grad is not None:
            self._early[id(shard)] = grad
            self._schedule.arrive(shard)

    def _take(self, leaf: Leaf, grad: Array) -> None:
        self._early[id(leaf.shard)] = grad
        self._schedule.arrive(leaf.shard)

    def _start(self, positions: list[int]) -> None:
        self.travelling.start(xp, {position: self.item(position, None) for position in positions})

    def item(self, position: int, found: Sequence[Array] | None) -> Item:
        """What remains to be reduced of a tensor's local gradients, of which autograd has `found` these."""
        spec, shards = self._specs[position], self._shards[position] if self._shards else ()
        assert spec is not None
        grads = [self._early.pop(id(shard), found and found[i]) for i, shard in enumerate(shards)] or list(found or ())
        return spared((grads, spec.layout), self._schedule.axes(position))


def _meaning(node: GraphNode, on_host: bool) -> Meaning:
    if node.label is not None:
        return node.label
    if is_crossing(node) or node.is_users or (node.leaf_name is None and _USERS_CODE.search(node.name)):
        return Kind.OPAQUE
    is_unrepeatable = not on_host and (node.backward is not None or _UNREPEATABLE_ON_DEVICE.search(node.name))
    return Kind.UNREPEATABLE if is_unrepeatable else Kind.KERNEL
