"""Joining in NumPy."""

from typing import Any

import numpy as np

from hyper_parallel.frameworks.numpy.names.views import operand
from hyper_parallel.frameworks.numpy.tensor import ROUTER
from hyper_parallel.ops import joining, views

ROUTER.local(joining.cat)(np.concatenate)
ROUTER.local(joining.stack)(np.stack)


@ROUTER.route(np.concatenate)
def _route_concatenate(_: Any, arrays: Any, axis: int | None = 0) -> Any:
    arrays = list(map(operand, arrays))
    return joining.cat(list(map(views.flatten, arrays)), 0) if axis is None else joining.cat(arrays, axis)


@ROUTER.route(np.append)
def _route_append(func: Any, arr: Any, values: Any, axis: int | None = None) -> Any:
    return _route_concatenate(func, (arr, values), axis)


@ROUTER.route(np.stack)
def _route_stack(_: Any, arrays: Any, axis: int = 0) -> Any:
    return joining.stack(list(map(operand, arrays)), axis)


@ROUTER.route(np.hstack, np.vstack, np.dstack, np.column_stack)
def _route_named_stack(func: Any, tup: Any) -> Any:
    return getattr(joining, func.__name__)(list(map(operand, tup)))
