"""Finds the executable for a call of an op: in the cache, or else by asking the op's rule."""

import functools
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from hyper_parallel.base import BoundedCache, Kernel, tree
from hyper_parallel.base.recording import Kind, listener, under_way
from hyper_parallel.dispatch.choice import Invocation, Layouts, Offer, choose, common_mesh
from hyper_parallel.dispatch.describe import describe, first_shard, is_tensor
from hyper_parallel.dispatch.executor import Args, Decision, Executable, Kwargs, operand_numbers, plain_spec
from hyper_parallel.dispatch.inferred import for_outsider
from hyper_parallel.dispatch.keys import CACHE_VALUE_KEYS
from hyper_parallel.dispatch.registry import library_ops
from hyper_parallel.dispatch.staged import Staged, moves_on
from hyper_parallel.launch.world import on_transport_change
from hyper_parallel.layout import Layout, Stage, acting_as
from hyper_parallel.tensor import DTensor, Operand, TensorSpec, Why, enclosing_op, hosted, is_dtensor, wrap

if TYPE_CHECKING:
    from hyper_parallel.dispatch.op import DistributedOp

decisions: BoundedCache[Executable] = BoundedCache(8192)
_recent = decisions.recent
on_transport_change(decisions.clear)


class Dispatched(NamedTuple):
    """One call of an op, as the call cache sees it."""

    executable: Executable
    func: Kernel
    args: Args
    kwargs: Kwargs
    result: Any


observed: ContextVar[list[Dispatched | None] | None] = ContextVar("observed", default=None)
"""While the call cache watches a call, the ops that it has dispatched."""

_running: ContextVar["DistributedOp | None"] = ContextVar("running", default=None)
"""The op with a `preprocess` of its own whose kernel is running."""


def dispatch(op: "DistributedOp", func: Kernel, args: Args, kwargs: Kwargs, writes: tuple[int, ...] = ()) -> Any:
    """Run `op`, whose local function is `func`. `writes` numbers the positional arguments that it overwrites.

    A call that writes returns its first written argument.
    """
    recorder = listener.get() if under_way else None
    if recorder is not None and not recorder.is_inside_call:
        return recorder.call(Kind.DISTRIBUTED, dispatch, (op, func, args, kwargs, writes), {})
    keys, strided = op._argument_keys, False
    parts: list[Hashable] = [op, func, writes]
    if keys is None:
        parts.append(_preprocessed_key(op, args, kwargs))
    else:  # the op's `preprocess` only unwraps, so the key can be had without calling it
        for arg in args:
            if isinstance(arg, DTensor):
                parts.append(arg.spec)
                if arg.whole_strides:  # a kernel that copied a strided operand may yet return a contiguous one
                    strided = True
                    parts.append(arg.whole_strides)
            else:
                parts.append(keys[type(arg)](arg))
        if kwargs:
            parts.append(keys[dict](kwargs))
    key = tuple(parts)
    executable = _recent.get(key) or decisions.get(key)
    if executable is None:
        if not tree.leaves((args, kwargs), is_dtensor):
            return func(*args, **kwargs)
        executable = decisions.put(key, _compiled(op, func, args, kwargs, writes))
    result = executable.run(args, kwargs) if recorder is None else recorder.execute(executable, func, args, kwargs)
    if strided and not writes:
        op._pass_on_order(args, result)
    if (calls := observed.get()) is not None:
        calls.append(Dispatched(executable, func, args, kwargs, result))
    return result


