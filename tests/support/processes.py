"""Runs test functions on real ranks, under mpiexec, torchrun or msrun, on loopback only.

    RANKS = Ranks(4, "mpiexec")

    @RANKS.test                       # runs on every rank; all tests of RANKS share one launch
    def test_sum(): ...

    @RANKS.test_each(["numpy", "torch"])
    def test_move(framework): ...

    tokens = RANKS.add(generate, "tp=4")   # in a test, tokens() is the list of what each rank returned

`run_script` starts any script, for tests of how a job fails.
"""

import contextlib
import gc
import importlib.util
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
_THIS = ["-m", "tests.support.processes"]


class Outcome(NamedTuple):
    status: int
    output: str  # stdout and stderr of the launcher and all ranks


def run_script(ranks, arguments, launcher="mpiexec", env=None, timeout=300):
    """Run ``python ARGUMENTS...`` (a script, or -m and a module) on `ranks` processes."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w") as output:
        command = [sys.executable, *map(str, _COMMANDS[launcher](ranks, list(arguments), folder))]
        job = subprocess.Popen(
            command,
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(timeout)
        finished = job.poll() is not None
        _stop(job)
        logs = [Path(output.name), *sorted(Path(folder).glob("*.log"))]
        text = "".join(log.read_text(errors="replace") for log in logs)
    assert finished, f"{launcher} did not end within {timeout} s:\n{text}"
    return Outcome(job.returncode, text)


def environment(extra=None):
    """What a process needs to import the tests, and to keep every engine on loopback."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MS_WORKER_IP": "127.0.0.1"}
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # msrun runs "python"
    return {**os.environ, "PATH": programs, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **loopback, **(extra or {})}


def _stop(job):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(10)


def _msrun(ranks, arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    sizes = [f"--worker_num={ranks}", f"--local_worker_num={ranks}"]
    options = ["--master_addr=127.0.0.1", f"--master_port={port}", "--join=True", f"--log_dir={folder}"]
    return [Path(sys.executable).with_name("msrun"), *sizes, *options, "python", *arguments]


_COMMANDS = {
    "mpiexec": lambda ranks, arguments, folder: ["-m", "hyper_parallel", "run", "-n", ranks, *arguments],
    "torchrun": lambda ranks, arguments, folder: [*_THIS, "torchrun", f"--nproc-per-node={ranks}", *arguments],
    "msrun": _msrun,
}


def _torchrun_on_loopback(arguments):
    """torchrun's store listens on every interface, unless it finds one to share that is already on its port."""
    from torch.distributed import TCPStore, run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    shared = {"multi_tenant": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = TCPStore(host, port, is_master=True, **shared)
    run.main([f"--master-addr={host}", f"--master-port={store.port}", *arguments])


class Ranks:
    """Functions that run one after another in a single job, which starts when the first result is asked for.

    Create it at the top level of a test module. A function that fails ends the job, and a new one runs the rest.
    """

    def __init__(self, ranks, launcher="mpiexec", env=None, timeout=300):
        self.ranks, self.launcher, self.env, self.timeout = ranks, launcher, env, timeout
        module = sys._getframe(1).f_globals
        self._id = (module["__file__"], len(module.setdefault("_jobs", [])))
        module["_jobs"].append(self)
        self._calls, self._results, self._failures = [], {}, {}

    def add(self, function, *args):
        """Have each rank call ``function(*args)``. Returns a function that gives the results, by rank."""
        index = len(self._calls)
        self._calls.append((function, args))
        return lambda: self._result(index)

    def test(self, function):
        """Make a test that passes if `function` returns on every rank."""
        result = self.add(function)

        def test():
            result()

        return pytest.mark.processes(test)

    def everywhere(self, scenario):
        """Make a test that runs `scenario` simulated, and one that runs it on every rank."""
        on_ranks = self.add(scenario)

        @pytest.mark.parametrize("where", ["simulated", pytest.param("processes", marks=pytest.mark.processes)])
        def test(where):
            scenario() if where == "simulated" else on_ranks()

        return test

    def test_each(self, values):
        """Like `test`, for a function of one argument, with a test for each of `values`."""

        def decorate(function):
            results = [pytest.param(self.add(function, value), id=str(value)) for value in values]

            @pytest.mark.parametrize("result", results)
            def test(result):
                result()

            return pytest.mark.processes(test)

        return decorate

    def _result(self, index):
        while index not in self._results and index not in self._failures:
            self._launch([i for i in range(len(self._calls)) if i not in self._results and i not in self._failures])
        if index in self._failures:
            pytest.fail(self._failures[index], pytrace=False)
        return self._results[index]

    def _launch(self, indices):
        with tempfile.TemporaryDirectory() as folder:
            arguments = [*_THIS, "rank", *self._id, folder, *indices]
            try:
                status, output = run_script(self.ranks, arguments, self.launcher, self.env, self.timeout)
            except AssertionError as timeout:
                status, output = None, str(timeout)
            report = f"{self.launcher} ended with status {status}:\n{output}"
            for index in indices:
                files = [Path(folder, f"{index}-{rank}") for rank in range(self.ranks)]
                if not all(file.exists() for file in files) or (status != 0 and index == indices[-1]):
                    started = Path(folder, "started").exists()
                    self._failures.update(dict.fromkeys([index] if started else indices, report))
                    return
                self._results[index] = [pickle.loads(file.read_bytes()) for file in files]


def _run_rank(path, job, folder, *indices):
    import hyper_parallel as hp
    from hyper_parallel.tensor.communicate import share_values
    from hyper_parallel.tensor.strict import Why
    from hyper_parallel.transport.world import current_transport

    warnings.simplefilter("error", hp.FallbackWarning)
    transport = current_transport()
    spec = importlib.util.spec_from_file_location("tests_on_a_rank", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    calls = module._jobs[int(job)]._calls
    Path(folder, "started").touch()
    for index in indices:
        function, args = calls[int(index)]
        Path(folder, f"{index}-{transport.rank}").write_bytes(pickle.dumps(function(*args)))
        share_values(tuple(range(transport.world_size)), None, Why("the end of a test", "ranks keep in step"))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in conftest.py
    if sys.argv[1] == "torchrun":
        _torchrun_on_loopback(sys.argv[2:])
    else:
        _run_rank(*sys.argv[2:])
