"""Runs kernels on shards. Every call does so here: the first and the millionth, simulated or on real processes.

Which operands move, which need storage of their own, where writes go and which results must be checked is decided
once, when a `Decision` is compiled.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.base import Array, Kernel, Layer, framework_of, tree
from hyper_parallel.base.ledger import count_op, ledgers
from hyper_parallel.base.recording import listener, under_way
from hyper_parallel.dispatch.describe import is_tensor
from hyper_parallel.dispatch.results import Fit, Results
from hyper_parallel.dispatch.write import after_write, assign, before_write
from hyper_parallel.layout import DeviceMesh, Layout, acting_as, count
from hyper_parallel.tensor import (
    DTensor,
    Operand,
    TensorSpec,
    Why,
    hosted,
    is_dtensor,
    mark_copy,
    moved_shards,
    note_overwrite,
    outside_mesh,
    replicated_shards,
    spec_of,
    storage_of,
    wrap,
)
from hyper_parallel.tensor.gradients.early_sums import with_early_sum
from hyper_parallel.tensor.stages import placeholder

Args = Sequence[Any]
Kwargs = dict[str, Any]


class Decision(NamedTuple):
    """How calls with the same specs and settings are run. The operands are the tensors in the arguments, in order."""

    why: Why  # the op's name, and the reason for its moves
    mesh: DeviceMesh
    inputs: Sequence[Layout | None]  # the layout in which each operand is read; None passes a plain one on as it is
    outputs: Sequence[Layout] | None  # None if the one kernel takes DTensors, and is made of other distributed ops
    kernels: Sequence[Kernel]  # one for each hosted rank
    writes: tuple[int, ...] = ()  # the positional arguments that are overwritten. The first is returned
    returns_view: bool = False  # whether the results alias the first operand
    always_aliases: bool = False  # whether a write to such a view is carried back, if the operand had to move
    takes_tensors: bool = False  # whether the kernels get DTensors, and take their own shards
    is_trusted: bool = False  # whether the kernels are the library's own, whose results need checking only once
    ignores_old_values: bool = False  # of the arguments that are overwritten
    needs_dense_moves: bool = False  # whether an operand that moves must be a copy, and not a strided view
    fit: Fit | None = None  # finds the results' shapes, for an op that has a way of its own
    layer: Layer | None = None  # if the kernels are plain products of shards, whose weight gradients can be put off


class _Move(NamedTuple):
    """How one operand becomes an input of the kernels."""

    place: int
    plain: TensorSpec | None  # what the operand counts as, if it is no DTensor
    target: TensorSpec
    own: bool  # whether the input needs storage of its own


class Executable:
    """A decision, compiled for calls that have the structure of `args` and `kwargs`.

    Operands are known by their places among the positional arguments. A call that has some in lists or keywords is
    first flattened to ``(*operands, args, kwargs)``.
    """

    def __init__(self, decision: Decision, args: Args, kwargs: Kwargs) -> None:
        structure = tree.structure((args, kwargs), is_tensor)
        operands = tree.leaves_at(structure, (args, kwargs))
        places: Sequence[int] = [place for place, arg in enumerate(args) if is_tensor(arg)]
        self.decision, kernels = decision, decision.kernels
        self._structure = structure if len(places) < len(operands) else ()
        if self._structure:
            places, kernels = range(len(operands)), [_unflattening(kernel, structure) for kernel in kernels]
        self._written = [places[number] for number in operand_numbers(args, decision.writes)]
        self._viewed = places[0] if decision.returns_view else None
        owned = {*self._written, self._viewed}
        read = [(place, x, layout) for place, x, layout in zip(places, operands, decision.inputs) if layout is not None]
        self.moves = [
            _move_of(x, place, layout, place in owned or decision.needs_dense_moves)
            for place, x, layout in read
            if not isinstance(x, DTensor) or x.spec.layout != layout
        ]
        places = [place for place, _, _ in read]
        self._unwrapped = [] if decision.takes_tensors else places
        # Where one rank is hosted, that is the one that a kernel speaks of. A user's must also not communicate.
        needs_rank = len(kernels) > 1 or decision.takes_tensors or not decision.is_trusted
        if needs_rank and decision.outputs is not None and (ranks := hosted(decision.mesh)):
            kernels = list(map(_acting, kernels, ranks))
        self._kernels = list(enumerate(map(_counting, kernels) if ledgers else kernels))
        self._results = None
        if decision.outputs is not None:
            apart = [] if decision.returns_view else places
            self._results = Results(decision.why.op, decision.outputs, apart, decision.is_trusted, decision.fit)
        self._weights = [] if self._written or decision.returns_view else _weights(decision, places)

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Move the operands, run each hosted rank's kernel, and then carry out the writes or wrap the results."""
        given = args
        if self._structure:
            given, kwargs = (*tree.leaves_at(self._structure, (args, kwargs)), args, kwargs), {}
        inputs = self._moved(given) if self.moves else given
        for place in self._written:
            before_write(given[place] if isinstance(given[place], DTensor) else inputs[place])
        results = []
        for index, kernel in self._kernels:
            local = list(inputs)
            for place in self._unwrapped:
                local[place] = local[place].shards[index]
            results.append(kernel(*local, **kwargs) if kwargs else kernel(*local))
        if self._written:
            self._finish_writes(given, inputs)
            return args[self.decision.writes[0]]
        if self._results is None:
            return results[0]
        result = self._results.wrap(results, inputs)
        if self._weights:
            self._offer_early_sum(result, inputs)
        if self._viewed is not None:
            storage = storage_of(inputs[self._viewed])
            for view in (result,) if isinstance(result, DTensor) else tree.leaves(result, is_dtensor):
                storage.add(view)
        return result

    def _offer_early_sum(self, result: Any, inputs: Args) -> None:
        first = result[0] if isinstance(result, (tuple, list)) else result
        needs_grad = first.spec.xp.needs_grad
        if needs_grad(first.shards[0]) and any(needs_grad(inputs[place].shards[0]) for place in self._weights):
            first.shards = with_early_sum(first.shards, first.spec, self.decision.why.op)

    def with_kernels(self, wrap: Callable[[Kernel], Kernel]) -> "Executable":
        """The same executable, whose kernels a recording can watch."""
        twin = copy.copy(self)
        twin._kernels = [(index, wrap(kernel)) for index, kernel in self._kernels]
        return twin

    def _moved(self, given: Args) -> Args:
        decision, inputs = self.decision, list(given)
        done: dict[tuple[int, TensorSpec], DTensor] = {}  # a tensor that is passed twice moves once
        for place, plain, target, own in self.moves:
            x = given[place]
            key = id(x), target
            if own or key not in done:
                if plain is not None:
                    is_read = not (decision.ignores_old_values and place in self._written)
                    x = _bare(replicated_shards(plain.xp, x, plain.layout, decision.why.op, checked=is_read), plain)
                shards = x.shards if x.spec is target and not own else moved_shards(x, target.layout, decision.why, own)
                done[key] = target.xp.wrap(shards, target) if own or decision.takes_tensors else _bare(shards, target)
            inputs[place] = done[key]
            if place == self._viewed and plain is None:
                self._mark_moved_view(inputs[place], x)
        return inputs

    def _mark_moved_view(self, view: DTensor, base: DTensor) -> None:
        name, spec, shards = self.decision.why.op, view.spec, view.shards

        def write_back() -> None:
            assign(base, spec.xp.wrap(shards, spec), name)

        mark_copy(view, base, name, write_back if self.decision.always_aliases else None)

    def _finish_writes(self, given: Args, inputs: Args) -> None:
        for place in self._written:
            if self.decision.ignores_old_values and isinstance(given[place], DTensor):
                note_overwrite(given[place])
            if inputs[place] is given[place]:
                after_write(given[place])
            else:
                assign(given[place], inputs[place], self.decision.why.op)


