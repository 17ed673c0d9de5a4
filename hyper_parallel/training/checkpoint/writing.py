"""Writes a planned save, at once or on a thread of its own.

The thread runs no collective, which would race with those of training, and touches no framework. So the ranks meet in
the folder: each leaves a report beside its data file, and rank 0 commits once it has them all. It then deletes the
lock file, or writes into it why it could not. `PendingSave.wait` takes the same steps with collectives in between, and
finds done whatever the thread has done.
"""

import atexit
import contextlib
import errno
import functools
import json
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from hyper_parallel.base.tree import Json, JsonObject
from hyper_parallel.launch import settings
from hyper_parallel.launch.faults import FAULTS
from hyper_parallel.launch.world import current_transport
from hyper_parallel.training.checkpoint.boxes import Box, box_shape, checksum, global_indices
from hyper_parallel.training.checkpoint.errors import CheckpointError, together
from hyper_parallel.training.checkpoint.files import read_json, written
from hyper_parallel.training.checkpoint.folder import LOCK, LockedFolder, data_file, report_file
from hyper_parallel.training.checkpoint.tensor_file import Entry, write_tensors

T = TypeVar("T")

Chunks = list[tuple[str, JsonObject]]
"""Chunks as the index lists them, each with its tensor's name."""

Values = Callable[[int, str], np.ndarray]
"""Gives a hosted rank's box of the tensor with a name. It is asked once for each."""

_LONGEST_NAP = 0.25  # seconds between looks at the folder

_unfinished: list["PendingSave"] = []  # at most one, since a save begins by waiting for the last
_failed_at_exit = threading.Event()


class SavePlan(NamedTuple):
    """What all ranks have agreed to write."""

    folder: Path
    number: int
    state: Json
    tensors: JsonObject  # as the index lists them, but for their chunks
    duties: Mapping[int, Mapping[str, tuple[Entry, Box]]]  # the boxes of tensors that each rank writes


class _Once(Generic[T]):
    """A step that runs when it is first called, and later ends in the same way. It then holds none of its inputs."""

    def __init__(self, step: Callable[..., T]) -> None:
        self._steps = [step]
        self._outcome: Future[T] = Future()

    def __call__(self, *args: object) -> T:
        if self._steps:
            try:
                self._outcome.set_result(self._steps.pop()(*args))
            except BaseException as error:
                self._outcome.set_exception(error)
        return self._outcome.result()


class _OvertakenError(Exception):
    """`PendingSave.wait` has been called, and does the rest."""


