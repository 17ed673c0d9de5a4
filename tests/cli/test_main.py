import pytest

import hyper_parallel as hp
from hyper_parallel.cli import run
from hyper_parallel.cli.main import main


@pytest.mark.parametrize(
    ("argv", "said"),
    [(["--version"], hp.__version__), (["--help"], "hyper-parallel run -n 4"), (["run", "--help"], "examples:")],
)
def test_help_and_version(argv, said, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(argv)
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ([], "COMMAND"),
        (["rnu"], "'rnu'"),
        (["run", "job.py"], "-n"),
        (["run", "-n", "2"], "SCRIPT"),
        (["run", "-n", "2", "--timeout", "soon", "job.py"], "'soon' is not a positive number"),
        (["run", "-n", "2", "--timeout", "0", "job.py"], "'0' is not a positive number"),
    ],
)
def test_bad_usage_is_one_line(argv, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    [line] = capsys.readouterr().err.splitlines()
    assert said in line and "--help" in line


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["run", "-n", "2", "absent.py"], "no script 'absent.py'"),
        (["run", "-n", "0", __file__], "Cannot start 0 ranks"),
        (["export", "absent", "out"], "absent does not exist"),
    ],
)
def test_errors_are_one_line_unless_debugging(argv, said, capsys, monkeypatch):
    assert main(argv) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("hyper-parallel: error: ") and said in line
    monkeypatch.setenv("HYPER_PARALLEL_DEBUG", "1")
    with pytest.raises(Exception, match=said):
        main(argv)


def test_run_passes_its_options_on_and_can_be_interrupted(monkeypatch):
    def launch(*arguments, env):
        assert arguments == (3, [run.RUNNER, "-m", "job", "--check", "-n", "1"])
        assert env == {"HYPER_PARALLEL_CHECK": "1", "HYPER_PARALLEL_TIMEOUT": "9"}
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "launch", launch)
    assert main(["run", "-n", "3", "--check", "--timeout", "9", "-m", "--", "job", "--check", "-n", "1"]) == 130
