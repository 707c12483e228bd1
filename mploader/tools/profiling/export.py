"""A profile as files: one self-contained web page, and a trace that Perfetto opens."""

from html import escape

from mploader.terminal import printable
from mploader.tools.profiling.stats import Figures
from mploader.tools.profiling.tables import duration, for_each, percent, rate, work_rows
from mploader.tools.profiling.units import plural

_WIDTH, _LEFT = 860, 90
_COLOURS = ["#2a6fb0", "#e08a1e", "#3a9a5c", "#9a5cb4", "#7a8691"]
_WAIT_COLOUR = "#c8453c"
_MOST_TRACKS = 32
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d262e; background: #fff;
       max-width: 860px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.8em 0 .4em }
.verdict { background: #eef4fa; border-left: 4px solid #2a6fb0; padding: .3em 1em }
.verdict p { margin: .4em 0 } svg { width: 100%; font-size: 13px } text { fill: #45515c }
table { width: 100%; border-collapse: collapse } th { color: #45515c; font-weight: 400 }
td, th { padding: .2em .6em .2em 0; text-align: right; white-space: nowrap }
td:first-child, th:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
td:last-child { width: 40% } td div { height: 14px; min-width: 1px }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .35em 0 1em }
"""


def html_text(value: object) -> str:
    return escape(printable(value))


def page(title: str, profile: Figures) -> str:
    runs = profile["runs"]
    shown = next(run for run in runs if run["worker_count"] == profile["recommended_workers"])
    shown = shown if shown["workers"] else max(runs, key=lambda run: run["worker_count"])
    ranked = sorted(profile["ops"], key=lambda op: -op["seconds"])
    names = list(dict.fromkeys(op["name"] for op in ranked))
    colours = {name: _COLOURS[min(index, len(_COLOURS) - 1)] for index, name in enumerate(names)}
    verdict = "".join(f"<p>{html_text(line)}</p>" for line in profile["verdict"])
    units = plural(profile["unit"]).capitalize()
    body = f"""<div class="verdict">{verdict}</div>
<h2>{units} a second, by number of workers</h2>{_curve(runs, profile["recommended_workers"])}
<h2>Time per op</h2>{_ops(work_rows(profile), colours)}
<h2>Timeline with workers={shown["worker_count"]}</h2>{_timeline(shown, colours)}"""
    return document(title, body)


def document(title: str, body: str, more_style: str = "") -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{html_text(title)}</title><style>{_STYLE}{more_style}</style>
<h1>{html_text(title)}</h1>{body}
</html>
"""


def _curve(runs: list[Figures], recommended: int) -> str:
    runs = sorted(runs, key=lambda run: run["worker_count"])
    top = max(run["elements_per_second"] for run in runs) or 1.0
    step = (_WIDTH - 40) / len(runs)
    points = [
        (20 + step * (i + 0.5), 190 - 160 * run["elements_per_second"] / top)
        for i, run in enumerate(runs)
    ]
    path = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
    parts = [
        f'<path d="M20 190H{_WIDTH - 20}" stroke="#c5ccd3"/>',
        f'<polyline points="{path}" fill="none" stroke="{_COLOURS[0]}" stroke-width="2"/>',
    ]
    for (x, y), run in zip(points, runs, strict=True):
        chosen = run["worker_count"] == recommended
        radius, colour = (7, _COLOURS[2]) if chosen else (4, _COLOURS[0])
        note = " (recommended)" if chosen else ""
        parts.append(
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{radius}" fill="{colour}"/>'
            f'<g text-anchor="middle" font-weight="{700 if chosen else 400}">'
            f'<text x="{x:.0f}" y="{y - 13:.0f}">{rate(run["elements_per_second"])}</text>'
            f'<text x="{x:.0f}" y="210">{run["worker_count"]}{note}</text></g>'
        )
    return f'<svg viewBox="0 0 {_WIDTH} 220" role="img" aria-label="Scaling curve">{"".join(parts)}</svg>'


def _ops(ops: list[Figures], colours: dict[str, str]) -> str:
    rows = [
        f"<tr><td>{html_text(op['name'])}<td>{duration(op['seconds_per_element'])}<td>{for_each(op)}"
        f"<td>{percent(op['share'])}"
        f'<td><div style="width:{op["share"]:.1%};background:{colours.get(op["name"], "#aab3bc")}"></div>'
        for op in ops
    ]
    return f"<table><tr><th>op<th>time<th>for each<th>share<th>{''.join(rows)}</table>"


def _timeline(run: Figures, colours: dict[str, str]) -> str:
    """Covers about forty turns a worker, so that single ones can be told apart."""
    tracks = min(run["worker_count"], _MOST_TRACKS) + 1
    lengths = sorted(span.seconds for span in run["timeline"] if span.worker >= 0)
    usual = lengths[len(lengths) // 2] if lengths else run["seconds"]
    window = min(run["seconds"], max(0.05, 40 * usual))
    scale, height = (_WIDTH - _LEFT) / window, 22 * tracks + 22
    labels = ["consumer", *(f"worker {index}" for index in range(tracks - 1))]
    parts = [f'<text y="{22 * row + 14}">{label}</text>' for row, label in enumerate(labels)]
    used = {"the consumer waits": _WAIT_COLOUR}
    for span in run["timeline"]:
        began = span.began - run["began"]
        start, stop = max(0.0, began), min(window, began + span.seconds)
        if start < stop and span.worker + 1 < tracks:
            colour = _WAIT_COLOUR
            if span.worker >= 0:
                colour = used.setdefault(span.label, colours.get(span.label, _COLOURS[-1]))
            parts.append(
                f'<rect x="{_LEFT + start * scale:.1f}" y="{22 * (span.worker + 1)}" height="18" '
                f'width="{max(0.4, (stop - start) * scale - 0.8):.1f}" fill="{colour}">'
                f"<title>{html_text(span.label)}: {duration(span.seconds)}</title></rect>"
            )
    parts.append(f'<text x="{_LEFT}" y="{height - 6}">0</text>')
    parts.append(f'<text x="{_WIDTH}" y="{height - 6}" text-anchor="end">{duration(window)}</text>')
    legend = "".join(
        f'<i style="background:{colour}"></i>{html_text(name)}' for name, colour in used.items()
    )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="Timeline">{"".join(parts)}</svg>'
        f"<p>Each bar is one turn of a worker, in the colour of its slowest op.{legend}</p>"
    )


def trace(runs: list[Figures]) -> Figures:
    """Each run is a process, with a track for the consumer and one for each worker."""
    events: list[Figures] = []
    origin = runs[0]["began"]
    for pid, run in enumerate(runs, 1):
        events.append(_name("process_name", f"workers={run['worker_count']}", pid=pid))
        tracks = {0: "consumer"} | {w["index"] + 1: f"worker {w['index']}" for w in run["workers"]}
        for track, name in tracks.items():
            events.append(_name("thread_name", name, pid=pid, tid=pid * 10_000 + track))
        for span in run["timeline"]:
            events.append(
                {
                    "ph": "X",
                    "name": span.label,
                    "pid": pid,
                    "tid": pid * 10_000 + span.worker + 1,
                    "ts": round((span.began - origin) * 1e6, 1),
                    "dur": round(span.seconds * 1e6, 1),
                    "args": {"elements": span.elements},
                }
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _name(what: str, name: str, **ids: int) -> Figures:
    return {"ph": "M", "name": what, **ids, "args": {"name": name}}
