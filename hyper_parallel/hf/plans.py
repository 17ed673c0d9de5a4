"""`hp.hf.plan`: turns what a model of `transformers` declares into an ordinary plan."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import modules_of
from hyper_parallel.hf.declared import (
    Layers,
    Role,
    declared_roles,
    derived_roles,
    features,
    generic,
    is_in_block,
    is_linear,
    own_parameters,
    siblings,
)
from hyper_parallel.hf.experts import RoutedExperts, is_experts
from hyper_parallel.hf.styles import GatheredColumns, KeyHeads, OutputHeads, QueryHeads, SplitSequence
from hyper_parallel.layout import Blocked, WrittenEntry
from hyper_parallel.training.plans.resolve import PlanEntry
from hyper_parallel.training.plans.styles import ColumnParallel, RowParallel, Style, VocabParallel
from hyper_parallel.training.plans.wrappers import original_paths

Axes = str | tuple[str, ...]
"""The name of a mesh axis, or several that act as one."""


def plan(
    model: nn.Module, *, tp: Axes | None = None, ep: Axes | None = None, sp: Axes | None = None
) -> dict[str, PlanEntry]:
    """A plan for `hp.shard_module` or `hp.fully_shard`, from those that the model declares. It changes nothing.

    It names layers as the model does without PEFT, and fits the model with and without it.

    Args:
        model: a model of `transformers`, or of PEFT around one. It may be on the meta device.
        tp: the mesh axis that splits attention heads, MLPs, the inside of each expert, and the vocabulary.
        ep: the mesh axis that splits routed experts. If it is `tp` too, each expert stays whole.
        sp: the mesh axis that splits the sequence, from the tokens to the loss.
    """
    for name, axes in (("tp", tp), ("ep", ep), ("sp", sp)):
        if axes is not None and not (_names(axes) and all(isinstance(axis, str) for axis in _names(axes))):
            raise TypeError(
                f'hp.hf.plan takes the name of a mesh axis, as in {name}="{name}", but got {name}={axes!r}.'
            )
    if _overlap(tp, sp):
        raise LayoutError(f"tp={tp!r} and sp={sp!r} share an axis, which cannot split both heads and tokens. Use two.")
    layers = _unwrapped(model)
    within_experts = None if _overlap(tp, ep) else tp
    experts = [path for path, layer in layers.items() if is_experts(layer)]
    entries: dict[str, PlanEntry] = dict.fromkeys(experts, RoutedExperts(ep, within_experts))
    routed = tuple(f"{path}." for path in experts)

    def others(roles: Mapping[str, Role]) -> dict[str, Role]:
        return {name: role for name, role in roles.items() if not f"{name}.".startswith(routed)}

    roles = others(_tensor_parallel_roles(layers)) if tp else {}
    stacked = [name for name, role in others(declared_roles(layers, "ep")).items() if role is Role.EXPERT] if ep else []
    if ep and not entries and not stacked:
        raise LayoutError(f"{type(layers['']).__name__} has no fused experts for ep={ep!r} to split. Leave ep out.")
    entries |= _parameter_entries(layers, roles, stacked, tp, ep)
    if tp:
        entries |= _layer_styles(layers, roles, tp) | _vocabulary_styles(layers, roles, tp)
    if sp:  # a wrapper may call the model's forward itself, and a head may call past its base model
        entrances = layers[""].base_model, layers[""].get_decoder()
        entries |= {path: SplitSequence(sp) for path, layer in layers.items() if layer in entrances}
    return _with_wildcards(entries, layers)


def _names(axes: Axes | None) -> tuple[str, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def _overlap(first: Axes | None, second: Axes | None) -> bool:
    return bool(set(_names(first)) & set(_names(second)))


def _unwrapped(model: nn.Module) -> Layers:
    modules = modules_of(model)
    walked = dict(modules.walk(model))
    layers = {original: walked[path] for path, original in original_paths(modules, model).items()}
    if not isinstance(layers[""], PreTrainedModel):
        raise TypeError(
            f"hp.hf.plan needs a model of transformers, but got a {type(model).__name__}. Write a plan for it instead."
        )
    return layers


def _tensor_parallel_roles(layers: Layers) -> dict[str, Role]:
    roles = declared_roles(layers, "tp")
    roles |= derived_roles(layers, roles)
    if not any(map(is_in_block, roles)):
        raise LayoutError(
            f"{type(layers['']).__name__} declares no base_model_tp_plan, and has no list of blocks with linear layers "
            "to derive one from. Set model.tp_plan, or write a plan for hp.shard_module."
        )
    return roles


def _parameter_entries(
    layers: Layers, roles: Mapping[str, Role], stacked: Sequence[str], tp: Axes | None, ep: Axes | None
) -> dict[str, PlanEntry]:
    """For parameters that a plan names itself. A vector, such as attention's sinks, is too small to be worth it."""
    entries: dict[str, PlanEntry] = {}
    for name in (name for name in dict.fromkeys([*roles, *stacked]) if name not in layers):
        path, _, attribute = name.rpartition(".")
        dims: list[WrittenEntry] = [None] * own_parameters(layers[path])[attribute].ndim
        role = roles.get(name, Role.WHOLE)
        if name in stacked:
            dims[0] = ep
        if tp and role is not Role.WHOLE and len(dims) > 1 and not (name in stacked and _overlap(tp, ep)):
            is_packed = role in (Role.PACKED_COLUMN, Role.PACKED_ROW)
            dims[-1 if role in (Role.ROW, Role.PACKED_ROW) else -2] = Blocked(tp, groups=2) if is_packed else tp
        if any(dims):
            entries[name] = tuple(dims)
    return entries


