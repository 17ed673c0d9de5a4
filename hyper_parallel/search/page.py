"""A survey as a page, with a plot of time against memory."""

import html
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hyper_parallel.base.display import readable_bytes, readable_seconds
from hyper_parallel.search.find import peak_of, seconds_of
from hyper_parallel.search.survey import Survey
from hyper_parallel.tools import markup
from hyper_parallel.tools.dry_tables import Comparison
from hyper_parallel.tools.markup import element

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 860, 400, 80, 44, 20
_BLUE, _ORANGE = "#4a90d9", "#d9822b"


class _Dot(NamedTuple):
    label: str
    seconds: float
    peak: float
    place: int = 0  # among the plans that were dry-run


def survey_page(survey: Survey, title: str) -> str:
    tried = [_Dot(each.summary(), seconds_of(each), peak_of(each), place) for place, each in enumerate(survey.best, 1)]
    estimated = [_Dot(*point[:3]) for point in (*survey.points, *survey.leaner())]
    legend = "Numbered dots are the plans below, by dry run. Rings are estimates. Point at one for its figures."
    parts = [element("h1", title), _plot([*estimated, *tried], survey.limit), element("p", legend)]
    for place, found in enumerate(survey.best, 1):
        parts += [element("h2", f"{place}. {found.summary()}"), f"<div>{element('pre', str(found))}</div>"]
    reports = Comparison([found.report for found in survey.best if found.report], "Their dry runs")
    return markup.page(title, markup.section(parts) + reports.fragment())


def _plot(dots: list[_Dot], limit: float) -> str:
    most_bytes = max(dot.peak for dot in dots)
    shows_limit = limit < 4 * most_bytes
    most_bytes = 1.08 * max(most_bytes, limit if shows_limit else 0)
    most_seconds, floor = 1.1 * max(dot.seconds for dot in dots), _HEIGHT - _BOTTOM

    def x(nbytes: float) -> str:
        return f"{_LEFT + nbytes / most_bytes * (_WIDTH - _LEFT - _MARGIN):.1f}"

    def y(seconds: float, below: int = 0) -> str:
        return f"{floor - seconds / most_seconds * (floor - _MARGIN) + below:.1f}"

    marks = []
    for tick in _ticks(most_bytes, lambda step: 2 ** math.ceil(math.log2(step))):
        marks += [_line(f"M{x(tick)} {_MARGIN}V{floor}"), _text(readable_bytes(tick), x(tick), floor + 16)]
    for tick in _ticks(most_seconds, _round_step):
        marks += [_line(f"M{_LEFT} {y(tick)}H{_WIDTH - _MARGIN}"), _text(readable_seconds(tick), 74, y(tick, 4), "end")]
    marks += [_text("peak memory on a rank", _WIDTH / 2, _HEIGHT - 6), _text("time of a step", 0, 12, "start")]
    if shows_limit:
        marks += [_line(f"M{x(limit)} {_MARGIN}V{floor}", _ORANGE), _text("limit", x(limit), 14)]
    for label, seconds, peak, place in [*(dot for dot in dots if not dot.place), *(d for d in dots[::-1] if d.place)]:
        tip = label if place else f"{label}: about {readable_seconds(seconds)} in {readable_bytes(peak)}"
        look = f'r="10" fill="{_BLUE}"' if place else f'r="5" fill="transparent" stroke="{_BLUE}" stroke-width="2"'
        number = _text(str(place), x(peak), y(seconds, 4)) if place else ""
        marks.append(f'<g>{element("title", tip)}<circle cx="{x(peak)}" cy="{y(seconds)}" {look}/>{number}</g>')
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" style="max-width:{_WIDTH}px" font-size="12"'
    return "\n".join([f'<svg role="img" aria-label="time against memory" {size}>', *marks, "</svg>"])


def _ticks(most: float, rounded: Callable[[float], float]) -> Iterator[float]:
    step = rounded(most / 8)
    return (step * number for number in range(int(most / step) + 1))


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _line(path: str, colour: str = "#8884") -> str:
    return f'<path d="{path}" stroke="{colour}"/>'


def _text(text: str, x: object, y: object, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="currentColor">{html.escape(text)}</text>'
