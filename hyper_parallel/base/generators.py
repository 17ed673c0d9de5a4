"""Reads, sets and seeds the random generators that a data loader may draw from, whichever library they belong to."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base.tree import Json, JsonObject

_DEPTH, _WIDTH = 5, 64  # enough for a list of transforms in a dataset in a subset, and too little to walk the data


class Rng(NamedTuple):
    """One generator. Its state comes back from JSON unchanged."""

    get: Callable[[], Json]
    set: Callable[[Json], object]
    seed: Callable[[int], object]


Rngs = Mapping[str, Rng]


@functools.singledispatch
def rng_of(value: object) -> Rng | None:
    """`value` as an `Rng`, if it is a generator. Frameworks register their own kinds."""
    return None


rng_of.register(random.SystemRandom, lambda _: None)  # it has no state


@rng_of.register(random.Random)
def _of_python(generator: Any) -> Rng:
    def get() -> Json:
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]

    return Rng(get, lambda state: generator.setstate((state[0], tuple(state[1]), state[2])), generator.seed)


@rng_of.register(np.random.RandomState)
def _of_legacy_numpy(generator: Any) -> Rng:
    return Rng(lambda: _listed(generator.get_state(legacy=False)), generator.set_state, generator.seed)


@rng_of.register(np.random.Generator)
def _of_numpy(generator: Any) -> Rng:
    bits = generator.bit_generator
    set_state = functools.partial(setattr, bits, "state")
    return Rng(lambda: _listed(bits.state), set_state, lambda seed: set_state(type(bits)(seed).state))


def _listed(state: Any) -> Json:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


PLAIN_GENERATORS = random.Random, np.random.RandomState, np.random.Generator  # those of no framework
GLOBAL_RNGS: Rngs = {"random": _of_python(random), "numpy": _of_legacy_numpy(np.random)}


def reachable(roots: Mapping[str, object], avoid: object = None) -> dict[str, object]:
    """`roots` and the objects in their attributes, short lists and short dicts, each once and under its dotted name."""
    found, seen, level = {}, {id(avoid)}, dict(roots)
    for _ in range(_DEPTH + 1):
        below: dict[str, object] = {}
        for name, value in level.items():
            if id(value) not in seen:
                seen.add(id(value))
                found[name] = value
                below.update((f"{name}.{key}", item) for key, item in _members(value).items())
        level = below
    return found


def _members(value: object) -> Mapping[Any, object]:
    if isinstance(value, (list, tuple, dict)):
        return {} if len(value) > _WIDTH else value if isinstance(value, dict) else dict(enumerate(value))
    return {} if isinstance(value, (type, ModuleType)) else getattr(value, "__dict__", {})


def rngs_among(objects: Mapping[str, object]) -> dict[str, Rng]:
    return {name: rng for name, value in objects.items() if (rng := rng_of(value))}


def states_of(rngs: Rngs) -> JsonObject:
    return {name: rng.get() for name, rng in rngs.items()}


def set_states(rngs: Rngs, states: JsonObject) -> None:
    for name, state in states.items():
        rngs[name].set(state)


def seed_all(rngs: Rngs, *key: int) -> None:
    """Give each generator a seed of its own that follows from `key`. Hashes of numbers are alike in all processes."""
    for number, rng in enumerate(rngs.values()):
        rng.seed(hash((*key, number)) % 2**32)


@contextlib.contextmanager
def restoring(rngs: Rngs) -> Iterator[None]:
    states = states_of(rngs)
    try:
        yield
    finally:
        set_states(rngs, states)
