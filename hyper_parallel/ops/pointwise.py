"""Ops that work element by element, with broadcasting."""

from hyper_parallel.ops.factor import FactorOp
from hyper_parallel.ops.notation import Signature, trailing
from hyper_parallel.tensor.describe import NUMERIC, Call


class Pointwise(FactorOp):
    """All tensor arguments broadcast against each other. The others reach the local function as they are."""

    _scalars = NUMERIC

    def signature(self, call: Call) -> Signature:
        inputs = [trailing(tensor.ndim) for tensor in call.tensors]
        result = max(inputs, key=len)
        return Signature(inputs, [result], broadcast=result)


add = Pointwise("add", addends=(0, 1))
sub = Pointwise("sub", addends=(0, 1))
mul = Pointwise("mul", linear_in=(0, 1), preserves=("norm",))
div = Pointwise("div", linear_in=(0,), divisors=(1,), preserves=("norm",))
neg = Pointwise("neg", linear_in=(0,))
exp = Pointwise("exp")
