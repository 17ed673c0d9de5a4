import numpy as np
import pytest

from hyper_parallel.cli import info
from hyper_parallel.cli.main import main


def test_it_lists_frameworks_engines_and_devices(capsys, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # the probes run none of our code
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["numpy"] == np.__version__
    assert "engines: gloo" in lines["torch"]
    assert "engines: mccl" in lines["mindspore"]
    assert "devices: cpu" in lines["mindspore"]


def test_it_says_what_is_missing_or_broken(capsys, monkeypatch):
    monkeypatch.setattr(info, "_EXTRAS", {"no_such_package": "some", "numpy": None})
    monkeypatch.setattr(info, "_PROBES", {"numpy": "raise ImportError('no libblas')"})
    assert main(["info"]) == 1
    text = capsys.readouterr().out
    assert "not installed (the extra [some] has it)" in text
    assert "Problem: numpy is installed but does not load (ImportError: no libblas)" in text


@pytest.mark.parametrize(
    ("versions", "remedy"),
    [
        ({"mindspore": "2.10.0", "numpy": "2.1.3"}, "numpy<2"),
        ({"mindspore": "2.9.0", "numpy": "1.26.4"}, "mindspore==2.10.*"),
        ({"torch": "2.9.1+cpu", "mindspore": None, "numpy": "2.1.3"}, "torch>=2.11"),
        ({"torch": "2.15.0"}, "torch>=2.11,<2.15"),
        ({"mpi4py": "4.1.0"}, "pip install mpich"),
    ],
)
def test_known_bad_mixes(versions, remedy, monkeypatch):
    monkeypatch.setenv("PATH", "")
    [problem] = info.bad_mixes(versions)
    assert remedy in problem
