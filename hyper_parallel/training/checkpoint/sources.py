"""Opens whatever can be loaded: our checkpoints, PyTorch's and MindSpore's, and Hugging Face's model folders."""

import functools
import importlib
import sys
from collections.abc import Callable, Hashable
from pathlib import Path

from hyper_parallel.training.checkpoint.boxes import whole_box
from hyper_parallel.training.checkpoint.errors import CheckpointError, listed
from hyper_parallel.training.checkpoint.files import damaged, file_within, read_json, reading
from hyper_parallel.training.checkpoint.folder import SAVE_FILE
from hyper_parallel.training.checkpoint.foreign import read_foreign
from hyper_parallel.training.checkpoint.index import INDEX, read_index
from hyper_parallel.training.checkpoint.stored import Chunk, Saved, Stored
from hyper_parallel.training.checkpoint.tensor_file import TensorFile, is_tensor_file

CONFIG = "config.json"
MODEL_FILE = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
_DCP_INDEX = ".metadata"
_MAIN_FILES = (INDEX, MODEL_FILE, MODEL_INDEX, _DCP_INDEX)  # a folder stands for the first of these that it has
_LOADABLE = "a folder that hp.save or torch.distributed.checkpoint wrote, a Hugging Face model's, or a .ckpt file"


def open_source(path: Path) -> dict[Hashable, Saved]:
    """The state at `path`, with a `Stored` for each tensor. No values are read, unless a framework's reader must."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist. Give {_LOADABLE}.")
    file = _main_file(path) if path.is_dir() else path
    if file is None:
        raise _nothing_in(path)
    if file.name == INDEX or SAVE_FILE.fullmatch(file.name):
        return read_index(_folder_of(file, INDEX))
    if file.name == _DCP_INDEX or file.suffix == ".distcp":
        return read_foreign("torch", _folder_of(file, _DCP_INDEX))
    open_file = functools.cache(TensorFile)
    if file.name.endswith(".safetensors.index.json"):
        with reading(file):
            files = {name: file_within(file.parent, each, file) for name, each in read_json(file)["weight_map"].items()}
        return {name: _whole(name, each, open_file) for name, each in files.items()}
    if is_tensor_file(file):
        return {name: _whole(name, file, open_file) for name in open_file(file).entries}
    if file.suffix == ".ckpt" and not _is_torch_pickle(file):
        return read_foreign("mindspore", file)
    raise _unknown(file)


def open_for(state: object, path: Path) -> dict[Hashable, Saved]:
    """`open_source`, but a model of `transformers` gets a model's folder with the conversions that it declares."""
    saved, models = open_source(path), sys.modules.get("transformers.modeling_utils")
    if models is None or not isinstance(state, models.PreTrainedModel) or not is_model_folder(path):
        return saved
    if read_json(path / CONFIG).get("quantization_config"):  # a conversion would cast its codes as if they were values
        return saved
    try:
        converting = importlib.import_module("hyper_parallel.hf.converting")
    except ImportError:  # a release of transformers from before it declared conversions
        return saved
    converted: dict[Hashable, Saved] = converting.converted(state, saved)
    return converted


def is_model_folder(path: Path) -> bool:
    return (path / CONFIG).is_file() and _main_file(path) in (path / MODEL_FILE, path / MODEL_INDEX)


def _main_file(folder: Path) -> Path | None:
    return next((folder / name for name in _MAIN_FILES if (folder / name).exists()), None)


def _folder_of(file: Path, index: str) -> Path:
    """One rank's file stands for its checkpoint, since its shards would pass for whole tensors."""
    if not (file.parent / index).exists():
        raise CheckpointError(f"{file} is part of a checkpoint whose {index} is missing. Copy the folder whole.")
    return file.parent


def _is_torch_pickle(file: Path) -> bool:
    with open(file, "rb") as stream:
        return stream.read(2) in (b"PK", b"\x80\x02")  # how torch.save begins a file, and how it once did


def _unknown(file: Path) -> CheckpointError:
    if _is_torch_pickle(file):
        return CheckpointError(f"{file} is a pickle: read it with torch.load, or convert it to safetensors.")
    if _main_file(file.parent):
        return CheckpointError(f"{file} is no checkpoint, but the folder that it lies in is. Give {file.parent}.")
    return CheckpointError(f"{file} is no checkpoint. Give {_LOADABLE}.")


def _nothing_in(folder: Path) -> CheckpointError:
    inside = sorted(
        str(path)
        for path in folder.iterdir()
        if (_main_file(path) if path.is_dir() else path.suffix in (".ckpt", ".safetensors"))
        and not SAVE_FILE.fullmatch(path.name)
    )
    hint = f" Give one of {listed(inside)}." if inside else ""
    if any(folder.glob("pytorch_model*.bin")):
        hint += " Its pytorch_model*.bin is a pickle: convert that to safetensors."
    names = f"{', '.join(_MAIN_FILES[:-1])} or {_MAIN_FILES[-1]}"
    return CheckpointError(f"{folder} holds no checkpoint: {names} is missing.{hint}")


def _whole(name: str, path: Path, open_file: Callable[[Path], TensorFile]) -> Stored:
    entry = open_file(path).entries.get(name)
    if entry is None:
        raise damaged(path, f"it lacks {name!r}, which {MODEL_INDEX} places there")
    return Stored(name, entry, None, (Chunk(path, whole_box(entry.shape), None),), open_file)
