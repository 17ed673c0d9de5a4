"""Which threads the gloo engine keeps from preempting others, and for how long."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import pytest

from hyper_parallel.transport.gloo_threads import DeferringThreads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")


@contextlib.contextmanager
def thread_named(name):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    task = Path(f"/proc/self/task/{thread.native_id}")
    try:
        (task / "comm").write_text(name)
        yield thread.native_id
    finally:
        done.set()
        while task.exists():
            time.sleep(0.001)


def test_only_gloos_threads_defer_and_only_in_the_block():
    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(thread_named(name)) for name in ("gloo_tcp_loop", "gloo_tcp_loop", "other")]
        os.sched_setscheduler(threads[1], os.SCHED_IDLE, os.sched_param(0))
        before = list(map(os.sched_getscheduler, threads))
        with thread_named("gloo_tcp_loop"):  # which has ended when the block begins
            deferring = DeferringThreads()
        with deferring:
            assert list(map(os.sched_getscheduler, threads)) == [os.SCHED_BATCH, *before[1:]]
        assert list(map(os.sched_getscheduler, threads)) == before
