"""Serves MindSpore's own parallel API where MindSpore would ignore it: `shard`, `reshard` and `init`.

Scripts call these before they show a tensor. So this module is loaded with MindSpore itself, and stands outside the
`mindspore` package next to it, whose loading patches far more and fixes settings of the runtime.
"""

import functools
import inspect
import os
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import mindspore as ms
from mindspore import communication, mint, nn, ops
from mindspore.communication import comm_func

from hyper_parallel.base import LayoutError, is_array, tree
from hyper_parallel.base.tree import Tree
from hyper_parallel.launch.settings import MONITORED
from hyper_parallel.layout import DeviceMesh, Layout, converted
from hyper_parallel.tensor import DTensor, Why, moved, replicated
from hyper_parallel.transport.errors import LaunchError

Function = Callable[..., Any]
Strategy: TypeAlias = "ms.Layout | Layout | tuple[int, ...] | None"
"""How MindSpore says that one tensor is split: a layout, or the number of parts of each dim."""

Strategies: TypeAlias = Sequence[Strategy] | None
ShardModule = Callable[[nn.Cell, DeviceMesh, dict[str, Any]], object]

_COLLECTIVE = re.compile("all_|barrier|batch_isend|broadcast|gather|i?recv|i?send|reduce|scatter")
_COLLECTIVE_PRIMITIVES = (
    *("AllGather", "AllReduce", "AlltoAll", "AlltoAllV", "Barrier", "Broadcast", "CollectiveGather"),
    *("CollectiveScatter", "Receive", "Reduce", "ReduceScatter", "Send"),
)


def _is_left_to_mindspore() -> bool:
    """Whether the program has chosen MindSpore's own parallelism, which compiles the strategies into a graph."""
    is_graph_mode = ms.get_context("mode") == ms.GRAPH_MODE
    return bool(is_graph_mode or ms.get_auto_parallel_context("parallel_mode") != ms.ParallelMode.STAND_ALONE)


def _layout(strategy: Strategy, name: str) -> Layout | None:
    """The layout that a strategy asks for, if it asks for any."""
    layout = converted(strategy)
    if layout is None or isinstance(layout, Layout):
        return layout
    if isinstance(layout, tuple) and all(parts == 1 for parts in layout):
        return None
    raise LayoutError(
        f"{name} got the strategy {strategy!r}, which does not say which ranks hold the parts. Give a layout for each "
        'tensor, as in ms.Layout((2, 2), ("dp", "tp"))("dp", "None"), or use hp.shard_module.'
    )


def _layouts(strategies: Strategies, name: str) -> list[Layout | None]:
    if strategies is not None and not isinstance(strategies, (tuple, list)):
        raise TypeError(f"{name} needs a tuple with a strategy for each tensor, but got {strategies!r}.")
    return [_layout(strategy, name) for strategy in strategies or ()]


def _moved(x: ms.Tensor, layout: Layout | None, name: str) -> ms.Tensor:
    if layout is None:
        return x
    tensor, target = x if isinstance(x, DTensor) else replicated(x, layout.mesh, name), layout.with_shape(x.shape)
    why = Why(name, f"the strategy asks for {target}", asked=True)
    return tensor if tensor is x and tensor.layout == target else moved(tensor, target, why, own=True)


def _placed(values: Tree, strategies: Strategies, name: str) -> Tree:
    """`values`, with each tensor in turn moved to its layout."""
    layouts, tensors = _layouts(strategies, name), tree.leaves(values, is_array)
    if any(layouts[len(tensors) :]):
        raise LayoutError(f"{name} has {len(layouts)} strategies for {len(tensors)} tensors. Give one for each.")
    placed = [_moved(x, layout, name) for x, layout in zip(tensors, layouts)]
    return tree.replace_leaves(values, placed + tensors[len(placed) :], is_array) if any(layouts) else values


def _sharded(function: Function, name: str, in_strategy: Strategies, out_strategy: Strategies) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Tree:
        if _is_left_to_mindspore():
            return function(*args, **kwargs)
        args, kwargs = _placed((args, kwargs), in_strategy, name)
        return _placed(function(*args, **kwargs), out_strategy, name)

    return run


def _shard_cell(
    shard_module: ShardModule,
    cell: nn.Cell,
    in_strategy: Strategies,
    out_strategy: Strategies = None,
    parameter_plan: Mapping[str, Strategy] | None = None,
) -> None:
    name = f"{type(cell).__name__}.shard"
    ends = {":input": _layouts(in_strategy, name), ":output": _layouts(out_strategy, name)}
    paths = {parameter.name: path for path, parameter in cell.parameters_and_names()}
    keys = {key.removeprefix("self."): strategy for key, strategy in (parameter_plan or {}).items()}
    weights = {paths.get(key, key): layout for key, strategy in keys.items() if (layout := _layout(strategy, name))}
    given = [*filter(None, (*ends[":input"], *ends[":output"])), *weights.values()]
    if given:
        shard_module(cell, given[0].mesh, {end: layouts for end, layouts in ends.items() if any(layouts)} | weights)


