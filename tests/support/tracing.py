"""Keeps coverage's tracer, which makes all Python two to three times slower, off code where it has nothing to find.

The tracer keeps a stack of frames, so it must be taken off and put back in the same one.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

_tracer = None


def measuring(is_wanted, function, *args):
    """``function(*args)``, with this thread's coverage measured or not."""
    before = sys.gettrace()
    switches = _tracer is not None and before in (None, _tracer)  # each thread has its own
    if switches:
        sys.settrace(_tracer if is_wanted else None)
    try:
        return function(*args)  # from one line, since ranks compare their stacks
    finally:
        if switches:
            sys.settrace(before)


def measuring_hook(is_wanted):
    """The same, as the body of a wrapper for one of pytest's hooks."""
    if _tracer is None:
        return (yield)
    before = sys.gettrace()
    sys.settrace(_tracer if is_wanted else None)
    try:
        return (yield)
    finally:
        sys.settrace(before)


def install():
    """If coverage is being measured, leave out the imports of libraries, and forked processes."""
    global _tracer
    if _tracer is not None or type(sys.gettrace()).__name__ != "CTracer":
        return
    _tracer, execute = sys.gettrace(), SourceFileLoader.exec_module

    def exec_module(loader, module):
        is_ours = module.__name__.startswith("hyper_parallel")
        if is_ours or _is_library(loader.path):
            return measuring(is_ours, execute, loader, module)
        return execute(loader, module)

    SourceFileLoader.exec_module = exec_module
    # Coverage wraps `os._exit`, and each worker that a data loader forks would write all its parent's data again.
    os.register_at_fork(after_in_child=lambda: setattr(os, "_exit", sys.modules[os.name]._exit))


def _is_library(path):
    return path.startswith((sys.prefix, sys.base_prefix)) or "site-packages" in path
