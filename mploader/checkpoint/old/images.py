"""`from_image_folder` up to format 2: it listed the files of ten extensions, and no others."""

import dataclasses

from mploader.graph.node import Node
from mploader.io.files import fingerprint
from mploader.sources.formats.images.folder import ImageFolder

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")


def old_images(node: Node) -> Node:
    if not isinstance(node, ImageFolder):
        return node
    rows = [row for row, path in enumerate(node.paths) if path.lower().endswith(_EXTENSIONS)]
    if len(rows) in (0, node.count):  # No old state can be of a folder that had none.
        return node
    return dataclasses.replace(
        node,
        count=len(rows),
        labels=node.labels[rows],
        owners=node.owners[rows],
        paths=[node.paths[row] for row in rows],
        sizes=node.sizes[rows],
        versions=[node.versions[row] for row in rows] if len(node.versions) else [],
        files=fingerprint(node.sizes[rows].tolist()),
    )
