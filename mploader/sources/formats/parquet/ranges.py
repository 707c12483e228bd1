"""The parts of a remote Parquet file that must be fetched: its footer, and the chosen columns."""

from typing import Any

from mploader.graph import Context
from mploader.io.files import File
from mploader.io.remote.downloads import ByteRange, merged

_FIRST_TAIL_BYTES = 1 << 12
_MERGED_GAP_BYTES = 1 << 12
_LEAST_AHEAD_BYTES = 1 << 17


def footer_of(file: File) -> Any:
    """A stream that ends as the file does. pyarrow would fetch 64 kB, whatever the footer's size."""
    import pyarrow

    if file.remote is None:
        return file.raw()
    start = max(0, file.size - _FIRST_TAIL_BYTES)
    (tail,) = file.read_ranges([start], [file.size])
    first = file.size - 8 - int.from_bytes(tail[-8:-4], "little")
    if tail.endswith(b"PAR1") and 0 <= first < start:
        tail = file.read_ranges([first], [start])[0] + tail
    return pyarrow.BufferReader(b"PAR1" + tail)


def column_spans(
    file: File, footer: Any, group: int, names: list[str], context: Context
) -> list[ByteRange]:
    """Neighbouring small columns make one request. Columns are read side by side, so large ones cannot."""
    if file.remote is None:
        return []
    row_group, wanted, ranges = footer.row_group(group), set(names), []
    for column in map(row_group.column, range(row_group.num_columns)):
        parts = column.path_in_schema.split(".")
        if any(".".join(parts[:count]) in wanted for count in range(1, len(parts) + 1)):
            start = min(
                filter(None, [column.data_page_offset, column.dictionary_page_offset]), default=0
            )
            ranges.append((start, min(file.size, start + column.total_compressed_size)))
    room = 4 * context.chunk_bytes
    ahead = (
        room
        if sum(end - start for start, end in ranges) <= room
        else max(_LEAST_AHEAD_BYTES, room // len(ranges))
    )
    return [
        ByteRange(start, end, ahead, keep=ahead if end - start <= ahead else 0)
        for start, end in merged(ranges, _MERGED_GAP_BYTES, ahead)
        if start < end
    ]
