"""`from_tar` up to format 2: notes and hidden folders gave samples, `__these__` none, under a lower limit."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from mploader.graph.node import Node
from mploader.sources.formats.tar.format import Tar
from mploader.sources.formats.tar.members import Member
from mploader.sources.formats.tar.names import Naming
from mploader.sources.records.stream import RecordSource

_RESERVED = re.compile(r"__[^/]*__(/|$)")
_DEFAULT_SAMPLE_BYTES = 64 << 20


class _NamingWithReserved(Naming):
    def of(self, member: Member) -> tuple[str, str] | None:
        return None if _RESERVED.match(member.name) else super().of(member)

    def is_sample(self, files: Mapping[str, Any]) -> bool:
        return True


def old_tar(node: Node) -> Node:
    """The limit is part of the order, since `ignore_errors` may skip what is over it."""
    if not (isinstance(node, RecordSource) and isinstance(tar := node.format, Tar)):
        return node
    naming = _NamingWithReserved(tar.naming.key_dot, tar.naming.extensionless, hidden_folders=True)
    limit = _DEFAULT_SAMPLE_BYTES if tar.has_default_limit else tar.max_record_bytes
    old = dataclasses.replace(tar, naming=naming, max_record_bytes=limit)
    return dataclasses.replace(node, format=old)
