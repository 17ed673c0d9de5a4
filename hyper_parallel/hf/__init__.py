"""`transformers`, PEFT and `Trainer` on a mesh. This needs the `hf` extra."""

from typing import Any

from hyper_parallel.base.imports import import_with_extra
from hyper_parallel.hf.loading import from_pretrained
from hyper_parallel.hf.plans import plan

__all__ = ["from_pretrained", "plan"]


def __getattr__(name: str) -> Any:
    """`Trainer` is public too. It takes seconds to import, so it loads on first use."""
    if name == "Trainer":
        return import_with_extra("hyper_parallel.hf.trainer", "hf").Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
