"""`hp.hf.from_pretrained`. The model's own `from_pretrained` runs on lazy weights, and then each rank reads its own."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import References
from hyper_parallel.dispatch import after_write
from hyper_parallel.frameworks.torch.modules import MODULES
from hyper_parallel.hf import plans, private
from hyper_parallel.hf.lazy import Lazy
from hyper_parallel.hf.progress import progress
from hyper_parallel.hf.weights import indices_of, open_weights
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout
from hyper_parallel.training.checkpoint import CheckpointError
from hyper_parallel.training.checkpoint.errors import listed, together
from hyper_parallel.training.checkpoint.state import parts_of
from hyper_parallel.training.fully_shard import apply
from hyper_parallel.training.pipeline.apply import pipeline
from hyper_parallel.training.pipeline.cuts import Stages
from hyper_parallel.training.plans.resolve import Plan, mesh_of
from hyper_parallel.training.plans.shard_module import shard_module

Axes = str | Sequence[str] | None

_PLACING = ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size", "max_memory", "offload_folder")


@runtime_checkable
class _Found(Protocol):
    def apply(self, model: Any, mesh: DeviceMesh, *, initialize: bool) -> Any: ...


@torch.inference_mode(False)  # under which lazy tensors could have no views
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: DeviceMesh | Layout,
    *,
    tp: str | None = None,
    ep: str | None = None,
    sp: str | None = None,
    pp: str | None = None,
    stages: Stages = None,
    fully_shard: Axes = None,
    plan: Plan | _Found | None = None,
    model_class: Any = AutoModelForCausalLM,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    **kwargs: Any,
) -> Any:
    """A pretrained model, sharded over `mesh`. All ranks of the job call this together, and each reads its own slices.

    Args:
        tp: the mesh axis for tensor parallelism, as for `hp.hf.plan`.
        ep: the mesh axis over which experts are split.
        sp: the mesh axis that splits the sequence.
        pp: the mesh axis along which `hp.pipeline` puts the layers, on the `stages` that it is given.
        fully_shard: the axis for `hp.fully_shard`, which also gets `param_dtype` and `reduce_dtype`.
        plan: a plan to use in place of the one that `tp`, `ep` and `sp` would give, or all that `hp.find_plan` found.
        model_class: whose ``from_pretrained`` builds the model. It gets `kwargs`, such as ``dtype``, ``revision``,
            ``attn_implementation`` and fields of the config.
    """
    mesh, op = mesh_of(mesh), f"hp.hf.from_pretrained of {name_or_folder}"
    given = {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype}
    precision: dict[str, Any] = {name: dtype for name, dtype in given.items() if dtype is not None}
    if precision and fully_shard is None:
        raise LayoutError(
            f"{min(precision)} is an option of fully_shard=, which is None. Name its axis, or use dtype=."
        )
    if plan is not None and (tp or ep or sp):
        raise LayoutError("plan= takes the place of tp=, ep= and sp=. Pass either the plan or the axes.")
    if isinstance(plan, _Found) and (pp or fully_shard):
        raise LayoutError("A plan from hp.find_plan has its own pipeline and fully_shard. Change those fields instead.")
    if stages is not None and pp is None:
        raise LayoutError(f"stages={stages!r} is an option of pp=, which is None. Name the pipeline's axis.")
    for name, axes in {"tp": tp, "ep": ep, "sp": sp, "fully_shard": fully_shard}.items():  # before any download
        if {*mesh.axes_named(axes or ())} & {*mesh.axes_named(pp or ())}:
            raise LayoutError(f"The stages lie along {pp!r}, so {name}={axes!r} cannot use it. Name another axis.")

    loaded = _with_lazy_weights(op, model_class, name_or_folder, kwargs)
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    weights = _take_weights(model)
    if plan is None:
        plan = plans.plan(model, tp=tp, ep=ep, sp=sp) if tp or ep or sp or isinstance(model, PreTrainedModel) else {}
    if isinstance(plan, _Found):
        plan.apply(model, mesh, initialize=False)
    elif pp is not None:
        pipeline(model, mesh, pp, stages, plan=plan, fully_shard=fully_shard, initialize=False, **precision)
    elif fully_shard is None:
        shard_module(model, mesh, plan, initialize=False)
    else:
        apply.fully_shard(model, mesh, fully_shard, plan=plan, initialize=False, **precision)
    together(op, lambda: _fill(model, weights, f"Loading {name_or_folder}"))
    return loaded


def reload(model: nn.Module, folder: str) -> None:
    """Overwrite a sharded model's weights with those that its `save_pretrained` wrote, converting them as needed."""
    op = f"Loading {folder}"
    widest = max((each.dtype for each in model.parameters()), key=lambda dtype: dtype.itemsize)
    saved, report = _with_lazy_weights(op, type(model), folder, {"dtype": widest, "output_loading_info": True})
    weights, state = _take_weights(saved), saved.state_dict()
    shapes = [{(name, tuple(value.shape)) for name, value in each.items()} for each in (state, model.state_dict())]
    if differing := sorted({*report["missing_keys"], *(name for name, _ in shapes[0] ^ shapes[1])}):
        raise CheckpointError(
            f"{op} failed: it differs from the model in {listed(differing)}. Build the model as it was."
        )
    together(op, lambda: _fill(model, weights, op))
    buffers = {name: buffer for name, buffer in saved.named_buffers() if name in state}
    model.load_state_dict(buffers, strict=False)


