"""`hp.save`. New files get new names, and replacing the index commits them, so the old checkpoint stays whole."""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, overload

import numpy as np

from hyper_parallel.base.garbage import collecting_new_garbage
from hyper_parallel.base.tree import Json, JsonObject
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor import DTensor, Operand, Why, hosted, settled
from hyper_parallel.tensor.backlog import read_backlog
from hyper_parallel.training.checkpoint import state as states
from hyper_parallel.training.checkpoint.boxes import Box, box_from_json, box_size
from hyper_parallel.training.checkpoint.errors import CheckpointError, together
from hyper_parallel.training.checkpoint.folder import LOCK, LockedFolder
from hyper_parallel.training.checkpoint.index import encoded_value
from hyper_parallel.training.checkpoint.state import State
from hyper_parallel.training.checkpoint.tensor_file import Entry, host_dtype, is_storable
from hyper_parallel.training.checkpoint.writing import PendingSave, SavePlan, finish_saves
from hyper_parallel.transport.checking import by_rank, differing_keys

_OP = "hp.save"


@overload
def save(state_dict: State, folder: str | os.PathLike[str], *, wait: Literal[True] = True) -> None: ...
@overload
def save(state_dict: State, folder: str | os.PathLike[str], *, wait: Literal[False]) -> PendingSave: ...
@overload
def save(state_dict: State, folder: str | os.PathLike[str], *, wait: bool) -> PendingSave | None: ...
@collecting_new_garbage()
def save(state_dict: State, folder: str | os.PathLike[str], *, wait: bool = True) -> PendingSave | None:
    """Write nested state to `folder`, replacing the checkpoint there only once the new one is complete.

    The state is a dict of tensors, numbers, strings, objects with a ``state_dict`` method, and dicts, lists and tuples
    of these. All ranks of the job call this together, and must see the same folder.

    Args:
        wait: if False, return a `PendingSave` once the state is copied to the host, and write in the background. An
            error is then raised by its ``wait()``, the next save or a load of the folder, or else fails the exit.
    """
    finish_saves()
    read_backlog()
    saving = _Save(state_dict, Path(folder).absolute(), wait)
    try:
        plan = saving.plan(together(_OP, saving.offer))
        if wait:
            PendingSave(plan, saving.locked, saving.values, background=False).wait()
            return None
        copies: dict[tuple[int, str], np.ndarray] = {}
        together(_OP, lambda: copies.update(saving.copies(plan)))
        is_exiting = not threading.main_thread().is_alive()  # an exit handler is saving, and no thread may outlast it
        pending = PendingSave(plan, saving.locked, lambda *key: copies.pop(key), background=not is_exiting)
        if is_exiting:
            pending.wait()
        return pending
    except BaseException:
        if saving.locked is not None:
            saving.locked.unlock()
        raise


