"""A file that is stored with a Content-Encoding gives all that was uploaded."""

import gzip
import io
import zlib
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader, SourceError
from remote.bucket import SCHEMES
from support import through_json

LINES = [f"line {number} of the file" for number in range(5000)]
TEXT = "\n".join(LINES).encode()
PACKED = gzip.compress(TEXT)


def lines(bucket, scheme, name, **arguments):
    return list(iter(bucket.source(Dataset.from_text, scheme, name, **arguments)))


@pytest.fixture(params=[*SCHEMES, "google's http"])
def scheme(request, bucket):
    bucket.transcodes = "g" in request.param
    return request.param.split()[-1]


def test_text_is_whole_whatever_its_name_and_compression(bucket, scheme):
    for name in ("a.txt", "a.txt.gz"):
        bucket.put(name, PACKED, "gzip")
    for name in ["a.txt", "a.txt.gz", *(["*.txt", "*.gz"] * (scheme != "http"))]:
        assert lines(bucket, scheme, name) == LINES
    bucket.requests.clear()
    dataset = bucket.source(Dataset.from_text, scheme, "a.txt", compression="gzip")
    assert not any(method == "GET" and "/o" not in path for method, path in bucket.requests)
    assert list(iter(dataset)) == LINES


def test_a_compressed_file_that_is_compressed_again(bucket, scheme):
    for name in ("a.txt", "a.txt.gz"):
        bucket.put(name, gzip.compress(PACKED), "gzip")
    for name in ["a.txt.gz", *(["*.gz"] * (scheme != "http"))]:
        assert lines(bucket, scheme, name) == LINES
    with pytest.raises(SourceError, match='pass compression="gzip"'):
        lines(bucket, scheme, "a.txt")
    assert lines(bucket, scheme, "a.txt", compression="gzip") == LINES


def test_it_gives_the_order_and_states_of_the_plain_file(bucket, scheme, tmp_path):
    bucket.put("a.txt", PACKED, "gzip")
    (tmp_path / "a.txt").write_bytes(TEXT)
    local = Loader(Dataset.from_text(tmp_path / "a.txt").shuffle().take(40), 0)
    first, state = list(islice(local, 15)), through_json(local.state_dict())
    dataset = bucket.source(Dataset.from_text, scheme, "a.txt").shuffle().take(40)
    for options in ({}, {"cache_dir": tmp_path}):
        with Loader(dataset, 0, **options) as remote:
            remote.load_state_dict(state)
            assert first + list(remote) == list(iter(Loader(dataset, 0)))


def test_formats_that_seek(bucket, scheme, tmp_path):
    pq.write_table(pa.table({"n": range(900)}), table := io.BytesIO(), row_group_size=300)
    np.save(array := io.BytesIO(), np.arange(900))
    files = {"a.parquet": table.getvalue(), "a.npy": array.getvalue(), "images/cat/a.png": TEXT}
    Dataset.range(900).save(tmp_path / "store", workers=0)
    files |= {f"store/{path.name}": path.read_bytes() for path in tmp_path.glob("store/[!.]*")}
    for name, data in files.items():
        bucket.put(name, gzip.compress(data), "gzip")
    rows = bucket.source(Dataset.from_parquet, scheme, "a.parquet")
    assert [row["n"] for row in iter(rows)] == list(range(900))
    assert bucket.source(Dataset.from_npy, scheme, "a.npy")[899] == 899
    assert list(iter(bucket.source(Dataset.load, scheme, "store"))) == list(range(900))
    if scheme != "http":
        images = bucket.source(Dataset.from_image_folder, scheme, "images", decode=False)
        assert images[0]["image"] == TEXT


@pytest.mark.parametrize("scheme", SCHEMES)
def test_other_encodings_and_wrong_labels(bucket, scheme):
    for data, encoding in [
        (zlib.compress(TEXT), "deflate"),
        (PACKED, "aws-chunked, GZIP"),
        (TEXT, "utf-8"),
        (TEXT, "gzip"),
    ]:
        bucket.put("a.txt", data, encoding)
        assert lines(bucket, scheme, "a.txt") == LINES
    for data, encoding, words in [(TEXT, "br", "Encoding is br"), (PACKED[:-99], "gzip", "ended")]:
        bucket.put("a.txt", data, encoding)
        with pytest.raises(SourceError, match=words):
            lines(bucket, scheme, "a.txt")


def test_one_that_grows_is_not_cut_to_its_old_size(bucket):
    bucket.validators = lambda method, generation: {}
    bucket.put("a.txt", PACKED, "gzip")
    dataset = bucket.source(Dataset.from_text, "http", "a.txt")
    bucket.put("a.txt", gzip.compress(TEXT + b"\nmore"), "gzip")
    with pytest.raises(SourceError, match="changed"):
        list(iter(dataset.ignore_errors()))


def test_one_among_many_on_s3_is_an_error_whose_advice_works(bucket):
    for number in range(40):
        bucket.put(f"{number:02}.txt", b"plain")
    bucket.put("01.txt", gzip.compress(b"packed"), "gzip")
    with pytest.raises(SourceError, match=r"01\.txt: .*Content-Encoding.*with no `\*`"):
        list(iter(bucket.source(Dataset.from_text, "s3", "*.txt").ignore_errors()))
    assert lines(bucket, "s3", "{00..02}.txt") == ["plain", "packed", "plain"]
    bucket.put("00.txt", gzip.compress(b"packed"), "gzip")
    assert lines(bucket, "s3", "*.txt") == ["packed"] * 2 + ["plain"] * 38


def test_a_chain_that_would_cut_it_is_refused(bucket, tmp_path):
    def chained(url, storage_options):
        options = {"gs": storage_options, "simplecache": {"cache_storage": str(tmp_path)}}
        return Dataset.from_text(f"simplecache::{url}", storage_options=options)

    bucket.put("a.txt", PACKED, "gzip")
    with pytest.raises(SourceError, match="Give its plain URL"):
        bucket.source(chained, "gs", "a.txt")
