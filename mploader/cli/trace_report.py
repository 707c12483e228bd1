"""A trace as a table, as JSON data and as a page."""

import os
import shutil
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from mploader.cli import media
from mploader.cli.trace import Element, Trace
from mploader.cli.values import as_data, start_of, value_html
from mploader.graph.lineage import Origin
from mploader.terminal import printable, without_secrets
from mploader.tools.profiling.export import document, html_text

_HEADERS = ("rank", "source", "file", "record", "value")
_FILLER = 'A repeat, by remainder="pad"'
_LEAST_VALUE, _PIPED_VALUE, _SIDE, _MOST_OPEN = 30, 100, 512, 8
_STYLE = """
body { max-width: 1100px } p { margin: .4em 0 } .verdict { margin: .8em 0 }
h2 { font-size: 1.15em } h2 span, summary span, header, dt, p.about { color: #56636f; font-weight: 400 }
details { border-top: 1px solid #d5dbe1 } summary span, h2 span { margin-left: .6em }
summary { position: sticky; top: 0; z-index: 1; background: #fff; padding: .45em 0;
          font-weight: 600; cursor: pointer }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(240px, 1fr));
          gap: 10px; margin-bottom: 1.2em }
article { grid-column: 1 / -1; border: 1px solid #d5dbe1; border-radius: 6px; overflow: hidden;
          content-visibility: auto; contain-intrinsic-size: auto 10em }
article.tile { grid-column: auto }
header { background: #f3f5f7; padding: .35em .8em; font-size: 13px; overflow-wrap: anywhere }
header b { color: #1d262e; font-weight: 600 } header > * { margin-right: .6em }
dl { display: grid; grid-template-columns: fit-content(35%) minmax(0, 1fr); gap: .2em 1em;
     margin: .6em .8em; font-size: 13px }
dt { grid-column: 1; overflow-wrap: anywhere }
dd { margin: 0; font-family: ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere;
     max-height: 24em; overflow-y: auto; tab-size: 4 }
dd:first-child, dd.media { grid-column: 1 / -1 } dd.media { max-height: none }
"""


class Entry(NamedTuple):
    """An origin as it is shown, without its value, which may be large or may not pickle."""

    source: str
    file: str | None
    record: int
    start: str
    data: Any
    html: str


def entry_of(with_data: bool, with_html: bool, origin: Origin) -> Entry:
    source, file, record, html = without_secrets(origin.source), origin.file, origin.record, ""
    if with_html:
        fields, has_media = value_html(origin.value, _SIDE)
        place = f"<b>{html_text(_brief(file))}</b> " * bool(file) + f"<b>record {record}</b>"
        header = f"<header>{place} <span>{html_text(source)}</span></header>"
        is_tile = has_media and not media.is_wide(fields)
        html = f'<article class="{"tile" * is_tile}">{header}{fields}</article>'
    data = as_data(origin.value) if with_data else None
    return Entry(source, file, record, start_of(origin.value), data, html)


def _brief(file: str | None) -> str:
    return "-" if file is None else file.removeprefix(os.getcwd().rstrip("/") + "/")


def _about(trace: Trace) -> str:
    empty = " The dataset is empty." * (not trace.elements)
    return f"World size {trace.world_size:,}, seed {trace.seed}.{empty}"


def _steps(trace: Trace) -> Iterator[tuple[str, str, list[Element]]]:
    for (step, epoch), group in groupby(trace.elements, lambda each: (each.step, each.epoch)):
        elements = list(group)
        count = _records(sum(len(each.origins) for each in elements))
        yield f"Step +{step + 1:,}", f"--skip {step}, epoch {epoch}, {count}", elements


def _records(count: int) -> str:
    return f"{count:,} record{'s' * (count != 1)}"


def lines(trace: Trace) -> Iterator[str]:
    """One for each origin, however long its path, so that they can be searched and sorted.

    The tables of rich would take minutes over the step of a large job.
    """
    yield from (_about(trace), *trace.notes)
    for title, detail, elements in _steps(trace):
        rows: list[tuple[str, ...]] = [_HEADERS]
        for each in elements:
            cells = [(o.source, _brief(o.file), str(o.record), o.start) for o in each.origins]
            cells = cells or [("-", "-", "-", _FILLER * each.is_filler)]
            rows += [tuple(map(printable, (each.rank, *row))) for row in cells]
        widths = [max(cell_len(row[column]) for row in rows) for column in range(4)]
        room = shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths)
        room = max(_LEAST_VALUE, room) if sys.stdout.isatty() else _PIPED_VALUE
        yield from ("", f"{title} ({detail})")
        for rank, source, file, record, value in rows:
            value = value if cell_len(value) <= room else set_cell_size(value, room - 3) + "..."
            names = set_cell_size(source, widths[1]), set_cell_size(file, widths[2])
            yield "  ".join([rank.rjust(widths[0]), *names, record.rjust(widths[3]), value])


def data(trace: Trace) -> dict[str, Any]:
    elements = [
        {
            "skip": each.step,
            "epoch": each.epoch,
            "rank": each.rank,
            "padding": each.is_filler,
            "origins": [
                {"source": o.source, "file": o.file, "record": o.record, "value": o.data}
                for o in each.origins
            ],
        }
        for each in trace.elements
    ]
    return trace._asdict() | {"elements": elements}


def page(title: str, trace: Trace) -> str:
    room = media.MOST_BYTES

    def article(origin: Entry) -> str:
        nonlocal room
        bare = media.without_media(origin.html)
        room -= len(origin.html) - len(bare)
        return origin.html if room >= 0 else bare

    parts = [f'<p class="about">{_about(trace)}</p>']
    parts += [f'<div class="verdict"><p>{html_text(note)}</p></div>' for note in trace.notes]
    for heading, detail, elements in _steps(trace):
        parts.append(f"<h2>{heading} <span>{detail}</span></h2>")
        for number, each in enumerate(elements):
            count = _FILLER if each.is_filler else _records(len(each.origins))
            parts.append(
                f"<details{' open' * (number < _MOST_OPEN)}>"
                f"<summary>Rank {each.rank} <span>{count}</span></summary>"
                f"<section>{''.join(map(article, each.origins))}</section></details>"
            )
    return document(title, "\n".join(parts), media.STYLE + _STYLE)
