"""What an op is, and the machinery that runs one. Nothing here knows of processes.

The types that pass between ops are imported from here.
"""

from mploader.graph.chunk import Chunk
from mploader.graph.context import Context, Request
from mploader.graph.cursor import Chunks, Reader
from mploader.graph.failure import Failure
from mploader.graph.look_ahead import Started, then
from mploader.graph.positions import Position

__all__ = [
    "Chunk",
    "Chunks",
    "Context",
    "Failure",
    "Position",
    "Reader",
    "Request",
    "Started",
    "then",
]
