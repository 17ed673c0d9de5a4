"""Overwriting, factories and random numbers in MindSpore. On CPU few of these have kernels of their own."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from hyper_parallel.base import dtype_named
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.mindspore import hollow, host, private
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.primitives import NATIVE_DTYPES
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.creation import copies, random, splitmix
from hyper_parallel.ops.creation.splitmix import Distribution
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.rules import Ints
from hyper_parallel.ops.shaping import views
from hyper_parallel.tensor import DTensor

NativeType: TypeAlias = ms.Type | int | None
"""An element type as primitives give it: the type, or its number."""

_NUMBERED = {
    30: "bool",
    **{32 + i: f"int{8 << i}" for i in range(4)},
    **{37 + i: f"uint{8 << i}" for i in range(4)},
    **{42 + i: f"float{16 << i}" for i in range(3)},
    45: "bfloat16",
    51: "complex64",
    52: "complex128",
}


def _overwrite(x: Tensor, value: Tensor | float) -> Result:
    """On CPU a constant is written behind autograd's back, which must still refuse the old values if it saved them."""
    result = copies.fill_with(x, value)
    for shard in (x.shards if isinstance(x, DTensor) else [x]) if private.is_recording() else ():
        is_written = shard.size and FRAMEWORK.has_values(shard) and host.on_host(shard) and host.fills_storage(shard)
        if is_written and not private.is_tracked(shard):
            shard.copy_(shard)
    return result


ADAPTERS.local(copies.copy_)(FRAMEWORK.assign)
ADAPTERS.forward(_overwrite, "x, src, non_blocking=False -> x, src", "InplaceCopy")
ADAPTERS.forward(_overwrite, "x, value=0", "InplaceFillScalar", "InplaceFillTensor", "InplaceZero")
ADAPTERS.forward(copies.full_like, "input, fill_value, dtype=None", "FullLike")


def retyped(x: Tensor, dtype: NativeType) -> Tensor:
    """A plain tensor on the device of `x`."""
    if isinstance(dtype, int):
        dtype = NATIVE_DTYPES[dtype_named(_NUMBERED[dtype])]
    return x if dtype is None else ops.cast(FRAMEWORK.full((1,), 0, x), dtype)


@ADAPTERS.local(copies.fill_)
def _fill(x: Tensor, value: Tensor | float) -> None:
    FRAMEWORK.assign(x, _full_like(x, value))


@ADAPTERS.local(copies.full_like)
def _full_like(x: Tensor, value: Tensor | float, dtype: NativeType = None) -> Tensor:
    return _new_full(x, x.shape, value, dtype)


@ADAPTERS.local(copies.new_full)
def _new_full(x: Tensor, shape: tuple[int, ...], value: Tensor | float, dtype: NativeType = None) -> Tensor:
    return FRAMEWORK.full(shape, value, retyped(x, dtype))


@ADAPTERS.serve("NewFull")
def _adapt_new_full(_: Function, x: Tensor, size: Any, fill_value: Tensor | float, dtype: NativeType = None) -> Result:
    return copies.new_full(x, (size,) if isinstance(size, int) else tuple(size), fill_value, dtype)


def _like(value: int) -> Adapter:
    def adapter(
        _: Function, input: Tensor, dtype: NativeType = None, device: str | None = None, pin_memory: bool = False
    ) -> Result:
        return copies.full_like(input, value, dtype) if device in (None, input.device) else NotImplemented

    return adapter


def _new(value: int) -> Adapter:
    def adapter(func: Function, x: Tensor, size: Ints, dtype: NativeType = None, device: str | None = None) -> Result:
        return _adapt_new_full(func, x, size, value, dtype) if device in (None, x.device) else NotImplemented

    return adapter


ADAPTERS.serve("ZerosLike", "ZerosLikeExt", "EmptyLike")(_like(0))
ADAPTERS.serve("OnesLike", "OnesLikeExt")(_like(1))
ADAPTERS.serve("NewZeros", "NewEmpty")(_new(0))
ADAPTERS.serve("NewOnes")(_new(1))


class MindSporeGenerator(random.Generator):
    """The state is a seed and an offset. Newer primitives advance it themselves, and get both as arguments.

    Numbers are computed on the host, since the integer kernels differ between devices.
    """

    def seed(self, seed: int) -> None:
        ms.manual_seed(seed)
        ms.set_seed(seed % 2**31)  # for the older ops, and for the initialisers of plain parameters

    def restart(self, seed: int) -> None:
        ms.manual_seed(seed)

    def key(self, source: tuple[Tensor, Tensor] | None = None) -> int:
        if source is not None:
            return splitmix.key_from(*map(int, source))
        state = self.get_state().view(np.int64)
        self.set_state((state + np.array([0, 4])).view(np.uint8))
        return splitmix.key_from(*state.tolist())

    def get_state(self) -> np.ndarray:
        return np.array(ms.get_rng_state().asnumpy())

    def set_state(self, state: np.ndarray) -> None:
        ms.set_rng_state(Tensor(state))

    def generate(
        self, key: int, shape: Sequence[int], indices: Sequence[np.ndarray], distribution: Distribution, like: Tensor
    ) -> Tensor:
        if hollow.running:
            return self.xp.empty([len(each) for each in indices], like)
        return super().generate(key, shape, indices, distribution, like)


