"""Runs one program eagerly and compiled, and compares all that it shows."""

import contextlib
import dataclasses
import operator
import re
import warnings
from unittest import mock

import torch
from torch.testing import assert_close

import hyper_parallel as hp
from hyper_parallel.base import framework_of, is_array, tree
from hyper_parallel.frameworks.torch import private
from hyper_parallel.tools.layout_cases import laid_out

LAYOUT = hp.Layout((2, 2), ("dp", "tp"))


def spread(*shape, layout=("dp", "tp")):
    return laid_out(torch.randn(shape), LAYOUT(*layout))


def seen(value):
    """`value` with each tensor as a copy of its shards, beside its layout and whether it needs a gradient."""

    def described(_, x):
        shards = x.shards if isinstance(x, hp.DTensor) else [x]
        if not isinstance(shards, list):
            return "an expired copy"
        if not torch.is_tensor(x):
            return [torch.tensor(framework_of(s).to_numpy(s).copy()) for s in shards], repr(getattr(x, "spec", None))
        return [shard.detach().clone() for shard in shards], repr(getattr(x, "spec", None)), x.requires_grad

    return tree.map_with_paths(described, value, is_array)


def assert_identical(found, expected, tolerance=0):
    tensors, others = (
        [tree.leaves_with_paths(each, is_leaf) for each in (found, expected)]
        for is_leaf in (torch.is_tensor, lambda value: tree.children(value) is None and not torch.is_tensor(value))
    )
    assert others[0] == others[1]
    assert_close(*tensors, rtol=tolerance, atol=tolerance, equal_nan=True)


def _totals(records):
    return len(records), sum(record.bytes for record in records)


@contextlib.contextmanager
def rewriting(small_bytes):
    """The passes apply however little they gain, and take shards up to `small_bytes` as small. None stops them."""
    with (
        mock.patch("hyper_parallel.capture.windows.VOTE_BYTES", float("inf") if small_bytes is None else -1),
        mock.patch("hyper_parallel.capture.passes.SMALL_BYTES", small_bytes or 0),
    ):
        yield


@contextlib.contextmanager
def without_code_generation():
    """The backend "inductor" runs its graphs as they are, however small. Yields the list of them."""
    graphs = []
    with (
        mock.patch.object(private, "compile_graph", lambda graph, _: graphs.append(graph) or graph.forward),
        mock.patch("hyper_parallel.frameworks.torch.inductor.graphs.ALLOWANCE", 30),
        mock.patch.object(private, "has_cpp_compiler", lambda: True),
        mock.patch("hyper_parallel.frameworks.torch.inductor.regions.FEWEST_KERNELS", 1),
    ):
        yield graphs


def compare(program, warns=None, places=True, backend="eager", tolerance=0, is_rewritten=False):
    """Run ``program(compile)``, a generator, with `hp.compile` and without. Returns the last `compile_statistics`.

    Both must yield the same bits, and trace the same collectives on the way, with `places` from the same lines.
    If it `is_rewritten` by the passes, it may move less instead.
    """
    runs, made = [], []
    for compile_ in (lambda step: step), (lambda step: made.append(hp.compile(step, backend)) or made[-1]):
        hp.manual_seed(0)
        with hp.trace() as trace, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", hp.CompileWarning)
            values = [seen(value) for value in program(compile_)]
        records = [each if places else dataclasses.replace(each, where="", module="") for each in trace.collectives]
        runs.append((values, records, trace.fallbacks, torch.get_rng_state()))
    (expected, *records, state), (found, *found_records, found_state) = runs
    assert_identical(found, expected, tolerance)
    if is_rewritten:
        assert all(map(operator.le, _totals(found_records[0]), _totals(records[0])))
        found_records[0] = records[0]
    assert found_records == records and torch.equal(found_state, state)
    messages = [str(each.message) for each in caught if each.category is hp.CompileWarning]
    assert [bool(re.search(warns or "$^", each)) for each in messages] == [True] * bool(warns), messages
    return made[-1].compile_statistics
