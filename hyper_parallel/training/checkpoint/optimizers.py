"""Finds the parameter behind each entry of a PyTorch optimizer's state, which knows it by a number or a name."""

import math
from collections.abc import Hashable, Mapping

from hyper_parallel.tensor import Operand
from hyper_parallel.training.checkpoint.errors import CheckpointError, listed
from hyper_parallel.training.checkpoint.state import State, entry_of, walk
from hyper_parallel.training.checkpoint.stored import Saved, Stored


def is_optimizer_state(node: State) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("state"), Mapping) and "param_groups" in node


def owned_parameters(optimizer: State, state_dict: Mapping[str, State]) -> dict[Hashable, Operand]:
    """Each number's parameter, as the optimizer itself has it."""
    return {
        number: parameter
        for numbered, group in zip(state_dict["param_groups"], optimizer.param_groups)
        for number, parameter in zip(numbered["params"], group["params"])
    }


def parameter_names(owner: State) -> dict[int, str]:
    """The names of a PyTorch model's parameters, by their ids. Anything else has none."""
    return {id(parameter): name for name, parameter in getattr(owner, "named_parameters", tuple)()}


def _names(state_dict: Mapping[str, State]) -> dict[Hashable, str]:
    """The name of each parameter that has one. ``torch.distributed.checkpoint`` puts names in place of the numbers."""
    return {
        number: name
        for group in state_dict["param_groups"]
        for number, name in zip(group["params"], group.get("param_names", group["params"]))
        if isinstance(name, str)
    }


def saved_keys(state_dict: Mapping[str, State], saved: Saved, known: Mapping[Hashable, str]) -> dict[Hashable, str]:
    """The key of each number's saved state: its name if the keys are the parameters' names, and else that in its place.

    `known` has the names that the model gives the parameters.
    """
    numbers, keys = (
        [each for group in node["param_groups"] for each in group["params"]] for node in (state_dict, saved)
    )
    names = {**_names(state_dict), **known}
    saved_names = set(keys)
    by_name = {number: names[number] for number in numbers if number in names}
    strangers = [name for name in by_name.values() if name not in saved_names]
    if len(by_name) < len(numbers) or len(strangers) == len(numbers):
        return dict(zip(numbers, map(str, keys)))
    if strangers:
        raise CheckpointError(
            f"The optimizer has the parameters {listed(strangers)}, which the saved one had not. "
            "Build it from the same parameters."
        )
    return by_name


def matched_parameters(
    state_dict: Mapping[str, State], saved: Saved, keys: Mapping[Hashable, str], model: Mapping[str, Operand]
) -> dict[Hashable, Operand]:
    """Each number's parameter among the tensors of `model`: by name if either optimizer has names, and otherwise the
    next unclaimed one of the right shape. A wrong match costs communication in each step, but changes no value.
    """
    fitting: dict[tuple[tuple[int, ...] | None, str | None], list[str]] = {}  # by shape and ending, the best one last
    for name in reversed(list(model)):
        fitting.setdefault((entry_of(model[name]).shape, None), []).append(name)
    for name in sorted(model, key=len)[::-1]:
        parts = name.split(".")
        for start in range(len(parts)):
            fitting.setdefault((entry_of(model[name]).shape, ".".join(parts[start:])), []).append(name)
    shapes = {str(key): state_shape(entry) for key, entry in saved["state"].items()}
    found, unclaimed, names = {}, dict(model), _names(state_dict)
    saved_names = {str(key): name for key, name in _names(saved).items()}
    for number, key in keys.items():
        for ending in (names.get(number, saved_names.get(key)), None):
            candidates = fitting.get((shapes.get(key), ending), [])
            while candidates and number not in found:
                if (name := candidates.pop()) in unclaimed:
                    found[number] = unclaimed.pop(name)
    return found


def state_shape(entry: Saved) -> tuple[int, ...] | None:
    """The shape of the largest tensor in one parameter's saved state."""
    shapes = [node.entry.shape for _, node in walk(entry) if isinstance(node, Stored)]
    return max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=None)
