"""Writes a checkpoint's model as whole tensors, in the form that transformers loads."""

import json
import os
import shutil
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

import numpy as np

from hyper_parallel.training.checkpoint.boxes import whole_box
from hyper_parallel.training.checkpoint.errors import CheckpointError, listed
from hyper_parallel.training.checkpoint.files import read_json, written
from hyper_parallel.training.checkpoint.index import INDEX
from hyper_parallel.training.checkpoint.sources import CONFIG, MODEL_FILE, open_source
from hyper_parallel.training.checkpoint.state import walk
from hyper_parallel.training.checkpoint.stored import Saved, Stored
from hyper_parallel.training.checkpoint.tensor_file import Entry, write_tensors

_BESIDE_WEIGHTS = ("generation_config.json", "tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "chat_template.*")

Location = str | os.PathLike[str]


def export(
    checkpoint: Location,
    out: Location,
    *,
    key: str | None = None,
    config: Location | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Entry]:
    """Write the tensors under `key` to ``out/model.safetensors``, one in memory at a time, and return their entries.

    Args:
        key: the name of the model within the state. By default it is "model" if there is one, and else everything.
        config: a config.json, or a model folder to copy the config and tokenizer from. Else the saved "config".
        progress: is told the bytes done and the bytes in all.
    """
    state, out = open_source(Path(checkpoint)), Path(out)
    tensors = _chosen(state, key, checkpoint)
    entries = {name: stored.entry for name, stored in tensors.items()}
    if (out / INDEX).exists():
        raise CheckpointError(f"{out} holds a checkpoint, which would hide the export. Give a folder of its own.")
    settings, extras = _configuration(state, config)
    total, done = sum(entry.nbytes for entry in entries.values()), 0

    def values(name: str) -> np.ndarray:
        nonlocal done
        stored, box = tensors[name], whole_box(entries[name].shape)
        for number, checksum in stored.checksums(box):
            stored.verify(number, checksum)
        done += stored.entry.nbytes
        if progress is not None:
            progress(done, total)
        return stored.read(box)

    out.mkdir(parents=True, exist_ok=True)
    write_tensors(out / MODEL_FILE, entries, values)
    if settings is not None:
        with written(out / CONFIG) as file:
            file.write(settings.encode())
    for path in extras:
        with open(path, "rb") as original, written(out / path.name) as file:
            shutil.copyfileobj(original, file)
    return entries


def _chosen(state: Mapping[Hashable, Saved], key: str | None, checkpoint: Location) -> dict[str, Stored]:
    if key is None:
        key = "model" if isinstance(state.get("model"), Mapping) else ""
    prefix = f"{key}." if key else ""
    tensors = {name: node for name, node in walk(state) if isinstance(node, Stored)}
    chosen = {name.removeprefix(prefix): stored for name, stored in tensors.items() if name.startswith(prefix)}
    if not chosen:
        raise CheckpointError(f"{checkpoint} has no tensors under {key!r}. Its keys are {listed(map(str, state))}.")
    return chosen


def _configuration(state: Mapping[Hashable, Saved], config: Location | None) -> tuple[str | None, list[Path]]:
    """The text of config.json if there is any, and the files to copy beside it."""
    if config is None:
        settings, extras = state.get("config"), []
        if not isinstance(settings, Mapping) or any(
            isinstance(node, (Stored, bytes, complex)) for _, node in walk(settings)
        ):
            return None, []
    elif Path(config).is_dir():
        settings = read_json(Path(config, CONFIG))
        extras = sorted({path for pattern in _BESIDE_WEIGHTS for path in Path(config).glob(pattern) if path.is_file()})
    else:
        settings, extras = read_json(Path(config)), []
    return json.dumps(settings, indent=2) + "\n", extras
