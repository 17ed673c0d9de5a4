"""Runs test functions on real ranks, under mpiexec, torchrun or msrun, on loopback only.

    RANKS = Ranks(4, "mpiexec")

    @RANKS.test                       # runs on every rank
    def test_sum(): ...

    @RANKS.test_each(["numpy", "torch"])
    def test_move(framework): ...

    tokens = RANKS.add(generate, "tp=4")   # in a test, tokens() is the list of what each rank returned

`run_script` starts any script, for tests of how a job fails.
"""

import contextlib
import functools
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

from tests.support import tracing

ROOT = Path(__file__).parents[2]
JOB_SECONDS = 1200
_STARTUP = Path(__file__).with_name("startup")
# On real ranks these tests reach no code that they do not reach simulated, so coverage is not measured there.
_UNMEASURED = (
    *("capture", "compat", "conformance", "dispatch", "examples", "hf", "ops"),
    *("frameworks/mindspore", "frameworks/torch/autograd", "frameworks/torch/test_capture.py"),
    *("training/fully_shard", "training/plans", "transport/test_composed_ops_on_ranks.py"),
    *("transport/test_ops_on_ranks.py", "tensor/test_routing.py"),
)
_JOBS = {}
is_marked = True  # whether the running test has the mark `processes`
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
    """What a process needs to import the tests, to start quickly, and to keep every engine on loopback."""
    inherited = dict(os.environ)
    if "COVERAGE_PROCESS_CONFIG" in inherited:  # sitecustomize.py chooses the processes to measure
        inherited["DEFERRED_COVERAGE_CONFIG"] = inherited.pop("COVERAGE_PROCESS_CONFIG")
    path = os.pathsep.join(filter(None, [str(ROOT), str(_STARTUP), os.environ.get("PYTHONPATH")]))
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MS_WORKER_IP": "127.0.0.1"}
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # msrun runs "python"
    return {**inherited, "PATH": programs, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **loopback, **(extra or {})}


def _stop(job):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(10)


def _msrun(ranks, arguments, folder):
    if importlib.util.find_spec("mindspore") is None:
        raise ModuleNotFoundError("msrun comes with MindSpore, which is not installed.", name="mindspore")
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
    """Functions that run one after another in a job, which starts when the first result is asked for.

    Create it at the top level of a test module. Starting ranks costs more than most tests do, so all modules that ask
    for the same ranks, launcher and variables share one job, unless `alone` is set.
    """

    def __init__(self, ranks, launcher="mpiexec", env=None, alone=False):
        module = sys._getframe(1).f_globals
        self._id = (module["__file__"], len(module.setdefault("_jobs", [])))
        module["_jobs"].append(self)
        key = self._id if alone else (ranks, launcher, *sorted((env or {}).items()))
        self._job, self._calls = _JOBS.setdefault(key, _Job(ranks, launcher, env)), []

    def add(self, function, *args):
        """Have each rank call ``function(*args)``. Returns a function that gives the results, by rank."""
        self._calls.append((function, args))
        return self._job.add((*self._id, len(self._calls) - 1))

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


class _Job:
    """A function that fails ends the launch, and a new one runs the rest."""

    def __init__(self, ranks, launcher, env):
        self.ranks, self.launcher, self.env = ranks, launcher, env
        self._waiting, self._results, self._failures = [], {}, {}

    def add(self, call):
        """`call` is a module's path, the number of its `Ranks`, and the number of a function there."""
        self._waiting.append(call)
        return lambda: self._result(call)

    def _result(self, call):
        assert is_marked, "Mark this test `processes`, or a second worker will run the whole shared job again."
        while call in self._waiting:
            self._launch(self._waiting)
            self._waiting = [each for each in self._waiting if each not in self._results and each not in self._failures]
        if call in self._failures:
            pytest.fail(self._failures[call], pytrace=False)
        if isinstance(missing := self._results[call][0], ModuleNotFoundError):
            raise missing
        return self._results[call]

    def _launch(self, calls):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "calls").write_bytes(pickle.dumps(calls))
            try:
                status, output = run_script(self.ranks, [*_THIS, "rank", folder], self.launcher, self.env, JOB_SECONDS)
            except AssertionError as timeout:
                status, output = None, str(timeout)
            report = f"{self.launcher} ended with status {status}:\n{output}"
            for index, call in enumerate(calls):
                files = [Path(folder, f"{index}-{rank}") for rank in range(self.ranks)]
                if not all(file.exists() for file in files) or (status != 0 and call == calls[-1]):
                    self._failures.update(dict.fromkeys([call] if Path(folder, "started").exists() else calls, report))
                    return
                self._results[call] = [pickle.loads(file.read_bytes()) for file in files]


@functools.cache
def _test_module(path):
    spec = importlib.util.spec_from_file_location("_".join(Path(path).with_suffix("").parts[-3:]), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_rank(folder):
    import hyper_parallel as hp
    from hyper_parallel.launch.world import current_transport
    from hyper_parallel.tensor.communicate import share_values
    from hyper_parallel.tensor.strict import Why

    warnings.simplefilter("error", hp.FallbackWarning)
    transport = current_transport()
    wanted = pickle.loads(Path(folder, "calls").read_bytes())
    calls = [_test_module(path)._jobs[job]._calls[index] for path, job, index in wanted]
    Path(folder, "started").touch()
    for index, ((path, *_), (function, args)) in enumerate(zip(wanted, calls)):
        is_measured = not any(Path(path).is_relative_to(ROOT / "tests" / each) for each in _UNMEASURED)
        try:
            result = tracing.measuring(is_measured, function, *args)
        except ModuleNotFoundError as missing:
            if missing.name != "mindspore":
                raise
            result = missing  # all ranks lack it alike, so the job can go on with PyTorch's tests
        Path(folder, f"{index}-{transport.rank}").write_bytes(pickle.dumps(result))
        share_values(tuple(range(transport.world_size)), None, Why("the end of a test", "ranks keep in step"))


if __name__ == "__main__":
    if sys.argv[1] == "torchrun":
        _torchrun_on_loopback(sys.argv[2:])
    else:
        _run_rank(*sys.argv[2:])
