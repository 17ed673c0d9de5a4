"""Reads a plan: which layout each parameter, buffer, input and output of a model gets."""

import difflib
import fnmatch
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import Module, Modules, Slot, joined
from hyper_parallel.layout import Blocked, DeviceMesh, Layout, Placement, WrittenEntry, converted
from hyper_parallel.training.plans.recomputing import recompute
from hyper_parallel.training.plans.styles import Setup, Style
from hyper_parallel.training.plans.wrappers import innermost, lora_layouts, original_paths, wrapped_by

ENDS = ("input", "output")

LayoutLike = Any
"""A `Layout`, placements, a tuple of layout entries or one entry. Inputs and outputs take lists and dicts too."""

PlanEntry: TypeAlias = LayoutLike | Style
Plan = Mapping[str, PlanEntry]
"""What the names that match each glob pattern get."""

Names = dict[str, list[str]]
"""The paths that each name stands for. What PEFT has wrapped also answers to the name that it had before."""


@dataclass
class ResolvedPlan:
    """A plan matched against a model."""

    tensors: list[tuple[list[Slot], Layout | None]] = field(default_factory=list)  # tied slots come together
    written: dict[str, Layout] = field(default_factory=dict)  # by the first name of each tensor that the plan names
    ends: dict[tuple[str, str], LayoutLike] = field(default_factory=dict)  # by (module path, "input" or "output")
    setups: list[tuple[str, Setup]] = field(default_factory=list)  # each with the path of its module


def mesh_of(mesh: DeviceMesh | Layout) -> DeviceMesh:
    mesh = converted(mesh)
    return mesh.mesh if isinstance(mesh, Layout) else Layout.from_device_mesh(mesh).mesh


def layout_from(spec: LayoutLike, mesh: DeviceMesh, ndim: int) -> Layout:
    """The layout that a plan's value stands for: a `Layout`, placements, or a tuple of layout entries."""
    spec = converted(spec)
    if isinstance(spec, Layout):
        return spec
    if is_placements(spec):
        return Layout.from_placements(mesh, spec, ndim)
    if isinstance(spec, Style):
        raise LayoutError(f"{spec} describes a layer. Let the pattern match the layer, not one of its tensors.")
    entries = spec if isinstance(spec, (tuple, list)) else (spec,)
    return Layout.from_device_mesh(mesh)(*(_entry_from(entry, mesh) for entry in entries))


def _entry_from(entry: Any, mesh: DeviceMesh) -> WrittenEntry:
    """Plans also take the spellings that suit JSON: "dp+tp" for two axes, and a dict of the arguments of `Blocked`."""
    if isinstance(entry, str) and "+" in entry and entry not in mesh.mesh_dim_names:
        return tuple(name.strip() for name in entry.split("+"))
    if not isinstance(entry, Mapping):
        return cast(WrittenEntry, entry)
    if "axes" not in entry or not set(entry) <= {"axes", "groups", "unit", "sizes"}:
        raise LayoutError(f'{entry!r} cannot be a layout entry. Give "axes", and any of "groups", "unit" and "sizes".')
    return Blocked(**{**entry, "axes": _entry_from(entry["axes"], mesh)})


def is_placements(spec: LayoutLike) -> bool:
    return isinstance(spec, (tuple, list)) and any(isinstance(item, Placement) for item in spec)


