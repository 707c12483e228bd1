"""`from_arrow` over a network."""

import json

import pyarrow as pa
import pytest

from mploader import Dataset, Loader, SourceError
from support.remote import epoch

ROWS = 200


def write(folder, **options):
    """As `save_to_disk` does, but the second is a file and not a stream."""
    folder.mkdir()
    for number, new in enumerate([pa.ipc.new_stream, pa.ipc.new_file]):
        numbers = range(number * ROWS, (number + 1) * ROWS)
        table = pa.table(
            {
                "n": numbers,
                "text": [f"{n}" * (n % 9) for n in numbers],
                "kind": pa.array(["ab"[n % 2] for n in numbers]).dictionary_encode(),
                "large": [b"%05d" % n * 2000 for n in numbers],
            }
        )
        path = folder / f"{number}.arrow"
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, 50)
    files = [{"filename": "1.arrow"}, {"filename": "0.arrow"}]
    (folder / "state.json").write_text(json.dumps({"_data_files": files}))
    (folder / "dataset_info.json").write_text("{}")
    return folder


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_remote_files_give_the_rows_of_local_ones(scratch, compression):
    local = Dataset.from_arrow(write(scratch.folder / "saved", compression=compression))
    on_web = Dataset.from_arrow(f"{scratch.url}/saved/")
    on_s3 = Dataset.from_arrow("s3://bucket/saved", storage_options=scratch.s3_options)
    assert epoch(on_s3) == epoch(local)
    assert epoch(on_web.shuffle(), 1) == epoch(local.shuffle())
    assert epoch(on_web.shuffle().take(20), memory="9kB") == epoch(local.shuffle().take(20))


def test_only_the_wanted_columns_and_rows_are_fetched(scratch):
    folder = write(scratch.folder / "saved")
    size = sum(path.stat().st_size for path in folder.iterdir())
    rows = Dataset.from_arrow(f"{scratch.url}/saved/", ["n", "text"])
    assert scratch.take_log()[1] < size / 50
    assert len(set(epoch(rows.shuffle()))) == 2 * ROWS
    requests, sent = scratch.take_log()
    assert requests == 8 and sent < size / 50

    rows = Dataset.from_arrow(f"{scratch.url}/saved/")
    assert len(epoch(rows.shuffle().take(20), memory="1MB")) == 20
    assert scratch.take_log()[1] < size / 5


def test_an_outage_or_a_replaced_file_is_not_skipped(scratch):
    folder = write(scratch.folder / "saved")
    rows = Dataset.from_arrow(f"{scratch.url}/saved/").shuffle().ignore_errors()
    scratch.fault = lambda handler: 503
    with pytest.raises(SourceError, match=r"saved/\d.arrow.*503"):
        list(Loader(rows, 0, retries=0))
    scratch.fault = lambda handler: None
    (folder / "0.arrow").write_bytes((folder / "1.arrow").read_bytes())
    with pytest.raises(SourceError, match=r"saved/0.arrow"):
        list(Loader(rows, 0))
