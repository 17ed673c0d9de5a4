"""PyTorch support."""

from hyper_parallel.base.framework import import_all
from hyper_parallel.frameworks.torch.defaults import add_default_routes
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK

import_all(f"{__name__}.names")
add_default_routes()

__all__ = ["FRAMEWORK"]
