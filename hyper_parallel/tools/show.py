"""Draws which rank holds what."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hyper_parallel.base import LayoutError, dtype_named
from hyper_parallel.base.display import as_html, as_text
from hyper_parallel.layout import Blocked, Entry, Layout, converted, count, fixed_size
from hyper_parallel.plan.planner import plan_redistribution
from hyper_parallel.tensor import DTensor

if TYPE_CHECKING:
    from rich.console import RenderableType


def show(
    x: DTensor | Layout, shape: Sequence[int] | None = None, *, to: Layout | None = None, dtype: str | None = None
) -> None:
    """Draw a tensor's or a layout's shards: in colour in a terminal, as text in a pipe, as HTML in a notebook.

    Args:
        shape: the tensor's shape. A layout that has none is drawn for a small, even one.
        to: also draw this layout, and the steps and bytes of the move to it.
        dtype: the element type by which bytes are counted. It is the tensor's own, or float32.
    """
    from rich.console import Console  # slow to import, and seldom needed

    console, drawing = Console(highlight=False), _picture(x, shape, to, dtype)
    if console.is_jupyter:
        import IPython.display

        IPython.display.display_html(as_html(drawing), raw=True)
    elif console.is_terminal:
        console.print(drawing)
    else:
        encoding = console.encoding  # a pipe may not take the box-drawing characters
        print(as_text(drawing).encode(encoding, "replace").decode(encoding))


def _example_size(entry: Entry, parts: int) -> int:
    size = fixed_size(entry)
    if size is not None:
        return size
    return parts * entry.groups * entry.unit if isinstance(entry, Blocked) else 2 * parts


def _picture(
    x: DTensor | Layout, shape: Sequence[int] | None, to: Layout | None, dtype: str | None
) -> "RenderableType":
    from rich.console import Group

    from hyper_parallel.tools.pictures import layout_picture, move_picture

    x, to = converted(x), converted(to)
    if not isinstance(x, (DTensor, Layout)) or not (to is None or isinstance(to, Layout)):
        raise TypeError(f"show draws a DTensor or a Layout, and `to` is a Layout, but got {type(x).__name__}, {to!r}.")
    layout = x.layout if isinstance(x, DTensor) else x
    if shape is None and layout.shape is None:
        shape = [_example_size(entry, count(axes)) for entry, axes in zip(layout.alias_tensor_map, layout.dim_axes)]
    layout = layout if shape is None else layout.with_shape(shape)
    element = x.spec.dtype if dtype is None and isinstance(x, DTensor) else dtype_named(dtype or "float32")
    if dtype is not None and (element.kind == "?" or not (dtype == "bool" or dtype[-1].isdigit())):
        raise LayoutError(f"Unknown element type {dtype!r}. Use a name such as float32, bfloat16 or int8.")
    if to is None:
        return layout_picture(layout)
    plan = plan_redistribution(layout, to, layout.sizes)
    return Group(layout_picture(layout), "", layout_picture(plan.target), "", move_picture(plan, element.itemsize))
