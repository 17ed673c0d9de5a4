"""Reads a `mindspore.parallel.Layout`, without importing MindSpore."""

import copy
from typing import Any, TypeVar

from hyper_parallel.base import LayoutError
from hyper_parallel.layout.layout import Layout

T = TypeVar("T")


def converted(value: T) -> T | Layout:
    """The `Layout` that says the same as MindSpore's. Any other value is returned as it is."""
    is_foreign = not isinstance(value, Layout) and any(
        kind.__name__ == "Layout" and kind.__module__.startswith("mindspore.") for kind in type(value).__mro__
    )
    return _from_mindspore(value) if is_foreign else value


def _from_mindspore(layout: Any) -> Layout:
    try:
        fields = layout.to_dict()
    except ValueError:  # it has not been called yet, so it only names a mesh
        return Layout.from_device_mesh(_from_mindspore(copy.copy(layout)()).mesh)
    names = fields["alias_name"]
    if fields["interleaved_parallel"]:
        raise LayoutError(
            f"The MindSpore layout over {names} has the axis 'interleaved_parallel', which stands for no ranks. "
            "Leave that axis out."
        )

    def axes(entry: int | tuple[int, ...]) -> tuple[str, ...]:
        """MindSpore counts axes from the last, and writes -1 for none."""
        return tuple(names[-1 - axis] for axis in (entry if isinstance(entry, tuple) else (entry,)) if axis != -1)

    return Layout(fields["device_matrix"], names, fields["rank_list"])(*map(axes, fields["tensor_map"]))
