"""Puts whole tensors on a mesh."""

from collections.abc import Sequence
from typing import cast

from hyper_parallel.base import Array, framework_of
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.layout import DeviceMesh, Layout, Placement, converted, whole_numbers
from hyper_parallel.tensor.communicate import hosted, open_mesh
from hyper_parallel.tensor.dtensor import DTensor, chosen_layout, moved, outside_mesh, replicated, wrap
from hyper_parallel.tensor.metadata import Metadata, sent_by, share_metadata, stand_in
from hyper_parallel.tensor.replicas import note_plain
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
    open_mesh(mesh, whole_job=rank_list is None)
    return mesh


@recorded(Kind.CALL_OUT)
def distribute_tensor(
    tensor: Array | None,
    layout: Layout | DeviceMesh,
    placements: Sequence[Placement] | None = None,
    *,
    src_rank: int | None = None,
) -> DTensor:
    """A copy of `tensor`, which every rank holds whole, with each rank keeping only its shard.

    With `src_rank`, that global rank alone has the data and sends each rank its shard. The others pass None or a
    placeholder of any shape, and for a sub-mesh all ranks of its root mesh take part.
    """
    if isinstance(tensor, DTensor):
        return tensor.redistribute(layout, placements)
    if src_rank is not None:
        return _scattered(tensor, layout, placements, src_rank)
    xp, given = framework_of(tensor), cast(Array, tensor)
    target = chosen_layout(layout, placements, len(given.shape)).with_shape(given.shape)
    why = Why("distribute_tensor", "each rank keeps its shard", asked=True)

    def distribute(value: Array) -> DTensor:
        if hosted(target.mesh):
            shards = moved(replicated(value, target.mesh, why.op, checked=False), target, why, own=True).shards
        else:  # this rank must still take part in the backward pass of a move to a mesh that has it
            shards = [stand_in(Metadata.of(xp.adopt(value)), value, target.mesh.device_type)]
        return wrap(xp, [xp.to_device(shard, target.mesh.device_type) for shard in shards], target)

    result: DTensor = xp.distributed(tensor, distribute)
    note_plain(target.mesh, [given], why.op, copy=result)
    return result


def _scattered(
    tensor: Array, layout: Layout | DeviceMesh, placements: Sequence[Placement] | None, src_rank: int
) -> DTensor:
    """A move from the mesh of the one rank that has the data."""
    layout = converted(layout)
    why = Why("distribute_tensor", f"rank {src_rank} sends each rank its shard", asked=True)
    mesh = (layout if isinstance(layout, Layout) else Layout.from_device_mesh(layout)).mesh.root
    home = DeviceMesh((1,), ("source",), whole_numbers([src_rank], "src_rank", 0), mesh.device_type)
    ranks = mesh.rank_list if src_rank in mesh else (*mesh.rank_list, src_rank)
    everyone = DeviceMesh((len(ranks),), ("+".join(mesh.mesh_dim_names),), ranks)
    if not hosted(everyone):
        if tensor is None:
            raise outside_mesh(why.op, mesh)
        return distribute_tensor(tensor, layout, placements)
    sent = sent_by(src_rank, ranks, share_metadata(everyone, [tensor] * len(hosted(everyone)), why.op), why.op)
    xp, target = sent.xp, chosen_layout(layout, placements, len(sent.shape)).with_shape(sent.shape)

    def distribute(value: Array) -> DTensor:
        if hosted(home):
            shard = xp.to_device(xp.adopt(value), mesh.device_type)
        else:
            shard = stand_in(sent._replace(tracked=xp.needs_grad(value)), value, mesh.device_type)
        return moved(wrap(xp, [shard], Layout.replicated(home, sent.shape)), target, why, own=True)

    alike = tensor is not None and Metadata.of(tensor)[:3] == sent[:3]
    result: DTensor = xp.distributed(
        tensor if alike else stand_in(sent._replace(tracked=False), None, "cpu"), distribute
    )
    return result
