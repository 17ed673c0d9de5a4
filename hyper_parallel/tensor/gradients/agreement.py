"""Checks that replicas which are each fed a whole gradient are fed the same one."""

from collections.abc import Sequence

from hyper_parallel.base import Array, Framework, LayoutError, framework_of
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Axis, DeviceMesh, count, names
from hyper_parallel.tensor.backlog import put_off
from hyper_parallel.tensor.communicate import share_arrays
from hyper_parallel.tensor.digest import are_close, read_sketches, sketch_of, tolerance_of
from hyper_parallel.tensor.replicas import before_gradients
from hyper_parallel.tensor.strict import Why

_WHY = Why("backward", "replicas compare their gradients")


def check_agreement(xp: Framework, grads: Sequence[Array], mesh: DeviceMesh, axes: tuple[Axis, ...]) -> None:
    """Raise, on all of them, unless the replicas along `axes` agree. `grads` are those of the hosted ones.

    Gradients on a device are sketched and exchanged there, and after the first few the host reads that later.
    """
    is_simulated = current_transport().rank is None
    if (len(grads) if is_simulated else count(axes)) < 2 or not xp.has_values(grads[0]):
        return
    before_gradients([mesh])  # if their inputs differed, that is the better error
    shape, dtype = tuple(grads[0].shape), xp.dtype(grads[0])
    if 0 in shape:
        return
    sketches = [sketch_of(xp, grad) for grad in grads]
    if not is_simulated:
        sketches = share_arrays(framework_of(sketches[0]), mesh.group(axes), sketches[0], _WHY)

    def check() -> None:
        if not are_close(read_sketches(sketches), tolerance_of(dtype)):
            raise LayoutError(
                f"The replicas along {', '.join(names(axes))} of a {dtype}{list(shape)} from to_local() or "
                "full_tensor() were fed different gradients, though each is taken as the whole gradient. If ranks do "
                f"different parts of the work with it, take it with to_local(sum_over={names(axes)}), or do that work "
                "in hp.custom_shard. If each has its own labels, join those with hp.local_batch."
            )

    kind = mesh, axes, dtype, len(shape), shape[1:][-1:]  # without the dims that change from batch to batch
    if xp.accelerator(grads[0]) is None or not put_off(kind, check):
        check()
