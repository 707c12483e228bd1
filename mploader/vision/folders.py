"""`find_images`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Indices
from mploader.sources.formats.images.listing import Wanted, list_images


class Images(NamedTuple):
    paths: list[str]
    labels: Indices
    classes: list[str]


def find_images(
    root: Any,
    classes: Sequence[str] | None = None,
    *,
    only_classes: bool = False,
    extensions: Sequence[str] | None = None,
) -> Images:
    """The images in the class folders of `root`, with nothing decoded.

    A label is the index of its folder's name in `classes`, which are the sorted names by default.
    `only_classes` and `extensions` leave images out, as they do in `Dataset.from_image_folder`.
    """
    found, listed, names = list_images(
        root, None, Wanted.of(classes, only_classes, extensions), decodes=False
    )
    paths = [
        path if found[owner].system.is_local else found[owner].system.url_of(path)
        for _, owner, path, *_ in listed
    ]
    return Images(paths, np.array([image.label for image in listed], np.int64), names)
