"""Saves nested state as safetensors files with a JSON index, and loads it on any mesh, layout or framework."""

from hyper_parallel.training.checkpoint.errors import CheckpointError
from hyper_parallel.training.checkpoint.exporting import export
from hyper_parallel.training.checkpoint.loading import load
from hyper_parallel.training.checkpoint.saving import save
from hyper_parallel.training.checkpoint.writing import PendingSave

__all__ = ["CheckpointError", "PendingSave", "export", "load", "save"]
