"""The passes of a pipeline's step in MindSpore, where a gradient function goes on from an earlier recording."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import mindspore as ms
from mindspore import Tensor

from hyper_parallel.base import LayoutError
from hyper_parallel.base.passes import Parameter, Passes
from hyper_parallel.frameworks.mindspore import private, stale_parameters
from hyper_parallel.frameworks.mindspore.autograd.gradients import true_gradients
from hyper_parallel.frameworks.mindspore.autograd.plain_parameters import SHARD_NAME
from hyper_parallel.frameworks.mindspore.modules import MODULES
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK
from hyper_parallel.layout import Stage
from hyper_parallel.tensor import hosted, is_dtensor
from hyper_parallel.tensor.gradients.deferral import deferring, pending_gradient
from hyper_parallel.tensor.gradients.passes import backward_pass


class MindSporePasses(Passes):
    xp = FRAMEWORK

    def __init__(self, wanted: Sequence[Parameter] | None) -> None:
        super().__init__()
        self._wanted, self._own = wanted, list[Tensor]()
        self._totals: dict[int, Tensor] = {}
        self.anchor = self.leaf(Tensor([0.0]))
        super().watch(wanted or ())

    def watch(self, parameters: Sequence[Parameter]) -> None:
        """Only those that were asked for get gradients."""

    def leaf(self, x: Tensor) -> Tensor:
        leaf = ms.Parameter(x, SHARD_NAME)
        leaf = leaf if leaf.device == x.device else leaf.assign_value(x)
        self.leaves[id(leaf)] = leaf
        self._own.append(leaf)
        return leaf

    def detached(self, x: Tensor) -> Tensor:
        return x.data

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if self._wanted is None:
            yield
            return
        self.xp.recording += 1
        with private.abandoning_on_error(), private.forward_pass():
            yield

    def backward(self, roots: list[Tensor], seeds: list[Tensor]) -> None:
        if not roots:
            return
        leaves = [*self._own, *(shard for each in self.parameters if hosted(each.device_mesh) for shard in each.shards)]

        def root() -> Tensor:
            return private.autograd_node(lambda _: [Tensor(0.0)], lambda _: seeds, roots)[0]

        with private.abandoning_on_error(), backward_pass():
            grads = ms.grad(root, None, leaves)()
        for leaf, grad in zip(leaves, grads):
            self.add(leaf, grad)

    def add(self, leaf: Tensor, grad: Tensor) -> None:
        total = self._totals.get(id(leaf))
        self._totals[id(leaf)] = grad if total is None or not grad.size else total + grad

    def take(self, leaf: Tensor) -> Tensor:
        return self._totals.pop(id(leaf)) if id(leaf) in self._totals else self.xp.full(leaf.shape, 0, leaf)

    def can_put_off(self, x: Tensor, weight: Tensor) -> bool:
        """Not under recomputation, which is there so that `x` is not kept."""
        return super().can_put_off(x, weight) and MODULES.saving_hooks() is None

    def finish(self, unused: Collection[int]) -> tuple[Parameter, ...] | None:
        if self._wanted is None:
            return None
        if deferring.get():
            return tuple(pending_gradient(self.xp, list(map(self.take, x.shards)), x.layout) for x in self._wanted)
        return tuple(true_gradients([self.take(shard) for x in self._wanted for shard in x.shards], self._wanted))


def begin(wanted: Sequence[Parameter] | None) -> MindSporePasses:
    """Without `wanted` the step only computes the loss."""
    for parameter in wanted or ():
        stale_parameters.refuse(parameter)
        if not is_dtensor(parameter) or not isinstance(parameter.device_mesh, Stage):
            raise LayoutError(
                f"hp.pipeline_step got {getattr(parameter, 'name', parameter)!r} in params=, which lies on no stage. "
                "Pass the trainable_params() that the model has after hp.pipeline."
            )
    return MindSporePasses(wanted)
