"""Archives whose names or order leave their samples in doubt, huge members, and hidden folders."""

import codecs
import io
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pytest
import zstandard

from mploader import CheckpointError, Dataset, Loader, SourceError
from mploader.sources.records import stream
from support import by_old_rules, read


@pytest.fixture
def archive(tmp_path):
    def write(names, suffix="tar"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{suffix}"
        with tarfile.open(path, "w" if suffix == "tar" else "w:gz") as file:
            for name in names:
                member = tarfile.TarInfo(name)
                member.size = len(name)
                file.addfile(member, io.BytesIO(name.encode()))
        return path

    return write


def samples(path, **options):
    """The same as a stream and by index, and each field holds its own file."""
    dataset = Dataset.from_tar(path, **options)
    rows = read(dataset, 0)
    assert rows == [dataset[index] for index in range(len(dataset))]
    found = [(row.pop("__key__"), *row) for row in rows]
    for (key, *_), row in zip(found, rows):
        assert all(data.decode() == f"{key}.{field}".rstrip(".") for field, data in row.items())
    return found


def assert_refused(path, match, workers=0):
    dataset = Dataset.from_tar(path)
    with pytest.raises(SourceError, match=match):
        read(dataset.ignore_errors(too_large=True), workers)
    if path.suffix == ".tar":
        with pytest.raises(SourceError, match=match):
            len(Dataset.from_tar(path))


PAIRS = [f"{key:03}.{field}" for key in range(150) for field in ("cls", "jpg")]
UNSORTED = {
    "as a folder lists them": random.Random(0).sample(PAIRS, len(PAIRS)),
    "one kind after the other": PAIRS[1::2] + PAIRS[::2],
    "one stray": [*PAIRS[:200], *PAIRS[201:], PAIRS[200]],
    "an appended field": [*PAIRS, "070.json"],
}


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
@pytest.mark.parametrize("order", UNSORTED)
def test_an_unsorted_archive_is_refused(archive, order, suffix, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 40_000)
    path = archive(UNSORTED[order], suffix)
    assert_refused(path, "not neighbours.*--sort=name.*allow_unsorted", 2 * (order == "one stray"))
    rows = read(Dataset.from_tar(path, allow_unsorted=True), 0)
    assert sum(len(row) - 1 for row in rows) == len(UNSORTED[order])


def test_an_unsorted_archive_is_refused_before_a_sample_lacks_a_field(archive, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1000)
    path = archive(["1.jpg", "2.jpg", "3.jpg", "2.cls", "1.cls", "3.cls"])
    with pytest.raises(SourceError, match="not neighbours"):
        next(iter(Dataset.from_tar(path)))


def test_samples_may_differ_in_their_fields_and_share_a_key(archive):
    names = ["notes.md", "a.jpg", "b.png", "c.cls", "c.png", "a.jpg"]
    expected = [("notes", "md"), ("a", "jpg"), ("b", "png"), ("c", "cls", "png"), ("a", "jpg")]
    assert samples(archive(names)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["cat.0.jpg", "cat.1.jpg"],
        ["Mr. Ito.jpg", "Mr. Oz.jpg"],
        ["a_jpg.rf.f3.jpg", "a_jpg.rf.e9.jpg"],
        ["ann.lee.jpg", "ann.lee.txt", "ann.ng.jpg", "ann.ng.txt"],
    ],
)
def test_dots_do_not_merge_samples(archive, names):
    assert_refused(path := archive(names), 'dot.*key_dot="last"')
    keys = dict.fromkeys(name.rpartition(".")[0] for name in names)
    assert [key for key, *_ in samples(path, key_dot="last")] == list(keys)
    assert len(read(Dataset.from_tar(path, key_dot="first"), 0)) == 1
    with pytest.raises(SourceError, match="key_dot"):
        read(Dataset.from_tar(path, max_record_bytes=len(names[0]) * (len(names) - 1)), 0)


def test_fields_may_have_dots(archive):
    fields = [("left.png", "right.png"), ("0.jpg", "1.jpg", "json"), ("t1.nii.gz", "t2.nii.gz")]
    expected = [(f"v1.0/{key}", *each) for key, each in enumerate(fields)]
    assert samples(archive(f"{k}.{field}" for k, *each in expected for field in each)) == expected


