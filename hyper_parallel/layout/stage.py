"""The mesh of one stage of a pipeline."""

from hyper_parallel.layout.layout import Layout
from hyper_parallel.layout.mesh import DeviceMesh


class Stage(DeviceMesh):
    """The ranks of `parent` with one coordinate along `pipeline_axis`, which it keeps with size 1.

    It is its own root. A sub-mesh stands for replicas along the axes that it lacks, but what lies on a stage exists
    nowhere else. With more stages than coordinates, they go round: a rank has every n-th stage.
    """

    def __init__(self, parent: DeviceMesh, pipeline_axis: str, number: int, count: int) -> None:
        axis = parent.axis(pipeline_axis)
        shape = [1 if each == axis else each.size for each in parent.axes]
        ranks = [rank for rank, part in zip(parent.rank_list, parent.parts([axis])) if part == number % axis.size]
        super().__init__(shape, parent.mesh_dim_names, ranks, parent.device_type)
        self.parent, self.pipeline_axis, self.number, self.count = parent, pipeline_axis, number, count
        self._key = (parent, pipeline_axis, number, count)  # type: ignore[assignment]
        self._hash = hash(self._key)

    def siblings(self) -> list["Stage"]:
        """All stages of the pipeline, in order."""
        return [Stage(self.parent, self.pipeline_axis, number, self.count) for number in range(self.count)]

    def counterpart(self, rank: int) -> int:
        """The rank of this stage that differs from `rank`, of any stage, only along the pipeline's axis."""
        line = self.parent.group([self.parent.axis(self.pipeline_axis)], rank)
        return line[self.number % len(line)]

    def adopted(self, layout: Layout) -> Layout:
        """A layout of the parent or of another stage as one of this stage, without its use of the pipeline's axis."""
        used = (*layout.sharded_axes, *layout.pending_axes)
        kept = layout.without([axis for axis in used if axis.name == self.pipeline_axis])
        return Layout.of(self, kept.splits, kept.pending)

    def __reduce__(self) -> tuple[object, ...]:
        return Stage, self._key

    def __repr__(self) -> str:
        return f"stage {self.number} of {self.parent}"


def widest(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh of all ranks that run the same program as those of `mesh`."""
    root = mesh.root
    return root.parent if isinstance(root, Stage) else root
