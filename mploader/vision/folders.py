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
    """Lists the images in a folder that has a subfolder for each class, without decoding them.

    Use it to get the class names, or the labels for `weighted_sample`. The images are in the same
    order as those of `Dataset.from_image_folder`.

    Args:
        root: The folder that holds the class folders, as a path or a URL.
        classes: The names of the class folders, in the order of their labels. None means all of
            them, sorted.
        only_classes: It is an error if images lie beside the class folders, or in a folder that
            `classes` does not name. True leaves such images out.
        extensions: The endings of the file names to list, such as `[".jpg"]`. None means all image
            formats.

    Returns:
        A named tuple of the images' `paths`, their `labels` as an int64 array, and the names of the
        `classes`. A label is an index into `classes`.

    Examples:
        >>> import os, PIL.Image
        >>> from mploader.vision import find_images
        >>> for pet in ("cat", "dog"):
        ...     os.makedirs(f"pets/{pet}")
        ...     PIL.Image.new("RGB", (3, 2)).save(f"pets/{pet}/1.png")
        >>> paths, labels, classes = find_images("pets")
        >>> print(labels, classes)
        [0 1] ['cat', 'dog']
    """
    found, listed, names = list_images(
        root, None, Wanted.of(classes, only_classes, extensions), decodes=False
    )
    paths = [
        path if found[owner].system.is_local else found[owner].system.url_of(path)
        for _, owner, path, *_ in listed
    ]
    return Images(paths, np.array([image.label for image in listed], np.int64), names)
