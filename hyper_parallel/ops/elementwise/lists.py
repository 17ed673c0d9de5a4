"""Ops on lists of tensors, as optimizers use them. The members of a mesh run as one local list kernel.

The i-th tensors of all the lists form a member. Members may have different layouts and meshes, and may be plain.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from hyper_parallel.base import ArgumentError, Array, Framework, Kernel, framework_of, tree
from hyper_parallel.dispatch import (
    Args,
    Call,
    Decision,
    DistributedOp,
    Kwargs,
    common_mesh,
    dispatch,
    first_shard,
    is_tensor,
    run_once,
)
from hyper_parallel.layout import DeviceMesh, Layout, Stage, canonical_reduction, widest
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.elementwise.pointwise import NONLINEAR, Pointwise
from hyper_parallel.ops.rules import ANY_REDUCTION, FactorOp, Linearity, Signature
from hyper_parallel.tensor import (
    DTensor,
    Operand,
    TensorSpec,
    Why,
    hosted,
    is_dtensor,
    note_plain,
    settled,
    whole,
    wrap,
)


class Foreach(Pointwise):
    """Pointwise for each member. Its tensors move to the layout of the first, and all members run in one kernel."""

    has_equal_scalars = True  # whether the tensors that reach the kernel as they are must be the same on all ranks

    def __init__(self, op_name: str, linearity: Linearity = NONLINEAR, writes: tuple[int, ...] = ()) -> None:
        super().__init__(op_name)
        self.linearity, self.writes = linearity, writes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._function_in(_framework(tree.leaves(args, is_tensor))), args, kwargs, self.writes)

    def run(self, func: Kernel, args: Sequence[Any], kwargs: dict[str, Any], writes: tuple[int, ...] = ()) -> Any:
        """Call the framework's list function. `writes` numbers the lists that it overwrites."""
        return _ListCall(self, func, args, kwargs, writes).run()


