"""`mindspore.train.Model` on a sharded network."""

from collections.abc import Iterable
from typing import Any

from mindspore import dataset as ds
from mindspore.train import Callback, Model, ModelCheckpoint

from hyper_parallel.base import LayoutError
from hyper_parallel.base.loaders import Loader
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.compiled import is_sharded
from hyper_parallel.frameworks.mindspore.loops.checkpoints import ranks_of
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.tensor import Why, share_values


def _train(
    original: Original,
    model: Model,
    *args: Any,
    callbacks: Callback | Iterable[Callback] | None = None,
    **kwargs: Any,
) -> None:
    if ranks := ranks_of(model.train_network.get_parameters()):
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] if callbacks else []
        _check_savers([each for each in callbacks if isinstance(each, ModelCheckpoint)], ranks)
    original(model, *args, callbacks=callbacks, **kwargs)


def _check_savers(savers: list[ModelCheckpoint], ranks: tuple[int, ...]) -> None:
    """Refuse now what would leave some ranks waiting for the others at the first save."""
    counts = share_values(ranks, len(savers), Why("Model.train", "ranks compare their callbacks"))
    if len(set(counts)) > 1:
        raise LayoutError(
            f"The ranks {list(ranks)} have {counts} ModelCheckpoint callbacks, but saving a sharded network takes "
            "them all. Give every rank the same ones. Each file is still written once."
        )
    for config in map(private.checkpoint_config, savers):
        for setting in ("exception_save", "remove_redundancy"):
            if getattr(config, setting):
                raise LayoutError(
                    f"CheckpointConfig({setting}=True) has ranks save alone, but saving a sharded network takes them "
                    "all. Leave it out. hp.save lets each rank write its own shards."
                )


def _is_distributed(model: Model, dataset: Loader) -> bool:
    """A device's queue carries only plain batches, and into a compiled graph."""
    return is_sharded(model.train_network) or (not isinstance(dataset, ds.Dataset) and hasattr(dataset, "state_dict"))


def _sink_training(
    original: Original,
    model: Model,
    epochs: int,
    dataset: Loader,
    callbacks: Callback,
    state: object,
    sink_size: int,
    *rest: Any,
) -> None:
    if not _is_distributed(model, dataset):
        original(model, epochs, dataset, callbacks, state, sink_size, *rest)
    elif sink_size == dataset.get_dataset_size():
        private.train_unsunk(model, epochs, dataset, callbacks, state, *rest)
    else:
        raise LayoutError(
            f"sink_size is {sink_size}, but a sharded model is fed whole epochs of {dataset.get_dataset_size()} "
            "batches from the host. Leave sink_size out."
        )


def _sink_evaluation(original: Original, model: Model, dataset: Loader, *args: Any, **kwargs: Any) -> object:
    return (private.evaluate_unsunk if _is_distributed(model, dataset) else original)(model, dataset, *args, **kwargs)


def install() -> None:
    private.around("model training", _train)
    private.around("sink training", _sink_training)
    private.around("sink evaluation", _sink_evaluation)
