"""Python runs this first in each process that a test starts, where starting and ending cost more than the work."""

import atexit
import gc
import os

gc.set_threshold(100_000)  # both as in conftest.py
atexit.register(gc.freeze)

# Measuring coverage doubles the time that a rank takes. A root and one other rank run what the rest would.
_RANK = os.environ.get("PMI_RANK") or os.environ.get("RANK") or os.environ.get("MS_NODE_ID", "0")
if "DEFERRED_COVERAGE_CONFIG" in os.environ and _RANK in ("0", "1"):
    import coverage

    from tests.support import tracing

    os.environ["COVERAGE_PROCESS_CONFIG"] = os.environ["DEFERRED_COVERAGE_CONFIG"]
    coverage.process_startup()
    del os.environ["COVERAGE_PROCESS_CONFIG"]
    tracing.install()