def run_phases(name: str, phases: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Call a function made of other distributed ops, whose collectives traces will put down to the op `name`."""
    token = enclosing_op.set(enclosing_op.get() or name)
    try:
        return phases(*args, **kwargs)
    finally:
        enclosing_op.reset(token)


def _compiled(op: "DistributedOp", func: Kernel, args: Args, kwargs: Kwargs, writes: tuple[int, ...]) -> Executable:
    operands = tree.leaves((args, kwargs), is_tensor)
    kept = [number for number in operand_numbers(args, writes) if not moves_on(operands[number])]
    stage = common_mesh(_specs(op.op_name, operands), kept)
    if not isinstance(stage, Stage):
        decision = _decide(op, func, args, kwargs, writes)
        return Executable(decision if hosted(stage) else for_outsider(decision, args, kwargs), args, kwargs)
    decide, again = (functools.partial(each, op, func, writes=writes) for each in (_decide, dispatch))
    return cast(Executable, Staged(op.op_name, stage, writes, decide, again, (args, kwargs)))


def _decide(op: "DistributedOp", func: Kernel, args: Args, kwargs: Kwargs, writes: tuple[int, ...]) -> Decision:
    operands = tree.leaves((args, kwargs), is_tensor)
    specs = _specs(op.op_name, operands)
    describer = _describer(op, args, kwargs, operands, specs)
    is_library = library_ops.get(op.op_name) is op

    def offered(layouts: Layouts) -> Iterable[Offer]:
        if not is_library:  # a user's instance of a library class may have a kernel that its phases know nothing of
            return ()
        call = describe(args, kwargs, op._scalars, list(map(TensorSpec.with_layout, specs, layouts)))
        return op._offers(call, [arg.whole_strides if isinstance(arg, DTensor) else None for arg in args])

    choice = choose(op, specs, describer, operand_numbers(args, writes), offered)
    verdict, mesh, why = choice.verdict, choice.layouts[0].mesh, Why(op.op_name, choice.reason)
    ranks, kernels = hosted(mesh) or mesh.rank_list[:1], []
    for rank in ranks if verdict.outputs is not None else ():
        with acting_as(rank):
            kernels.append(op.get_expand_impl(func, verdict.result, verdict.cache_values) or func)
    takes_tensors = not kernels or not (op._has_default_preprocess or (len(args) == op._unwrapped_arity and not kwargs))
    if choice.offer is not None:
        kernels = [functools.partial(run_phases, op.op_name, choice.offer.phases, Invocation(func, writes, why))]
    elif not kernels:
        kernels = [functools.partial(run_phases, op.op_name, op.phases, func)]
    elif takes_tensors:
        kernels = [_preprocessing(op, kernel) for kernel in kernels]
    traits = op.returns_view, op.always_aliases, takes_tensors, is_library, op._ignores_old_values
    fit = op._fit_for(verdict.cache_values)
    layer = op._layer_for(verdict.cache_values) if is_library and not takes_tensors and not writes else None
    return Decision(why, mesh, choice.layouts, verdict.outputs, kernels, writes, *traits)._replace(fit=fit, layer=layer)


def _preprocessing(op: "DistributedOp", kernel: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        local_args, local_kwargs, _ = op.preprocess(args, kwargs)
        token = _running.set(op)
        try:
            result = kernel(*local_args, **local_kwargs)
        finally:
            _running.reset(token)
        if isinstance(result, DTensor):
            raise _not_unwrapped(op, "returned a DTensor instead of a shard")
        return result

    return run


def _not_unwrapped(op: "DistributedOp", symptom: str) -> TypeError:
    return TypeError(
        f"The kernel of {op.op_name} {symptom}. "
        "Have preprocess call to_local() on every tensor that it puts in local_args or local_kwargs."
    )


def _specs(name: str, operands: list[Operand]) -> list[TensorSpec]:
    """What each of a call's tensors counts as, or nothing if all are plain."""
    specs = [x.spec for x in operands if isinstance(x, DTensor)]
    if 0 < len(specs) < len(operands):
        mesh = common_mesh(specs)
        specs = [x.spec if isinstance(x, DTensor) else plain_spec(x, mesh) for x in operands]
    if any(spec.xp is not specs[0].xp for spec in specs):
        frameworks = " and ".join(sorted({spec.xp.name for spec in specs}))
        raise TypeError(f"{name} got tensors of {frameworks}. Convert them to one framework.")
    return specs


def _preprocessed_key(op: "DistributedOp", args: Args, kwargs: Kwargs) -> Hashable:
    """The op's own `cache_values`, with what the executable assumes: the specs, and where the operands stand."""
    structure = tree.structure((args, kwargs), is_tensor)
    operands = tree.leaves_at(structure, (args, kwargs))
    specs = _specs(op.op_name, operands)
    if not specs:
        return None
    if _running.get() is op:
        raise _not_unwrapped(op, "called the op on a DTensor again, which would never end")
    mesh = common_mesh(specs)
    layouts = tuple(s.layout if s.layout.mesh == mesh else Layout.replicated(mesh, s.shape) for s in specs)
    cache_values = _describer(op, args, kwargs, operands, specs)(layouts)
    return CACHE_VALUE_KEYS.of(cache_values), structure, *specs, *map(is_dtensor, operands)


def _describer(
    op: "DistributedOp", args: Args, kwargs: Kwargs, operands: list[Operand], specs: list[TensorSpec]
) -> Callable[[Layouts], Any]:
    """The function that gives the op's `cache_values` as they would be, were its operands in any layouts."""
    if op._has_default_preprocess:
        call, own = describe(args, kwargs, op._scalars, specs), tuple(spec.layout for spec in specs)
        return lambda layouts: (
            call if layouts == own else call.with_tensors(map(TensorSpec.with_layout, specs, layouts))
        )

    def described(layouts: Layouts) -> Any:
        mesh = layouts[0].mesh
        rank = (hosted(mesh) or mesh.rank_list)[0]
        stand_ins = [_stand_in(*each, rank) for each in zip(operands, specs, layouts)]
        with acting_as(rank):
            return op.preprocess(*tree.replace_leaves((tuple(args), kwargs), stand_ins, is_tensor))[2]

    return described


def _stand_in(x: Operand, spec: TensorSpec, layout: Layout, rank: int) -> DTensor:
    """`x` as a DTensor in `layout`, with blanks for data unless it already lies so."""
    if layout != spec.layout or not hosted(layout.mesh):
        return wrap(spec.xp, [spec.xp.blank(layout.local_shape(rank), first_shard(x))], layout)
    return x if isinstance(x, DTensor) else wrap(spec.xp, [x], layout)
