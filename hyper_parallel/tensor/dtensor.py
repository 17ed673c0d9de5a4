"""The distributed tensor."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hyper_parallel.base import Array, BoundedCache, Framework, LayoutError, framework_of
from hyper_parallel.base.recording import Kind, primitive, recorded
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout, Placement, Stage, acting_rank, converted, current_rank
from hyper_parallel.plan.planner import on_common_root, plan_move
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.tensor.gradients import borders
from hyper_parallel.tensor.moves.crossing import beside_the_pipeline, narrow
from hyper_parallel.tensor.moves.move import check_reducible, move
from hyper_parallel.tensor.planned import Planned, Region
from hyper_parallel.tensor.replicas import note_plain
from hyper_parallel.tensor.shapes import fitted
from hyper_parallel.tensor.spec import TensorSpec, spec_of
from hyper_parallel.tensor.stages import is_seen_by_all, placeholder, running
from hyper_parallel.tensor.storage import Storage, storage_of
from hyper_parallel.tensor.strict import Why, is_strict, refuse


class _Memo(NamedTuple):
    """A pending tensor's value after it was settled, good for as long as `state` stays the same."""

    layout: Layout
    shards: list[Array]
    state: tuple[Hashable, ...]


class DTensor:
    """A tensor that lies on a mesh. It has its global shape, and behaves as that whole tensor would on one device.

    Each framework has a subclass that intercepts its functions. Make one with `hp.distribute_tensor` or `from_local`.
    """

    # What the library's upper layers read. It is no public API: the shards are raw, and skip the gradient borders.
    spec: TensorSpec
    shards: list[Array]  # one for each hosted rank
    whole_strides: tuple[int, ...] | None = None  # what a view would have on one device, unless it is contiguous

    _storage: Storage | None = None  # made when first needed
    _memo: _Memo | None = None
    _planned: Planned | None = None
    _region: Region | None = None  # if it is tied by storage
    _copies: tuple[object, dict[Stage, "DTensor"]] | None = None  # on other stages, while the first item holds
    _exit: Any = None  # the autograd node through which `to_local` hands out simulated replicas

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The rest is the API of the framework's own tensor."""

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.spec.layout.placements

    @property
    def device_mesh(self) -> DeviceMesh:
        return self.spec.layout.mesh

    @staticmethod
    @recorded(Kind.CALL_OUT)
    def from_local(
        shard: Array | Sequence[Array],
        layout: Layout | DeviceMesh,
        placements: Sequence[Placement] | None = None,
        *,
        shape: Sequence[int] | None = None,
    ) -> "DTensor":
        """A tensor from this rank's shard, or from a list with every rank's in a simulation.

        Without a shape (here or in the layout) ranks share their sizes, and shards of any lengths are kept as they are.
        """
        shards: list[Array] = list(shard) if isinstance(shard, (list, tuple)) else [shard]
        xp = _framework_of_shards(shards)
        layout = chosen_layout(layout, placements, len(shards[0].shape if shape is None else shape))
        ranks = hosted(layout.mesh)
        if len(shards) != max(len(ranks), 1):
            raise LayoutError(
                f"This process hosts {len(ranks)} ranks of {layout.mesh}, but from_local got {len(shards)} shards. "
                "Pass a list with a shard for each hosted rank, in the order of rank_list."
            )
        if shape is not None:
            layout = layout.with_shape(shape)
        if not ranks:
            return wrap(xp, [xp.empty((0,), shards[0])], layout)
        check_reducible(xp, shards[0], layout.pending)
        layout = fitted(layout, shards, "from_local", always_share=True)
        shards = [xp.adopt(each, copy=layout.is_partial()) for each in shards]
        return wrap(xp, unshared(xp, borders.shards_from_user(xp, shards, layout)), layout)

    @recorded(Kind.DISTRIBUTED)
    def to_local(self, rank: int | None = None, *, sum_over: str | Sequence[str] = ()) -> Array:
        """This rank's shard, with any reduction still pending. In a simulation, say which rank's.

        Replicas must be fed equal gradients, each the whole one, except along the axes `sum_over`, where they add up.
        """
        shards, acting = self.shards, acting_rank.get()
        if acting is not None and rank in (None, acting):
            return shards[0] if len(shards) == 1 else shards[self.spec.layout.mesh.position(acting)]
        layout, xp = self.spec.layout, self.spec.xp
        process = current_rank()
        if process is not None and rank not in (None, process):
            raise LayoutError(
                f"Rank {process} cannot read the shard of rank {rank}, which is held elsewhere. "
                "Call to_local() with no rank, or full_tensor() on all ranks."
            )
        if self._storage is not None:
            self._storage.is_exposed = True
        shard = borders.local_for_user(self, 0 if process is not None else layout.mesh.position(rank), sum_over)
        return xp.read_only(shard) if layout.pending else shard

    @recorded(Kind.DISTRIBUTED)
    def redistribute(self, layout: Layout | DeviceMesh, placements: Sequence[Placement] | None = None) -> "DTensor":
        """This tensor in another layout, on this mesh or another. It is returned as it is if it has that layout."""
        spec = self.spec
        target = _target_layout(layout, placements, spec.shape)
        if target == spec.layout:
            return self
        why = Why("redistribute", f"redistribute was asked to move {spec!r} to {target}", asked=True)
        return wrap(spec.xp, borders.move_anywhere(spec.xp, self.shards, spec.layout, target, why), target)

    def full_tensor(self) -> Array:
        """The whole, reduced value as a new plain tensor. All ranks must call this together."""
        return whole(self, Why("full_tensor", f"the whole value of {self.spec!r} was asked for", asked=True))

    def __repr__(self) -> str:
        rank, head = current_rank(), f"DTensor({self.spec!r} on {self.spec.layout.mesh}"
        if rank is not None:
            return f"{head}, shard of rank {rank}:\n{self.to_local()!r})"
        shards = zip(self.spec.layout.rank_list, self.shards)
        return f"{head},\n" + "\n".join(f"shard of rank {each}: {shard!r}" for each, shard in shards) + ")"


