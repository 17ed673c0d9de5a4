"""Runs a user's function on the local shards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.base import LayoutError, framework_of, tree
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.dispatch.describe import is_tensor
from hyper_parallel.dispatch.executor import Decision, members, run_once
from hyper_parallel.dispatch.write import after_write, before_write
from hyper_parallel.dispatch.write_watch import WriteWatch
from hyper_parallel.layout import DeviceMesh, Layout, converted
from hyper_parallel.tensor import DTensor, Operand, Why, is_dtensor, moved, replicated, storage_of
from hyper_parallel.tensor.gradients.borders import check_captured

LayoutList = Layout | Sequence[Layout | None]


def custom_shard(
    fn: Any = None, in_layouts: LayoutList | None = None, out_layouts: LayoutList | None = None
) -> Callable[..., Any]:
    """Wrap `fn` so that it runs on each rank's shards. Without `fn`, this is a decorator.

    Args:
        in_layouts: for each positional argument, the layout that it is first moved to, or None to leave it as it is.
        out_layouts: the layout of each tensor that `fn` returns. If one has no shape, ranks share their sizes.
    """
    if fn is not None and (isinstance(converted(fn), Layout) or not callable(fn)):
        fn, in_layouts, out_layouts = None, fn, out_layouts if in_layouts is None else in_layouts
    if fn is None:
        return functools.partial(custom_shard, in_layouts=in_layouts, out_layouts=out_layouts)
    name = getattr(fn, "__name__", type(fn).__name__)
    wanted, declared = _listed(in_layouts, "in_layouts"), _listed(out_layouts, "out_layouts")
    outputs = [layout for layout in declared if layout is not None]
    meshes = {layout.mesh for layout in (*wanted, *outputs) if layout is not None}
    if len(meshes) != 1:
        raise LayoutError(f"custom_shard needs the layouts of {name} on one mesh, but they are on {len(meshes)}.")
    mesh = meshes.pop()

    @recorded(Kind.CALLS_BACK)
    @functools.wraps(fn)
    def sharded(*args: Any, **kwargs: Any) -> Any:
        if len(args) != len(wanted):
            raise TypeError(
                f"{name} has {len(wanted)} in_layouts, but got {len(args)} positional arguments. "
                "Give a layout for each, or None for one that is no tensor."
            )
        given, inputs = [], []
        for value, layout in [*zip(args, wanted), (kwargs, None)]:
            for tensor in tree.leaves(value, is_tensor):
                given.append(tensor)
                inputs.append(_placed(name, tensor, layout, mesh))
        watches = [_watch(name, original, tensor) for original, tensor in zip(given, inputs)]
        kernels = [fn] * len(members(name, mesh))
        decision = Decision(Why(name, ""), mesh, [tensor.spec.layout for tensor in inputs], outputs, kernels)
        result = run_once(decision, *tree.replace_leaves((args, kwargs), inputs, is_tensor))
        made = [shard for tensor in tree.leaves(result, is_dtensor) for shard in tensor.shards]
        if made and mesh.size() > 1:
            check_captured(framework_of(made[0]), name, made, [shard for tensor in inputs for shard in tensor.shards])
        for original, tensor, saw_write in zip(given, inputs, watches):
            if saw_write():
                _carry_write(name, original, tensor)
        return result

    return sharded


def _listed(layouts: LayoutList | None, what: str) -> list[Layout | None]:
    listed: list[Any] = list(map(converted, layouts if isinstance(layouts, (tuple, list)) else [layouts]))
    if layouts is None or not all(each is None or isinstance(each, Layout) for each in listed):
        raise TypeError(f"custom_shard needs {what} to be a layout or a list of layouts, but got {layouts!r}.")
    return listed


def _placed(name: str, value: Operand, layout: Layout | None, mesh: DeviceMesh) -> DTensor:
    tensor = value if isinstance(value, DTensor) else replicated(value, mesh, name)
    target = tensor.layout if layout is None else layout.with_shape(tensor.spec.shape)
    if target.mesh != mesh:
        raise LayoutError(f"{name} runs on {mesh}, but got a tensor of {target.mesh}. Give it a layout in in_layouts.")
    if tensor is value and target == tensor.layout:
        return tensor
    return moved(tensor, target, Why(name, f"{name} declares {target} for {tensor.spec!r}", asked=True), own=True)


def _loses_writes(original: Operand, tensor: DTensor) -> bool:
    return original is not tensor or tensor.layout.is_partial()


def _watch(name: str, original: Operand, tensor: DTensor) -> Callable[[], bool]:
    """A function that tells whether `tensor` must be taken to have been written since."""
    xp, shards, is_lost = tensor.spec.xp, tensor.shards, _loses_writes(original, tensor)
    if all(map(xp.counts_writes, shards)):
        versions = list(map(xp.version, shards))
        return lambda: list(map(xp.version, shards)) != versions
    storage = storage_of(tensor)
    if xp.accelerator(shards[0]) and not is_lost and storage.family is None and storage.planned is None:
        return lambda: True  # nothing depends on the answer, which is not worth a wait
    watches = [WriteWatch(xp, shard, name, tensor.spec.layout.mesh if is_lost else None) for shard in shards]
    return lambda: any(watch.saw_write() for watch in watches)


def _carry_write(name: str, original: Operand, tensor: DTensor) -> None:
    """Deal with a write to an input. It may have happened on this rank alone, so nothing here may communicate."""
    if _loses_writes(original, tensor):
        raise LayoutError(
            f"{name} wrote to an input that is pending or had to be moved to {tensor.layout}, so the write would be "
            "lost. Redistribute that input before the call, or return the new value."
        )
    before_write(tensor)
    after_write(tensor)
