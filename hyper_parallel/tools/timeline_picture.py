"""Draws a pipeline's step with a row for each rank and time running to the right."""

import bisect
import html
import itertools
from typing import TYPE_CHECKING

from hyper_parallel.base.display import readable_seconds
from hyper_parallel.base.ledger import Activity
from hyper_parallel.tools.timeline import Span

if TYPE_CHECKING:
    from hyper_parallel.tools.dry_report import DryRun

_COLUMNS = 100
_IDLE = "."
_KINDS = {  # a letter, the character that goes on from it, and a colour
    "forward": ("F", "-", "#4a90d9"),
    "backward": ("B", "=", "#d9822b"),
    "weights": ("W", "~", "#3fa66b"),
    "update": ("U", "#", "#8a8f98"),
    "other": ("", "#", "#8a8f98"),
}
_WIDTH, _ROW, _MARGIN = 1100, 30, 80  # pixels


def as_text(run: "DryRun") -> str:
    width = max(len(str(each.rank)) for each in run.stages)
    rows = [f"rank {each.rank:<{width}} |{_row(each.timeline, run.step_seconds)}|" for each in run.stages]
    key = ", ".join(f"{letter}{fill} {kind}" for kind, (letter, fill, _) in _KINDS.items() if kind in _kinds(run))
    return "\n".join([*rows, f"{key}, {_IDLE} idle. {_caption(run)}"])


def _row(spans: list[Span], seconds: float) -> str:
    """A column shows what goes on at its middle. An activity's longest run has its label, as far as that fits."""
    starts, shown = [span.start for span in spans], list[Activity | None]()
    for column in range(_COLUMNS):
        time = (column + 0.5) * seconds / _COLUMNS
        place = bisect.bisect(starts, time) - 1
        shown.append(spans[place].activity if place >= 0 and time < spans[place].end else None)
    runs = [(activity, len(list(run))) for activity, run in itertools.groupby(shown)]
    longest = {runs[place][0]: place for place in sorted(range(len(runs)), key=lambda place: runs[place][1])}

    def cells(place: int, activity: Activity | None, length: int) -> str:
        if activity is None:
            return _IDLE * length
        label = _label(activity) if longest[activity] == place else ""
        return (label if len(label) <= length else label[:1]).ljust(length, _KINDS[activity.kind][1])

    return "".join(cells(place, *run) for place, run in enumerate(runs))


def as_svg(run: "DryRun") -> str:
    scale, shapes = (_WIDTH - _MARGIN) / (run.step_seconds or 1), []
    for row, each in enumerate(run.stages):
        top, line = row * _ROW, row * _ROW + 18
        shapes.append(f'<text x="0" y="{line}" fill="currentColor">rank {each.rank}</text>')
        shapes.append(f'<rect x="{_MARGIN}" y="{top}" width="{_WIDTH - _MARGIN}" height="{_ROW - 4}" fill="#8882"/>')
        for activity, start, end in each.timeline:
            left, width, label = _MARGIN + start * scale, (end - start) * scale, _label(activity)
            box = f'x="{left:.1f}" y="{top}" width="{max(width - 1, width / 2):.2f}" height="{_ROW - 4}"'
            title = f"<title>{_described(activity)}: {readable_seconds(end - start)}</title>"
            shapes.append(f'<rect {box} fill="{_KINDS[activity.kind][2]}">{title}</rect>')
            if width > 8 * len(label):
                place = f'x="{left + width / 2:.1f}" y="{line}" text-anchor="middle"'
                shapes.append(f'<text {place} fill="#fff" pointer-events="none">{label}</text>')
    size = f'viewBox="0 0 {_WIDTH} {len(run.stages) * _ROW}" style="margin-top:16px;min-width:700px;font-size:12px"'
    key = "".join(
        f'<span style="color:{colour}">&#9632;</span> {kind} '
        for kind, (_, _, colour) in _KINDS.items()
        if kind in _kinds(run)
    )
    picture = f'<svg role="img" aria-label="The schedule as a timeline" {size}>{"".join(shapes)}</svg>'
    return f"<div>{picture}</div><p>{key}&mdash; gaps are idle. {html.escape(_caption(run))}</p>"


def _kinds(run: "DryRun") -> set[str]:
    return {span.activity.kind for each in run.stages for span in each.timeline}


def _label(activity: Activity) -> str:
    return _KINDS[activity.kind][0] + ("" if activity.micro_batch is None else str(activity.micro_batch))


def _described(activity: Activity) -> str:
    kind, stage, micro_batch = activity
    return kind if stage is None else f"{kind} of micro-batch {micro_batch} on stage {stage}"


def _caption(run: "DryRun") -> str:
    return f"Numbers are micro-batches, and a row is {readable_seconds(run.step_seconds)}."
