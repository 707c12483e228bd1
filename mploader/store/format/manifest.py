"""The file that lists a store's parts. Anyone can compute its checksum, so its content is checked too."""

from typing import Any

from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.store.format.folder import part_name, read_sealed

MOST_ROWS = 1 << 22
"""Of one part."""


def read_manifest(file: File) -> dict[str, Any]:
    manifest = read_sealed(file)
    entries, classes = manifest.get("files"), manifest.get("classes")
    if not (_is_list_of(dict, entries) and _is_list_of(str, classes)):
        raise Damage("it is damaged: it does not list a store's files and classes")
    if any(name.count(" ") < 2 for name in manifest["classes"]):
        raise Damage("it is damaged: it describes a class without its module and name")
    for number, entry in enumerate(manifest["files"]):
        # Any other name might lead out of the store.
        if entry.get("name") != (name := part_name(number)):
            raise Damage(f"it is damaged: it names another file in the place of {name}")
        count, size = entry.get("elements"), entry.get("bytes")
        if not (_is_list_of(int, [count, size]) and 0 < count <= MOST_ROWS and 0 < size < 1 << 62):
            raise Damage(f"it is damaged: it gives {name} an impossible count or size")
        if type(entry.get("id")) is not str:
            raise Damage(f"it is damaged: it has no checksum of {name}")
    if manifest.get("elements") != sum(entry["elements"] for entry in manifest["files"]):
        raise Damage("it is damaged: the counts of its parts do not add up to its total")
    return manifest


def _is_list_of(kind: type, values: Any) -> bool:
    return type(values) is list and all(type(value) is kind for value in values)
