"""All that `hp.hf` uses of transformers, PEFT and accelerate that is not their public API."""

import abc
import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, conversion_mapping, core_model_loading, modeling_utils
from transformers.utils import logging

from hyper_parallel.base import install_command
from hyper_parallel.base.tree import JsonObject


def set_experts_implementation(experts: nn.Module, name: str) -> None:
    """For this layer alone, since other models may share its configuration."""
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = name


def gate_of(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """The function from both halves of an expert's first product to its inner features."""
    return experts._apply_gate


def post_expert_norm(experts: nn.Module, results: Tensor, chosen: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(results, chosen)


def with_special_floats(settings: JsonObject) -> JsonObject:
    """The contents of a config.json, with the infinities that `transformers` writes as objects."""
    decoded: JsonObject = transformers.PreTrainedConfig._decode_special_floats(settings)
    return decoded


# Loading and saving. Their own code runs, on lazy tensors.

Weights = Mapping[str, Tensor]


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    if not hasattr(owner, name):
        raise ImportError(f"{name} is gone from {owner}. Install the versions of hyper-parallel's hf extra.")
    with mock.patch.object(owner, name, value):
        yield


def without_progress_bars() -> contextlib.AbstractContextManager[None]:
    """Those of downloads stay, which the public switch would turn off too."""
    return _replaced(logging, "_tqdm_active", False)


@contextlib.contextmanager
def reading_weights(open_files: Callable[[list[str]], Weights], check: Callable[[object], None]) -> Iterator[None]:
    """Has `from_pretrained` take its tensors from `open_files`, after `check` has seen any quantization config."""
    load, get_quantizer = PreTrainedModel._load_pretrained_model, modeling_utils.get_hf_quantizer

    def load_lazily(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
        return load(model, open_files(checkpoint_files) if state_dict is None else state_dict, None, *args, **kwargs)

    def checked_quantizer(config: Any, quantization: Any, *args: Any, **kwargs: Any) -> Any:
        declared = (
            getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))
        )
        check(next(filter(None, (quantization, *declared)), None))
        return get_quantizer(config, quantization, *args, **kwargs)

    with (
        _replaced(PreTrainedModel, "_load_pretrained_model", staticmethod(load_lazily)),
        _replaced(modeling_utils, "get_hf_quantizer", checked_quantizer),
    ):
        yield


def converted_weights(model: PreTrainedModel, stored: Weights) -> tuple[Weights, set[str], list[str]]:
    """What `stored` would give `model`, the names that it does not expect, and those that cannot be made."""
    found: dict[str, Tensor] = {}

    def keep(_: nn.Module, name: str, tensor: Tensor, *args: Any) -> None:
        found[name] = tensor

    config = modeling_utils.LoadStateDictConfig(weight_mapping=conversion_mapping.get_model_conversion_mapping(model))
    with _replaced(core_model_loading, "set_param_for_module", keep), without_progress_bars():
        report, _ = core_model_loading.convert_and_load_state_dict_in_model(model, stored, config)
    model._adjust_missing_and_unexpected_keys(report)
    return found, report.unexpected_keys, list(report.conversion_errors)


def mark_loaded(tensor: Tensor) -> None:
    """Keeps the model's initialisers off it."""
    tensor._is_hf_initialized = True


@contextlib.contextmanager
def writing_weights(model: nn.Module, write: Callable[[Weights, str], None]) -> Iterator[None]:
    """Has `save_pretrained` go through all its steps on any rank, and hand each file's tensors to `write`."""

    def save_file(tensors: Weights, path: str, metadata: object = None) -> None:
        write(dict(tensors), path)

    is_plain_model = isinstance(model, PreTrainedModel)
    with contextlib.ExitStack() as stack:
        saver = modeling_utils if is_plain_model else sys.modules["peft.peft_model"]
        stack.enter_context(_replaced(saver, "safe_save_file", save_file))
        if is_plain_model:
            stack.enter_context(_replaced(model, "should_save_on_this_rank", lambda _: True))
        if is_plain_model and model._hf_peft_config_loaded:  # it looks meta tensors up, by names that the model lacks
            stack.enter_context(_replaced(saver, "remove_tied_weights_from_state_dict", lambda tensors, _: tensors))
        yield


def is_saved_converted(model: nn.Module) -> bool:
    """Whether its files may have other names or shapes than its state dict."""
    if not isinstance(model, PreTrainedModel):
        return False
    declared = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    return bool(declared or getattr(model, "_weight_conversions", None))


def unsaved_keys(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


# Trainer, which alone needs accelerate


def act_alone(args: "transformers.TrainingArguments", rank: int) -> None:
    """Have `accelerate` wrap and gather nothing, whatever it made of the launcher, and let only rank 0 log and write.

    `args` gets a state of its own, since the next `TrainingArguments` resets the one that `accelerate` shares.
    """
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    AcceleratorState._reset_state()
    shared = PartialState()
    vars(shared).update(distributed_type=DistributedType.NO, backend=None, num_processes=1)
    shared.process_index = shared.local_process_index = rank
    args.distributed_state = copy.copy(shared)
    args._n_gpu = min(args.n_gpu, 1)


def set_devices(args: "transformers.TrainingArguments", device: torch.device, data_ranks: int) -> None:
    """Set `args.device` and `args.world_size`."""
    from accelerate.state import AcceleratorState, PartialState

    args._setup_devices = args.distributed_state.device = PartialState().device = device
    args.distributed_state.num_processes = data_ranks
    AcceleratorState()  # which copies the shared state again


class TrainerSteps(abc.ABC):
    """The private steps of `transformers.Trainer` that read or write a checkpoint, in terms of public ones."""

    args: "transformers.TrainingArguments"
    model: nn.Module
    state: "transformers.TrainerState"

    def __init_subclass__(cls) -> None:
        steps = [name for name in vars(TrainerSteps) if name.startswith(("_save", "_load", "_run"))]
        lacking = [name for name in steps if not hasattr(transformers.Trainer, name)]
        if lacking:
            raise ImportError(
                f"The Trainer of transformers {transformers.__version__} has no {lacking[0]}, which hp.hf.Trainer "
                f"replaces. Run {install_command('hf')} for a release that is supported."
            )

    @property
    @abc.abstractmethod
    def has_resumed_data(self) -> bool:
        """Whether the training loader has loaded its place, and so skips nothing by reading."""

    @abc.abstractmethod
    def load_weights(self, folder: str) -> bool:
        """Returns False to leave it to `transformers`."""

    @abc.abstractmethod
    def save_progress(self, folder: str) -> None: ...

    @abc.abstractmethod
    def load_progress(self, folder: str, load_whole: Callable[[str], None]) -> None:
        """`load_whole` reads the optimizer and the schedule as the plain `Trainer` wrote them."""

    @property
    def _native(self) -> Any:
        return super()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.load_weights(resume_from_checkpoint):
            self._native._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self.load_weights(self.state.best_model_checkpoint):
            self._native._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.save_progress(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.load_progress(checkpoint, self._native._load_optimizer_and_scheduler)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            with self._with_one_random_state():
                self._native._save_rng_state(output_dir)

    def _run_epoch(self, **given: Any) -> None:
        """A loader that resumes from its own state draws just what it would have, so the generators come first."""
        if self.has_resumed_data and given["epoch"] == given["epochs_trained"]:
            with self._with_one_random_state():
                self._native._load_rng_state(given["resume_from_checkpoint"])
        self._native._run_epoch(**given)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self.has_resumed_data:
            with self._with_one_random_state():
                self._native._load_rng_state(checkpoint)

    @contextlib.contextmanager
    def _with_one_random_state(self) -> Iterator[None]:
        """All ranks draw alike, so they share the file of one device, on any mesh."""
        state = self.args.distributed_state
        ranks, state.num_processes = state.num_processes, 1
        try:
            yield
        finally:
            state.num_processes = ranks


def resume_loaders_by(kind: type, resume: Callable[[Any, int], Any]) -> None:
    """Have `Trainer` skip the first batches of a loader of this `kind` by `resume`. Early releases have no hook."""
    module = sys.modules[transformers.Trainer.__module__]
    module.skip_first_batches = functools.singledispatch(module.skip_first_batches)  # type: ignore[attr-defined]
    module.skip_first_batches.register(kind, resume)
