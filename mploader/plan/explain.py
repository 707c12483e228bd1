"""A pipeline for people: its plan in words, and its ops as a table for a notebook."""

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from mploader.data.elements.structure import leaves
from mploader.graph.kernel import Delegating
from mploader.graph.node import INFINITE, Node, parameters, schema_of, walk
from mploader.plan.nodes.alternatives import Alternatives
from mploader.plan.nodes.bundle import Unbundle
from mploader.plan.nodes.exchange import Exchange
from mploader.plan.nodes.lanes import Lanes, LaneShare
from mploader.plan.nodes.remainder import Fillers
from mploader.plan.planner import plan
from mploader.plan.repeated_work import repeated_work
from mploader.plan.written_calls import written
from mploader.sources.file_source import FileSource
from mploader.sources.records.blocks import BlockReader
from mploader.sources.records.index import IndexedRecords
from mploader.terminal import printable

_WORKERS, _COORDINATOR, _NOTE = "workers", "coordinator", ""
_LANES_DIVIDED = "only functions go to workers, and lanes stay in the coordinator"

_Lines = Iterator[tuple[str, int, str]]
"""Of each: where the op runs, how far it is indented, and its text."""
_MOST_ROWS = 60


def explain(root: Node, workers: int = 1) -> str:
    """One line per op, in the order in which elements flow. Inputs of a mix are indented."""
    lines = list(_Explainer(workers).lines(plan(root), _COORDINATOR, 0))
    lines += [("repeated", 0, text) for text in repeated_work(root)]
    return "\n".join(f"{where:<13}{'  ' * depth}{printable(text)}" for where, depth, text in lines)


def _line(node: Node, where: str, depth: int) -> tuple[str, int, str]:
    return where, depth, _described(node)


def _described(node: Node) -> str:
    """The call that added it, after the label by which errors and profiles know it if that differs."""
    if (call := node.identity.call) is None:
        given = [f"{k}={written(v)}" for k, v in parameters(node).items() if v is not None]
        return f"{node.label}  {', '.join(given)}".rstrip()
    if call.arguments is None:
        return f"{node.label}: a part of {call.method}"
    text = f"{call.method}({call.arguments})"
    if isinstance(node, FileSource):
        text += f", {len(node.file_list):,} file{'s' * (len(node.file_list) != 1)}"
    return text if node.label.partition("(")[0] == call.method else f"{node.label}: {text}"


def _own_lines(node: Node, where: str, depth: int) -> _Lines:
    """Those of a node, and of the ops that it runs within itself."""
    if isinstance(node, Unbundle):
        for op in (*node.maps, node.batch):
            yield from _own_lines(op, where, depth)
    else:
        yield from (_line(op, where, depth) for op in (node.traits.helper, node) if op is not None)


class _Explainer(NamedTuple):
    workers: int

    def lines(self, node: Node, where: str, depth: int) -> _Lines:
        may_cut = isinstance(node, Alternatives)
        if isinstance(node, Alternatives):
            node = node.plan_for(self.workers)
        if isinstance(node, Exchange):
            yield from self._exchange(node, depth, may_cut)
        elif isinstance(node, Lanes):
            yield from self._lanes(node, depth)
        elif isinstance(node, Delegating) and node.exchange is not None:
            yield from self._inputs(node, where, depth)
            yield _NOTE, depth, f"-- split: {node.split_is}"
            yield _line(node.kernel, _WORKERS, depth)
            yield _NOTE, depth, "-- back in order"
            yield _line(node, where, depth)
        else:
            yield from self._inputs(node, where, depth)
            yield from _own_lines(node, where, depth)

    def _lanes(self, node: Lanes, depth: int) -> _Lines:
        own = f"{len(node.own):,}"
        share = f"({own} of {node.count:,} on this rank)"
        if node.exchange is None:
            yield _NOTE, depth, f"-- plan for over {own} worker(s): {_LANES_DIVIDED} {share}"
            yield _NOTE, depth, "-- with fewer, each lane stays whole in one worker"
            yield from self.lines(node.input, _COORDINATOR, depth)
        else:
            yield _NOTE, depth, f"-- plan for up to {own} worker(s); with more, {_LANES_DIVIDED}"
            yield _NOTE, depth, f"-- splits: {node.split_is} {share}"
            yield from self.lines(node.input, _WORKERS, depth)
            yield _NOTE, depth, "-- back in order"
        yield _line(node, _COORDINATOR, depth)

    def _inputs(self, node: Node, where: str, depth: int, start: int = 0) -> _Lines:
        if isinstance(node, LaneShare):
            yield from self.lines(node.inputs[1], where, depth)
        elif len(node.inputs) == 1 or isinstance(node, Fillers):
            yield from () if start else self.lines(node.input, where, depth)
        else:
            for number, child in enumerate(node.inputs[start:], start):
                yield _NOTE, depth, f"{node.title_of_input(number)}:"
                yield from self.lines(child, where, depth + 1)

    def _exchange(self, node: Exchange, depth: int, may_cut: bool) -> _Lines:
        if node.base is None:
            yield from self.lines(node.input, _COORDINATOR, depth)
            yield _NOTE, depth, "-- splits: chunks of the above, sent through shared memory"
        else:
            count = node.base.cardinality
            extent = "endless" if count == INFINITE else f"{count:,} in all"
            yield _NOTE, depth, f"-- splits: index ranges of {node.base.label} ({extent})"
            yield from self.lines(node.base, _WORKERS, depth)
        for kernel in node.kernels:
            yield from self._inputs(kernel, _WORKERS, depth, start=1)
            yield from _own_lines(kernel, _WORKERS, depth)
            if may_cut and kernel.traits.expands:
                may_cut = False
                yield _NOTE, depth, "-- cut here too, if one input proves too much for one worker"
        yield _NOTE, depth, "-- back in order"


def outline_html(root: Node) -> str:
    """Making it runs nothing, and reads no file."""
    nodes = list(walk(root))
    internal = {node.input for node in nodes if isinstance(node, BlockReader)}
    ops = [(node.label, _settings(node)) for node in nodes if node not in internal]
    title = "indexed" if root.indexed else "a stream"
    if not any(isinstance(node, IndexedRecords) for node in nodes) and root.cardinality >= INFINITE:
        title += ", endless" if root.cardinality == INFINITE else f", {root.cardinality:,} elements"
    schema = schema_of(root)
    fields = [] if schema is None else [(path, repr(spec)) for path, spec in leaves(schema) if spec]
    tables = _table(("op", "settings"), ops) + _table(("field", "spec"), fields)
    return f"<p><b>Dataset</b>: {title}</p>{tables}"


def _settings(node: Node) -> str:
    call = node.identity.call
    if isinstance(node, FileSource):
        files = f"{len(node.file_list):,} file(s), from {node.file_list[0]} on"
        return f"{call.arguments}: {files}" if call and call.arguments else files
    if call is None or call.arguments is None:
        return _described(node).removeprefix(node.label).lstrip(": ")
    return call.arguments


def _table(headers: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    if len(rows) > _MOST_ROWS:
        rows = [*rows[:_MOST_ROWS], (f"and {len(rows) - _MOST_ROWS:,} more", "")]
    lines = [
        "".join(
            f'<{tag} style="text-align: left">{escape(printable(cell))}</{tag}>' for cell in row
        )
        for tag, row in [("th", headers), *(("td", row) for row in rows)]
    ]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>" if rows else ""
