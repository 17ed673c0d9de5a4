"""Gradients of functions of DTensors, through `hp.value_and_grad` and through MindSpore's own `grad` family.

Autograd knows only the shards. So it is asked for the gradients of the local Parameters and inputs, seeded at the
local outputs, and the replicas' terms are summed in buckets.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import mindspore as ms
from mindspore import Parameter, Tensor

from hyper_parallel.base import Array, LayoutError, is_array, tree
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.base.tree import Leaf, Tree
from hyper_parallel.dispatch import resting
from hyper_parallel.frameworks.mindspore import private, stale_parameters
from hyper_parallel.frameworks.mindspore.autograd.plain_parameters import refuse_aliased
from hyper_parallel.frameworks.mindspore.autograd.planning import Pass
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK as xp
from hyper_parallel.layout import LINEAR
from hyper_parallel.tensor import DTensor, Why, before_backward, is_dtensor, settled, whole, wrap
from hyper_parallel.tensor.gradients.buckets import local_gradients, reduce_gradients
from hyper_parallel.tensor.gradients.deferral import deferring, pending_gradient
from hyper_parallel.tensor.gradients.passes import backward_pass
from hyper_parallel.tensor.gradients.schedule import UNPLANNED, current_schedule

_WHY = Why("value_and_grad", "the gradient starts from a settled value", asked=True)

is_higher_order: ContextVar[bool] = ContextVar("is_higher_order", default=False)
"""Whether the running function is differentiated within another that is."""

Weights: TypeAlias = Parameter | Iterable[Parameter] | None

Result: TypeAlias = tuple[Tree, tuple[Tree, ...], tuple[Tensor, ...]]
"""A function's value, its gradients by position, and those by weight."""


def shards_of(tensors: Sequence[Tensor]) -> list[Array]:
    """What autograd sees of these tensors, distributed or plain, end to end."""
    return [shard for x in tensors for shard in (x.shards if isinstance(x, DTensor) else [x])]


def grouped(arrays: Sequence[Array], tensors: Sequence[Tensor]) -> list[list[Array]]:
    """The opposite of `shards_of`: for each tensor, its share of `arrays`."""
    remaining = iter(arrays)
    return [[next(remaining) for _ in shards_of([x])] for x in tensors]


