import contextlib
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import hyper_parallel as hp
from hyper_parallel.cli import calibrate
from hyper_parallel.cli.main import build_parser, main
from hyper_parallel.launch.world import current_transport, using_transport
from hyper_parallel.tools import calibration
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

RANKS = Ranks(2, "mpiexec")
BRIEF = {
    "_ROUNDS": 3,
    "_LONG_ENOUGH": 1e-3,
    "_WIDTH": (64, 64),
    "_LAYERS": 2,
    "_ACTIVATIONS": 5,
    "_MOST_BYTES": (2**19, 2**19),
}


def on_ranks(flags):
    """The status, all that was printed, and the machine in the file."""
    said = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(calibration, **BRIEF):
        path = Path(folder, "measured.json")
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            status = main(["calibrate", "-o", str(path), *flags.split()])
        return status, said.getvalue(), path.exists() and hp.Machine.load(path)


CASES = {
    "within_node": "",
    "between_nodes": "--per-node 1 --dtype BF16",
    "tp": "--mesh dp=1 tp=2 --framework MindSpore",
}
MEASURED = {link: RANKS.add(on_ranks, flags) for link, flags in CASES.items()}
MISCOUNTED = RANKS.add(on_ranks, "-n 3")


@pytest.mark.processes
@pytest.mark.parametrize("link", CASES)
def test_the_first_rank_writes_a_machine_that_a_dry_run_takes(link):
    (status, said, machine), other = MEASURED[link]()
    assert (status, other) == (0, (0, "", False))
    assert f"Measuring the links of {link} ..." in said and "GFLOP/s" in said
    assert [list(machine.bandwidth), list(machine.latency), list(machine.bandwidth_of["all_reduce"])] == [[link]] * 3
    assert not machine.asynchronous and machine.flops < hp.Machine().flops / 10

    def step(mesh):
        hp.ones(2**20, mesh, [hp.Shard(0)]).full_tensor()

    report = hp.dry_run(lambda mesh: mesh, step, {"tp": 2}, framework="numpy", machine=machine)
    assert report.exposed_seconds == pytest.approx(
        machine.collective_overhead + machine.latency[link] + 2**21 / machine.bandwidth[link]
    )


@pytest.mark.processes
def test_a_launcher_decides_the_ranks():
    assert all(status == 1 and "started 2 ranks, but -n is 3" in said for status, said, _ in MISCOUNTED())


def test_nodes_must_be_runs_of_ranks(monkeypatch):
    monkeypatch.setattr(calibration, "share_values", lambda *_: ["a", "b", "a", "b"])
    with using_transport(current_transport()), pytest.raises(ValueError, match="Give --per-node or --mesh"):
        calibration.node_mesh("cpu", None)


def test_without_a_launcher_it_starts_ranks_with_the_same_request(monkeypatch):
    started = []
    monkeypatch.setattr(calibrate, "launch", lambda ranks, arguments: started.append((ranks, arguments[3:])))
    assert main(["calibrate", "--mesh", "2", "x", "3", "--device", "GPU", "--output=-a.json"]) == 0
    assert main(["calibrate"]) == 0
    first, second = (build_parser().parse_args(arguments) for _, arguments in started)
    assert [ranks for ranks, _ in started] == [6, 2]
    assert (first.mesh, first.device, first.dtype, first.output.name) == (
        ["2", "x", "3"],
        "cuda",
        "bfloat16",
        "-a.json",
    )
    assert (second.per_node, second.framework, second.dtype) == (2, "torch", "float32")


@pytest.mark.skipif(not EXHAUSTIVE, reason="takes half a minute")
@pytest.mark.processes
def test_on_ranks_of_its_own(tmp_path):
    assert main(["calibrate", "-n", "4", "--per-node", "2", "-o", str(tmp_path / "machine.json")]) == 0
    assert set(hp.Machine.load(tmp_path / "machine.json").on({"dp": 2, "tp": 2}).latency) == {"dp", "tp"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 1", "no link to measure"),
        ("-n 3 --mesh dp=2", "but the job has 3"),
        ("-n 3 --per-node 2", "do not fill nodes of 2"),
        ("--device tpu", "Unknown device type"),
        ("-o no/such/machine.json", "Cannot write"),
        ("--framework mindspore", 'pip install ".[mindspore]"'),
    ],
)
def test_errors_take_one_line(monkeypatch, capsys, flags, message):
    monkeypatch.setitem(sys.modules, "mindspore", None)
    assert main(["calibrate", *flags.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
