"""A found plan as text and as a file."""

import json

import pytest

import hyper_parallel as hp
from hyper_parallel.search.patterns import _patterns
from tests.search.models import check_training, mesh_of, mlp, transformer

PLAN = {
    ":input": {"tokens": ("x+y", None)},
    "b.*.q.weight": ({"axes": "y", "groups": 3, "unit": 8}, None),
    "b.*.r:output": [("x", "y", None)],
    "b.0:recompute": True,
}
FOUND = hp.FoundPlan({"x": 2, "y": 2}, PLAN, ("x",), reasons={"b.0:recompute": "größer", "fully_shard": "smaller"})
STORED = """{"format": 1, "mesh": {"x": 2, "y": 2}, "fully_shard": ["x"], "pipeline": null, "micro_batches": 1,
"plan": {":input": {"tokens": ["x+y", null]}, "b.*.q.weight": [{"axes": "y", "groups": 3, "unit": 8}, null],
"b.*.r:output": [["x", "y", null]], "b.0:recompute": true}, "reasons": {}}"""


def test_it_prints_as_python_with_its_reasons():
    names = {}
    exec(str(FOUND), names)
    assert (names["plan"], names["fully_shard"]) == (PLAN, "x") and "# größer" in str(FOUND)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text(FOUND.to_json(path), encoding=encoding, newline="\r\n")
    loaded = hp.FoundPlan.load(path)
    assert loaded == FOUND and loaded.reasons == FOUND.reasons


def test_format_1_opens_and_trains():
    assert hp.FoundPlan.from_json(STORED) == FOUND
    check_training(transformer, hp.FoundPlan({"x": 2, "y": 2}, json.loads(STORED)["plan"], ("x",)))


def test_fields_may_be_edited_in_any_spelling_that_a_file_can_keep():
    edited = {"b.*.q.weight": (hp.Blocked("y", 3, 8), None), ":input": {"tokens": (("x", "y"), None)}}
    found = hp.FoundPlan(FOUND.mesh, PLAN | edited)
    found.fully_shard = "x"
    assert hp.FoundPlan.from_json(found.to_json()) == FOUND
    assert hp.FoundPlan({}, {}, "dp + tp").fully_shard == ("dp", "tp")
    with pytest.raises(TypeError, match="'c' holds a ColumnParallel, which a file cannot"):
        hp.FoundPlan(FOUND.mesh, {"c": hp.ColumnParallel("x")}).to_json()


def test_a_file_in_a_windows_code_page_is_named(tmp_path):
    (tmp_path / "plan.json").write_text(STORED.replace("{}", '{"b": "größer"}'), encoding="cp1252")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        hp.FoundPlan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade"),
        ('"format": 1', '"format": "1"', "as a number"),
        ('"pipeline"', '"pipelines"', "The nearest is 'pipeline'"),
        ('"x": 2', '"x": "2"', "mesh must be sizes by axis"),
        ('"x": 2', '"y": 2', "names 'y' twice"),
        ('"plan"', '"entries"', 'with a "mesh" and a "plan"'),
        ("true}", "true,}", "holds no plan: .* line 3 .* a comma after the last"),
    ],
)
def test_a_spoilt_file_is_named_with_its_fault(tmp_path, old, new, message):
    (tmp_path / "plan.json").write_text(STORED.replace(old, new))
    with pytest.raises(ValueError, match=message):
        hp.FoundPlan.load(tmp_path / "plan.json")


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no file"):
        hp.FoundPlan.load(tmp_path / "plan.json")
    with pytest.raises(hp.LayoutError, match=r"lacks \['y'\]"):
        FOUND.apply(mlp()[0], mesh_of({"x": 2}))
    with pytest.raises(hp.LayoutError, match='Give "axes"'):
        hp.shard_module(mlp()[0], mesh_of({"x": 2}), {"0.weight": ({"axis": "x"}, None)})
    with pytest.raises(TypeError, match="a list of one or more"):
        FOUND.accumulate(mlp()[0], print, [])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"h.{i}.w" for i in range(12)], ["h.*.w"]),
        ([f"h.{i}" for i in range(12)], ["h.[0-9]", "h.1[01]"]),
        ([f"h.{i}" for i in range(32)], ["h.[0-9]", "h.[12][0-9]", "h.3[01]"]),
        (["h.1.w", "h.3.w"], ["h.[13].w"]),
        (["odd[name]"], ["odd[[]name]"]),
    ],
)
def test_patterns_match_just_their_names(names, expected):
    assert _patterns(names, ["odd[name]", *(f"h.{i}{end}" for i in range(12) for end in ("", ".w"))]) == expected
