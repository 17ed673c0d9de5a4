import pytest

import hyper_parallel as hp
from hyper_parallel.cli.main import main
from hyper_parallel.cli.show import parse_layout, parse_shape

GRID = hp.Layout((2, 3), ("dp", "tp"))


@pytest.mark.parametrize(
    ("texts", "layout"),
    [
        (["dp,None", "dp none", " dp , NONE ", '("dp", "None")', "[dp, -]", "dp,None,"], GRID("dp", None)),
        (["tp+dp,None", "(tp, dp), None", "((tp,dp),none)", "tp + dp None"], GRID(("tp", "dp"), None)),
        (["None,sum(tp)", "None sum( tp )", "(None,), sum(tp)"], GRID(None).with_partial("tp")),
        (["max(dp,tp)", "() max(dp+tp)"], GRID().with_partial(("dp", "tp"), "max")),
        (["tp:groups=3:unit=64", "tp: groups = 3 :unit=64"], GRID(hp.Blocked("tp", groups=3, unit=64))),
        (["dp:sizes=1/4"], GRID(hp.Blocked("dp", sizes=(1, 4)))),
    ],
)
def test_layouts_as_people_type_them(texts, layout):
    assert [parse_layout(text, GRID.mesh) for text in texts] == [layout] * len(texts)


@pytest.mark.parametrize("text", ["5,7", "5x7", "5 X 7", "(5, 7)", "[5 7]", "5*7"])
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == [5, 7]


def test_a_move(capsys):
    assert main(["show", "--mesh", "dp=2,", "tp=3", "--shape", "5,7", "--layout", "dp,tp", "--to", "tp,None"]) == 0
    elements = hp.plan_redistribution(GRID("dp", "tp"), GRID("tp", None), (5, 7)).elements
    assert capsys.readouterr().out.endswith(f"The move delivers {elements} elements ({4 * elements} B).\n")


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ("5,7", "pp,None", "no axis 'pp'"),
        ("5,7", "tp", "entries for 1 dims"),
        ("5.5", "tp", "is not a shape"),
        ("6", "tp:group=3", "Cannot read 'group=3'"),
    ],
)
def test_errors_take_one_line(shape, layout, message, capsys):
    assert main(["show", "--mesh", "dp=2,tp=3", "--shape", shape, "--layout", layout]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
