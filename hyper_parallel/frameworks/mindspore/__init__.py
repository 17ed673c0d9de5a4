"""MindSpore support, in PyNative mode."""

from hyper_parallel.base.framework import import_all
from hyper_parallel.frameworks.mindspore import guards
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK

guards.install()
import_all(f"{__name__}.names")

__all__ = ["FRAMEWORK"]
