"""Dry runs as tables, for a terminal or a browser."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from hyper_parallel.base.display import as_text, readable_bytes, readable_mesh, readable_seconds
from hyper_parallel.tools import markup, timeline_picture
from hyper_parallel.tools.markup import element

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hyper_parallel.tools.dry_report import DryRun

_MEMORY_LABELS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "peak activations",
    "peak": "peak of all tensors",
}
_TIME_LABELS = {
    "computation_seconds": "computation",
    "exposed_seconds": "exposed communication",
    "idle_seconds": "pipeline idle",
    "step_seconds": "total",
}
_STAGE_COLUMNS = ("rank", "stages", *_MEMORY_LABELS.values(), "computation", "idle")
_ROWS_IN_TERMINAL = 8


class _Row(NamedTuple):
    label: str
    values: Sequence[float | None]  # one for each run


class _Section(NamedTuple):
    title: str
    spell: Callable[[float], str]
    rows: list[_Row]

    def cells(self, row: _Row) -> list[str]:
        return ["not measured" if value is None else self.spell(value) for value in row.values]


@dataclasses.dataclass
class Comparison:
    """One or more `DryRun` reports, with a column for each."""

    runs: Sequence["DryRun"]
    title: str = "Dry run"

    def _sections(self) -> Iterator[_Section]:
        runs = self.runs
        memory = [_Row(label, [getattr(run.memory, name) for run in runs]) for name, label in _MEMORY_LABELS.items()]
        yield _Section("Memory on a rank", readable_bytes, memory)
        times = [_Row(label, [getattr(run, name) for run in runs]) for name, label in _TIME_LABELS.items()]
        yield _Section(
            "Time of a step", readable_seconds, [row for row in times if row is not times[2] or any(row.values)]
        )
        yield _Section("Received by a rank", readable_bytes, _by_axis([run.received_by_axis for run in runs]))
        if all(run.bandwidth is not None for run in runs):
            yield _Section(
                "Communication time", readable_seconds, _by_axis([run.seconds_by_axis or {} for run in runs])
            )
        yield _Section("Received by all ranks", readable_bytes, _by_axis([run.bytes_by_axis for run in runs]))
        kinds = dict.fromkeys(record.kind for run in runs for record in run.collectives)
        counts = [_Row(kind, [sum(each.kind == kind for each in run.collectives) for run in runs]) for kind in kinds]
        yield _Section("Collectives", "{:,}".format, [*counts, _Row("total", [len(run.collectives) for run in runs])])

    def _notes(self) -> list[str]:
        return list(dict.fromkeys(note for run in self.runs for note in run.notes))

    def __rich__(self) -> "RenderableType":
        from rich import box
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        meshes = [Column(Text(_mesh_name(run)), justify="right", overflow="fold") for run in self.runs]
        summary = Table("", *meshes, box=box.SIMPLE_HEAD, show_edge=False)
        for section in self._sections():
            summary.add_row(Text(section.title, "bold"))
            for row in section.rows:
                summary.add_row(*map(Text, (f"  {row.label}", *section.cells(row))))
        parts: list[RenderableType] = [Text(self.title, "bold"), summary]
        parts += [Text(f"Note: {note}", "yellow") for note in self._notes()]
        for run in (run for run in self.runs if run.stages):
            table = Table(
                *(Column(name, justify="right") for name in _STAGE_COLUMNS), box=box.SIMPLE_HEAD, show_edge=False
            )
            for cells in _stage_rows(run):
                table.add_row(*map(Text, cells))
            parts += [Text(f"\n{_pipeline_heading(run)}", "bold"), table, Text(f"\n{timeline_picture.as_text(run)}")]
        for run in (run for run in self.runs if run.collectives):
            rows = _grouped(run, with_causes=False)
            columns = [Column(name, justify="right" if name in _FIGURES else "left") for name in _COLUMNS[:-2]]
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
            for cells in rows[:_ROWS_IN_TERMINAL]:
                table.add_row(*map(Text, cells))
            shown = f", the largest {_ROWS_IN_TERMINAL} of {len(rows)} rows" if len(rows) > _ROWS_IN_TERMINAL else ""
            parts += [Text(f"\n{_heading(run)}{shown}", "bold"), table]
        return Group(*parts)

    def __str__(self) -> str:
        return as_text(self)

    def page(self) -> str:
        return markup.page(self.title, self.fragment())

    def fragment(self) -> str:
        """HTML with its own styles. All text in it is escaped."""
        parts = [element("h1", self.title), *(element("p", note, "note") for note in self._notes())]
        rows = [["<th></th>", *(element("th", _mesh_name(run), "figure") for run in self.runs)]]
        for section in self._sections():
            rows.append([f'<th style="padding-top:16px" colspan="{len(self.runs) + 1}">{section.title}</th>'])
            largest = max(value or 0 for row in section.rows for value in row.values) or 1
            for row in section.rows:
                bars = (markup.bar(text, (value or 0) / largest) for text, value in zip(section.cells(row), row.values))
                rows.append([element("td", row.label), *bars])
        parts.append(markup.table(rows))
        for run in (run for run in self.runs if run.stages):
            rows = [[element("th", name, "figure") for name in _STAGE_COLUMNS]]
            rows += [[element("td", text, "figure") for text in cells] for cells in _stage_rows(run)]
            parts += [element("h2", _pipeline_heading(run)), markup.table(rows), timeline_picture.as_svg(run)]
        for run in (run for run in self.runs if run.collectives):
            rows = [
                [element(tag, text, "figure" * (name in _FIGURES)) for name, text in zip(_COLUMNS, cells)]
                for tag, cells in (("th", _COLUMNS), *(("td", cells) for cells in _grouped(run, with_causes=True)))
            ]
            parts += [element("h2", _heading(run)), markup.table(rows)]
        return markup.section(parts)


_COLUMNS = ("collective", "axes", "calls", "received", "op", "module", "line", "reason")
_FIGURES = ("calls", "received")


def _grouped(run: "DryRun", with_causes: bool) -> list[tuple[str, ...]]:
    """Rows of `_COLUMNS`, largest first, in which numbered layers that do the same thing come together."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for record, received in zip(run.collectives, run.received):
        layer = re.sub(r"(?<![^.])\d+(?![^.])", "*", record.module)
        cause = (os.path.basename(record.where), record.reason) if with_causes else ()
        key = record.kind, run.axis_of(record), record.op, layer, *cause
        groups.setdefault(key, []).append(received)
    ordered = sorted(groups.items(), key=lambda group: -sum(group[1]))
    return [(*key[:2], f"{len(sizes):,}", readable_bytes(sum(sizes)), *key[2:]) for key, sizes in ordered]


