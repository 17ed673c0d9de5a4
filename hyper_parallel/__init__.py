"""Distributed tensors for MindSpore, PyTorch and NumPy: the one-device answer or a clear error.

The names in `__all__` are the public API. Everything in the subpackages is internal and may change.
"""

import importlib
from typing import Any

from hyper_parallel import collectives, old_names
from hyper_parallel.base import ArgumentError, FallbackWarning, LayoutError
from hyper_parallel.base.dry import DataDependentError
from hyper_parallel.base.imports import import_with_extra, when_imported
from hyper_parallel.capture.compiled import CompileWarning, compile
from hyper_parallel.dispatch import DistributedOp
from hyper_parallel.dispatch.custom_shard import custom_shard
from hyper_parallel.layout import Blocked, DeviceMesh, Layout, Partial, Placement, Replicate, Shard, current_rank
from hyper_parallel.ops.creation.factories import arange, empty, full, ones, rand, randn, zeros
from hyper_parallel.ops.creation.random import get_rng_state, manual_seed, set_rng_state
from hyper_parallel.ops.indexing.gather import (
    GatherDDistributedOp,
    GatherDistributedOp,
    GatherNdDistributedOp,
    IndexSelectDistributedOp,
)
from hyper_parallel.ops.networks.expert_layer import experts
from hyper_parallel.ops.rules import FactorOp
from hyper_parallel.plan.planner import plan_redistribution
from hyper_parallel.search.find import find_plan
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.tensor import DTensor
from hyper_parallel.tensor.distribute import distribute_tensor, init_device_mesh
from hyper_parallel.tensor.strict import strict
from hyper_parallel.tensor.trace import trace
from hyper_parallel.tools.dry_run import dry_run
from hyper_parallel.tools.machine import Machine
from hyper_parallel.tools.show import show
from hyper_parallel.tools.verify import VerificationError, verify
from hyper_parallel.training.accumulation import deferred_reduction, reduce_gradients
from hyper_parallel.training.checkpoint import CheckpointError, PendingSave, load, save
from hyper_parallel.training.data.batches import local_batch
from hyper_parallel.training.data.loader import shard_loader
from hyper_parallel.training.fully_shard.apply import fully_shard
from hyper_parallel.training.pipeline.apply import pipeline
from hyper_parallel.training.pipeline.step import pipeline_step
from hyper_parallel.training.plans.shard_module import shard_module
from hyper_parallel.training.plans.styles import ColumnParallel, RowParallel, VocabParallel
from hyper_parallel.training.value_and_grad import value_and_grad
from hyper_parallel.transport.errors import CollectiveError, LaunchError

old_names.install()


def _serve_mindspore(mindspore: object) -> None:
    if mindspore is not None:  # which is how a program blocks an import
        importlib.import_module("hyper_parallel.frameworks.mindspore_parallel").install(shard_module)


when_imported("mindspore", _serve_mindspore)

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Blocked",
    "CheckpointError",
    "CollectiveError",
    "ColumnParallel",
    "CompileWarning",
    "DTensor",
    "DataDependentError",
    "DeviceMesh",
    "DistributedOp",
    "FactorOp",
    "FallbackWarning",
    "FoundPlan",
    "GatherDDistributedOp",
    "GatherDistributedOp",
    "GatherNdDistributedOp",
    "IndexSelectDistributedOp",
    "LaunchError",
    "Layout",
    "LayoutError",
    "Machine",
    "Partial",
    "PendingSave",
    "Placement",
    "Replicate",
    "RowParallel",
    "Shard",
    "VerificationError",
    "VocabParallel",
    "arange",
    "collectives",
    "compile",
    "current_rank",
    "custom_shard",
    "deferred_reduction",
    "distribute_tensor",
    "dry_run",
    "empty",
    "experts",
    "find_plan",
    "full",
    "fully_shard",
    "get_rng_state",
    "init_device_mesh",
    "load",
    "local_batch",
    "manual_seed",
    "ones",
    "pipeline",
    "pipeline_step",
    "plan_redistribution",
    "rand",
    "randn",
    "reduce_gradients",
    "save",
    "set_rng_state",
    "shard_loader",
    "shard_module",
    "show",
    "strict",
    "trace",
    "value_and_grad",
    "verify",
    "zeros",
]


def __getattr__(name: str) -> Any:
    """`hf`, `from_torch_dtensor` and `to_torch_dtensor` are public too. They import PyTorch, so load on first use."""
    if name == "hf":
        return import_with_extra("hyper_parallel.hf", "hf")
    if name in ("from_torch_dtensor", "to_torch_dtensor"):
        return getattr(importlib.import_module("hyper_parallel.frameworks.torch.interop"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