def _with_lazy_weights(op: str, model_class: Any, name: str | os.PathLike[str], kwargs: Mapping[str, Any]) -> Any:
    """What `from_pretrained` returns. If that fails on any rank, it does on all."""
    if placing := [key for key in _PLACING if kwargs.get(key) is not None]:
        raise LayoutError(f"{op} places the weights by the mesh, tp=, ep= and fully_shard=. Leave out {placing[0]}=.")
    if not current_transport().has_peers:
        raise LayoutError(f"{op} reads weights, and a dry run has none. Use from_config and hp.hf.plan there.")
    if kwargs.get("gguf_file") is not None:
        _refuse_quantized({"quant_method": "GGUF"})
    loaded = []

    def load() -> None:
        if not os.path.isdir(name) and (os.path.isabs(name) or os.fspath(name).startswith(".")):
            raise CheckpointError("That is no folder. Give one that has a config.json, or a name on Hugging Face.")
        try:
            loaded.append(model_class.from_pretrained(name, **kwargs))
        except ValueError as error:
            problem, _, supported = str(error).partition("\nModel type should be one of")
            remedy = " Pass model_class=, such as transformers.AutoModel." if supported else ""
            raise CheckpointError(problem + remedy) from error

    with (
        _drawing_as_rank_0(op),
        _reporting_once(),
        private.reading_weights(open_weights, _refuse_quantized),
        private.without_progress_bars(),
    ):
        together(op, load)
    return loaded[0]


@contextlib.contextmanager
def _drawing_as_rank_0(op: str) -> Iterator[None]:
    """What the files lack is initialised on each rank, and a script that only loads a model has no cause to seed."""
    own = torch.get_rng_state().numpy().tobytes().hex()
    first = together(op, lambda: None if current_transport().rank else own)[0]
    with torch.random.fork_rng([], enabled=own != first):
        if own != first:
            torch.set_rng_state(torch.frombuffer(bytearray.fromhex(first), dtype=torch.uint8))
        yield


def _refuse_quantized(config: Any) -> None:
    if config is not None:
        method = config.get("quant_method") if isinstance(config, Mapping) else config.quant_method
        raise CheckpointError(
            f"Quantized weights ({getattr(method, 'value', method)}) cannot be sharded. Load the model that they were "
            "made from, or dequantize it once with transformers and save that."
        )


@contextlib.contextmanager
def _reporting_once() -> Iterator[None]:
    """Only rank 0 lists the keys that are missing or unexpected."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR if current_transport().rank else verbosity)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _take_weights(model: nn.Module) -> dict[str, Lazy]:
    """The lazy parameters, whose places meta tensors take. Buffers are read now."""
    weights, references = {}, References(MODULES, model)
    for slots in MODULES.tied_slots(model):
        lazy = slots[0].tensor
        if not isinstance(lazy, Lazy):
            continue
        if slots[0].is_parameter:
            weights[slots[0].path] = lazy
            new = nn.Parameter(torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"), lazy.requires_grad)
        else:
            new = lazy.read()
        private.mark_loaded(new)
        references.redirect(slots, lazy, new)
    return weights


@torch.no_grad()
def _fill(model: nn.Module, weights: Mapping[str, Lazy], title: str) -> None:
    with progress(title, sum(lazy.nbytes for lazy in weights.values())) as advance:
        for name, lazy in weights.items():
            parameter = model.get_parameter(name)
            for _, box, shard in parts_of(parameter):
                lazy.read_into(shard.detach(), indices_of(box))
            after_write(parameter)
            advance(lazy.nbytes)
