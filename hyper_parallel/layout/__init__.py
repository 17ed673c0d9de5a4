"""Pure values: meshes, layouts, placements, and the indices that each rank holds."""

from hyper_parallel.layout.acting import acting_as, acting_rank, current_rank, set_process_rank_source
from hyper_parallel.layout.axis import Axis, clash, count, first_clash, joined, names
from hyper_parallel.layout.entries import Blocked, Entry, WrittenEntry, entry_of, fixed_size, resolve
from hyper_parallel.layout.foreign import converted
from hyper_parallel.layout.layout import Layout, Pending
from hyper_parallel.layout.mesh import DeviceMesh, whole_numbers
from hyper_parallel.layout.placements import Partial, Placement, Replicate, Shard
from hyper_parallel.layout.reductions import LINEAR, NAMED, canonical_reduction, commute, norm_order
from hyper_parallel.layout.split import Factor, Split
from hyper_parallel.layout.stage import Stage, widest
