"""Where an optimizer's statistics of a matrix's rows and columns lie."""

from hyper_parallel.layout import Layout, Split
from hyper_parallel.tensor import DTensor, Operand, Why, moved, replicated

_WHY = Why("Adafactor", "statistics are split as the rows and columns that they describe", asked=True)


def split_like(statistic: Operand, parameter: DTensor, reduced: int) -> Operand:
    """`statistic`, a reduction of the parameter's dim `reduced`, split as the other dims are.

    The outer product of two such statistics then lies as the parameter does, so that no matrix has to move.
    """
    splits = list(parameter.layout.splits)
    splits[reduced] = Split.whole(1)
    if len(statistic.shape) < len(splits):
        del splits[reduced]
    layout = Layout.of(parameter.device_mesh, splits)
    if tuple(statistic.shape) != layout.sizes:
        return statistic
    if not isinstance(statistic, DTensor):
        xp = parameter.spec.xp
        beside = xp.to_device(statistic, xp.accelerator(parameter.shards[0]) or "cpu")
        return moved(replicated(beside, layout.mesh, _WHY.op, checked=False), layout, _WHY, own=True)
    return statistic if statistic.layout == layout else moved(statistic, layout, _WHY, own=True)