def test_a_state_does_not_fit_other_keys(archive):
    path = archive(PAIRS)
    with Loader(Dataset.from_tar(path), 0) as loader:
        state = loader.state_dict()
    other = Dataset.from_tar(path, key_dot="last")
    with Loader(other, 0) as loader, pytest.raises(CheckpointError, match="key_dot"):
        loader.load_state_dict(state)


def test_files_without_an_extension(archive):
    assert samples(archive(["README", "d/LICENSE-MIT", "__index__", "a.jpg"])) == [("a", "jpg")]
    assert_refused(path := archive(["a", "a.json", "b"]), "a has no extension.*extensionless")
    assert samples(path, extensionless="keep") == [("a", "", "json"), ("b", "")]
    assert samples(path, extensionless="skip") == [("a", "json")]


def test_notes_are_no_samples(archive, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1500)
    names = ["./README.md", "./Thumbs.db", "a.jpg", "a.txt", "d/LICENSE.txt", "d/desktop.ini"]
    names += ["NOTICE.jpg", "NOTICE.txt", "notice.txt", "readme.txt"]
    expected = [("a", "jpg", "txt"), ("NOTICE", "jpg", "txt"), ("notice", "txt")]
    assert samples(path := archive(names)) == expected
    assert len(read(Dataset.from_tar(archive(names, "tgz")), 0)) == 3
    assert len(samples(path, extensionless="keep")) == 8
    assert len([*iter(by_old_rules(Loader(Dataset.from_tar(path), 0)))]) == 8


def test_only_hidden_folders_are_passed_over(archive):
    shown = ["./a.x", "../b/c.x", "__background__/d.x"]
    hidden = ["d/.ipynb_checkpoints/a.x", "./.git/HEAD", "__MACOSX/b.x", "d/.DS_Store"]
    path = archive([*hidden[:2], *shown, *hidden[2:]])
    assert samples(path) == [(name[:-2], "x") for name in shown]
    assert_refused(path := archive(["me/.cache/a.x"]), r"\.cache.*hidden_folders=True")
    assert samples(path, hidden_folders=True) == [("me/.cache/a", "x")]


def test_hidden_names_in_a_zip_archive_are_passed_over(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as file:
        for name in [".a.txt", ".old/b.txt", "d/.old/c.txt", "d/e.txt"]:
            file.writestr(name, name)
    for pattern in (f"zip://**/*.txt::{path}", path):
        assert list(Dataset.from_text(pattern)) == ["d/e.txt"]
    assert list(Dataset.from_text(f"zip://.old/*.txt::{path}")) == [".old/b.txt"]


def header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)


def test_a_video_is_under_the_default_limit(tmp_path):
    with open(path := tmp_path / "a.tar", "wb") as file:
        file.write(header("a.mp4", 80 << 20))
        file.truncate((80 << 20) + 2048)
    assert [len(row["mp4"]) for row in Dataset.from_tar(path).ignore_errors()] == [80 << 20]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_huge_compressed_member_is_refused_at_its_header(tmp_path, workers):
    """To decompress its 512 GiB would outlast the test."""
    start = zstandard.compress(header("a.bin", 0) + header("b.bin", 512 << 30))
    zeros = zstandard.compress(bytes(64 << 20))
    (path := tmp_path / "a.tar.zst").write_bytes(start + zeros * 8192)
    with Loader(Dataset.from_tar(path), workers) as loader:
        rows = iter(loader)
        assert next(rows)["__key__"] == "a"
        with pytest.raises(SourceError, match=r"sample 2: .*max_record_bytes"):
            next(rows)


def test_a_skipped_compressed_sample_counts_once_and_a_resume_passes_it(archive):
    path = archive(["a.x", "b.long1", "b.long2", "b.x", "c.x", "d.long1", "e.x", "f.long1"], "tgz")
    dataset = Dataset.from_tar(path, max_record_bytes=5).ignore_errors(too_large=True)
    with Loader(dataset, 0) as loader:
        steps = [(row["__key__"], loader.state_dict()) for row in iter(loader)]
        assert loader.stats().skipped == 3
        for done, (_, state) in enumerate(steps[:2], 1):
            loader.load_state_dict(state)
            assert [row["__key__"] for row in iter(loader)] == list("ace"[done:])


