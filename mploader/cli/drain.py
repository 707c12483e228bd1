"""Reading a loader to its end, for `run` and `demo`."""

import time
from itertools import islice
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mploader.cli.digest import Digest
from mploader.loader import Loader, session_of

_REFRESH_SECONDS = 0.1


def drain(loader: Loader, epochs: int = 1, limit: int | None = None) -> dict[str, Any]:
    """The loader's statistics and its output's digest. `limit` applies to each epoch."""
    digest, count = Digest(), 0
    session = session_of(loader)
    length = session.root.cardinality
    known = [bound for bound in (length, limit) if bound is not None and bound >= 0]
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
    session.stop_after(loader.epoch + epochs - 1)
    began = shown = time.perf_counter()
    with loader, progress:
        bar = progress.add_task("starting", total=min(known) * epochs if known else None)
        for _ in range(epochs):
            for element in islice(loader, limit):
                digest.add(element)
                count += 1
                if (now := time.perf_counter()) > shown + _REFRESH_SECONDS:
                    speed, shown = f"{count / (now - began):,.0f} elements/s", now
                    progress.update(bar, completed=count, description=speed, refresh=True)
        seconds = time.perf_counter() - began
        totals = {"seconds": seconds, "elements": count, "elements_per_second": count / seconds}
        session.start_workers()
        return loader.stats().to_dict() | totals | {"digest": digest.hexdigest()}
