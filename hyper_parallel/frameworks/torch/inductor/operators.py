"""The operators that stand in a graph for what the compiler must neither look into, nor drop, nor reorder."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

Action = Callable[[list[Tensor]], list[Tensor]]
"""A collective, from the hosted ranks' flat buffers to new ones, or else a look at some tensors."""

current_actions: ContextVar[Sequence[Action]] = ContextVar("current_actions")
"""Those of the graph that is running. It holds only their numbers, so that the compiler's cache can keep it."""


@torch.library.custom_op("hyper_parallel::communicate", mutates_args=())
def communicate(tensors: list[Tensor], number: int, lengths: list[int], token: Tensor) -> list[Tensor]:
    """The results of an action, and then the token that the next one takes, which keeps them in order."""
    return [*current_actions.get()[number](tensors), token.new_empty(1)]


@communicate.register_fake
def _(tensors: list[Tensor], number: int, lengths: list[int], token: Tensor) -> list[Tensor]:
    return [*map(tensors[0].new_empty, lengths), token.new_empty(1)]


@torch.library.custom_op("hyper_parallel::embedding_backward", mutates_args=())
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, scales: bool) -> Tensor:
    """PyTorch's own kernel. The compiler's adds in no fixed order, so that replicas would drift apart."""
    return torch.ops.aten.embedding_dense_backward(grad, indices, rows, padding, scales)


@embedding_backward.register_fake
def _(grad: Tensor, indices: Tensor, rows: int, padding: int, scales: bool) -> Tensor:
    return grad.new_empty(rows, grad.shape[-1])
