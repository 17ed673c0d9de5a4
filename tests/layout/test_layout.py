import copy
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base.dtypes import dtype_named
from hyper_parallel.layout.split import Split
from hyper_parallel.tools.layout_cases import MESHES, layouts_of

LAYOUT = hp.Layout((2, 2, 2), ("dp", "sp", "mp"))
FOUR = hp.Layout((4,), ("tp",))


def held(layout, dim=0):
    return [layout.local_indices(dim, rank).tolist() for rank in sorted(layout.rank_list)]


def test_maps():
    layout = LAYOUT("dp", None, ("mp", "sp"))
    assert LAYOUT("dp", "mp").tensor_map == (2, 0)
    assert layout.tensor_map == (2, -1, (0, 1))
    assert layout.alias_tensor_map == ("dp", "None", ("mp", "sp"))
    assert (LAYOUT().tensor_map, LAYOUT().ndim, layout.shape) == ((), 0, None)
    assert layout.with_shape((4, 3, 8)).to_dict() == {
        "mesh_shape": (2, 2, 2),
        "alias_name": ("dp", "sp", "mp"),
        "rank_list": tuple(range(8)),
        "tensor_map": (2, -1, (0, 1)),
        "alias_tensor_map": ("dp", "None", ("mp", "sp")),
        "partial": (None, None, None),
        "shape": (4, 3, 8),
    }
    assert LAYOUT.to_dict()["tensor_map"] is None


@pytest.mark.parametrize(
    ("layout", "size", "indices"),
    [
        (FOUR("tp"), 5, [[0, 1], [2, 3], [4], []]),
        (hp.Layout((2,), ("tp",), (1, 0))("tp"), 3, [[2], [0, 1]]),
        (hp.Layout((2, 2), ("a", "b"))(("a", "b")), 5, [[0, 1], [2], [3], [4]]),
        (hp.Layout((2, 2), ("a", "b"))(("b", "a")), 5, [[0, 1], [3], [2], [4]]),
        (FOUR(hp.Blocked("tp", groups=2)), 6, [[0, 3], [1, 4], [2, 5], []]),
        (FOUR(hp.Blocked("tp", unit=3)), 7, [[0, 1, 2], [3, 4, 5], [6], []]),
        (FOUR(hp.Blocked("tp", groups=2, unit=2)), 8, [[0, 1, 4, 5], [2, 3, 6, 7], [], []]),
        (FOUR(hp.Blocked("tp", sizes=(0, 3, 0, 1))), 4, [[], [0, 1, 2], [], [3]]),
        (FOUR(hp.Blocked("tp", groups=3)), 0, [[], [], [], []]),
    ],
)
def test_which_indices_each_rank_holds(layout, size, indices):
    assert held(layout.with_shape((size,))) == indices


@pytest.mark.parametrize("mesh", MESHES, ids=repr)
def test_every_spelling_round_trips(mesh):
    for layout in layouts_of(mesh, (6, 5), dtype_named("float32")):
        assert layout(*layout.alias_tensor_map).with_shape((6, 5)) == layout.with_pending(())
        assert hp.Layout.from_placements(layout.mesh, layout.placements, 2).with_shape((6, 5)) == layout
        assert pickle.loads(pickle.dumps(layout)) == copy.deepcopy(layout) == layout
        assert layout.local_sizes().tolist() == [np.prod(layout.local_shape(rank)) for rank in layout.rank_list]


def test_equal_bounds_are_equal_layouts():
    even = FOUR("tp").with_shape((8,))
    for entry in (("tp",), ["tp"], hp.Blocked("tp"), hp.Blocked("tp", unit=2), hp.Blocked("tp", sizes=(2, 2, 2, 2))):
        assert FOUR(entry).with_shape((8,)).interned() is even.interned()
    assert FOUR(hp.Blocked("tp", unit=4)).with_shape((8,)).alias_tensor_map == (hp.Blocked("tp", sizes=(4, 4, 0, 0)),)
    assert even != FOUR("tp")
    assert even.with_shape((5,)) == FOUR("tp").with_shape((5,))


