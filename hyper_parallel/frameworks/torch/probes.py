"""A small model, on which `hyper-parallel calibrate` measures the host's time."""

from torch import Tensor, nn


def small_model(width: int, layers: int, activations: int) -> nn.Module:
    def block() -> nn.Module:
        between = [nn.ReLU() for _ in range(activations)]
        return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), *between, nn.Linear(width, width))

    return nn.Sequential(*(block() for _ in range(layers)))


def gradient(model: nn.Module, x: Tensor) -> Tensor:
    """Run a forward and a backward pass, and return the first parameter's gradient."""
    model.zero_grad()
    model(x).sum().backward()
    return next(model.parameters()).grad
