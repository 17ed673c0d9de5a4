"""Pairs the user's state with the saved one, name by name, and changes nothing until told to."""

import difflib
import fnmatch
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from hyper_parallel.base import tree
from hyper_parallel.base.checkpoints import Unreadable
from hyper_parallel.base.modules import is_module, modules_of
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.ops.creation.random import FRAMEWORK_NAMES
from hyper_parallel.tensor import Operand
from hyper_parallel.training.checkpoint import optimizers
from hyper_parallel.training.checkpoint.errors import CheckpointError, listed
from hyper_parallel.training.checkpoint.state import CONTAINERS, HeldByMesh, State, children, is_stateful, walk
from hyper_parallel.training.checkpoint.stored import Saved, Stored
from hyper_parallel.training.checkpoint.targets import Existing, New, Target

Allowed = bool | str | Iterable[str]
Build = Callable[[], State]
"""Gives a node's loaded value, once all targets have been filled."""

_PARTS, _MEMBERS = ("state", "param_groups"), ("params", "param_names")  # keys of an optimizer, and of its groups


class Match:
    """After `pair`, `targets` are the tensors to fill."""

    def __init__(self, state: State, saved: Saved, rename: Callable[[str], str] | None) -> None:
        self._state, self._saved = state, _by_name(saved, rename)
        self._unread = {name: None for name, node in walk(saved) if not isinstance(node, CONTAINERS)}
        self._missing: list[str] = []
        self._state_dicts: dict[int, State] = {}  # by the id of their owners, which may make new tensors on each call
        self._parameter_names: dict[int, str] = {}  # by their ids, as the models in the state call them
        self.targets: list[Target] = []
        found = list(self._tensors_in(state, "", False))
        self.tensors = {name: tensor for name, tensor, _ in found}
        self._model = {name: tensor for name, tensor, of_optimizer in found if not of_optimizer}

    def _tensors_in(self, node: State, name: str, of_optimizer: bool) -> Iterator[tuple[str, Operand, bool]]:
        if is_stateful(node):
            self._parameter_names |= optimizers.parameter_names(node)
            node = self._state_dicts.setdefault(id(node), node.state_dict())
        if is_tensor(node):
            yield name, node, of_optimizer
        for _, child_name, child in children(node, name):
            yield from self._tensors_in(child, child_name, of_optimizer or optimizers.is_optimizer_state(node))

    def pair(self, ties: Mapping[str, str], allow_missing: Allowed, allow_unread: Allowed) -> Build:
        """Raise unless the two states fit. `ties` gives the first name of a tensor that has several."""
        self._model = {name: tensor for name, tensor in self._model.items() if name not in ties}
        build = self._paired(self._state, "")
        loaded = {ties.get(name, name) for name in self.tensors.keys() - self._missing}
        missing = _refused([name for name in self._missing if ties.get(name, name) not in loaded], allow_missing)
        unread = _refused(self._unread, allow_unread)
        if missing:
            nearest = difflib.get_close_matches(missing[0], self._unread, 3, 0.4)
            hint = f" It has {listed(nearest)}: pass rename= if that is what you mean." if nearest else ""
            raise CheckpointError(f"It lacks {listed(missing)}.{hint} To leave keys as they are, pass allow_missing=.")
        if unread:
            raise CheckpointError(
                f"The state has no place for {listed(unread)}. Add a place (None will do), or pass allow_unread=True "
                "or a list of patterns."
            )
        return build

    def _paired(self, node: State, name: str, owner: State = None) -> Build:
        if is_stateful(node):
            return self._stateful(node, name)
        saved: Saved = self._saved.get(name, (None, None))[1]
        if optimizers.is_optimizer_state(node) and optimizers.is_optimizer_state(saved):
            return self._optimizer(node, name, saved, owner)
        if _is_random_state(node) and isinstance(saved, Mapping) and saved and set(saved) < set(node):
            # The job that saved it had not imported the other frameworks, and so drew nothing from them.
            builds = {key: self._paired(node[key], child_name) for key, child_name, _ in children(saved, name)}
            return lambda: _updated(node, builds)
        if isinstance(node, CONTAINERS) and not (name in self._saved and _is_replaced(node, saved)):
            builds = {key: self._paired(child, child_name) for key, child_name, child in children(node, name)}
            return lambda: _updated(node, builds)
        if name not in self._saved:
            self._missing.append(name)
            return lambda: node
        if isinstance(node, MutableMapping):
            builds = {key: self._created(child_name) for key, child_name, _ in children(saved, name)}
            return lambda: _updated(node, builds)
        if not is_tensor(node):
            return self._created(name)
        self._mark_read(name)
        self.targets.append(Existing(name, saved, node))
        return lambda: node

    def _stateful(self, owner: State, name: str) -> Build:
        if isinstance(owner, HeldByMesh) and name in self._saved:
            owner.check_state_dict(self._saved[name][1])
        build = self._paired(self._state_dicts[id(owner)], name, owner)

        def loaded() -> State:
            state_dict = build()
            # PyTorch's would copy each tensor onto itself, after looking at every name once for each layer.
            if not (is_module(owner) and modules_of(owner).state_is_live(owner)):
                owner.load_state_dict(state_dict)
            return owner

        return loaded

    def _mark_read(self, name: str) -> None:
        for each, node in walk(self._saved[name][1], self._saved[name][0]):
            if isinstance(node, Unreadable):
                raise CheckpointError(f"{each!r} cannot be read: {node.reason}. Leave it out, with allow_unread=.")
            self._unread.pop(each, None)

    def _created(self, name: str, parameter: Operand | None = None) -> Build:
        """The saved node as it is, with new tensors. Those of a parameter's shape get its layout."""
        self._mark_read(name)
        saved = self._saved[name][1]
        new = [New(each, node, parameter) for each, node in walk(saved, name) if isinstance(node, Stored)]
        self.targets += new
        return lambda: tree.replace_leaves(saved, [each.tensor for each in new], lambda x: isinstance(x, Stored))

    def _optimizer(self, node: State, name: str, saved: Saved, owner: State) -> Build:
        """PyTorch's optimizers make a parameter's state in its first step, so a fresh one has nothing to fill."""
        sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (node, saved)]
        if sizes[0] != sizes[1]:
            raise CheckpointError(
                f"The optimizer {name!r} has groups of {sizes[0]} parameters, but the saved one had {sizes[1]}. "
                "Build it from the same parameters."
            )
        owned = {} if owner is None else optimizers.owned_parameters(owner, node)
        known = {
            number: self._parameter_names[id(each)]
            for number, each in owned.items()
            if id(each) in self._parameter_names
        }
        keys = optimizers.saved_keys(node, saved, known)
        parameters = owned if owner is not None else optimizers.matched_parameters(node, saved, keys, self._model)
        numbers = {key: number for number, key in keys.items()}
        prefix, entries = f"{name}." if name else "", {}
        for key, entry_name, entry in children(saved["state"], f"{prefix}state"):
            number = numbers.get(str(key), key)
            if node["state"].get(number):
                entries[number] = self._paired(node["state"][number], entry_name)
            elif number in parameters or not optimizers.state_shape(entry):
                entries[number] = self._created(entry_name, parameters.get(number))
            else:
                raise CheckpointError(
                    f"{entry_name!r} must be created in the layout of its parameter, but the state has no parameter "
                    f"of shape {optimizers.state_shape(entry)}. Load the model's state in the same call, or pass the "
                    "optimizer itself in place of its state_dict()."
                )
        self._missing += [
            each for number, each, old in children(node["state"], f"{prefix}state") if old and number not in entries
        ]
        builds = {key: self._paired(child, each) for key, each, child in children(node, name) if key not in _PARTS}
        builds["state"] = lambda: _updated(node["state"], entries)
        groups = {
            i: self._group(group, each) for i, each, group in children(node["param_groups"], f"{prefix}param_groups")
        }
        builds["param_groups"] = lambda: _updated(node["param_groups"], groups)
        return lambda: _updated(node, builds)

    def _group(self, group: State, name: str) -> Build:
        """An optimizer's group takes the saved settings, but goes on calling its parameters what it did."""
        for key in _MEMBERS:
            if f"{name}.{key}" in self._saved:
                self._mark_read(f"{name}.{key}")
        builds = {key: self._paired(child, each) for key, each, child in children(group, name) if key not in _MEMBERS}
        return lambda: _updated(group, builds)


