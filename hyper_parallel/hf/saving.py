"""`save_pretrained` of a sharded model.

The model's own method runs on lazy weights, and decides what each file holds. Rank 0 then writes these, receiving a
block at a time. Files are made in a hidden folder, and take the place of the old ones once all are complete.
"""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyper_parallel.frameworks.torch import FRAMEWORK
from hyper_parallel.hf import private
from hyper_parallel.hf.lazy import Lazy, as_lazy
from hyper_parallel.hf.progress import progress
from hyper_parallel.hf.weights import WRITER, gathered_lazily
from hyper_parallel.launch.world import refreshed_transport
from hyper_parallel.tensor import DTensor, Why, settled
from hyper_parallel.tensor.backlog import read_backlog
from hyper_parallel.training.checkpoint.errors import CheckpointError, together
from hyper_parallel.training.checkpoint.state import entry_of
from hyper_parallel.training.checkpoint.tensor_file import write_tensors

_BLOCK_BYTES = 16 << 20
_MODEL_CARD = "README.md"
_WEIGHTS_FILE = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(\..+)?\.json)?")
_WHY = Why("save_pretrained", "rank 0 writes the weights", asked=True)


@torch.inference_mode(False)  # under which lazy tensors could have no views
def save_pretrained(
    native: Callable[..., None], model: nn.Module, save_directory: str | os.PathLike[str], **options: Any
) -> None:
    """Do what `native` does on one device. All ranks of the job call this together."""
    _check(options)
    read_backlog()
    op, folder = f"save_pretrained to {save_directory}", Path(save_directory)
    given = options.pop("state_dict", None)
    saving = _Save(folder, model.state_dict() if given is None else given)
    try:
        meshes = set(map(tuple, together(op, saving.prepare)[WRITER]))
        contents = together(op, lambda: saving.collect(native, model, meshes, options))
        if any(each != contents[WRITER] for each in contents):
            raise CheckpointError(f"{op} failed: the ranks' weights differ in name or shape. Save one model on all.")
        with progress(f"Saving {folder}", saving.nbytes) as advance:
            for path, weights in saving.files.items():
                together(op, functools.partial(saving.write, path, weights, advance))
        together(op, saving.commit)
    except CheckpointError:
        together(op, saving.discard)  # before any rank's error ends the job
        raise
    finally:
        saving.discard()


def _check(options: Mapping[str, Any]) -> None:
    remedies = {
        ("push_to_hub", True): "Save first, and then call huggingface_hub.upload_folder on rank 0",
        ("distributed_checkpoint", True): "Use hp.save, with which each rank writes its own shards",
        ("safe_serialization", False): "Leave it out, to write safetensors",
    }
    for (name, value), remedy in remedies.items():
        if options.get(name) == value:
            raise CheckpointError(f"save_pretrained of a sharded model does not take {name}={value}. {remedy}.")


class _Save:
    """One process's part in a save."""

    def __init__(self, folder: Path, state: Mapping[str, Tensor]) -> None:
        self._folder, self._state = folder, state
        self._scratch: Path | None = None
        self._writes = refreshed_transport().rank in (None, WRITER)
        self.files: dict[Path, dict[str, Lazy]] = {}

    @property
    def nbytes(self) -> int:
        return sum(lazy.nbytes for weights in self.files.values() for lazy in weights.values())

    def prepare(self) -> list[tuple[int, ...]]:
        """Make a place for the new files, which only the writer keeps, and list the meshes of this process's model."""
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=self._folder if self._writes else None))
        self._new, self._old = self._scratch / "new", self._scratch / "old"
        self._new.mkdir()
        if self._writes and (self._folder / _MODEL_CARD).is_file():  # PEFT adds to it
            shutil.copyfile(self._folder / _MODEL_CARD, self._new / _MODEL_CARD)
        return list({each.layout.mesh.rank_list for each in self._state.values() if isinstance(each, DTensor)})

    def collect(
        self, native: Callable[..., None], model: nn.Module, meshes: set[tuple[int, ...]], options: Mapping[str, Any]
    ) -> list[str]:
        """Write all but the weights, and describe those."""

        def deferred(x: Tensor) -> Tensor:
            return gathered_lazily(settled(x.detach(), _WHY), meshes, _WHY) if isinstance(x, DTensor) else x

        def keep(tensors: Mapping[str, Tensor], path: str) -> None:
            names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # as they will lie in the file
            self.files[Path(path)] = {name: as_lazy(deferred(tensors[name])) for name in names}

        state = {name: deferred(tensor) for name, tensor in self._state.items()}
        with private.writing_weights(model, keep), private.without_progress_bars():
            native(model, str(self._new), **{**options, "state_dict": state, "is_main_process": True})
        return [f"{name} {entry_of(lazy)}" for weights in self.files.values() for name, lazy in weights.items()]

    def write(self, path: Path, weights: Mapping[str, Lazy], advance: Callable[[int], None]) -> None:
        device = "cpu" if self._writes else "meta"
        unread = {name: lazy.read_blocks(_BLOCK_BYTES, device) for name, lazy in weights.items()}

        def values(name: str) -> Iterator[np.ndarray]:
            for block in unread[name]:
                yield FRAMEWORK.to_numpy(block)
                advance(block.nbytes)

        try:
            if self._writes:
                write_tensors(path, {name: entry_of(lazy) for name, lazy in weights.items()}, values)
        except CheckpointError:
            _exhaust(unread)  # the others go on sending until the end of the file
            raise
        _exhaust(unread)

    def commit(self) -> None:
        """Move the new files in, and the files that they outdate out. A failure moves all back."""
        if not self._writes:
            return
        new = [path.relative_to(self._new) for path in self._new.rglob("*") if path.is_file()]
        kinds = {_kind(name) for name in new}
        present = {path for name in new for path in (self._folder / name).parent.glob("*") if not path.is_dir()}
        old = [name for path in present if _kind(name := path.relative_to(self._folder)) in kinds]
        moves = [(self._folder / name, self._old / name) for name in old]
        moves += [(self._new / name, self._folder / name) for name in new]
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
        shutil.rmtree(self._old, ignore_errors=True)
        self.discard()

    def discard(self) -> None:
        """Remove the hidden folder, unless it has old files that could not be moved back."""
        if self._scratch is not None and not any(path.is_file() for path in self._old.rglob("*")):
            shutil.rmtree(self._scratch, ignore_errors=True)


def _exhaust(unread: Mapping[str, Iterator[Tensor]]) -> None:
    for blocks in unread.values():
        for _ in blocks:
            pass


def _kind(name: Path) -> Path:
    """A model's single file, its shards and their index replace each other. Any other file replaces just itself."""
    match = _WEIGHTS_FILE.fullmatch(name.name)
    return name if match is None else name.with_name(f"{match[1]}{match[2] or ''}.safetensors")
