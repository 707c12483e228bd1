"""What format 2 takes for the records of text, `.npy` and token files."""

import dataclasses

from mploader.graph.node import Node
from mploader.io.damage import Damage
from mploader.ops.shuffle.blocks import ShuffleRuns, rows_per_block
from mploader.sources.formats.npy import Npy, StreamedNpy
from mploader.sources.formats.text import Lines
from mploader.sources.formats.tokens.files import TokenFile
from mploader.sources.formats.tokens.source import Documents, Windows
from mploader.sources.records.index import IndexedRecords
from mploader.sources.records.stream import RecordStream


def old_lines(node: Node) -> Node:
    """Every lone CR ends a line, HTML is text, and `ignore_errors` skips what is read in the wrong way."""
    if isinstance(node, (RecordStream, IndexedRecords)) and isinstance(node.format, Lines):
        format = dataclasses.replace(node.format, newline="\r", allow_html=True, misreading=Damage)
        return dataclasses.replace(node, format=format)
    return node


def old_npy(node: Node) -> Node:
    """No failure follows a file's first array."""
    if isinstance(node, RecordStream) and isinstance(node.format, StreamedNpy):
        return dataclasses.replace(node, format=dataclasses.replace(node.format, first_array=True))
    return dataclasses.replace(node, first_array=True) if isinstance(node, Npy) else node


def old_tokens(node: Node) -> Node:
    """The header of llm.c is tokens, and Megatron's sequences outside of documents are not read."""
    if isinstance(node, (Windows, Documents)):
        return dataclasses.replace(node, layouts=tuple(map(_old_layout, node.layouts)))
    if isinstance(node, ShuffleRuns) and isinstance(node.input, Documents):
        return dataclasses.replace(node, rows=rows_per_block(node.input))
    return node


def _old_layout(layout: TokenFile) -> TokenFile:
    if layout.is_llmc:
        return layout._replace(offset=0, tokens=layout.file.size // layout.dtype.itemsize)
    return layout._replace(megatron=layout.megatron and layout.megatron._replace(before=0, after=0))
