"""Tests of whether elements belong to a set."""

from hyper_parallel.ops.factor import FactorOp
from hyper_parallel.ops.notation import Signature, trailing
from hyper_parallel.tensor.describe import Call


class Membership(FactorOp):
    """The elements keep their splits, and the set that they are looked up in is needed whole."""

    def signature(self, call: Call) -> Signature:
        elements, members = call.tensors
        return Signature([trailing(elements.ndim), (None,) * members.ndim], [trailing(elements.ndim)])


isin = Membership("isin")  # (elements, members, invert)
