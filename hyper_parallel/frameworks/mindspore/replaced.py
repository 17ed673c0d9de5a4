"""Sharding gives a model new Parameters. An optimizer that was built earlier would train the old ones in silence."""

import weakref
from typing import Any

from mindspore import nn
from mindspore.experimental import optim

from hyper_parallel.base.errors import LayoutError
from hyper_parallel.frameworks.mindspore.guards import holds_dtensor
from hyper_parallel.tensor.dtensor import DTensor

_replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note(parameter: Any) -> None:
    if not isinstance(parameter, DTensor):
        _replaced[id(parameter)] = parameter


def refuse(parameter: Any) -> None:
    if id(parameter) in _replaced:
        raise LayoutError(
            f"The parameter {parameter.name!r} left its model when the model was sharded, so training it would change "
            "nothing. Call trainable_params() and build the optimizer after hp.shard_module and hp.fully_shard."
        )


def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if holds_dtensor((args, *kwargs.values())):
        for parameter in optimizer.parameters:
            refuse(parameter)
    return nn.Cell.__call__(optimizer, *args, **kwargs)


def install() -> None:
    nn.Optimizer.__call__ = optim.Optimizer.__call__ = _step
