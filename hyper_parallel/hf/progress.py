"""One progress bar for a job."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column
from transformers.utils.logging import is_progress_bar_enabled

from hyper_parallel.launch.world import current_transport


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A function to tell of each further number of bytes. Rank 0 draws, unless `transformers`' bars are turned off."""
    is_shown = not current_transport().rank and is_progress_bar_enabled()
    sizes = DownloadColumn(table_column=Column(no_wrap=True))
    columns = TextColumn(title, markup=False), BarColumn(), sizes, TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True, quiet=not is_shown), disable=not is_shown) as bar:
        task = bar.add_task(title, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
