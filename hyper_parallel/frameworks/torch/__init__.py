"""PyTorch support."""

from hyper_parallel.base.framework import import_all
from hyper_parallel.frameworks.torch.compiler import exempt_from_compilation
from hyper_parallel.frameworks.torch.defaults import add_default_routes
from hyper_parallel.frameworks.torch.functions import intercept_functions
from hyper_parallel.frameworks.torch.methods import add_direct_methods
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK

import_all(f"{__name__}.names")
add_default_routes()
add_direct_methods()
intercept_functions()
exempt_from_compilation()

__all__ = ["FRAMEWORK"]
