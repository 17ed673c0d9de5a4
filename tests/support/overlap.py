"""Settings under which tiny models are planned as large ones are."""

import contextlib
from unittest import mock

from hyper_parallel.dispatch import call_cache, dispatcher
from hyper_parallel.ops import contractions
from hyper_parallel.tensor.gradients import buckets, placement, planning
from hyper_parallel.tensor.gradients.schedule import Schedule


@contextlib.contextmanager
def at_small_scale():
    """Every sum is worth placing, every weight's gradient worth putting off, and a few hundred bytes fill a bucket."""
    with (
        mock.patch.object(placement, "COLLECTIVE_BYTES", 0),
        mock.patch.object(contractions, "LEAST_POSTPONED", 0),
        mock.patch.object(buckets, "LEAST_BUCKET_BYTES", 400),
    ):
        _forget_decisions()
        try:
            yield
        finally:
            _forget_decisions()


def without_overlap():
    """Sums stay where they are placed, but each blocks, and those of leaves wait for the end of the pass."""
    return mock.patch.object(Schedule, "overlap", lambda *_: None)


def _forget_decisions():
    planning.plans.clear()
    dispatcher.decisions.clear()
    call_cache.calls.clear()