def _weights(decision: Decision, places: Sequence[int]) -> list[int]:
    """Where an op with a replicated result has operands of another shape, as a norm or a lookup has its weights.

    If they are trained, the result is where a backward pass may sum early, so that their gradients need no sum.
    """
    result = decision.outputs[0] if decision.outputs and decision.is_trusted and len(places) > 1 else None
    if result is None or not result.shape or count(result.replicated_axes) == 1:
        return []
    layouts = [layout for layout in decision.inputs if layout is not None]
    return [place for place, layout in zip(places, layouts) if layout.shape != result.shape]


def _move_of(x: Operand, place: int, layout: Layout, own: bool) -> _Move:
    if isinstance(x, DTensor):
        return _Move(place, None, x.spec.with_layout(layout), own)
    plain = plain_spec(x, layout.mesh)
    return _Move(place, plain, plain.with_layout(layout), own)


def plain_spec(x: Array, mesh: DeviceMesh) -> TensorSpec:
    """What a plain tensor counts as beside tensors of `mesh`."""
    xp = framework_of(x)
    return spec_of(Layout.replicated(mesh, x.shape), xp.dtype(x), xp)


def _bare(shards: list[Array], spec: TensorSpec) -> DTensor:
    """A tensor that only the executor sees. It is of no framework's subclass, which takes ten times as long to make."""
    tensor = DTensor()
    tensor.shards, tensor.spec = shards, spec
    return tensor


