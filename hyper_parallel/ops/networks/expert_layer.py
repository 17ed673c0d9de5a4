"""A layer of routed experts over fused 3-D weights. No token is dropped, and nothing is padded.

Each rank runs its own experts on the tokens that chose them, and adds up a token's weighted results. Where it holds
all tokens of its group, that is a term of a pending sum. Where tokens are split over the experts' axes, each is
routed to the ranks that it needs, and their sums come back.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hyper_parallel.base import ArgumentError, Array, Kernel, LayoutError, framework_of
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.dispatch import Call, DistributedOp, InferResult, NeedsPhases, first_shard
from hyper_parallel.layout import Factor, Layout, Split, clash, count
from hyper_parallel.tensor import DTensor, Operand, TensorSpec, Why, hosted, is_dtensor, moved, wrap
from hyper_parallel.tensor.routing import TokenRoute
from hyper_parallel.tensor.routing.owners import beside, is_known, numbered, spread, workable

_ROUTING = Why("experts", "tokens go to the ranks that hold their experts, and back", asked=True)
_PAIR = Factor((), (0, 2))


@dataclass(frozen=True)
class Form:
    """What an expert computes between its two products, and how it is stored. Functions are no part of a cache key."""

    function: Kernel = field(compare=False)
    splits_gate: bool  # whether `function` gets the gate alone
    transposed: bool
    interleaved: bool

    def hidden(self, projected: Array) -> Array:
        if not self.splits_gate:
            return self.function(projected)
        gate, up = (projected[:, ::2], projected[:, 1::2]) if self.interleaved else projected.chunk(2, 1)
        return self.function(gate) * up


class Parameters(NamedTuple):
    """The fused weights and biases of some experts."""

    up: Array
    down: Array
    up_bias: Array | None
    down_bias: Array | None


class Assignment(NamedTuple):
    """The choices that fall on a rank's experts, in the order of those experts."""

    choices: Array  # positions among all choices of all tokens, in NumPy or on the tokens' device
    counts: list[int]  # how many each expert has

    @classmethod
    def of(cls, positions: np.ndarray, held: int) -> "Assignment":
        """From each choice's position among the `held` experts, which is -1 for another rank's."""
        elsewhere, *counts = np.bincount(positions.reshape(-1) + 1, minlength=held + 1).tolist()
        return cls(np.argsort(positions, None, "stable")[elsewhere:], counts)

    @classmethod
    def counted(cls, positions: Array, counts: list[int]) -> "Assignment":
        """The same without a wait for the device that `positions` lie on, since the `counts` are known."""
        xp, flat = framework_of(positions), workable(positions)
        ascending, *_ = xp.distinct(numbered(flat), xp.empty((0,), flat))
        return cls(ascending[len(flat) - sum(counts) :] % max(len(flat), 1), counts)

    @classmethod
    def even(cls, choices: int, held: int, total: int) -> "Assignment":
        """For a dry run: the share of `held` experts, if so many choices spread evenly over `total`."""
        own = math.ceil(choices * held / total)
        return cls(np.zeros(own, np.int64), spread(own, np.ones(held, np.int64)).tolist())


EachExpert = Callable[[Array, list[int], Parameters, Form], Array]
"""A framework's part: each expert's results for its run of the rows. They depend on all inputs, even if empty."""


