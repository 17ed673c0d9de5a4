"""A small model, on which `hyper-parallel calibrate` measures the host's time."""

from mindspore import Tensor, nn

from hyper_parallel.frameworks.mindspore.autograd.gradients import value_and_grad


def small_model(width: int, layers: int, activations: int) -> nn.Cell:
    def block() -> nn.Cell:
        between = [nn.ReLU() for _ in range(activations)]
        return nn.SequentialCell(nn.LayerNorm((width,)), nn.Dense(width, width), *between, nn.Dense(width, width))

    return nn.SequentialCell([block() for _ in range(layers)])


def gradient(model: nn.Cell, x: Tensor) -> Tensor:
    """Run a forward and a backward pass, and return the first parameter's gradient."""
    return value_and_grad(lambda: model(x).sum(), model.trainable_params(), None, False)()[1][0]
