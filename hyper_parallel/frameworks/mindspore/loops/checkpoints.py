"""`ms.save_checkpoint` and `ModelCheckpoint` for sharded cells.

Of the ranks that name one file, the first receives the whole values and has MindSpore write them.
"""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Parameter, nn
from mindspore.train import ModelCheckpoint

from hyper_parallel.base import tree
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import value_of
from hyper_parallel.layout import DeviceMesh, Layout, current_rank
from hyper_parallel.tensor import DTensor, Why, is_dtensor, moved, share_values

Ranks = tuple[int, ...]
Entries = dict[str, ms.Tensor | str]

_WHY = Why("save_checkpoint", "the rank that writes the file needs whole values", asked=True)
_in_callback: ContextVar[bool] = ContextVar("in_callback", default=False)


def ranks_of(values: Iterable[object]) -> Ranks:
    """The ranks of the meshes of the distributed ones among `values`."""
    meshes = {value.device_mesh.root for value in values if isinstance(value, DTensor)}
    return tuple(sorted({rank for mesh in meshes for rank in mesh.rank_list}))


def _writers(ranks: Ranks, path: str) -> Ranks:
    """The first rank to name each path."""
    paths = share_values(ranks, os.path.realpath(path), _WHY)
    return tuple(ranks[paths.index(each)] for each in dict.fromkeys(paths))


def _writes(writers: Ranks) -> bool:
    return current_rank() in (None, *writers)


def _save(original: Original, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    saved = list(given["save_obj"].get_parameters()) if isinstance(given["save_obj"], nn.Cell) else given["save_obj"]
    tensors = tree.leaves((saved, given.get("append_dict")), is_dtensor)
    if not tensors:
        original(*args, **kwargs)
        return
    path = private.checkpoint_path(saved, given["ckpt_file_name"], given.get("format", "ckpt"))
    entries = private.checkpoint_entries(saved, given.get("choice_func"))
    given["append_dict"] = tree.map_leaves(lambda x: value_of(x, _WHY.op), given.get("append_dict"), is_dtensor)

    def write(whole: Entries, **changes: object) -> None:
        given.update(save_obj={name: _as_parameter(value) for name, value in whole.items()}, **changes)
        original(*call.args, **call.kwargs)

    if _in_callback.get() or any(x.layout.sharded_axes or x.layout.pending for x in tensors):
        _save_together(write, entries, path, ranks_of(tensors))
        return
    # Each rank has it all, so one may be saving alone. Or several save at once, and must not share a temporary file.
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        own = os.path.join(folder, Path(path).name)
        whole = {name: value_of(x, _WHY.op) if isinstance(x, DTensor) else x for name, x in entries.items()}
        write(whole, ckpt_file_name=own, async_save=False)
        os.replace(own, path)


def _as_parameter(value: ms.Tensor | str) -> Parameter | str:
    return value if isinstance(value, (Parameter, str)) else Parameter(value)


def _save_together(write: Callable[[Entries], None], entries: Entries, path: str, ranks: Ranks) -> None:
    """Returns when the file is written. If a rank cannot write, all raise."""
    writers = _writers(ranks, path)
    whole = {name: _sent(x, writers) if isinstance(x, DTensor) else x for name, x in entries.items()}
    try:
        if _writes(writers):
            write(whole)
    except Exception as error:
        share_values(ranks, f"{type(error).__name__}: {error}", _WHY)
        raise
    for rank, problem in zip(ranks, share_values(ranks, None, _WHY)):
        if problem:
            raise OSError(f"save_checkpoint failed on rank {rank}. {problem}")


def _sent(x: DTensor, writers: Ranks) -> Parameter | None:
    """The whole value, on the host of a rank that writes."""
    mesh = DeviceMesh((len(writers),), ("writers",), writers, x.device_mesh.device_type)
    with private.no_grad():
        received = moved(x, Layout.replicated(mesh, x.shape), _WHY)
    return Parameter(received.shards[0]) if _writes(writers) else None


def _saving_ranks(callback: ModelCheckpoint, state: Tree) -> Ranks:
    network = private.checkpoint_config(callback).saved_network or state.train_network
    return ranks_of(network.get_parameters())


def _callback_save(original: Original, *args: Any, **kwargs: Any) -> None:
    token = _in_callback.set(True)
    try:
        original(*args, **kwargs)
    finally:
        _in_callback.reset(token)


def _is_due(original: Original, callback: ModelCheckpoint, state: Tree, force_to_save: bool) -> bool:
    """Ranks go by the first one's clock, and only those that write remove old files."""
    is_due = bool(original(callback, state, force_to_save))
    if not is_due and private.checkpoint_config(callback).save_checkpoint_steps:
        return False
    ranks = _saving_ranks(callback, state)
    if ranks:
        is_due = share_values(ranks, is_due, _WHY)[0]
    if ranks and is_due:
        private.let_prune(callback, _writes(_writers(ranks, private.checkpoint_prefix(callback))))
    return is_due


def _callback_end(original: Original, callback: ModelCheckpoint, run_context: ms.train.RunContext) -> None:
    """All ranks wait for a file that is written in the background."""
    original(callback, run_context)
    if ranks := _saving_ranks(callback, run_context.original_args()):
        share_values(ranks, None, _WHY)


def install() -> None:
    private.around("save checkpoint", _save)
    private.around("checkpoint callback", _callback_save)
    private.around("checkpoint due", _is_due)
    private.around("last checkpoint", _callback_end)
