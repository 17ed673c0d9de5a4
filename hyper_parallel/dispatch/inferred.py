"""Infers the results of an op on a process that hosts no rank of its mesh.

A rule gives layouts, but neither element types nor what phases return. So such a process *rehearses* the op once, as a
rank of the mesh, on constants and with no peers, and from then on makes placeholders like the results of that.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base import Array, Framework, tree
from hyper_parallel.base.ledger import count_op, counted
from hyper_parallel.base.recording import listener, under_way
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch.describe import first_shard, is_tensor
from hyper_parallel.dispatch.executor import Args, Decision, Executable, Kwargs, operand_numbers
from hyper_parallel.dispatch.write import after_write
from hyper_parallel.launch.world import current_transport, using_transport
from hyper_parallel.layout import DeviceMesh, Layout, Stage, widest
from hyper_parallel.tensor import (
    DTensor,
    Operand,
    TensorSpec,
    is_dtensor,
    outside_mesh,
    storage_of,
)
from hyper_parallel.tensor.stages import StageOp, placeholder, running, stage_op, taking_turn, write_placeholder
from hyper_parallel.tensor.trace import untraced
from hyper_parallel.transport.dry import DryTransport

_BAD_VALUES = RuntimeError, ArithmeticError, ValueError  # how the frameworks' kernels refuse an operand


class _Result(NamedTuple):
    """One tensor that an op returns."""

    spec: TensorSpec
    like: Array
    is_tracked: bool
    strides: tuple[int, ...] | None
    operand: int | None  # its number, if it is one of the operands itself
    base: int | None  # the number of the operand that it is a view of


class _Outcome(NamedTuple):
    """What a rehearsal showed."""

    returned: Tree  # with a `_Result` for each tensor
    op: StageOp


class Inference:
    """Stands in for calls like `call`, whose distributed operands are all on `mesh`.

    `executable` gives what the hosted ranks would run, and `announced` the layouts of results that depend on values.
    """

    def __init__(
        self,
        name: str,
        mesh: DeviceMesh,
        writes: tuple[int, ...],
        call: tuple[Args, Kwargs],
        executable: Callable[[tuple[int, ...], Args, Kwargs], Executable],
        announced: Callable[[], list[Layout]],
    ) -> None:
        self._name, self._mesh, self._executable, self._announced = name, mesh, executable, announced
        self._structure = tree.structure(call, is_tensor)
        self._xp: Framework = tree.leaves(call, is_dtensor)[0].spec.xp
        self._written = operand_numbers(call[0], writes)
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._rehearsed_before: Executable | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        xp, operands = self._xp, tree.leaves_at(self._structure, (args, kwargs))
        shards = list(map(first_shard, operands))
        tracked = tuple(map(xp.needs_grad, shards))
        key = tracked, xp.autocast_mode()
        outcome = self._outcomes.get(key) or self._outcomes.setdefault(key, self._rehearsed(args, kwargs, tracked))
        count_op()
        for effect in outcome.op.effects:
            effect()
        for number in self._written:
            if running.turn is not None and isinstance(self._mesh, Stage):
                running.turn.check_running(self._mesh)
            write_placeholder(xp, shards[number], shards)
            after_write(operands[number])
        returned = self._as_announced(outcome.returned) if outcome.op.is_data_dependent else outcome.returned

        def made(result: _Result) -> DTensor:
            if result.operand is not None:
                return operands[result.operand]
            if result.base is not None and result.is_tracked and shards[result.base].shape == (0,):
                shard = xp.reshape(shards[result.base], (0,))  # a view, so that a write to it reaches the base's graph
            else:
                shard = placeholder(xp, result.like, shards if result.is_tracked else ())
            tensor: DTensor = xp.wrap([shard], result.spec)
            if result.strides:
                tensor.whole_strides = result.strides
            if result.base is not None:
                storage_of(operands[result.base]).add(tensor)
            return tensor

        return made(returned) if _is_result(returned) else tree.map_leaves(made, returned, _is_result)

    def _as_announced(self, returned: Tree) -> Tree:
        layouts = iter(self._announced())
        return tree.map_leaves(lambda x: x._replace(spec=x.spec.with_layout(next(layouts))), returned, _is_result)

    def _rehearsed(self, args: Args, kwargs: Kwargs, tracked: Sequence[bool]) -> _Outcome:
        """Floats are 1, which few kernels refuse. Integers are 0, which is a valid index.

        If that fails, integers are 1, and matrices are the identity, which can be inverted. They then lie as the
        kernel reads them, since no peer is there to send a part.
        """
        with contextlib.suppress(*_BAD_VALUES):
            return self._rehearsed_with(0, args, kwargs, tracked)
        try:
            return self._rehearsed_with(1, args, kwargs, tracked)
        except _BAD_VALUES as error:
            vars(error).setdefault("__notes__", []).append(
                f"This came from running {self._name} on constants, to infer what it returns on {self._mesh}. If "
                "their values are the problem, call it on full_tensor()."
            )
            raise

    def _rehearsed_with(self, integer: int, args: Args, kwargs: Kwargs, tracked: Sequence[bool]) -> _Outcome:
        mesh, own = self._mesh, current_transport().rank
        xp, job = self._xp, widest(mesh)
        rank = mesh.rank_list[0]
        if isinstance(mesh, Stage) and own is not None and own in job:
            rank = mesh.counterpart(own)
        given = tree.leaves_at(self._structure, (args, kwargs))
        peerless = using_transport(DryTransport(job, rank), keeps_caches=True)
        with peerless, taking_turn(None), untraced(), counted(0), as_one_op(is_rehearsal=True) as op:
            first = self._rehearsed_before if integer else None
            layouts = [None] * len(given) if first is None else first.decision.inputs
            operands = [
                _constant(x, layout or x.layout, rank, integer, each) if is_dtensor(x) else x
                for x, layout, each in zip(given, layouts, tracked)
            ]
            call = tree.replace_at(self._structure, (args, kwargs), iter(operands))
            executable = self._rehearsed_before = self._executable((rank,), *call)
            returned = (Executable(executable.decision, *call) if integer else executable).run(*call)

        def described(x: DTensor) -> _Result:
            same = next((number for number, each in enumerate(operands) if each is x), None)
            base = next((number for number, each in enumerate(operands) if _share_storage(each, x)), None)
            if base is None and executable.decision.returns_view:
                base = 0
            shard = x.shards[0]
            return _Result(x.spec, xp.empty((0,), shard), xp.needs_grad(shard), x.whole_strides, same, base)

        return _Outcome(tree.map_leaves(described, returned, is_dtensor), op)


def for_outsider(decision: Decision, args: Args, kwargs: Kwargs) -> Decision:
    """What a process outside a mesh that is no stage makes of its members' `decision`.

    It takes part in the same moves, since it may hold an operand of another mesh. Whether it calls the op at all is
    unknown to the members, so they tell it nothing.
    """
    name, mesh = decision.why.op, decision.mesh

    def unknown() -> list[Layout]:
        raise outside_mesh(name, mesh, "only members learn the shape of its result")

    def executable(_: tuple[int, ...], *call: Any) -> Executable:
        return Executable(decision, *call)

    inference = Inference(name, mesh, decision.writes, (args, kwargs), executable, unknown)

    def infer(*args: Any, **kwargs: Any) -> Any:
        if under_way and listener.get() is not None:
            raise outside_mesh(name, mesh, "hp.compile cannot record that")
        return inference(*args, **kwargs)

    return decision._replace(outputs=None, kernels=[infer], takes_tensors=True, layer=None)


@contextlib.contextmanager
def as_one_op(is_rehearsal: bool = False) -> Iterator[StageOp]:
    token = stage_op.set(op := StageOp(is_rehearsal))
    try:
        yield op
    finally:
        stage_op.reset(token)


def _is_result(value: object) -> bool:
    return type(value) is _Result


def _share_storage(operand: Operand, result: DTensor) -> bool:
    return isinstance(operand, DTensor) and storage_of(operand) is storage_of(result)


def _constant(x: DTensor, layout: Layout, rank: int, integer: int, is_tracked: bool) -> DTensor:
    """A tensor like `x`, as `rank` would hold it in `layout`."""
    spec, like, xp = x.spec.with_layout(layout), x.shards[0], x.spec.xp

    def make(_: object = None) -> list[Array]:
        shape = spec.layout.local_shape(rank)
        shard = xp.full(shape, 1 if spec.dtype.is_inexact else integer, like)
        if integer and spec.dtype.is_inexact and len(shape) > 1:
            shard = xp.keep(xp.from_numpy(np.eye(shape[-2], shape[-1], dtype=bool), like), shard, 0)
        return [shard]

    tensor: DTensor = xp.wrap(xp.autograd_node(make, lambda _: [None], [like]) if is_tracked else make(), spec)
    tensor.whole_strides = x.whole_strides
    return tensor
