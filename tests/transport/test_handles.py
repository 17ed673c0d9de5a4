"""Collectives that finish later. Their values on every engine are in the conformance suite."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.plan.planner import plan_move
from hyper_parallel.tensor import Why, share_values, wrap
from hyper_parallel.tensor.moves.move import start_move
from tests.support.frameworks import to_numpy
from tests.support.processes import Ranks

WHY = Why("test", "it is asked for", asked=True)
VALUES = np.arange(35.0).reshape(7, 5)


def layout():
    return hp.Layout.from_device_mesh(hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")))


def started(x, target):
    xp, target = x.spec.xp, target.with_shape(x.shape)
    return start_move(xp, x.shards, plan_move(x.layout, target), WHY).then(lambda shards: wrap(xp, shards, target))


def test_a_started_move_gives_the_bits_and_the_trace_of_a_blocking_one(fw):
    on = layout()
    sources = [on("dp", "tp"), on(None, None), *(on("dp", None).with_partial("tp", op) for op in ("sum", "avg", "max"))]
    for source in sources:
        x = hp.distribute_tensor(fw(VALUES), source)
        for target in (on(None, None), on("tp", "dp"), on(None, "dp").with_partial("tp", "sum")):
            with hp.trace() as later:
                found = started(x, target).wait()
            with hp.trace() as at_once:
                expected = x.redistribute(target)
            assert [each.bytes for each in later.collectives] == [each.bytes for each in at_once.collectives]
            for ours, theirs in zip(found.shards, expected.shards, strict=True):
                np.testing.assert_array_equal(to_numpy(ours), to_numpy(theirs), strict=True)


def test_the_spoiler_catches_an_early_write_and_a_removed_wait(spoiler):
    on = layout()
    x = hp.distribute_tensor(VALUES, on("dp", None))
    handle = started(x, on(None, None))
    assert len(spoiler.unfinished) == 1
    x += 1
    with pytest.raises(AssertionError, match="written before its wait"):
        handle.wait()
    spoiler.skips = lambda collective: True
    assert np.isnan(started(x, on(None, None)).wait().full_tensor()).any()


def test_the_profiler_shows_each_move_with_its_cause():
    import torch

    on = layout()
    x = hp.distribute_tensor(torch.ones(4, 6), on("dp", "tp"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x.sum(1).exp()
        started(x, on(None, "tp")).wait()
    assert [event.name for event in profile.events() if event.name.startswith("hp::")] == [
        "hp::all_reduce over tp, 32 bytes, for exp",
        "hp::start all_gather over dp, 96 bytes, for test",
        "hp::wait all_gather over dp, 96 bytes, for test",
    ]


def finish_while_a_peer_computes():
    """Odd ranks make no call until their peers have the results, and do not even keep the first handle."""
    on, rank, long = layout(), hp.current_rank(), np.arange(600_000.0)
    split = hp.distribute_tensor(long, on("tp"))
    terms = hp.DTensor.from_local(long, on(None).with_partial("tp", "sum"))
    with tempfile.TemporaryDirectory() as own:
        sign = Path(share_values((0, 1, 2, 3), own, WHY)[rank | 1], "done")
        handles = [started(x, on(None)) for x in (split, split, terms)]
        if rank % 2:
            del handles[0]
            while not sign.exists():
                time.sleep(0.01)
        found = [handle.wait().to_local() for handle in handles]
        sign.touch()
        share_values((0, 1, 2, 3), None, WHY)
    np.testing.assert_array_equal(found[-2:], [long, 2 * long])


test_mpi_goes_on_in_the_background = Ranks(4, "mpiexec").test(finish_while_a_peer_computes)
test_gloo_goes_on_in_the_background = Ranks(4, "torchrun").test(finish_while_a_peer_computes)
