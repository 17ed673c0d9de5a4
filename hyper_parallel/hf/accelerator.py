"""What `Trainer` asks of `accelerate`, done on a mesh: to it the whole mesh is one device, with the global batch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.state import GradientState
from torch import Tensor, nn
from torch.utils import data
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from hyper_parallel.base import tree
from hyper_parallel.base.tree import Tree
from hyper_parallel.layout import DeviceMesh, count
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.training.accumulation import deferred_reduction
from hyper_parallel.training.data.batches import Axes
from hyper_parallel.training.data.loader import shard_loader

_KEPT_OPTIONS = (
    *("collate_fn", "drop_last", "generator", "num_workers", "prefetch_factor", "persistent_workers", "in_order"),
    *("multiprocessing_context", "worker_init_fn", "timeout", "pin_memory", "pin_memory_device"),
)


def gathered(values: Tree) -> Tree:
    """`values` with a plain, whole tensor for each DTensor."""
    return tree.map_with_paths(lambda _, tensor: tensor.full_tensor(), values, is_dtensor)


class Accelerator(accelerate.Accelerator):
    """Shards loaders over `data_axis`, and leaves the model as it is."""

    mesh: DeviceMesh
    data_axis: Axes
    _losses: list[Tensor] | None = None  # that `backward` has kept

    def prepare_data_loader(self, data_loader: data.DataLoader, *args: Any, **kwargs: Any) -> "Batches":
        if data_loader.batch_size is not None:  # a batch sampler's batches are taken as global
            data_loader = self._one_device_loader(data_loader)
        return Batches(data_loader, self.mesh, self.data_axis)

    def _one_device_loader(self, loader: data.DataLoader) -> data.DataLoader:
        """The loader that `accelerate` would give one device that had the rows of all data-parallel ranks."""
        ranks = 1 if self.split_batches else count(self.mesh.axes_named(self.data_axis))
        sampler = None if isinstance(loader.dataset, data.IterableDataset) else loader.sampler
        if isinstance(sampler, LengthGroupedSampler):
            sampler = LengthGroupedSampler(
                sampler.batch_size * ranks, lengths=sampler.lengths, generator=sampler.generator
            )
        elif isinstance(sampler, data.RandomSampler) and self.use_seedable_sampler:
            drawing = sampler.replacement, sampler.num_samples, sampler.generator or torch.Generator()
            sampler = SeedableRandomSampler(sampler.data_source, *drawing, data_seed=self.dataloader_config.data_seed)
        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        return data.DataLoader(loader.dataset, loader.batch_size * ranks, sampler=sampler, **options)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return deferred_reduction()

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._losses is None:
            super().backward(loss, **kwargs)
        else:
            self._losses.append(loss)

    def loss_of(self, step: Callable[[], object]) -> Tensor:
        """What `step` would differentiate, for a schedule that runs the backward pass later."""
        losses = self._losses = list[Tensor]()
        try:
            step()
        finally:
            self._losses = None
        loss = functools.reduce(torch.add, losses)
        return loss if self.scaler is None else self.scaler.scale(loss)

    def unscaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else loss / self.scaler.get_scale()

    def gather(self, tensor: Tree) -> Tree:
        return gathered(tensor)

    def gather_for_metrics(self, input_data: Tree, use_gather_object: bool = False) -> Tree:
        return super().gather_for_metrics(gathered(input_data), use_gather_object)


class Batches(DataLoaderStateMixin):
    """A sharded loader with what `Trainer` expects of a prepared one."""

    def __init__(self, loader: data.DataLoader, mesh: DeviceMesh, axis: Axes) -> None:
        self.sharded, self._loader = shard_loader(loader, mesh, axis), loader
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self.gradient_state = GradientState()
        self.looks_ahead = True  # to know its last batch, which takes `sharded` past the place that is to be saved
        self.epoch = 0  # the one that the next iteration gives
        self.is_resumed, self._skipped = False, 0

    def __len__(self) -> int:
        return len(self.sharded)

    def set_epoch(self, epoch: int) -> None:
        """`Trainer` resumes data without a length as if it were in its first epoch, so never go back."""
        self.epoch = max(epoch, self.epoch)

    def resume_in(self, epoch: int) -> None:
        """Go on from the state that `sharded` has loaded. `Trainer` does not return to an epoch that is used up."""
        given = self.sharded.state_dict()["batch"]
        is_used_up = has_length(self) and given == len(self)
        if is_used_up:
            iter(self.sharded)
        self.epoch, self.is_resumed = epoch + (is_used_up or not given), True

    def skipping(self, batches: int) -> "Batches":
        """Begin the next iteration after so many batches, unless a loaded state says where."""
        self._skipped = 0 if self.is_resumed else batches
        return self

    def __iter__(self) -> Iterator[Tree]:
        loader = self._loader
        for part in (loader.dataset, loader.sampler, loader.batch_sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        batches = itertools.islice(self.sharded, self._skipped, None)
        self.epoch, self._skipped = self.epoch + 1, 0
        return self._announcing_the_last(batches) if self.looks_ahead else batches

    def _announcing_the_last(self, batches: Iterator[Tree]) -> Iterator[Tree]:
        """The evaluation loop weighs the last batch by `remainder`, and asks for batched metrics' result there."""
        self.begin()
        if self.batch_size and has_length(self.dataset) and not self._loader.drop_last:
            self.remainder = len(self.dataset) % self.batch_size
        try:
            for batch, following in itertools.pairwise(itertools.chain(batches, [self])):
                self.end_of_dataloader = following is self
                yield batch
        finally:
            self.end()
