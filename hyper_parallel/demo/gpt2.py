"""GPT-2 for one device, in plain MindSpore. Nothing here knows that it may be sharded."""

import math
from pathlib import Path

import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from hyper_parallel.demo.files import Config
from hyper_parallel.training.checkpoint import load

Memory = tuple[Tensor, Tensor]
"""The keys and values of the tokens that one block has seen."""


class Projection(nn.Cell):
    """A linear layer whose weight is (inputs, outputs), as in GPT-2's checkpoints."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = Parameter(initializer("zeros", (inputs, outputs)))
        self.bias = Parameter(initializer("zeros", (outputs,)))

    def construct(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Attention(nn.Cell):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.head_width = config.heads, config.head_width
        self.c_attn = Projection(config.width, 3 * config.width)
        self.c_proj = Projection(config.width, config.width)
        self.dropout = nn.Dropout(p=config.attention_dropout)

    def construct(self, x: Tensor, future: Tensor, past: Memory | None) -> tuple[Tensor, Memory]:
        batch, length, width = x.shape
        query, key, value = (
            part.reshape(batch, length, self.heads, self.head_width).permute(0, 2, 1, 3)
            for part in ops.split(self.c_attn(x), width, axis=2)
        )
        if past is not None:
            key, value = ops.cat([past[0], key], 2), ops.cat([past[1], value], 2)
        scores = query @ key.permute(0, 1, 3, 2) / math.sqrt(self.head_width)
        mixed = self.dropout(ops.softmax(scores + future, -1)) @ value
        return self.c_proj(mixed.permute(0, 2, 1, 3).reshape(batch, length, width)), (key, value)


class Mlp(nn.Cell):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = Projection(config.width, config.inner_width)
        self.c_proj = Projection(config.inner_width, config.width)

    def construct(self, x: Tensor) -> Tensor:
        return self.c_proj(ops.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Cell):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm((config.width,), epsilon=config.epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm((config.width,), epsilon=config.epsilon)
        self.mlp = Mlp(config)
        self.dropout = nn.Dropout(p=config.residual_dropout)

    def construct(self, x: Tensor, future: Tensor, past: Memory | None) -> tuple[Tensor, Memory]:
        attended, memory = self.attn(self.ln_1(x), future, past)
        x = x + self.dropout(attended)
        return x + self.dropout(self.mlp(self.ln_2(x))), memory


class GPT2(nn.Cell):
    """Maps token ids of shape (batch, length) to logits. The output layer is the token embedding, transposed."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocabulary, config.width, embedding_table="zeros")
        self.wpe = nn.Embedding(config.positions, config.width, embedding_table="zeros")
        self.dropout = nn.Dropout(p=config.embedding_dropout)
        self.h = nn.CellList([Block(config) for _ in range(config.layers)])
        self.ln_f = nn.LayerNorm((config.width,), epsilon=config.epsilon)
        self.unembed = ops.MatMul(transpose_b=True)  # on CPU, `ops.dense` takes a hundred times as long

    def construct(self, ids: Tensor, past: list[Memory] | None = None) -> tuple[Tensor, list[Memory]]:
        """The logits, and what to pass as `past` with the tokens that follow."""
        (batch, length), seen = ids.shape, past[0][0].shape[2] if past else 0
        future = Tensor(np.triu(np.full((length, seen + length), -np.inf, np.float32), seen + 1))
        x = self.dropout(self.wte(ids) + self.wpe(Tensor(np.arange(seen, seen + length))))
        memories = []
        for number, block in enumerate(self.h):
            x, memory = block(x, future, past[number] if past else None)
            memories.append(memory)
        logits = self.unembed(self.ln_f(x).reshape(batch * length, -1), self.wte.embedding_table)
        return logits.reshape(batch, length, -1), memories

    def loss(self, ids: Tensor) -> Tensor:
        """The mean cross-entropy of each token, given those before it."""
        logits, _ = self(ids[:, :-1])
        return ops.cross_entropy(logits.reshape(-1, logits.shape[2]), ids[:, 1:].reshape(-1).int())

    def generate(self, ids: Tensor, count: int) -> list[list[int]]:
        """For each row, the `count` tokens that follow it, chosen greedily."""
        steps, past = [], None
        for _ in range(count):
            logits, past = self(ids, past)
            ids = ops.argmax(logits[:, -1:], 2)
            steps.append(ids.tolist())
        return [[step[row][0] for step in steps] for row in range(len(ids))]


def load_weights(model: GPT2, folder: Path) -> GPT2:
    """Fill `model` with what transformers saved in `folder`. A rank reads only the slices that it holds."""
    state = {checkpoint_name(name): parameter for name, parameter in model.parameters_and_names()}
    unused = ["*.attn.bias", "*.attn.masked_bias", "lm_head.weight"]  # causal masks, and the embedding again
    load(state, folder, rename=lambda name: name.removeprefix("transformer."), allow_unread=unused)
    return model


def checkpoint_name(name: str) -> str:
    """What transformers calls the parameter `name`."""
    layer, _, part = name.rpartition(".")
    return f"{layer}.{'bias' if part in ('bias', 'beta') else 'weight'}"