MindSporeGenerator(FRAMEWORK)
ADAPTERS.local(random.dropped)(ms.ops.mul)


def _redrawn(func: Function, x: Tensor, distribution: Distribution, source: tuple[Tensor, ...], valid: bool) -> Result:
    return random.redraw(distribution, x, func.name, source) if valid else NotImplemented


def _is_float(x: Tensor) -> bool:
    return bool(x.spec.dtype.kind == "f")


@ADAPTERS.serve("InplaceUniform")
def _adapt_uniform(func: Function, x: Tensor, low: float, high: float, *source: Tensor) -> Result:
    return _redrawn(func, x, splitmix.uniform(float(low), float(high), x.spec.dtype), source, low <= high)


@ADAPTERS.serve("InplaceNormal")
def _adapt_normal(func: Function, x: Tensor, mean: float, std: float, *source: Tensor) -> Result:
    return _redrawn(func, x, splitmix.normal(float(mean), float(std)), source, _is_float(x) and std >= 0)


@ADAPTERS.serve("InplaceExponential")
def _adapt_exponential(func: Function, x: Tensor, rate: float, *source: Tensor) -> Result:
    return _redrawn(func, x, splitmix.exponential(rate), source, _is_float(x) and rate > 0)


@ADAPTERS.serve("InplaceRandom")
def _adapt_random(func: Function, x: Tensor, low: int, high: int | None, *source: Tensor) -> Result:
    if high is None:
        return NotImplemented
    return _redrawn(func, x, splitmix.integers(low, high), source, 0 < high - low <= 2**62)


@ADAPTERS.serve("InplaceBernoulliScalar", "InplaceBernoulliTensor")
def _adapt_bernoulli_in_place(_: Function, x: Tensor, p: Tensor | float, *source: Tensor) -> Result:
    return copies.copy_(x, random.bernoulli(x, p, source))


@ADAPTERS.serve("BernoulliExt")
def _adapt_bernoulli(_: Function, input: Tensor, *source: Tensor) -> Result:
    return random.bernoulli(input, input, source)


@ADAPTERS.serve("RandLikeExt", "RandnLike")
def _adapt_like(
    func: Function, input: Tensor, seed: Tensor, offset: Tensor, dtype: NativeType = None, device: str | None = None
) -> Result:
    element = FRAMEWORK.dtype(retyped(input.shards[0], dtype))
    if element.kind != "f" or device not in (None, input.device):
        return NotImplemented
    distribution = splitmix.normal(0, 1) if func.name == "RandnLike" else splitmix.uniform(0, 1, element)
    return random.draw_like(distribution, input, (seed, offset), element)


@ADAPTERS.serve("RandIntLike")
def _adapt_randint_like(
    func: Function,
    input: Tensor,
    low: int,
    high: int,
    seed: Tensor,
    offset: Tensor,
    dtype: NativeType = None,
    device: str | None = None,
) -> Result:
    if device not in (None, input.device):
        return NotImplemented
    return _adapt_random(func, copies.full_like(input, 0, dtype), low, high, seed, offset)


@ADAPTERS.serve("Dropout")
def _adapt_dropout(_: Function, x: Tensor, keep_prob: float = 0.5, seed0: int = 0, seed1: int = 0) -> Result:
    """The op's own seeds are left aside, since recomputation restores only the generator."""
    noise = random.dropout_noise(x, 1 - keep_prob)
    return random.dropped(x, noise), pointwise.sign(noise)


@ADAPTERS.serve("Dropout2D", "Dropout3D")
def _adapt_channel_dropout(func: Function, x: Tensor) -> Result:
    if x.ndim != int(func.name[-2]) + 2:
        return NotImplemented
    noise = random.dropout_noise(x, 1 - func.attrs["keep_prob"], dims=2)
    return random.dropped(x, noise), views.broadcast_to(pointwise.ne(noise, 0), x.shape)


@ADAPTERS.serve("FuncDropoutExt")
def _adapt_mint_dropout(_: Function, x: Tensor, p: float, training: bool, inplace: bool, *source: Tensor) -> Result:
    if 0 <= p <= 1 and (p == 0 or not training):
        return x
    result = random.dropped(x, random.dropout_noise(x, p, source))
    return copies.copy_(x, result) if inplace else result
