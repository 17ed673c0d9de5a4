"""`save_pretrained` and `merge_and_unload` of a sharded model, also in a program that never imports `hp.hf`."""

import functools
import inspect
import itertools
from typing import Any

from torch import nn

from hyper_parallel.base.imports import import_with_extra, when_imported
from hyper_parallel.frameworks.torch.attributes import Attributes
from hyper_parallel.tensor import is_dtensor


def _intercept_saving(owner: type[nn.Module]) -> None:
    native = owner.save_pretrained
    _, *names = inspect.signature(native).parameters

    @functools.wraps(native)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(names, args), **kwargs)
        given = options.get("state_dict")
        tensors = itertools.chain(self.parameters(), self.buffers()) if given is None else given.values()
        if not any(map(is_dtensor, tensors)):  # one rank may be saving alone what all have gathered
            return native(self, *args, **kwargs)
        return import_with_extra("hyper_parallel.hf.saving", "hf").save_pretrained(native, self, **options)

    owner.save_pretrained = save_pretrained


def _intercept_merging(tuner: type[nn.Module]) -> None:
    from unittest import mock  # slow to import, and seldom needed

    native = tuner.merge_and_unload

    @functools.wraps(native)
    def merge_and_unload(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # PEFT compares addresses to learn whether the embeddings are still tied, and a tie is one parameter.
        with mock.patch.object(Attributes, "data_ptr", lambda weight: id(weight)):
            return native(self, *args, **kwargs)

    tuner.merge_and_unload = merge_and_unload


def intercept_pretrained_models() -> None:
    when_imported("peft.tuners.tuners_utils", lambda module: _intercept_merging(module.BaseTuner))
    when_imported("transformers.modeling_utils", lambda module: _intercept_saving(module.PreTrainedModel))
    when_imported("peft.peft_model", lambda module: _intercept_saving(module.PeftModel))
