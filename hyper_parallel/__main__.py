"""``python -m hyper_parallel`` is the ``hyper-parallel`` command."""

import sys

from hyper_parallel.cli.main import main

sys.exit(main())
