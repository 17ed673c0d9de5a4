"""Brings tensors onto a stage of a pipeline, each only once."""

import weakref

from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor.dtensor import DTensor, moved
from hyper_parallel.tensor.planned import planned_of
from hyper_parallel.tensor.stages import running
from hyper_parallel.tensor.storage import mark_copy, storage_of
from hyper_parallel.tensor.strict import Why


def on_stage(tensor: DTensor, stage: Stage, op: str) -> DTensor:
    """`tensor` on `stage`, split as it is, to be read.

    What came from another stage is remembered, so that a second use, or a recomputation, sends nothing.
    """
    spec, source = tensor.spec, tensor.spec.layout.mesh
    if source == stage:
        return tensor
    why = Why(op, f"{op} runs on {stage}", asked=True)
    if not isinstance(source, Stage):
        is_near = source.root == stage.parent
        return moved(tensor, stage.adopted(spec.layout) if is_near else Layout.replicated(stage, spec.shape), why)
    if planned_of(tensor) is not None:  # a model's tensor outlives the pass, and is written in ways that nobody counts
        return moved(tensor, stage.adopted(spec.layout), why)
    is_tracked = spec.xp.needs_grad(tensor.shards[0])
    state = spec, running.turn, spec.xp.grad_mode(), is_tracked, storage_of(tensor).version
    copies = tensor._copies[1] if tensor._copies and tensor._copies[0] == state else {}
    tensor._copies = state, copies
    if stage not in copies:
        copies[stage] = moved(tensor, stage.adopted(spec.layout), why)
    return copies[stage]


def handed_over(tensor: DTensor, stage: Stage, op: str) -> DTensor:
    """`on_stage` for code that may write to the result. If it does, `tensor` moves on to that stage too."""
    copy = on_stage(tensor, stage, op)
    if copy._storage is None and planned_of(tensor) is None:
        original, shards, spec = weakref.ref(tensor), copy.shards, copy.spec

        def follow() -> None:
            if (base := original()) is not None and (written := storage()) is not None:
                base.shards, base.spec, base.whole_strides, base._memo, base._copies = shards, spec, None, None, None
                written.add(base)

        mark_copy(copy, tensor, op, follow)
        storage = weakref.ref(storage_of(copy))
    return copy
