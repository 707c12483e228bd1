"""`from_parquet` up to format 2, in the three ways in which it gave other rows.

It read every file in a Delta table's folder. It skipped row groups in which only a row with a NaN
could pass the filters. And the rows of a file failed if it lacked a column that an argument names.
"""

import dataclasses

from mploader.errors import SourceError
from mploader.graph.node import Node
from mploader.io.damage import Damage
from mploader.sources.formats.parquet.selection import Selection
from mploader.sources.formats.parquet.source import Parquet
from mploader.sources.formats.parquet.survey import Footer


def old_parquet(node: Node) -> Node:
    if not isinstance(node, Parquet):
        return node
    source = node if node.listing is None else node.listing()
    footers = list(map(_old_footer, source.footers))
    if source is node and footers == node.footers:
        return node
    counter = dataclasses.replace(node.input, count=source.block_count)  # type: ignore[call-arg]
    files = source.file_list
    return dataclasses.replace(
        node,
        inputs=(counter,),
        file_list=files,
        counts=source.counts,
        footers=footers,
        listing=None,
    )


def _old_footer(footer: Footer | SourceError) -> Footer | SourceError:
    if not isinstance(footer, Footer):
        return footer
    if isinstance(footer.selection, Selection) and footer.selection.lacks:
        lack = Damage(
            f"there is no column {footer.selection.lacks[0]!r}. It would be null in a run that had not "
            "resumed from a state of format 1 or 2"
        )
        return footer._replace(selection=lack)
    groups = [
        group._replace(is_ruled_out=True) if group.needs_nan else group for group in footer.groups
    ]
    return footer._replace(groups=groups)