def rewrapped(arrays: Sequence[Array], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like `tensors`, with `arrays` in place of their shards."""
    pairs = zip(tensors, grouped(arrays, tensors))
    return [xp.wrap(shards, x.spec) if isinstance(x, DTensor) else shards[0] for x, shards in pairs]


def true_gradients(local: Sequence[Array], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of `tensors`, each split as its tensor is, from those of their shards."""
    groups = grouped(local, tensors)
    items = [(grads, x.layout) for x, grads in zip(tensors, groups) if isinstance(x, DTensor)]
    reduced = iter(reduce_gradients(xp, items))
    return [
        wrap(xp, next(reduced), x.layout.with_pending(())) if isinstance(x, DTensor) else grads[0]
        for x, grads in zip(tensors, groups)
    ]


def _finished(backward: Pass, local: Sequence[Array], tensors: Sequence[Tensor], is_deferred: bool) -> list[Tensor]:
    """`true_gradients` after a pass that has begun to sum some. If `is_deferred`, the sums are left pending."""
    groups, started = grouped(local, tensors), backward.travelling.owners
    items = {i: backward.item(i, groups[i]) for i, x in enumerate(tensors) if is_dtensor(x) and i not in started}
    if is_deferred:
        results = {i: pending_gradient(xp, *item) for i, item in items.items()}
    else:
        summed = [*zip(items, reduce_gradients(xp, list(items.values()))), *backward.travelling.finish()]
        results = {i: wrap(xp, shards, tensors[i].layout.with_pending(())) for i, shards in summed}
    return [results[i] if i in results else grads[0] for i, grads in enumerate(groups)]


def seeds(gradients: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Array]:
    """The opposite of `true_gradients`."""
    local = []
    for gradient, x in zip(gradients, tensors):
        if isinstance(x, DTensor):
            local += local_gradients(gradient, x.layout)
        else:
            local.append(whole(gradient, _WHY) if isinstance(gradient, DTensor) else gradient)
    return local


def linear(x: Tensor) -> Tensor:
    """`x` with nothing pending but sums and averages, whose terms' gradients do not depend on their values."""
    return settled(x, _WHY) if isinstance(x, DTensor) and any(r not in LINEAR for _, r in x.layout.pending) else x


def _ones_like(x: Tensor) -> Tensor:
    ones = [xp.full(shard.shape, 1, shard) for shard in shards_of([x])]
    return wrap(xp, ones, x.layout.with_pending(())) if isinstance(x, DTensor) else ones[0]


def _root(outputs: Tree, sens: Tree) -> tuple[Array, list[Tensor]]:
    """A plain scalar whose backward feeds `sens`, or ones, to the outputs, and the tensors that it feeds."""
    tensors = tree.leaves(outputs, is_array)
    if not tensors:
        raise TypeError(f"The function to differentiate must return a tensor, but it returned {outputs!r}.")
    given = list(map(_ones_like, tensors)) if sens is None else tree.leaves(sens, is_array)
    if [x.shape for x in given] != [x.shape for x in tensors]:
        raise ValueError(
            f"sens has shapes {[x.shape for x in given]}, but the outputs have {[x.shape for x in tensors]}. "
            "Pass one gradient of the same shape for each output."
        )
    tensors = list(map(linear, tensors))
    local = seeds(given, tensors)
    before_backward([x.device_mesh for x in tensors if isinstance(x, DTensor)])
    return private.autograd_node(lambda _: [Tensor(0.0)], lambda _: local, shards_of(tensors))[0], tensors


@recorded(Kind.WRAPS)
def differentiate(
    fn: Callable[..., Any],
    args: Sequence[Tree],
    kwargs: dict[str, Any],
    positions: Sequence[int],
    weights: Sequence[Parameter],
    has_aux: bool = False,
    sens: Tree = None,
) -> Result:
    """``fn(*args, **kwargs)``, and its gradients for the arguments at `positions` and for `weights`."""
    _check(args, positions, weights)
    inputs = tree.leaves([args[position] for position in positions], is_array)
    values = []

    def on_shards(*shards: Array) -> Array:
        given = tree.replace_leaves([args[position] for position in positions], rewrapped(shards, inputs), is_array)
        value = fn(*(dict(zip(positions, given)).get(i, arg) for i, arg in enumerate(args)), **kwargs)
        if has_aux and not (isinstance(value, tuple) and len(value) > 1):
            raise ValueError(f"With has_aux, the function must return (loss, ...), but it returned {value!r}.")
        values.append(value)
        root, outputs = _root(value[0] if has_aux else value, sens)
        running.enter_context(backward_pass())
        if not is_nested:  # or the pass is recorded, and must be the plain one
            running.enter_context(backward.running(outputs, grouped([*shards, *leaves], asked), is_deferred))
        return root

    asked, is_nested, is_deferred = [*inputs, *weights], private.is_recording(), deferring.get()
    with resting(*weights):
        flat, leaves = shards_of(inputs), shards_of(weights)
        backward = Pass([x.spec if isinstance(x, DTensor) else None for x in asked])
        with private.abandoning_on_error(), contextlib.ExitStack() as running:
            running.callback(is_higher_order.reset, is_higher_order.set(is_nested))
            running.callback(current_schedule.reset, current_schedule.set(UNPLANNED))  # an outer pass may be under way
            found = ms.grad(on_shards, tuple(range(len(flat))) or None, leaves or None)(*flat)
        grads = _finished(backward, tree.leaves(found, is_array), asked, is_deferred)
    by_position = tree.replace_leaves(tuple(args[position] for position in positions), grads, is_array)
    return values[0], by_position, tuple(grads[len(inputs) :])


def _check(args: Sequence[Tree], positions: Sequence[int], weights: Sequence[Parameter]) -> None:
    for position in positions:
        if not 0 <= position < len(args) or not tree.leaves(args[position], is_array):
            raise ValueError(
                f"grad_position {position} names no tensor among the {len(args)} positional arguments. Count them "
                "from 0, and pass the tensor by position."
            )
    for weight in weights:
        stale_parameters.refuse(weight)
        if not isinstance(weight, Parameter):
            raise TypeError(
                f"Gradients are taken for Parameters, but got a {type(weight).__name__}. Pass "
                "model.trainable_params(), or pass the tensor as an argument and name it in grad_position."
            )


def value_and_grad(
    fn: Callable[..., Any], params: Weights, grad_position: int | Sequence[int] | None, has_aux: bool
) -> Callable[..., tuple[Tree, Tree]]:
    """See `hp.value_and_grad`."""
    positions = _listed(grad_position, int)

    def run(*args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        value, by_position, by_weight = differentiate(fn, args, kwargs, positions, weights, has_aux)
        return value, _arranged(by_position, by_weight, len(positions) == 1, params)

    weights = _listed(params, Tensor)
    _check((), (), weights)
    if not weights and not positions:
        raise ValueError("There is nothing to differentiate for. Pass model.trainable_params(), or a grad_position.")
    return run


def _listed(value: Tree, single: type) -> list[Leaf]:
    return [] if value is None else [value] if isinstance(value, single) else list(value)


def _arranged(by_position: Tree, by_weight: Tree, single_input: bool, weights: Weights) -> Tree:
    """The gradients as MindSpore arranges them: those of inputs, those of weights, or a pair of both."""
    parts = [by_position[0] if single_input else by_position] if by_position else []
    if weights is not None:
        parts.append(by_weight[0] if isinstance(weights, Tensor) else by_weight)
    return parts[0] if len(parts) == 1 else tuple(parts)


def _native_grad(
    original: Original,
    op: private.GradOp,
    fn: Callable[..., Any],
    weights: Weights = None,
    *position: Any,
    **named: Any,
) -> Callable[..., Tree]:
    """`ms.grad`, `ms.value_and_grad` and `ops.GradOperation` end here, once for each call of the function they make."""
    native = original(op, fn, weights, *position, **named)
    if not private.runs_eagerly(op):
        return native

    def run(*args: Any, **kwargs: Any) -> Tree:
        refuse_aliased(tree.leaves(weights, is_array))  # `differentiate` comes by here too
        if not private.is_recording():
            xp.recording += 1
        if not holds_dtensor((args, *kwargs.values(), weights)):
            return native(*args, **kwargs)
        sens = kwargs.pop("sens", None) if op.sens_param else None
        if op.sens_param and sens is None:
            args, sens = args[:-1], args[-1]
        wanted = weights if op.get_by_list else None
        positions, has_aux = _native_positions(op, args, position), getattr(op, "has_aux", False)
        value, by_position, by_weight = differentiate(
            fn, args, kwargs, positions, _listed(wanted, Tensor), has_aux, sens
        )
        grads = _arranged(by_position, by_weight, len(positions) == 1 and not op.get_all, wanted)
        if getattr(op, "return_ids", False):
            grads = private.with_ids(position[0], weights, grads)
        if getattr(op, "get_value", False):
            return value, grads
        return (grads, value[1:]) if has_aux else grads

    return run


def _native_positions(op: private.GradOp, args: Sequence[Tree], position: tuple[Any, ...]) -> list[int]:
    if getattr(op, "get_by_position", False):
        return _listed(position[0], int)
    tensors = [i for i, arg in enumerate(args) if is_array(arg)]
    return tensors if op.get_all else [] if op.get_by_list else tensors[:1]


def _refuse_recording(seam: str) -> None:
    """MindSpore would start the backward pass from a shell, or end it at one, and find only zeros."""

    def guard(
        original: Original, executor: private.Executor, fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Tree:
        if holds_dtensor(args if seam == "backward" else args[:1]):
            private.abandon_recording()
            raise LayoutError(
                "MindSpore cannot differentiate DTensors this way (ms.vjp, or ms.grad or set_grad with no "
                "distributed input or weight). Use hp.value_and_grad."
            )
        return original(executor, fn, *args, **kwargs)

    private.around(seam, guard)


def install() -> None:
    private.around("grad", _native_grad)
    private.around("grad operation", _native_grad)
    _refuse_recording("end of forward")
    _refuse_recording("backward")
