"""The model that a plan is sought for."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from hyper_parallel.base import LayoutError
from hyper_parallel.base.ledger import ledgers
from hyper_parallel.base.modules import Module, is_module, modules_of
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.search.copies import (
    OptimizerFactory,
    Step,
    framework_name,
    hollow_copy,
    stepping,
    trained_parameters,
    without_fallback_warnings,
)
from hyper_parallel.search.graph import Graph
from hyper_parallel.search.recording import record
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.search.strategies import AxisStrategies
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.tensor.trace import repeating
from hyper_parallel.tools.dry_report import DryRun
from hyper_parallel.tools.dry_run import dry_run
from hyper_parallel.tools.machine import Machine


class Subject:
    """A model and its step, with what is known of them on any mesh."""

    def __init__(self, model: Module, step: Step, optimizer: OptimizerFactory | None = None) -> None:
        _check_arguments(model, step, optimizer)
        self.model, self.step, self.framework = model, step, framework_name(model)
        self.optimizer = optimizer or stepping(self.framework).adamw
        self._strategies: dict[int, AxisStrategies] = {}

    @functools.cached_property
    def graph(self) -> Graph:
        with without_fallback_warnings():
            return Graph(record(self.model, self.step, self.optimizer))

    def along(self, size: int) -> AxisStrategies:
        if size not in self._strategies:
            dims = next((each.dims for each in self._strategies.values()), None)
            with without_fallback_warnings():
                self._strategies[size] = AxisStrategies(self.graph, self.framework, size, dims)
        return self._strategies[size]

    def dry_run(self, found: FoundPlan, mesh: DeviceMesh, machine: Machine) -> DryRun:
        """That of a whole step with the optimizer, on a machine that knows the links of this mesh."""
        steps = stepping(self.framework)

        def build(mesh: DeviceMesh) -> tuple[Module, Any]:
            model = found.apply(hollow_copy(self.model), mesh)
            ledgers[-1].counts_meta = True
            return model, self.optimizer(trained_parameters(model))

        def train(model: Module, optimizer: Any) -> None:
            if found.micro_batches == 1:
                result = steps.differentiate(functools.partial(self.step, model), trained_parameters(model))
            else:
                result = found.accumulate(model, lambda _: self.step(model), _micro_batches(found))
            steps.update(optimizer, result[1] if isinstance(result, tuple) else None)

        with without_fallback_warnings():
            report = dry_run(build, train, mesh, framework=self.framework, machine=machine)
        links = {axis: machine.bandwidth_along("all_gather", [axis]) for axis in mesh.mesh_dim_names}
        return dataclasses.replace(report, bandwidth=links)


def _micro_batches(found: FoundPlan) -> list[tuple[()]]:
    """They are empty, since the step makes its own. A pipeline's schedule abridges itself."""
    count = found.micro_batches
    return [()] * count if found.pipeline or count <= 3 else _Abridged(count)


class _Abridged(list[tuple[()]]):
    """Three micro-batches, of which the second counts for all but the first and the last."""

    def __init__(self, count: int) -> None:
        super().__init__([()] * 3)
        self._more = count - 3

    def __iter__(self) -> Iterator[tuple[()]]:
        yield ()
        with ledgers[-1].repeating(self._more, 0), repeating(self._more):
            yield ()
        yield ()


def _check_arguments(model: Module, step: Step, optimizer: OptimizerFactory | None) -> None:
    slots = modules_of(model).slots(model)
    if not callable(step) or is_module(step):
        raise TypeError(f"step must be a function from the model to its loss, but is a {type(step).__name__}.")
    if optimizer is not None and (not callable(optimizer) or is_module(optimizer)):
        raise TypeError(
            f"optimizer must make one from a list of parameters, as `lambda parameters: SGD(parameters, 0.1)` does, "
            f"but is a {type(optimizer).__name__}."
        )
    if sharded := [slot.path for slot in slots if is_dtensor(slot.tensor)]:
        raise LayoutError(f"find_plan needs a model that is not sharded yet, but {sharded[0]} is distributed.")
    if not trained_parameters(model):
        raise ValueError(f"This {type(model).__name__} has no parameter that requires a gradient, so nothing to train.")
