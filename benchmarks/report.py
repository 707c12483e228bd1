"""Runs as Markdown tables and as a chart."""

from statistics import median
from typing import NamedTuple

from benchmarks.jobs import JOBS
from benchmarks.loaders import LOADERS
from benchmarks.workloads import WORKLOADS


class Row(NamedTuple):
    workload: str
    loader: str
    variant: str
    runs: list

    @property
    def name(self):
        return self.loader if self.variant == "default" else f"{self.loader}, {self.variant}"

    @property
    def kind(self):
        loops = JOBS[self.workload].loops if self.workload in JOBS else ("loop",)
        return "bare loop" if self.loader in loops else "loader"

    @property
    def rates(self):
        return [run["elements"] / run["seconds"] for run in self.runs]

    @property
    def rate(self):
        return median(self.rates)

    def against(self, other):
        """The ratio of the medians, and the range of the ratios of runs made side by side."""
        ratios = [a / b for a, b in zip(self.rates, other.rates, strict=False)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        return f"{self.rate / other.rate:.2f}x{spread}"

    def middle(self, key):
        return median(run[key] for run in self.runs)


def rows_by_workload(runs):
    groups = {}
    for run in runs:
        key = run["workload"], run["loader"], run["variant"]
        groups.setdefault(key[0], {}).setdefault(key, Row(*key, [])).runs.append(run)
    return {workload: list(rows.values()) for workload, rows in groups.items()}


def markdown(headers, rows, left):
    rule = ["---"] * left + ["--:"] * (len(headers) - left)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headers, rule, *rows])


def _details(row):
    rate = f"{row.rate:,.0f}"
    if row.runs[0]["wait"] is not None:
        rate += f" (waits {row.middle('wait') * 1000:.2f} ms)"
    return [
        row.workload,
        row.name,
        row.kind,
        rate,
        f"{(max(row.rates) - min(row.rates)) / row.rate:.0%}",
        f"{row.middle('cpu') / row.middle('elements') * 1e6:,.2f}",
        f"{row.middle('own cpu a batch') * 1e6:,.0f}",
        f"{row.middle('pss') / 1e6:,.0f}",
        f"{row.middle('first_batch'):.2f}",
    ]


def _comparison(rows):
    ours = next(row for row in rows if row.loader == "mploader")
    peers = [row for row in rows if LOADERS[row.loader].is_peer]

    def against(rivals):
        best = max(rivals, key=lambda row: row.rate, default=None)
        return f"{ours.against(best)} {best.name}" if best else "-"

    ideal = WORKLOADS[ours.workload].ideal
    return [
        ours.workload,
        f"{ours.rate:,.0f}",
        against([row for row in peers if row.loader == "torch"]),
        against(peers),
        f"{ours.rate / ideal:.0%} of ideal"
        if ideal
        else against([r for r in rows if r.loader == "loop"]),
    ]


def _fastest_peers(rows):
    """The fastest loader and the fastest bare loop beside ours, or None where the job has none."""
    return [
        max((row for row in rows[1:] if row.kind == kind), key=lambda row: row.rate, default=None)
        for kind in ("loader", "bare loop")
    ]


def _job_comparison(rows):
    ours = rows[0]
    cells = [ours.workload, f"{ours.rate:,.0f}"]
    for peer in _fastest_peers(rows):
        cells += [peer.name, ours.against(peer)] if peer else ["-", "-"]
    return [*cells, f"{1 / ours.middle('own cpu a batch'):,.0f}"]


def _jobs(runs):
    """The rows of each whole job. Jobs that have a loader among their peers come first."""
    groups = [rows for name, rows in rows_by_workload(runs).items() if name in JOBS]
    return sorted(groups, key=lambda rows: _fastest_peers(rows)[0] is None)


def tables(runs):
    groups = rows_by_workload(runs).values()
    jobs = [_job_comparison(rows) for rows in _jobs(runs)]
    ratios = [
        _comparison(rows)
        for rows in groups
        if rows[0].workload in WORKLOADS and any(row.loader == "mploader" for row in rows)
    ]
    summary = [
        "Workload",
        "mploader, per s",
        "Against torch",
        "Against the fastest peer",
        "Baseline",
    ]
    details = ["Workload", "Loader", "Kind", "Per s", "Spread", "CPU, us each"]
    details += ["Trainer's CPU, us a batch", "PSS, MB", "First batch, s"]
    all_rows = [_details(row) for rows in groups for row in rows]
    job_summary = [
        "Job",
        "mploader, per s",
        "Fastest loader",
        "Ratio to it",
        "Fastest bare loop",
        "Ratio to it",
        "Ceiling, batches per s",
    ]
    parts = [(job_summary, jobs, 1), (summary, ratios, 1), (details, all_rows, 3)]
    return "\n\n".join(markdown(*part) for part in parts if part[1])


def _bar(x, y, ours, peer, colour):
    """Our rate over the peer's. A tick stands at 1x, and a bar is cut off at 4x."""
    ratio = ours.rate / peer.rate
    return (
        f'<text x="{x}" y="{y}">{peer.name.partition(",")[0]}</text>'
        f'<rect x="{x + 90}" y="{y - 11}" width="{55 * min(ratio, 4):.0f}" height="13" fill="{colour}"/>'
        f'<rect x="{x + 145}" y="{y - 15}" width="1" height="21"/>'
        f'<text x="{x + 96 + 55 * min(max(ratio, 1), 4):.0f}" y="{y}">{ratio:.2f}x</text>'
    )


def chart(runs):
    """For each whole job, mploader's rate over that of the fastest loader and the fastest bare loop."""
    columns = [(150, "Against the fastest loader", "#2a6fb0")]
    columns += [(530, "Against the fastest bare loop, which is the limit", "#aab3bc")]
    parts = [f'<text x="{x}" y="48" font-weight="700">{title}</text>' for x, title, _ in columns]
    jobs = _jobs(runs)
    for index, rows in enumerate(jobs):
        y = 72 + 21 * index
        parts.append(f'<text x="15" y="{y}" font-weight="700">{rows[0].workload}</text>')
        for (x, _, colour), peer in zip(columns, _fastest_peers(rows), strict=True):
            if peer:
                parts.append(_bar(x, y, rows[0], peer, colour))
    height = 68 + 21 * len(jobs)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" '
        f'font-size="12" fill="#1d262e">\n<rect width="900" height="{height}" fill="#fff"/>\n'
        '<text x="15" y="22" font-size="14">The rate of mploader over that of each peer at its best. '
        "The tick is at 1x, and bars end at 4x.</text>\n" + "\n".join(parts) + "\n</svg>\n"
    )
