"""The samples of tests/ops on the device, against the same call on whole device tensors.

A GPU takes all of them. The stand-in takes one from each family, unless HYPER_PARALLEL_EXHAUSTIVE=1.
"""

import importlib
import pkgutil
import random
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel import ops
from hyper_parallel.base import tree
from hyper_parallel.tensor.routing import COUNTING
from hyper_parallel.tools import layout_cases
from tests.device import stand_in
from tests.device.support import HAS_GPU, TAKES_ALL, devices_of, thinned

pytestmark = pytest.mark.unmeasured

ROOT = Path(__file__).parents[2]
LAYOUTS_PER_SAMPLE = 10 if TAKES_ALL else 2
MINDSPORE_ONLY = ["elementwise.updates"]  # PyTorch's optimizers are in test_training.py
# The most waits that a rank adds, in ops whose sizes or whose derivatives on one device depend on the values.
MORE_WAITS = {
    "masked_select": 1,
    "index_put-set mask and values": 3,
    "embedding_bag": 2,  # reads the offsets, to give each rank the ids of its bags
    "histc-of the data": 1,
    "prod": 2,  # the derivative of each partial product looks for zeros
    "cumprod": 2,
    "batched-ctc joined": 2,
}


def _samples():
    for path in sorted(ROOT.glob("tests/ops/**/test_*.py")):
        if "\nSAMPLES = " in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            yield from module.SAMPLES


def _families():
    """Each module of the package's ops that declares any, with their samples."""
    for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        names = {op.op_name for op in members if isinstance(op, hp.DistributedOp)}
        if names:
            yield found.name.removeprefix(f"{ops.__name__}."), [sample for sample in SAMPLES if sample.op in names]


def _chosen():
    drawn = [random.Random(0).choice(samples) for samples in FAMILIES.values() if samples]
    return [sample for sample in SAMPLES if TAKES_ALL or sample in drawn]


def _is_float32(value):
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def _name(sample):
    return "-".join(filter(None, (sample.op, sample.note)))


SAMPLES = [sample for sample in _samples() if "torch" in sample.calls]
FAMILIES = dict(_families())


@pytest.fixture(autouse=True)
def _meshes_on_device(device, monkeypatch):
    meshes = [hp.DeviceMesh(m.mesh_shape, m.alias_name, m.rank_list, device) for m in layout_cases.MESHES]
    monkeypatch.setattr(layout_cases, "MESHES", tuple(map(hp.Layout.from_device_mesh, meshes)))


def test_every_family_has_samples():
    assert FAMILIES
    assert [family for family, samples in FAMILIES.items() if not samples] == MINDSPORE_ONLY


def arguments(sample, device, floats=torch.float32):
    def moved(array):
        return torch.tensor(array).to(device, floats if _is_float32(array) else None)

    return tree.map_leaves(moved, sample.args, lambda x: isinstance(x, np.ndarray))


def verified(sample, call, args, limit, **options):
    report = hp.verify(call, *args, limit=limit, seed=zlib.crc32(_name(sample).encode()), **sample.options | options)
    assert report.cases > 0
    return report


@pytest.mark.parametrize("sample", _chosen(), ids=_name)
def test_matches_one_device(sample, device):
    def call(*args, **kwargs):
        result = sample.calls["torch"](*args, **kwargs)
        assert devices_of(result) == expected_devices
        return result

    try:
        expected_devices = devices_of(sample.calls["torch"](*arguments(sample, device)))
    except NotImplementedError as error:  # such as CUDA's products of integers
        pytest.skip(f"one device has no kernel: {error}")
    report = verified(sample, call, arguments(sample, device), LAYOUTS_PER_SAMPLE)
    assert not report.fallbacks
    if report.gradients_skipped and "torch" not in sample.no_derivative:
        assert re.search("derivative for .* not implemented", report.gradients_skipped)  # as in older releases


@pytest.mark.parametrize("sample", thinned([s for s in _chosen() if any(map(_is_float32, s.args))], 5), ids=_name)
def test_autocast_chooses_the_types_of_one_device(sample, device):
    """A device's autocast widens many ops that the CPU's leaves alone. Values are only as close as halves allow."""
    call, args = torch.autocast(device, torch.float16)(sample.calls["torch"]), arguments(sample, device, torch.float16)
    verified(sample, call, args, LAYOUTS_PER_SAMPLE // 2, gradients=False, non_finite=False, tolerance=5e-2)


def waits(call, args, tracked):
    """The blocking copies of a call that has run before, with its backward pass, and how many routes it has."""
    for _ in range(2):
        given = tree.map_leaves(
            lambda x: x.detach().requires_grad_(tracked and x.is_floating_point()).clone(), args, torch.is_tensor
        )
        with hp.trace() as traced, stand_in.blocking_copies() as copies:
            results = [x for x in tree.leaves(call(*given), torch.is_tensor) if x.requires_grad]
            if results:
                sum(x.abs().sum() for x in results).backward()
    return copies, [record.reason for record in traced.collectives].count(COUNTING)


@pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts copies")
@pytest.mark.parametrize("sample", _chosen(), ids=_name)
def test_a_rank_waits_as_one_device_does_and_once_more_for_a_route(sample, device):
    call, args = sample.calls["torch"], arguments(sample, device)
    tensors = tree.leaves(args, torch.is_tensor)
    tracked = "torch" not in sample.no_derivative and sample.options.get("gradients", True)
    try:
        expected, _ = waits(call, args, tracked)
    except NotImplementedError as error:
        pytest.skip(f"one device has no kernel: {error}")
    more = MORE_WAITS.get(_name(sample), MORE_WAITS.get(sample.op, 0))
    on_two_ranks = layout_cases.cases_for(tensors, 0)[0]
    cases = [case for case in on_two_ranks if all(x and {how for _, how in x.pending} <= {"sum"} for x in case)]
    for case in random.Random(_name(sample)).sample(cases, min(len(cases), 3 if TAKES_ALL else 1)):
        spread = list(map(layout_cases.laid_out, tensors, case))
        found, routes = waits(call, tree.replace_leaves(args, spread, torch.is_tensor), tracked)
        assert found.total() <= 2 * (expected.total() + routes + more), f"{found}, not {expected}, in {case}"
