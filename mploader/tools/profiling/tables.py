"""Statistics as text and tables for a terminal of 80 columns."""

import io
from collections.abc import Iterable, Sequence
from statistics import mean

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from mploader.terminal import printable
from mploader.tools.profiling.stats import Figures
from mploader.tools.profiling.units import ELEMENT, counted, plural


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def unit_of(figures: Figures, key: str = "unit") -> str:
    """`mploader top` may show a job of an older release, which names none."""
    return str(figures.get(key, ELEMENT))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)
) -> Table:
    """Cells are plain text, never markup. Columns are right-aligned, apart from those in `left`."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, header in enumerate(headers):
        if index in left:
            result.add_column(header, overflow="fold")
        else:
            result.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def worker_table(workers: list[Figures]) -> Table:
    restarts = any(worker["restarts"] for worker in workers)
    headers = [
        "worker",
        "pid",
        plural(unit_of(workers[0])),
        "per s",
        "bytes/s",
        "busy",
        "held",
        "CPU",
        "PSS",
    ]
    rows = [
        [
            f"{worker['index']}{f' ({count}x)' if (count := worker['restarts']) else ''}",
            worker["pid"],
            f"{worker['elements']:,}",
            rate(worker["elements_per_second"]),
            size(worker["bytes_per_second"]),
            *(percent(worker[f"{key}_fraction"]) for key in ("busy", "held_back", "cpu")),
            size(worker["pss_bytes"]),
        ]
        for worker in workers
    ]
    result = table(headers, rows)
    if restarts:
        result.caption, result.caption_justify = "(2x): restarted twice", "left"
    return result


def op_table(stats: Figures) -> Table:
    sending = {"name": "(sending results)", "seconds": stats["transport_seconds"]}
    ops = [*stats["ops"], sending] if stats["workers"] else stats["ops"]
    total = sum(op["seconds"] for op in ops) or 1.0
    rows = [
        [
            op["name"],
            duration(op["seconds"]),
            percent(op["seconds"] / total),
            *(_passed(op, side) for side in ("in", "out")),
        ]
        for op in ops
    ]
    return table(["op", "own time", "share", "in", "out"], rows)


def _passed(op: Figures, side: str) -> str:
    count = op.get(f"elements_{side}")
    return counted(count, unit_of(op, f"unit_{side}")) if count else "-"


def mixture_table(inputs: list[Figures]) -> Table:
    rows = [
        [
            each["name"],
            f"{each['elements']:,}",
            f"{each['size']:,}" if isinstance(each["size"], int) else rate(each["size"]),
            f"{each['share']:.1%}",
            f"{each['passes']:,.2f}",
        ]
        for each in inputs
    ]
    return table(["mixed in this run", "elements", "size", "share", "passes (at least)"], rows)


def work_rows(profile: Figures) -> list[Figures]:
    return [
        *profile["ops"],
        profile["sending"] | {"name": "(sending results)", "unit": profile["unit"], "side": "out"},
    ]


def for_each(op: Figures) -> str:
    return f"{op['unit']} {op['side']}"


def profile_report(profile: Figures) -> RenderableType:
    best = max(run["elements_per_second"] for run in profile["runs"])
    runs = [
        [
            f"{run['worker_count']}{' *' * (run['worker_count'] == profile['recommended_workers'])}",
            rate(run["elements_per_second"]),
            "\N{FULL BLOCK}" * round(24 * run["elements_per_second"] / best),
            percent(run["consumer"]["wait_fraction"]),
            percent(mean(w["busy_fraction"] for w in run["workers"])) if run["workers"] else "-",
        ]
        for run in profile["runs"]
    ]
    ops = [
        [op["name"], duration(op["seconds_per_element"]), for_each(op), percent(op["share"])]
        for op in work_rows(profile)
    ]
    return Group(
        table(
            ["workers", f"{plural(profile['unit'])}/s", "", "consumer waits", "workers busy"],
            runs,
            left=(0, 2),
        ),
        "",
        table(["op", "time", "for each", "share"], ops, left=(0, 2)),
        "",
        *(Text(printable(line)) for line in profile["verdict"]),
    )


def summary(stats: Figures) -> Text:
    consumer = stats["consumer"]
    lines = [
        f"{counted(stats['elements'], stats['unit'])} in {duration(stats['seconds'])}: "
        f"{rate(stats['elements_per_second'])} a second.",
        f"The consumer waited {percent(consumer['wait_fraction'])} of the time "
        f"(median {duration(consumer['wait_p50_seconds'])}, "
        f"99th percentile {duration(consumer['wait_p99_seconds'])}).",
    ]
    if stats["tokens_per_second"]:
        lines.append(
            f"Tokens: {rate(stats['tokens_per_second'])} a second. "
            f"Padding: {stats['padding_fraction']:.1%} of all places."
        )
    if stats["skipped"] or stats["restarts"]:
        lines.append(
            f"Skipped elements: {stats['skipped']:,}. Worker restarts: {stats['restarts']:,}."
        )
    return Text("\n".join(lines + traffic_lines(stats)))


def traffic_lines(stats: Figures) -> list[str]:
    remote = stats["remote"]
    if not any(remote.values()):
        return []
    return [
        f"Fetched {size(remote['bytes'])} in {remote['requests']:,} requests, with {remote['retries']:,} "
        f"retries. Cache hits: {remote['cache_hits']:,} ({size(remote['cache_bytes'])})."
    ]


def stats_report(stats: Figures) -> RenderableType:
    parts: list[RenderableType] = [summary(stats)]
    if stats["workers"]:
        parts += ["", worker_table(stats["workers"])]
    parts += ["", op_table(stats)]
    if stats["mixtures"]:
        parts += ["", mixture_table(stats["mixtures"])]
    if stats["slowest"]:
        rows = [
            [slow["op"], slow["source"], duration(slow["seconds"])] for slow in stats["slowest"]
        ]
        parts += ["", table(["slowest calls", "on", "time"], rows, left=(0, 1))]
    return Group(*parts)


def as_text(report: RenderableType) -> str:
    output = io.StringIO()
    Console(file=output, width=80, color_system=None, force_jupyter=False).print(report)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