def _acting(kernel: Kernel, rank: int) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        with acting_as(rank):
            return kernel(*args, **kwargs)

    return run


def _counting(kernel: Kernel) -> Kernel:
    """Executables do not outlast a transport, so only those of a dry run pay for this."""

    def run(*args: Any, **kwargs: Any) -> Any:
        count_op()
        return kernel(*args, **kwargs)

    return run


def _unflattening(kernel: Kernel, structure: tree.Structure) -> Kernel:
    def run(*flat: Any) -> Any:
        args, kwargs = tree.replace_at(structure, [*flat[-2:]], iter(flat))
        return kernel(*args, **kwargs)

    return run


def operand_numbers(args: Args, positions: Sequence[int]) -> list[int]:
    """Which of the operands are in the positional arguments at `positions`."""
    if not positions:
        return []
    counts = [len(tree.leaves(arg, is_tensor)) for arg in args[: max(positions) + 1]]
    return [sum(counts[:position]) + i for position in positions for i in range(counts[position])]


def members(name: str, mesh: DeviceMesh) -> tuple[int, ...]:
    """The hosted ranks that run the op `name` on `mesh`. Raises if there are none."""
    ranks = hosted(mesh)
    if not ranks:
        raise outside_mesh(name, mesh)
    return ranks


def is_elsewhere(mesh: DeviceMesh) -> bool:
    """Whether this process only infers the results of ops on `mesh`, as it does for another stage of a pipeline."""
    return not hosted(mesh)


def result_elsewhere(operands: Sequence[DTensor], layout: Layout, like: Array | None = None) -> DTensor:
    """The placeholder for what other ranks compute from `operands`, by default in the type of the first."""
    xp, shards = operands[0].spec.xp, [x.shards[0] for x in operands]
    return wrap(xp, [placeholder(xp, shards[0] if like is None else like, shards)], layout)


def on_shards(name: str, kernel: Kernel, args: Sequence[Any], outputs: Sequence[Layout]) -> Any:
    """Run `kernel` for each hosted rank on the shards of `args` as they lie. It only reads, and no rule is asked."""
    inputs = [x.spec.layout if isinstance(x, DTensor) else None for x in tree.leaves(args, is_tensor)]
    mesh = next(filter(None, (*outputs, *inputs))).mesh
    if is_elsewhere(mesh) and len(outputs) == 1:
        return result_elsewhere(tree.leaves(args, is_dtensor), outputs[0])
    decision = Decision(Why(name, ""), mesh, inputs, outputs, [kernel] * len(members(name, mesh)))
    return run_once(decision, args, {})


def run_once(decision: Decision, args: Args, kwargs: Kwargs) -> Any:
    """Run a decision that is not worth caching. A recording keeps its kernels if they are trusted."""
    executable = Executable(decision, args, kwargs)
    if under_way and decision.is_trusted and (recorder := listener.get()) is not None and recorder.is_inside_call:
        return recorder.execute(executable, decision.kernels[0], args, kwargs)
    return executable.run(args, kwargs)
