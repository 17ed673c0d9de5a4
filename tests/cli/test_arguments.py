import pytest

from hyper_parallel.cli.arguments import parse_mesh


@pytest.mark.parametrize(
    "text", ["dp=2,tp=3", " dp = 2 , tp = 3 ", "dp=2 tp=3", "dp=2xtp=3", "dp=2 x tp=3", "2x3", "2 X 3", "2,3", "2 3"]
)
def test_spellings_of_one_mesh(text):
    mesh = parse_mesh(text)
    assert (mesh.shape, mesh.mesh_dim_names) == ((2, 3), ("dp", "tp"))


@pytest.mark.parametrize(
    ("text", "names"), [("4", ("tp",)), ("2x2x2", ("dp", "sp", "tp")), ("y=2 x=2 xy=2", ("y", "x", "xy"))]
)
def test_names(text, names):
    assert parse_mesh(text).mesh_dim_names == names


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "neither a size"),
        ("tp=-1", "neither a size"),
        ("2x", "neither a size"),
        ("tp=0", "has no ranks"),
        ("tp=2,tp=2", "names tp twice"),
        ("dp=2,2", "only some"),
        ("2x2x2x2", "4 axes need names"),
        ("tp=99999999999", "ranks"),
    ],
)
def test_errors_take_one_line(text, problem):
    with pytest.raises(ValueError, match=problem) as caught:
        parse_mesh(text)
    assert "\n" not in str(caught.value)
