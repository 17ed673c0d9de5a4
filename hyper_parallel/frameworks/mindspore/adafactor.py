"""Has `nn.AdaFactor` update each shard where it lies, and move only its statistics."""

from typing import Any

from mindspore import Parameter, ParameterTuple, nn

from hyper_parallel.frameworks.mindspore import private
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.statistics import split_like
from hyper_parallel.tensor import DTensor


def _init(original: Original, optimizer: nn.AdaFactor, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if holds_dtensor(optimizer.parameters):
        optimizer.use_fused_ada_factor = False  # that kernel needs whole matrices


def _init_state(original: Original, optimizer: nn.AdaFactor, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if holds_dtensor(optimizer.parameters):
        for name, reduced in (("exp_avg_sq_row", -1), ("exp_avg_sq_col", -2)):
            pairs = zip(getattr(optimizer, name), optimizer.parameters)
            setattr(optimizer, name, ParameterTuple([_split(*pair, reduced) for pair in pairs]))


def _split(statistic: Parameter, parameter: Parameter, reduced: int) -> Parameter:
    if not isinstance(parameter, DTensor) or parameter.ndim < 2:
        return statistic
    return Parameter(split_like(statistic.init_data().value(), parameter, reduced), statistic.name)


def install() -> None:
    private.around("adafactor", _init)
    private.around("adafactor state", _init_state)
