"""Takes a DataLoader apart into its sampler, which every rank runs, and its dataset, of which each reads a part."""

import functools
import io
import json
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from hyper_parallel.base import generators
from hyper_parallel.base.generators import Rng, Rngs
from hyper_parallel.base.loaders import Indices, Reader, Reading, Source, Task, already_sharded
from hyper_parallel.base.tree import JsonObject, Tree

_WORKER_OPTIONS = (
    *("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout"),
    *("pin_memory", "pin_memory_device"),
)


@generators.rng_of.register(torch.Generator)
def rng_from(generator: torch.Generator) -> Rng:
    return Rng(
        lambda: generator.get_state().numpy().tobytes().hex(),
        lambda state: generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


_GLOBAL_RNGS = {**generators.GLOBAL_RNGS, "torch": rng_from(torch.default_generator)}


def source_of(loader: data.DataLoader) -> Source:
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    return (_Stream if is_stream or type(loader).__iter__ is not data.DataLoader.__iter__ else _Indexed)(loader)


class _Loader(Source):
    """Its state is those attributes of its samplers that have changed, such as a count of epochs."""

    def __init__(self, loader: data.DataLoader) -> None:
        super().__init__(loader)
        roots = {"generator": loader.generator, "batch_sampler": loader.batch_sampler, "sampler": loader.sampler}
        parts = generators.reachable(roots, avoid=loader.dataset)
        for part in parts.values():
            if isinstance(part, data.DistributedSampler) and part.num_replicas > 1:
                raise already_sharded("this one has a DistributedSampler", "Replace the sampler by shuffle=True")
        self._attributes = _attributes(parts, lambda value: value is not loader.dataset and _could_order(value))
        if self.reading is Reading.STREAM:
            streaming = generators.reachable({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
            self._attributes |= _attributes(streaming, lambda value: isinstance(value, (int, float)))
            parts |= streaming
        own = generators.rngs_among(parts)
        self.rngs = _GLOBAL_RNGS | own
        self.surely_drawn = frozenset(own if loader.generator else (*own, "torch"))

    def settings(self) -> JsonObject:
        loader = self.loader
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) if loader.batch_size is None else None
        return {
            "rows": len(loader.dataset) if hasattr(loader.dataset, "__len__") else None,
            "batch_size": getattr(loader.batch_sampler, "batch_size", None),
            "drop_last": getattr(loader.batch_sampler, "drop_last", False),
            "sampler": type(loader.sampler if sampler is None else sampler).__name__,
            "generators": ", ".join(name for name in self.rngs if name not in _GLOBAL_RNGS) or None,
        }

    def get_state(self) -> JsonObject:
        texts = {name: _text(getattr(owner, key, None)) for name, (owner, key, _) in self._attributes.items()}
        return {name: text for name, text in texts.items() if text not in (None, self._attributes[name][2])}

    def set_state(self, state: JsonObject) -> None:
        for name, (owner, key, first) in self._attributes.items():
            old, text = getattr(owner, key, None), state.get(name, first)
            if _text(old) not in (None, text):
                new = json.loads(text)
                setattr(owner, key, np.array(new, old.dtype) if isinstance(old, np.ndarray) else new)


def _could_order(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return isinstance(value, (int, float, list))


def _attributes(parts: dict[str, object], is_wanted: Callable[[object], bool]) -> dict[str, tuple[object, str, str]]:
    """The owner, name and present value of each wanted attribute that JSON can carry."""
    return {
        f"{name}.{key}": (part, key, text)
        for name, part in parts.items()
        if not isinstance(part, type)
        for key, value in getattr(part, "__dict__", {}).items()
        if is_wanted(value) and (text := _text(value))
    }


def _text(value: object) -> str | None:
    try:
        return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        return None


class _Stream(_Loader):
    reading = Reading.STREAM

    def __init__(self, loader: data.DataLoader) -> None:
        if loader.num_workers > 1 and not loader.in_order:
            raise ValueError("With in_order=False each rank would get a stream's batches in another order. Drop it.")
        super().__init__(loader)

    def settings(self) -> JsonObject:
        return {**super().settings(), "workers of the stream": max(self.loader.num_workers, 1)}

    def order(self, epoch: int) -> tuple[int, Iterator[Tree]]:
        return 0, iter(self.loader)


class _Indexed(_Loader):
    def __init__(self, loader: data.DataLoader) -> None:
        kind: type[_Rows]
        only_stacks = loader.collate_fn is data.default_collate
        if loader.batch_sampler is None or (_reads_batches(loader.dataset) and not only_stacks):
            self.reading, kind = Reading.BATCH, _Items if loader.batch_sampler is None else _Batches
        else:
            self.reading, kind = Reading.PART if only_stacks else Reading.ROWS, _Rows
        super().__init__(loader)
        self.reader = kind(loader.dataset, loader.collate_fn)
        self._tasks, self.reads_ahead = _Tasks(), loader.num_workers > 0
        self._workers = data.DataLoader(
            self.reader,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),
            **{name: getattr(loader, name) for name in _WORKER_OPTIONS},
        )

    def order(self, epoch: int) -> tuple[int, Iterator[Indices]]:
        """This draws what `iter(loader)` draws, in the same order, so that the sampler gets the same numbers."""
        loader = self.loader
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        seed = zlib.crc32((loader.generator or torch.default_generator).get_state().numpy().tobytes())
        indices = iter(sampler)
        if not (loader.persistent_workers and epoch):
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # the seed of its workers
            if loader.num_workers:
                indices = iter(sampler)
        return seed, indices if loader.batch_sampler is None else map(list, indices)

    def read(self, tasks: Iterator[Task], seed: int) -> Iterator[Tree]:
        self._tasks.coming = tasks
        self._workers.generator.manual_seed(seed)
        return iter(self._workers)


def _reads_batches(dataset: data.Dataset) -> bool:
    """Whether the dataset has a `__getitems__` that does more than hand indices on."""
    if type(dataset) is data.Subset:
        return _reads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


class _Tasks:
    """A sampler that can be refilled, since persistent workers keep theirs."""

    coming: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.coming


def _unchanged(batch: Tree) -> Tree:
    return batch


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    """Show the user's code its own dataset, not the reader around it."""
    worker = data.get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)
    if start is not None:
        start(number)


class _Rows(Reader):
    """A dataset whose keys are tasks."""

    def __init__(self, dataset: data.Dataset, collate_fn: Callable[[Any], Tree]) -> None:
        self.dataset, self._collate_fn = dataset, collate_fn

    def __getitem__(self, task: Task) -> Tree:
        return self.read(task) if task.indices or not task.collate else None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "rngs"}  # a worker has its own

    @functools.cached_property
    def rngs(self) -> Rngs:
        parts = generators.reachable({"collate_fn": self._collate_fn, "dataset": self.dataset})
        return _GLOBAL_RNGS | generators.rngs_among(parts)

    def rows(self, task: Task) -> Sequence[Tree]:
        if _reads_batches(self.dataset):
            generators.seed_all(self.rngs, task.seed, task.first)
            states = generators.states_of(self.rngs)
            rows: Sequence[Tree] = self.dataset.__getitems__(task.indices)
            if len(rows) != len(task.indices):
                raise ValueError(
                    f"The dataset's __getitems__ gave {len(rows)} items for {len(task.indices)} indices. Return a "
                    "list of rows, or give the loader a collate_fn that takes what it returns."
                )
            if generators.states_of(self.rngs) == states:  # or else each row needs its own seed
                return rows
        return super().rows(task)

    def row(self, index: Any) -> Tree:
        return self.dataset.__getitems__([index])[0] if _reads_batches(self.dataset) else self.dataset[index]

    def collate(self, rows: Sequence[Tree]) -> Tree:
        return self._collate_fn(rows)

    def pack(self, rows: Sequence[Tree]) -> bytes:
        file = io.BytesIO()
        _RowPickler(file, pickle.HIGHEST_PROTOCOL).dump(rows)
        return file.getvalue()


class _RowPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row is often a view of the whole dataset, all of which PyTorch would pickle with it."""
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


class _Batches(_Rows):
    """For a dataset that reads a batch in one call, and may return it in any form that `collate_fn` takes."""

    def __getitem__(self, task: Task) -> Tree:
        return self.read(task)

    def rows(self, task: Task) -> Any:
        generators.seed_all(self.rngs, task.seed, 0)
        return self.whole(task.indices)

    def whole(self, indices: Indices) -> Tree:
        return self.dataset.__getitems__(indices)


class _Items(_Batches):
    """For ``batch_size=None``, where each item is a batch."""

    def whole(self, indices: Indices) -> Tree:
        return self.dataset[indices]
