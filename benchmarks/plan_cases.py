"""Models to find plans for, each with the plans that people would write by hand."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import nn

import hyper_parallel as hp

BANDWIDTH = {"dp": 25e9, "tp": 300e9}


@dataclass
class Case:
    model: Any
    step: Callable[[Any], Any]
    mesh: dict[str, int]
    memory: float
    inputs: Callable[[str], dict]  # the entries that split the batch over these axes
    splits: dict[str, tuple[str, dict]]  # by name, the axes of the batch and the rest of a plan
    blocks: str | None = None
    bandwidth: dict[str, float] = field(default_factory=BANDWIDTH.copy)

    def by_hand(self) -> Iterator[tuple[str, hp.FoundPlan]]:
        """Data parallel or split, with each way to shard fully, and with and without recomputation."""
        for name, (batch, entries) in {"data parallel": ("dp+tp", {}), **self.splits}.items():
            ways = [(), ("dp",)] if batch == "dp" else [(), ("tp",), ("dp", "tp")]
            for axes, recompute in itertools.product(ways, (False, True) if self.blocks else (False,)):
                plan = {**self.inputs(batch), **entries, **({f"{self.blocks}:recompute": True} if recompute else {})}
                extras = f", fully sharded over {'+'.join(axes)}" * bool(axes) + ", recomputed" * recompute
                yield name + extras, hp.FoundPlan(self.mesh, plan, axes)


def _on_meta(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind.from_config(config, dtype=torch.bfloat16).train()


def _language_model(config: Any, batch: int, mesh: dict[str, int], memory: float) -> Case:
    model = _on_meta(transformers.AutoModelForCausalLM, config)

    def step(model):
        tokens = torch.zeros(batch, 4096, dtype=torch.long)
        return model(tokens, labels=tokens, use_cache=False).loss

    megatron, sequence, whole = hp.hf.plan(model, tp="tp"), ("dp", "tp", None), ("dp", None, None)
    by_sequence = {f"model.{name}:output": sequence for name in ("embed_tokens", "*.o_proj", "*.mlp")}
    by_sequence |= {"model.*norm:output": whole}
    splits = {"Megatron": ("dp", megatron), "Megatron with split norms": ("dp", megatron | by_sequence)}
    if hasattr(config, "num_local_experts"):
        splits |= {f"experts over {ep}": ("dp+tp", hp.hf.plan(model, ep=ep)) for ep in ("tp", "dp")}

    def inputs(axes):
        return {":input": {"input_ids": (axes, None), "labels": (axes, None)}}

    digits = "[0-9]" if config.num_hidden_layers <= 10 else "*[0-9]"
    return Case(model, step, mesh, memory, inputs, splits, f"model.layers.{digits}")


def llama_config(layers: int = 32, width: int = 4096, inner: int = 14336) -> Any:
    return transformers.LlamaConfig(
        vocab_size=128256, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=width // 128, num_key_value_heads=8, max_position_embeddings=8192,
    )  # fmt: skip


def llama_8b(layers: int = 32, dp: int = 8) -> Case:
    return _language_model(llama_config(layers), 8 * dp, {"dp": dp, "tp": 8}, 80e9)


def llama_70b() -> Case:
    return _language_model(llama_config(80, 8192, 28672), 128, {"dp": 16, "tp": 8}, 80e9)


def mixtral() -> Case:
    return _language_model(transformers.MixtralConfig(), 64, {"dp": 8, "tp": 8}, 80e9)


def vision_transformer() -> Case:
    config = transformers.ViTConfig(
        hidden_size=1792, num_hidden_layers=56, num_attention_heads=16, intermediate_size=15360, patch_size=14,
        num_labels=1000,
    )  # fmt: skip
    model = _on_meta(transformers.AutoModelForImageClassification, config)

    def step(model):
        images = torch.zeros(512, 3, 224, 224, dtype=torch.bfloat16)
        return model(images, labels=torch.zeros(512, dtype=torch.long)).loss

    def inputs(axes):
        return {":input": {"pixel_values": (axes, None, None, None), "labels": (axes,)}}

    blocks = next(name for name, each in model.named_modules() if isinstance(each, nn.ModuleList))
    splits = {"Megatron": ("dp", hp.hf.plan(model, tp="tp"))}
    return Case(model, step, {"dp": 4, "tp": 8}, 32e9, inputs, splits, f"{blocks}.*[0-9]")


class Recommender(nn.Module):
    def __init__(self, rows: list[int], width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, width) for count in rows)
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, width))
        self.top = nn.Sequential(
            nn.Linear((len(rows) + 1) * width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1)
        )

    def forward(self, dense, ids):
        features = [self.bottom(dense), *(table(ids[:, i]) for i, table in enumerate(self.tables))]
        return self.top(torch.cat(features, 1))


def recommender() -> Case:
    rows, batch = [40_000_000, 30_000_000, 10_000_000, 3_000_000, 400_000, 20_000, 1_000, 100], 65536
    with torch.device("meta"):
        model = Recommender(rows, 128)

    def step(model):
        logits = model(torch.zeros(batch, 13), torch.zeros(batch, len(rows), dtype=torch.long))
        return nn.functional.binary_cross_entropy_with_logits(logits, torch.zeros(batch, 1))

    splits = {
        "tables by rows": ("dp+tp", {"tables.*.weight": ("dp+tp", None)}),
        "large tables by rows": ("dp+tp", {"tables.[0-4].weight": ("dp+tp", None)}),
        "tables by columns": ("dp+tp", {"tables.*.weight": (None, "dp+tp"), "tables.*:output": ("dp+tp", None)}),
    }
    return Case(model, step, {"dp": 2, "tp": 8}, 40e9, lambda axes: {":input": [(axes, None)] * 2}, splits)


def mindspore_transformer() -> Case:
    import mindspore as ms
    from mindspore.nn.utils import no_init_parameters

    from hyper_parallel.demo import files, gpt2

    config = files.Config(50257, 2048, layers=32, heads=32, width=4096, inner_width=16384, epsilon=1e-5)
    with no_init_parameters():
        model = gpt2.GPT2(config)

    def step(model):
        return model.loss(ms.mint.zeros((32, config.positions + 1), dtype=ms.int32))

    def inputs(axes):
        return {":input": (axes, None)}

    heads = hp.Blocked("tp", groups=3, unit=config.head_width)
    megatron = {"wte.embedding_table": ("tp", None), "*.c_proj.weight": ("tp", None)}
    megatron |= {"*.c_attn.weight": (None, heads), "*.c_attn.bias": (heads,)}
    megatron |= {"*.c_fc.weight": (None, "tp"), "*.c_fc.bias": ("tp",)}
    splits = {"Megatron": ("dp", megatron)}
    return Case(model, step, {"dp": 4, "tp": 8}, 80e9, inputs, splits, "h.*[0-9]")


CASES = {
    "Llama, 8 billion": llama_8b,
    "Llama, 70 billion": llama_70b,
    "Mixtral, 8 x 7 billion": mixtral,
    "ViT, 4 billion": vision_transformer,
    "recommender, 11 billion": recommender,
    "MindSpore GPT, 7 billion": mindspore_transformer,
}
