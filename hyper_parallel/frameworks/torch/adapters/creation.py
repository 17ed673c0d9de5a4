"""Overwriting, the `*_like` and `new_*` factories, and random numbers on the tensor's own device, in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.base import Kernel
from hyper_parallel.base.generators import Rngs
from hyper_parallel.dispatch import dispatch
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.dropout import fused_dropout
from hyper_parallel.frameworks.torch.loader import rng_from
from hyper_parallel.frameworks.torch.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.creation import copies, random, splitmix
from hyper_parallel.ops.creation.splitmix import Distribution
from hyper_parallel.tensor import DTensor, Operand, hosted

ADAPTERS.forward(copies.fill_, "input -> input, 0", "zero_", local=Tensor.fill_)
ADAPTERS.local(copies.copy_)(Tensor.copy_)
ADAPTERS.local(copies.full_like)(torch.full_like)
ADAPTERS.local(copies.new_full)(Tensor.new_full)


@ADAPTERS.serve("copy_")
def _adapt_copy(_: Kernel, x: Operand, other: Operand | complex, non_blocking: bool = False) -> Result:
    """A rank outside the mesh has no part in a copy within it, but calls `load_state_dict` with the others."""
    is_alike = isinstance(x, DTensor) and isinstance(other, DTensor) and x.spec is other.spec
    return x if is_alike and not hosted(x.spec.layout.mesh) else copies.fill_with(x, other)


@ADAPTERS.serve(Tensor.fill_, torch.fill_)
def _adapt_fill_in_place(_: Kernel, input: Tensor, value: Tensor | float) -> Result:
    return NotImplemented if isinstance(value, Tensor) and value.ndim else copies.fill_with(input, value)


@ADAPTERS.serve(torch.fill)
def _adapt_fill(_: Kernel, input: Tensor, value: Tensor | float) -> Result:
    return input.clone().fill_(value)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


@ADAPTERS.serve(torch.zeros_like, torch.ones_like, torch.empty_like)
def _adapt_like(func: Kernel, input: Tensor, **kwargs: Any) -> Result:
    return dispatch(copies.full_like, func, (input,), kwargs)


@ADAPTERS.serve(torch.full_like)
def _adapt_full_like(func: Kernel, input: Tensor, fill_value: Tensor | float, **kwargs: Any) -> Result:
    return dispatch(copies.full_like, func, (input, _number(fill_value)), kwargs)


@ADAPTERS.serve(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty)
def _adapt_new(func: Kernel, x: Tensor, *sizes: Any, size: Any = None, **kwargs: Any) -> Result:
    if size is None:
        size = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes
    return dispatch(copies.new_full, func, (x, tuple(map(_number, size))), kwargs)


@ADAPTERS.serve(Tensor.new_full)
def _adapt_new_full(func: Kernel, x: Tensor, size: Any, fill_value: Tensor | float, **kwargs: Any) -> Result:
    return dispatch(copies.new_full, func, (x, tuple(map(_number, size)), _number(fill_value)), kwargs)


@ADAPTERS.serve(Tensor.new_tensor)
def _adapt_new_tensor(func: Kernel, x: Tensor, data: object, **kwargs: Any) -> Result:
    """Numbers that every rank knows become a plain tensor, which counts as replicated."""
    if not isinstance(data, Tensor):
        return func(x.shards[0], data, **kwargs)
    return data.detach().to(kwargs.get("device") or x.device, kwargs.get("dtype") or x.dtype, copy=True)


_DEVICE_BLOCK = 2**22  # elements, so that launching the kernels costs little beside running them


class TorchGenerator(random.Generator):
    """Keys come from the CPU generator, which every way of saving or forking the random state includes."""

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def restart(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def rngs(self) -> Rngs:
        """An accelerator has no generators until it is used."""
        module = torch.get_device_module()
        if not (generators := getattr(module, "default_generators", ())):
            return super().rngs()
        return {**super().rngs(), "device": rng_from(generators[module.current_device()])}

    def key(self, source: torch.Generator | None = None) -> int:
        device = "cpu" if source is None else source.device
        return int(torch.randint(-(2**63), 2**63 - 1, (), generator=source, device=device))

    def get_state(self) -> np.ndarray:
        return torch.get_rng_state().numpy()

    def set_state(self, state: np.ndarray) -> None:
        with private.without_torch_dispatch():  # a dry run would make it hollow
            torch.set_rng_state(torch.from_numpy(state))

    def generate(
        self, key: int, shape: Sequence[int], indices: Sequence[np.ndarray], distribution: Distribution, like: Tensor
    ) -> Tensor:
        if not self.xp.has_values(like.new_empty(0)):  # nothing made here would have any
            return like.new_empty([len(each) for each in indices])
        block = random.HOST_BLOCK if like.is_cpu else _DEVICE_BLOCK
        return splitmix.generate(key, shape, indices, distribution, like, torch, block).detach()


TorchGenerator(FRAMEWORK)
ADAPTERS.local(random.dropped)(torch.mul)


def _accepts(func: Kernel, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Let PyTorch check the arguments on one element, with a spare generator. Returns what it made."""
    options = {**kwargs, "generator": torch.Generator()}
    return func(torch.zeros(1, dtype=x.dtype), *args, **options)


