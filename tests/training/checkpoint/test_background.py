"""A save that writes while the program goes on, and what saves that fail or are killed leave behind."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.launch.world import current_transport
from hyper_parallel.training.checkpoint import writing
from hyper_parallel.training.checkpoint.folder import LOCK
from tests.support.frameworks import Tensors, floats, to_numpy
from tests.support.processes import Ranks, environment, run_script
from tests.support.sweeps import EXHAUSTIVE
from tests.training.checkpoint.support import from_rank_0, names_in, shared_folder

RANKS = Ranks(3)
LINE = hp.Layout((3,), ("x",))
DATA = floats(4, 6)  # rows split as 2, 2, 0


def state_of(value):
    return {"w": hp.distribute_tensor(DATA * value, LINE("x", None)), "step": value}


def step_in(folder):
    state = hp.load(state_of(0), folder)
    np.testing.assert_array_equal(to_numpy(state["w"]), DATA * state["step"])
    return state["step"]


@contextlib.contextmanager
def held_writer():
    """No file is written before this block ends."""
    released, write = threading.Event(), writing.write_tensors
    with mock.patch.object(writing, "write_tensors", lambda *args: released.wait(30) and write(*args)):
        try:
            yield
        finally:
            released.set()


@contextlib.contextmanager
def full_disk(suffix):
    replace = os.replace

    def failing(source, target):
        if target.name.endswith(suffix):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with mock.patch.object(os, "replace", failing):
        yield


def until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def check_the_state_is_copied(framework):
    fw, run = Tensors(framework), type(current_transport()).run
    line = hp.Layout((current_transport().world_size or 3,), ("x",))
    state = {"w": fw.distribute(DATA, line(None, "x")), "plain": fw(DATA), "steps": [1]}
    threads = set()

    def recording(function):
        return lambda *args: threads.add(threading.current_thread()) or function(*args)

    with (
        shared_folder() as folder,
        mock.patch.object(type(current_transport()), "run", recording(run)),
        mock.patch.object(fw.xp, "to_numpy", recording(fw.xp.to_numpy)),
    ):
        with held_writer():
            pending = hp.save(state, folder, wait=False)
            state["w"] *= 2
            fw.xp.assign(state["plain"], fw(DATA * 0))
            state["steps"].append(2)
            np.testing.assert_array_equal(to_numpy(state["w"]), DATA * 2)
            assert not (folder / "index.json").exists()
            from_rank_0(None)
        until(lambda: LOCK not in names_in(folder))  # with no call of wait
        assert {name.rpartition(".")[2] for name in names_in(folder)} == {"json", "safetensors"}
        pending.wait()
        hp.load(state, folder)
    assert threads == {threading.main_thread()} and state["steps"] == [1]
    for name in ("w", "plain"):
        np.testing.assert_array_equal(to_numpy(state[name]), DATA)


def test_the_state_is_copied_and_the_save_completes_by_itself(fw):
    check_the_state_is_copied(fw.name)


test_it_does_on_ranks_too = RANKS.test_each(["numpy", "torch"])(check_the_state_is_copied)
test_it_does_under_msrun = Ranks(4, "msrun").test_each(["mindspore"])(check_the_state_is_copied)


@RANKS.everywhere
def test_a_save_or_a_load_waits_for_the_last_save():
    with shared_folder() as folder:
        for step in (1, 2, 3):
            hp.save(state_of(step), folder, wait=False)
        assert step_in(folder / "index.json") == 3
        assert {name[:5] for name in names_in(folder)} == {"index", "save3"}


@RANKS.everywhere
def test_an_error_surfaces_once_on_all_ranks_and_the_old_checkpoint_stays():
    with shared_folder() as folder:
        hp.save(state_of(1), folder)
        before = names_in(folder)
        from_rank_0(None)
        for suffix, meet in (
            ("rank1.safetensors", hp.PendingSave.wait),
            ("rank0.safetensors", lambda _: hp.save(state_of(3), folder / "next")),
            ("index.json", lambda _: hp.load(state_of(0), folder)),
        ):
            with full_disk(suffix):
                pending = hp.save(state_of(2), folder, wait=False)
                until(lambda: (folder / LOCK).read_text())
                for call in (meet, hp.PendingSave.wait):
                    with pytest.raises(hp.CheckpointError, match=rf"wait=False.* failed.*{suffix}: No space left"):
                        call(pending)
            assert step_in(folder) == 1 and names_in(folder) == before
            from_rank_0(None)


@RANKS.test
def test_what_can_be_known_at_once_raises_at_once():
    rank = current_transport().rank
    with shared_folder() as folder:
        with pytest.raises(hp.CheckpointError, match="is not the folder that rank 0 sees"):
            hp.save(state_of(1), folder / str(rank), wait=False)
        with pytest.raises(hp.CheckpointError, match=r"wait=\)' differs between ranks"):
            hp.save(state_of(1), folder, wait=bool(rank))


def test_a_load_of_another_folder_does_not_wait_and_the_copy_is_freed(tmp_path, monkeypatch):
    hp.save(state_of(1), tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    state = {"w": DATA.copy()}
    alive = weakref.ref(state["w"])
    with held_writer():
        pending = hp.save(state, "relative", wait=False)
        del state
        assert alive() is None and step_in("other") == 1
        monkeypatch.chdir("other")
    pending.wait()
    np.testing.assert_array_equal(hp.load({}, tmp_path / "relative")["w"], DATA)


def test_what_killed_saves_left_goes_before_the_next_writes(tmp_path):
    hp.save(state_of(1), tmp_path)
    mine = ["notes.partial", "save1-rank0.safetensors.bak", "save7.safetensors"]
    kept = sorted([*names_in(tmp_path), *mine, LOCK])
    for name in (*mine, LOCK, "save2-rank0.safetensors", "save3-rank1.safetensors.partial", "save3-rank2.report"):
        (tmp_path / name).write_text("left")
    with held_writer():
        pending = hp.save(state_of(2), tmp_path, wait=False)
        assert names_in(tmp_path) == kept
    pending.wait()
    assert set(names_in(tmp_path)) == {"index.json", "save4-rank0.safetensors", "save4-rank1.safetensors", *mine}


@pytest.mark.parametrize("index", ["{", '{"format": "hyper_parallel", "version": 2}'])
def test_files_that_an_unreadable_index_may_name_outlast_a_failed_save(index, tmp_path):
    hp.save(state_of(1), tmp_path)
    (tmp_path / "index.json").write_text(index)
    before = names_in(tmp_path)
    with full_disk("index.json"), pytest.raises(hp.CheckpointError, match="No space left"):
        hp.save(state_of(2), tmp_path)
    assert names_in(tmp_path) == before


def test_a_list_named_index_json_is_kept(tmp_path):
    (tmp_path / "index.json").write_text("[1, 2]")
    with pytest.raises(hp.CheckpointError, match="belongs to something else"):
        hp.save(state_of(1), tmp_path)
    assert names_in(tmp_path) == ["index.json"] and (tmp_path / "index.json").read_text() == "[1, 2]"


def test_a_second_job_leaves_a_live_save_alone(tmp_path):
    second = [sys.executable, "-c", "import sys, hyper_parallel as hp; hp.save({}, sys.argv[1])", tmp_path]
    with held_writer():
        pending = hp.save(state_of(1), tmp_path, wait=False)
        assert (
            "Another job is saving" in subprocess.run(second, env=environment(), capture_output=True, text=True).stderr
        )
    assert pending.wait() is None and step_in(tmp_path) == 1


def test_a_file_system_without_locks_will_do(tmp_path):
    with mock.patch.object(os, "lockf", side_effect=OSError(errno.ENOSYS, "no locks")):
        hp.save(state_of(1), tmp_path)
    assert step_in(tmp_path) == 1


UNAWAITED = """
import atexit, os, sys, threading, numpy as np, hyper_parallel as hp
mesh = hp.init_device_mesh("cpu", (2,))
folder, fault, replace = *sys.argv[1:], os.replace
def late(source, target):
    threading.main_thread().join()
    if target.name.endswith(fault):
        raise OSError(28, "No space left")
    replace(source, target)
