import pickle

import pytest

import hyper_parallel as hp
from hyper_parallel.layout.acting import acting_as


def test_coordinates_follow_the_rank_list():
    mesh = hp.init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"), rank_list=(5, 4, 3, 2, 1, 0))
    assert (mesh.shape, mesh.ndim, mesh.size(), mesh.size("tp"), mesh.size(0)) == ((2, 3), 2, 6, 3, 2)
    assert mesh.get_coordinate(rank=1) == (1, 1)
    assert mesh.group(mesh.axes_named("dp"), 4) == (4, 1)
    with acting_as(0):
        assert [mesh.get_local_rank(axis) for axis in ("dp", "tp", 0, -1)] == [1, 2, 1, 2]


def test_a_simulation_has_no_one_local_rank():
    mesh = hp.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    with pytest.raises(hp.LayoutError, match="rank=0"):
        mesh.get_local_rank("tp")
    assert mesh.get_local_rank(rank=1) == 1
    assert hp.init_device_mesh("cpu", (1,)).get_local_rank() == 0


def test_sub_meshes():
    mesh = hp.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c"))
    assert mesh["a"].rank_list == (0, 4)
    assert mesh["c", "a"].rank_list == (0, 4, 1, 5)
    assert mesh["a", "b", "c"] is mesh
    assert mesh["a", "b"]["b"] == mesh["b"]
    with acting_as(7):
        assert mesh["b"].rank_list == (5, 7)
    assert pickle.loads(pickle.dumps(mesh["a"])) == mesh["a"]


@pytest.mark.parametrize(("given", "kind"), [("CPU", "cpu"), ("GPU", "cuda"), ("cuda", "cuda"), ("Ascend", "npu")])
def test_device_names(given, kind):
    assert hp.DeviceMesh((2,), ("x",), device_type=given).device_type == kind


def test_repr():
    assert repr(hp.DeviceMesh((2,), ("x",), (1, 0), "npu")) == "DeviceMesh(x=2, ranks=(1, 0), device=npu)"
    assert "..., 0)" in repr(hp.DeviceMesh((32,), ("x",), range(31, -1, -1)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hp.Layout((), ()), "at least one axis"),
        (lambda: hp.Layout(4, ("x",)), "whole numbers"),
        (lambda: hp.Layout((2, 0), ("x", "y")), "at least 1"),
        (lambda: hp.Layout((2, 2), "xy"), "tuple of 2 axis names"),
        (lambda: hp.Layout((2,), ("None",)), "cannot name"),
        (lambda: hp.Layout((2, 2), ("x", "x")), "'x' is repeated"),
        (lambda: hp.Layout((2,), ("x",), (0, 1, 2)), "needs 2 ranks"),
        (lambda: hp.Layout((2,), ("x",), (1, 1)), "Rank 1 is repeated"),
        (lambda: hp.init_device_mesh("tpu", (2,)), "Unknown device type"),
        (lambda: hp.init_device_mesh("cpu", (64, 64)), "simulates at most 1024"),
        (lambda: hp.Layout((2,), ("x",)).mesh["y"], "no axis 'y'"),
        (lambda: hp.Layout((2,), ("x",)).mesh.get_local_rank("x", rank=2), "Rank 2 is not in"),
        (lambda: hp.Layout((2, 2), ("x", "y")).mesh.get_local_rank(rank=0), "needs an axis"),
    ],
)
def test_bad_meshes_are_refused_by_name(make, message):
    with pytest.raises(hp.LayoutError, match=message):
        make()
