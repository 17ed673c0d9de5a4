"""Keeps a model's parameters, and so its gradients and optimizer state, split over a data-parallel axis."""

import functools
from collections.abc import Sequence

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import Module, Modules, Slot, modules_of
from hyper_parallel.layout import Axis, DeviceMesh, Layout, Stage, clash, count
from hyper_parallel.ops.creation.factories import TypeLike
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.training.fully_shard.layers import Layer, Policy, default_layers, slots_around
from hyper_parallel.training.fully_shard.precision import Precision
from hyper_parallel.training.fully_shard.schedule import Schedule
from hyper_parallel.training.plans.replacing import plan_of
from hyper_parallel.training.plans.resolve import Plan, ResolvedPlan, matches, mesh_of, resolve_plan
from hyper_parallel.training.plans.shard_module import Model, apply_plan

Paths = dict[tuple[int, str], str]
"""The path of each slot, by the id of its module and its attribute."""


def fully_shard(
    model: Model,
    mesh: DeviceMesh | Layout,
    axis: str | Sequence[str] = "dp",
    *,
    plan: Plan | None = None,
    layers: str | Sequence[str] | None = None,
    initialize: bool = True,
    param_dtype: TypeLike = None,
    reduce_dtype: TypeLike = None,
    reshard_after_forward: bool | None = None,
) -> Model:
    """Split a model's parameters over `axis` in place, and return it. A layer's are gathered only while it runs.

    Args:
        plan: as for `hp.shard_module`, which may instead have been called before. Each of its shards is split further.
        layers: glob patterns for the modules whose parameters are gathered together. By default these are the items of
            the outermost lists of layers. Any other module gathers just its own.
        initialize: as for `hp.shard_module`.
        param_dtype: the float type in which parameters are gathered and used, and to which the float inputs of the
            model and of its layers are cast. Shards, their gradients and buffers keep their own.
        reduce_dtype: the float type in which gradients are summed over `axis`. By default it is the gathered one.
        reshard_after_forward: False keeps each layer gathered until its backward pass, which saves a gather and costs a
            whole copy of the model. True keeps none, and None only the last that runs.
    """
    mesh = mesh_of(mesh)
    resolved = resolve_plan(modules_of(model), model, mesh, {} if plan is None else plan)
    shard_fully(model, mesh, axis, resolved, initialize, layers, param_dtype, reduce_dtype, reshard_after_forward)
    return model


def shard_fully(
    model: Module,
    mesh: DeviceMesh,
    axis: str | Sequence[str],
    resolved: ResolvedPlan,
    initialize: bool,
    layers: str | Sequence[str] | None = None,
    param_dtype: TypeLike = None,
    reduce_dtype: TypeLike = None,
    reshard_after_forward: bool | None = None,
) -> None:
    """`fully_shard`, with a plan that has been matched against the model."""
    if reshard_after_forward is not None and not isinstance(reshard_after_forward, bool):
        raise TypeError(
            f"reshard_after_forward must be True, False or None, but is {reshard_after_forward!r}. To shard over fewer "
            "ranks, give the mesh one axis to shard over and another for replicas."
        )
    policy = Policy(Precision.of(param_dtype, reduce_dtype), Schedule(reshard_after_forward))
    modules = modules_of(model)
    axes = tuple(each for each in mesh.axes_named(axis) if each.size > 1)
    walked = dict(modules.walk(model))
    if is_fully_sharded(model):
        raise LayoutError("fully_shard has already been applied to this model or a part of it. Call it once, on all.")
    if layers is None:
        chosen = set(map(id, default_layers(modules, model)))
    else:
        patterns = [layers] if isinstance(layers, str) else layers
        chosen = {id(walked[path]) for pattern in patterns for path in matches(pattern, walked, "module")}
    split: Paths = {}
    for position, (slots, layout) in enumerate(resolved.tensors):
        further = _split_further(slots[0], layout, mesh, axes)
        if further is not None:
            resolved.tensors[position] = slots, further
            split.update({(id(slot.module), slot.attribute): slot.path for slot in slots})
    apply_plan(modules, model, mesh, resolved, initialize)
    casting = _wrap_calls(modules, walked, chosen, split, axes, policy)
    for module in {id(module): module for module in walked.values()}.values():
        setup = functools.partial(
            _wrap_successor, id(module) in chosen, axes, policy=policy, casts=id(module) in casting
        )
        plan_of(modules, module).setups.append(setup)


