"""The parts of a training step that the search for a plan writes for the user."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from hyper_parallel.base.dry import keeps_values


def hollow_like(x: Tensor) -> Tensor:
    """In a dry run, a tensor without memory that can stand for `x`. A small buffer keeps its values."""
    if isinstance(x, nn.Parameter):
        return nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="cpu"), x.requires_grad)
    if x.is_cpu and keeps_values(math.prod(x.shape), "f" if x.is_floating_point() else "i"):
        return x.detach().clone()
    return torch.empty(x.shape, dtype=x.dtype, device="cpu")


def adamw(parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters)


def differentiate(loss_fn: Callable[[], Tensor], parameters: Sequence[Tensor]) -> tuple[Tensor, None]:
    """The loss. Its gradients are added to the parameters' own."""
    loss = loss_fn()
    loss.backward()
    return loss.detach(), None


def with_gradients_on(loss_fn: Callable[[], Tensor], parameters: Sequence[Tensor]) -> None:
    if not torch.is_grad_enabled():
        raise RuntimeError("find_plan plans a training step, but gradients are off. Call it outside torch.no_grad().")
    loss_fn()
    if any(parameter.grad is not None for parameter in parameters):
        raise TypeError(
            "step(model) has run a backward pass, which find_plan does itself. Let it just return the loss."
        )


def update(optimizer: torch.optim.Optimizer, gradients: None) -> None:
    optimizer.step()
    optimizer.zero_grad()
