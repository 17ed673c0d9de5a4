"""A Cell's own `bprop`, and recomputation. MindSpore would tie both to the shells, which autograd never visits."""

from collections.abc import Callable
from typing import Any

from mindspore import nn

from hyper_parallel.base import Array, LayoutError, is_array, tree
from hyper_parallel.base.modules import in_current_scopes
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.autograd.gradients import linear, rewrapped, seeds, shards_of, true_gradients
from hyper_parallel.frameworks.mindspore.compiled import is_sharded
from hyper_parallel.frameworks.mindspore.hollow import is_hollow
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK as xp
from hyper_parallel.frameworks.mindspore.tensor import alias
from hyper_parallel.tensor import is_dtensor


def _cell_bprop(original: Original, cell: nn.Cell, *args: Any, **kwargs: Any) -> Tree:
    block = private.recomputed_block(cell)
    owner = cell if block is None else getattr(getattr(block, "function", None), "__self__", block)
    if not holds_dtensor((args, *kwargs.values())) and not is_sharded(owner):
        return original(cell, *args, **kwargs)
    if block is not None:
        return private.recompute(block, *args, **kwargs)
    if kwargs or cell.trainable_params():
        raise _unsupported(f"The bprop of {type(cell).__name__}, which has keyword arguments or parameters,")
    return _with_bprop(cell, tree.map_leaves(linear, args, is_dtensor))


def _with_bprop(cell: nn.Cell, args: tuple[Any, ...]) -> Tree:
    """Run `cell` as one autograd node. Its `bprop` takes and returns true gradients, as on one device."""
    inputs = tree.leaves(args, is_array)
    with private.no_grad():
        result = tree.map_leaves(linear, cell.construct(*args), is_dtensor)
    outputs = tree.leaves(result, is_array)

    def backward(local: list[Array]) -> list[Array]:
        incoming = tree.replace_leaves(result, true_gradients(local, outputs), is_array)
        returned = cell.bprop(*args, result, incoming)
        returned = returned if isinstance(returned, tuple) else (returned,)
        if len(returned) != len(args):
            raise TypeError(
                f"The bprop of {type(cell).__name__} returned {len(returned)} gradients for {len(args)} inputs. "
                "Return one for each."
            )
        return [shard for arg, gradient in zip(args, returned) for shard in _seeds_for(arg, gradient)]

    shards = xp.differentiable(lambda _: list(map(xp.clone, shards_of(outputs))), backward, shards_of(inputs))
    return tree.replace_leaves(result, rewrapped(shards, outputs), is_array)


def _seeds_for(arg: Tree, gradient: Tree) -> list[Array]:
    tensors = tree.leaves(arg, is_array)
    if gradient is None:
        return [xp.full(shard.shape, 0, shard) for shard in shards_of(tensors)]
    return seeds(tree.leaves(gradient, is_array), tensors)


def _recompute(
    original: Original,
    block: Callable[..., Any],
    output_recompute: bool,
    early_stop: bool,
    context_fn: Callable[[], object],
    *args: Any,
    **kwargs: Any,
) -> Tree:
    if not holds_dtensor((args, *kwargs.values())) and not is_sharded(getattr(block, "__self__", block)):
        return original(block, output_recompute, early_stop, context_fn, *args, **kwargs)
    save_rng_state = kwargs.pop("save_rng_state", True)

    @in_current_scopes
    def run() -> Tree:
        # New aliases remember no settled value, so both runs do the same work.
        given, named = tree.map_leaves(lambda x: alias(x, x.shards), (args, kwargs), is_dtensor)
        return _recomputed_first(block(*given, **named))

    return original(run, False, False, context_fn, save_rng_state=save_rng_state)


def _recomputed_first(result: Tree) -> Tree:
    """`result` behind a node that sets off recomputation.

    Left to the first op that needs a saved tensor, that would come later on a rank whose shards are empty, and the
    ranks' collectives would fall out of step.
    """
    outputs = [x for x in tree.leaves(result, is_array) if xp.needs_grad(shards_of([x])[0])]
    if not outputs:
        return result
    shards = private.autograd_node(lambda xs: list(map(xp.clone, xs)), list, shards_of(outputs), saves=True)
    replaced = dict(zip(map(id, outputs), rewrapped(shards, outputs)))
    return tree.map_leaves(lambda x: replaced.get(id(x), x), result, is_array)


def _unsupported(what: str) -> LayoutError:
    return LayoutError(
        f"{what} cannot be applied to DTensors, and their gradients would be lost. Pass every tensor by position to "
        "a Cell that has a bprop and no parameters, or call it on the shards inside hp.custom_shard."
    )


def _cell_bprop_result(
    original: Original, executor: private.Executor, cell: nn.Cell, output: Tree, *args: Any, **kwargs: Any
) -> Tree:
    if holds_dtensor((output,)):
        raise _unsupported(f"The bprop of {type(cell).__name__}, which makes a DTensor from plain inputs,")
    return original(executor, cell, output, *args, **kwargs)


def _custom_function(original: Original, function: type, *args: Any, **kwargs: Any) -> Tree:
    if not holds_dtensor((args, *kwargs.values())):
        result = original(function, *args, **kwargs)
        # A DTensor that it made from plain inputs comes back as a bare shell.
        if not any(is_dtensor(x) or (x.is_meta and not is_hollow(x)) for x in tree.leaves(result, is_array)):
            return result
    raise _unsupported(f"The custom function {function.__name__}")


def install() -> None:
    private.around("cell bprop", _cell_bprop)
    private.around("cell bprop result", _cell_bprop_result)
    private.around("recompute", _recompute)
    private.around_custom_functions(_custom_function)