Operand: TypeAlias = DTensor | Array
"""A tensor that may be distributed or plain."""


def is_dtensor(value: object) -> bool:
    return isinstance(value, DTensor)


def wrap(xp: Framework, shards: list[Array], layout: Layout) -> DTensor:
    """The tensor with these hosted shards, which the caller knows to fit `layout`."""
    tensor: DTensor = xp.wrap(shards, spec_of(layout, xp.dtype(shards[0]), xp))
    return tensor


def unshared(xp: Framework, shards: list[Array]) -> list[Array]:
    """`shards`, copied where two simulated ranks would otherwise write to the same memory."""
    return [
        xp.clone(shard) if any(shard is other or xp.shares_memory(shard, other) for other in shards[:i]) else shard
        for i, shard in enumerate(shards)
    ]


def chosen_layout(layout: Layout | DeviceMesh, placements: Sequence[Placement] | None, ndim: int) -> Layout:
    """The layout that a user gave in either spelling."""
    layout = converted(layout)
    if isinstance(layout, Layout) and placements is None:
        return layout
    if isinstance(layout, DeviceMesh) and placements is None:
        return Layout.from_device_mesh(layout)(*[None] * ndim)
    if isinstance(layout, DeviceMesh) and placements is not None:
        return Layout.from_placements(layout, placements, ndim)
    raise TypeError(
        f"Expected a layout, or a mesh and its placements, but got {layout!r} and {placements!r}. "
        'Pass layout("dp", "None") alone, or mesh, [hp.Shard(0)].'
    )


_targets: BoundedCache[Layout] = BoundedCache(1024)


def _target_layout(layout: Layout | DeviceMesh, placements: Sequence[Placement] | None, shape: Sequence[int]) -> Layout:
    """`chosen_layout` with its shape. Working that out would take longer than a small move, so it is cached."""
    layout = converted(layout)  # MindSpore's changes when it is called, so it can be no key
    key: Any
    try:
        key = layout, placements is None or tuple((type(each), *vars(each).values()) for each in placements), shape
        found = _targets.get(key)
    except TypeError:  # no layout or no placements, as `chosen_layout` will say
        key = found = None
    return found or _targets.put(key, chosen_layout(layout, placements, len(shape)).with_shape(shape).interned())


def _framework_of_shards(shards: list[Array]) -> Framework:
    if not shards or any(map(is_dtensor, shards)):
        raise TypeError("from_local needs plain tensors. To change the layout of a DTensor, call its redistribute.")
    kinds = {(xp, xp.dtype(shard)) for shard in shards for xp in [framework_of(shard)]}
    if len(kinds) > 1:
        listed = ", ".join(sorted(f"{xp.name} {dtype}" for xp, dtype in kinds))
        raise LayoutError(f"from_local got shards of different types ({listed}). Convert them to one.")
    return kinds.pop()[0]


@recorded(Kind.DISTRIBUTED)
def moved(tensor: DTensor, target: Layout, why: Why, own: bool = False) -> DTensor:
    """`tensor` in layout `target`, for an op to read. A pending reduction is paid only the first time.

    Unless `own`, the result may share memory with `tensor` or its memo, and must not be written.
    """
    if tensor.spec.layout == target and not own:
        return tensor
    return wrap(tensor.spec.xp, moved_shards(tensor, target, why, own), target)


def moved_shards(tensor: DTensor, target: Layout, why: Why, own: bool = False) -> list[Array]:
    """The shards of `moved`."""
    spec = tensor.spec
    xp, source, shards = spec.xp, spec.layout, tensor.shards
    if not why.asked and is_strict() and plan_move(*on_common_root(source, target)).elements:
        raise refuse(why.reason, f"Redistribute {spec!r} to {target.alias_tensor_map}")
    if source.mesh != target.mesh:
        return borders.move_anywhere(xp, shards, source, target, why, own)
    plan, memo = plan_move(source, target), tensor._memo
    if not plan.settled:
        return move(xp, shards, plan, why, own)
    if memo and set(target.pending) <= set(memo.layout.pending) and memo.state == _memo_state(tensor, memo.shards):
        plan, shards = plan_move(memo.layout, target), memo.shards
    shards = move(xp, shards, plan, why, own=False)
    if plan.elements:
        tensor._memo = _Memo(target, shards, _memo_state(tensor, shards))
    return [xp.clone(shard) for shard in shards] if own else shards


