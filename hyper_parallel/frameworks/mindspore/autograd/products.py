"""A product with a weight whose two gradients are computed apart, so that one can travel while the other is."""

import math

from mindspore import Parameter, Tensor, ops

from hyper_parallel.base import Kernel, Layer
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.tensor.gradients.roles import Product
from hyper_parallel.tensor.gradients.schedule import current_schedule

_TRANSPOSING_FIRST = ops.MatMul(transpose_a=True)
_BY_WEIGHT = {True: ops.MatMul(), False: ops.MatMul(transpose_b=True)}  # by whether the forward transposes it


def with_gradients_apart(kernel: Kernel, layer: Layer) -> Kernel:
    def run(*args: Tensor) -> Tensor:
        x, weight, bias = layer.operands(args)
        if not (isinstance(weight, Parameter) and private.is_tracked(weight) and private.is_tracked(x) and x.size):
            return kernel(*args)
        label, has_bias = Product(), bias is not None

        def backward(grads: list[Tensor], saved: list[Tensor]) -> list[Tensor | None]:
            [grad], (x, weight) = grads, saved
            count = math.prod(x.shape[:-1])
            rows = ops.reshape(grad, (count, grad.shape[-1]))

            def weight_gradient() -> Tensor:
                inputs = ops.reshape(x, (count, x.shape[-1]))
                return _TRANSPOSING_FIRST(rows, inputs) if layer.is_transposed else _TRANSPOSING_FIRST(inputs, rows)

            x_gradient = ops.reshape(_BY_WEIGHT[layer.is_transposed](rows, weight), x.shape)
            is_postponed = current_schedule.get().postpone(label, weight_gradient)
            return [x_gradient, None if is_postponed else weight_gradient(), *([rows.sum(0)] if has_bias else [])]

        inputs = [x, weight, bias] if has_bias else [x, weight]
        [result] = private.saving_node(lambda given: ([_unviewed(kernel(*args))], given[:2]), backward, inputs)
        private.label_node(result, label)
        return result

    return run


def _unviewed(x: Tensor) -> Tensor:
    """A view that a custom function returns cannot be written."""
    return host.without_view(x) if host.on_host(x) else x.clone()
