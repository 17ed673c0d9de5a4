"""A decision compiled into one closure, for calls that move nothing in a process that hosts one shard.

The first call of each kind takes the full path, which checks the kernel's results. Later ones trust it.
"""

from collections.abc import Callable
from typing import Any

from hyper_parallel.base.framework import Framework
from hyper_parallel.layout.layout import Layout
from hyper_parallel.tensor.spec import TensorSpec, spec_of
from hyper_parallel.tensor.storage import storage_of

Shortcut = Callable[[tuple[Any, ...], list[Any], dict[str, Any]], Any]
"""Takes a call's arguments, the same with shards in place of tensors, and its keywords."""


def computing(xp: Framework, kernel: Callable[..., Any], layout: Layout) -> Shortcut:
    """For a kernel with one result."""
    wrap, adopt = xp.wrap, None if layout.ndim else xp.adopt
    specs: dict[Any, TensorSpec] = {}  # by the result's type, which autocast may change between calls

    def run(args: tuple[Any, ...], local: list[Any], kwargs: dict[str, Any]) -> Any:
        shard = kernel(*local, **kwargs) if kwargs else kernel(*local)
        spec = specs.get(shard.dtype)
        if spec is None:
            spec = specs[shard.dtype] = spec_of(layout, xp.dtype(shard), xp)
        return wrap([shard if adopt is None else adopt(shard)], spec)

    return run


def computing_several(xp: Framework, kernel: Callable[..., Any], layouts: tuple[Layout, ...]) -> Shortcut:
    """For a kernel that returns a plain tuple or list of tensors."""
    wrappers = [computing(xp, lambda shard: shard, layout) for layout in layouts]

    def run(args: tuple[Any, ...], local: list[Any], kwargs: dict[str, Any]) -> Any:
        shards = kernel(*local, **kwargs)
        return type(shards)([wrapper((), [shard], {}) for wrapper, shard in zip(wrappers, shards)])

    return run


def viewing(compute: Shortcut, several: bool) -> Shortcut:
    """For results that alias the first argument."""

    def run(args: tuple[Any, ...], local: list[Any], kwargs: dict[str, Any]) -> Any:
        result, storage = compute(args, local, kwargs), args[0]._storage or storage_of(args[0])
        for view in result if several else (result,):
            storage.add(view)
        return result

    return run


def writing(kernel: Callable[..., Any], position: int) -> Shortcut:
    """For a kernel that overwrites one argument."""

    def run(args: tuple[Any, ...], local: list[Any], kwargs: dict[str, Any]) -> Any:
        storage = args[position]._storage
        if storage is not None:
            storage.before_write()
        kernel(*local, **kwargs)
        if storage is not None:
            storage.after_write()
        return args[position]

    return run