class _ListCall:
    def __init__(self, op: Foreach, func: Kernel, args: Sequence[Any], kwargs: Kwargs, writes: tuple[int, ...]) -> None:
        self.op, self.func, self.args, self.kwargs = op, func, args, kwargs
        self.lists = [i for i, arg in enumerate(args) if isinstance(arg, (list, tuple)) and arg]
        self.columns = [i for i in self.lists if is_tensor(args[i][0])]
        lengths = {len(args[i]) for i in self.lists}
        if len(lengths) != 1 or not self.columns or any(isinstance(x, (list, tuple)) for x in kwargs.values()):
            raise ArgumentError(f"{op.op_name} needs positional lists of one length, but got lengths {lengths}.")
        self.writes = tuple(i for i in writes if i in self.columns)
        self.written = [self.columns.index(i) for i in self.writes]
        self.why = Why(op.op_name, f"{op.op_name} needs the tensors of each member in one layout, settled")

    def run(self) -> Any:
        args = self.args
        rows = list(zip(*(args[i] for i in self.columns)))
        shared = tree.leaves(([arg for i, arg in enumerate(args) if i not in self.lists], self.kwargs), is_tensor)
        xp = _framework(rows[0])
        alone = any(_is_tracked(xp, x) for x in shared)
        results, by_mesh = {}, defaultdict[DeviceMesh | None, dict[int, Any]](dict)
        for number, row in enumerate(rows):
            first = next(filter(is_dtensor, row), None)
            if alone or (first is not None and not self._is_simple(xp, first.spec, row)):
                results[number] = dispatch(self.op, self.func, self._only([number]), self.kwargs, self.writes)[0]
            elif first is None:
                by_mesh[None][number] = None
            else:
                layout = first.spec.layout
                by_mesh[layout.mesh][number] = layout.with_pending(()) if layout.pending else layout
        for mesh, layouts in by_mesh.items():
            results.update(zip(layouts, self._run_together(mesh, layouts) or ()))
        return args[self.writes[0]] if self.writes else [results[number] for number in range(len(rows))]

    def _is_simple(self, xp: Framework, first: TensorSpec, row: Sequence[Operand]) -> bool:
        """Whether a member can do without the pointwise rule: it has one shape, besides counters that are only read."""
        if first.layout.pending and self.op.linearity != NONLINEAR:
            return False
        return all(
            _shape(x) == first.shape or not (x.shape or place in self.written or _is_tracked(xp, x))
            for place, x in enumerate(row)
        )

    def _only(self, numbers: Iterable[int]) -> Args:
        """The arguments for these members alone."""
        return tuple([arg[number] for number in numbers] if i in self.lists else arg for i, arg in enumerate(self.args))

    def _value(self, x: Any, mesh: DeviceMesh | None) -> Any:
        """A step counter, a learning rate or the like, as one plain tensor for all ranks of `mesh`."""
        if not isinstance(x, DTensor):
            return x
        is_staged, is_hosted = isinstance(x.device_mesh, Stage), hosted(x.device_mesh)
        if not (is_staged or is_hosted or mesh is None or hosted(mesh)):
            return x.spec.xp.full(x.spec.shape, 1, x.shards[0])  # it meets only placeholders
        is_elsewhere = x.layout.pending or x.layout.sharded_axes or is_staged or not is_hosted
        return whole(x, self.why) if is_elsewhere else x.shards[0]

    def _run_together(self, mesh: DeviceMesh | None, layouts: dict[int, Layout]) -> Sequence[Operand] | None:
        """One kernel for each hosted rank, on the members that take these layouts. Those of no mesh are plain."""
        args, inputs = [], []
        for i, arg in enumerate(self._only(layouts)):
            if i in self.columns:
                fitting = [
                    layout if layout and _shape(x) == layout.sizes else None for x, layout in zip(arg, layouts.values())
                ]
                args.append([x if layout else self._value(x, mesh) for x, layout in zip(arg, fitting)])
                inputs += fitting
            else:
                args.append(self._value(arg, mesh))
                inputs += [None] * is_tensor(arg)
        kwargs = {name: self._value(value, mesh) for name, value in self.kwargs.items()}
        if mesh is None:
            return self.func(*args, **kwargs)
        if self.op.has_equal_scalars:
            passed = [x for x, layout in zip(tree.leaves(args, is_tensor), inputs) if layout is None]
            note_plain(mesh, passed + tree.leaves(kwargs, is_tensor), self.op.op_name)
        kernels, outputs = [self.func] * max(len(hosted(mesh)), 1), [] if self.writes else list(layouts.values())
        # Fused kernels ignore strides.
        decision = Decision(self.why, mesh, inputs, outputs, kernels, self.writes, needs_dense_moves=True)
        return run_once(decision._replace(is_trusted=bool(self.writes)), args, kwargs)


def _shape(x: Operand) -> tuple[int, ...]:
    return x.spec.shape if isinstance(x, DTensor) else tuple(x.shape)


def _framework(tensors: Sequence[Operand]) -> Framework:
    return tensors[0].spec.xp if isinstance(tensors[0], DTensor) else framework_of(tensors[0])


def _is_tracked(xp: Framework, x: Operand) -> bool:
    return xp.needs_grad(first_shard(x))


class ForeachNorm(DistributedOp):
    """All norms on a mesh stay pending over the axes that shard any member, so that one collective settles them."""

    def __call__(self, tensors: Sequence[Operand], order: float = 2, **kwargs: Any) -> list[Operand]:
        """The norms, for an order that is not negative, outside autograd."""
        reduction = {0: "sum", math.inf: "max"}.get(order) or canonical_reduction(f"{order:.17f}-norm")
        why = Why(self.op_name, f"{self.op_name} needs its inputs settled")
        tensors = [settled(x, why) if isinstance(x, DTensor) and x.layout.pending else x for x in tensors]
        xp = _framework(tensors)
        func = self._function_in(xp)
        norms: dict[int, Operand] = {}
        by_mesh = defaultdict[DeviceMesh | None, dict[int, Operand]](dict)
        for number, x in enumerate(tensors):
            by_mesh[x.spec.layout.mesh if isinstance(x, DTensor) else None][number] = x
        for mesh, found in by_mesh.items():
            listed, norm = list(found.values()), lambda shards: func(shards, order, **kwargs)
            norms.update(zip(found, norm(listed) if mesh is None else self._terms(norm, listed, mesh, reduction)))
        return [norms[number] for number in range(len(tensors))]

    def _terms(self, norm: Kernel, tensors: list[DTensor], mesh: DeviceMesh, reduction: str) -> Sequence[DTensor]:
        specs, xp = dict.fromkeys(x.spec for x in tensors), tensors[0].spec.xp
        result = Layout.of(mesh, ()).with_partial(_sharding(specs), reduction)

        def kernel(shards: list[Array]) -> Sequence[Array]:
            counts = {spec: _counts(spec.layout, result) for spec in specs}
            return norm([shard if counts[x.spec] else xp.full((1,), 0, shard) for shard, x in zip(shards, tensors)])

        inputs, kernels = [x.spec.layout for x in tensors], [kernel] * max(len(hosted(mesh)), 1)
        return run_once(Decision(Why(self.op_name, ""), mesh, inputs, [result] * len(tensors), kernels), (tensors,), {})