def test_sub_axes_join_again():
    high, low = FOUR.mesh.axis("tp").divided(2)
    matrix = hp.Layout.of(FOUR.mesh, [Split.chunked(2, [high]), Split.chunked(4, [low])])
    assert held(matrix, 0) == [[0], [0], [1], [1]]
    assert held(matrix, 1) == [[0, 1], [2, 3], [0, 1], [2, 3]]
    assert Split.of(matrix.splits[0].factors + matrix.splits[1].factors) == FOUR("tp").with_shape((8,)).splits[0]
    assert repr(matrix.alias_tensor_map[1]) == "Blocked(4@tp//1%2)"
    with pytest.raises(hp.LayoutError, match="both split and pending"):
        _ = hp.Layout.of(FOUR.mesh, matrix.splits[:1], [(low, "sum")]).placements
    with pytest.raises(hp.LayoutError, match="other sizes"):
        hp.Layout((2,), ("tp",))(*matrix.alias_tensor_map)


def test_placements():
    layout = LAYOUT("None", "dp").with_partial("mp", "max")
    shard, replicate, partial = layout.placements
    assert (shard, replicate, partial) == (hp.Shard(1), hp.Replicate(), hp.Partial("max"))
    assert [shard.is_shard(1), shard.is_shard(0), replicate.is_replicate(), partial.is_partial()] == [1, 0, 1, 1]
    assert hp.Layout.from_placements(LAYOUT.mesh, [hp.Shard(-1), replicate, partial], 2) == layout
    assert hp.Partial("2.0-norm") == hp.Partial("2-norm")


def test_pending_reductions():
    fresh = LAYOUT("dp")
    fresh.set_partial_by_dev_axis("mp", "sum")
    assert (fresh.partial, fresh.is_partial()) == ((None, None, "sum"), True)
    assert fresh.with_partial("sp", "avg").partial == (None, "avg", "sum")
    assert fresh.with_partial("mp", None) == LAYOUT("dp")
    in_use = hp.distribute_tensor(np.ones(2), LAYOUT("dp")).layout
    with pytest.raises(hp.LayoutError, match="already in use"):
        in_use.set_partial_by_dev_axis("mp", "sum")
    assert not in_use.is_partial()


def test_text():
    layout = FOUR(hp.Blocked("tp", groups=2, unit=2), None)
    assert str(layout) == "[Blocked('tp', groups=2, unit=2), None]"
    assert str(layout.with_shape((8, 3))) == "[2*4@tp(2,2,0,0), 3]"
    assert repr(FOUR().with_partial("tp")) == "Layout([] (pending sum over tp) on DeviceMesh(tp=4))"
    assert str(FOUR) == "Layout(DeviceMesh(tp=4))"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LAYOUT("tp"), "no axis 'tp'"),
        (lambda: LAYOUT(0), "cannot be a layout entry"),
        (lambda: LAYOUT("dp", "dp"), "more than one dim"),
        (lambda: LAYOUT(("dp", "dp")), "twice"),
        (lambda: LAYOUT("dp").with_partial("dp"), "already taken"),
        (lambda: LAYOUT().with_partial("dp", "mean"), "Unknown reduction 'mean'.*avg"),
        (lambda: LAYOUT().with_partial("dp", "sum").with_partial("mp", "max"), "max and sum cannot be pending"),
        (lambda: LAYOUT.with_partial("dp"), "only names a mesh"),
        (lambda: LAYOUT.tensor_map, "only names a mesh"),
        (lambda: LAYOUT("dp").with_shape((2, 2)), "entries for 1 dims"),
        (lambda: LAYOUT("dp").local_shape(0), "has no shape"),
        (lambda: FOUR(hp.Blocked("tp", sizes=(1, 2))), "each of its 4 ranks"),
        (lambda: FOUR(hp.Blocked("tp", sizes=(1, 1, 1, 1))).with_shape((5,)), "covers 4 elements"),
        (lambda: FOUR(hp.Blocked("tp", groups=3)).with_shape((8,)), "3 equal groups"),
        (lambda: hp.Blocked("tp", unit=2, sizes=(2, 2)), "drop one"),
        (lambda: hp.Blocked("tp", groups=0), "at least 1"),
        (lambda: hp.Blocked(None), "needs the mesh axes"),
        (lambda: hp.Layout.from_placements(LAYOUT.mesh, [hp.Shard(0)], 1), "list of 3 placements"),
        (lambda: hp.Layout.from_placements(FOUR.mesh, [hp.Shard(2)], 2), "out of range"),
    ],
)
def test_bad_layouts_are_refused_by_name(make, message):
    with pytest.raises(hp.LayoutError, match=message):
        make()


def test_a_mesh_is_not_a_shape():
    with pytest.raises(TypeError, match="init_device_mesh"):
        hp.Layout.from_device_mesh((2, 2))
