"""A layer's parameters, gathered for one call.

They are gathered again when the gradient reaches the layer's output. That moment is the same on all ranks, which the
first use of a saved tensor is not: a rank with an empty batch saves less.

Two autograd nodes lie between the shards and their gathered copy. In the backward pass the one at the copy starts the
reduce-scatter, and the one at the shards waits for it. Autograd runs later nodes first, so whatever is computed between
the making of the two has its backward pass while the gradients travel.
"""

import copy
import functools
import math
import weakref
from collections.abc import Hashable, Sequence

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.base.modules import Modules, Slot
from hyper_parallel.dispatch import resting
from hyper_parallel.layout import Axis, count
from hyper_parallel.tensor import DTensor, Why, spec_of, storage_of
from hyper_parallel.tensor.backlog import put_off
from hyper_parallel.tensor.gradients.buckets import BUCKET_BYTES
from hyper_parallel.tensor.gradients.passes import running_pass
from hyper_parallel.tensor.gradients.roles import Gathered
from hyper_parallel.tensor.trace import traced_from_here
from hyper_parallel.training.fully_shard.bundles import Bundle, Shards, bundle_of, can_bundle
from hyper_parallel.training.fully_shard.precision import Types
from hyper_parallel.transport.handle import Handle

SHARD_BYTES = 256 << 10
"""A larger shard takes longer to copy into a shared buffer and out of it than a collective takes to start."""

_GATHER = Why("fully_shard", "a layer's parameters are gathered while it runs", asked=True)
_REGATHER = Why("fully_shard", "a layer's parameters are gathered again for its backward pass", asked=True)
_AHEAD = Why("fully_shard", "the parameters of a layer that comes next are gathered meanwhile", asked=True)
_SCATTER = Why("fully_shard", "a layer's gradients are summed and split", asked=True)

_can_bundle = functools.lru_cache(maxsize=4096)(can_bundle)


def grouped(modules: Modules, wanted: Sequence[tuple[Slot, tuple[Axis, ...], Types]]) -> list["Gathering"]:
    """Parameters with equal axes and types share a collective. A large one goes alone, which saves copying it."""
    groups: dict[tuple[Hashable, tuple[Axis, ...], Types], list[Slot]] = {}
    for slot, axes, types in wanted:
        limit = min(BUCKET_BYTES, count(axes) * SHARD_BYTES)
        spec = slot.tensor.spec
        shares = math.prod(spec.shape) * types.gathered.itemsize <= limit and _can_bundle(spec.layout, axes)
        kind = (spec.layout.mesh, slot.tensor.requires_grad) if shares else id(slot.tensor)
        groups.setdefault((kind, axes, types), []).append(slot)
    return [
        Gathering(modules, slots, bundle_of([slot.tensor.spec.layout for slot in slots], axes, types))
        for (_, axes, types), slots in groups.items()
    ]


class Regathered:
    """The shards that were gathered again. Only saved views and checkpoints keep it alive, and free it in the end."""

    shards: Shards | None = None


class _Sums:
    """Takes the shards' gradients, while they are under way, from the one node to the other."""

    handle: Handle[list[Array]] | None = None

    def wait(self) -> list[Array] | None:
        handle, self.handle = self.handle, None
        return None if handle is None else handle.wait()


class _ShardsNode:
    """The node at the shards. Its result is a mere `token`, which the node at the gathered copy takes."""

    def __init__(self, xp: Framework, shards: list[Array]) -> None:
        self.grad_mode, self.sums = xp.grad_mode(), _Sums()
        sums, arity = self.sums, len(shards)
        [self.token] = xp.autograd_node(
            lambda xs: [xp.empty((1,), xs[0])], lambda _: sums.wait() or [None] * arity, shards
        )


