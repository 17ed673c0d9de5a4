"""Makes a user's `torch.autograd.Function` work on DTensors.

`Function.apply` consults no hook, and would see DTensors that have no history, so the graph would end there in
silence. Here it runs between two nodes: one folds shards into a DTensor that autograd tracks as a whole, and the other
unfolds the result. The user's `forward` and `backward` see whole tensors and true gradients.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from hyper_parallel.base import Kernel, LayoutError, tree
from hyper_parallel.base.recording import Kind, listener, not_replayable, under_way
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd.accumulators import true_gradients
from hyper_parallel.tensor import DTensor, Why, is_dtensor, settled, storage_of
from hyper_parallel.tensor.gradients import borders
from hyper_parallel.tensor.gradients.buckets import local_gradients
from hyper_parallel.tensor.gradients.roles import Mark, even_along_replicas


def alias_of(tensor: DTensor, shards: list[Tensor] | None = None) -> DTensor:
    """Another DTensor of the same memory."""
    alias = tensor.spec.xp.wrap(shards or tensor.shards, tensor.spec)
    storage_of(tensor).add(alias)
    return alias


class _Fold(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: DTensor, *shards: Tensor) -> DTensor:
        ctx.layout, ctx.hosted, ctx.label = tensor.layout, len(shards), Mark(even_along_replicas(tensor.layout))
        ctx.set_materialize_grads(False)
        return alias_of(tensor)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: DTensor | None) -> tuple[Tensor | None, ...]:
        return None, *([None] * ctx.hosted if grad is None else local_gradients(grad, ctx.layout))


class _Unfold(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: DTensor, saved: list[DTensor], is_saved: bool) -> tuple[Tensor, ...]:
        ctx.spec, ctx.is_saved = tensor.spec, is_saved
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each.shards[0].detach() for each in saved))
        return tuple(shard.detach() for shard in tensor.shards)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> tuple[DTensor | None, None, None]:
        _ = ctx.saved_tensors  # raises if a DTensor that the user's function saved has been written since
        if ctx.is_saved and torch.is_grad_enabled():
            raise LayoutError(
                "An autograd.Function that saves a DTensor which it returns cannot be differentiated twice. Save its "
                "inputs instead, and recompute the result in backward."
            )
        return true_gradients([ctx.spec], [grads])[0], None, None


_fold, _unfold = private.direct_apply(_Fold), private.direct_apply(_Unfold)


def apply(function: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`, which the compiler knows by this name."""
    if under_way and (recorder := listener.get()) is not None:
        return recorder.call(Kind.CALLS_BACK, apply, (function, *args), kwargs)
    if not torch.is_grad_enabled() or function is private.CHECKPOINT_INPUT_SAVER:
        return private.run_function(function, *args, **kwargs)
    inputs = [_folded(arg) if isinstance(arg, DTensor) else arg for arg in args]
    named = {name: _folded(arg) if isinstance(arg, DTensor) else arg for name, arg in kwargs.items()}
    result = private.run_function(function, *inputs, **named)
    outputs = _outputs(result)
    if not any(isinstance(value, DTensor) for value in (*args, *kwargs.values(), *outputs)):
        return result
    node = next(filter(None, map(_own_node, outputs)), None)
    if node is None:
        return result
    if any(isinstance(output, DTensor) and output is given for output in outputs for given in inputs):
        raise LayoutError(
            f"{function.__name__} marks a DTensor as dirty, whose history cannot be rewritten. Return a new tensor."
        )
    node.register_hook(_gathering_plain_inputs(node))
    saved = [each for each in private.saved_by(node) if isinstance(each, DTensor)]
    return tree.map_leaves(
        lambda output: _unfolded(output, node, saved),
        result,
        lambda value: isinstance(value, DTensor) and _own_node(value) is not None,
    )


