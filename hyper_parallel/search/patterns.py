"""Writes the picked rows as a plan of few patterns, each with its reason."""

import fnmatch
import glob
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hyper_parallel.base.display import readable_bytes
from hyper_parallel.base.modules import joined
from hyper_parallel.layout import Blocked, DeviceMesh, resolve
from hyper_parallel.search.graph import Node, Role
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.search.solver import Picks
from hyper_parallel.search.strategies import Strategy
from hyper_parallel.search.tables import NodeTable, Tables
from hyper_parallel.search.totals import Setting

Entries = tuple[Any, ...]


class Writer:
    """`modules` and `tensors` are all the names in the model, none of which a pattern may match by accident."""

    def __init__(self, tables: Tables, mesh: DeviceMesh, modules: Sequence[str], tensors: Sequence[str]) -> None:
        self._tables, self._graph, self._mesh = tables, tables.graph, mesh
        self._modules, self._tensors = modules, tensors

    def written(self, made: Sequence[NodeTable], picks: Picks, setting: Setting) -> FoundPlan:
        self._picked = {each.node: self._tables.strategies(each, row) for each, row in zip(made, picks)}
        parameters = [
            (each, row - each.table.start) for each, row in zip(made, picks) if _is(each.node, Role.PARAMETER)
        ]
        is_gathered = any(each.costs.resting[row] < each.costs.shares[row, 0] for each, row in parameters)
        axes = self._tables.named(parameters[0][0].full[parameters[0][1]]) if is_gathered else ()
        sizes = dict(zip(self._mesh.mesh_dim_names, self._mesh.shape))
        found = FoundPlan(sizes, {}, axes, setting.pipeline, setting.micro_batches)
        self._add_inputs(found)
        self._add_tensors(found)
        if blocks := self._graph.blocks[: setting.recomputed]:
            reason = f"{len(blocks)} of {len(self._graph.blocks)} blocks keep only their inputs, and run twice"
            _add(found, [f"{each}:recompute" for each in _patterns(blocks, self._modules)], True, reason)
        if axes:
            used, resting = (
                sum(
                    each.node.op.results[0].nbytes * len(each.node.calls) * share(each, row) for each, row in parameters
                )
                for share in (lambda each, row: each.costs.shares[row, 0], lambda each, row: each.costs.resting[row])
            )
            found.reasons["fully_shard"] = (
                f"of {readable_bytes(used)} of parameters a rank keeps {readable_bytes(resting)}, and gathers the rest "
                "layer by layer"
            )
        if setting.pipeline:
            found.reasons["pipeline"] = f"{sizes[setting.pipeline]} stages, which send each other only activations"
        return found

    def _add_inputs(self, found: FoundPlan) -> None:
        inputs: dict[str, list[tuple[Any, Entries | None, Node]]] = {}
        for node in (node for node in self._graph.nodes if _is(node, Role.INPUT)):
            entries = self._entries(node)
            for owner in dict.fromkeys(call.owner or "" for call in node.calls):
                inputs.setdefault(owner, []).append((node.calls[0].place, entries if any(entries) else None, node))
        for owner, listed in inputs.items():
            if split := [(place, entries) for place, entries, _ in listed if entries]:
                entry: Any = _listed({place[2]: entries for place, entries in split})
                if all(isinstance(place[0], str) for place, _ in split):
                    names = dict.fromkeys(place[0] for place, _ in split)
                    entry = {name: _listed({at[1]: each for at, each in split if at[0] == name}) for name in names}
                node = next(node for _, entries, node in listed if entries)
                reason = f"a rank works on {self._fraction(node)} of the input"
                _add(found, [f"{glob.escape(owner)}:input"], entry, reason)

    def _add_tensors(self, found: FoundPlan) -> None:
        """Parameters and pins, in the order in which the step meets them."""
        met = {variable: None for node in self._graph.nodes if node.operands for variable in node.variables}
        order = {variable: number for number, variable in enumerate(met)}
        nodes = [node for node in self._graph.nodes if _is(node, Role.PARAMETER) or _is(node, Role.PIN)]
        for node in sorted(nodes, key=lambda node: order.get(node.results[0], len(order))):
            entries, strategies = self._entries(node), self._picked[node].values()
            if _is(node, Role.PARAMETER) and any(entries):
                names = [joined(call.owner or "", str(call.place)) for call in node.calls]
                _add(found, _patterns(names, self._tensors), entries, self._parameter_reason(node))
            elif _is(node, Role.PIN) and any(each.layouts[0] != each.layouts[1] for each in strategies):
                patterns = _patterns([call.owner or "" for call in node.calls], self._modules)
                _add(found, [f"{each}:output" for each in patterns], entries, _pin_reason(self._picked[node]))

    def _entries(self, node: Node) -> Entries:
        """The layout of a node's one result, as a plan spells it."""
        [variable] = node.results
        axes: list[list[str]] = [[] for _ in self._graph.shapes[variable]]
        for axis, strategy in self._picked[node].items():
            if (dim := self._tables.along[axis].split_dim(variable, strategy.layouts[-1])) >= 0:
                axes[dim].append(axis)
        return tuple(self._entry((variable, dim), names) if names else None for dim, names in enumerate(axes))

    def _entry(self, dim: tuple[int, int], axes: list[str]) -> Any:
        dims = self._tables.along[axes[0]].dims
        (groups, unit), size, text = dims.cut(dim), dims.size(dim), "+".join(axes)
        if resolve(Blocked(axes, groups, unit), size, self._mesh) == resolve(Blocked(axes, groups), size, self._mesh):
            unit = 1
        options = {name: value for name, value in (("groups", groups), ("unit", unit)) if value > 1}
        return {"axes": text, **options} if options else text

    def _fraction(self, node: Node) -> str:
        ranks = 1
        for axis, strategy in self._picked[node].items():
            ranks *= self._mesh.size(axis) if strategy.layouts[-1].sharded_axes else 1
        return f"1/{ranks}"

    def _parameter_reason(self, node: Node) -> str:
        """What becomes of the call that does the most with it, or with a view of it."""
        variables, readers = set(node.results), []
        for reader in (each for each in self._graph.nodes if _is(each, Role.CALL) and variables & set(each.operands)):
            variables.update(reader.results if reader.op.is_view else ())
            readers.append(reader)
        held = f"a rank holds {self._fraction(node)}"
        if not readers:
            return f"{held}; the step does not use it"
        reader = max(readers, key=lambda each: (each.op.work.flops, each.op.work.traffic))
        axes = [axis for axis, strategy in self._picked[node].items() if strategy.layouts[0].sharded_axes]
        effects = {axis: _effect(self._picked[reader][axis], len(reader.operands)) for axis in axes}
        return f"{held}; {reader.op.name} {_over_axes(effects)}"