class PendingSave:
    """A save that may still be under way. It completes by itself, whether or not `wait` is called."""

    def __init__(self, plan: SavePlan, locked: LockedFolder | None, values: Values, *, background: bool) -> None:
        """Only rank 0 has `locked`. Unless it is to write in the `background`, nothing happens before `wait`."""
        self.folder, self._plan, self._locked, self._rank = plan.folder, plan, locked, current_transport().rank
        self._op = f"hp.save(wait=False) to {plan.folder}" if background else "hp.save"
        self._write = _Once(functools.partial(self._write_files, values))
        self._commit, self._finish = _Once(self._write_index), _Once(self._finish_together)
        self._is_awaited = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hp.save", daemon=False)  # Python's exit waits for it
        if background:
            self._thread.start()
            _unfinished.append(self)

    def wait(self) -> None:
        """Return once the checkpoint is complete, or raise a `CheckpointError`. All ranks call this together."""
        if self in _unfinished:
            try:
                self._is_awaited.set()
                self._thread.join()
            finally:
                self._is_awaited.clear()  # if the wait is interrupted, the thread carries on
            _unfinished.remove(self)
        self._finish()

    def _finish_together(self) -> None:
        try:
            chunks = together(self._op, self._write)
            together(self._op, lambda: self._commit(chunks))
        except CheckpointError:
            together(self._op, self._abandon)  # no rank raises, and so ends the job, before the files are gone
            raise
        finally:
            if self._locked is not None:
                self._locked.unlock()

    # The steps

    def _write_files(self, values: Values) -> Chunks:
        """Write a file for each hosted rank that has a duty."""
        ranks = [rank for rank in sorted(self._plan.duties) if self._rank in (None, rank)]
        return [chunk for rank in ranks for chunk in self._write_file(rank, values)]

    def _write_file(self, rank: int, values: Values) -> Chunks:
        file, duty, chunks = data_file(self._plan.number, rank), self._plan.duties[rank], []

        def summed(name: str) -> np.ndarray:
            array, (_, box) = values(rank, name), duty[name]
            total = checksum(array, global_indices(box))
            chunks.append((name, {"file": file, "box": box, "checksum": f"{total:016x}"}))
            return array

        entries = {name: Entry(entry.dtype, box_shape(box)) for name, (entry, box) in duty.items()}
        write_tensors(self.folder / file, entries, summed)
        return chunks

    def _write_index(self, rows: list[Chunks]) -> None:
        if self._locked is None:
            return
        plan = self._plan
        tensors = {name: {**item, "chunks": []} for name, item in plan.tensors.items()}
        for name, chunk in (pair for row in rows for pair in row):
            tensors[name]["chunks"].append(chunk)
        self._locked.commit(plan.state, tensors, {data_file(plan.number, rank) for rank in plan.duties})

    def _abandon(self) -> None:
        if self._locked is not None:
            self._locked.abandon()

    # The same steps in the background

    def _run(self) -> None:
        try:
            if self._locked is not None:
                self._lead()
            else:
                self._follow()
        except _OvertakenError:
            pass
        except Exception as error:
            self._fail(str(error) or type(error).__name__)

    def _lead(self) -> None:
        plan, rows = self._plan, [self._write()]
        reports = {report_file(plan.number, rank): rank for rank in plan.duties if self._rank not in (None, rank)}
        self._poll(lambda: reports.keys() <= set(os.listdir(self.folder)), "The other ranks did not write their files")
        for name, rank in reports.items():
            report = read_json(self.folder / name)
            if "problem" in report:
                raise CheckpointError(f"On rank {rank}: {report['problem']}")
            rows.append(report["chunks"])
        self._commit(rows)

    def _follow(self) -> None:
        try:
            chunks = self._write()
        except Exception as error:
            with contextlib.suppress(CheckpointError):  # the disk may be full
                self._report({"problem": str(error)})
            raise
        self._report({"chunks": chunks})
        self._poll(self._is_committed, "Rank 0 did not write the index")

    def _report(self, report: JsonObject) -> None:
        if self._rank is not None and self._rank in self._plan.duties:
            with written(self.folder / report_file(self._plan.number, self._rank)) as file:
                file.write(json.dumps(report).encode())

    def _is_committed(self) -> bool:
        try:
            problem = (self.folder / LOCK).read_text("utf-8", errors="replace")
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ESTALE)
        if problem:
            raise CheckpointError(problem)
        return False

    def _poll(self, is_done: Callable[[], bool], complaint: str) -> None:
        """Wait for other ranks: for as long as the program runs, and then for the job's timeout."""
        nap, limit, last_alive = 0.001, settings.timeout(), time.monotonic()
        while not is_done():
            if self._is_awaited.wait(nap := min(2 * nap, _LONGEST_NAP)):
                raise _OvertakenError
            if threading.main_thread().is_alive():
                last_alive = time.monotonic()
            elif time.monotonic() - last_alive > limit:
                raise CheckpointError(f"{complaint} within HYPER_PARALLEL_TIMEOUT, {limit:g} s, of the program's end.")

    def _fail(self, problem: str) -> None:
        """Say so at once. If the program ends without hearing of it, make the process fail."""
        if self._locked is not None:
            self._locked.post(problem)
        if not self._is_awaited.is_set():
            logging.getLogger("hyper_parallel").error("%s failed: %s", self._op, problem)
        while threading.main_thread().is_alive():
            if self._is_awaited.wait(_LONGEST_NAP):
                return
        self._abandon()
        FAULTS.fail(1, "ends without its last checkpoint.")
        print(f"CheckpointError: {self._op} failed: {problem}", file=sys.stderr)
        _failed_at_exit.set()
        if multiprocessing.parent_process() is not None:  # which may run no exit handlers
            _exit_if_failed()


def finish_saves(of: Path | None = None) -> None:
    """Wait for the save that is under way, or only for one that `of`, a folder or a file in it, belongs to."""
    for pending in list(_unfinished):
        if of is None or pending.folder.resolve() in (of.resolve(), of.resolve().parent):
            pending.wait()


@atexit.register  # on import, so that the handlers of the program and of the transport run first
def _exit_if_failed() -> None:
    """Python lets nothing else change the exit status."""
    if _failed_at_exit.is_set():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(FAULTS.status or 1)
