"""PyTorch support."""

from torch.profiler import record_function

from hyper_parallel.base import import_all
from hyper_parallel.frameworks.torch.autograd.custom_functions import intercept_functions
from hyper_parallel.frameworks.torch.autograd.planning import plan_backward_passes
from hyper_parallel.frameworks.torch.autograd.sparse_lookups import add_sparse_lookups
from hyper_parallel.frameworks.torch.autograd.threads import follow_backward_threads
from hyper_parallel.frameworks.torch.compiler import exempt_from_compilation
from hyper_parallel.frameworks.torch.defaults import add_default_adapters
from hyper_parallel.frameworks.torch.flex import intercept_flex_attention
from hyper_parallel.frameworks.torch.matrix_optimizers import intercept_matrix_optimizers
from hyper_parallel.frameworks.torch.methods import add_direct_methods
from hyper_parallel.frameworks.torch.pretrained import intercept_pretrained_models
from hyper_parallel.frameworks.torch.pretrained_caches import intercept_pretrained_caches
from hyper_parallel.frameworks.torch.pretrained_masks import intercept_pretrained_masks
from hyper_parallel.frameworks.torch.private import is_profiling
from hyper_parallel.frameworks.torch.swapping import intercept_swaps
from hyper_parallel.frameworks.torch.sync_batch_norm import intercept_sync_batch_norm
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK
from hyper_parallel.frameworks.torch.wrappers import guard_wrappers
from hyper_parallel.tensor.trace import Profiler, profilers

import_all(f"{__name__}.adapters")
add_default_adapters()
add_sparse_lookups()
add_direct_methods()
intercept_functions()
intercept_sync_batch_norm()
intercept_pretrained_models()
intercept_pretrained_masks()
intercept_pretrained_caches()
intercept_flex_attention()
intercept_swaps()
intercept_matrix_optimizers()
follow_backward_threads()
plan_backward_passes()  # after that, so that those threads see the plan
exempt_from_compilation()
profilers.append(Profiler(is_profiling, record_function))
guard_wrappers()

__all__ = ["FRAMEWORK"]
