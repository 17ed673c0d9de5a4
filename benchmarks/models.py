"""A plain decoder in Llama's or GPT-2's style, and the three ways in which the benchmarks split it over ranks."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleOutput, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from benchmarks.harness import RANKS

HEAD = 64
COLUMNS, ROWS = ("q", "k", "v", "up", "gate"), ("o", "down")


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, llama: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = ((nn.RMSNorm if llama else nn.LayerNorm)(width) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False) if llama else None

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor] | None, cache: list[Tensor] | None) -> Tensor:
        (batch, length, _), y = x.shape, self.norm1(x)
        q, k, v = (layer(y).view(batch, length, -1, HEAD).transpose(1, 2) for layer in (self.q, self.k, self.v))
        if angles is not None:
            q, k = rotated(q, *angles), rotated(k, *angles)
        if cache is not None:
            k, v = cache[:] = [torch.cat(pair, 2) for pair in zip(cache, (k, v))] or (k, v)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=length > 1)
        x = x + self.o(y.transpose(1, 2).reshape(batch, length, -1))
        y = self.norm2(x)
        return x + self.down(F.gelu(self.up(y)) if self.gate is None else F.silu(self.gate(y)) * self.up(y))


class Decoder(nn.Module):
    """Only the blocks are split. The embedding and the head stay whole for every contestant."""

    def __init__(self, layers: int, width: int, hidden: int, vocabulary: int, llama: bool) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocabulary, width), (nn.RMSNorm if llama else nn.LayerNorm)(width)
        self.positions = None if llama else nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(Block(width, hidden, llama) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if not llama:
            self.embed.weight = self.head.weight
        angles = torch.outer(torch.arange(1024.0), 1e4 ** -torch.linspace(0, 1, HEAD // 2)).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, ids: Tensor, start: int = 0, caches: list[list[Tensor]] | None = None) -> Tensor:
        x, span = self.embed(ids), slice(start, start + ids.shape[1])
        angles = (self.cos[span], self.sin[span]) if self.positions is None else None
        if self.positions is not None:
            x = x + self.positions.weight[span]
        for i, block in enumerate(self.blocks):
            x = block(x, angles, None if caches is None else caches[i])
        return self.head(self.norm(x))


def with_ours(model: Decoder, mesh: hp.DeviceMesh) -> Decoder:
    plan = {f"blocks.*.{name}": hp.ColumnParallel("tp") for name in COLUMNS if getattr(model.blocks[0], name)}
    return hp.shard_module(
        copy.deepcopy(model), mesh, plan | {f"blocks.*.{name}": hp.RowParallel("tp") for name in ROWS}
    )


def with_dtensor(model: Decoder, mesh: Any) -> Decoder:
    """As PyTorch's tutorial has it: DTensors inside the linear layers, and plain tensors between them.

    Each norm's output becomes a DTensor once, so that the layers which read it share one all-reduce in backward.
    """
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in COLUMNS if getattr(model.blocks[0], name)}
    shared = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Replicate(), use_local_output=False)
    plan |= {f"blocks.*.{name}": shared for name in ("norm1", "norm2")}
    return parallelize_module(
        copy.deepcopy(model), mesh, plan | {f"blocks.*.{name}": RowwiseParallel() for name in ROWS}
    )


class _Summed(torch.autograd.Function):
    """Sums over the ranks in one pass, and does nothing in the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, all_reduce: Callable[[Tensor], Any], in_forward: bool) -> Tensor:
        ctx.all_reduce = None if in_forward else all_reduce
        if in_forward:
            ctx.mark_dirty(x)
            all_reduce(x.detach())
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.all_reduce is not None:
            ctx.all_reduce(grad)
        return grad, None, None


def by_hand(model: Decoder, all_reduce: Callable[[Tensor], Any]) -> Decoder:
    """Megatron's scheme on plain tensors: two all-reduces in place for each block, in each pass."""
    model = copy.deepcopy(model)
    for block in model.blocks:
        for name, layer in block.named_children():
            if name in COLUMNS + ROWS:
                layer.weight = nn.Parameter(layer.weight.chunk(RANKS, int(name in ROWS))[dist.get_rank()].clone())
            if name not in COLUMNS:
                layer.register_forward_hook(lambda _, __, y, sums=name in ROWS: _Summed.apply(y, all_reduce, sums))
    return model
