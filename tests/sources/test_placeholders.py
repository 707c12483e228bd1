"""Git LFS pointers and sign-in pages, in place of files of every format."""

from functools import partial

import pytest

from mploader import Dataset, Loader, SourceError
from support import by_old_rules
from support.server import Server

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 123456\n"
PAGE = '\n<!-- 1 -->\n<!DOCTYPE html>\n<html lang="en">\n<body>Please sign in</body>\n</html>\n'
SOURCES = {
    "a.txt": Dataset.from_text,
    "a.txt.gz": Dataset.from_text,
    "a.jsonl": Dataset.from_jsonl,
    "a.jsonl.zst": Dataset.from_jsonl,
    "a.csv": Dataset.from_csv,
    "a.parquet": Dataset.from_parquet,
    "a.tar": Dataset.from_tar,
    "a.tfrecord": Dataset.from_tfrecord,
    "a.npy": Dataset.from_npy,
    "a.npy.gz": Dataset.from_npy,
    "a.bin": partial(Dataset.from_tokens, length=4, dtype="uint16"),
}


@pytest.mark.parametrize(("text", "words"), [(POINTER, "git lfs pull"), (PAGE, "HTML")], ids=len)
def test_every_source_names_them(text, words, tmp_path):
    with Server(tmp_path) as server:
        for name, source in SOURCES.items():
            (tmp_path / name).write_text(text)
            is_text = (name, text) == ("a.txt", PAGE)
            for path in [f"{server.url}/{name}", *([] if is_text else [tmp_path / name])]:
                with pytest.raises(SourceError, match=f"{name}.*{words}"):
                    list(source(path))


@pytest.mark.parametrize("decode", [True, False])
def test_a_pointer_is_no_image(decode, tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "a.jpg").write_text(POINTER)
    with pytest.raises(SourceError, match=r"a\.jpg.*Git LFS"):
        list(Dataset.from_image_folder(tmp_path, decode=decode))


@pytest.mark.parametrize("name", ["manifest.json", "part-000000.arrow"])
def test_a_pointer_is_no_file_of_a_store(name, tmp_path):
    Dataset.range(3).save(tmp_path, workers=0)
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(SourceError, match=f"{name}.*Git LFS"):
        list(Dataset.load(tmp_path))


def test_html_that_is_meant_stays_readable(tmp_path):
    for name in ("a.txt", "a.html"):
        (tmp_path / name).write_text(PAGE)
    with Server(tmp_path) as server:
        for dataset in [
            Dataset.from_text(tmp_path / "a.txt"),
            Dataset.from_text(f"{server.url}/a.html"),
            Dataset.from_text(f"{server.url}/a.txt", allow_html=True),
        ]:
            assert list(dataset) == PAGE.splitlines()
    (tmp_path / "a.csv").write_text("<html>a</html>,1\n")
    assert len(Dataset.from_csv(tmp_path / "a.csv", column_names=["page", "label"])) == 1


def test_a_run_of_the_first_release_reads_on_in_served_html(tmp_path):
    (tmp_path / "a.txt").write_text(PAGE)
    with Server(tmp_path) as server:
        dataset = Dataset.from_text(f"{server.url}/a.txt")
        with by_old_rules(Loader(dataset, 0)) as loader, Loader(dataset, 0) as resumed:
            first = next(iter(loader))
            resumed.load_state_dict(loader.state_dict())
            assert [first, *iter(resumed)] == PAGE.splitlines()
