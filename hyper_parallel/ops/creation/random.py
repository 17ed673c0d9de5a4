"""Random tensors that are the same on every mesh and in every layout.

Each op draws one key from the framework's own generator, so whatever restores that generator (activation
checkpointing, a loaded state) repeats the op. Each rank then computes its own elements from the key: see `counters`.
"""

import abc
import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hyper_parallel.base import (
    ArgumentError,
    Array,
    DType,
    Framework,
    LayoutError,
    dtype_named,
    framework_named,
    framework_of,
)
from hyper_parallel.base.generators import GLOBAL_RNGS, Rng, Rngs
from hyper_parallel.dispatch import assign, dtype_of, first_shard
from hyper_parallel.launch.settings import checking
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, Layout, Split
from hyper_parallel.ops.creation import splitmix
from hyper_parallel.ops.creation.splitmix import Distribution
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.elementwise.pointwise import Pointwise
from hyper_parallel.tensor import DTensor, Operand, Why, hosted, note_overwrite, share_values, wrap
from hyper_parallel.tensor.stages import in_step, stage_op

FRAMEWORK_NAMES = ("numpy", "torch", "mindspore")
HOST_BLOCK = 2**15  # elements, so that the temporaries stay in the cache
_CHANCE = dtype_named("float32")

Source = Any
"""A user's own generator in the form that its framework passes it, or None for the global one."""


class Generator(abc.ABC):
    """A framework's own generator. Making one registers it."""

    def __init__(self, xp: Framework) -> None:
        self.xp = xp
        self.is_seeded = False  # by `manual_seed` or `set_rng_state`, and so meant to be the same on all ranks
        self.compared: set[DeviceMesh] = set()  # the meshes whose ranks have shown since then that it is
        _generators[xp.name] = self

    @abc.abstractmethod
    def seed(self, seed: int) -> None: ...

    def restart(self, seed: int) -> None:
        """`seed`, for no more than what `get_state` holds."""
        self.seed(seed)

    @abc.abstractmethod
    def key(self, source: Source = None) -> int:
        """Advance the generator, or the user's own `source`, and return a key."""

    @abc.abstractmethod
    def get_state(self) -> np.ndarray:
        """The state as bytes, of a fixed length."""

    @abc.abstractmethod
    def set_state(self, state: np.ndarray) -> None: ...

    def generate(
        self, key: int, shape: Sequence[int], indices: Sequence[np.ndarray], distribution: Distribution, like: Array
    ) -> Array:
        """`splitmix.generate`, by default in NumPy on the host."""
        dtype = self.xp.dtype(like)
        host = np.empty(0, "float32" if dtype.name == "bfloat16" else dtype.name)
        values = self.xp.from_numpy(splitmix.generate(key, shape, indices, distribution, host, np, HOST_BLOCK), like)
        return self.xp.cast(values, dtype) if values.size else self.xp.empty(values.shape, like)

    def rngs(self) -> Rngs:
        """All that plain tensors draw from by default."""

        def set_state(state: str) -> None:
            self.set_state(np.frombuffer(bytearray.fromhex(state), np.uint8))

        return {self.xp.name: Rng(lambda: self.get_state().tobytes().hex(), set_state, self.restart)}

    def mark_seeded(self) -> None:
        self.is_seeded = True
        self.compared.clear()


_generators: dict[str, Generator] = {}
_seed_for_later: dict[str, int] = {}  # for the frameworks that were not yet imported when it was given


def _generator(name: str) -> Generator:
    if name not in _generators:
        framework_named(name)
    generator = _generators[name]
    if name in _seed_for_later:
        generator.seed(_seed_for_later.pop(name))
        generator.mark_seeded()
    return generator


def generator_of(xp: Framework) -> Generator:
    return _generator(xp.name)


def global_rngs(frameworks: Sequence[str] | None = None) -> Rngs:
    """The global generators of Python, of NumPy and of `frameworks`, by default all that are in use."""
    names = dict.fromkeys(("numpy", *(_generators if frameworks is None else frameworks)))
    found = {key: rng for name in names for key, rng in _generator(name).rngs().items()}
    return {"random": GLOBAL_RNGS["random"], **found}


def _imported() -> list[str]:
    return [name for name in FRAMEWORK_NAMES if name in sys.modules]


def manual_seed(seed: int) -> None:
    """Seed the generators of NumPy, PyTorch and MindSpore. Give every rank the same seed.

    Random ops on distributed tensors then give the same global tensors on every mesh and in every layout.
    """
    if not hasattr(seed, "__index__"):
        raise TypeError(f"A seed is a whole number, such as 42, but got {seed!r}.")
    if not 0 <= seed < 2**63:
        raise ValueError(f"A seed must be in [0, 2**63), but got {seed}.")
    _seed_for_later.update(dict.fromkeys(FRAMEWORK_NAMES, operator.index(seed)))
    for name in _imported():
        _generator(name)


