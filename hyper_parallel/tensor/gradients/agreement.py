"""Checks that replicas which are each fed a whole gradient are fed the same one."""

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hyper_parallel.base import Array, DType, Framework, LayoutError
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Axis, DeviceMesh, count, names
from hyper_parallel.tensor.backlog import LATE, Backlog
from hyper_parallel.tensor.communicate import share_values
from hyper_parallel.tensor.digest import are_close, read_sketches, sketch_of, tolerance_of
from hyper_parallel.tensor.replicas import before_gradients
from hyper_parallel.tensor.strict import Why
from hyper_parallel.transport.base import Transport


class _Fed(NamedTuple):
    """The gradients that the hosted replicas of one tensor were fed."""

    sketches: list[Array]
    shape: tuple[int, ...]
    dtype: DType


_backlogs: weakref.WeakKeyDictionary[Transport, dict[Hashable, Backlog[_Fed]]] = weakref.WeakKeyDictionary()


def check_agreement(xp: Framework, grads: Sequence[Array], mesh: DeviceMesh, axes: tuple[Axis, ...]) -> None:
    """Raise, on all of them, unless the replicas along `axes` agree. `grads` are those of the hosted ones.

    Gradients on a device are all sketched there, but after the first few the sketches are compared many at a time.
    """
    transport = current_transport()
    is_simulated = transport.rank is None
    if (len(grads) if is_simulated else count(axes)) < 2 or not xp.has_values(grads[0]):
        return
    before_gradients([mesh])  # if their inputs differed, that is the better error
    shape, dtype, device = tuple(grads[0].shape), xp.dtype(grads[0]), xp.accelerator(grads[0])
    if 0 in shape:
        return
    backlog = _backlogs.setdefault(transport, {}).setdefault((xp, device, mesh, axes), Backlog())
    kind = dtype, len(shape), shape[1:][-1:]  # without the dims that change from batch to batch
    due = backlog.add(kind, _Fed([sketch_of(xp, grad) for grad in grads], shape, dtype), at_once=device is None)
    if not due:
        return
    read = iter(read_sketches([sketch for fed in due for sketch in fed.sketches]))
    replicas = [[next(read) for _ in fed.sketches] for fed in due]
    if not is_simulated:
        own = [sketch for [sketch] in replicas]
        shared = share_values(mesh.group(axes), own, Why("backward", "replicas compare their gradients"))
        replicas = list(map(list, zip(*shared)))
    for fed, sketches in zip(due, replicas):
        if not are_close(sketches, tolerance_of(fed.dtype)):
            raise LayoutError(
                f"The replicas along {', '.join(names(axes))} of a {fed.dtype}{list(fed.shape)} from to_local() or "
                "full_tensor() were fed different gradients, though each is taken as the whole gradient. If ranks do "
                f"different parts of the work with it, take it with to_local(sum_over={names(axes)}), or do that work "
                "in hp.custom_shard. If each has its own labels, join those with hp.local_batch."
                + ("" if fed is due[-1] else f" {LATE}")
            )