def _is(node: Node, role: Role) -> bool:
    return node.op.role is role


def _add(found: FoundPlan, patterns: Iterable[str], entry: object, reason: str) -> None:
    for pattern in patterns:
        found.plan[pattern], found.reasons[pattern] = entry, reason


def _listed(layouts: Mapping[int, Entries]) -> Any:
    """The layout of the first tensor, or a list with one for each."""
    return layouts[0] if list(layouts) == [0] else [layouts.get(number) for number in range(max(layouts) + 1)]


def _effect(strategy: Strategy, operands: int) -> str:
    if kinds := dict.fromkeys(each.kind for each in strategy.collectives if not each.is_backward):
        return f"needs {' and '.join(kinds)}"
    result = strategy.layouts[operands]
    return "leaves a sum pending" if result.pending else "splits its result"


def _pin_reason(strategies: Mapping[str, Strategy]) -> str:
    effects = {}
    for axis, (source, target) in ((axis, each.layouts) for axis, each in strategies.items()):
        if source.pending and source != target:
            effects[axis] = "settles and splits the sum" if target.sharded_axes else "settles the sum once"
        elif source.sharded_axes and source != target:
            effects[axis] = "splits another dim" if target.sharded_axes else "gathers once"
        elif source != target:
            effects[axis] = "splits for free"
    return f"{_over_axes(effects)}, to suit the ops that follow"


def _over_axes(effects: Mapping[str, str]) -> str:
    def axes(effect: str) -> str:
        return "+".join(axis for axis in effects if effects[axis] == effect)

    return " and ".join(f"{effect} over {axes(effect)}" for effect in dict.fromkeys(effects.values()))


def _patterns(names: Sequence[str], everything: Sequence[str]) -> list[str]:
    """Few patterns that match just these names."""
    names = list(dict.fromkeys(names))
    columns = [list(dict.fromkeys(parts)) for parts in zip(*(name.split(".") for name in names))]
    pattern = ".".join(glob.escape(parts[0]) if len(parts) == 1 else "*" for parts in columns)
    if set(fnmatch.filter(everything, pattern)) == set(names):
        return [pattern]
    place = next((place for place, parts in enumerate(columns) if len(parts) > 1), 0)
    halves = [(".".join(parts[: place + 1]), parts[place + 1 :]) for parts in (name.split(".") for name in names)]
    found = [(head, "".join(f".{glob.escape(part)}" for part in tail)) for head, tail in halves]
    for _ in range(2):  # join those that differ only in the last character of that part, and then in the one before
        endings: dict[tuple[str, str, bool], str] = {}
        for head, tail in found:
            cut = len(head) - head[-1:].isalnum()
            key = head[:cut], tail, cut < len(head)
            endings[key] = endings.get(key, "") + head[cut:]
        found = [(head, _one_of(lasts) + tail) for (head, tail, _), lasts in endings.items()]
    return [glob.escape(head) + tail for head, tail in found]


def _one_of(characters: str) -> str:
    if len(characters) > 2 and characters in string.digits:
        return f"[{characters[0]}-{characters[-1]}]"
    return f"[{characters}]" if len(characters) > 1 else characters
