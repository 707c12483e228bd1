"""How large the rows of a row group are once decoded.

A footer gives the bytes of the encoded values. Where they repeat, a few of those stand for gigabytes.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from mploader.io.damage import TooLarge
from mploader.sources.formats.parquet.survey import column_chunks

DEFAULT_ROW_BYTES = 256 << 20
MOST_RUN_ROWS = 1 << 15
_WIDTHS = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_LEVEL_BYTES = 4
"""What decoding takes for each item of a list, beside its value."""
_MOST_EXPANSION = 1000
_HARMLESS_BYTES = 32 << 20
_SEARCHED_ROWS = 64
_LARGE_VALUE_BYTES = 1 << 14
"""Values that take so much in the file come few to a run, and their dictionary is costly to look at."""

Read = Callable[[list[str], list[int], int], Generator[Any, None, None]]
"""Gives some columns in batches of so many rows, with the leaves of those numbers as dictionaries."""


def largest_row_bytes(footer: Any, group: int, names: list[str], limit: int, read: Read) -> int:
    """The mean size of a row, plus the longest of the texts that it may repeat. The file alone decides."""
    rows, mean, texts = max(1, footer.row_group(group).num_rows), 0, []
    for name, number, chunk in column_chunks(footer, group, names):
        kind, count, unpacked = chunk.physical_type, chunk.num_values, chunk.total_uncompressed_size
        is_fixed = kind == "FIXED_LEN_BYTE_ARRAY"
        width = footer.schema.column(number).length if is_fixed else _WIDTHS.get(kind, 4)
        mean += max(unpacked, count * (width + _LEVEL_BYTES * (count > rows))) // rows
        if unpacked > _MOST_EXPANSION * chunk.total_compressed_size:  # It may be a single page.
            _check(f"column {name!r} of the row group unpacks to", unpacked, limit)
        if kind == "BYTE_ARRAY" and chunk.total_compressed_size < _LARGE_VALUE_BYTES * count:
            texts.append((name, number, chunk))
    _check("once decoded, a row takes", mean, limit)
    counts, dictionaries = dict[str, int](), []
    for name, number, chunk in texts:
        in_a_row = -(-chunk.num_values // rows)
        if (
            _longest_repeated(chunk) * in_a_row * min(rows, MOST_RUN_ROWS) * len(texts)
            > _HARMLESS_BYTES
        ):
            counts[name] = counts.get(name, 0) + in_a_row
            # pyarrow cannot read that encoding as a dictionary, so the first row stands for the rest.
            dictionaries += [] if "DELTA_BYTE_ARRAY" in chunk.encodings else [number]
    if not counts:
        return mean
    with closing(read(list(counts), dictionaries, 1)) as batches:
        first = next(batches)
    longest = {name: _longest(first.column(name)) for name in counts}
    for name in [name for name in counts if not longest[name]]:
        # pyarrow loads a dictionary with its first value, which empty lists put off.
        with closing(read([name], dictionaries, _SEARCHED_ROWS)) as batches:
            longest[name] = next(filter(None, (_longest(each.column(0)) for each in batches)), 0)
    _check("a value takes", max(longest.values()), limit)
    return mean + sum(longest[name] * count for name, count in counts.items())


def _check(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(
            f"{what} {size:,} bytes, which is over max_record_bytes={limit}; "
            "raise that if the file is sound"
        )


def _longest_repeated(chunk: Any) -> int:
    """A bound from the footer, which has no size for a dictionary but the compressed one."""
    unpacked, encodings = int(chunk.total_uncompressed_size), chunk.encodings
    if "DELTA_BYTE_ARRAY" in encodings:
        return unpacked
    if not any("DICTIONARY" in each for each in encodings):
        return 0
    if not chunk.dictionary_page_offset:
        return unpacked
    stored = int(chunk.data_page_offset - chunk.dictionary_page_offset)
    return max(stored, unpacked - int(chunk.total_compressed_size) + stored)


def _longest(array: Any) -> int:
    """The bytes of the longest value at any depth, or in any dictionary."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return int(compute.max(compute.binary_length(array.dictionary)).as_py() or 0)
    if types.is_struct(array.type):
        return max(map(_longest, array.flatten()), default=0)
    if hasattr(array, "values"):
        return _longest(array.values)
    count: int = len(array) - array.null_count
    return count and int(array.get_total_buffer_size()) // count
