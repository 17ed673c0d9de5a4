"""The total norm of `clip_grad_norm_` with one collective, whatever the gradients' layouts and types."""

import functools
from collections import defaultdict
from typing import Any

import torch

from hyper_parallel.frameworks.torch import private
from hyper_parallel.layout import Layout, Stage
from hyper_parallel.tensor import Operand, Why, is_dtensor, moved, settled

_WHY = Why("clip_grad_norm_", "every rank needs the total norm", asked=True)


@functools.wraps(private.native_total_norm)
def _total_norm(tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
    """PyTorch takes norms tensor by tensor or type by type. Only those of one call are left pending alike."""
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if float(norm_type) > 0 and any(map(is_dtensor, tensors)):
        widest = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
        with torch.no_grad():
            norms = private.foreach_norm(tensors, float(norm_type), dtype=None if widest.is_complex else widest)
            by_stage = defaultdict(list)
            for norm in norms:
                mesh = norm.device_mesh if is_dtensor(norm) else None
                by_stage[mesh if isinstance(mesh, Stage) else None].append(norm.to(tensors[0].device))
            tensors = [_joined(each, stage, float(norm_type)) for stage, each in by_stage.items()]
    return private.native_total_norm(tensors, norm_type, *args, **kwargs)


def _joined(norms: list[torch.Tensor], stage: Stage | None, order: float) -> Operand:
    """The norm of these norms, on all ranks."""
    total = torch.linalg.vector_norm(torch.stack(norms), order)
    if stage is None:
        return settled(total, _WHY) if is_dtensor(total) else total
    return moved(total, Layout.replicated(stage.parent, ()), _WHY)


private.replace_total_norm(_total_norm)