def _bypassed(
    function: type[Function], run_forward: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The forward of a call that missed `apply`. The engine has seen no history in its DTensors, so it starts anew.

    The engine will still rewrite the history of the results as it sees fit, which is harmless only to DTensors, and
    only if it tracks no input.
    """
    not_replayable(f"calls {function.__name__} through an old reference to its apply")
    inputs = (*args, *kwargs.values())
    is_tracked = private.is_in_forward_mode() or any(map(_is_tracked, inputs))
    if not any(isinstance(value, DTensor) and value.requires_grad for value in inputs):
        result = run_forward()
        is_cut = is_tracked and any(isinstance(output, DTensor) for output in _outputs(result))
    else:
        with torch.enable_grad():
            result = apply(function, *args, **kwargs)
        is_cut = is_tracked or any(map(_is_tracked, _outputs(result)))
    if is_cut:
        name = function.__name__
        raise LayoutError(
            f"{name} mixes DTensors with plain tensors that need gradients, and was called through a reference to "
            f"its apply that is older than the first DTensor, so gradients would be lost. Write {name}.apply(...) at "
            "the call, or import hyper_parallel.frameworks.torch before taking the reference."
        )
    return result


def _outputs(result: object) -> tuple[object, ...]:
    return result if isinstance(result, tuple) else (result,)


def _is_tracked(value: object) -> bool:
    """Whether autograd follows `value` itself, rather than its shards."""
    with private.without_torch_function():
        return isinstance(value, Tensor) and Tensor.requires_grad.__get__(value)


def _own_node(value: object) -> Node | None:
    """The node that made `value` as a whole, rather than its shards."""
    with private.without_torch_function():
        return Tensor.grad_fn.__get__(value) if isinstance(value, Tensor) else None


def _folded(tensor: DTensor) -> DTensor:
    if not tensor.requires_grad:
        return tensor
    if any(reduction not in ("sum", "avg") for _, reduction in tensor.layout.pending):
        tensor = settled(tensor, Why("Function.apply", "an autograd.Function needs a pending max or norm settled"))
    borders.has_exits.set()  # the function may return a plain tensor
    return _fold(tensor, *tensor.shards)


def _unfolded(output: DTensor, node: Node, saved: list[DTensor]) -> DTensor:
    is_attribute = any(each is output for each in tree.leaves(vars(node), is_dtensor))
    is_saved = is_attribute or any(each.shards is output.shards for each in saved)
    result: Tensor = alias_of(output, list(_unfold(output, saved, is_saved)))
    if not is_attribute:  # the node would own itself
        output.shards, output._memo = result.shards, None  # `forward` may have kept it, and its user reads the shards
    result._made_by = result.shards[0].grad_fn, node
    return result


def _gathering_plain_inputs(node: Node) -> Kernel:
    """A hook that makes the gradients of plain inputs plain."""
    are_folded = [private.function_of(source) is _Fold for source, _ in node.next_functions]

    def hook(grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(
            grad.full_tensor() if isinstance(grad, DTensor) and not is_folded else grad
            for grad, is_folded in zip(grads, are_folded)
        )

    return hook


class _Packed(NamedTuple):
    """Hides a saved DTensor from `apply`, as the checkpoint's first pass does. Both must save the same tensors."""

    value: object


def keeping_history(recompute: Kernel) -> Kernel:
    """A checkpoint's `recompute`, in which a DTensor that a function or an inner checkpoint saves keeps its history.

    The checkpoint detaches what it saves, and autograd attaches that again, which does nothing for a DTensor's shards.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        hooks = private.saving_hooks()
        assert hooks is not None
        pack, unpack = hooks

        @functools.wraps(pack)  # we recognise a checkpoint by its hook's module, and PyTorch 2.14 by its attributes
        def pack_whole(x: Tensor) -> object:
            if not isinstance(x, DTensor):
                return pack(x)
            alias = alias_of(x, [shard.detach() for shard in x.shards])
            try:
                return _Packed(pack(alias))
            finally:  # the last one to be saved stops the recomputation by raising
                alias.shards = x.shards

        def unpack_whole(packed: object) -> Tensor:
            return unpack(packed.value if isinstance(packed, _Packed) else packed)

        with torch.autograd.graph.saved_tensors_hooks(pack_whole, unpack_whole):
            return recompute(*args, **kwargs)

    return run


def intercept_functions() -> None:
    private.intercept_apply(apply)
    private.intercept_bypasses(_bypassed)