def _by_name(saved: Saved, rename: Callable[[str], str] | None) -> dict[str, tuple[str, Saved]]:
    """Each saved node, with its saved name, under the name that it has in the user's state."""
    nodes: dict[str, tuple[str, Saved]] = {}
    for name, node in walk(saved):
        new = rename(name) if rename and name else name
        if new in nodes and not isinstance(node, CONTAINERS) and not isinstance(nodes[new][1], CONTAINERS):
            raise CheckpointError(
                f"rename gives both {nodes[new][0]!r} and {name!r} the name {new!r}. Keep them apart."
            )
        if new not in nodes or not isinstance(node, CONTAINERS):
            nodes[new] = (name, node)
    return nodes


def _is_random_state(node: State) -> bool:
    """Whether `node` is what `hp.get_rng_state` returns."""
    return isinstance(node, dict) and all(
        key in FRAMEWORK_NAMES and isinstance(value, np.ndarray) and value.dtype == np.uint8
        for key, value in node.items()
    )


def _is_replaced(node: State, saved: Saved) -> bool:
    """Whether a container takes the saved one's content, however long: an empty one, or a list of plain values."""
    if isinstance(node, Mapping):
        return not node and isinstance(saved, Mapping)
    return not any(is_tensor(each) or is_stateful(each) for _, each in walk(node))


def _updated(node: State, builds: Mapping[Any, Build]) -> State:
    """`node` with new items, in place if it can be changed."""
    values = {key: build() for key, build in builds.items()}
    if not isinstance(node, (MutableMapping, list)):
        return values if isinstance(node, Mapping) else getattr(node, "_make", type(node))(values.values())
    for key, value in values.items():
        node[key] = value
    return node


def _refused(names: Iterable[str], allowed: Allowed) -> list[str]:
    patterns = ["*"] * allowed if isinstance(allowed, bool) else [allowed] if isinstance(allowed, str) else [*allowed]
    exact = {pattern for pattern in patterns if not set(pattern) & set("*?[")}  # there may be one for each tensor
    globs = [each for pattern in set(patterns) - exact for each in (pattern, f"{pattern}.*")]
    return [
        name
        for name in names
        if exact.isdisjoint(itertools.accumulate(name.split("."), "{}.{}".format))
        and not any(fnmatch.fnmatchcase(name, glob) for glob in globs)
    ]
