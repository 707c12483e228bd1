"""mploader and its rivals as one would train with them: shuffled, and resumed from mid-pass."""

import shutil
import sys
import tempfile
from collections import Counter

from benchmarks.jobs import tokens
from benchmarks.report import Row, markdown
from benchmarks.rivals import PREPARATIONS, RIVALS, prepare, prepared
from benchmarks.rivals.marks import mark_of
from benchmarks.runs import run_module

HEADERS = [
    "Loader",
    "Beforehand",
    "Tokens a second",
    "mploader's ratio",
    "CPU, ns a token",
    "First batch, s",
    "PSS, MB",
    "Resume, s",
    "Resumes exactly",
    "Documents seen",
    "Across a resume",
]


def coverage(batches, documents):
    """The shares of the documents that came, and that came again."""
    seen = Counter(mark for _, _, marks in batches for mark in marks)
    return [part.total() / documents.total() for part in (seen & documents, seen - documents)]


def one_run(name, file_count, documents):
    print(f"rivals: {name}", file=sys.stderr)
    with tempfile.NamedTemporaryFile() as state:
        command = "benchmarks.rivals.measure", name, str(file_count), state.name
        whole = run_module(*command, str(documents.total() // 2), allocator=name != "mploader")
        rest = run_module(*command, allocator=name != "mploader")
    batches, cut = whole.pop("batches"), whole.pop("cut")
    return whole | {
        "loader": name,
        "elements": sum(size for _, size, _ in batches),
        "resume": rest["first_batch"],
        "exact": rest["batches"] == batches[cut:],
        "seen": coverage(batches, documents),
        "seen across": coverage(batches[:cut] + rest["batches"], documents),
    }


def worst_share(row, key):
    seen, again = min(run[key][0] for run in row.runs), max(run[key][1] for run in row.runs)
    text = "All" if seen == 1 else f"{min(seen, 0.9999):.2%}"
    return f"{text}, and {max(again, 0.0001):.2%} twice" if again else text


def cells(row, ours, beforehand):
    return [
        row.name,
        beforehand,
        f"{row.rate:,.0f}",
        "-" if row is ours else ours.against(row),
        f"{row.middle('cpu') / row.middle('elements') * 1e9:,.0f}",
        f"{row.middle('first_batch'):.2f}",
        f"{row.middle('pss') / 1e6:,.0f}",
        f"{row.middle('resume'):.2f}",
        "Yes" if all(run["exact"] for run in row.runs) else "No",
        worst_share(row, "seen"),
        worst_share(row, "seen across"),
    ]


def prepare_anew(module, files):
    shutil.rmtree(prepared(module, files), ignore_errors=True)
    return f"{PREPARATIONS[module]}, {prepare(module, files):.1f} s"


def table(is_chosen, repeats, file_count):
    """The table, and the figures of every run."""
    files = tokens.corpus(1, file_count)
    documents = Counter(map(mark_of, filter(tokens.is_clean, tokens.rows_of(files))))
    rivals = {name: form for name, form in RIVALS.items() if is_chosen(name)}
    modules = {form.module for form in rivals.values()} & PREPARATIONS.keys()
    took = {module: prepare_anew(module, files) for module in sorted(modules)}
    beforehand = {name: took.get(form.module) for name, form in rivals.items()}
    rows = [Row("llm", name, "default", []) for name in ["mploader", *rivals]]
    for row in rows * repeats:
        row.runs.append(one_run(row.name, file_count, documents))
    lines = [cells(row, rows[0], beforehand.get(row.name) or "Nothing") for row in rows]
    return markdown(HEADERS, lines, 2), [run for row in rows for run in row.runs]
