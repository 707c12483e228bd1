"""How large the rows of a row group are once decoded.

A footer gives the bytes of the encoded values. Where they repeat, a few of those stand for gigabytes.
"""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from mploader.io.damage import TooLarge
from mploader.sources.formats.parquet.dictionary_page import Dictionary
from mploader.sources.formats.parquet.survey import column_chunks

DEFAULT_ROW_BYTES = 256 << 20
SHORTEST_RUN_ROWS = 4096
"""Unless they are large. The rows that damage costs follow from it."""
_JUDGED_ROWS = 1 << 15
_WIDTHS = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_LEVEL_BYTES = 4
"""What decoding takes for each item of a list, beside its value."""
_MOST_EXPANSION = 1000
_HARMLESS_BYTES = 32 << 20
"""Repeated texts are harmless if `_JUDGED_ROWS` of them cannot take more than this."""
_SEARCHED_ROWS = 64
_ROWS_FOR_EACH_CODED = 4
_LARGE_VALUE_BYTES = 1 << 14
"""Values that take so much in the file come few to a run, and their dictionary is costly to look at."""

Read = Callable[[list[str], list[int], int], Generator[Any, None, None]]
"""Gives some columns in batches of so many rows, with the leaves of those numbers as dictionaries."""
Look = Callable[[str, int, Any], Dictionary | None]
"""At the dictionary of a column, by its name, leaf and chunk, where that is cheap."""


class RowSizes(NamedTuple):
    """Of the columns that are read, in bytes."""

    mean: int
    largest: int
    """The mean, plus the longest of the texts that a row may repeat, unless they are harmless.

    The file alone decides, since the rows that damage costs follow from it.
    """
    bound: int
    """The same with the harmless texts, for runs of more rows than they were judged by."""
    whole: int
    """The most that all rows can take together."""
    repeated: dict[str, tuple[int, int]]
    """The columns with few distinct texts: the number of the leaf, and how many."""
    has_int96: bool


class _Text(NamedTuple):
    name: str
    leaf: int
    chunk: Any
    in_a_row: int
    """The mean number of values."""
    longest: int
    """Of those that may repeat, as far as the footer tells."""


def row_sizes(
    footer: Any, group: int, names: list[str], limit: int, read: Read, look: Look, is_local: bool
) -> RowSizes:
    rows, mean, whole = max(1, footer.row_group(group).num_rows), 0, 0
    texts, leaves, has_int96 = list[_Text](), Counter[str](), False
    for name, leaf, chunk in column_chunks(footer, group, names):
        kind, count, unpacked = chunk.physical_type, chunk.num_values, chunk.total_uncompressed_size
        is_fixed, stored = kind == "FIXED_LEN_BYTE_ARRAY", chunk.total_compressed_size
        width = footer.schema.column(leaf).length if is_fixed else _WIDTHS.get(kind, 4)
        mean += max(unpacked, count * (width + _LEVEL_BYTES * (count > rows))) // rows
        whole += count * width + rows * _LEVEL_BYTES * (count > rows)
        leaves[name] += 1
        has_int96 |= kind == "INT96"
        if unpacked > _MOST_EXPANSION * stored:  # It may be a single page.
            _check(f"column {name!r} of the row group unpacks to", unpacked, limit)
        if kind == "BYTE_ARRAY":
            text = _Text(name, leaf, chunk, -(-count // rows), _longest_repeated(chunk))
            is_large = stored >= _LARGE_VALUE_BYTES * count
            whole += unpacked + count * text.longest * is_large
            texts += [] if is_large else [text]
    _check("once decoded, a row takes", mean, limit)

    values = min(rows, _JUDGED_ROWS) * len(texts)
    harmful = [text for text in texts if text.longest * text.in_a_row * values > _HARMLESS_BYTES]
    # A look at a harmless dictionary only allows longer runs, so it is taken where it is cheap.
    looked_at = texts if is_local and rows > SHORTEST_RUN_ROWS else harmful
    looks = ((t, look(t.name, t.leaf, t.chunk)) for t in looked_at if leaves[t.name] == 1)
    found = [(text, dictionary) for text, dictionary in looks if dictionary is not None]
    longest = {text.name: dictionary.longest for text, dictionary in found}
    repeated = {
        text.name: (text.leaf, dictionary.size)
        for text, dictionary in found
        if dictionary.size * _ROWS_FOR_EACH_CODED <= rows and _has_only_codes(text, dictionary)
    }
    longest |= _longest_by_pyarrow([text for text in harmful if not longest.get(text.name)], read)
    _check("a value takes", max((longest[text.name] for text in harmful), default=0), limit)

    largest = mean + sum(longest[text.name] * text.in_a_row for text in harmful)
    bound, harmful_leaves = mean, {text.leaf for text in harmful}
    for text in texts:
        is_delta = "DELTA_BYTE_ARRAY" in text.chunk.encodings  # Only its first row was seen.
        was_seen = text.leaf in harmful_leaves or leaves[text.name] == 1
        most = (longest.get(text.name) if was_seen else None) or text.longest
        bound += most * text.in_a_row
        whole += (text.longest if is_delta else most) * text.chunk.num_values
    return RowSizes(max(1, mean), largest, max(1, largest, bound), whole, repeated, has_int96)


def _has_only_codes(text: _Text, dictionary: Dictionary) -> bool:
    """As far as sizes tell. A writer whose dictionary is full goes on with plain values."""
    most = dictionary.size * (dictionary.longest + 4) + 4 * text.chunk.num_values
    return bool(text.chunk.total_uncompressed_size <= most)


def _longest_by_pyarrow(texts: list[_Text], read: Read) -> dict[str, int]:
    """For any column, but at about the cost of decoding it."""
    if not (names := list(dict.fromkeys(text.name for text in texts))):
        return {}
    # pyarrow cannot read that encoding as a dictionary, so the first row stands for the rest.
    leaves = [text.leaf for text in texts if "DELTA_BYTE_ARRAY" not in text.chunk.encodings]
    with closing(read(names, leaves, 1)) as batches:
        first = next(batches)
    longest = {name: longest_value(first.column(name)) for name in names}
    for name in [name for name in names if not longest[name]]:
        # pyarrow loads a dictionary with its first value, which empty lists put off.
        with closing(read([name], leaves, _SEARCHED_ROWS)) as batches:
            longest[name] = next(
                filter(None, (longest_value(each.column(0)) for each in batches)), 0
            )
    return longest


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


def longest_value(array: Any) -> int:
    """The bytes of the longest value at any depth, or in any dictionary."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return int(compute.max(compute.binary_length(array.dictionary)).as_py() or 0)
    if types.is_struct(array.type):
        return max(map(longest_value, array.flatten()), default=0)
    if hasattr(array, "values"):
        return longest_value(array.values)
    count: int = len(array) - array.null_count
    return count and int(array.get_total_buffer_size()) // count
