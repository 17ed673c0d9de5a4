"""Records of the communication that a piece of code causes. While no trace is active, nothing here runs."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from hyper_parallel.base import DType
from hyper_parallel.base.callsite import running_module, user_line
from hyper_parallel.base.display import as_html, as_text, readable_bytes
from hyper_parallel.base.json_files import saved
from hyper_parallel.layout import current_rank
from hyper_parallel.transport.base import Collective


@dataclasses.dataclass(frozen=True)
class Record:
    """One collective, or (with the kind "fallback") one op that had no rule."""

    kind: str
    axes: tuple[str, ...]
    bytes: int  # payload received, summed over all ranks
    op: str
    reason: str
    where: str  # the user's "file:line"; in a backward pass, that of the forward op
    module: str  # the path of the layer within its model
    start: float = dataclasses.field(default=0.0, compare=False)  # seconds since the epoch
    seconds: float = dataclasses.field(
        default=0.0, compare=False
    )  # until the host has waited; a device may take longer


class Trace:
    """Collects the collectives and fallbacks of the whole process, backward threads included, while it is entered."""

    def __init__(self) -> None:
        self._records: list[Record] = []

    @property
    def collectives(self) -> list[Record]:
        return [record for record in self._records if record.kind != "fallback"]

    @property
    def fallbacks(self) -> list[str]:
        """The names of the ops that had no rule, once for each call."""
        return [record.op for record in self._records if record.kind == "fallback"]

    @property
    def bytes(self) -> int:
        return sum(record.bytes for record in self._records)

    def __enter__(self) -> "Trace":
        active_traces.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        active_traces.remove(self)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The trace as JSON, which is also written to `path` if there is one."""
        collectives = list(map(dataclasses.asdict, self.collectives))
        return _saved({"bytes": self.bytes, "collectives": collectives, "fallbacks": self.fallbacks}, path)

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """The same in the format of chrome://tracing and Perfetto, with this process's rank as the process id."""
        events = [
            {
                "name": f"{record.kind} for {record.op}",
                "cat": record.kind,
                "ph": "X",
                "ts": record.start * 1e6,
                "dur": record.seconds * 1e6,
                "pid": current_rank() or 0,
                "tid": 0,
                "args": dataclasses.asdict(record),
            }
            for record in self._records
        ]
        return _saved({"traceEvents": events}, path)

    def __rich__(self) -> Any:
        from rich import box
        from rich.table import Column, Table
        from rich.text import Text

        summary = f"collectives: {len(self.collectives)}, received: {readable_bytes(self.bytes)}"
        summary += f", FALLBACKS: {len(self.fallbacks)}" if self.fallbacks else ""
        if not self._records:
            return Text(summary)
        columns = [Column(name, overflow="fold") for name in ("collective", "axes", "op", "line", "module", "reason")]
        columns.insert(1, Column("bytes", justify="right", no_wrap=True))
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, caption=summary, caption_justify="left")
        for record in self._records:
            is_fallback = record.kind == "fallback"
            cells = ("!! FALLBACK", "") if is_fallback else (record.kind, readable_bytes(record.bytes))
            place = (",".join(record.axes), record.op, os.path.basename(record.where), record.module, record.reason)
            table.add_row(*map(Text, cells + place), style="bold red" if is_fallback else None)
        return table

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def _saved(content: dict[str, Any], path: str | os.PathLike[str] | None) -> str:
    return saved(json.dumps(content, indent=1), path)


class Profiler(NamedTuple):
    """A framework's profiler."""

    is_on: Callable[[], bool]
    range: Callable[[str], contextlib.AbstractContextManager[object]]


profilers: list[Profiler] = []
active_traces: list[Trace] = []
forward_site: ContextVar[tuple[str, str] | None] = ContextVar("forward_site", default=None)


def trace() -> Trace:
    """``with hp.trace() as t:`` records in `t` every collective and fallback of the block."""
    return Trace()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A block whose collectives are not real, and which no trace sees."""
    traces, active_traces[:] = list(active_traces), []
    try:
        yield
    finally:
        active_traces[:] = traces


@contextlib.contextmanager
def repeating(times: int) -> Iterator[None]:
    """A block of a dry run that stands for so many more like it, which follow it."""
    lengths = [(each._records, len(each._records)) for each in active_traces]
    yield
    for records, length in lengths:
        records += records[length:] * times


def is_observed() -> bool:
    """Whether a trace or a framework's profiler is on."""
    for profiler in profilers:
        if profiler.is_on():
            return True
    return bool(active_traces)


class Observed:
    """A collective that is beginning, as traces and profilers see it."""

    def __init__(self, collective: Collective, dtype: DType) -> None:
        kind, axes, elements, op, reason, *_ = collective
        nbytes, site = elements * dtype.itemsize, _site() if active_traces else ("", "")
        self._record = Record(kind, axes, nbytes, op, reason, *site, time.time())
        self._label = f"{kind}{' over ' if axes else ''}{', '.join(axes)}, {nbytes} bytes, for {op}"
        _add(self._record)

    @contextlib.contextmanager
    def running(self, phase: str = "") -> Iterator[None]:
        """The host works on it, or waits for it, in this block."""
        with contextlib.ExitStack() as ranges:
            for profiler in profilers:
                if profiler.is_on():
                    ranges.enter_context(profiler.range(f"hp::{phase}{self._label}"))
            try:
                yield
            finally:
                vars(self._record)["seconds"] = time.time() - self._record.start  # frozen for all others


def record_fallback(name: str) -> None:
    _add(Record("fallback", (), 0, name, f"{name} has no rule, so it runs on whole tensors", *_site(), time.time()))


def traced_from_here(backward: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`backward`, with its collectives put down to the line and layer that are running now."""
    if not active_traces:
        return backward
    site = _site()

    def run(grads: Any) -> Any:
        token = forward_site.set(site)
        try:
            return backward(grads)
        finally:
            forward_site.reset(token)

    return run


def _site() -> tuple[str, str]:
    line, module = forward_site.get() or (user_line(), running_module())
    return line or user_line(), module


def _add(record: Record) -> None:
    for each in active_traces:
        each._records.append(record)