class Gathering:
    """One group of parameters, from a call of their layer, or a little before, to the end of its backward pass."""

    def __init__(self, modules: Modules, slots: list[Slot], bundle: Bundle) -> None:
        parameters: list[DTensor] = [slot.tensor for slot in slots]
        self.modules, self.slots, self._bundle = modules, slots, bundle
        self.xp: Framework = parameters[0].spec.xp
        self.nbytes = bundle.nbytes if bundle.axes else 0  # that travel
        self.is_cast = bundle.types.gathered != bundle.types.master
        self.specs = [spec_of(layout, bundle.types.gathered, self.xp) for layout in bundle.gathered]
        self.shards = [parameter.shards for parameter in parameters]
        self.storages = list(map(storage_of, parameters))
        # New data for a parameter leaves its saved views with the old, as on one device.
        self._memory = [list(map(modules.detached, shards)) for shards in self.shards]
        self._stamp = self._stamp_now()
        self._arriving: Handle[Shards] | None = None
        self._node: _ShardsNode | None = None
        self._regathered = weakref.ref(Regathered())
        self.is_back = False

    def _stamp_now(self) -> Hashable:
        """Equal for gatherings of the same values."""
        return self._bundle, *(
            (id(shards), id(storage), storage.version, *map(self.xp.version, shards))
            for shards, storage in zip(self.shards, self.storages)
        )

    def start(self, again: bool, is_ahead: bool = False) -> None:
        """Start the gather, unless it has started. Anything may happen between one that `is_ahead` and its use."""
        if self._arriving is not None:
            return
        why = _AHEAD if is_ahead else _REGATHER if again else _GATHER
        with self.modules.recording():  # and so outside inference mode
            self._arriving = self._bundle.start_gather(self.xp, self._memory, why, is_ahead)
            if is_ahead and not again:
                self._node = self._new_node()

    def take_over(self, others: list["Gathering"]) -> None:
        """Use the gather of one of `others`, if it is of the same values."""
        for other in others:
            if self._arriving is None and other._stamp == self._stamp == self._stamp_now():
                self._arriving, self._node, other._arriving, other._node = other._arriving, other._node, None, None
                if self._arriving is not None and any(storage.is_exposed for storage in self.storages):
                    self._arriving = self._arriving.then(self._checked)

    def _checked(self, gathered: Shards) -> Shards:
        """No counter sees a write through NumPy or a shard's `.data`, and only the rank that made it can tell."""
        xp, paths = self.xp, [slot.path for slot in self.slots]
        verdicts = [
            (member, differs)
            for member, storage in enumerate(self.storages)
            if storage.is_exposed
            for differs in self._bundle.differs(xp, member, self._memory[member], gathered[member], _AHEAD)
        ]

        def check() -> None:
            for member, differs in verdicts:
                if xp.to_numpy(differs):
                    raise LayoutError(
                        f"The local shard of the parameter {paths[member]} was written through .data or NumPy after "
                        "its gather had begun, so its layer would use the old values. Write to the parameter or to "
                        "its own .data, on all ranks."
                    )

        if xp.accelerator(self._memory[0][0]) is None or not put_off(self._bundle, check):
            check()
        return gathered

    def kept(self, gathered: Shards) -> "Gathering":
        """A twin that holds on to what `gather` gave, for another gathering to take over."""
        twin = copy.copy(self)
        twin._arriving = Handle.done([list(map(self.modules.detached, member)) for member in gathered])
        return twin

    def abandon(self) -> None:
        arriving, self._arriving, self._node = self._arriving, None, None
        if arriving is not None:
            arriving.wait()

    def _arrived(self, again: bool) -> Shards:
        self.start(again)
        arriving, self._arriving = self._arriving, None
        assert arriving is not None
        with self.modules.recording():
            return arriving.wait()

    def _new_node(self) -> _ShardsNode | None:
        shards = _flat(self.shards)
        return _ShardsNode(self.xp, shards) if any(map(self.xp.needs_grad, shards)) else None

    def gather(self, again: bool = False) -> Shards:
        """The gathered shards, known to autograd even while gradients are off, since the layer may turn them on."""
        xp, bundle, like = self.xp, self._bundle, self._memory[0][0]
        gathered = list(map(self.modules.detached, _flat(self.gathered_again() if again else self._arrived(False))))
        shapes = [shard.shape for shard in gathered]
        with self.modules.recording():
            node, self._node = self._node, None
            if node is None or node.grad_mode != xp.grad_mode() or not xp.needs_grad(self.shards[0][0]):
                node = self._new_node()
            if node is None:
                return _by_member(gathered, bundle)
            sums = node.sums

            def backward(grads: list[Array]) -> list[Array]:
                self.regathered().shards, self.is_back = None, False
                sums.handle = _start_adjoint(xp, bundle, grads, shapes, is_gather=False)
                if (ending := running_pass()) is not None:
                    ending.callback(sums.wait)  # the pass may raise before it gets to the other node
                return [xp.full((1,), 0, like)]

            copies = xp.autograd_node(lambda _: gathered, traced_from_here(backward), [node.token])
            if bundle.rounds_alike:
                xp.label_node(copies[0], Gathered(_flat(self.shards)))
            return _by_member(copies, bundle)

    def is_current(self) -> bool:
        """Whether each parameter is at rest, with the shards that it had."""
        held = zip((slot.tensor for slot in self.slots), self.shards, self.storages)
        return all(x.shards is shards and storage_of(x) is storage for x, shards, storage in held)

    def check_layout(self, member: int) -> None:
        """Autograd has noted the shapes of a parameter's shards, and would reject the gradients of others."""
        slot, layout = self.slots[member], self._bundle.layouts[member]
        is_noted = slot.tensor.requires_grad and slot.tensor.shards[0] is self.shards[member][0]
        if is_noted and slot.tensor.spec.layout != layout:
            raise LayoutError(
                f"The parameter {slot.path} went from {layout} to {slot.tensor.spec.layout} while it was gathered, so "
                "it could get no gradient. Change it outside its layer's call, or assign a new Parameter."
            )

    def has_new_data(self, member: int) -> bool:
        parameter = self.slots[member].tensor
        with resting(parameter):
            return storage_of(parameter) is not self.storages[member]

    def regathered(self) -> Regathered:
        regathered = self._regathered() or Regathered()
        self._regathered = weakref.ref(regathered)
        return regathered

    def gather_again(self) -> None:
        if not self.is_back:
            self.regathered().shards, self.is_back = self._arrived(again=True), True

    def gathered_again(self) -> Shards:
        """For those who hold on to `regathered`."""
        self.gather_again()
        shards = self.regathered().shards
        assert shards is not None
        return shards


