"""`transformers`, PEFT and `Trainer` on a mesh. This needs the `hf` extra."""

from hyper_parallel.hf.loading import from_pretrained
from hyper_parallel.hf.plans import plan

__all__ = ["from_pretrained", "plan"]
