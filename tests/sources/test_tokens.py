"""`from_tokens`."""

import gzip
import os
import struct
import tracemalloc

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, Loader, SourceError
from support import exact, plain, read
from support.server import Server

DOCUMENTS = [[[1, 2, 3]], [[4], [5, 6]], [], [[]], [[7, 8, 9, 10, 11]]]


def write_megatron(prefix, documents=DOCUMENTS, dtype="<u2", code=8):
    sequences = [np.array(each, dtype) for document in documents for each in document]
    prefix.with_suffix(".bin").write_bytes(b"".join(map(bytes, sequences)))
    lengths = np.array(list(map(len, sequences)), "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)], dtype="<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    prefix.with_suffix(".idx").write_bytes(head + bytes(lengths) + bytes(starts) + bytes(bounds))


@pytest.mark.parametrize("stride", [None, 1, 3, 9])
def test_windows_of_each_kind_of_file(stride, tmp_path):
    tokens = np.arange(1, 12, dtype=np.uint16)
    tokens.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", tokens)
    write_megatron(tmp_path / "c")
    (tmp_path / "empty.bin").touch()
    expected = [tokens[start : start + 4] for start in range(0, 8, stride or 4)] * 3
    dataset = Dataset.from_tokens(tmp_path / "*", 4, dtype="uint16", stride=stride)
    assert exact(list(dataset)) == exact(expected) and len(dataset) == len(expected)
    assert str(dataset.element_spec) == "Spec(shape=(4,), dtype=uint16)"
    batches = dataset.shuffle().batch(2)
    assert exact(read(batches, 2)) == exact(list(Dataset.from_source(expected).shuffle().batch(2)))
    assert sorted(plain(list(dataset.shuffle_blocks()))) == sorted(plain(expected))
    with Server(tmp_path) as server:
        urls = [f"{server.url}/{name}" for name in ("a.bin", "b.npy", "c")]
        remote = Dataset.from_tokens(urls, 4, dtype="uint16", stride=stride)
        assert exact(list(remote)) == exact(expected)


@pytest.mark.parametrize("name", ["c", "c.bin", "c.idx", "c.*"])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_megatrons_documents(name, dtype, code, tmp_path):
    write_megatron(tmp_path / "c", dtype=dtype, code=code)
    expected = [
        np.array([token for each in document for token in each], dtype) for document in DOCUMENTS
    ]
    documents = Dataset.from_tokens(tmp_path / name, None)
    assert exact(list(documents)) == exact(expected) == exact([documents[n] for n in range(5)])


def test_files_that_cannot_be_right_are_refused_when_the_dataset_is_built(tmp_path):
    write_megatron(tmp_path / "pair")
    write_megatron(tmp_path / "cut")
    os.truncate(tmp_path / "cut.bin", 8)
    (tmp_path / "odd.bin").write_bytes(bytes(9))
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bytes(8)))
    np.save(tmp_path / "table.npy", np.zeros((4, 4), int))
    np.save(tmp_path / "wide.npy", np.zeros(9, np.int32))
    for names, length, dtype, words in [
        (["odd.bin"], 2, None, "pass its dtype"),
        (["odd.bin"], 2, "uint16", "no whole number of uint16"),
        (["odd.bin"], None, "uint8", "no .idx to tell its documents"),
        (["odd.bin"], 99, "uint8", "the longest has 9"),
        (["cut"], 2, None, "describes 22 bytes of tokens, and its .bin has 8"),
        (["a.bin.gz"], 2, "uint8", "compressed"),
        (["table.npy"], 2, None, "use from_npy"),
        (["pair"], 2, "int32", "holds uint16, but dtype is int32"),
        (["pair", "wide.npy"], 2, None, "holds int32, but .* holds uint16"),
        (["gone"], 2, None, "no file matches"),
    ]:
        with pytest.raises(SourceError, match=words):
            Dataset.from_tokens([tmp_path / name for name in names], length, dtype=dtype)


