"""The passes of a pipeline's step in PyTorch, whose gradients go to `.grad`."""

import contextlib
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from hyper_parallel.base.passes import Parameter, Passes
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import accumulators
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK
from hyper_parallel.tensor import hosted


class TorchPasses(Passes):
    xp = FRAMEWORK

    def __init__(self) -> None:
        super().__init__()
        self.anchor = self.leaf(torch.empty(0))

    def watch(self, parameters: Sequence[Parameter]) -> None:
        super().watch(parameters if torch.is_grad_enabled() else ())

    def leaf(self, x: Tensor) -> Tensor:
        leaf = x.detach().requires_grad_()
        leaf._accumulator = None  # it is none of the user's plain leaves
        self.leaves[id(leaf)] = leaf
        return leaf

    def detached(self, x: Tensor) -> Tensor:
        return x.detach()

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        return accumulators.deferred_reduction()

    def backward(self, roots: list[Tensor], seeds: list[Tensor]) -> None:
        if roots:
            torch.autograd.backward(roots, seeds)

    def add(self, leaf: Tensor, grad: Tensor) -> None:
        torch.autograd.backward(leaf, grad)

    def take(self, leaf: Tensor) -> Tensor:
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    def can_put_off(self, x: Tensor, weight: Tensor) -> bool:
        """Not under activation checkpointing or offloading, which are there so that `x` is not kept."""
        return super().can_put_off(x, weight) and private.saving_hooks() is None

    def add_product(self, leaf: Tensor, a: Tensor, b: Tensor) -> None:
        grad = leaf.grad
        if grad is not None and not grad.is_sparse and a.dtype == b.dtype == grad.dtype:
            grad.addmm_(a.T, b)
            if (accumulator := vars(leaf).get("_accumulator")) is not None:
                accumulator.note()
        else:
            super().add_product(leaf, a, b)

    def unused(self) -> list[int]:
        return [i for i, each in enumerate(self.parameters) if hosted(each.device_mesh) and not _has_gradient(each)]

    def finish(self, unused: Collection[int]) -> None:
        """Ranks must agree on which parameters have gradients, so those of other stages get placeholders."""
        elsewhere = [each for i, each in enumerate(self.parameters) if i not in unused and not hosted(each.device_mesh)]
        shards = [each.shards[0] for each in elsewhere if not _has_gradient(each)]
        with self.accumulating():
            self.backward(shards, list(map(torch.empty_like, shards)))
        accumulators.end_pass()


def _has_gradient(parameter: Parameter) -> bool:
    return accumulators.accumulator_of(parameter).grad is not None or parameter.shards[0].grad is not None


def begin(wanted: Sequence[Parameter] | None) -> TorchPasses:
    if wanted is not None:
        raise TypeError("params= of hp.pipeline_step is for MindSpore. In PyTorch, leave it out and read each .grad.")
    return TorchPasses()
