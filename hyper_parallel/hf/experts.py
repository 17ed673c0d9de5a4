"""Runs the fused experts of `transformers` through `hp.experts`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import modules_of
from hyper_parallel.hf import private
from hyper_parallel.layout import Blocked, DeviceMesh, WrittenEntry
from hyper_parallel.ops.networks.expert_layer import experts
from hyper_parallel.training.plans.styles import Entries, Setup, Style
from hyper_parallel.training.plans.wrappers import innermost

IMPLEMENTATION = "hyper_parallel"


def is_experts(module: nn.Module) -> bool:
    """Whether `module` takes its forward pass from `ALL_EXPERTS_FUNCTIONS`."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


@dataclass(frozen=True)
class RoutedExperts(Style):
    """Splits a layer's experts over `ep` and the inner features of each over `tp`, and routes tokens to them."""

    ep: str | tuple[str, ...] | None = None
    tp: str | tuple[str, ...] | None = None

    def entries(self, path: str, module: nn.Module, parameters: dict[str, Tensor], mesh: DeviceMesh) -> Entries:
        if not is_experts(module):
            raise LayoutError(f"{self} needs fused experts of transformers, but {path!r} is a {type(module).__name__}.")
        projected: WrittenEntry = self.tp
        if self.tp and module.has_gate:
            projected = Blocked(self.tp, groups=2) if module.is_concatenated else Blocked(self.tp, unit=2)
        up, order = _up_name(module), -1 if module.is_transposed else 1
        entries: Entries = {
            up: (self.ep, *(projected, None)[::order]),
            "down_proj": (self.ep, *(None, self.tp)[::order]),
        }
        if module.has_bias:
            entries |= {f"{up}_bias": (self.ep, projected), "down_proj_bias": (self.ep, None)}
        return entries

    def setups(self, path: str, mesh: DeviceMesh) -> list[Setup]:
        return [route]


def route(module: nn.Module) -> None:
    """Run a layer of fused experts through `hp.experts`."""
    for _, layer in innermost(modules_of(module), module):
        private.set_experts_implementation(layer, IMPLEMENTATION)


def _up_name(module: nn.Module) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def routed_experts(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not getattr(module, "has_post_expert_norm", False):
        return _weighted_sum(module, hidden_states, top_k_index, top_k_weights)
    # The norm comes between an expert and the sum, so each choice travels as a token of its own.
    tokens, chosen = hidden_states.repeat_interleave(top_k_index.shape[-1], 0), top_k_index.flatten()
    results = _weighted_sum(module, tokens, chosen[:, None], torch.ones_like(top_k_weights).reshape(-1, 1))
    results = private.post_expert_norm(module, results, chosen).unflatten(0, top_k_index.shape)
    return (results * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)


def _weighted_sum(module: nn.Module, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    up = _up_name(module)
    return experts(
        tokens,
        chosen,
        weights,
        getattr(module, up),
        module.down_proj,
        None if module.has_gate else module.act_fn,
        gate=private.gate_of(module) if module.has_gate else None,
        up_bias=getattr(module, f"{up}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        transposed=module.is_transposed,
        interleaved=not module.is_concatenated,
    )


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, routed_experts)
