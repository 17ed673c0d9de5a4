"""What a pipeline's step asks of a framework's autograd: many forward passes, whose backward passes come later."""

import abc
import contextlib
import importlib
from collections.abc import Collection, Sequence
from typing import Any

from hyper_parallel.base.framework import Array, Framework

Parameter = Any
"""A distributed parameter."""


class Passes(abc.ABC):
    """The passes of one step. Their local gradients add up, and are summed over replicas only by `finish`."""

    xp: Framework
    anchor: Array  # an empty leaf. A backward pass runs every node that has it as an input

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self.leaves: dict[int, Array] = {}  # the plain tensors that get gradients, by their ids

    def watch(self, parameters: Sequence[Parameter]) -> None:
        """Have these parameters get their gradients."""
        self.parameters += [parameter for parameter in parameters if parameter.requires_grad]
        self.leaves.update({id(shard): shard for parameter in self.parameters for shard in parameter.shards})

    @abc.abstractmethod
    def leaf(self, x: Array) -> Array:
        """One more of the `leaves`, with the values of `x`."""

    @abc.abstractmethod
    def detached(self, x: Array) -> Array:
        """The memory of `x` without its history."""

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        """The block around all passes."""
        return contextlib.nullcontext()

    def recording(self) -> contextlib.AbstractContextManager[object]:
        """The block around one forward pass."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def backward(self, roots: list[Array], seeds: list[Array]) -> None: ...

    @abc.abstractmethod
    def add(self, leaf: Array, grad: Array) -> None:
        """Add to the local gradient of a leaf."""

    @abc.abstractmethod
    def take(self, leaf: Array) -> Array:
        """The gradient of a `leaf` of the step's own, which is zero if no pass has reached it."""

    def can_put_off(self, x: Array, weight: Array) -> bool:
        """Whether `add_product` can give `weight` its gradient from a product with `x`."""
        is_matrix = len(weight.shape) == 2 and len(x.shape) > 1 and 0 not in (*x.shape, *weight.shape)
        return id(weight) in self.leaves and is_matrix and self.xp.needs_grad(weight) and self.xp.dtype(x).kind == "f"

    def add_product(self, leaf: Array, a: Array, b: Array) -> None:
        """Add ``a.T @ b``, computed in the narrower of their types as under mixed precision."""
        xp = self.xp
        dtype = min(xp.dtype(a), xp.dtype(b), key=lambda each: each.itemsize)
        self.add(leaf, xp.cast(xp.cast(a, dtype).T @ xp.cast(b, dtype), xp.dtype(leaf)))

    def unused(self) -> list[int]:
        """Which of the `parameters` that this process hosts have no gradient, where that differs from zero."""
        return []

    @abc.abstractmethod
    def finish(self, unused: Collection[int]) -> tuple[Parameter, ...] | None:
        """Sum the gradients, and return them if the framework keeps none. `unused` is from all processes."""


def passes_for(xp: Framework, wanted: Sequence[Parameter] | None) -> Passes:
    """`wanted` are the parameters whose gradients the user has asked to be returned."""
    passes: Passes = importlib.import_module(f"hyper_parallel.frameworks.{xp.name}.autograd.passes").begin(wanted)
    return passes
