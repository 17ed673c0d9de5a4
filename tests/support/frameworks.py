"""The same test data in any framework."""

import importlib

import numpy as np

import hyper_parallel as hp
from hyper_parallel.base.framework import framework_named, framework_of

FRAMEWORKS = ("numpy", "torch", "mindspore")


class Lazy:
    """A module that is imported on first use, so that collecting tests stays quick."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        framework_named(self._module.partition(".")[0])
        return getattr(importlib.import_module(self._module), name)


torch, F = Lazy("torch"), Lazy("torch.nn.functional")
ms, ops, mint, nn = Lazy("mindspore"), Lazy("mindspore.ops"), Lazy("mindspore.mint"), Lazy("mindspore.nn")


class Tensors:
    """Makes one framework's tensors from NumPy data."""

    def __init__(self, name):
        self.name, self.xp = name, framework_named(name)

    def __call__(self, data, dtype=None):
        return self.xp.from_numpy(np.array(data, dtype))

    def distribute(self, data, layout, dtype=None):
        return hp.distribute_tensor(self(data, dtype), layout)


def to_numpy(x):
    """The global value of a plain or distributed tensor."""
    x = x.full_tensor() if isinstance(x, hp.DTensor) else x
    return framework_of(x).to_numpy(x)


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape), dtype)


def integers(*shape, low=0, high=5, dtype=np.int64, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), dtype)
