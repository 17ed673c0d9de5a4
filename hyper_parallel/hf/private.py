"""All that `hp.hf` uses of transformers, PEFT and accelerate that is not their public API."""

import copy
from collections.abc import Callable

from torch import Tensor, nn


def set_experts_implementation(experts: nn.Module, name: str) -> None:
    """For this layer alone, since other models may share its configuration."""
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = name


def gate_of(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """The function from both halves of an expert's first product to its inner features."""
    return experts._apply_gate


def post_expert_norm(experts: nn.Module, results: Tensor, chosen: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(results, chosen)
