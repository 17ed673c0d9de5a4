"""Runs a model on shapes alone, and leaves the model itself as it is."""

import contextlib
import copy
import importlib
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from hyper_parallel.base import Array, FallbackWarning, framework_of, tree
from hyper_parallel.base.ledger import Ledger
from hyper_parallel.base.modules import Module, modules_of
from hyper_parallel.dispatch import fallback, is_tensor
from hyper_parallel.launch.world import using_transport
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.transport.dry import DryTransport

Step = Callable[[Module], Array]
"""Makes a batch, calls the model, and returns the loss."""

OptimizerFactory = Callable[[list[Array]], Any]


def framework_name(model: Module) -> str:
    return framework_of(modules_of(model).slots(model)[0].tensor).name


def stepping(framework: str) -> ModuleType:
    """The framework's `hollow_like`, `adamw`, `differentiate` and `update`."""
    return importlib.import_module(f"hyper_parallel.frameworks.{framework}.stepping")


@contextlib.contextmanager
def without_fallback_warnings() -> Iterator[None]:
    """The real run will still warn."""
    warned = set(fallback.warned)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            yield
    finally:
        fallback.warned.intersection_update(warned)


@contextlib.contextmanager
def as_first_rank(mesh: DeviceMesh, framework: str) -> Iterator[Ledger]:
    """A block that runs as a dry run does."""
    ledger = Ledger()
    shapes_only = importlib.import_module(f"hyper_parallel.frameworks.{framework}.dry").shapes_only
    with using_transport(DryTransport(mesh, mesh.rank_list[0], ledger)), shapes_only(ledger):
        yield ledger


def hollow_copy(model: Module) -> Module:
    """A copy whose tensors have no memory. Call it in a dry run."""
    modules, hollow_like = modules_of(model), stepping(framework_name(model)).hollow_like
    tensors = [slots[0].tensor for slots in modules.tied_slots(model)]
    stand_ins = {id(tensor): hollow_like(tensor) for tensor in tensors}
    for tensor in tensors:
        modules.carry(tensor, stand_ins[id(tensor)])
    for x in (x for _, module in modules.walk(model) for x in tree.leaves(vars(module), is_tensor)):
        if id(x) not in stand_ins and framework_of(x).needs_grad(x):  # a result, which could not be copied
            stand_ins[id(x)] = hollow_like(x)
    return copy.deepcopy(model, stand_ins)


def trained_parameters(model: Module) -> list[Array]:
    firsts = (slots[0] for slots in modules_of(model).tied_slots(model))
    return [slot.tensor for slot in firsts if slot.is_parameter and slot.tensor.requires_grad]
