"""The settings that MindSpore's CPU runtime needs to serve as a rank."""

import contextlib
import os

import mindspore as ms


def install() -> None:
    if ms.get_context("device_target") != "CPU":
        return
    # Asynchronous launch reports a kernel's error in some later op, and is far slower around collectives.
    ms.runtime.launch_blocking()
    # Launchers share out the cores through this variable, which MindSpore ignores. Its idle kernel threads spin,
    # and would take the cores of the other ranks.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads):
        with contextlib.suppress(RuntimeError):  # the program has chosen a number itself
            ms.device_context.cpu.op_tuning.threads_num(int(threads))
