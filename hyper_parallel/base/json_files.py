"""Writes and reads the JSON files that users keep."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hyper_parallel.base.tree import Json, JsonObject

Stored = TypeVar("Stored")


def saved(text: str, path: str | os.PathLike[str] | None) -> str:
    """`text`, which is also written to `path` if there is one."""
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def parsed(text: str | bytes) -> Json:
    """`json.loads`, which takes an editor's byte order mark only in bytes."""
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_once)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{error.msg}: line {error.lineno} column {error.colno}. JSON has straight double quotes, [lists], null "
            "and true, and neither comments nor a comma after the last item."
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(f"Byte {error.start} is not {error.encoding}. Save it as UTF-8.") from error


def _once(pairs: list[tuple[str, Any]]) -> JsonObject:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"It names {next(key for key in keys if keys.count(key) > 1)!r} twice. Keep one.")
    return dict(pairs)


def pop_format(fields: JsonObject, known: int) -> None:
    """Take out the number of the format, which people may leave out."""
    if (found := fields.pop("format", known)) != known:
        remedy = "Upgrade hyper_parallel" if type(found) is int and found > known else "Write that, as a number"
        raise ValueError(f"Its format is {found!r}, and this release reads {known}. {remedy}.")


def loaded(path: str | os.PathLike[str], parse: Callable[[bytes], Stored], fault: str, source: str) -> Stored:
    """What `parse` makes of a file. Errors say that the file has the `fault`, or from what `source` to get one."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. {source}.")
    try:
        return parse(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} {fault}: {str(error).rstrip('.')}.") from error
