"""All that `hp.hf` uses of transformers, PEFT and accelerate that is not their public API."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers import PreTrainedModel, conversion_mapping, core_model_loading, modeling_utils
from transformers.utils import logging


def set_experts_implementation(experts: nn.Module, name: str) -> None:
    """For this layer alone, since other models may share its configuration."""
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = name


def gate_of(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """The function from both halves of an expert's first product to its inner features."""
    return experts._apply_gate


def post_expert_norm(experts: nn.Module, results: Tensor, chosen: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(results, chosen)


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
