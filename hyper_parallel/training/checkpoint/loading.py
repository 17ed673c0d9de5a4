"""`hp.load`. All ranks check everything that they will read, and only then does any tensor change."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from hyper_parallel.base.garbage import collecting_new_garbage
from hyper_parallel.base.tree import Json, JsonObject
from hyper_parallel.training.checkpoint.boxes import Box, box_from_json
from hyper_parallel.training.checkpoint.errors import CheckpointError, together
from hyper_parallel.training.checkpoint.matching import Allowed, Match
from hyper_parallel.training.checkpoint.sources import is_model_folder, open_for, open_source
from hyper_parallel.training.checkpoint.state import State, agreed_ties, check_top, is_stateful, local_ties
from hyper_parallel.training.checkpoint.targets import Target
from hyper_parallel.training.checkpoint.writing import finish_saves

_CONVERSIONS = (
    "If transformers renames or fuses this model's weights on loading, pass its model in place of a state_dict(), or "
    "use hp.hf.from_pretrained."
)


@collecting_new_garbage()
def load(
    state_dict: State,
    folder: str | os.PathLike[str],
    *,
    allow_unread: Allowed = False,
    allow_missing: Allowed = False,
    rename: Callable[[str], str] | None = None,
) -> State:
    """Fill nested state from a checkpoint, and return it.

    `folder` may also be one of ``torch.distributed.checkpoint``, a Hugging Face model's, a safetensors file or a
    MindSpore ``.ckpt``. The first holds pickles, so load only one that you trust.

    Tensors are overwritten in place and keep their layouts; each rank reads only its own slices. Other values are
    replaced. None, an empty dict and the state of a fresh optimizer take whatever was saved there. All ranks of the job
    call this together, and if any raises a `CheckpointError`, all do, with nothing changed.

    Args:
        allow_unread: True, or glob patterns of saved names, for what the state need have no place for.
        allow_missing: True, or glob patterns of the state's names, for what may stay as it is.
        rename: gives the state's name for a saved name. Names are nested keys joined by dots.
    """
    finish_saves(of=Path(folder))
    loading, op = _Load(state_dict, Path(folder)), f"hp.load of {folder}"
    ties = agreed_ties(together(op, lambda: loading.open(rename)))
    sums = together(op, lambda: loading.inspect(ties, allow_missing, allow_unread))
    together(op, lambda: loading.verify(sums))
    together(op, loading.fill)  # no rank returns, and perhaps saves over these files, while another still reads
    return loading.build()


class _Load:
    """One process's part in a load."""

    def __init__(self, state: State, folder: Path) -> None:
        self._state, self._folder = state, folder

    def open(self, rename: Callable[[str], str] | None) -> Json:
        check_top(self._state)
        saved = open_for(self._state, self._folder) if rename is None else open_source(self._folder)
        self._match = Match(self._state, saved, rename)
        return local_ties(self._match.tensors)

    def inspect(self, ties: dict[str, str], allow_missing: Allowed, allow_unread: Allowed) -> JsonObject:
        """Pair the two states, and take the checksums of the boxes that this process needs."""
        try:
            self.build = self._match.pair(ties, allow_missing, allow_unread)
        except CheckpointError as error:
            if is_model_folder(self._folder) and not is_stateful(self._state):
                raise CheckpointError(f"{error} {_CONVERSIONS}") from None
            raise
        self._sums = {
            target.name: {box: target.stored.checksums(box) for box in set(target.boxes())}
            for target in self._match.targets
        }
        return {name: list(sums.items()) for name, sums in self._sums.items()}

    def verify(self, rows: list[JsonObject]) -> None:
        for target in self._match.targets:
            if any(target.name not in row for row in rows):
                raise CheckpointError(f"Only some ranks load {target.name!r}. Pass the same state on all ranks.")
            shared = {box_from_json(box): sums for row in rows for box, sums in row[target.name]}
            _verify(target, {**shared, **self._sums[target.name]})  # so that every replica answers for its own read

    def fill(self) -> None:
        for target in self._match.targets:
            target.fill()


def _verify(target: Target, sums: dict[Box, list[tuple[int, int]]]) -> None:
    totals: Counter[int] = Counter()
    for pairs in sums.values():
        totals.update(dict(pairs))
    for number, total in totals.items():
        target.stored.verify(number, total)