def get_rng_state() -> dict[str, np.ndarray]:
    """The generator of each imported framework as an array of bytes, which `hp.save` can store."""
    return {name: _generator(name).get_state() for name in _imported()}


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore what `get_rng_state` returned. Random ops then go on as they did from there, on any mesh."""
    if not isinstance(state, Mapping) or not set(state) <= set(FRAMEWORK_NAMES):
        found = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"A random state has keys among {FRAMEWORK_NAMES}, but got {found}. Use hp.get_rng_state().")
    arrays = {name: np.array(value) for name, value in state.items()}
    for name, array in arrays.items():
        wanted = _generator(name).get_state()
        if (array.dtype, array.shape) != (wanted.dtype, wanted.shape):
            raise ValueError(
                f"The random state of {name} is {wanted.dtype}{list(wanted.shape)}, but got "
                f"{array.dtype}{list(array.shape)}. Pass what hp.get_rng_state() returned."
            )
    for name, array in arrays.items():
        _generator(name).set_state(array)
        _generator(name).mark_seeded()


def next_key(xp: Framework, mesh: DeviceMesh, source: Source = None) -> int:
    """One key for all ranks. Unseeded processes take that of the first, and seeded ones compare theirs once."""
    generator, mesh = generator_of(xp), in_step(mesh)
    if (op := stage_op.get()) is not None and op.is_rehearsal:
        op.effects.append(functools.partial(generator.key, source))
        return 0
    key, is_seeded = generator.key(source), generator.is_seeded and source is None
    if current_transport().rank not in mesh or (is_seeded and mesh in generator.compared and not checking()):
        return key
    keys: list[int] = share_values(tuple(sorted(mesh.rank_list)), key, Why("random", "ranks agree on a key"))
    if is_seeded and len(set(keys)) > 1:
        raise LayoutError(
            f"The {generator.xp.name} generators of the ranks of {mesh} differ, so their replicas would too. Give "
            "hp.manual_seed the same seed on every rank, and use a generator of your own for what only some ranks draw."
        )
    if is_seeded:
        generator.compared.add(mesh)
    return keys[0]


def draw(distribution: Distribution, layout: Layout, like: Array, source: Source = None) -> DTensor:
    """A random tensor in the settled `layout`, with the type and device of the plain tensor `like`."""
    xp = framework_of(like)
    generator, key = generator_of(xp), next_key(xp, layout.mesh, source)
    made: dict[tuple[int, ...], Array] = {}
    shards = []
    for rank in hosted(layout.mesh):
        parts = tuple(layout.part(dim, rank) for dim in range(layout.ndim))
        if parts in made:
            shards.append(xp.clone(made[parts]))
        else:
            indices = [split.indices(part) for split, part in zip(layout.splits, parts)]
            shards.append(made.setdefault(parts, generator.generate(key, layout.sizes, indices, distribution, like)))
    return wrap(xp, shards or [xp.empty((0,), like)], layout)


def draw_like(distribution: Distribution, x: Operand, source: Source = None, dtype: DType | None = None) -> Operand:
    """A random tensor that lies as `x` does. For a plain `x` it is plain, with the same values."""
    shard = first_shard(x)
    xp = framework_of(shard)
    like = shard if dtype is None else xp.cast(xp.full((1,), 0, shard), dtype)
    if isinstance(x, DTensor):
        return draw(distribution, x.layout.with_pending(()), like, source)
    generator = generator_of(xp)
    return generator.generate(generator.key(source), x.shape, list(map(np.arange, x.shape)), distribution, like)


def redraw(distribution: Distribution, x: DTensor, name: str, source: Source = None) -> Operand:
    """Overwrite `x` with random numbers."""
    note_overwrite(x)
    return assign(x, draw_like(distribution, x, source), name)


class Dropout(Pointwise):
    """Multiplies by a mask that depends only on global positions. A pending sum passes through."""


dropped = Dropout("dropout", linear_in=(0,))
"""``dropped(x, noise)``, for the noise of `dropout_noise`."""


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def noise_of(p: float, dtype: DType) -> Distribution:
    """Zero with probability `p`, and otherwise the scale."""
    if not 0 <= p <= 1 or dtype.kind != "f":
        raise ArgumentError(f"dropout needs floats and a probability in [0, 1], but got {dtype} and {p}.")
    keeps, scale, work = splitmix.bernoulli(1 - p), dropout_scale(p), "float64" if dtype.itemsize > 4 else "float32"
    return lambda words, math: math.asarray(keeps(words, math), dtype=getattr(math, work)) * scale


def dropout_noise(x: Operand, p: float, source: Source = None, dims: int | None = None) -> Operand:
    """What dropout multiplies `x` by. With `dims`, whole slices of the first so many dims are dropped together."""
    noise = noise_of(p, dtype_of(x))
    if dims is None:
        return draw_like(noise, x, source)
    splits = [split if dim < dims else Split.whole(1) for dim, split in enumerate(x.layout.splits)]
    return draw(noise, Layout.of(x.device_mesh, splits), x.shards[0], source)


def dropout(x: Operand, p: float) -> Operand:
    """Zero each element with probability `p`, and scale the others up. Nothing moves."""
    return x if p == 0 else dropped(x, dropout_noise(x, p))


def bernoulli(x: Operand, p: Any, source: Source = None) -> Operand:
    """Zeros and ones in the layout and type of `x`, for a probability that is a number or a tensor."""
    if not hasattr(p, "ndim") or isinstance(p, np.generic):
        if not 0 <= p <= 1:
            raise ArgumentError(f"bernoulli needs a probability in [0, 1], but got {p}.")
        return draw_like(splitmix.bernoulli(p), x, source)
    chance = pointwise.cast(pointwise.detach(p), _CHANCE)
    drawn = pointwise.lt(draw_like(splitmix.uniform(0, 1, _CHANCE), x, source, _CHANCE), chance)
    return pointwise.cast(drawn, x.spec.dtype)
