"""The error of an op that needs an indexed dataset, and is given a stream."""

from mploader.graph.node import Node, walk
from mploader.sources.file_source import FileSource
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.records.blocks import BlockReader
from mploader.terminal import printable


def not_indexed(stream: Node, op: str, otherwise: str, for_blocks: str = "") -> ValueError:
    """`otherwise` is advice that works on any stream, and `for_blocks` on files that are read in blocks."""
    culprit = next(node for node in walk(stream) if not node.indexed)
    label = printable(culprit.label)
    if not isinstance(culprit, (FileSource, FromGenerator)):
        cause, advice = f"{label} makes this one a stream", f"call {op} before {label}"
    else:
        cause = f"the source {label} is read as a stream"
        advice = (
            "store the data with save(path) and start from Dataset.load(path), which is indexed"
        )
        if for_blocks and isinstance(culprit, BlockReader):
            advice = f"{for_blocks} straight after {label}"
    return ValueError(f"{op} needs an indexed dataset, and {cause}; {advice}, or {otherwise}")
