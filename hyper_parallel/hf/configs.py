"""Makes the configuration of a causal language model from a config.json, or names the field that is wrong."""

import contextlib
import copy
import difflib
import inspect
import json
import textwrap
import warnings
from collections.abc import Iterator

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hyper_parallel.base.tree import Json, JsonObject
from hyper_parallel.hf import private

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def model_config(settings: JsonObject) -> PreTrainedConfig:
    """The configuration for the contents of a config.json, from which its model can be built."""
    kind, settings = settings.get("model_type"), private.with_special_floats(settings)
    if not isinstance(kind, str) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        near = difflib.get_close_matches(str(kind).lower(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 1, cutoff=0.8)
        raise ValueError(
            f"The model_type is {kind!r}, which is no causal language model of transformers "
            f"{transformers.__version__}. Use {f'{near[0]!r}, or ' if near else ''}hp.dry_run for other models."
        )
    with _only_errors():
        _check_sizes(kind, settings)
        if (error := _refusal(kind, settings)) is not None:
            raise ValueError(_blame(kind, settings, error)) from error
    config = _configured(kind, settings)
    text = config.get_text_config().to_dict()
    heads, key_heads = text.get("num_attention_heads"), text.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(key_heads, int) and (key_heads < 1 or heads % key_heads):
        raise ValueError(f"num_key_value_heads must divide the {heads} attention heads, but it is {key_heads}.")
    return config


def _check_sizes(kind: str, settings: JsonObject) -> None:
    """The default of one of these would silently describe another model."""
    config_class = CONFIG_MAPPING[kind]
    fields = inspect.signature(config_class).parameters
    for common in _SIZES:
        name = config_class.attribute_map.get(common, common)
        if name not in fields or type(fields[name].default) is not int:
            continue
        value = settings.get(name, settings.get(common))
        if value is None and _is_set_otherwise(kind, settings, name, fields[name].default):
            continue
        if not isinstance(value, list) and (type(value) is not int or value < 1):
            found = repr(value) if name in settings or common in settings else "missing"
            raise ValueError(f"A {kind} configuration needs a positive whole number as {name}, but it is {found}.")


def _is_set_otherwise(kind: str, settings: JsonObject, name: str, default: int) -> bool:
    """Whether the class works the size out from other fields, such as one of an older name."""
    try:
        return getattr(_configured(kind, settings), name) not in (default, None)
    except Exception:  # which is reported later
        return True


def _configured(kind: str, settings: JsonObject) -> PreTrainedConfig:
    return CONFIG_MAPPING[kind](**copy.deepcopy({name: x for name, x in settings.items() if name != "model_type"}))


def _refusal(kind: str, settings: JsonObject) -> Exception | None:
    try:
        with torch.device("meta"):
            AutoModelForCausalLM.from_config(_configured(kind, settings))
    except Exception as error:  # validators raise types of their own, and constructors whatever a value leads to
        return error
    return None


def _blame(kind: str, settings: JsonObject, error: Exception) -> str:
    """The error seldom names a field. Those at fault are the ones without which it is gone, or else is another."""
    trials = {field: _refusal(kind, others) for field, others in _without_each(settings)}
    at_fault = [field for field, other in trials.items() if other is None]
    at_fault = at_fault or [field for field, other in trials.items() if repr(other) != repr(error)]
    innermost = [(path, value) for path, value in at_fault if not any(x.startswith(f"{path}.") for x, _ in at_fault)]
    fields = " with ".join(f'"{path}": {value}' for path, value in innermost) or "this configuration"
    reason = " ".join(str(error).split()).rstrip(".")
    return f"transformers refuses {fields} for a {kind} model ({type(error).__name__}: {reason}). Correct the file."


def _without_each(settings: JsonObject) -> Iterator[tuple[tuple[str, str], JsonObject]]:
    """Each field's dotted path and its value in JSON, with all the other settings."""
    for name, value in settings.items():
        if name != "model_type":
            yield (name, _shown(value)), {other: x for other, x in settings.items() if other != name}
        if isinstance(value, dict):
            for (path, shown), rest in _without_each(value):
                yield (f"{name}.{path}", shown), {**settings, name: rest}


def _shown(value: Json) -> str:
    return textwrap.shorten(json.dumps(value), 80, placeholder=" ...")


@contextlib.contextmanager
def _only_errors() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
