"""`hp.shard_loader`, and the state that resumes its loaders."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hyper_parallel.base import framework_named, tree
from hyper_parallel.base.generators import set_states
from hyper_parallel.base.loaders import Loader, Pipeline, Source, source_of
from hyper_parallel.base.tree import JsonObject, Tree
from hyper_parallel.layout import Axis, DeviceMesh, current_rank
from hyper_parallel.tensor import hosted, outside_mesh
from hyper_parallel.training.checkpoint import CheckpointError
from hyper_parallel.training.checkpoint.state import HeldByMesh, State
from hyper_parallel.training.data.batches import Axes
from hyper_parallel.training.data.epoch import OP, Epoch, Position
from hyper_parallel.training.data.leaves import is_tensor

_KEYS = {"epoch", "batch", "settings", "order"}


def shard_loader(loader: Loader, mesh: DeviceMesh, axis: Axes) -> "ShardedLoader":
    """The batches of a one-device loader as DTensors split along dim 0 over `axis`, with each rank reading its rows.

    `loader` is a PyTorch DataLoader or a MindSpore dataset, with the global batch size and no sharding of its own. All
    ranks of the mesh iterate together. Put the result in the state of `hp.save` and `hp.load` to resume it on any mesh.
    """
    source = source_of(loader)
    return (ShardedDataset if source.has_pipelines else ShardedLoader)(source, mesh, mesh.axes_named(axis))


class ShardedLoader(HeldByMesh):
    """Each iteration is an epoch, and the first one after a load is the rest of the saved epoch."""

    def __init__(self, source: Source, mesh: DeviceMesh, axes: tuple[Axis, ...]) -> None:
        self._source, self._mesh, self._axes = source, mesh, axes
        self._position = Position(drawn=sorted(source.surely_drawn))
        self.is_resuming = False

    def __len__(self) -> int:
        return len(self._source.loader)

    def __getattr__(self, name: str) -> Any:
        """What describes the loader is that of the one-device loader."""
        if name not in _DESCRIBING:
            raise AttributeError(f"A sharded loader has no {name!r}. Use it on the loader before you shard that.")
        return getattr(self._source.loader, name)

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way or comes next, from 0."""
        return self._position.epoch

    def __iter__(self) -> Iterator[Tree]:
        return self.begin(lambda batch: batch)

    def begin(self, present: Callable[[Tree], Tree]) -> Epoch:
        """An epoch whose batches pass through `present` before they are distributed."""
        if not hosted(self._mesh):
            raise outside_mesh(OP, self._mesh)
        old = self._position
        if old.source is not None and not self.is_resuming:  # the last epoch was left early
            self._position = Position(old.epoch + 1, drawn=old.drawn)
        epoch = Epoch(self._source, self._mesh, self._axes, self._position, present)
        self.is_resuming = False
        return epoch

    @property
    def is_first_rank(self) -> bool:
        return current_rank() in (None, self._mesh.rank_list[0])

    def state_dict(self) -> JsonObject:
        """The position in the global order, in plain values. It needs no communication."""
        position, source = dataclasses.asdict(self._position), self._source
        order = {
            "position": position,
            "source": position["source"] or source.get_state(),
            "rngs": {name: source.rngs[name].get() for name in position["drawn"]},
        }
        counts = {name: position.pop(name) for name in ("epoch", "batch")}
        return {**counts, "settings": json.dumps(source.settings(), default=str), "order": json.dumps(order)}

    def check_state_dict(self, state: State) -> None:
        if not isinstance(state, Mapping) or set(state) != _KEYS:
            found = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise CheckpointError(f"A loader's state has the keys {sorted(_KEYS)}, but got {found}. Save the loader.")
        saved, own = json.loads(state["settings"]), json.loads(json.dumps(self._source.settings(), default=str))
        causes = [
            f"{name} is {own.get(name)} here but was {saved.get(name)}"
            for name in {**own, **saved}
            if own.get(name) != saved.get(name)
        ]
        if causes:
            raise CheckpointError(
                f"The loader is not the one that was saved: {'; '.join(causes)}. Build it as it was, or leave it out "
                "of the state (and pass allow_unread=) to begin its data anew."
            )

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`. This also sets the generators that the order is drawn from, global ones included."""
        self.check_state_dict(state)
        order = json.loads(state["order"])
        self._position, self.is_resuming = Position(state["epoch"], state["batch"], **order["position"]), True
        self._source.set_state(order["source"])
        set_states(self._source.rngs, order["rngs"])


_DESCRIBING = {
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "collate_fn", "generator", "num_workers"),
    *("get_dataset_size", "get_batch_size", "get_col_names", "output_shapes", "output_types", "reset"),
    *("to_json", "children"),  # which MindSpore's SummaryCollector records
}


class ShardedDataset(ShardedLoader):
    """A sharded loader with the iterators of a MindSpore dataset."""

    def __iter__(self) -> Iterator[Tree]:
        return self.create_tuple_iterator(num_epochs=1)

    def create_tuple_iterator(
        self,
        columns: str | Sequence[str] | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
    ) -> Iterator[Tree]:
        chosen = [columns] if isinstance(columns, str) else columns
        return self._iterator(lambda batch: [batch[name] for name in chosen or batch], num_epochs, output_numpy)

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> Iterator[Tree]:
        return self._iterator(dict, num_epochs, output_numpy)

    def _iterator(self, arrange: Callable[[Tree], Tree], num_epochs: int, output_numpy: bool) -> Iterator[Tree]:
        if num_epochs != -1 and num_epochs < 1:
            raise ValueError(f"num_epochs is {num_epochs}. Give at least 1, or -1 for no limit.")
        xp = framework_named("numpy" if output_numpy else "mindspore")

        def present(batch: Tree) -> Tree:
            return tree.map_with_paths(lambda _, array: xp.from_numpy(array), arrange(batch), is_tensor)

        return _Epochs(self, functools.partial(self._begin_in, Pipeline(num_epochs), present))

    def _begin_in(self, pipeline: Pipeline, present: Callable[[Tree], Tree]) -> Epoch:
        if not pipeline.epochs_left:
            raise RuntimeError("The iterator has given all the epochs that num_epochs allows. Create another one.")
        self._source.use(pipeline)
        return self.begin(present)


class _Epochs(Iterator[Tree]):
    """Stops at the end of each epoch, and goes on with the next when it is asked again."""

    def __init__(self, loader: ShardedLoader, begin: Callable[[], Epoch]) -> None:
        self._loader, self._begin = loader, begin
        self._epoch: Epoch | None = None

    def __next__(self) -> Tree:
        if self._epoch is None or self._loader.is_resuming:
            self._epoch = self._begin()
        try:
            return next(self._epoch)
        except StopIteration:
            self._epoch = None
            raise