def _sharding(specs: Iterable[TensorSpec]) -> list[str]:
    return sorted({axis.name for spec in specs for axis in spec.layout.sharded_axes})


def _counts(layout: Layout, result: Layout) -> bool:
    """Whether this rank's shard is a term of `result`. A repeat is not, nor an empty one, which has no maximum."""
    mesh = layout.mesh
    repeating = mesh.other_axes(layout.sharded_axes + result.replicated_axes)
    return bool(hosted(mesh)) and not mesh.part(repeating) and (all(layout.local_shape()) or not all(layout.sizes))


class Unscale(Foreach):
    """Unscales each member where it lies. One collective then tells all ranks if any of them saw an overflow."""

    has_equal_scalars = False  # each rank raises its own flag

    def overflowed(self, tensors: Sequence[Operand], flag: Array, inverse_scale: Operand) -> Array:
        """Unscale `tensors` in place, and return the plain, zeroed `flag` as the kernels of all ranks left it."""
        self(tensors, flag, inverse_scale)
        specs = [x.spec for x in tensors if isinstance(x, DTensor)]
        why = Why(self.op_name, "an overflow on one rank must be seen by all", asked=True)
        for root in dict.fromkeys(widest(spec.layout.mesh) for spec in specs):
            family = [spec for spec in specs if widest(spec.layout.mesh) == root]
            mesh, axes = common_mesh(family), _sharding(family)
            if isinstance(mesh, Stage):
                axes.append(mesh.pipeline_axis)
                mesh = root
            if hosted(mesh):
                layout = Layout.replicated(mesh, flag.shape).with_partial(axes, "max")
                flag = whole(wrap(family[0].xp, [flag] * len(hosted(mesh)), layout), why)
        return flag


class UpdateScale(FactorOp):
    """Its tensors have one element each, which every rank needs."""

    writes = (0, 1)

    def signature(self, call: Call) -> Signature:
        labels = [(None,) * tensor.ndim for tensor in call.tensors]
        return Signature(labels, labels[:2])


_ELEMENT_NAMES = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub
    tan tanh trunc
"""
FOREACH_OPS = [
    *(Foreach(f"_foreach_{name}", getattr(pointwise, name).linearity) for name in _ELEMENT_NAMES.split()),
    Foreach("_foreach_zero", Linearity(linear_in=(0,), preserves=ANY_REDUCTION), writes=(0,)),
    Foreach("_foreach_copy", writes=(0,)),
]
FUSED_OPS = [
    Foreach("_fused_adam_", writes=(0, 2, 3, 4)),
    Foreach("_fused_adamw_", writes=(0, 2, 3, 4)),
    Foreach("_fused_adagrad_", writes=(0, 2)),
    Foreach("_fused_sgd_", writes=(0, 2)),
]
"""The optimizers' kernels. They write list 1, the gradients, only to unscale it."""

foreach_norm = ForeachNorm("_foreach_norm")
unscale = Unscale("_amp_foreach_non_finite_check_and_unscale_", writes=(0,))
update_scale = UpdateScale("_amp_update_scale_")