os.replace = late
atexit.register(print, "handlers ran")
hp.save({"w": hp.distribute_tensor(np.full(4, 2), mesh, [hp.Shard(0)])}, folder, wait=False)
"""
EXITS = [
    (2, "rank1.safetensors", "rank1.safetensors: No space left"),
    (None, "none", "handlers ran"),
    (None, "index.json", "handlers ran"),
    (2, "none", "handlers ran"),
    (2, "report", "report: No space left"),
]


@pytest.mark.processes
@pytest.mark.parametrize(("ranks", "fault", "said"), EXITS if EXHAUSTIVE else EXITS[:3])
def test_the_exit_waits_for_a_save_and_fails_with_it(ranks, fault, said, tmp_path):
    hp.save({"w": np.full(4, 1)}, tmp_path)
    job = ["-c", UNAWAITED, tmp_path, fault]
    if ranks is None:
        done = subprocess.run([sys.executable, *job], env=environment(), capture_output=True, text=True)
        status, output = done.returncode, done.stdout + done.stderr
    else:
        (tmp_path / "job.py").write_text(UNAWAITED)
        status, output = run_script(ranks, [tmp_path / "job.py", *job[2:]])
    assert said in output and bool(status) == ("CheckpointError" in output) == (fault != "none"), output
    assert hp.load({}, tmp_path)["w"].tolist() == [1 if status else 2] * 4


def test_a_save_from_an_exit_handler_is_complete_when_it_returns(tmp_path):
    with mock.patch.object(threading.main_thread(), "is_alive", return_value=False):
        hp.save(state_of(1), tmp_path, wait=False)
    assert "index.json" in names_in(tmp_path) and LOCK not in names_in(tmp_path)
