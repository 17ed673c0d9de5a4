"""The parts of a training step that the search for a plan writes for the user."""

from collections.abc import Callable, Sequence

from mindspore import Parameter, Tensor, nn

from hyper_parallel.base.dry import keeps_values
from hyper_parallel.frameworks.mindspore.autograd.gradients import value_and_grad
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK

Gradients = tuple[Tensor, ...]


def hollow_like(x: Tensor) -> Tensor:
    """In a dry run, a tensor without memory that can stand for `x`. A small buffer keeps its values."""
    if isinstance(x, Parameter):
        return Parameter(FRAMEWORK.empty(x.shape, x), x.name, x.requires_grad)
    is_kept = not (x.has_init or x.is_meta) and keeps_values(x.size, FRAMEWORK.dtype(x).kind)
    return FRAMEWORK.clone(x) if is_kept else FRAMEWORK.empty(x.shape, x)


def adamw(parameters: Sequence[Parameter]) -> nn.Optimizer:
    return nn.AdamWeightDecay(list(parameters))


def differentiate(loss_fn: Callable[[], Tensor], parameters: Sequence[Parameter]) -> tuple[Tensor, Gradients]:
    loss, gradients = value_and_grad(loss_fn, list(parameters), None, False)()
    return loss, tuple(gradients)


with_gradients_on = differentiate


def update(optimizer: nn.Optimizer, gradients: Gradients) -> None:
    optimizer(gradients)