class _Save:
    """One process's part in planning a save."""

    def __init__(self, state: State, folder: Path, wait: bool) -> None:
        self._state, self._folder = state, folder
        self._tensors: dict[str, Operand] = {}
        self._summaries = {"hp.save(wait=)": str(bool(wait))}  # of everything that must be the same on all ranks
        self._positions: dict[str, JsonObject] = {}  # the encoded state of each `HeldByMesh`, once it is known
        self.locked: LockedFolder | None = None

    def offer(self) -> JsonObject:
        """What this process has."""
        states.check_top(self._state)
        self._rank = current_transport().rank
        self._nodes: dict[str, dict[str, str]] = {}
        self._tree = self._encoded(self._state, "")
        held = {name: [part[:2] for part in states.parts_of(tensor)] for name, tensor in self._tensors.items()}
        ties = states.local_ties(self._tensors)
        if not self._rank:
            self.locked = LockedFolder(self._folder)
        offer = {"summaries": self._summaries, "held": held, "ties": ties, "positions": self._positions}
        return {**offer, "number": self.locked and self.locked.number}

    def _encoded(self, node: State, name: str) -> Json:
        if isinstance(node, states.HeldByMesh):
            self._summaries[name] = type(node).__name__
            summaries, self._summaries = self._summaries, {}
            self._positions[name] = self._encoded(node.state_dict(), name) if node.is_first_rank else {}
            self._summaries = summaries
            return self._positions[name]
        node = node.state_dict() if states.is_stateful(node) else node
        if isinstance(node, states.CONTAINERS):
            items = [(key, self._encoded(child, child_name)) for key, child_name, child in states.children(node, name)]
            if isinstance(node, Mapping):
                return {"dict": [[encoded_value(key, f"a key of {name}"), item] for key, item in items]}
            return {"list" if isinstance(node, list) else "tuple": [item for _, item in items]}
        if name in self._summaries or name == "__metadata__":
            raise CheckpointError(f"The name {name!r} is taken: nested keys are joined by dots. Rename one of them.")
        if not is_tensor(node):
            value = encoded_value(node, name)
            self._summaries[name] = repr(value)
            return value
        self._tensors[name], self._summaries[name] = node, _summary(name, node)
        return self._nodes.setdefault(name, {"tensor": name})

    def plan(self, offers: list[JsonObject]) -> SavePlan:
        """Give each distinct box to the least loaded of its holders. All processes reach the same answer."""
        _check_same([offer["summaries"] for offer in offers])
        for name, position in self._positions.items():
            position.update(next(filter(None, (offer["positions"][name] for offer in offers))))
        for name, first in states.agreed_ties([offer["ties"] for offer in offers]).items():
            self._nodes[name]["tensor"] = first
            del self._tensors[name]
        listed: JsonObject = {}
        duties: dict[int, dict[str, tuple[Entry, Box]]] = {}
        load: Counter[int] = Counter()
        for name, tensor in self._tensors.items():
            entry = states.entry_of(tensor)
            listed[name] = {"dtype": entry.dtype.name, "shape": entry.shape, "framework": states.xp_of(tensor).name}
            holders: dict[Box, list[int]] = {}
            for offer in offers:
                for rank, box in offer["held"][name]:
                    holders.setdefault(box_from_json(box), []).append(rank)
            for box, ranks in holders.items():
                writer = min(ranks, key=load.__getitem__)
                load[writer] += box_size(box) * entry.dtype.itemsize
                duties.setdefault(writer, {})[name] = entry, box
            if isinstance(tensor, DTensor):
                self._tensors[name] = settled(tensor, Why(_OP, f"{name} has a reduction pending", asked=True))
        return SavePlan(self._folder, offers[0]["number"], self._tree, listed, duties)

    def values(self, rank: int, name: str) -> np.ndarray:
        """A hosted rank's shard on the host, in the tensor's own memory if that lies there."""
        tensor, xp = self._tensors[name], states.xp_of(self._tensors[name])
        shard = tensor.shards[hosted(tensor.layout.mesh).index(rank)] if isinstance(tensor, DTensor) else tensor
        return np.asarray(xp.to_numpy(shard), host_dtype(states.entry_of(tensor).dtype))

    def copies(self, plan: SavePlan) -> dict[tuple[int, str], np.ndarray]:
        """All that this process is to write, in memory that no framework knows of."""
        if not self._folder.is_dir() or LOCK not in os.listdir(self._folder):
            raise CheckpointError(
                f"{self._folder} is not the folder that rank 0 sees. "
                "Give all ranks the same folder, on a file system that they share."
            )
        ranks = [rank for rank in plan.duties if self._rank in (None, rank)]
        return {(rank, name): self.values(rank, name).copy() for rank in ranks for name in plan.duties[rank]}


def _summary(name: str, tensor: Operand) -> str:
    entry = states.entry_of(tensor)
    if not is_storable(entry.dtype) or (entry.dtype.name.startswith("float4") and not entry.shape):
        raise CheckpointError(f"{name!r} is {entry}, which safetensors lacks. Cast it first.")
    states.check_has_storage(name, tensor)
    if isinstance(tensor, DTensor):
        return repr(tensor.spec)
    xp = states.xp_of(tensor)
    adopted = xp.adopt(tensor)  # gives a MindSpore parameter its deferred values
    return f"{entry} with checksum {xp.checksum(adopted):08x}" if current_transport().rank is not None else str(entry)


def _check_same(rows: list[dict[str, str]]) -> None:
    differing = differing_keys(rows)
    if differing:
        held = by_rank((rank, row.get(differing[0], "missing")) for rank, row in enumerate(rows))
        raise CheckpointError(
            f"{_OP} failed: {differing[0]!r} differs between ranks, and only one value can be kept:\n{held}\n"
            "Save the same state on all ranks. To keep a value for each rank, make a DTensor of them."
        )
