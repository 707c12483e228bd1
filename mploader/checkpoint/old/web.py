"""Up to format 2, what a web server lists was sorted by its escaped names, and so were image classes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.graph.node import N, Node
from mploader.io.files import File, fingerprint
from mploader.io.web_paths import is_on_web, plain_path
from mploader.sources.file_source import FileSource
from mploader.sources.formats.csv.format import Csv
from mploader.sources.formats.images.folder import ImageFolder
from mploader.sources.formats.images.listing import class_folder
from mploader.sources.list_files import FileList
from mploader.sources.records.stream import RecordSource

_FOR_EACH_FILE = ("file_list", "counts", "headers", "layouts", "footers")


def old_web_order(node: Node) -> Node:
    if isinstance(node, ImageFolder):
        return _old_images(node) if any(is_on_web(path) for _, path in node.folders) else node
    if isinstance(node, FileList):
        rows = sorted(range(node.count), key=node.tensors.__getitem__)
        return _reordered(node, rows, "tensors", "sizes", "versions")
    return _old_files(node, node.file_list) if isinstance(node, FileSource) else node


def _old_files(node: Node, files: Sequence[File]) -> Node:
    rows = _old_order([(file.pattern, file.path) for file in files])
    old = _reordered(node, rows, *(name for name in _FOR_EACH_FILE if hasattr(node, name)))
    if old is not node and isinstance(old, RecordSource) and isinstance(old.format, Csv):
        changes: Any = {"format": dataclasses.replace(old.format, model=old.file_list[0])}
        return dataclasses.replace(old, **changes)
    return old


def _old_order(matches: Sequence[tuple[str, str]]) -> list[int]:
    """Given the pattern and the path of each. A list may have one pattern twice in a row."""
    keys, run, before = [], 0, ("", "")
    for pattern, path in matches:
        is_same_glob = is_on_web(pattern) and pattern == before[0]
        run += not (is_same_glob and plain_path(path) > before[1])
        before = pattern, plain_path(path)
        keys.append((run, path))
    return sorted(range(len(keys)), key=keys.__getitem__)


def _reordered(node: N, rows: list[int], *names: str) -> N:
    def picked(values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return values[rows]
        kind = tuple if isinstance(values, tuple) else list
        return kind(values[row] for row in rows) if len(values) else values

    if rows == sorted(rows):
        return node
    return dataclasses.replace(node, **{name: picked(getattr(node, name)) for name in names})


def _old_images(node: ImageFolder) -> ImageFolder:
    labels, ranks = node.labels, np.argsort(_old_order(node.folders))[node.owners]
    if node.sorts_classes:
        pairs = zip(node.paths, node.owners, strict=True)
        names = [class_folder(path.rpartition("/")[0], node.folders[n][1]) for path, n in pairs]
        numbers = {name: number for number, name in enumerate(sorted(set(names)))}
        labels = np.array([numbers[name] for name in names])
    rows = sorted(
        range(node.count),
        key=lambda row: (labels[row], ranks[row], node.paths[row].rpartition("/")),
    )
    node = dataclasses.replace(node, labels=labels, files=fingerprint(node.sizes[rows].tolist()))
    return _reordered(node, rows, "labels", "owners", "paths", "sizes", "versions")
