"""A pipeline as a table for a notebook. Making it runs nothing, and reads no file."""

from html import escape

from mploader.data.elements.structure import leaves
from mploader.graph.node import INFINITE, Node, describe_parameters, schema_of, walk
from mploader.sources.file_source import FileSource
from mploader.sources.records.blocks import BlockReader
from mploader.sources.records.index import IndexedRecords
from mploader.terminal import printable

_MOST_ROWS = 60


def outline_html(root: Node) -> str:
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
    if isinstance(node, FileSource):
        return f"{len(node.file_list):,} file(s), from {node.file_list[0]} on"
    return describe_parameters(node)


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
