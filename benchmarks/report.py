"""The benchmarks' results as a table and a chart."""

import html
import math
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Result

DOCS = Path(__file__).parents[1] / "docs"


def table(results: Sequence[Result]) -> str:
    rows = ["| measure | ratio | quartiles | target | medians |", "|---|--:|---|---|---|"]
    for each in results:
        name, target = f"· {each.measure}", ""
        if each.target is not None:
            name = f"**{each.measure}**"
            target = f"{'≥' if each.at_least else '≤'} {each.target:g}: {'met' if each.is_met else '**missed**'}"
        rows.append(f"| {name} | {each.ratio:.2f} | {each.low:.2f} to {each.high:.2f} | {target} | {each.detail} |")
    return "\n".join(rows)


def chart(results: Sequence[Result]) -> str:
    """Each ratio with its quartiles and its target, on a logarithmic scale."""
    shown = [each for each in results if each.target is not None]
    height = 24 * len(shown) + 56

    def x(ratio: float) -> float:
        return round(780 + 40 * math.log2(min(max(ratio, 1 / 64), 8)), 1)

    marks = [f'<rect width="960" height="{height}" fill="white"/>']
    for ratio in (1 / 64, 1 / 16, 1 / 4, 1, 4):
        label = f"1/{1 / ratio:g}" if ratio < 1 else f"{ratio:g}"
        marks.append(f'<path d="M{x(ratio)} 28V{height - 24}" stroke="{"#888" if ratio == 1 else "#ddd"}"/>')
        marks.append(f'<text x="{x(ratio)}" y="{height - 8}" text-anchor="middle">{label}</text>')
    marks.append('<text x="950" y="16" text-anchor="end">dot: median; bar: quartiles; tick: target; red: missed</text>')
    for row, each in enumerate(shown):
        y, colour = 42 + 24 * row, "#1b7837" if each.is_met else "#c51b1b"
        marks += [
            f'<text x="525" y="{y + 4}" text-anchor="end">{html.escape(each.measure)}</text>',
            f'<path d="M{x(each.target or 1)} {y - 8}v16" stroke="black" stroke-width="2"/>',
            f'<path d="M{x(each.low)} {y}H{x(each.high)}" stroke="{colour}" stroke-width="3"/>',
            f'<circle cx="{x(each.ratio)}" cy="{y}" r="4" fill="{colour}"/>',
            f'<text x="950" y="{y + 4}" text-anchor="end" fill="{colour}">{each.ratio:.2f}</text>',
        ]
    size = f'width="960" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *marks, "</svg>\n"])


def write(results: Sequence[Result]) -> None:
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    filled = re.sub(r"(?s)(<!-- results -->\n).*(<!-- end -->)", lambda m: f"{m[1]}{table(results)}\n{m[2]}", text)
    page.write_text(filled, encoding="utf-8")
    (DOCS / "performance.svg").write_text(chart(results), encoding="utf-8")
