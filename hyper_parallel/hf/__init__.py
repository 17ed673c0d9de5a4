"""`transformers`, PEFT and `Trainer` on a mesh. This needs the `hf` extra."""

import importlib
from typing import Any

from hyper_parallel.hf.loading import from_pretrained
from hyper_parallel.hf.plans import plan

__all__ = ["from_pretrained", "plan"]


def __getattr__(name: str) -> Any:
    """`Trainer` is public too. It takes seconds to import, so it loads on first use."""
    if name == "Trainer":
        return importlib.import_module("hyper_parallel.hf.trainer").Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
