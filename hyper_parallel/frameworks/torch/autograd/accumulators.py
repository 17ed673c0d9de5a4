"""The `.grad` of a DTensor.

Autograd accumulates into the shards, where the gradient of a replica is only one term of a sum. A hook notes which
tensors were reached. They are reduced in the buckets of the pass's schedule, and the rest together when it ends.
"""

import contextlib
import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hyper_parallel.base import LayoutError
from hyper_parallel.dispatch import after_write
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import sparse_sums
from hyper_parallel.frameworks.torch.primitives import with_storage
from hyper_parallel.frameworks.torch.sparse import SparseDTensor
from hyper_parallel.layout import Layout
from hyper_parallel.tensor import DTensor, Operand, TensorSpec, Why, hosted, moved, replicated, wrap
from hyper_parallel.tensor.gradients.buckets import Item, Travelling, reduce_gradients, spared
from hyper_parallel.tensor.gradients.roles import Axes
from hyper_parallel.tensor.gradients.schedule import Leaf, Receiver, current_schedule

Hook = Callable[[DTensor], Tensor | None]
Hooks = OrderedDict[int, Hook]


class Accumulator:
    """The gradient and hooks of a leaf, or of a tensor that retains its gradient. It lives on the shards."""

    _serials = itertools.count()

    def __init__(self, tensor: DTensor) -> None:
        self.spec, self.serial = tensor.spec, next(self._serials)
        self.grad: Tensor | None = None
        self.hooks: Hooks = OrderedDict()
        self.after_hooks: Hooks = OrderedDict()  # called with the tensor, once its gradient is in
        self.owner = weakref.ref(tensor)
        self.equal: Axes = ()  # along which the terms that the shards hold are known to be equal
        self.shards = [weakref.ref(shard) for shard in tensor.shards]
        for shard in tensor.shards:
            shard._accumulator = self
            if shard.is_leaf:
                shard.register_post_accumulate_grad_hook(self.arrive)
            else:
                shard.retain_grad()
                shard.register_hook(self.note)

    def note(self, _: object = None) -> None:
        shards = [ref() for ref in self.shards]
        if all(shard is not None for shard in shards):
            equal, is_first = current_schedule.get().axes(self), self not in _outstanding.tensors
            self.equal = equal if is_first else tuple(axis for axis in self.equal if axis in equal)
            _outstanding.add(self, shards)

    def arrive(self, shard: Tensor) -> None:
        self.note()
        current_schedule.get().arrive(shard)

    def leaf(self, shard: Tensor, accumulates: bool) -> Leaf:
        """One of the shards, for the plan of a pass."""
        return Leaf(
            self, shard, self.spec, self.serial, self.equal if accumulates and self in _outstanding.tensors else None
        )

    def read(self) -> DTensor | None:
        current_schedule.get().catch_up()
        if self in _outstanding.tensors or self in _outstanding.travelling.owners:
            _outstanding.settle()
        return self.grad

    def replace(self, grad: Tensor | None) -> None:
        """Set the gradient, and forget what has not been reduced yet."""
        current_schedule.get().catch_up()
        _outstanding.travelling.forget(self)
        for shard in _outstanding.tensors.pop(self, ()):
            shard.grad = None
        self.grad = None if grad is None else placed(grad, self.spec.layout.with_pending(()))

    def add(self, grad: DTensor) -> None:
        if self.hooks:
            grad = placed(run_hooks(self.hooks, grad), self.spec.layout.with_pending(()), own=True)
        if self.grad is None:
            self.grad = grad if grad.is_sparse else self._strided_alike(grad)
        elif torch.is_grad_enabled() or (self.grad.is_sparse and not grad.is_sparse):
            self.grad = self.grad + grad
        elif grad.is_sparse:
            self.grad.add_(grad)
        else:
            private.foreach_add_(self.grad.shards, placed(grad, self.grad.layout).shards)
            after_write(self.grad)
        owner = self.owner()
        if owner is not None:
            owner._memo = None  # the backward pass has freed its graph
            for hook in list(self.after_hooks.values()):
                hook(owner)

    def _strided_alike(self, grad: DTensor) -> DTensor:
        """Fused optimizers take a gradient to lie in memory as its parameter does, which may be transposed."""
        for ref in self.shards:
            if (shard := ref()) is not None and not shard.is_contiguous() and shard.is_leaf:
                copies = [torch.empty_like(each()).copy_(given) for each, given in zip(self.shards, grad.shards)]
                return wrap(grad.spec.xp, copies, grad.layout)
        return grad


