"""One-device references for the MindSpore calls that have no CPU kernel."""

import hyper_parallel as hp
from hyper_parallel.base import tree
from hyper_parallel.base.framework import framework_named
from tests.support.frameworks import torch


def against_torch(call, reference=None):
    """`call` on DTensors. On plain MindSpore tensors, PyTorch's `reference` (or `call`) gives values and gradients."""

    def either(*tensors):
        if any(isinstance(x, hp.DTensor) for x in tensors):
            return call(*tensors)
        xp, sources, results = framework_named("mindspore"), [], []

        def theirs(x):
            return torch.tensor(xp.to_numpy(x).copy())

        def ours(x):
            return xp.from_numpy(x.detach().numpy().copy())

        def forward(inputs):
            sources[:] = [x.requires_grad_(tracked and x.is_floating_point()) for x in map(theirs, inputs)]
            results[:] = tree.leaves((reference or call)(*sources), torch.is_tensor)
            return list(map(ours, results))

        def backward(grads):
            sum((result * theirs(grad)).sum() for result, grad in zip(results, grads)).backward()
            return [None if x.grad is None else ours(x.grad) for x in sources]

        tracked = any(map(xp.needs_grad, tensors))
        return xp.differentiable(forward, backward, list(tensors)) if tracked else forward(tensors)

    return either
