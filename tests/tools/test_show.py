import sys
from types import SimpleNamespace

import numpy as np
import pytest

import hyper_parallel as hp

GRID = hp.Layout((2, 3), ("dp", "tp"))


@pytest.fixture
def drawn(capsys, monkeypatch):
    """The lines that `show` prints into a pipe, with runs of spaces and rules folded."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def draw(*args, **kwargs):
        hp.show(*args, **kwargs)
        return [" ".join(line.replace("│", " ").split()) for line in capsys.readouterr().out.splitlines()]

    return draw


def test_uneven_shards(drawn):
    lines = drawn(hp.distribute_tensor(np.ones((5, 7)), GRID("dp", "tp")))
    assert {"dim 0 \\ dim 1 0:3 3:6 6:7", "0:3 0 1 2", "3:5 3 4 5", "5 (2, 1) [3:5, 6:7]"} <= set(lines)
    assert lines[-1] == "A rank holds 2 to 9 of 35 elements."


def test_blocked_pending_and_empty_shards(drawn):
    lines = drawn(GRID(hp.Blocked("tp", groups=2)).with_partial("dp", "max"), (4,))
    assert {"ranks 0+3 1+4 0+3 1+4", "0+3 (2,) [0:1|2:3]", "2+5 (0,) empty"} <= set(lines)
    assert "pending max over dp" in lines[-1]


def test_any_rank_and_layouts_without_a_shape(drawn):
    assert "0, 1, 2, 3, 4, 5 () []" in drawn(GRID())
    assert "7 (2, 2, 2, 2) [2:4, 0:2, 2:4, 2:4]" in drawn(hp.Layout((2, 2, 2), ("a", "b", "c"))("a", None, "b", "c"))
    assert drawn(GRID(hp.Blocked("dp", sizes=(1, 2)), hp.Blocked("tp", unit=4)))[0].startswith("[3@dp(1,2), 12@tp]")


def test_a_large_mesh_is_summarised(drawn):
    lines = drawn(hp.Layout((128, 32), ("dp", "tp"))("dp", None), (1024, 8))
    assert len(lines) < 40
    assert "1016:1024 4064, ..., 4094, 4095" in lines


def test_a_move_has_the_bytes_of_a_real_one(drawn):
    x = hp.distribute_tensor(np.ones((5, 7), np.int16), GRID("dp", "tp"))
    with hp.trace() as traced:
        x.redistribute(GRID("tp", None))
    lines = drawn(x, to=GRID("tp", None))
    assert lines[-2].startswith(f"all_to_all dp,tp [5@tp, 7] {traced.bytes} B")
    assert drawn(GRID(None), (6,), to=GRID("tp"))[-1] == "The move needs no communication."
    assert "(10.0 TiB)" in drawn(GRID(("dp", "tp")), (2**40,), to=GRID(None), dtype="bfloat16")[-1]


def test_a_terminal_gets_colour(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    hp.show(GRID("tp"))
    assert "\x1b[30;48;" in capsys.readouterr().out


def test_a_notebook_gets_html_with_names_as_text(monkeypatch):
    shown = []
    display = SimpleNamespace(display_html=lambda html, raw: shown.append(html))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    hp.show(hp.Layout((2,), ("<b>[red]",))("<b>[red]"))
    assert "&lt;b&gt;[red]" in shown[0]
    assert "background-color: #a6cee3" in shown[0]


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="got ndarray"):
        hp.show(np.ones(2))
    with pytest.raises(hp.LayoutError, match="Unknown element type 'fp32'"):
        hp.show(GRID("tp"), dtype="fp32")