class _Heads(NamedTuple):
    queries: int
    keys: int


def _layer_styles(layers: Layers, roles: Mapping[str, Role], tp: Axes) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    split = [path for path, role in roles.items() if path in layers and role is not Role.WHOLE]
    for path in (path for path in split if isinstance(layers[path], nn.Embedding)):
        styles[path] = VocabParallel(tp) if roles[path] is Role.ROW else GatheredColumns(tp)
    for parent, paths in siblings([path for path in split if is_linear(layers[path])]).items():
        rows = [path for path in paths if roles[path] in (Role.ROW, Role.PACKED_ROW)]
        inner = features(layers[rows[-1]])[0] if rows else None
        heads = _heads_of(layers[parent], inner) if inner else None
        is_alone = len(paths) - len(rows) == 1
        for path in paths:
            inputs, outputs = features(layers[path])
            if path in rows:
                styles[path] = _row_style(roles[path], inputs, heads, tp)
            elif roles[path] is Role.PACKED_COLUMN:
                styles[path] = ColumnParallel(tp, groups=2)
            elif roles[path] is Role.FUSED and (inner is None or is_alone):
                styles[path] = _fused_style(outputs, inner, heads, tp)
            else:
                styles[path] = _column_style(path, outputs, heads, tp)
    return styles


def _heads_of(module: nn.Module, width: int) -> _Heads | None:
    """The heads of an attention layer whose result has `width` features. Layers of one model may differ."""

    def first(owner: object, *names: str) -> int | None:
        return next((value for name in names if type(value := getattr(owner, name, None)) is int and value > 0), None)

    if head := first(module, "v_head_dim", "head_dim", "head_size", "attention_head_size"):
        queries = width // head
    else:
        queries = first(module, "num_heads", "num_attention_heads", "n_heads", "n_head") or 0
    if not queries or width % queries:
        return None
    group = first(module, "num_key_value_groups") or 1
    return _Heads(queries, queries if queries % group else queries // group)


def _row_style(role: Role, inputs: int, heads: _Heads | None, tp: Axes) -> Style:
    if heads is None or inputs % heads.queries:
        return RowParallel(tp, groups=2 if role is Role.PACKED_ROW else 1)
    if heads.keys == heads.queries:
        return RowParallel(tp, unit=inputs // heads.queries)
    return OutputHeads(tp, heads=heads.queries, key_heads=heads.keys)


def _column_style(path: str, outputs: int, heads: _Heads | None, tp: Axes) -> Style:
    is_key = path.rpartition(".")[2].startswith(("k", "v"))
    if heads is None or outputs % (heads.keys if is_key else heads.queries):
        return ColumnParallel(tp)
    if heads.keys == heads.queries:
        return ColumnParallel(tp, unit=outputs // heads.queries)
    return (KeyHeads if is_key else QueryHeads)(tp, heads=heads.queries, key_heads=heads.keys)


def _fused_style(outputs: int, inner: int | None, heads: _Heads | None, tp: Axes) -> Style:
    """Equal projections side by side are each split as the row after them is. Any others are gathered."""
    if inner is None or outputs % inner or (heads and heads.keys != heads.queries):
        return GatheredColumns(tp)
    return ColumnParallel(tp, groups=outputs // inner, unit=inner // heads.queries if heads else 1)


def _vocabulary_styles(layers: Layers, roles: Mapping[str, Role], tp: Axes) -> dict[str, Style]:
    """The logits stay split, since the loss and sampling need no rank to hold them all."""
    model = layers[""]
    table, head = _weight_of(model.get_input_embeddings()), _weight_of(model.get_output_embeddings())
    embeddings = [layer.weight for layer in layers.values() if isinstance(layer, nn.Embedding)]
    ends = [each for each in embeddings if table is not None and len(each) == len(table)]  # some have several
    styles: dict[str, Style] = {}
    for weight in ends if head is None else [*ends, head]:
        tied = [path for path, layer in layers.items() if _weight_of(layer) is weight]
        tables = [path for path in tied if isinstance(layers[path], nn.Embedding)]
        if all(roles.get(path, Role.ROW) is Role.ROW for path in tables):
            styles |= dict.fromkeys(tied, VocabParallel(tp))
    return styles


def _weight_of(layer: nn.Module | None) -> nn.Parameter | None:
    """The matrix of a linear or embedding layer, which a wrapper of PEFT has as an attribute too."""
    weight = getattr(layer, "weight", None)
    return weight if getattr(weight, "ndim", None) == 2 else None


def _with_wildcards(entries: Mapping[str, PlanEntry], layers: Layers) -> dict[str, PlanEntry]:
    """One entry for all blocks, wherever they are alike."""
    names = [*layers, *(f"{path}.{name}" for path, layer in layers.items() for name in own_parameters(layer))]
    alike: dict[str, list[str]] = {}
    for name in entries:
        alike.setdefault(generic(name), []).append(name)
    plan = {}
    for pattern, members in alike.items():
        entry = entries[members[0]]
        if set(fnmatch.filter(names, pattern)) == set(members) and all(entries[name] == entry for name in members):
            plan[pattern] = entry
        else:
            plan |= {name: entries[name] for name in members}
    return plan
