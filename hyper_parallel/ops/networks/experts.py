"""The product in a mixture of experts, where each run of rows has a matrix of its own."""

import functools

from hyper_parallel.base import Kernel, LayoutError
from hyper_parallel.dispatch import Call, InferResult, NeedsPhases, dispatch
from hyper_parallel.ops.contractions import Contraction
from hyper_parallel.tensor import DTensor, Operand, Why, moved

_SHARING = Why("grouped_mm", "ranks divide the rows of a pending sum, or each would multiply all", asked=True)


class GroupedProduct(Contraction):
    """``grouped_mm(x, matrices, ends)``: rows and columns may be split. Split experts or a split k leave a pending sum.

    The local function also gets the global numbers of the `rows` and the `experts` that its rank holds.
    """

    def infer_layout(self, cache_values: Call) -> InferResult:
        if not cache_values[1].splits[0].is_contiguous:
            raise LayoutError(
                f"{self.op_name} needs each rank's experts to be consecutive, but got {cache_values[1]!r}."
            )
        result = super().infer_layout(cache_values)
        if cache_values[0].layout.pending:
            raise NeedsPhases(f"{self.op_name} would multiply all rows on each rank that holds a term of them.")
        return result

    def phases(self, func: Kernel, x: DTensor, matrices: Operand, ends: Operand) -> DTensor:
        """Split tokens that were looked up in their experts' order are a pending sum. Each rank takes its share."""
        layout = x.spec.layout
        shared = layout.with_pending(()).with_dims({0: layout.splits[0].subdivided(layout.pending_axes)})
        result: DTensor = dispatch(self, func, (moved(x, shared, _SHARING), matrices, ends), {})
        return result

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Call) -> Kernel:
        x, matrices = (each.layout for each in cache_values[:2])
        rows = x.local_indices(0) if x.dim_axes[0] else None
        return functools.partial(func, rows=rows, experts=matrices.local_indices(0))


grouped_mm = GroupedProduct("grouped_mm", "m k, g k n, * -> m n", reduced={"k": "sum", "g": "sum"}, linear_in=(0, 1))
