"""`hp.hf.Trainer`. Each process runs the one-device loop on global batches, and the first one logs and writes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hyper_parallel.base import LayoutError
from hyper_parallel.base.tree import Tree
from hyper_parallel.hf import private, trainer_checkpoints
from hyper_parallel.hf.accelerator import Accelerator, Batches, gathered
from hyper_parallel.layout import Stage, count, current_rank
from hyper_parallel.ops.creation.random import manual_seed
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.training.checkpoint.errors import together
from hyper_parallel.training.data.batches import Axes
from hyper_parallel.training.pipeline.schedules import ScheduleLike
from hyper_parallel.training.pipeline.step import pipeline_step

_SHARD_IT = 'Shard the model itself, as in hp.hf.from_pretrained(name, mesh, tp="tp", fully_shard="dp").'
_REFUSED = {
    "fsdp": _SHARD_IT,
    "deepspeed_plugin": _SHARD_IT,
    "parallelism_config": _SHARD_IT,
    "use_liger_kernel": "Its kernels cannot read distributed tensors.",
    "auto_find_batch_size": "One rank would start over without the others. Find the size with `hyper-parallel plan`.",
    "enable_jit_checkpoint": "Ranks would save at different steps. Set save_steps instead.",
    "save_on_each_node": "All ranks write one checkpoint together, so give them an output_dir that they share.",
}
_REFUSED_OPTIMIZERS = ("bit", "bnb", "ademamix", "galore", "apollo", "lomo")  # parts of their names

private.resume_loaders_by(Batches, Batches.skipping)


class Trainer(private.TrainerSteps, transformers.Trainer):
    """`transformers.Trainer` for a sharded model, with the results of one device that has the rows of all ranks.

    Batches are split over `data_axis`: one or several axes of the model's mesh, by default "dp" if there is one. The
    ``per_device_*_batch_size`` of `args` count the rows of one rank along it. All ranks make each call together.

    For a pipelined model, the batches that a step accumulates are the micro-batches of `schedule`.
    """

    takes_sharded_models = True

    def __init__(
        self,
        model: nn.Module | None = None,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        data_axis: Axes | None = None,
        schedule: ScheduleLike = "1f1b",
        **options: Any,
    ) -> None:
        args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        _check(args)
        private.act_alone(args, current_rank() or 0)
        self._data_axis, self._schedule = data_axis, schedule
        self._micro_batches: list[Tree] = []  # the arguments of calls of `training_step` that wait for the schedule
        self._batches: Batches | None = None  # those of the training, whose place a checkpoint holds
        super().__init__(model, args, *others, **options)
        manual_seed(args.seed)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        self.gather_function = self.accelerator.gather_for_metrics
        if self.model is not None:
            self._join_mesh_of(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        self._join_mesh_of(model)
        return model

    def _join_mesh_of(self, model: nn.Module) -> None:
        parameter = next(filter(is_dtensor, model.parameters()), None)
        if parameter is None:
            raise LayoutError(
                f"hp.hf.Trainer needs a model that is on a mesh, but this {type(model).__name__} is plain. Load it "
                "with hp.hf.from_pretrained(name, mesh), or call hp.shard_module(model, mesh, {}) to replicate it."
            )
        mesh, axis = parameter.device_mesh, self._data_axis
        if axis is None:
            axis = "dp" if "dp" in mesh.mesh_dim_names else ()
        self._is_pipelined = isinstance(mesh, Stage)
        if isinstance(stage := mesh, Stage):
            mesh = stage.parent
            if mesh.axis(stage.pipeline_axis) in mesh.axes_named(axis):
                raise LayoutError(
                    f"The stages lie along {stage.pipeline_axis!r} and all need the same rows, so data_axis={axis!r} "
                    "cannot use it. Name another axis, or pass data_axis=()."
                )
        private.set_devices(self.args, parameter.device, count(mesh.axes_named(axis)))
        self.accelerator.mesh, self.accelerator.data_axis = mesh, axis

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._micro_batches = []
        output = super().train(*args, **kwargs)
        together("hp.hf.Trainer.train", lambda: None)  # the first rank may still be writing or deleting checkpoints
        return output

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Any) -> tuple[int, ...]:
        if isinstance(dataloader, Batches):
            self._batches, dataloader.looks_ahead = dataloader, False
        return super().set_initial_training_values(args, dataloader)

    def training_step(self, model: nn.Module, inputs: Tree, *args: Any, **kwargs: Any) -> Tensor:
        """On stages, the last call of an optimizer's step does the work of all, and returns the sum of their losses."""
        step, accelerator = super().training_step, self.accelerator
        if not self._is_pipelined:
            return gathered(step(model, inputs, *args, **kwargs))
        self._micro_batches.append((inputs, args, kwargs))
        if not accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        calls, self._micro_batches = self._micro_batches, []

        def loss_fn(call: Tree) -> Tensor:
            return accelerator.loss_of(lambda: step(model, call[0], *call[1], **call[2]))

        return accelerator.unscaled(gathered(pipeline_step(loss_fn, calls, schedule=self._schedule)))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """The loop counts a batch's loss once for each row that it takes the batch to have."""
        own = self.args.per_device_eval_batch_size
        self.args.per_device_eval_batch_size = getattr(dataloader, "batch_size", None) or own
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.per_device_eval_batch_size = own

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that plain `transformers` opens. It is complete when any rank returns."""
        folder = self.args.output_dir if output_dir is None else output_dir
        trainer_checkpoints.save_weights(self.model, folder)
        together(f"Saving to {folder}", functools.partial(self._save_beside_weights, folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_beside_weights(self, folder: str) -> None:
        if self.args.should_save:
            processor = self.processing_class
            processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))

    def end(self) -> None:
        """The process group is the mesh's, and lasts until the process ends."""

    def load_weights(self, folder: str) -> bool:
        return trainer_checkpoints.load_weights(self.model, folder)

    @property
    def has_resumed_data(self) -> bool:
        return self._batches is not None and self._batches.is_resumed

    def save_progress(self, folder: str) -> None:
        trainer_checkpoints.save_progress(self, self._batches, folder)

    def load_progress(self, folder: str, load_whole: Callable[[str], None]) -> None:
        trainer_checkpoints.load_progress(self, self._batches, folder, load_whole)


def _check(args: transformers.TrainingArguments) -> None:
    refused = {name.removesuffix("_plugin"): remedy for name, remedy in _REFUSED.items() if getattr(args, name, None)}
    if args.train_sampling_strategy == "batch_rebalance":
        refused['train_sampling_strategy="batch_rebalance"'] = 'It deals rows to ranks itself. Use "group_by_length".'
    if any(part in args.optim.value for part in _REFUSED_OPTIMIZERS):
        refused[f'optim="{args.optim.value}"'] = (
            'It needs plain parameters. Use "adamw_torch", and fully_shard="dp" to split the optimizer\'s state.'
        )
    for name, remedy in refused.items():
        raise ValueError(f"hp.hf.Trainer cannot work with {name} in its TrainingArguments. {remedy}")
