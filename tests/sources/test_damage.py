"""Files that are missing, cut off, corrupt, or not what their names say."""

import gzip
import io
import random
import shutil
import struct
import tarfile
import tracemalloc
from contextlib import suppress

import google_crc32c
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mploader import Dataset, Loader, SourceError, parse_example
from mploader.sources.formats import text as text_format
from mploader.sources.records import stream
from support import plain, read
from support.samples import BY_NAME


def until_error(dataset, workers=0):
    got = []
    with Loader(dataset, workers) as loader, pytest.raises(SourceError) as caught:
        got.extend(loader)
    return plain(got), str(caught.value)


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("a.jsonl", "line"),
        ("a.tfrecord", "record"),
        ("a.tar", "sample"),
        ("a.npy", "row"),
        ("a.txt.gz", "line"),
        ("a.tar.gz", "sample"),
        ("a.csv.gz", "line"),
        ("a.tfrecord.gz", "record"),
        ("a.npy.gz", "row"),
    ],
)
def test_a_cut_off_file_gives_its_good_elements_first(name, unit, data, tmp_path):
    whole, path, sample = (
        (data / name).read_bytes(),
        tmp_path / name,
        BY_NAME[name.removesuffix(".gz")],
    )
    path.write_bytes(whole[: len(whole) * 2 // 3 + 12])
    got, message = until_error(sample.source([path, data / name]), 2)
    assert len(got) > 100 and got == sample.expected[: len(got)]
    assert f"{path}, {unit} " in message
    if name not in ("a.jsonl", "a.csv.gz"):
        assert f"{unit} {len(got) + 1}:" in message and "cut off" in message
    assert plain(list(sample.source([path, data / name]).ignore_errors(1))) == got + sample.expected


@pytest.mark.parametrize("name", [*BY_NAME, "a.jsonl.gz", "a.tar.gz"])
def test_random_damage_is_only_ever_a_source_error_and_parts_agree(
    name, data, tmp_path, monkeypatch
):
    if name == "images":
        shutil.copytree(data / name, tmp_path / name)
        (tmp_path / name / "bee" / "20.bmp").write_bytes(b"BM junk")
        got, message = until_error(Dataset.from_image_folder(tmp_path / name))
        assert len(got) == 20 and "20.bmp" in message
        return
    rng, source = random.Random(name), BY_NAME[name.removesuffix(".gz")].source
    for attempt in range(12):
        content = bytearray((data / name).read_bytes())
        at = rng.randrange(len(content) if attempt else 9)
        content[at : at + rng.choice([1, 8, 10**9])] = rng.randbytes(rng.choice([0, 1, 8]))
        (tmp_path / name).write_bytes(content)
        with suppress(SourceError):
            list(source(tmp_path / name))
        whole = plain(list(source(tmp_path / name).ignore_errors()))
        with monkeypatch.context() as patch:
            patch.setattr(stream, "BLOCK_BYTES", len(content) // 7 + 1)
            assert plain(list(source(tmp_path / name).ignore_errors())) == whole
        if not name.endswith(("gz", "parquet")):
            shuffled = plain(list(source(tmp_path / name).shuffle().ignore_errors()))
            assert sorted(map(repr, shuffled)) == sorted(map(repr, whole))


def test_line_numbers_are_right_in_every_form(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 100)
    text = "".join("{bad\n" if i == 777 else "\n" if i % 5 == 0 else "1\r\n" for i in range(1, 999))
    (tmp_path / "a.jsonl").write_text(text)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    plain_file = Dataset.from_jsonl(tmp_path / "a.jsonl")
    for dataset in [plain_file, plain_file.shuffle(), Dataset.from_jsonl(tmp_path / "*.gz")]:
        assert "line 777: bad JSON" in until_error(dataset)[1]


def test_a_bad_checksum_costs_one_record(data, tmp_path):
    content = bytearray((data / "a.tfrecord").read_bytes())
    content[14] ^= 1
    (tmp_path / "a").write_bytes(content)
    assert "record 1: the checksum" in until_error(Dataset.from_tfrecord(tmp_path / "a"))[1]
    assert len(read(Dataset.from_tfrecord(tmp_path / "a").ignore_errors(), 1)) == 299


@pytest.mark.parametrize("size", [0, 3])
def test_every_byte_counts_among_tfrecords_of_one_size(tmp_path, size):
    records = [bytes([number, 0, 0])[:size] for number in range(9)] + [b"longer", b"\0" * size]
    content, path = b"".join(map(framed, records)), tmp_path / "a.tfrecord"
    path.write_bytes(content)
    assert list(Dataset.from_tfrecord(path)) == records
    path.write_bytes(content := content[: 9 * (16 + size)])
    assert list(Dataset.from_tfrecord(path)) == records[:9]
    for within in range(16 + size):
        at = 5 * (16 + size) + within
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        part, rest = ("length", []) if within < 12 else ("data", records[6:9])
        before, message = until_error(Dataset.from_tfrecord(path))
        assert before == records[:5] and f"record 6: the checksum of the record's {part}" in message
        assert list(Dataset.from_tfrecord(path).ignore_errors()) == records[:5] + rest


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.tfrecord", "a.tar", "a.npy"])
def test_wrong_compression_is_named(name, data, tmp_path):
    source = BY_NAME[name].source
    shutil.copy(data / f"{name}.gz", tmp_path / name)
    shutil.copy(data / name, tmp_path / f"{name}.gz")
    assert 'compression="gzip"' in until_error(source(tmp_path / name))[1]
    assert "compression=None" in until_error(source(tmp_path / f"{name}.gz"))[1]
    if name in ("a.txt", "a.jsonl", "a.csv"):
        assert "compression=" in until_error(source(tmp_path / name).ignore_errors())[1]
    else:
        assert list(source(tmp_path / name).ignore_errors(1)) == []
    assert plain(list(source(tmp_path / name, compression="GZIP"))) == BY_NAME[name].expected


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tar", "a.parquet", "a.npy"])
def test_a_file_that_is_missing_or_goes_missing(name, data, tmp_path):
    with pytest.raises(SourceError, match=f"no file matches .*{name}"):
        BY_NAME[name].source(tmp_path / name)
    dataset = BY_NAME[name].source([data / name, shutil.copy(data / name, tmp_path)])
    (tmp_path / name).unlink()
    got, message = until_error(dataset)
    assert got == BY_NAME[name].expected and str(tmp_path / name) in message


def test_a_long_line_is_refused_without_being_read(tmp_path):
    with open(tmp_path / "a.txt", "wb") as file:
        file.write(b"short\n")
        file.truncate(20 << 30)
    elements = iter(Dataset.from_text(tmp_path / "a.txt", max_record_bytes="1MB"))
    assert next(elements) == "short"
    with pytest.raises(SourceError, match=r"line 2: .*max_record_bytes=1000000"):
        next(elements)
    loader = Loader(Dataset.from_text(tmp_path / "a.txt", max_record_bytes="1MB"), 1)
    with loader, pytest.raises(SourceError, match="line 2: "):
        list(iter(loader))


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload, length=None):
    head = struct.pack("<Q", len(payload) if length is None else length)
    return head + masked_crc(head) + payload + masked_crc(payload)


@pytest.mark.parametrize("limit", ["64MiB", "1000TB"])
def test_a_damaged_length_allocates_nothing(tmp_path, limit):
    (tmp_path / "a.tfrecord").write_bytes(framed(b"ok") + framed(b"", 1 << 45))
    for name, kind in [("a.tar", tarfile.REGTYPE), ("b.tar", tarfile.GNUTYPE_LONGNAME)]:
        header = tarfile.TarInfo("a.txt")
        header.size, header.type = 1 << 45, kind
        (tmp_path / name).write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    tracemalloc.start()
    try:
        assert until_error(Dataset.from_tfrecord(tmp_path / "a.tfrecord", max_record_bytes=limit))[
            0
        ] == [b"ok"]
        for name in ["a.tar", "b.tar"]:
            assert until_error(Dataset.from_tar(tmp_path / name, max_record_bytes=limit))[0] == []
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("newline", "\n\r")
@given(st.text("ab\r\n", max_size=40), st.integers(1, 9), st.integers(1, 9), st.integers(1, 12))
def test_lines_under_any_part_block_and_limit(tmp_path_factory, newline, text, part, block, limit):
    lines = io.StringIO(text, newline="" if newline == "\r" else newline).readlines()
    lines = [line.removesuffix("\n").removesuffix("\r") for line in lines]
    path = tmp_path_factory.getbasetemp() / "lines"
    path.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "BLOCK_BYTES", part)
        patch.setattr(text_format.Lines, "read_bytes", block)
        dataset = Dataset.from_text(path, newline=newline, max_record_bytes=limit)
        assert len(dataset) == len(lines)
        with Loader(dataset.ignore_errors(too_large=True), 0) as loader:
            assert list(loader) == [line.rstrip("\r") for line in lines if len(line) <= limit]
            assert loader.stats().skipped == sum(len(line) > limit for line in lines)


@given(st.lists(st.binary(max_size=30), max_size=6), st.integers(1, 50))
def test_tfrecord_and_tar_round_trip_in_any_parts(tmp_path_factory, payloads, part):
    folder = tmp_path_factory.getbasetemp()
    (folder / "records").write_bytes(b"".join(map(framed, payloads)))
    with tarfile.open(folder / "archive", "w") as archive:
        for index, payload in enumerate(payloads):
            header = tarfile.TarInfo(f"{'n' * part * 3}{index}.bin")
            header.size = len(payload)
            archive.addfile(header, io.BytesIO(payload))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "BLOCK_BYTES", part)
        assert list(Dataset.from_tfrecord(folder / "records")) == payloads
        patch.setattr(stream, "BLOCK_BYTES", part * 100 + 300)
        assert [sample["bin"] for sample in Dataset.from_tar(folder / "archive")] == payloads


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, body):
    return varint(number * 8 + 2) + varint(len(body)) + body


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1)),
    st.booleans(),
    st.binary(max_size=20),
    st.integers(0, 40),
)
def test_parse_example_reads_packed_and_unpacked_and_survives_junk(numbers, packed, junk, at):
    body = (
        field(1, b"".join(map(varint, numbers)))
        if packed
        else b"".join(b"\x08" + varint(n) for n in numbers)
    )
    record = field(1, field(1, field(1, b"n") + field(2, field(3, body))))
    assert plain(parse_example(record)) == {"n": numbers}
    with suppress(SourceError):
        assert isinstance(parse_example(record[:at] + junk + record[at + 1 :]), dict)
