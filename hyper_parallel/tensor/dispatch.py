"""Runs an op on distributed tensors: look the decision up, move what must move, run the kernel on each shard."""

from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.base import tree
from hyper_parallel.base.cache import BoundedCache
from hyper_parallel.base.errors import LayoutError
from hyper_parallel.base.framework import Array, Framework, framework_of, is_array
from hyper_parallel.layout.acting import acting_as
from hyper_parallel.layout.layout import Layout
from hyper_parallel.tensor.communicate import enclosing_op, hosted
from hyper_parallel.tensor.decision import Choice, Layouts, choose, common_mesh
from hyper_parallel.tensor.describe import cache_key, is_tensor
from hyper_parallel.tensor.dtensor import DTensor, is_dtensor, moved, outside_mesh, replicated, unshared, wrap
from hyper_parallel.tensor.shapes import fitted
from hyper_parallel.tensor.storage import mark_copy, storage_of
from hyper_parallel.tensor.strict import Why
from hyper_parallel.tensor.write import after_write, assign, before_write

Kernel = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Decision:
    """Everything about a call that its cache key fixes: the moves, each hosted rank's kernel, the output layouts."""

    def __init__(self, op: Any, func: Kernel, choice: Choice, written: Sequence[int]) -> None:
        self.layouts, self.outputs, self.written = choice.layouts, choice.verdict.outputs, written
        self.why = Why(op.op_name, choice.reason)
        self.ranks = hosted(self.layouts[0].mesh)
        if not self.ranks:
            raise outside_mesh(op.op_name, self.layouts[0].mesh)
        self.kernels = []
        for rank in self.ranks if self.outputs is not None else ():
            with acting_as(rank):
                self.kernels.append(
                    op.get_expand_impl(func, choice.verdict.result, choice.verdict.cache_values) or func
                )


decisions: BoundedCache[Decision] = BoundedCache(8192)


def dispatch(op: Any, func: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], writes: tuple[int, ...] = ()) -> Any:
    """Run `op`, whose local function is `func`. `writes` numbers the positional arguments that it overwrites.

    A call that writes returns its first written argument.
    """
    given = tree.leaves((args, kwargs), is_tensor)
    specs = [tensor._spec for tensor in given if isinstance(tensor, DTensor)]
    if not specs:
        return func(*args, **kwargs)
    mesh, xp = common_mesh(specs), specs[0].xp
    operands = [tensor if isinstance(tensor, DTensor) else replicated(tensor, mesh, op.op_name) for tensor in given]
    arguments = tree.replace_leaves((args, kwargs), operands, is_tensor)
    decision = _decision(op, func, arguments, operands, writes)

    inputs = list(operands)
    for position, (operand, layout) in enumerate(zip(operands, decision.layouts)):
        is_plain = operand is not given[position]
        if is_plain or operand._spec.layout != layout:
            own = position in decision.written or (op.returns_view and position == 0)
            inputs[position] = moved(operand, layout, decision.why, own)
    arguments = tree.replace_leaves(arguments, inputs, is_tensor)
    if op.returns_view and inputs[0] is not given[0] and isinstance(given[0], DTensor):
        _mark_moved_view(op, inputs[0], given[0])
    for position in decision.written:
        before_write(operands[position])

    if decision.outputs is None:
        result = run_phases(op.op_name, op.phases, func, *arguments[0], **arguments[1])
    else:
        results = _run_kernels(op, decision, arguments)
        result = None if writes else _wrap_results(op, xp, results, decision.outputs, inputs)

    for position in decision.written:
        if inputs[position] is given[position]:
            after_write(inputs[position])
        else:
            assign(given[position], inputs[position], op.op_name)
    return args[writes[0]] if writes else result


