"""Runs as Markdown tables."""

from itertools import groupby
from statistics import median


def rate(run):
    return run["elements"] / run["seconds"]


def grouped(runs, *keys):
    key = lambda run: [run[name] for name in keys]  # noqa: E731
    order = list(map(key, runs))
    ranked = sorted(runs, key=lambda run: order.index(key(run)))
    return [list(group) for _, group in groupby(ranked, key)]


def tables(runs):
    lines = [
        "| Workload | Loader | Elements/s | Spread | CPU, us each | PSS, MB | First batch, s |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for group in grouped(runs, "workload", "loader", "variant"):
        rates, first = list(map(rate, group)), group[0]
        cells = [
            first["workload"],
            first["loader"],
            f"{median(rates):,.0f}",
            f"{(max(rates) - min(rates)) / median(rates):.0%}",
            f"{median(run['cpu'] / run['elements'] for run in group) * 1e6:,.2f}",
            f"{median(run['pss'] for run in group) / 1e6:,.0f}",
            f"{median(run['first_batch'] for run in group):.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
