"""`Cell.set_grad`, on which `nn.TrainOneStepCell` and its subclasses rest.

Such a cell records its forward pass when it is called, and a gradient function that then gets the same cell and inputs
goes on from that recording. Running it again would update running statistics twice, and draw other random numbers.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from mindspore import nn

from hyper_parallel.base import LayoutError, tree
from hyper_parallel.base.tree import Leaf, Tree
from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.compiled import is_sharded
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK as xp
from hyper_parallel.frameworks.mindspore.tensor import value_of
from hyper_parallel.tensor import is_dtensor


class _Recording(NamedTuple):
    inputs: list[Leaf]
    outputs: Tree

    def is_of(self, inputs: list[Leaf]) -> bool:
        return list(map(id, inputs)) == list(map(id, self.inputs))


_recordings: weakref.WeakKeyDictionary[nn.Cell, _Recording] = weakref.WeakKeyDictionary()


def _inputs(args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> list[Leaf]:
    return tree.leaves((args, kwargs), lambda value: tree.children(value) is None)


def call_cell(original: Original, cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    starts_recording = cell.requires_grad and not private.is_in_forward()
    if not starts_recording or not (holds_dtensor((args, *kwargs.values())) or is_sharded(cell)):
        return original(cell, *args, **kwargs)
    _recordings.pop(cell, None)
    xp.recording += 1
    with private.forward_pass():
        outputs = original(cell, *args, **kwargs)
        if private.is_recording():
            _recordings[cell] = _Recording(_inputs(args, kwargs), outputs)
    return outputs


def _gradient_function(
    original: Original, op: private.GradOp, fn: Callable[..., Any], *settings: Any, **named: Any
) -> Callable[..., Tree]:
    if not (isinstance(fn, nn.Cell) and private.runs_eagerly(op) and (fn in _recordings or is_sharded(fn))):
        return original(op, fn, *settings, **named)

    def run(*args: Any, **kwargs: Any) -> Tree:
        given = args[:-1] if op.sens_param and "sens" not in kwargs else args
        inputs = _inputs(given, {key: value for key, value in kwargs.items() if key != "sens"})
        forward = fn.__call__  # given a Cell, MindSpore would have it start the recording through `set_grad`
        if fn in _recordings and _recordings[fn].is_of(inputs):
            forward = _replay(op, fn, _recordings.pop(fn))
        return original(op, forward, *settings, **named)(*args, **kwargs)

    return run


def _replay(op: private.GradOp, cell: nn.Cell, recording: _Recording) -> Callable[..., Tree]:
    if op.get_all or getattr(op, "get_by_position", False) or not op.get_by_list:
        raise LayoutError(
            f"The forward pass that {type(cell).__name__}.set_grad() recorded has gradients for weights only. For "
            "those of inputs, call set_grad(False) and use hp.value_and_grad."
        )
    return lambda *_, **__: recording.outputs


def _step(original: Original, cell: nn.TrainOneStepCell, /, *args: Any, **kwargs: Any) -> Tree:
    """The loss comes back plain, so that a callback on one rank alone can read it."""
    if cell.reducer_flag and is_sharded(cell):
        raise LayoutError(
            f"{type(cell).__name__} was built under parallel_mode={cell.parallel_mode!r}, and would sum gradients "
            "that a sharded network has already summed. Leave parallel_mode unset."
        )
    outputs = original(cell, *args, **kwargs)
    if isinstance(outputs, tuple):
        return tuple(map(_plain_if_scalar, outputs))
    return _plain_if_scalar(outputs)


def _plain_if_scalar(value: Tree) -> Tree:
    return value_of(value, "TrainOneStepCell") if is_dtensor(value) and value.size == 1 else value


def install() -> None:
    private.around("cell call", call_cell)
    private.around("grad", _gradient_function)
    private.around("grad operation", _gradient_function)
    private.around("train step", _step)
