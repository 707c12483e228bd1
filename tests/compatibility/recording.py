"""Golden files: one entry a line, added to and never changed. The digests in them are made here."""

import argparse
import hashlib
import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
SEED, EPOCH = 7, 3


@cache
def recorded(file_name):
    return json.loads((FOLDER / file_name).read_text())


def output_folder(description):
    """Where a test file that is run as a script should record."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--into",
        type=Path,
        default=FOLDER,
        metavar="FOLDER",
        help="record here instead; an empty folder gets every entry afresh",
    )
    folder = parser.parse_args().into
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def record_missing(path, names, record):
    """Appends `record(name)` for each name that has no entry. The other lines stay as they are."""
    text = path.read_text() if path.exists() else "{\n}"
    known = json.loads(text)
    lines = [line.removesuffix(",") for line in text.splitlines()[1:-1]]
    assert len(lines) == len(known), f"{path} must have one entry a line"
    missing = [name for name in names if name not in known]
    for name in missing:
        entry = json.dumps(record(name), separators=(",", ":"), allow_nan=False)
        lines.append(f"{json.dumps(name)}: {entry}")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{path}: {len(missing)} added to {len(known)}")


def identify(value):
    """Text that stands for a value's structure, types and content, with any version of NumPy."""
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, (np.ndarray, np.generic)):
        content = identify(value.tolist()) if value.dtype.hasobject else zlib.crc32(value.tobytes())
        return f"{value.dtype.str}{value.shape}#{content}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{identify(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__}({','.join(map(identify, value))})"
    if isinstance(value, str):
        return f"str#{zlib.crc32(value.encode())}"
    assert isinstance(value, bytes), type(value)
    return f"bytes#{zlib.crc32(value)}"


def digest(texts):
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:10]


def summary(rows):
    """Their count, a digest of their elements, and one of their `random_map` draws."""
    rows = list(rows)
    return [len(rows), *(digest(identify(row[key]) for row in rows) for key in ["element", "draw"])]
