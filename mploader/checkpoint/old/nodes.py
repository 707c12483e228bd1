"""Making a node of one class from a node of another, as rules do."""

import dataclasses
from typing import Any

from mploader.graph.node import N, Node


def recast(node: Node, kind: type[N], **changes: Any) -> N:
    """A node of `kind`, with `changes`, and else with those of its fields that `node` has too."""
    names = {field.name for field in dataclasses.fields(node)}
    wanted = (field.name for field in dataclasses.fields(kind))
    return kind(**{name: getattr(node, name) for name in wanted if name in names} | changes)
