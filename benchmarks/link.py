"""A slow link between the two ranks: a network namespace for each, joined by a veth pair that `tc tbf` throttles.

The namespaces have no names. Each lasts as long as a process that reads a pipe from this one, so nothing is left
behind however the benchmark ends. ``python -m benchmarks.link ARGUMENTS...`` is Python in its rank's namespace.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

DEVICE = "slow0"
"""What each rank calls its end of the link."""

_OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": DEVICE}  # MPI would share memory


class Unavailable(Exception):
    """This machine, or this user, cannot make the link."""


@contextlib.contextmanager
def namespaces() -> Iterator[dict[str, str]]:
    """Make the link, and give the environment for ranks that are to use it."""
    with contextlib.ExitStack() as stack:
        try:
            holders = [stack.enter_context(_namespace()) for _ in range(2)]
            _run(f"ip link add {DEVICE} netns {holders[0]} type veth peer name {DEVICE} netns {holders[1]}")
            for host, holder in enumerate(holders, 1):
                inside = f"nsenter --net --target {holder}"
                _run(f"{inside} ip address add 10.0.0.{host}/30 dev {DEVICE}")
                _run(f"{inside} ip link set {DEVICE} up")
                _run(f"{inside} ip link set lo up")  # or a rank cannot reach its own address
                _run(f"{inside} {_throttling(1e9)}")
            for holder in holders:
                _await_carrier(holder)
        except OSError as error:
            raise Unavailable(f"it needs Linux, util-linux and iproute2 ({error})") from error
        yield {"BENCH_NAMESPACES": " ".join(map(str, holders)), "GLOO_SOCKET_IFNAME": DEVICE, **_OVER_TCP}


def throttle(bytes_per_second: float) -> None:
    """Limit what this rank sends."""
    _run(_throttling(bytes_per_second))


def sent_bytes() -> int:
    """All that this rank has sent over the link."""
    rows = (line.replace(":", " ").split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(row[9]) for row in rows if row[0] == DEVICE)


@contextlib.contextmanager
def _namespace() -> Iterator[int]:
    """The id of a process in a new network namespace. It has a /sys of its own, where MPI looks for devices."""
    script = "mount -t sysfs sysfs /sys && echo ready && exec cat"
    command, pipe = ["unshare", "--net", "--mount", "--propagation", "private", "sh", "-c", script], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        said = holder.stdout.readline().strip()
        if said != "ready":
            raise Unavailable(f"making a network namespace needs root ({said})")
        yield holder.pid


def _await_carrier(holder: int) -> None:
    """The kernel may take a second to report the link, and MPI passes over a device that is down."""
    for _ in range(100):
        if "state UP" in _run(f"nsenter --net --target {holder} ip link show {DEVICE}"):
            return
        time.sleep(0.05)
    raise Unavailable("the veth pair did not come up")


def _throttling(bytes_per_second: float) -> str:
    return f"tc qdisc replace dev {DEVICE} root tbf rate {8 * bytes_per_second:.0f}bit burst 256kb latency 100ms"


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{command}` failed ({done.stderr.strip()})")
    return done.stdout


if __name__ == "__main__":
    own = os.environ["BENCH_NAMESPACES"].split()[int(os.environ["PMI_RANK"])]
    os.execvp("nsenter", ["nsenter", "--net", "--mount", "--wd", "--target", own, sys.executable, *sys.argv[1:]])
