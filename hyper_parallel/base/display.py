"""Draws `rich` objects as plain text or HTML, and spells sizes and times for people."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


_HTML = '<pre style="font-family:Menlo,Consolas,monospace;line-height:1.2;overflow-x:auto">{code}</pre>'


def _recorded(renderable: "RenderableType", width: int) -> "Console":
    from rich.console import Console  # slow to import, and seldom needed

    console = Console(file=io.StringIO(), record=True, width=width, markup=False, emoji=False, force_jupyter=False)
    console.print(renderable, highlight=False)
    return console


def as_text(renderable: "RenderableType", width: int = 160) -> str:
    return "\n".join(line.rstrip() for line in _recorded(renderable, width).export_text().splitlines())


def as_html(renderable: "RenderableType", width: int = 160) -> str:
    """A fragment that needs no style sheet. All text in it is escaped."""
    return str(_recorded(renderable, width).export_html(inline_styles=True, code_format=_HTML))


def readable_mesh(sizes: Mapping[str, int]) -> str:
    """As the commands take it: ``dp=2,tp=4``."""
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def readable_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def readable_seconds(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