def run_phases(name: str, phases: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Call a function made of other distributed ops, whose collectives traces will put down to the op `name`."""
    token = enclosing_op.set(enclosing_op.get() or name)
    try:
        return phases(*args, **kwargs)
    finally:
        enclosing_op.reset(token)


def _decision(
    op: Any, func: Kernel, arguments: Arguments, operands: list[DTensor], writes: tuple[int, ...]
) -> Decision:
    specs = [operand._spec for operand in operands]
    mesh = common_mesh(specs)
    ranks = hosted(mesh)
    if not ranks:
        raise outside_mesh(op.op_name, mesh)

    def described(layouts: Layouts) -> Any:
        """The op's cache_values, were its operands in `layouts`."""
        stand_ins = [
            operand if layout == operand._spec.layout else _stand_in(operand, layout, ranks[0])
            for operand, layout in zip(operands, layouts)
        ]
        with acting_as(ranks[0]):
            return op.preprocess(*tree.replace_leaves(arguments, stand_ins, is_tensor))[2]

    on_one_mesh = all(spec.layout.mesh == mesh for spec in specs)
    layouts = tuple(spec.layout if on_one_mesh else Layout.replicated(mesh, spec.shape) for spec in specs)
    key = (op, func, writes, cache_key(described(layouts)), *specs)
    decision = decisions.get(key)
    if decision is None:
        _check_one_framework(op.op_name, operands)
        counts = [len(tree.leaves(arg, is_tensor)) for arg in arguments[0]]
        written = [sum(counts[:arg]) + i for arg in writes for i in range(counts[arg])]
        decision = decisions.put(key, Decision(op, func, choose(op, specs, described, written), written))
    return decision


def _stand_in(tensor: DTensor, layout: Layout, rank: int) -> DTensor:
    xp = tensor._spec.xp
    return wrap(xp, [xp.blank(layout.local_shape(rank), tensor._shards[0])], layout)


def _check_one_framework(name: str, operands: list[DTensor]) -> None:
    frameworks = sorted({operand._spec.xp.name for operand in operands})
    if len(frameworks) > 1:
        raise TypeError(f"{name} got tensors of {' and '.join(frameworks)}. Convert them to one framework.")


def _run_kernels(op: Any, decision: Decision, arguments: Arguments) -> list[Any]:
    results = []
    for rank, kernel in zip(decision.ranks, decision.kernels):
        with acting_as(rank):
            local_args, local_kwargs, _ = op.preprocess(*arguments)
            results.append(kernel(*local_args, **local_kwargs))
    return results


def _mark_moved_view(op: Any, copy: DTensor, base: DTensor) -> None:
    spec, shards = copy._spec, copy._shards

    def write_back() -> None:
        assign(base, spec.xp.wrap(shards, spec), op.op_name)

    mark_copy(copy, base, op.op_name, write_back if op.always_aliases else None)


def _wrap_results(op: Any, xp: Framework, results: list[Any], layouts: Layouts, inputs: list[DTensor]) -> Any:
    outputs = wrap_outputs(op.op_name, results, layouts, () if op.returns_view else inputs)
    if op.returns_view:
        for output in tree.leaves(outputs, is_dtensor):
            storage_of(inputs[0]).add(output)
    return outputs


def wrap_outputs(name: str, results: list[Any], layouts: Sequence[Layout], inputs: Sequence[DTensor]) -> Any:
    """What each hosted rank's kernel returned, as one result whose tensors are distributed and alias no `inputs`."""
    arrays = [tree.leaves(result, is_array) for result in results]
    for found in arrays:
        if len(found) != len(layouts):
            raise LayoutError(
                f"{name} returned {len(found)} tensors, but {len(layouts)} output layouts were declared. "
                "Declare one layout for each tensor."
            )
    outputs = []
    for layout, column in zip(layouts, zip(*arrays)):
        xp = framework_of(column[0])
        shards = [_apart(xp, xp.adopt(shard), index, inputs) for index, shard in enumerate(column)]
        if len({id(shard) for shard in shards}) < len(shards):
            shards = unshared(xp, shards)
        outputs.append(wrap(xp, shards, fitted(layout, shards, name)))
    return tree.replace_leaves(results[0], outputs, is_array)


def _apart(xp: Framework, shard: Array, index: int, inputs: Sequence[DTensor]) -> Array:
    return xp.clone(shard) if any(xp.shares_memory(shard, tensor._shards[index]) for tensor in inputs) else shard
