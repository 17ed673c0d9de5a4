"""Parsers for the values that several commands take."""

import argparse
import math
import re
from typing import Any, TypeAlias

from hyper_parallel.layout import DeviceMesh

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"
"""What a command adds its parser to."""

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MAX_RANKS = 2**20
_DEFAULT_NAMES = {1: ("tp",), 2: ("dp", "tp"), 3: ("dp", "sp", "tp")}
_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgt])(ib?|b)?|b|bytes)?")
_AXIS = re.compile(r"(?:([A-Za-z_]\w*)=)?([0-9]+)")
# An x separates sizes when it follows one and does not begin the name of an axis such as x or xy.
_SEPARATOR = re.compile(r"(?<=[0-9])\s*[xX*](?:\s+|(?=[0-9]))|\s*,\s*|\s+")
_NAMED_PRODUCT = re.compile(r"(=[0-9]+)[xX*](?=[A-Za-z_])")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def dtype_name(text: str) -> str:
    return DTYPES.get(text.lower(), text.lower())


def parse_size(text: str) -> float:
    """Bytes. As on a data sheet GB is 10**9 and GiB is 2**30, which a bare G is too, as for other commands."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or not 0 < float(match[1]) < math.inf or (not match[2] and float(match[1]) < 1e4):
        raise ValueError(
            f"Cannot read the size {text!r}. Write a positive number and its unit, as in 80GiB or 79.5 GB."
        )
    base = 1000 if match[3] == "b" else 1024
    return float(match[1]) * base ** " kmgt".index(match[2] or " ")


def parse_mesh(text: str) -> DeviceMesh:
    """The mesh that `text` describes, as in ``dp=2,tp=2``, ``dp=2 tp=2`` or ``2x2``.

    One unnamed size is the axis tp, two are dp and tp, and three are dp, sp and tp.
    """
    tidy = _NAMED_PRODUCT.sub(r"\1,", re.sub(r"\s*=\s*", "=", text.strip()))
    names, sizes = [], []
    for part in _SEPARATOR.split(tidy):
        match = _AXIS.fullmatch(part)
        if match is None:
            raise _error(text, f"{part!r} is neither a size nor NAME=SIZE")
        if int(match[2]) == 0:
            raise _error(text, f"{part!r} has no ranks")
        if match[1] is not None and match[1] in names:
            raise _error(text, f"it names {match[1]} twice")
        names.append(match[1])
        sizes.append(int(match[2]))
    if any(names) and not all(names):
        raise _error(text, "only some of its axes have names")
    if not any(names) and len(sizes) not in _DEFAULT_NAMES:
        raise _error(text, f"{len(sizes)} axes need names")
    if math.prod(sizes) > _MAX_RANKS:
        raise _error(text, f"it has {math.prod(sizes)} ranks, and the limit is {_MAX_RANKS}")
    return DeviceMesh(sizes, names if all(names) else _DEFAULT_NAMES[len(sizes)])


def _error(text: str, problem: str) -> ValueError:
    return ValueError(f"Cannot read the mesh {text!r}: {problem}. Write it like dp=2,tp=2 or 2x2.")
