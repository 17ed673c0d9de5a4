"""A product with a weight whose two gradients are computed apart, so that one can travel while the other is."""

import math

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from hyper_parallel.base import Kernel, Layer
from hyper_parallel.frameworks.torch import private
from hyper_parallel.tensor.gradients.roles import Product
from hyper_parallel.tensor.gradients.schedule import current_schedule


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        ctx.label, ctx.is_transposed = Product(), is_transposed
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return torch.nn.functional.linear(x, weight if is_transposed else weight.T, bias).detach()  # it may be a view

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """Under autocast the gradient has the type to compute in. Autograd sums the bias's gradient to its shape."""
        if grad is None:
            return None, None, None, None
        (x, weight), is_transposed = ctx.saved_tensors, ctx.is_transposed
        count = math.prod(x.shape[:-1])
        rows = grad.reshape(count, grad.shape[-1])

        def weight_gradient() -> Tensor:
            inputs = x.reshape(count, x.shape[-1]).to(rows.dtype)
            return (rows.T @ inputs if is_transposed else inputs.T @ rows).to(weight.dtype)

        x_gradient = (rows @ (weight if is_transposed else weight.T).to(rows.dtype)).view(x.shape)
        is_postponed = current_schedule.get().postpone(ctx.label, weight_gradient)
        return x_gradient, None if is_postponed else weight_gradient(), grad if ctx.needs_input_grad[2] else None, None


_product = private.direct_apply(_Product)


def with_gradients_apart(kernel: Kernel, layer: Layer) -> Kernel:
    def run(*args: Tensor) -> Tensor:
        x, weight, bias = layer.operands(args)
        is_trained = x.requires_grad and weight.requires_grad and weight.is_leaf and torch.is_grad_enabled()
        if not is_trained or private.is_transforming() or private.is_in_forward_mode():
            return kernel(*args)
        return _product(x, weight, bias, layer.is_transposed)

    return run