def _stage_rows(run: "DryRun") -> Iterator[tuple[str, ...]]:
    for each in run.stages:
        sizes = [getattr(each.memory, name) for name in _MEMORY_LABELS]
        memory = ["not measured" if size is None else readable_bytes(size) for size in sizes]
        seconds = map(readable_seconds, (each.computation_seconds, each.idle_seconds))
        yield str(each.rank), ",".join(map(str, each.stages)), *memory, *seconds


def _pipeline_heading(run: "DryRun") -> str:
    return f"The pipeline on {_mesh_name(run)}, whose ranks are idle for {run.idle_share:.0%} of a step"


def _by_axis(amounts: Sequence[Mapping[str, float]]) -> list[_Row]:
    axes = sorted(dict.fromkeys(axis for each in amounts for axis in each), key=lambda axis: axis.count("+"))
    rows = [_Row(axis, [each.get(axis, 0) for each in amounts]) for axis in axes]
    return [*rows, _Row("total", [sum(each.values()) for each in amounts])]


def _mesh_name(run: "DryRun") -> str:
    return readable_mesh(dict(zip(run.mesh.mesh_dim_names, run.mesh.shape)))


def _heading(run: "DryRun") -> str:
    return f"Collectives of rank {run.rank} on {_mesh_name(run)}"
