"""Puts whole tensors on a mesh."""

from collections.abc import Sequence

from hyper_parallel.base.framework import Array, framework_of
from hyper_parallel.layout.layout import Layout
from hyper_parallel.layout.mesh import DeviceMesh
from hyper_parallel.layout.placements import Placement
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.dtensor import DTensor, chosen_layout, moved, replicated, wrap
from hyper_parallel.tensor.strict import Why


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    rank_list: Sequence[int] | None = None,
) -> DeviceMesh:
    """A mesh of the job's ranks, or of simulated ones if no launcher started this process."""
    if mesh_dim_names is None and isinstance(mesh_shape, Sequence):
        mesh_dim_names = [f"dim{i}" for i in range(len(mesh_shape))]
    mesh = DeviceMesh(mesh_shape, mesh_dim_names or (), rank_list, device_type)
    hosted(mesh)  # refuses a mesh that does not fit the job
    return mesh


def distribute_tensor(
    tensor: Array, layout: Layout | DeviceMesh, placements: Sequence[Placement] | None = None
) -> DTensor:
    """A copy of `tensor`, which every rank holds whole, with each rank keeping only its shard."""
    if isinstance(tensor, DTensor):
        return tensor.redistribute(layout, placements)
    xp = framework_of(tensor)
    target = chosen_layout(layout, placements, len(tensor.shape)).with_shape(tensor.shape)
    why = Why("distribute_tensor", "each rank keeps its shard", asked=True)

    def distribute(value: Array) -> DTensor:
        shards = moved(replicated(value, target.mesh, why.op), target, why, own=True)._shards
        shards = shards if hosted(target.mesh) else [xp.empty((0,), value)]
        return wrap(xp, [xp.to_device(shard, target.mesh.device_type) for shard in shards], target)

    result: DTensor = xp.distributed(tensor, distribute)
    return result
