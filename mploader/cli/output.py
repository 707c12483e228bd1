"""Writing to the terminal, with a progress bar, or to a program that reads JSON."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_REFRESH_SECONDS = 0.1


def show(*parts: RenderableType) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(part)


@contextmanager
def json_output(enabled: bool) -> Iterator[Callable[[Any], None]]:
    """Gives a function that prints the document. What else is printed goes to standard error.

    The descriptor itself is redirected, and for good, since workers and exit handlers print too.
    """
    if not enabled:
        yield print
        return
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as output:
        os.dup2(2, 1)
        yield lambda document: print(json.dumps(document, indent=2), file=output)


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
