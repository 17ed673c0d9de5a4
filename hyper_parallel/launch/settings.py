"""The environment variables that configure a job."""

import math
import os
from collections.abc import Collection

from hyper_parallel.launch.faults import FAULTS
from hyper_parallel.transport.errors import LaunchError
from hyper_parallel.transport.process import JobSettings

DEFAULT_TIMEOUT = 1800.0
_NO, _YES = ("0", "false", "no", "off"), ("1", "true", "yes", "on")
MONITORED = (
    "_HYPER_PARALLEL_MONITORED"  # set for ranks that have a monitor, which ends the job when they exit with an error
)


def job_settings() -> JobSettings:
    return JobSettings(timeout(), checking(), MONITORED in os.environ, FAULTS, sampling())


def forced_transport(known: Collection[str]) -> str | None:
    """The transport that HYPER_PARALLEL_TRANSPORT names."""
    name = os.environ.get("HYPER_PARALLEL_TRANSPORT", "").strip().lower()
    if name and name not in known:
        raise LaunchError(f"HYPER_PARALLEL_TRANSPORT is {name!r}. Unset it, or use one of: {', '.join(known)}.")
    return name or None


def timeout() -> float:
    """The seconds for which a collective may wait."""
    text = os.environ.get("HYPER_PARALLEL_TIMEOUT", "").strip()
    try:
        seconds = float(text or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise LaunchError(f"HYPER_PARALLEL_TIMEOUT is {text!r}. Use a positive number of seconds, or inf for no limit.")
    return seconds


def checking() -> bool:
    """Whether ranks compare all their collectives and all their plain operands."""
    return _check() in _YES


def sampling() -> bool:
    """Whether ranks compare a sample of their plain operands, as they do by default."""
    return not _check()


def compiling() -> bool | None:
    """Whether dropout is compiled at once, or never. None leaves it until that pays."""
    text = os.environ.get("HYPER_PARALLEL_COMPILE", "").strip().lower()
    if text not in ("", *_NO, *_YES):
        raise LaunchError(
            f"HYPER_PARALLEL_COMPILE is {text!r}. Use 1 to compile dropout at once, 0 never to, or unset it to compile "
            "once that pays."
        )
    return text in _YES if text else None


def _check() -> str:
    text = os.environ.get("HYPER_PARALLEL_CHECK", "").strip().lower()
    if text not in ("", *_NO, *_YES):
        raise LaunchError(
            f"HYPER_PARALLEL_CHECK is {text!r}. Use 1 to compare all that the ranks do, 0 to compare nothing, or unset "
            "it to compare a sample of their plain tensors."
        )
    return text
