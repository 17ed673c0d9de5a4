import atexit
import functools
import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.support import processes, tracing

tracing.install()

import pytest
from _pytest.assertion import rewrite

from hyper_parallel.dispatch import fallback, registry
from tests.support.frameworks import FRAMEWORKS, Tensors
from tests.support.spoiling import Spoiler

collect_ignore = ["device"]  # unless it is asked for; test_device_suite.py runs it in a process of its own

gc.set_threshold(100_000)  # a full collection walks the millions of objects that the frameworks load
atexit.register(gc.freeze)  # and so would the interpreter as it ends
rewrite.rewrite_asserts = functools.partial(tracing.measuring, False, rewrite.rewrite_asserts)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all tests on real ranks, since they share jobs. The others are dealt out by file."""
    for item in items:
        on_ranks = item.get_closest_marker("processes")
        item.add_marker(pytest.mark.xdist_group("processes" if on_ranks else item.nodeid.partition("::")[0]))
        if on_ranks:
            item.add_marker(pytest.mark.timeout(2 * processes.JOB_SECONDS))


def pytest_runtest_setup(item):
    processes.is_marked = bool(item.get_closest_marker("processes"))


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    return (yield from tracing.measuring_hook(False))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    """Coverage is measured in tests and as their fixtures are set up, and not in pytest between them."""
    return (yield from tracing.measuring_hook(False))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_fixture_setup():
    return (yield from tracing.measuring_hook(True))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pyfunc_call(pyfuncitem):
    return (yield from tracing.measuring_hook(not pyfuncitem.get_closest_marker("unmeasured")))


@pytest.fixture(autouse=True)
def _fresh_state():
    """Ops that a test registers end with it, and every test may see the first warning of a fallback."""
    yield
    for name in list(registry.user_ops):
        registry.unregister(name)
    fallback.warned.clear()


@pytest.fixture(autouse=True)
def spoiler():
    """Fails a test that writes what a started collective sends, or that never waits for one."""
    with pytest.MonkeyPatch.context() as patch:
        spoiler = Spoiler().install(patch)
        yield spoiler
    assert not spoiler.unfinished, "started, but never waited for"


@pytest.fixture(params=FRAMEWORKS)
def fw(request):
    """Each framework in turn."""
    return Tensors(request.param)


def pytest_addoption(parser):
    parser.addoption("--without-mindspore", action="store_true", help="skip a test once it imports MindSpore in vain")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (ModuleNotFoundError, pytest.fail.Exception) as error:  # the second is from within `pytest.warns`
        is_missing = "mindspore" in (getattr(each, "name", None) for each in (error, error.__context__))
        if is_missing and item.config.getoption("--without-mindspore"):
            pytest.skip("needs MindSpore")
        raise