def write_llmc(path, tokens, magic=20240520, version=1, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, count or len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


@pytest.mark.parametrize(
    ("magic", "version", "dtype", "given"),
    [
        (20240520, 1, "uint16", None),
        (20240520, 1, "uint16", "uint16"),
        (20240801, 7, "uint32", None),
        (20240520, 1, "int32", "int32"),
    ],
)
def test_the_header_of_llmc_is_not_tokens(magic, version, dtype, given, tmp_path):
    tokens = np.arange(50_000, 50_012, dtype=dtype)
    path = write_llmc(tmp_path / "a.bin", tokens, magic, version)
    assert exact(list(Dataset.from_tokens(path, 4, dtype=given))) == exact(
        list(tokens.reshape(3, 4))
    )
    with pytest.raises(SourceError, match=r"but dtype is uint8|another dtype"):
        Dataset.from_tokens(path, 4, dtype="uint8")
    with pytest.raises(SourceError, match="promises 13 tokens"):
        Dataset.from_tokens(write_llmc(path, tokens, magic, version, 13), 4, dtype=given)


@pytest.mark.parametrize(
    ("boundaries", "expected"),
    [
        ([0, 2], [[1, 2, 3], [4], [5, 6]]),
        ([1, 3], [[1], [2, 3, 4], [5, 6]]),
        *((none, [[1], [2, 3], [4], [5, 6]]) for none in ([0], [], None)),
    ],
)
def test_a_sequence_outside_the_documents_is_one_by_itself(boundaries, expected, tmp_path):
    write_megatron(tmp_path / "c", [[[1], [2, 3], [4], [5, 6]]])
    index = (tmp_path / "c.idx").read_bytes()
    count = b"" if boundaries is None else struct.pack("<Q", len(boundaries))  # fairseq has none.
    ends = np.array(boundaries or [], "<i8").tobytes()
    (tmp_path / "c.idx").write_bytes(index[:26] + count + index[34:-16] + ends)
    assert plain(list(Dataset.from_tokens(tmp_path / "c", None))) == expected


def test_short_files_and_appended_arrays_are_not_lost_unasked(tmp_path):
    for number, count in enumerate([8, 7, 0]):
        np.save(tmp_path / f"{number}.npy", np.full(count, number))
    with pytest.raises(
        SourceError, match=r"1 of 3 files are shorter.*1\.npy has 7.*skip_short_files"
    ):
        Dataset.from_tokens(tmp_path / "*", 8)
    assert plain(list(Dataset.from_tokens(tmp_path / "*", 8, skip_short_files=True))) == [[0] * 8]
    with open(tmp_path / "0.npy", "ab") as file:
        np.save(file, np.arange(8))
    with pytest.raises(SourceError, match="several times"):
        Dataset.from_tokens(tmp_path / "0.npy", 8)


@pytest.mark.parametrize(
    ("vocabulary", "written", "wrong"),
    [
        (4, "uint16", ["uint8", "uint32", "uint64"]),
        (65, "uint16", ["uint8", "int32", "float16"]),
        (50_257, "uint16", ["int16", "uint32", "int32", "int64"]),
        (128_256, "uint32", ["uint8", "uint16", "int64", "float32"]),
        (262_144, "int64", ["uint16", "int32", "float64"]),
    ],
)
def test_a_dtype_that_is_plainly_wrong_is_refused(vocabulary, written, wrong, tmp_path):
    rng = np.random.default_rng(0)
    for tokens in [rng.integers(vocabulary, size=4096), vocabulary ** rng.random(4096)]:
        tokens.astype(written).tofile(path := tmp_path / "a.bin")
        assert Dataset.from_tokens(path, 9, dtype=written)[0].tolist() == list(map(int, tokens[:9]))
        for dtype in wrong:
            with pytest.raises(SourceError, match=f"as {dtype}, .*check_dtype=False"):
                Dataset.from_tokens(path, 9, dtype=dtype)
            assert len(Dataset.from_tokens(path, 9, dtype=dtype, check_dtype=False))


@pytest.mark.parametrize("start", [0, 9000])
@pytest.mark.parametrize(
    ("written", "padding", "wrong"),
    [
        ("uint16", 0, ["uint32", "int64", "float32"]),
        ("uint32", 0, ["uint16", "uint64", "float32"]),
        ("int32", -100, ["uint16"]),
    ],
)
def test_padding_does_not_hide_a_wrong_dtype(written, padding, wrong, start, tmp_path):
    tokens, at = np.random.default_rng(0).zipf(1.2, 20_480) % 32_000, np.arange(20_480)
    tokens = np.where((at % 2048 < 40) & (at >= start), tokens, padding)
    tokens.astype(written).tofile(path := tmp_path / "a.bin")
    assert Dataset.from_tokens(path, len(at), dtype=written)[0].tolist() == tokens.tolist()
    for dtype in wrong:
        with pytest.raises(SourceError, match=f"as {dtype}, "):
            Dataset.from_tokens(path, 9, dtype=dtype)


def test_unusual_tokens_are_not_taken_for_a_wrong_dtype(tmp_path):
    rng = np.random.default_rng(0)
    for tokens in [
        np.where(rng.random(999) < 0.8, -100, 30_000).astype("i2"),
        np.where(rng.random(998) < 0.8, -100, 99_000).astype("i4"),
        np.pad(rng.integers(50_000, size=20), (0, 980)).astype("u2"),
        rng.integers(10**7, size=998).astype(">u4"),
        rng.integers(4, size=1000).astype("u1"),
        rng.random(998).astype("f4"),
    ]:
        tokens.tofile(tmp_path / "a.bin")
        assert len(Dataset.from_tokens(tmp_path / "a.bin", 1, dtype=tokens.dtype)) == len(tokens)


def test_a_damaged_index_fails_only_its_own_documents(tmp_path):
    write_megatron(tmp_path / "c")
    with open(tmp_path / "c.idx", "r+b") as file:
        file.seek(34)
        file.write(struct.pack("<i", 999))
    assert len(list(Dataset.from_tokens(tmp_path / "c", None).ignore_errors())) == 4


def test_a_file_that_is_cut_later_or_read_in_another_way_is_noticed(tmp_path):
    np.arange(9999, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    loader = Loader(Dataset.from_tokens(path, 4, dtype="uint16"), 0)
    elements = iter(loader)
    next(elements)
    with pytest.raises(CheckpointError, match="stride=2"):
        Loader(Dataset.from_tokens(path, 4, dtype="uint16", stride=2), 0).load_state_dict(
            loader.state_dict()
        )
    os.truncate(path, 8)
    with pytest.raises(SourceError, match="size has changed"):
        list(elements)


def test_a_terabyte_is_shuffled_in_constant_memory(tmp_path):
    for number in range(16):
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.truncate(1 << 36)
    tracemalloc.start()
    try:
        dataset = Dataset.from_tokens(tmp_path / "*.bin", 2048, dtype="uint16")
        assert sum(len(batch) for batch in dataset.shuffle().batch(8).take(50)) == 400
        assert len(dataset) == 1 << 28 and tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
