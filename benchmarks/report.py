"""Runs as Markdown tables and as a chart."""

from statistics import median
from typing import NamedTuple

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


def _job_comparison(rows):
    ours, *peers = rows
    best = max(peers, key=lambda row: row.rate, default=ours)
    return [
        ours.workload,
        best.name,
        f"{ours.rate:,.0f}",
        f"{best.rate:,.0f}",
        ours.against(best),
        ours.against(peers[0]) if len(peers) > 1 else "-",
        f"{1 / ours.middle('own cpu a batch'):,.0f}",
    ]


def tables(runs):
    groups = rows_by_workload(runs).values()
    jobs = [_job_comparison(rows) for rows in groups if rows[0].workload not in WORKLOADS]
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
    details = ["Workload", "Loader", "Per s", "Spread", "CPU, us each"]
    details += ["Trainer's CPU, us a batch", "PSS, MB", "First batch, s"]
    all_rows = [_details(row) for rows in groups for row in rows]
    job_summary = [
        "Job",
        "Fastest peer",
        "mploader, per s",
        "Peer, per s",
        "Ratio",
        "To its plainest form",
        "Ceiling, batches per s",
    ]
    parts = [(job_summary, jobs, 2), (summary, ratios, 1), (details, all_rows, 2)]
    return "\n\n".join(markdown(*part) for part in parts if part[1])


def chart(runs):
    """For each whole job, mploader and its fastest peer."""
    groups = {name: rows for name, rows in rows_by_workload(runs).items() if name not in WORKLOADS}
    parts = []
    for index, (workload, rows) in enumerate(groups.items()):
        x, y = 15 + index % 4 * 220, 52 + index // 4 * 75
        pair = rows[0], max(rows[1:], key=lambda row: row.rate, default=rows[0])
        best = {row.name.partition(",")[0]: row.rate for row in pair}
        parts.append(f'<text x="{x}" y="{y}" font-weight="700">{workload}</text>')
        for line, (loader, rate) in enumerate(best.items(), 1):
            width, top = max(1, 50 * rate / max(best.values())), y + 18 * line
            colour = "#2a6fb0" if loader == "mploader" else "#aab3bc"
            parts.append(
                f'<text x="{x}" y="{top}">{loader}</text>'
                f'<rect x="{x + 82}" y="{top - 11}" width="{width:.0f}" height="13" fill="{colour}"/>'
                f'<text x="{x + 86 + width:.0f}" y="{top}">{rate:,.0f}</text>'
            )
    height = 45 + 75 * -(-len(groups) // 4)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" '
        f'font-size="12" fill="#1d262e">\n<rect width="900" height="{height}" fill="#fff"/>\n'
        '<text x="15" y="22" font-size="14">Elements a second; each peer at the best of its settings</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
