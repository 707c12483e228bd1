"""One file of a store: an Arrow IPC file, whose last batch is empty and describes the others.

That description is in the batch's custom metadata, under "mploader". It has the schema, the encoding of
the elements, and where each batch lies with the CRC-32C of those bytes, so nothing is read unchecked.
"""

import base64
import io
from itertools import pairwise
from typing import Any, NamedTuple

import google_crc32c

from mploader.io.damage import Damage, is_transient
from mploader.io.files import File
from mploader.store.format.encode import Encoded, Encoding
from mploader.store.format.folder import sealed, unsealed

_BATCH_BYTES = 1 << 17
"""A row that is read alone costs the check of its whole batch."""
_KEY = "mploader"
_MOST_LEADING_BYTES = 128


class Part(NamedTuple):
    """The description. `extra` is its writer's own."""

    count: int  # type: ignore[assignment]
    rows_per_batch: int
    encoding: Encoding
    schema: str
    offsets: list[int]
    crcs: list[int]
    compression: str | None
    extra: dict[str, Any]
    checksum: str = ""


_STORED_NAMES = ["form" if name == "encoding" else name for name in Part._fields[:-1]]


def _is_table(encoding: Encoding) -> bool:
    """Whether the elements' fields are the file's columns. If not, it has one, called "element"."""
    return encoding[0] == "record" and bool(encoding[2])


def part_bytes(
    elements: Encoded, compression: str | None, extra: dict[str, Any]
) -> tuple[Any, Part]:
    import pyarrow
    from pyarrow import ipc

    array, encoding = elements
    if _is_table(encoding):
        table = pyarrow.RecordBatch.from_struct_array(array)
    else:
        table = pyarrow.RecordBatch.from_arrays([array], ["element"])
    rows = max(1, min(len(array), len(array) * _BATCH_BYTES // max(1, array.nbytes)))
    options = ipc.IpcWriteOptions(compression=compression, use_threads=False)

    sink = io.BytesIO()
    with ipc.new_file(sink, table.schema, options=options) as writer:
        ends = []
        for start in range(0, len(array), rows):
            writer.write_batch(table.slice(start, rows))
            ends.append(sink.tell())
        offsets = [_end_of_schema(sink), *ends]
        with sink.getbuffer() as data:
            crcs = [google_crc32c.value(bytes(data[a:b])) for a, b in pairwise(offsets)]
        schema = base64.b64encode(table.schema.serialize()).decode()
        values = len(array), rows, encoding, schema, offsets, crcs, compression, extra
        fields = dict(zip(_STORED_NAMES, values, strict=True))
        writer.write_batch(table.slice(0, 0), custom_metadata={_KEY: (text := sealed(fields))})
    return sink.getbuffer(), _parsed(text)


def _end_of_schema(sink: io.BytesIO) -> int:
    """After the magic comes a message: a marker, its length, and so many bytes."""
    with sink.getbuffer() as data:
        start = bytes(data[:_MOST_LEADING_BYTES]).index(b"\xff" * 4) + 4
        return start + 4 + int.from_bytes(data[start : start + 4], "little")


def _parsed(text: bytes) -> Part:
    fields = unsealed(text)
    return Part(*(fields[name] for name in (*_STORED_NAMES, "checksum")))


def read_description(file: File) -> Part:
    import pyarrow
    from pyarrow import ipc

    with file.raw(peek=True) as stream:
        try:
            reader = ipc.open_file(stream, options=ipc.IpcReadOptions(use_threads=False))
            last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
            return _parsed(last.custom_metadata[_KEY])
        except (pyarrow.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            if is_transient(error):
                raise
            raise Damage(f"it is damaged or cut off ({error})") from None


def schema_of(part: Part) -> Any:
    import pyarrow
    from pyarrow import ipc

    return ipc.read_schema(pyarrow.py_buffer(base64.b64decode(part.schema)))


def check_batch(part: Part, batch: int, data: bytes) -> None:
    if google_crc32c.value(data) != part.crcs[batch]:
        raise Damage(
            f"it is damaged: the checksum of its bytes from {part.offsets[batch]:,} on is wrong"
        )


def elements_in(part: Part, schema: Any, data: Any) -> Any:
    """The array in the bytes of one batch."""
    import pyarrow
    from pyarrow import ipc

    batch = ipc.read_record_batch(pyarrow.py_buffer(data), schema)
    return batch.to_struct_array() if _is_table(part.encoding) else batch.column(0)