def _integers(x: Tensor, low: int = 0, high: int | None = None) -> Distribution | None:
    return None if high is None or high - low > 2**62 else splitmix.integers(low, high)


def _random(x: Tensor, *args: Any, **kwargs: Any) -> Distribution | None:
    bounds = [*args, *(kwargs[name] for name in ("from", "to") if name in kwargs)]
    return _integers(x, *([0, *bounds] if len(bounds) == 1 else bounds))


def _uniform(x: Tensor, low: float = 0, to: float = 1, **kwargs: float) -> Distribution:
    return splitmix.uniform(kwargs.get("from", low), to, x.spec.dtype)


def _in_place(describe: Callable[..., Distribution | None]) -> Adapter:
    def adapter(func: Kernel, x: Tensor, *args: Any, generator: torch.Generator | None = None, **kwargs: Any) -> Result:
        args = tuple(arg.item() if isinstance(arg, Tensor) else arg for arg in args)
        _accepts(func, x, args, kwargs)
        distribution = describe(x, *args, **kwargs)
        if distribution is None or x.is_complex() or not isinstance(x, DTensor):
            return NotImplemented
        return random.redraw(distribution, x, func.__name__, generator)

    return adapter


_IN_PLACE: dict[Kernel, Callable[..., Distribution | None]] = {
    Tensor.uniform_: _uniform,
    Tensor.random_: _random,
    Tensor.normal_: lambda _, mean=0, std=1: splitmix.normal(mean, std),
    Tensor.log_normal_: lambda _, mean=1, std=2: splitmix.log_normal(mean, std),
    Tensor.exponential_: lambda _, lambd=1: splitmix.exponential(lambd),
    Tensor.geometric_: lambda _, p: splitmix.geometric(p),
    Tensor.cauchy_: lambda _, median=0, sigma=1: splitmix.cauchy(median, sigma),
}
for _method, _describe in _IN_PLACE.items():
    ADAPTERS.serve(_method)(_in_place(_describe))


def _like(method: str) -> Adapter:
    def adapter(
        _: Kernel, input: Tensor, *args: Any, generator: torch.Generator | None = None, **kwargs: Any
    ) -> Result:
        args += tuple(kwargs.pop(name) for name in ("low", "high") if name in kwargs)
        return getattr(torch.empty_like(input, **kwargs), method)(*args, generator=generator)

    return adapter


ADAPTERS.serve(torch.rand_like)(_like("uniform_"))
ADAPTERS.serve(torch.randn_like)(_like("normal_"))
ADAPTERS.serve(torch.randint_like)(_like("random_"))


@ADAPTERS.serve(Tensor.bernoulli_)
def _adapt_bernoulli_in_place(
    _: Kernel, x: Tensor, p: Tensor | float = 0.5, *, generator: torch.Generator | None = None
) -> Result:
    return copies.copy_(x, random.bernoulli(x, p, generator)) if isinstance(x, DTensor) else NotImplemented


@ADAPTERS.serve("bernoulli")
def _adapt_bernoulli(
    _: Kernel, input: Tensor, p: float | None = None, *, generator: torch.Generator | None = None
) -> Result:
    return random.bernoulli(input, input if p is None else p, generator)


@ADAPTERS.serve(torch.normal)
def _adapt_normal(
    _: Kernel, mean: Tensor | float, std: Tensor | float = 1.0, *, generator: torch.Generator | None = None
) -> Result:
    if bool((std < 0).any()) if isinstance(std, Tensor) else std < 0:
        return NotImplemented
    with torch.no_grad():
        return torch.empty_like(mean + std).normal_(generator=generator) * std + mean


# Dropout


def _dropout(input: Tensor, p: float, training: bool, inplace: bool, dims: int | None = None) -> Result:
    if 0 <= p <= 1 and (p == 0 or not training):
        return input
    if dims is None and (result := fused_dropout(input, p, inplace)) is not None:
        return result
    noise = random.dropout_noise(input, p, dims=dims)
    return input.mul_(noise) if inplace else random.dropped(input, noise)


ADAPTERS.forward(_dropout, "input, p, training, inplace", functional.dropout)
ADAPTERS.forward(_dropout, "input, p, train -> input, p, train, False", "dropout")
ADAPTERS.forward(_dropout, "input, p, train -> input, p, train, True", "dropout_")


def _channel_dropout(dims_by_rank: dict[int, int]) -> Adapter:
    def adapter(_: Kernel, input: Tensor, p: float, training: bool, inplace: bool) -> Result:
        dims = dims_by_rank.get(input.ndim)
        return NotImplemented if dims is None else _dropout(input, p, training, inplace, dims)

    return adapter


ADAPTERS.serve(functional.dropout1d)(_channel_dropout({2: 1, 3: 2}))
ADAPTERS.serve(functional.dropout2d)(_channel_dropout({3: 2, 4: 2}))
ADAPTERS.serve(functional.dropout3d)(_channel_dropout({4: 1, 5: 2}))