class _Outstanding:
    """The tensors whose shards hold gradients that have not been reduced yet."""

    def __init__(self) -> None:
        self.tensors: dict[Accumulator, list[Tensor]] = {}
        self.travelling: Travelling[Accumulator] = Travelling()  # a pass that raises leaves them to the next
        self.deferring = False
        self._passes: set[int] = set()  # the backward passes that will call `_finish`
        self._lock = threading.Lock()

    def add(self, accumulator: Accumulator, shards: list[Tensor]) -> None:
        self.tensors[accumulator] = shards
        current = private.current_backward_pass()
        if current >= 0 and current not in self._passes:
            self._passes.add(current)
            create_graph = torch.is_grad_enabled()
            private.after_backward_pass(lambda: self._finish(current, create_graph))

    def _finish(self, finished: int, create_graph: bool) -> None:
        self._passes.discard(finished)
        self.settle(create_graph, only_hooked=self.deferring)

    def start(self, bucket: Sequence[Accumulator]) -> None:
        """Begin to sum these. A pass inside the current one may have taken some, and sparse ones go their own way."""
        with self._lock:
            due = [each for each in bucket if all(map(_has_dense_gradient, self.tensors.get(each, [None])))]
            items = {
                each: _item(list(map(_taken, self.tensors.pop(each))), each.spec, each.equal, True) for each in due
            }
            if items:
                self.travelling.start(due[0].spec.xp, items)

    def settle(self, create_graph: bool = False, only_hooked: bool = False) -> None:
        with self._lock:
            due = [each for each in list(self.tensors) if not only_hooked or each.hooks or each.after_hooks]
            due.sort(key=lambda accumulator: accumulator.serial)
            taken = [list(map(_taken, self.tensors.pop(each))) for each in due]
            travelling, self.travelling = self.travelling, Travelling()
        with torch.inference_mode(False), torch.set_grad_enabled(create_graph):
            last = true_gradients([each.spec for each in due], taken, [each.equal for each in due], in_place=True)
            early = [(each, _gradient(each.spec, shards)) for each, shards in travelling.finish()]
            for accumulator, grad in sorted([*early, *zip(due, last)], key=lambda pair: pair[0].serial):
                if grad is not None:
                    accumulator.add(grad)


_outstanding = _Outstanding()


def _receive(leaf: Leaf, grad: Tensor) -> None:
    shard = leaf.shard
    shard.grad = grad if shard.grad is None else grad.add_(shard.grad)
    leaf.owner.arrive(shard)


RECEIVER = Receiver(_outstanding.start, _receive)


def end_pass() -> None:
    """Reduce what has come after a pass's own end."""
    _outstanding.settle(only_hooked=_outstanding.deferring)


def _has_dense_gradient(shard: Tensor | None) -> bool:
    return shard is not None and shard.grad is not None and not shard.grad.is_sparse


def _taken(shard: Tensor) -> Tensor | None:
    grad, shard.grad = shard.grad, None
    return grad


@contextlib.contextmanager
def deferred_reduction(enabled: bool = True) -> Iterator[None]:
    """Backward passes in this block leave their gradients unreduced, except those that a hook must see.

    The next backward pass outside the block reduces them with its own, and so does reading a `.grad`.
    """
    before, _outstanding.deferring = _outstanding.deferring, enabled
    try:
        yield
    finally:
        _outstanding.deferring = before


def is_deferring() -> bool:
    return _outstanding.deferring


def find_accumulator(tensor: DTensor) -> Accumulator | None:
    return tensor.shards[0].__dict__.get("_accumulator")


