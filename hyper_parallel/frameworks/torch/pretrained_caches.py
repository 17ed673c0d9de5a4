"""Splits the static key-value caches of `transformers` as the keys are, so that writing to one moves nothing."""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from hyper_parallel.base import Kernel
from hyper_parallel.base.imports import when_imported
from hyper_parallel.layout import Layout, Split
from hyper_parallel.tensor import DTensor
from hyper_parallel.tensor.distribute import distribute_tensor


def _split_like(held: Tensor, states: Tensor) -> Tensor:
    """Both are (batch, heads, positions, features). Any position may be written next, so those stay whole."""
    if isinstance(held, DTensor) or not isinstance(states, DTensor) or held.ndim != states.ndim:
        return held
    splits = [
        split if size == given and dim != held.ndim - 2 else Split.whole(size)
        for dim, (split, given, size) in enumerate(zip(states.spec.splits, states.shape, held.shape))
    ]
    return distribute_tensor(held, Layout.of(states.device_mesh, splits))


def _splitting(update: Kernel) -> Kernel:
    @functools.wraps(update)
    def split_and_update(layer: Any, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(key_states, DTensor) and not isinstance(layer.keys, DTensor):
            if layer.keys is None:
                layer.lazy_initialization(key_states, value_states)
            layer.keys, layer.values = _split_like(layer.keys, key_states), _split_like(layer.values, value_states)
        return update(layer, key_states, value_states, *args, **kwargs)

    return split_and_update


def _intercept_caches(caches: ModuleType) -> None:
    for name in ("StaticLayer", "StaticSlidingWindowLayer"):
        if (owner := getattr(caches, name, None)) is not None:
            owner.update = _splitting(owner.update)


def intercept_pretrained_caches() -> None:
    when_imported("transformers.cache_utils", _intercept_caches)
