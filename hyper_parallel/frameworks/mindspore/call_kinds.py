"""Tells what a replay may do with each of MindSpore's calls."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, bool_, ops

from hyper_parallel.base import Kernel, is_array, tree
from hyper_parallel.base.recording import Kind, not_replayable
from hyper_parallel.frameworks.mindspore.calls import is_in_place, is_random
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK

UNRECORDED = frozenset({"typeof", "DType", "Shape", "Size", "Rank"})
"""These tell only what the guards cover."""

# Names are matched in lower case and without underscores, which makes a method's that of its primitive.
_VARYING = re.compile("nonzero|unique|maskedselect|bincount|range|linspace|logspace|nms|suppression|sparse|^where$")
# In any other op, an integer or boolean tensor may give a size.
_OF_FIXED_SHAPE = re.compile(
    "(pyboost)?[ir]?(add|sub|mul|div|truediv|floordiv|mod|pow|neg|abs|and|or|logical|eq|ne$|notequal|less|greater|[lg][te]$"
    "|cast|to$|int$|long$|float$|select|gather|embedding|concat|stack|maskedfill|tri[lu]|fromnumpy|tensor$|data$|depend)"
)


def kind_of(name: str, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Kind:
    primitive = function.args[0] if isinstance(function, functools.partial) else None
    attrs = primitive.attrs if isinstance(primitive, ops.Primitive) else {}
    is_distributed = holds_dtensor((args, *kwargs.values()))
    if is_random(name) and ("seed" in attrs or "Seed0" in attrs) and not (is_distributed and name in ADAPTERS.adapters):
        not_replayable(f"calls {name}, whose primitive keeps a generator of its own")
    if is_distributed:
        return Kind.DISTRIBUTED
    is_write = is_in_place(name) or name == "__setitem__"
    if is_write or attrs.get("side_effect_mem") or attrs.get("side_effect_io") or re.fullmatch("__i(?!nv).*__", name):
        return Kind.WRITE
    return Kind.CALL_OUT if _may_vary(name, tree.leaves((args, kwargs), _is_tensor), args) else Kind.PURE


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _may_vary(name: str, tensors: list[Tensor], args: Sequence[Any]) -> bool:
    """Whether the shape of the result may depend on values."""
    if name == "__getitem__":
        parts = args[1] if isinstance(args[1], (tuple, list)) else (args[1],)
        bounds = [bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop, part.step)]
        return any(map(is_array, bounds)) or any(x.dtype == bool_ for x in tensors[1:])
    plain = name.lower().replace("_", "")
    if _VARYING.search(plain):
        return bool(tensors) and not (plain == "where" and len(args) > 1)
    is_sizing = [not FRAMEWORK.dtype(x).is_inexact and x.ndim < 2 for x in tensors]
    return any(is_sizing) and not _OF_FIXED_SHAPE.match(plain)
