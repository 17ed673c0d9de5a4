"""Writes and reads the JSON files that users keep."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hyper_parallel.base.tree import Json

Stored = TypeVar("Stored")


def saved(text: str, path: str | os.PathLike[str] | None) -> str:
    """`text`, which is also written to `path` if there is one."""
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def parsed(text: str | bytes, **options: Any) -> Json:
    """`json.loads`, which takes an editor's byte order mark only in bytes."""
    return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, **options)


def loaded(path: str | os.PathLike[str], parse: Callable[[bytes], Stored], fault: str, source: str) -> Stored:
    """What `parse` makes of a file. Errors say that the file has the `fault`, or from what `source` to get one."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. {source}.")
    try:
        return parse(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} {fault}: {str(error).rstrip('.')}.") from error
