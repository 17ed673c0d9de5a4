"""The same as `estimates`, over a link of 1 Gbit/s."""

from collections.abc import Iterator

from benchmarks import estimates, link
from benchmarks.harness import Result


def measure() -> Iterator[Result]:
    link.throttle(1e9 / 8)
    yield from estimates.compared("over a slow link")