def archive_of(path, members):
    with tarfile.open(path, "w") as file:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            file.addfile(member, io.BytesIO(data))
    return path


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_decode_gives_values_and_leaves_the_rest_encoded(tmp_path):
    values = {
        "TXT": ("é\r\n".encode(), "é\r\n"),
        "empty.txt": (b"", ""),
        "marked.txt": ("é".encode("utf-8-sig"), "é"),
        "wide.txt": ("é".encode("utf-16"), "é"),
        "wider.txt": ("é".encode("utf-32"), "é"),
        "Meta.Json": (codecs.BOM_UTF8 + b'{"a": [1, null]}', {"a": [1, None]}),
        "cls": (codecs.BOM_UTF8 + b"-07\n", -7),
    }
    kept = dict.fromkeys(["jpg", "mp4", "pkl", "pt", "json.gz", "txt.wav"], pickle.dumps(1))
    arrays = [np.arange(6).reshape(2, 3).T, np.array(1.5), np.zeros((0, 2), ">i2"), np.array(["é"])]
    members = {field: data for field, (data, _) in values.items()} | kept
    members |= {f"{number}.npy": npy(array) for number, array in enumerate(arrays)}
    path = archive_of(tmp_path / "a.tar", {f"a.{field}": data for field, data in members.items()})
    dataset = Dataset.from_tar(path, decode=True)
    for row in (*read(dataset, 0), *read(dataset, 1), dataset[0]):
        for number, array in enumerate(arrays):
            assert row[f"{number}.npy"].flags.writeable
            np.testing.assert_array_equal(row.pop(f"{number}.npy"), array, strict=True)
        assert row == {"__key__": "a", **kept, **{f.lower(): v for f, (_, v) in values.items()}}


@pytest.mark.parametrize(
    ("field", "data", "reason"),
    [
        ("txt", "é".encode("latin-1"), "utf-8"),
        ("json", b"", "Expecting value"),
        ("json", b"[" * 200_000, "nested too deeply"),
        ("cls", b"3_1", "not one integer"),
        ("cls", b"", "not one integer"),
        ("npy", npy(np.array([{}])), "pickled"),
        ("npy", pickle.dumps(np.ones(3)), "not an .npy"),
        ("npy", npy(np.ones(3))[:-1], "cut off"),
        ("npy", npy(np.ones(3)).replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }"), "cut off"),
        ("npy", npy(np.ones(3)).replace(b"}", b"("), ""),
        ("npy", npy(np.ones(3)) * 2, "several times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_member_that_cannot_be_decoded_is_named_and_can_be_skipped(tmp_path, field, data, reason):
    members = {"a.n.cls": b"1", "b.n.cls": b"2", f"b.{field}": data, "c.n.cls": b"3"}
    dataset = Dataset.from_tar(archive_of(tmp_path / "x.tar", members), decode=True)
    for rows in (dataset, dataset.shuffle()):
        with pytest.raises(SourceError, match=rf"x\.tar, sample 2: .*b\.{field} .*{reason}"):
            read(rows, 0)
        assert sorted(row["n.cls"] for row in read(rows.ignore_errors(), 0)) == [1, 3]


def test_decoded_samples_resume_are_traced_and_have_their_own_cache(tmp_path):
    path = archive_of(tmp_path / "a.tar", {f"{n}.cls": b"%d" % n for n in range(20)})
    dataset = Dataset.from_tar(path, decode=True).shuffle(5)
    with Loader(dataset, 0) as loader:
        steps = iter(loader)
        next(steps)
        state, rest = loader.state_dict(), list(steps)
    with Loader(dataset, 0) as loader:
        loader.load_state_dict(state)
        [[origin]] = loader.trace()
        assert (origin.value, origin.record) == (rest[0], rest[0]["cls"])
        assert list(loader) == rest
    for decode, first in [(False, b"0"), (True, 0)]:
        cached = Dataset.from_tar(path, decode=decode).cache(tmp_path / "cache")
        assert read(cached, 0)[0]["cls"] == first
