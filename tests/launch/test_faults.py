"""However a job goes wrong, it ends, says why, and leaves no process behind.

Ranks that do not fail sleep far longer than a test may take, so a job that ends was ended.
"""

import contextlib
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from hyper_parallel.launch import local_job as launching
from hyper_parallel.transport import mpich_memory
from hyper_parallel.transport.errors import JobFailed, LaunchError
from tests.support.processes import environment, run_script

pytestmark = pytest.mark.processes

PRELUDE = """\
import os, signal, subprocess, sys, threading, time
import numpy as np
import hyper_parallel as hp

def start():
    mesh = hp.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    return mesh.get_local_rank(), hp.distribute_tensor(np.arange(4.0), mesh, [hp.Shard(0)])
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "job.py"

    return write


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("1 / 0", 1, ["Rank 1 failed:\nTraceback", "1 / 0", "ZeroDivisionError"]),
        ("exit(3)", 3, ["Rank 1 exited with status 3"]),
        ("raise SystemExit(2)", 2, ["Rank 1 exited with status 2"]),
        ("sys.exit('no data')", 1, ["Rank 1 exited with status 1", "no data"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, ["Rank 1 was killed by SIGKILL"]),
        ("raise KeyboardInterrupt", 130, ["Rank 1 was interrupted"]),
        ("threading.Thread(target=time.sleep, args=(900,)).start(); 1 / 0", 1, ["Rank 1 failed"]),
    ],
)
def test_a_failing_rank_ends_the_job_and_is_named(script, fault, status, said):
    outcome = run_script(2, [script(f"rank, x = start()\nif rank == 1: {fault}\ntime.sleep(900)")], timeout=120)
    assert outcome.status == status
    assert all(text in outcome.output for text in said), outcome.output


def test_a_rank_that_fails_before_it_joins_ends_the_job(script):
    job = script("""
        sys.excepthook = lambda *_: print("the user's own hook")
        if os.environ["PMI_RANK"] == "1": 1 / 0
        start()
    """)
    status, output = run_script(2, [job], timeout=120)
    assert status == 1 and "Rank 1 exited with status 1" in output and "the user's own hook" in output


@pytest.mark.parametrize("leaving", ["sys.exit(0)", "raise SystemExit(0)"])
def test_waiting_for_a_rank_that_has_left_raises(script, leaving):
    job = script(f"rank, x = start()\nif rank == 1: {leaving}\nx.full_tensor()")
    status, output = run_script(2, [job], timeout=120)
    assert status == 1, output
    assert "Rank 1 has exited, so it will never join all_gather over tp" in output and "job.py:10" in output


def test_so_does_waiting_for_a_reduction_in_the_background(script):
    job = script("""
        from tests.transport.test_handles import started
        rank, x = start()
        total = x.sum()
        whole = total.layout.with_pending(())
        started(total, whole).wait()
        if rank == 0:
            started(total, whole).wait()
    """)
    status, output = run_script(2, [job], env={"HYPER_PARALLEL_CHECK": "0"}, timeout=120)  # or a poll notices first
    assert status == 1 and "Rank 1 has exited, so it will never join all_reduce over tp" in output


def test_a_caught_exit_a_failing_child_and_an_early_finish_are_no_faults(script):
    job = script("""
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
        try:
            sys.exit(5)
        except SystemExit as caught:
            assert caught.code == 5
        if os.fork() == 0:
            1 / 0
        os.wait()
        rank, x = start()
        x.full_tensor()
        time.sleep(0.3 * rank)
        print("done", rank, sys.argv[1:])
        sys.exit()
    """)
    status, output = run_script(2, [job, "-n", "--help", "a b"], timeout=120)
    assert status == 0 and "hyper_parallel:" not in output
    assert all(f"done {rank} ['-n', '--help', 'a b']" in output for rank in range(2))


def test_a_long_wait_names_the_op_the_line_and_the_group(script):
    job = script("rank, x = start()\ntime.sleep(900 * rank)\nx.full_tensor()")
    status, output = run_script(2, ["--timeout", "0.5", job], timeout=120)
    assert status == 1, output
    assert (
        f"Rank 0 timed out after 0.5 s in all_gather over tp (the group of ranks 0, 1) for full_tensor at {job}:10"
        in output
    )


PRINT_QUEUES = "print(*{line.split()[5] for line in open('/proc/self/maps') if 'mpich_shm' in line}, flush=True)"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_failure_ends_a_job_under_a_bare_mpiexec_too_and_leaves_no_shared_memory(script):
    job = script(f"rank, x = start()\nif rank == 1: {PRINT_QUEUES}; 1 / 0\ntime.sleep(900)")
    command = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", "2", sys.executable, job]
    env = environment({"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"})
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0 and "Rank 1 failed" in done.stderr
    [queues] = re.findall(r"/dev/shm/\w+", done.stdout)
    assert not os.path.exists(queues)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_shared_memory_of_a_dead_job_with_the_same_process_id_does_no_harm(tmp_path, monkeypatch):
    start, left = subprocess.Popen, []

    def start_after_a_dead_job(*args, **kwargs):
        job = start(*args, **kwargs)
        left.append(Path("/dev/shm", f"{mpich_memory._stem(job.pid)}_0"))
        left[0].write_text("stale")
        return job

    monkeypatch.setattr(subprocess, "Popen", start_after_a_dead_job)
    code = textwrap.dedent(f"""
        import os, time
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 1: {PRINT_QUEUES}; os._exit(3)
        time.sleep(900)
    """)
    with open(tmp_path / "out", "w") as out, pytest.raises(JobFailed, match="Rank 1 exited with status 3"):
        launching.launch(2, ["-c", code], stdout=out)
    assert (tmp_path / "out").read_text().split() == [str(left[0])] and not left[0].exists()


@pytest.mark.parametrize("safe_path", ["", "1"])
@pytest.mark.parametrize("program", [["app/__main__.py"], ["app"], ["-m", "app"], ["-m", "absent"]], ids=" ".join)
def test_the_runner_shows_a_program_what_python_does(tmp_path, program, safe_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(
        "import atexit, sys\n"
        "print(sys.argv, sys.path, __name__, __file__, __package__)\n"
        "atexit.register(lambda: print(vars(sys.modules['__main__']) is globals()))\n"
        "raise SystemExit(3)\n"
    )
    options = {"cwd": tmp_path, "env": environment({"PYTHONSAFEPATH": safe_path}), "capture_output": True}
    found, wanted = (
        subprocess.run([sys.executable, *runner, *program, "-x"], **options) for runner in ([launching.RUNNER], [])
    )
    assert (found.returncode, found.stdout, found.stderr) == (wanted.returncode, wanted.stdout, wanted.stderr)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_stopping_the_command_leaves_no_process(tmp_path, number):
    (tmp_path / "stubborn.py").write_text(
        "import os, signal, subprocess, sys, time\n"
        f"if {number == signal.SIGTERM}: signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "child = subprocess.Popen(['sleep', '900'])\n"
        "os.write(1, f'{os.getpid()} {os.getppid()} {os.getpgid(0)} {child.pid}\\n'.encode())\n"
        "time.sleep(900)\n"
    )
    command = [sys.executable, "-m", "hyper_parallel", "run", "-n", "2", tmp_path / "stubborn.py"]
    hears_interrupts = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), preexec_fn=hears_interrupts, **pipes) as job:
        pids = (job.stdout.readline() + job.stdout.readline()).split()
        job.send_signal(number)
        _, errors = job.communicate(timeout=120)
    assert len(pids) == 8
    if number != signal.SIGKILL:
        assert job.returncode == 128 + number and f"stopped by {number.name}" in errors
    deadline = time.monotonic() + 60  # a killed process closes its pipes a moment before it is gone
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


def test_launch_passes_settings_and_redirects_output(tmp_path):
    with open(tmp_path / "out", "w") as out:
        code = "import os; os.write(1, (os.environ['PMI_RANK'] + os.environ['WORD'] + ' ').encode())"
        launching.launch(3, ["-c", code], env={"WORD": "x"}, stdout=out)
    assert sorted((tmp_path / "out").read_text().split()) == ["0x", "1x", "2x"]


def test_a_launcher_that_fails_is_quoted(tmp_path, monkeypatch):
    broken = tmp_path / "mpiexec"
    broken.write_text("#!/bin/sh\necho out of descriptors\nexit 7\n")
    os.chmod(broken, 0o700)
    monkeypatch.setattr(launching, "_find_launcher", lambda: str(broken))
    with pytest.raises(JobFailed, match=r"status 7\. out of descriptors"):
        launching.launch(2, ["-c", ""])


def test_a_missing_engine_is_named(monkeypatch):
    monkeypatch.setattr(launching.shutil, "which", lambda *_, **__: None)
    with pytest.raises(LaunchError, match=r"needs mpiexec\.gforker.*\.\[mpi\].. in your clone"):
        launching.launch(2, ["-c", ""])


def test_a_monitor_reports_its_rank_and_ends_the_job_when_the_launcher_is_gone(monkeypatch):
    killed, (ours, theirs), threads = threading.Event(), socket.socketpair(), set(threading.enumerate())
    monkeypatch.setattr(os, "killpg", lambda *_: killed.set())
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("PMI_RANK", "5")
    monkeypatch.setenv("PMI_SIZE", "8")
    command = ["sh", "-c", "exit $((RANK_SIZE - RANK_ID))"]
    gate = os.open(os.devnull, os.O_RDONLY)
    monkeypatch.setattr(sys, "argv", ["monitor", str(theirs.fileno()), str(gate), "1", "2", *command])
    try:
        runpy.run_module("hyper_parallel.launch.rank_monitor", run_name="__main__")
        assert ours.recv(100) == b"5 3\n" and not killed.is_set()
    finally:
        ours.close()
        for thread in set(threading.enumerate()) - threads:
            thread.join()  # the real killpg must not come back while the monitor's thread lives
        theirs.close()
        os.close(gate)
        monkeypatch.undo()
    assert killed.is_set()


def test_a_failure_under_torchrun_names_the_rank(script):
    job = script("rank, x = start()\nif rank == 1: 1 / 0\ntime.sleep(900)")
    status, output = run_script(2, [job], "torchrun")
    assert status != 0 and all(text in output for text in ("Rank 1 failed:", "Traceback", "ZeroDivisionError"))