def weighted_sum(
    each_expert: EachExpert,
    tokens: Array,
    chosen: Array,
    weights: Array,
    parameters: Parameters,
    form: Form,
    assignment: Assignment | None = None,
) -> Array:
    """The layer on plain tensors, or with an `assignment` one rank's term of it."""
    xp, total = framework_of(tokens), parameters.up.shape[0]
    choices, counts = assignment or _assigned(chosen, np.arange(total), total, xp.has_values(chosen))
    length, each = math.prod(tokens.shape[:-1]), chosen.shape[-1]
    sources = beside(tokens, choices // max(each, 1))
    rows = xp.take_rows(xp.reshape(tokens, (length, tokens.shape[-1])), sources)
    scales = xp.take_rows(xp.reshape(weights, (length * each, 1)), beside(tokens, choices))
    results = each_expert(rows, counts, parameters, form)
    if len(choices) or xp.accepts_empty:
        results = xp.cast(results * scales, xp.dtype(tokens))
    else:
        results = xp.concat([results, xp.reshape(scales, results.shape)], 0)
    return xp.reshape(xp.add_rows(results, sources, length), (*tokens.shape[:-1], results.shape[1]))


def _assigned(chosen: Array, held: np.ndarray, total: int, has_values: bool) -> Assignment:
    """What falls on the experts numbered `held`, among `total`."""
    if not has_values:
        return Assignment.even(math.prod(chosen.shape), len(held), total)
    numbers = framework_of(chosen).to_numpy(chosen)
    wrong = numbers[(numbers < 0) | (numbers >= total)]
    if wrong.size:
        raise IndexError(f"experts: index {wrong[0]} is out of range for a dim of size {total}.")
    positions = np.full(total, -1)
    positions[held] = np.arange(len(held))
    return Assignment.of(positions[numbers], len(held))


class _Sharding(NamedTuple):
    """The splits that all operands of a call follow."""

    tokens: list[Split]
    experts: Split
    inner: Split  # of the features between an expert's two products

    @classmethod
    def of(cls, tokens: TensorSpec, parameters: Parameters, form: Form) -> "_Sharding":
        """The weights lead, since they are the dearest to move."""
        up, down = parameters.up.splits, parameters.down.splits
        experts = up[0] if up[0].axes else down[0]
        projected, inner = (up[2], down[1]) if form.transposed else (up[1], down[2])
        inner = (inner if inner.axes else Split.chunked(inner.size, projected.axes)).without(experts.axes)
        return cls([split.without(inner.axes) for split in tokens.splits[:-1]], experts, inner)

    @property
    def is_routed(self) -> bool:
        return any(clash(axis, self.experts.axes) for split in self.tokens for axis in split.axes)

    def layouts(self, call: Call) -> tuple[Layout, ...]:
        tokens, chosen, weights, (up, _, up_bias, down_bias), form = call
        experts, projected, width = self.experts, self.inner, Split.whole(tokens.shape[-1])
        if up.shape[2 if form.transposed else 1] != projected.size:
            projected = Split.of([*projected.factors, _PAIR] if form.interleaved else [_PAIR, *projected.factors])
        order = -1 if form.transposed else 1
        splits = [[*self.tokens, Split.whole(each.shape[-1])] for each in (tokens, chosen, weights)]
        splits += [[experts, *(projected, width)[::order]], [experts, *(width, self.inner)[::order]]]
        splits += [[experts, split] for split, bias in ((projected, up_bias), (width, down_bias)) if bias is not None]
        return tuple(Layout.of(tokens.layout.mesh, each) for each in splits)

    def as_term(self, parameters: Parameters, is_first: bool) -> Parameters:
        """A rank's parameters, such that only the first of those that share an expert adds its last bias."""
        bias = parameters.down_bias
        if bias is None or not self.inner.axes:
            return parameters
        return parameters._replace(down_bias=framework_of(bias).keep(is_first, bias, 0))


class Experts(DistributedOp):
    """`hp.experts`: tokens, experts and inner features may be split. Tokens split on the experts' axes are routed."""

    def infer_layout(self, cache_values: Call) -> InferResult:
        sharding = _Sharding.of(cache_values[0], cache_values[3], cache_values[4])
        layouts = sharding.layouts(cache_values)
        for spec, layout in zip(cache_values.tensors, layouts):
            if spec.layout != layout:
                raise LayoutError(f"{self.op_name} needs {spec!r} as {layout}, to match its other operands.")
        if sharding.is_routed:
            raise NeedsPhases(f"{self.op_name} has to route its tokens.")
        return (
            layouts[0].with_pending((axis, "sum") for axis in sharding.experts.axes + sharding.inner.axes),
        ), sharding

    def propose_layouts(self, cache_values: Call, layouts: tuple[Layout, ...]) -> Iterator[Sequence[Layout]]:
        yield _Sharding.of(cache_values[0], cache_values[3], cache_values[4]).layouts(cache_values)

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Call) -> Kernel:
        sharding, layout = infer_result[1], cache_values[3].down.layout
        held, is_first = layout.local_indices(0), layout.part(1 if cache_values[4].transposed else 2) == 0

        def kernel(tokens: Array, chosen: Array, weights: Array, parameters: Parameters, form: Form) -> Array:
            assignment = _assigned(chosen, held, sharding.experts.size, is_known(chosen))
            return func(tokens, chosen, weights, sharding.as_term(parameters, is_first), form, assignment)

        return kernel

    def phases(
        self, func: Kernel, tokens: DTensor, chosen: DTensor, weights: DTensor, parameters: Parameters, form: Form
    ) -> DTensor:
        specs = parameters._replace(up=parameters.up.spec, down=parameters.down.spec)
        sharding, xp, mesh = _Sharding.of(tokens.spec, specs, form), tokens.spec.xp, tokens.device_mesh
        experts, given = sharding.experts, tokens.layout
        # Replicas within a group of owners would all send the same tokens, so each takes its share.
        spare = [axis for axis in experts.axes if not clash(axis, given.sharded_axes)]
        shared = {0: given.splits[0].subdivided(spare)}
        tokens, chosen, weights = (moved(x, x.layout.with_dims(shared), _ROUTING) for x in (tokens, chosen, weights))

        def rows(x: DTensor) -> list[Array]:
            return [xp.reshape(shard, (math.prod(shard.shape[:-1]), shard.shape[-1])) for shard in x.shards]

        indices, sums = rows(chosen), []
        on_device = is_known(indices[0]) and xp.sorts_on_device(indices[0])
        route = TokenRoute(mesh, experts, indices, _ROUTING, chosen.layout.replicated_axes, demand=on_device)
        arrived = zip(hosted(mesh), route.served(), route.send(rows(tokens)), route.send(rows(weights)))
        for host, (rank, served, own_tokens, own_weights) in enumerate(arrived):
            own = Parameters(*(None if each is None else each.shards[host] for each in parameters))
            if on_device:
                assignment = Assignment.counted(served, route.demand[host])
            elif is_known(indices[host]):
                assignment = Assignment.of(xp.to_numpy(served), own.up.shape[0])
            else:
                choices = math.prod(indices[host].shape) * count(experts.axes)
                assignment = Assignment.even(choices, own.up.shape[0], experts.size)
            own = sharding.as_term(own, mesh.part(sharding.inner.axes, rank) == 0)
            sums.append(func(own_tokens, served, own_weights, own, form, assignment))
        shards = [xp.reshape(total, like.shape) for total, like in zip(route.combine(sums), tokens.shards)]
        pending = [(axis, "sum") for axis in sharding.inner.axes]
        return moved(wrap(xp, shards, tokens.layout.with_pending(pending)), given.with_pending(pending), _ROUTING)