def _shard(
    shard_module: ShardModule,
    fn: Function,
    in_strategy: Strategies,
    out_strategy: Strategies = None,
    parameter_plan: Mapping[str, Strategy] | None = None,
) -> Function:
    if isinstance(fn, nn.Cell):
        _shard_cell(shard_module, fn, in_strategy, out_strategy, parameter_plan)
        return fn
    if parameter_plan:
        raise TypeError(f"ms.shard needs a Cell for a parameter_plan, but got {fn!r}. Use hp.distribute_tensor.")
    return _sharded(fn, "ms.shard", in_strategy, out_strategy)


def _reshard(tensor: ms.Tensor, layout: Strategy) -> ms.Tensor:
    return _moved(tensor, _layout(layout, "ms.reshard"), "ms.reshard")


def _shard_primitive(
    primitive: ops.Primitive, original: Function, in_strategy: Strategies = None, out_strategy: Strategies = None
) -> ops.Primitive:
    """Layouts take effect in eager calls, so a graph that is compiled later finds the primitive as it was.

    Numbers stay hints for MindSpore's compiler. Many models carry them, and may be sharded by a plan all the same.
    """
    original(primitive, in_strategy, out_strategy)
    primitive.__class__ = getattr(primitive, "unsharded_class", primitive.__class__)
    if any(isinstance(each, ms.Layout) for each in (*(in_strategy or ()), *(out_strategy or ()))):
        primitive.__class__ = _following_strategies(primitive.__class__)
        primitive.eager_strategies = in_strategy, out_strategy
    return primitive


@functools.cache
def _following_strategies(kind: type[ops.Primitive]) -> type[ops.Primitive]:
    def call(primitive: ops.Primitive, *args: Any, **kwargs: Any) -> Tree:
        unsharded = functools.partial(kind.__call__, primitive)
        return _sharded(unsharded, f"{primitive.name}.shard", *primitive.eager_strategies)(*args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "unsharded_class": kind, "eager_strategies": (None, None)})


def _init(original: Function, backend_name: str | None = None) -> None:
    """On CPU MindSpore's engine needs msrun. Ranks that were started otherwise meet when they make a mesh."""
    if ms.get_context("device_target") != "CPU" or "MS_ROLE" in os.environ:
        original(backend_name)
    else:
        _guard_collectives()


@functools.cache
def _guard_collectives() -> None:
    """Without their engine, MindSpore's collectives crash the process."""

    def guard(name: str, original: Function, /, *args: Any, **kwargs: Any) -> object:
        if not communication.GlobalComm.INITED:
            raise LaunchError(
                f"MindSpore's {name} needs its own engine, which on CPU only msrun starts. Use hp.collectives, or "
                "start the script with msrun. A model from hp.shard_module needs no parallel_mode or gradient reducer."
            )
        return original(*args, **kwargs)

    def guarded(kind: type[ops.Primitive], call: Function) -> Function:
        return lambda *args, **kwargs: guard(kind.__name__, call, *args, **kwargs)

    for kind in (getattr(ops, name) for name in _COLLECTIVE_PRIMITIVES):
        kind.__call__ = guarded(kind, kind.__call__)
    modules = mint.distributed, comm_func
    named = ((name, each) for module in modules for name, each in vars(module).items() if _COLLECTIVE.match(name))
    functions = {inspect.unwrap(each): name for name, each in named if inspect.isfunction(each)}
    for function, name in functions.items():
        _redirect(function, functools.partial(guard, name))


def _with_world_group(init: Function) -> Function:
    """`nn.SyncBatchNorm` has no name for the group of all ranks on CPU, and could not be built in a job there."""

    @functools.wraps(init)
    def named(primitive: ops.Primitive, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("group", "") is None:
            kwargs["group"] = communication.GlobalComm.WORLD_COMM_GROUP
        init(primitive, *args, **kwargs)

    return named


def _unless_left_to_mindspore(serve: Function) -> Function:
    return lambda original, *args, **kwargs: (original if _is_left_to_mindspore() else serve)(*args, **kwargs)


def _trampoline(*args: Any, redirected_to: Function, **kwargs: Any) -> object:
    return redirected_to(*args, **kwargs)


def _redirect(function: types.FunctionType, wrapper: Function) -> None:
    """Send calls to ``wrapper(original, ...)``. The function gets new code, so earlier imports of it follow."""
    original = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__code__, function.__defaults__ = _trampoline.__code__, None
    function.__kwdefaults__ = {"redirected_to": functools.partial(wrapper, original)}
    vars(function)["__wrapped__"] = original


def install(shard_module: ShardModule) -> None:
    """`shard_module` is passed in because it lies in a higher layer."""
    if not ms.__version__.startswith("2.10."):  # the first tensor raises, and names the supported version
        return
    _redirect(nn.Cell.shard, _unless_left_to_mindspore(functools.partial(_shard_cell, shard_module)))
    _redirect(ms.shard, _unless_left_to_mindspore(functools.partial(_shard, shard_module)))
    _redirect(ms.reshard, _unless_left_to_mindspore(_reshard))
    _redirect(communication.init, _init)
    ops.Primitive.shard = functools.partialmethod(_shard_primitive, ops.Primitive.shard)
    sync_batch_norm = nn.layer.normalization.inner.SyncBatchNorm
    sync_batch_norm.__init__ = _with_world_group(sync_batch_norm.__init__)
    if MONITORED in os.environ:  # all ranks of `hyper-parallel run` are local
        _redirect(communication.get_local_rank, lambda *_, **__: communication.get_rank())
        _redirect(communication.get_local_rank_size, lambda *_, **__: communication.get_group_size())
