"""Whether the gradients of replicas are being left unreduced, as they are between micro-batches."""

from hyper_parallel.base import Array, Framework, InheritedVar
from hyper_parallel.layout import Layout
from hyper_parallel.tensor.dtensor import DTensor, wrap
from hyper_parallel.tensor.gradients.buckets import summed_axes

deferring = InheritedVar("deferring", default=False)


def pending_gradient(xp: Framework, local: list[Array], layout: Layout) -> DTensor:
    """The true gradient of a tensor in `layout`, as a pending sum of its local ones."""
    return wrap(xp, local, layout.with_pending((axis, "sum") for axis in summed_axes(layout)))
