"""A checkpoint's folder while it is being saved to: the names of the files, the lock, and what may be deleted."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Collection
from io import FileIO
from pathlib import Path

from hyper_parallel.base.tree import Json, JsonObject
from hyper_parallel.training.checkpoint.errors import CheckpointError
from hyper_parallel.training.checkpoint.files import read_json, reading
from hyper_parallel.training.checkpoint.index import FORMAT, INDEX, write_index

LOCK = ".hyper_parallel.lock"
SAVE_FILE = re.compile(r"save(\d+)-rank\d+\.(safetensors|report)(\.partial)?")


def data_file(number: int, rank: int) -> str:
    return f"save{number}-rank{rank}.safetensors"


def report_file(number: int, rank: int) -> str:
    return f"save{number}-rank{rank}.report"


class LockedFolder:
    """Rank 0's hold on a folder for one save. Nothing else deletes files, so none that a live save needs can go."""

    def __init__(self, path: Path) -> None:
        """Make the folder, choose a `number` that no file in it has, and delete what killed saves have left."""
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self._lock = _locked(path / LOCK)
        try:
            self.number = 1 + max(self._files().values(), default=0)
            self._remove_unused()
        except BaseException:
            self.unlock()
            raise

    def commit(self, state: Json, tensors: JsonObject, files: Collection[str]) -> None:
        """Make `files` the checkpoint, and delete the old one."""
        unseen = set(files).difference(self._files())
        if unseen:
            raise CheckpointError(
                f"{self.path / min(unseen)} was written, but rank 0 cannot see it. "
                "Give all ranks the same folder, on a file system that they share."
            )
        write_index(self.path, state, tensors)
        self._remove(lambda name, _: name not in files)
        self.unlock()

    def abandon(self) -> None:
        """Delete this save's files, unless the index has come to name them."""
        if not self._lock.closed:
            with contextlib.suppress(CheckpointError, OSError):
                self._remove_unused()

    def post(self, problem: str) -> None:
        """Tell the ranks that watch the lock file why the save has failed."""
        with contextlib.suppress(OSError):
            self._lock.write(problem.encode(errors="replace"))

    def unlock(self) -> None:
        if not self._lock.closed:
            with self._lock, contextlib.suppress(OSError):
                (self.path / LOCK).unlink()

    def _remove_unused(self) -> None:
        used = self._used()
        self._remove(lambda name, number: number == self.number if used is None else name not in used)

    def _used(self) -> set[str] | None:
        """The files that the index names. None if it is damaged or newer: it may be replaced, but tells nothing."""
        path = self.path / INDEX
        try:
            index = read_json(path)
        except FileNotFoundError:
            return set()
        except CheckpointError:
            if not path.read_bytes().lstrip().startswith(b"["):  # no damage makes a list of it
                return None
            index = {}
        if index.get("format") != FORMAT:
            raise CheckpointError(f"{path} belongs to something else, and would be lost. Save to another folder.")
        with contextlib.suppress(CheckpointError), reading(path):
            return {chunk["file"] for tensor in index["tensors"].values() for chunk in tensor["chunks"]}
        return None

    def _files(self) -> dict[str, int]:
        """The number of the save that wrote each file."""
        return {name: int(match[1]) for name in os.listdir(self.path) if (match := SAVE_FILE.fullmatch(name))}

    def _remove(self, is_chosen: Callable[[str, int], bool]) -> None:
        """What cannot be deleted now goes with the next save."""
        with contextlib.suppress(OSError):
            for name, number in self._files().items():
                if is_chosen(name, number):
                    with contextlib.suppress(OSError):
                        (self.path / name).unlink()


def _locked(path: Path) -> FileIO:
    """An empty file at `path`, with a lock that ends with this process and that its children do not inherit."""
    file = FileIO(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w")
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
        is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # its last holder may just have deleted it
    except OSError as error:
        is_ours = error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT)  # some file systems have no locks
    if not is_ours:
        file.close()
        raise CheckpointError(f"Another job is saving to {path.parent}. Wait for it to end, or save to another folder.")
    file.truncate(0)
    return file