def _memo_state(tensor: DTensor, settled: list[Array]) -> tuple[Hashable, ...]:
    xp = tensor.spec.xp
    versions = [xp.version(shard) for shard in (*tensor.shards, *settled)]
    return xp.grad_mode(), xp.needs_grad(tensor.shards[0]), storage_of(tensor).version, *versions


class Settlement(NamedTuple):
    """A memo that is still good, in a form that can be given to another tensor with the same values."""

    layout: Layout
    shards: list[Any]
    modes: tuple[Hashable, ...]


def remembered_shards(tensor: DTensor) -> list[Array]:
    return [] if tensor._memo is None else tensor._memo.shards


def settlement_of(tensor: DTensor) -> Settlement | None:
    memo = tensor._memo
    if memo is None or memo.state[2:] != _memo_state(tensor, memo.shards)[2:]:
        return None
    return Settlement(memo.layout, memo.shards, memo.state[:2])


def with_settlement(tensor: DTensor, settlement: Settlement) -> DTensor:
    layout, shards, (mode, needs_grad) = settlement
    modes = tensor.spec.xp.replayed_grad_mode(mode), needs_grad
    tensor._memo = _Memo(layout, shards, (*modes, *_memo_state(tensor, shards)[2:]))
    return tensor


def settled(tensor: DTensor, why: Why) -> DTensor:
    """`tensor` with no reduction pending."""
    return moved(tensor, tensor.spec.layout.with_pending(()), why)


@recorded(Kind.DISTRIBUTED)
def whole(tensor: DTensor, why: Why) -> Array:
    """The global value as a new plain tensor."""
    if isinstance(stage := tensor.spec.layout.mesh, Stage) and is_seen_by_all(stage):
        everywhere = Layout.replicated(stage.parent, tensor.spec.shape)
        tensor = running.turn.read(tensor) if running.turn else moved(tensor, everywhere, why)
    spec, mesh = tensor.spec, tensor.spec.layout.mesh
    if not hosted(mesh):
        raise outside_mesh(why.op, mesh)
    layout = Layout.replicated(mesh, spec.shape)
    aliased = spec.layout.is_partial() or plan_move(spec.layout, layout).is_local_slice
    [value] = borders.leave(spec.xp, moved(tensor, layout, why).shards, layout, mesh.axes)
    return spec.xp.clone(value) if aliased else value


@recorded(Kind.DISTRIBUTED)
def replicated(value: Array, mesh: DeviceMesh, op: str, checked: bool = True) -> DTensor:
    """A plain tensor as a replicated one, for an op to read. Simulated ranks share its memory.

    If `checked`, the ranks will compare it.
    """
    xp, layout = framework_of(value), Layout.replicated(mesh, value.shape)
    return wrap(xp, replicated_shards(xp, value, layout, op, checked), layout)


@primitive
def replicated_shards(xp: Framework, value: Array, layout: Layout, op: str, checked: bool = True) -> list[Array]:
    """The shards of `replicated`. Every plain tensor that joins a mesh passes here."""
    transport, value = current_transport(), xp.adopt(value)
    if isinstance(stage := layout.mesh, Stage) and is_seen_by_all(stage):
        if xp.needs_grad(value) and running.turn is None:  # all ranks need its gradient
            shards = replicated_shards(xp, value, Layout.replicated(stage.parent, layout.sizes), op, checked)
            return narrow(xp, shards, stage, Why(op, ""))
        if xp.needs_grad(value) and any(output is None for _, output in xp.gradient_sources([value])):
            raise beside_the_pipeline(op)
        if not hosted(stage):
            return [placeholder(xp, value, [value])]
    elif not transport.hosted(layout.mesh):
        if xp.needs_grad(value):
            raise outside_mesh(op, layout.mesh, "a plain operand needs a gradient that only members would get")
        return [placeholder(xp, value)]
    if checked:
        note_plain(layout.mesh, [value], op)
    if not xp.needs_grad(value):
        return [value] * (layout.mesh.size() if transport.rank is None else 1)
    return borders.enter(xp, [value], layout, layout.mesh.axes, Why(op, "a plain tensor counts as replicated"))


def outside_mesh(op: str, mesh: DeviceMesh, cause: str = "") -> LayoutError:
    cause = cause and f", and {cause}"
    return LayoutError(
        f"Rank {current_rank()} called {op} on a tensor of {mesh}, of which it is no member{cause}. Call it only where "
        "`rank in mesh`, or first redistribute the tensor to a mesh with this rank."
    )
