"""The ``hyper-parallel`` command.

A subcommand is a module of this package with a ``register(subparsers)`` function. That adds its parser and sets
``handler``, which takes the parsed arguments and returns the exit status, or None for success.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import hyper_parallel
from hyper_parallel import cli
from hyper_parallel.transport.errors import JobFailed

_EXAMPLES = """examples:
  hyper-parallel demo --mesh dp=2,tp=2       generate text with a sharded GPT-2
  hyper-parallel run -n 4 train.py --lr 0.1  run a script on four local ranks
  hyper-parallel show --mesh dp=2,tp=3 --shape 5,7 --layout dp,tp
  hyper-parallel plan config.json --devices 64 --per-node 8 --memory 80GiB
  hyper-parallel calibrate -n 4              measure this machine, for the time of a step
  hyper-parallel export checkpoint/ model/   write a checkpoint as whole tensors
  hyper-parallel info                        see which frameworks and engines are installed

`hyper-parallel COMMAND --help` describes a command. HYPER_PARALLEL_DEBUG=1 adds the traceback to an error."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"formatter_class": argparse.RawDescriptionHelpFormatter, **settings})

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hyper-parallel", description="Distributed tensors for MindSpore, PyTorch and NumPy.", epilog=_EXAMPLES
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {hyper_parallel.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(cli.__path__):
        module = importlib.import_module(f"{cli.__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can put right is reported without a traceback."""
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.handler(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        if os.environ.get("HYPER_PARALLEL_DEBUG", "0") not in ("", "0"):
            raise
        print(f"hyper-parallel: error: {error}", file=sys.stderr)
        return error.status if isinstance(error, JobFailed) else 1
