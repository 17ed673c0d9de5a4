"""One step of a causal language model, as a user's script would take it. `hyper-parallel plan` dry-runs this."""

import dataclasses
import math

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from hyper_parallel.hf.plans import plan
from hyper_parallel.layout import DeviceMesh, Layout
from hyper_parallel.ops.creation.factories import zeros
from hyper_parallel.training.fully_shard.apply import fully_shard
from hyper_parallel.training.pipeline.apply import pipeline
from hyper_parallel.training.pipeline.step import pipeline_step
from hyper_parallel.training.plans.shard_module import shard_module


@dataclasses.dataclass(frozen=True)
class Workload:
    """`build` and `step` suit `hp.dry_run`, and a real run too. The mesh may have the axes pp, dp, ep, sp and tp."""

    config: PreTrainedConfig
    batch: int
    seq: int
    dtype: str = "bfloat16"
    inference: bool = False
    fully_shard: bool = False
    recompute: bool = False
    micro_batches: int | None = None  # of a pipeline. By default four for each of its ranks, if the batch has the rows
    schedule: str = "1f1b"

    def build(self, mesh: DeviceMesh) -> tuple[PreTrainedModel, torch.optim.Optimizer | None, DeviceMesh]:
        model = self._model()
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        if self.recompute:  # later releases have the first name
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
        within = plan(model, **{axis: axis for axis in _among(mesh, "tp", "ep", "sp")})
        shards = "dp" if self.fully_shard and _among(mesh, "dp") else None
        if _among(mesh, "pp"):
            stages = mesh.size("pp") * (2 if self.schedule == "interleaved" else 1)
            pipeline(model, mesh, "pp", stages, plan=within, fully_shard=shards)
        else:
            shard_module(model, mesh, within)
            if shards:
                fully_shard(model, mesh, axis=shards)
        return model, None if self.inference else torch.optim.AdamW(model.parameters()), mesh

    def step(self, model: PreTrainedModel, optimizer: torch.optim.Optimizer | None, mesh: DeviceMesh) -> None:
        layout = Layout.from_device_mesh(mesh)(_among(mesh, "dp", "ep"), None)
        tokens = zeros((self.batch, self.seq), layout, dtype="int64", framework="torch")
        if optimizer is None:
            with torch.no_grad():  # fill the key-value cache, and give the logits of the next token
                model(tokens, use_cache=True, logits_to_keep=1)
            return

        def loss(part: torch.Tensor) -> torch.Tensor:
            return model(part, labels=part, use_cache=False).loss * (len(part) / self.batch)

        if _among(mesh, "pp"):
            pipeline_step(loss, tokens, self._micro_batches_on(mesh), self.schedule)
        else:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def declared(self) -> PreTrainedModel:
        """The model without storage, for `hp.find_plan`."""
        with torch.device("meta"):
            return self._model()

    def loss(self, model: PreTrainedModel, micro_batches: int = 1) -> torch.Tensor:
        """The step for that, on one of so many micro-batches."""
        tokens = torch.zeros(-(-self.batch // micro_batches), self.seq, dtype=torch.int64)
        return model(tokens, labels=tokens, use_cache=False).loss

    def _model(self) -> PreTrainedModel:
        with no_init_weights():  # some initialisers draw until their values are in range, which a dry run cannot tell
            model = AutoModelForCausalLM.from_config(self.config, dtype=getattr(torch, self.dtype))
        model.tie_weights()
        self._check_positions(model)
        model.loss_type = "ForCausalLM"  # which GPT-2 would otherwise fall back to with a warning
        return model.train(not self.inference)

    def _micro_batches_on(self, mesh: DeviceMesh) -> int:
        rows = self.batch // math.prod(map(mesh.size, _among(mesh, "dp", "ep")))
        return self.micro_batches or max(min(4 * mesh.size("pp"), rows), 1)

    def _check_positions(self, model: PreTrainedModel) -> None:
        """A table of positions ends, unlike rotary ones. Some have two spare rows."""
        most = getattr(self.config, "max_position_embeddings", None) or self.seq
        tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
        sizes = {table.num_embeddings for table in tables if table is not model.get_input_embeddings()}
        if self.seq > most and sizes & {most, most + 2}:
            raise ValueError(f"This {self.config.model_type} has {most} positions, too few for {self.seq} tokens.")


def _among(mesh: DeviceMesh, *axes: str) -> tuple[str, ...]:
    return tuple(axis for axis in axes if axis in mesh.mesh_dim_names)