def is_fully_sharded(model: Module) -> bool:
    """Whether any part of `model` is."""
    modules = modules_of(model)
    return any(modules.call_method in vars(module) for _, module in modules.walk(model))


def _wrap_successor(
    is_layer: bool, axes: tuple[Axis, ...], module: Module, policy: Policy | None = None, casts: bool = False
) -> None:
    """A module that takes the place of another gathers as that one did."""
    modules = modules_of(module)
    if slots := slots_around(modules, module, is_layer, set()):
        modules.around_calls(module, Layer(module, slots, [], axes, policy or Policy.of_old_pickles(), casts).call)


def _split_further(slot: Slot, layout: Layout | None, mesh: DeviceMesh, axes: tuple[Axis, ...]) -> Layout | None:
    """The layout that a tensor rests in, or None if it is not to be gathered."""
    tensor = slot.tensor
    # A frozen vector is small, and in MindSpore it may be running statistics.
    if not slot.is_parameter or len(tensor.shape) < (1 if tensor.requires_grad else 2) or not axes:
        return None
    if layout is None:
        layout = tensor.layout if is_dtensor(tensor) else Layout.replicated(mesh, tensor.shape)
    if isinstance(layout.mesh, Stage) and layout.mesh.parent == mesh:
        mesh = layout.mesh
    if layout.mesh.root != mesh.root:
        raise LayoutError(
            f"{slot.path} lies on {layout.mesh}, which is no part of {mesh.root}. Give shard_module and fully_shard "
            "the same mesh."
        )
    if any(clash(axis, layout.sharded_axes) for axis in axes):
        return None  # the plan wants it split while it is used, as an expert's weights are
    layout = Layout.of(mesh if layout.mesh == mesh else mesh.root, layout.splits)
    candidates = [layout.with_dims({dim: split.subdivided(axes)}) for dim, split in enumerate(layout.splits)]
    fair = layout.local_sizes().max() / count(axes) * 1.01

    def cost(dim: int) -> tuple[float, bool]:
        """The first dim that splits evenly enough, since its shards are gathered with the fewest copies."""
        return max(candidates[dim].local_sizes().max(), fair), not layout.splits[dim].is_contiguous

    return candidates[min(range(layout.ndim), key=cost)]


def _wrap_calls(
    modules: Modules, walked: dict[str, Module], layers: set[int], split: Paths, axes: tuple[Axis, ...], policy: Policy
) -> set[int]:
    """Wrap the modules that gather, and return those that cast their inputs: the model, and the first to gather a slot.

    Modules inside a layer are wrapped too, since they may be called alone, as recomputation does. So are those around
    layers, since the outermost call is what the schedule takes for a forward pass.
    """
    casts_unsplit, covered = policy.precision.param_dtype is not None, set[tuple[int, str]]()
    paths = {(id(slot.module), slot.attribute): slot.path for slot in modules.slots(walked[""])}
    casting = {id(walked[""])}
    for module in {id(module): module for module in walked.values()}.values():
        around = slots_around(modules, module, id(module) in layers, layers)
        by_key = {(id(slot.module), slot.attribute): slot for slot in around}
        slots = [slot._replace(path=split[key]) for key, slot in by_key.items() if key in split]
        unsplit = [slot._replace(path=paths[key]) for key, slot in by_key.items() if key not in split and casts_unsplit]
        if not covered.issuperset(by_key):
            casting.add(id(module))
        below = {(id(slot.module), slot.attribute) for slot in modules.slots(module) if slot.is_parameter}
        is_around_layers = any(key in split or casts_unsplit for key in below - covered)
        covered.update(by_key)
        if slots or unsplit or is_around_layers:
            modules.around_calls(module, Layer(module, slots, unsplit, axes, policy, id(module) in casting).call)
    return casting
