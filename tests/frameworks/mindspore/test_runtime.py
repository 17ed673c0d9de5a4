import pytest

from tests.support.frameworks import ms


@pytest.mark.parametrize(("value", "calls"), [("3", [3]), ("", []), ("0", []), ("4,2", [])])
def test_kernel_threads_follow_the_launchers_share_of_the_cores(value, calls, monkeypatch):
    from hyper_parallel.frameworks.mindspore import runtime

    asked = []
    monkeypatch.setattr(ms.device_context.cpu.op_tuning, "threads_num", asked.append)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    runtime.install()
    assert asked == calls
