"""Sample calls, by which every op is verified in every framework that has it.

A test file lists its samples as SAMPLES and ends with ``test_matches_one_device = verified(SAMPLES)``.
"""

import math
import re
import zlib
from importlib.metadata import version

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base import tree
from hyper_parallel.dispatch.describe import is_tensor
from tests.support.frameworks import FRAMEWORKS, Tensors
from tests.support.sweeps import EXHAUSTIVE

# The part of a sample's `limit` that each framework tries, by what a case costs there. Each draws cases of its own.
_SHARES = {"numpy": 0.3, "torch": 0.25, "mindspore": 0.15}


class Sample:
    """NumPy arguments for the op named `op`, and each framework's spelling of the call.

    `every` is the spelling for the frameworks not named; None leaves one out. `no_derivative` names the frameworks
    that cannot differentiate the call on one device. Other keywords go to `hp.verify`.
    """

    def __init__(self, op, *args, every=None, note="", limit=20, no_derivative=(), **options):
        self.op, self.args, self.note, self.limit, self.no_derivative = op, args, note, limit, no_derivative
        calls = {name: options.pop(name, every) for name in FRAMEWORKS}
        self.calls, self.options = {name: call for name, call in calls.items() if call is not None}, options


def verified(samples):
    cases = [
        pytest.param(sample, name, id="-".join(filter(None, (sample.op, sample.note, name))))
        for sample in samples
        for name in sample.calls
    ]

    @pytest.mark.parametrize(("sample", "framework"), cases)
    def test(sample, framework):
        make = Tensors(framework)
        args = tree.map_leaves(make, sample.args, lambda value: isinstance(value, np.ndarray))
        sample.calls[framework](*tree.map_leaves(make.xp.clone, args, is_tensor))  # one device must accept it
        seed = zlib.crc32(f"{sample.op}{sample.note}{framework}".encode())
        limit = None if EXHAUSTIVE else max(math.ceil(sample.limit * _SHARES[framework]), 2)
        report = hp.verify(sample.calls[framework], *args, limit=limit, seed=seed, **sample.options)
        assert report.cases > 0
        assert not report.fallbacks
        skipped = report.gradients_skipped
        if bool(skipped) != (framework in sample.no_derivative):  # older releases have fewer derivatives
            assert framework == "torch" and version("torch") < "2.13", skipped
            assert re.search("derivative for .* not implemented", str(skipped)), skipped

    return test
