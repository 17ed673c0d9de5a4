"""Muon and Adafactor, whose steps look at whole rows and columns, without gathering the model."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel.frameworks.statistics import split_like
from hyper_parallel.frameworks.torch import private
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.tensor import DTensor, Why, hosted
from hyper_parallel.tensor.moves.owners import map_on_owners

_WHY = Why("Muon", "each update is orthogonalized by one rank", asked=True)


def _muon(params: list[Tensor], grads: list[Tensor], buffers: list[Tensor], **options: Any) -> None:
    """One step for a group of parameters. The iteration sees whole matrices, and so rounds as on one device."""
    by_mesh: dict[DeviceMesh | None, list[tuple[Tensor, Tensor, Tensor]]] = collections.defaultdict(list)
    for entry in zip(params, grads, buffers):
        by_mesh[entry[0].device_mesh if _needs_owner(entry, options["nesterov"]) else None].append(entry)
    for mesh, entries in by_mesh.items():
        (private.native_muon if mesh is None else _muon_on_owners)(*map(list, zip(*entries)), **options)


def _needs_owner(entry: tuple[Tensor, Tensor, Tensor], nesterov: bool) -> bool:
    """Without Nesterov's momentum PyTorch normalizes a bfloat16 buffer in place, which only its own code repeats."""
    param, _, buffer = entry
    is_distributed = all(isinstance(each, DTensor) for each in entry) and bool(hosted(param.device_mesh))
    return is_distributed and param.ndim == 2 and param.numel() > 0 and (nesterov or buffer.dtype != torch.bfloat16)


def _muon_on_owners(params: list[Tensor], grads: list[Tensor], buffers: list[Tensor], **options: Any) -> None:
    rate, momentum, directions = options["lr"], options["momentum"], []
    rate = rate.squeeze() if isinstance(rate, Tensor) else rate
    for grad, buffer in zip(grads, buffers):
        buffer.lerp_(grad, 1 - momentum)
        directions.append((grad.lerp(buffer, momentum) if options["nesterov"] else buffer).bfloat16())

    def orthogonalized(matrix: Tensor) -> Tensor:
        return private.orthogonalize(matrix, *(options[name] for name in ("ns_coefficients", "ns_steps", "eps")))

    costs = [min(param.shape) * param.numel() for param in params]
    for place, update in map_on_owners(orthogonalized, directions, costs, _WHY):
        param = params[place]
        param.mul_(1 - rate * options["weight_decay"])
        param.add_(update, alpha=-private.muon_rate(rate, options["adjust_lr_fn"], param.shape))


_REDUCED_DIMS = {"row_var": -1, "col_var": -2, "exp_avg_sq_row": -1, "exp_avg_sq_col": -2}
"""Adafactor's statistics in PyTorch, and in `transformers` and those that follow it."""


class _SplittingState(dict[str, Any]):
    """A parameter's state during a step, which is when an optimizer first makes it."""

    def __init__(self, parameter: DTensor, state: dict[str, Any]) -> None:
        self._parameter = parameter
        for name, value in state.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in _REDUCED_DIMS and isinstance(value, Tensor):
            value = split_like(value, self._parameter, _REDUCED_DIMS[name])
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)  # a step that raised has left it in place


def _factored_parameters(optimizer: Optimizer) -> list[DTensor]:
    if not any("adafactor" in kind.__name__.lower() for kind in type(optimizer).__mro__):
        return []
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [each for each in parameters if isinstance(each, DTensor) and each.ndim > 1]


def _before_step(optimizer: Optimizer, *_: object) -> None:
    for parameter in _factored_parameters(optimizer):
        optimizer.state[parameter] = _SplittingState(parameter, optimizer.state.get(parameter, {}))


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for parameter in _factored_parameters(optimizer):
        if optimizer.state.get(parameter):
            optimizer.state[parameter] = dict(optimizer.state[parameter])
        else:
            optimizer.state.pop(parameter, None)


def intercept_matrix_optimizers() -> None:
    private.replace_muon(_muon)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