def _flat(shards: Shards) -> list[Array]:
    return [shard for member in shards for shard in member]


def _by_member(flat: list[Array], bundle: Bundle) -> Shards:
    hosted = len(flat) // len(bundle.layouts)
    return [flat[start : start + hosted] for start in range(0, len(flat), hosted)]


def _start_adjoint(
    xp: Framework, bundle: Bundle, flat: list[Array], shapes: list[Sequence[int]], is_gather: bool
) -> Handle[list[Array]]:
    """Gather or scatter gradients. A member that went unused gets none, and costs nothing. All ranks have one graph."""
    grads, sizes = _by_member(flat, bundle), _by_member(shapes, bundle)
    used = [member for member, each in enumerate(grads) if any(grad is not None for grad in each)]
    if not used:
        return Handle.done(flat)
    given = [_filled(xp, grads[member], sizes[member]) for member in used]
    part = bundle_of([bundle.layouts[member] for member in used], bundle.axes, bundle.types)

    def placed(results: Shards) -> list[Array]:
        found = dict(zip(used, results))
        return _flat([found.get(member, [None] * len(each)) for member, each in enumerate(sizes)])

    if any(map(xp.needs_grad, _flat(given))):
        return Handle.done(placed(_recorded(xp, part, given, is_gather)))
    return _start(xp, part, given, is_gather).then(placed)


def _start(xp: Framework, bundle: Bundle, shards: Shards, is_gather: bool) -> Handle[Shards]:
    return bundle.start_gather(xp, shards, _GATHER) if is_gather else bundle.start_scatter(xp, shards, _SCATTER)


def _recorded(xp: Framework, bundle: Bundle, shards: Shards, is_gather: bool) -> Shards:
    """For higher derivatives: the gather or the scatter as one autograd node, whose backward is the other."""

    def forward(flat: list[Array]) -> list[Array]:
        return _flat(_start(xp, bundle, _by_member(flat, bundle), is_gather).wait())

    def backward(flat: list[Array]) -> list[Array]:
        return _start_adjoint(xp, bundle, flat, shapes, not is_gather).wait()

    results = xp.autograd_node(forward, traced_from_here(backward), _flat(shards))
    shapes = [shard.shape for shard in results]
    return _by_member(results, bundle)


def _filled(xp: Framework, grads: list[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
    like = next(grad for grad in grads if grad is not None)
    return [xp.full(shape, 0, like) if grad is None else grad for grad, shape in zip(grads, shapes)]