expert_layer = Experts("experts")


@recorded(Kind.CALLS_BACK)
def experts(
    tokens: Operand,
    chosen: Operand,
    weights: Operand,
    up: Operand,
    down: Operand,
    activation: Kernel | None = None,
    *,
    gate: Kernel | None = None,
    up_bias: Operand | None = None,
    down_bias: Operand | None = None,
    transposed: bool = False,
    interleaved: bool = False,
) -> Operand:
    """For each token, the weighted sum of its chosen experts' results, in the shape and the type of `tokens`.

    An expert is ``down @ activation(up @ token)``. If `up` has twice the features that `down` takes, it is gated: the
    first half passes the activation and multiplies the second. Tensors are PyTorch's or MindSpore's, and may be plain.

    Args:
        tokens: ``[..., width]``.
        chosen: ``[..., k]``, the numbers of each token's experts.
        weights: ``[..., k]``, the weight of each choice.
        up: ``[experts, inner or 2 * inner, width]``. `up_bias` has its first two dims.
        down: ``[experts, width, inner]``. `down_bias` has its first two dims.
        activation: an elementwise function without parameters.
        gate: in place of `activation`, a function from both halves to the inner features, each made of its own pair.
        transposed: the last two dims of `up` and `down` are swapped.
        interleaved: the two halves of `up` alternate feature by feature.
    """
    function, parameters = gate if activation is None else activation, Parameters(up, down, up_bias, down_bias)
    if function is None or (activation is not None and gate is not None):
        raise TypeError("experts needs an activation or a gate, and not both.")
    is_gated = _checked_gating(tokens, chosen, weights, parameters, transposed)
    if gate is not None and not is_gated:
        raise ArgumentError(f"experts got a gate, but up of shape {tuple(up.shape)} has none. Pass an activation.")
    if any(map(is_dtensor, (tokens, chosen, weights, *parameters))):
        _check_no_parameters(function, first_shard(tokens))
    form = Form(function, is_gated and gate is None, transposed, interleaved)
    return expert_layer(tokens, chosen, weights, parameters, form)


def _checked_gating(
    tokens: Operand, chosen: Operand, weights: Operand, parameters: Parameters, transposed: bool
) -> bool:
    """Whether the experts are gated. Raises unless all arguments fit each other."""
    given = {"tokens": tokens, "chosen": chosen, "weights": weights, **parameters._asdict()}
    shapes = {name: tuple(x.shape) for name, x in given.items() if x is not None}
    listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    if min(len(tokens.shape), len(chosen.shape)) < 2 or len(shapes["up"]) != 3 or len(shapes["down"]) != 3:
        raise ArgumentError(f"experts needs a row for each token, and up and down of 3 dims, but got {listed}.")
    order, (*leading, width) = -1 if transposed else 1, tokens.shape
    total, projected, inner = shapes["up"][0], shapes["up"][1:][::order][0], shapes["down"][1:][::order][1]
    features = inner if projected == inner else 2 * inner
    needed = dict.fromkeys(("chosen", "weights"), (*leading, chosen.shape[-1]))
    needed |= {"up": (total, *(features, width)[::order]), "down": (total, *(width, inner)[::order])}
    needed |= {"up_bias": (total, features), "down_bias": (total, width)}
    for name, shape in needed.items():
        if shapes.get(name, shape) != shape:
            raise ArgumentError(f"experts needs {name} of shape {list(shape)}, but got {listed}.")
    dtype = framework_of(first_shard(chosen)).dtype(first_shard(chosen))
    if dtype.kind != "i":
        raise ArgumentError(f"experts needs signed integers as chosen, but got {dtype}.")
    return projected != inner


def _check_no_parameters(function: Kernel, like: Array) -> None:
    """The function runs on each rank's own rows, where the gradient of a tensor that it holds would be a mere term."""
    xp = framework_of(like)
    result = function(xp.full((1, 2), 0, like))
    if is_dtensor(result) or xp.needs_grad(result):
        raise LayoutError(
            f"experts cannot shard the activation {function!r}, which has parameters. Use one that has none, or make "
            "them plain tensors that need no gradient."
        )
