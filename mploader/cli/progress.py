"""A progress bar for commands that take a while, shown only on a terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_REFRESH_SECONDS = 0.1


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count so far. The rate is from its first call on."""
    console = Console(stderr=True)
    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    began = shown = time.perf_counter()
    first: int | None = None

    def update(count: int) -> None:
        nonlocal first, shown
        first = count if first is None else first
        if (now := time.perf_counter()) > shown + _REFRESH_SECONDS:
            speed, shown = f"{(count - first) / (now - began):,.0f} elements/s", now
            progress.update(bar, completed=count, description=speed, refresh=True)

    with progress:
        bar = progress.add_task("starting", total=total)
        yield update
