"""What a backward pass that is under way has been planned to do, for its nodes to look up."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hyper_parallel.base import Array, InheritedVar
from hyper_parallel.tensor.gradients.roles import Axes, Mark, Product
from hyper_parallel.tensor.spec import TensorSpec

Owner = Any
"""What stands for a distributed tensor in its framework's code. It is hashable."""


class Leaf(NamedTuple):
    """One hosted shard of a tensor whose gradient a pass is asked for."""

    owner: Owner
    shard: Array
    spec: TensorSpec
    serial: int  # orders the tensors alike on all ranks
    equal: Axes | None = None  # if it holds terms from earlier passes, the axes along which those are equal


class Receiver(NamedTuple):
    """What takes the gradients of leaves while a pass goes on."""

    start_sums: Callable[[list[Owner]], None]  # of these owners, whose local gradients are complete
    receive: Callable[[Leaf, Array], None]  # a local gradient that comes past autograd


@dataclass
class Bucket:
    owners: list[Owner] = field(default_factory=list)
    awaited: set[int] = field(default_factory=set)  # the ids of the shards whose gradients have not come yet


class Schedule:
    """It is the same on all ranks. An empty one sums late and overlaps nothing, which is right for any graph."""

    def __init__(self, chosen: dict[Hashable, Axes] | None = None) -> None:
        self._chosen = chosen or {}
        self.overlapping: set[Mark] = set()  # the nodes whose collectives travel while postponed work is done
        self._receiver: Receiver | None = None
        self._buckets: deque[Bucket] = deque()
        self._bucket_of: dict[int, Bucket] = {}
        self._weights: dict[Product, Leaf] = {}
        self._late: set[int] = set()  # the ids of those weights' shards
        self._postponed: deque[tuple[Leaf, Callable[[], Array]]] = deque()
        self._holds_buckets = False

    def overlap(
        self, receiver: Receiver, buckets: Sequence[Bucket], weights: dict[Product, Leaf], overlapping: set[Mark]
    ) -> None:
        self._receiver, self._buckets, self._weights, self.overlapping = receiver, deque(buckets), weights, overlapping
        self._bucket_of = {shard: bucket for bucket in buckets for shard in bucket.awaited}
        self._late = {id(leaf.shard) for leaf in weights.values()}

    def axes(self, key: Hashable) -> Axes:
        """What `placed_sums` chose for a mark, or for the owner of a leaf."""
        return self._chosen.get(key, ())

    def awaits(self, shard: Array) -> bool:
        """Whether a bucket waits for autograd to deliver this leaf's gradient."""
        return id(shard) in self._bucket_of and id(shard) not in self._late

    def arrive(self, shard: Array) -> None:
        """Say that a leaf has all of its local gradient."""
        bucket = self._bucket_of.get(id(shard))
        if bucket is not None:
            bucket.awaited.discard(id(shard))
            self._start_buckets()

    def postpone(self, product: Product, weight_gradient: Callable[[], Array]) -> bool:
        """Take on computing the gradient of a product's weight, if that can hide the next collective."""
        if product in self._weights:
            self._postponed.append((self._weights[product], weight_gradient))
            self._holds_buckets = True  # or they would get ahead of that collective, for which the pass waits
        return product in self._weights

    def catch_up(self) -> bool:
        """Do what was postponed, and say if there was any."""
        had_work = bool(self._postponed)
        while self._postponed and self._receiver:
            leaf, weight_gradient = self._postponed.popleft()
            self._receiver.receive(leaf, weight_gradient())
        return had_work

    def release_buckets(self) -> None:
        self._holds_buckets = False
        self._start_buckets()

    def _start_buckets(self) -> None:
        while self._buckets and not self._buckets[0].awaited and not self._holds_buckets and self._receiver:
            self._receiver.start_sums(self._buckets.popleft().owners)


UNPLANNED = Schedule()

current_schedule = InheritedVar("current_schedule", default=UNPLANNED)
"""That of the innermost pass."""
