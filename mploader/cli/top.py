"""`mploader top`: the loaders of running jobs, as they are doing now."""

import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from mploader.errors import Error
from mploader.terminal import printable
from mploader.tools.profiling import tables
from mploader.tools.profiling.stats import Figures, between
from mploader.tools.profiling.tables import percent, rate
from mploader.tools.profiling.units import plural
from mploader.tools.sharing import control

_INTERVAL_SECONDS = 1.0

Sample = dict[tuple[int, int], tuple[float, Figures]]


def _sample(pid: int | None) -> Sample:
    sample: Sample = {}
    for job in control.job_pids() if pid is None else [pid]:
        with suppress(Error) if pid is None else nullcontext():
            sample |= {(job, stats["id"]): (time.monotonic(), stats) for stats in control.ask(job)}
    return sample


def screens(pid: int | None) -> Iterator[RenderableType]:
    """One a second, for as long as there is something to show."""
    earlier = _sample(pid)
    if not earlier:
        raise Error(f"no loader of yours is running on this machine{control.UNSEEN}")
    while earlier:
        time.sleep(_INTERVAL_SECONDS)
        later: Sample = {}
        with suppress(Error):
            later = _sample(pid)
        parts: list[RenderableType] = []
        for key, (now, stats) in (later or earlier).items():
            then, before = earlier.get(key, (now, stats))
            recent = between(before, stats, now - then) if now > then else stats
            parts += _loader(key[0], recent)
        yield Group(*parts[:-1])
        earlier = later


def _loader(pid: int, stats: Figures) -> list[RenderableType]:
    count = len(stats["workers"])
    title = f"pid {pid}" + (f", {printable(stats['name'])}" if stats["name"] else "")
    title += f": {count} worker{'s' * (count != 1)}{' (auto)' * stats['auto']}"
    rates = (
        f"{rate(stats['elements_per_second'])} {plural(tables.unit_of(stats))} a second; the consumer waits "
        f"{percent(stats['consumer']['wait_fraction'])} of the time."
    )
    workers: list[RenderableType] = [tables.worker_table(stats["workers"]), ""] if count else []
    mixed = stats.get("mixtures")  # The job may run an older release.
    mixtures: list[RenderableType] = [tables.mixture_table(mixed), ""] if mixed else []
    return [
        Text(title, style="bold"),
        *map(Text, [rates, *tables.traffic_lines(stats)]),
        "",
        *workers,
        *mixtures,
        tables.op_table(stats),
        "",
    ]


def watch(pid: int | None, once: bool) -> None:
    console, shown = Console(), screens(pid)
    if once or not console.is_terminal:
        console.print(next(shown))
        return
    with (
        suppress(KeyboardInterrupt),
        Live(next(shown), console=console, auto_refresh=False) as live,
    ):
        live.refresh()
        for screen in shown:
            live.update(screen, refresh=True)
