"""A checkpoint of `Trainer`: a model folder that `transformers` opens, with the rest in it as `hp.save` writes it."""

import shutil
from collections.abc import Callable
from pathlib import Path

import transformers
from torch import Tensor, nn
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from hyper_parallel.hf import private
from hyper_parallel.hf.accelerator import Batches
from hyper_parallel.hf.loading import reload
from hyper_parallel.layout import current_rank
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.tensor.distribute import distribute_tensor
from hyper_parallel.training.checkpoint import CheckpointError, export, load, save
from hyper_parallel.training.checkpoint.errors import together

PROGRESS = "progress"
_START_OVER = "or set ignore_data_skip=True to begin the epoch anew."


def save_weights(model: nn.Module, folder: str) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
        return
    shards = Path(folder, ".hyper_parallel.shards")
    save({"model": model}, shards)

    def join() -> None:
        if not current_rank():
            export(shards, folder)
            shutil.rmtree(shards)

    together(f"Saving to {folder}", join)


def load_weights(model: nn.Module, folder: str) -> bool:
    """Each rank reads its slices. Returns False for adapters, which are small, and which PEFT reads itself."""
    if any(Path(folder).glob(ADAPTER_SAFE_WEIGHTS_NAME)) or any(Path(folder).glob(f"*/{ADAPTER_SAFE_WEIGHTS_NAME}")):
        return False
    if private.is_saved_converted(model):
        reload(model, folder)
    else:
        load(model, folder, allow_missing=private.unsaved_keys(model))
    return True


def save_progress(trainer: transformers.Trainer, batches: Batches | None, folder: str) -> None:
    state = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler}
    if batches is not None:
        place = {"epoch": batches.epoch - 1, "batch": batches.batch_size, "rows": _rows_in_a_step(trainer, batches)}
        state |= {"loader": batches.sharded, "place": place}
    save(state, Path(folder, PROGRESS))


def load_progress(
    trainer: transformers.Trainer, batches: Batches | None, folder: str, load_whole: Callable[[str], None]
) -> None:
    path = Path(folder, PROGRESS)
    if not path.exists():  # the plain Trainer's checkpoint, or one of the model alone
        load_whole(folder)
        _split_like_parameters(trainer.optimizer.state)
        return
    state = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler, "place": None}
    place = load(state, path, allow_unread=["loader"], allow_missing=["place"])["place"]
    if batches is not None and place is not None and not trainer.args.ignore_data_skip:
        _resume_data(trainer, batches, path, **place)


def _split_like_parameters(state: dict[Tensor, dict[str, Tensor | float]]) -> None:
    for parameter, values in state.items():
        for name, value in values.items():
            if is_dtensor(parameter) and parameter.ndim and getattr(value, "shape", None) == parameter.shape:
                values[name] = distribute_tensor(value, parameter.layout)


def _rows_in_a_step(trainer: transformers.Trainer, batches: Batches) -> int:
    return int((batches.batch_size or 1) * trainer.args.gradient_accumulation_steps)


def _resume_data(
    trainer: transformers.Trainer, batches: Batches, path: Path, epoch: int, batch: int | None, rows: int
) -> None:
    if rows != (own := _rows_in_a_step(trainer, batches)):
        raise CheckpointError(
            f"{path.parent} was trained on {rows} rows a step, and this run would take {own}, in batches of "
            f"{batches.batch_size} over {trainer.args.world_size} data-parallel ranks, so rows would be repeated or "
            f"lost. Make up for it with per_device_train_batch_size or gradient_accumulation_steps, {_START_OVER}"
        )
    if batch != batches.batch_size:  # the same steps in other batches, which are skipped by their number
        return
    try:
        load({"loader": batches.sharded}, path, allow_unread=True)
    except CheckpointError as error:
        cause = str(error).partition(" Build it as it was")[0]
        raise CheckpointError(f"{cause} Train on the same data, {_START_OVER}") from None
    batches.resume_in(epoch)
