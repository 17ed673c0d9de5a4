"""Pointwise ops in MindSpore."""

from mindspore import mint

from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK

FRAMEWORK.local.where = mint.where
