"""For `hp.load`: the tensors of a model's folder, under the names and in the shapes that the model has them in."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedModel

from hyper_parallel.frameworks.torch import FRAMEWORK
from hyper_parallel.hf import private
from hyper_parallel.hf.lazy import Lazy
from hyper_parallel.hf.weights import indices_of, open_weights
from hyper_parallel.training.checkpoint.boxes import Box
from hyper_parallel.training.checkpoint.errors import CheckpointError, listed
from hyper_parallel.training.checkpoint.state import entry_of
from hyper_parallel.training.checkpoint.stored import Saved, Stored
from hyper_parallel.training.checkpoint.tensor_file import TensorFile


@dataclass(frozen=True, eq=False)
class _Converted(Stored):
    lazy: Lazy

    def read(self, box: Box) -> np.ndarray:
        return FRAMEWORK.to_numpy(self.lazy.read(indices_of(box)))


def converted(model: PreTrainedModel, saved: Mapping[Hashable, Stored]) -> dict[Hashable, Saved]:
    """Names that `model` has no place for are kept, so that the load can complain of them."""
    weights = open_weights({chunk.path for stored in saved.values() for chunk in stored.chunks})
    found, unexpected, failed = private.converted_weights(model, {name: weights[name] for name in map(str, saved)})
    if failed:
        raise CheckpointError(
            f"transformers cannot make {listed(failed)} from the stored tensors. See that the folder is complete, and "
            "that its config.json is this model's."
        )
    state: dict[Hashable, Saved] = dict.fromkeys(sorted(unexpected))
    return state | {name: _Converted(name, entry_of(lazy), None, (), TensorFile, lazy) for name, lazy in found.items()}
