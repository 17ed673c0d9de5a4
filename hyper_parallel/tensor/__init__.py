"""The distributed tensor, its moves between layouts, and the convention for its gradients."""

from hyper_parallel.tensor.communicate import enclosing_op, hosted, open_mesh, share_values, start_collective
from hyper_parallel.tensor.dtensor import (
    DTensor,
    Operand,
    chosen_layout,
    is_dtensor,
    moved,
    moved_shards,
    outside_mesh,
    replicated,
    replicated_shards,
    settled,
    unshared,
    whole,
    wrap,
)
from hyper_parallel.tensor.handover import handed_over, on_stage
from hyper_parallel.tensor.planned import (
    Planned,
    blocks_of,
    layout_for_data,
    planned_of,
    region_of,
    set_planned,
    set_region,
    take_data,
)
from hyper_parallel.tensor.replicas import before_backward, check_replicas, note_overwrite, note_plain
from hyper_parallel.tensor.spec import TensorSpec, spec_of
from hyper_parallel.tensor.storage import CopiedStorage, Storage, are_aliases, is_copy, mark_copy, storage_of
from hyper_parallel.tensor.strict import Why, is_strict, refuse
