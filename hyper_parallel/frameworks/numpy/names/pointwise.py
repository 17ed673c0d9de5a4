"""Pointwise ops in NumPy."""

import numpy as np

from hyper_parallel.frameworks.numpy.tensor import FRAMEWORK, ROUTER
from hyper_parallel.ops import pointwise
from hyper_parallel.tensor.dispatch import dispatch

FRAMEWORK.local.where = np.where
for _name, _ufunc in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
}.items():
    _op = getattr(pointwise, _name)
    ROUTER.local(_op)(_ufunc)
    ROUTER.route(_ufunc)(lambda func, *args, _op=_op: dispatch(_op, func, args, {}))