def resolve_plan(modules: Modules, model: Module, mesh: DeviceMesh, plan: Plan) -> ResolvedPlan:
    """Match every pattern and check every layout, without changing the model."""
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise TypeError(
            f'A plan maps name patterns to layouts, as in {{"*.weight": ("tp", "None")}}, but got {plan!r}.'
        )
    layers, originals = dict(modules.walk(model)), original_paths(modules, model)
    layer_names, tensor_names = _layer_names(layers, originals), _tensor_names(modules, layers, originals)
    resolved = ResolvedPlan()
    entries_by_name: dict[str, list[tuple[str, LayoutLike]]] = {}
    recomputed: dict[str, bool] = {}
    for pattern, spec in plan.items():
        glob, colon, end = pattern.partition(":")
        if colon and end not in (*ENDS, "recompute"):
            raise LayoutError(
                f'The plan\'s pattern {pattern!r} ends in {end!r}. Use ":input" or ":output", or ":recompute".'
            )
        if end == "recompute":
            if not isinstance(spec, bool):
                raise LayoutError(f"The plan's entry {pattern!r} is {spec!r}. Make it True or False.")
            recomputed.update(dict.fromkeys(_paths(glob, layer_names, "module"), spec))
        elif colon:
            resolved.ends.update({(path, end): spec for path in _paths(glob, layer_names, "module")})
        elif isinstance(spec, Style):
            for outer in _paths(glob, layer_names, "module"):
                resolved.setups += [(outer, setup) for setup in spec.setups(outer, mesh)]
                for path, layer in innermost(modules, layers[outer], outer):
                    for name, entries in spec.entries(path, layer, modules.parameters(layer), mesh).items():
                        entries_by_name.setdefault(joined(path, name), []).append((pattern, entries))
        else:
            for path in _paths(glob, tensor_names, "parameter or buffer"):
                entries_by_name.setdefault(path, []).append((pattern, spec))
    resolved.setups += [(path, functools.partial(recompute, path)) for path, wanted in recomputed.items() if wanted]
    groups = modules.tied_slots(model)
    agreed = [(group, _agreed_layout(group, entries_by_name, mesh)) for group in groups]
    written = {slot.path: layout for group, layout in agreed if layout is not None for slot in group}
    written = _following(modules, layers, written) | written
    for group in groups:
        if (layout := written.get(group[0].path)) is not None:
            resolved.written[group[0].path] = layout
        resolved.tensors.append((group, layout and layout.with_shape(group[0].tensor.shape)))
    return resolved


def _layer_names(layers: Mapping[str, Module], originals: dict[str, str]) -> Names:
    """Of the modules that share an original path, the outermost wrapper answers to it."""
    return {original: [path] for path, original in reversed(originals.items())} | {path: [path] for path in layers}


def _tensor_names(modules: Modules, layers: Mapping[str, Module], originals: Mapping[str, str]) -> Names:
    names: Names = {}
    for path, layer in layers.items():
        for slot in modules.own_slots(layer, path):
            for name in {slot.path: None, joined(originals.get(path, path), slot.attribute): None}:
                names.setdefault(name, []).append(slot.path)
    return names


def _paths(pattern: str, names: Names, what: str) -> list[str]:
    return list(dict.fromkeys(path for name in matches(pattern, names, what) for path in names[name]))


def _following(modules: Modules, layers: Mapping[str, Module], written: Mapping[str, Layout]) -> dict[str, Layout]:
    """The layouts of LoRA's tensors, which follow from those of the matrices that they adapt."""
    following = {}
    for path, layer in layers.items():
        if wrapped_by(modules, layer):
            inner, _ = next(innermost(modules, layer, path))
            if (weight := written.get(joined(inner, "weight"))) is not None:
                following.update({slot.path: layout for slot, layout in lora_layouts(modules, layer, path, weight)})
    return following


def is_exact(pattern: str) -> bool:
    return not set(pattern) & set("*?[")


def matches(pattern: str, names: Collection[str], what: str) -> list[str]:
    if is_exact(pattern):
        found = [pattern] if pattern in names else []
    else:
        found = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    if not found:
        nearest = ", ".join(map(repr, difflib.get_close_matches(pattern, names, 3, cutoff=0))) or "none"
        raise LayoutError(f"The plan's pattern {pattern!r} matches no {what}. The nearest names are {nearest}.")
    return found


def _agreed_layout(
    group: list[Slot], entries_by_name: dict[str, list[tuple[str, LayoutLike]]], mesh: DeviceMesh
) -> Layout | None:
    """The one layout that the plan gives a tensor under all its names, as written. Exact names overrule wildcards."""
    shape = tuple(group[0].tensor.shape)
    found = [(slot.path, pattern, spec) for slot in group for pattern, spec in entries_by_name.get(slot.path, ())]
    found = [match for match in found if is_exact(match[1])] or found
    layouts, written = {}, None
    for path, pattern, spec in found:
        try:
            written = layout_from(spec, mesh, len(shape))
            layouts[written.with_shape(shape)] = pattern
        except LayoutError as error:
            raise LayoutError(f"The plan's entry {pattern!r} does not fit {path} of shape {shape}. {error}") from None
    if len(layouts) > 1:
        names = " (tied to ".join(slot.path for slot in group[:2]) + ")" * (len(group) > 1)
        wanted = " and ".join(f"{layout} by {pattern!r}" for layout, pattern in layouts.items())
        raise LayoutError(f"The plan gives {names} different layouts: {wanted}. Make them agree, or drop one.")
    return written
