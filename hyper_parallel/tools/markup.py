"""Pieces of the HTML pages that the tools write. All text in them is escaped."""

import html
from collections.abc import Iterable

_STYLE = """
.dry-run{font:14px/1.45 system-ui,sans-serif;max-width:1200px;margin:0 auto;padding:8px 20px;overflow-wrap:anywhere}
.dry-run h1{font-size:22px}.dry-run h2{font-size:16px;margin:28px 0 6px}.dry-run div{overflow-x:auto}
.dry-run table{border-collapse:collapse}
.dry-run th,.dry-run td{padding:4px 10px;border-bottom:1px solid #8884;text-align:left;vertical-align:top}
.dry-run th,.dry-run td{overflow-wrap:break-word}
.dry-run .figure{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
.dry-run .bar{min-width:150px}
.dry-run .bar{background:linear-gradient(#4a90d955,#4a90d955) no-repeat left/var(--share) 70% content-box}
.dry-run .note{border-left:4px solid #d9822b;padding-left:10px}
"""


def page(title: str, body: str) -> str:
    """A page that needs no other file."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="color-scheme" content="light dark">'
        f'<meta name="viewport" content="width=device-width,initial-scale=1">{element("title", title)}</head>'
        f"\n<body>{body}</body></html>\n"
    )


def section(parts: Iterable[str]) -> str:
    """Elements with their styles, for a page or a notebook."""
    return f'<style>{_STYLE}</style><section class="dry-run">\n' + "\n".join(parts) + "\n</section>"


def element(tag: str, text: str, kind: str = "") -> str:
    opening = f'{tag} class="{kind}"' if kind else tag
    return f"<{opening}>{html.escape(text)}</{tag}>"


def bar(text: str, share: float) -> str:
    return f'<td class="figure bar" style="--share:{share:.1%}">{html.escape(text)}</td>'


def table(rows: list[list[str]]) -> str:
    return "<div><table>\n" + "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in rows) + "\n</table></div>"