def accumulator_of(tensor: DTensor) -> Accumulator:
    """The accumulator of a tensor that requires gradients, made if need be."""
    accumulator = find_accumulator(tensor)
    if accumulator is None:
        accumulator = Accumulator(tensor)
        if tensor.shards[0].grad is not None:  # a kernel made these leaves, and they have been reached already
            accumulator.note()
    return accumulator


def true_gradients(
    specs: Sequence[TensorSpec],
    local: Sequence[Sequence[Tensor | None]],
    equal: Sequence[Axes] = (),
    in_place: bool = False,
) -> list[DTensor | None]:
    """For each tensor, its gradient as a DTensor from those of its hosted shards, or None if no shard has one.

    `equal` has, for each tensor, the axes along which these are known to be equal. They may be summed `in_place`.
    """
    results: list[DTensor | None] = [None] * len(specs)
    items: dict[int, Item] = {}
    for i, grads in enumerate(local):
        are_sparse = [grad.is_sparse for grad in grads if grad is not None]
        if sum(are_sparse) == len(grads):
            results[i] = sparse_sums.summed(specs[i].layout, list(map(sparse_sums.rows_of, grads)))
        elif are_sparse:
            items[i] = _item(grads, specs[i], equal[i] if equal else (), in_place)
    for i, shards in zip(items, reduce_gradients(specs[0].xp, list(items.values())) if items else ()):
        results[i] = _gradient(specs[i], shards)
    return results


def _item(grads: Sequence[Tensor | None], spec: TensorSpec, equal: Axes, in_place: bool) -> Item:
    """Autograd may leave a leaf with a view of a gradient that other leaves or nodes have too."""
    given = [with_storage(grad) for grad in grads if grad is not None]
    if len(given) < len(grads):
        return _filled(grads, spec.layout), spec.layout
    return spared((given, spec.layout), equal, bool(equal) and in_place and all(map(private.has_own_memory, given)))


def _gradient(spec: TensorSpec, shards: list[Tensor]) -> DTensor:
    if spec.layout.pending or spec.xp.dtype(shards[0]) != spec.dtype:
        return wrap(spec.xp, shards, spec.layout.with_pending(()))
    gradient: DTensor = spec.xp.wrap(shards, spec)
    return gradient


def _filled(grads: Sequence[Tensor | None], layout: Layout) -> list[Tensor]:
    like = next(grad for grad in grads if grad is not None)
    ranks = hosted(layout.mesh)
    return [
        like.new_zeros(layout.local_shape(ranks[i])) if grad is None else with_storage(grad)
        for i, grad in enumerate(grads)
    ]


def placed(value: Operand, layout: Layout, own: bool = False) -> DTensor:
    """A plain or distributed value that the user supplied, in `layout`."""
    why = Why("assignment", "the value must lie as the tensor that it belongs to does", asked=True)
    if value.is_sparse:
        if not isinstance(value, SparseDTensor) or value.table != layout:
            raise LayoutError(f"A sparse tensor cannot be moved to {layout}. Pass its to_dense().")
        return value.clone() if own else value
    if isinstance(value, DTensor):
        return moved(value, layout, why, own)
    return moved(replicated(value, layout.mesh, why.op), layout, why, own=True)


def run_hooks(hooks: Hooks, grad: DTensor) -> Operand:
    """`grad` after each hook has seen and perhaps replaced it."""
    for hook in list(hooks.values()):
        changed = hook(grad)
        if changed is not None:
            check_gradient(changed, grad, "The gradient that a hook returned")
            grad = changed
    return grad


def check_gradient(grad: object, tensor: DTensor, what: str) -> None:
    if not isinstance(grad, Tensor):
        raise TypeError(f"{what} must be a tensor or None, but is a {type(grad).__name__}.")
    if grad.shape != tensor.shape or grad.dtype != tensor.dtype:
        found, wanted = (f"{each.dtype} of shape {tuple(each.shape)}" for each in (grad, tensor))
        raise RuntimeError(f"{what} is {found}, but must be {wanted} as its tensor is.")
