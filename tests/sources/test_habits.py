"""`ignore_errors` skips a damaged record, and never a file that is only read in the wrong way."""

import gzip
import io
import re
import zipfile
from decimal import Decimal
from functools import partial

import numpy as np
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.sources.records import stream
from support import by_old_rules, read

text, jsonl, table = Dataset.from_text, Dataset.from_jsonl, Dataset.from_csv
floats, integers = partial(table, columns={"p": float}), partial(table, columns={"p": int})
SOURCES = [text, jsonl, table]
NAMES = '"name"\n"Al"\n"José"\n"Zoë"\n"Bo"\n'


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, NAMES)
    return data.getvalue()


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "a").write_bytes(content if type(content) is bytes else content.encode())
        return tmp_path / "a"

    return write


MISREAD = [
    *((each, NAMES.encode("cp1252"), "encoding=.*check_encoding=False") for each in SOURCES),
    *((each, NAMES.encode("utf-16"), 'encoding="utf-16"') for each in SOURCES),
    *((each, gzip.compress(NAMES.encode(), mtime=0), "compression=") for each in SOURCES),
    (partial(text, compression="zip"), zipped("a", "b"), "holds 2 files"),
    (text, b"plain\n" * 500 + "é\nü\n".encode("cp1252"), "encoding="),
    (jsonl, '[{"a": 1},\n{"a": 2}]', "json.load"),
    (jsonl, '{"rows": [\n1,\n2,\n3\n]}', "json.load"),
    (table, "prénom,n\nAl,1\n".encode("cp1252"), "encoding="),
    (table, "a;b,c\n1;2,3\n", "delimiter="),
    (table, "Prices\na,b\n1,2\n3,4\n", "skip_rows=1"),
    (floats, "a,price\nx,1\n", "no column 'p'"),
    (partial(table, column_names=["a", "b"]), "1,2,3\n4,5,6\n", "column_names has 2"),
    (table, 'n\ttext\n1\t"No" he said\n2\tplain\n3\t"Yes" she said\n', "quoted=False"),
    (table, 'n\ttext\n1\t"No\n2\tplain\n3\tplain\n', "never closed"),
    (floats, "a;p\nx;1,5\ny;3\n", 'decimal=","'),
    (partial(floats, decimal=","), "a;p\nx;1.5\ny;3\n", r'decimal="\."'),
    (floats, "a;p\nx;1.5\ny;2.5\nz;1,234\n", "thousands"),
    (integers, "a,p\nx,1.0\ny,2.0\n", "as float"),
]


@pytest.mark.parametrize(("source", "content", "words"), MISREAD, ids=range(len(MISREAD)))
def test_how_a_file_is_written_is_not_skipped(file, source, content, words, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 16 + len(content) // 9)
    path = file(content)
    for dataset in [source(path), source(path).shuffle_blocks()]:
        with pytest.raises(SourceError, match=words):
            list(dataset.ignore_errors())
    with by_old_rules(Loader(source(path).ignore_errors(), 0)) as loader:
        assert len([*iter(loader)]) < len(content) and loader.stats().skipped


@pytest.mark.parametrize(
    ("source", "content", "kept"),
    [
        (text, b"a\nb\xe9\nc\n", 2),
        (text, "é\nü\nö\n".encode() + b"a\xff\nb\xff\n", 3),
        (text, b"a\n\xff\x01\n\x02\xfe\nb\n", 2),
        (jsonl, b'1\n"\xff"\n{"a": 1,\n{bad\n{bad\n2\n', 2),
        (table, b"a,b\nx,1\ny\xff,2\nz,3,4\nw,5\n", 2),
        (table, b"\x01\x02\xff,\x03\n\x04\xfe\n", 0),
        (table, 'a,b\n"x",1\n"y"?,2\nz,3\n', 2),
        (table, 'a,b\nx,1\n"cut', 1),
        (floats, "a;p\nx;1.5\ny;2,5\nz;3.5\nv;\nw;oops\n", 2),
        (integers, "a,p\nx,1\ny,2.0\nz,3\n", 2),
        (partial(jsonl, check_document=False), "1,\n2,\n3\n", 1),
        (partial(table, check_quotes=False), 'n\tt\n1\t"a" b\n2\tc\n3\t"d" e\n', 1),
        (partial(text, check_encoding=False), NAMES.encode("cp1252"), 3),
        (partial(jsonl, check_encoding=False), NAMES.encode("cp1252"), 3),
        (partial(table, check_encoding=False), NAMES.encode("cp1252"), 2),
    ],
)
def test_damage_is_skipped_however_the_file_is_cut(file, source, content, kept, monkeypatch):
    path = file(content)
    for size in [5, 999]:
        monkeypatch.setattr(stream, "BLOCK_BYTES", size)
        for dataset in [source(path), source(path).shuffle()]:
            assert len(list(dataset.ignore_errors())) == kept


def test_a_loader_can_be_given_an_old_state_of_a_shuffled_file_that_is_misread(file, tmp_path):
    (tmp_path / "b").write_text("one\ntwo\n")
    lines = text([file(NAMES.encode("utf-16")), tmp_path / "b"]).shuffle().ignore_errors()
    with pytest.raises(SourceError, match="utf-16"):
        list(lines)
    assert sorted(iter(by_old_rules(Loader(lines, 0)))) == ["one", "two"]


def test_workers_refuse_too(file):
    with pytest.raises(SourceError, match="encoding="):
        read(text(file(NAMES.encode("cp1252"))).shuffle().ignore_errors(), 1)


def test_token_files_that_need_an_argument_are_not_skipped(file):
    path = str(file(np.arange(1, 999, dtype="u4").tobytes()))
    for dtype in [None, "uint16"]:
        inner = partial(Dataset.from_tokens, length=4, dtype=dtype)
        with pytest.raises(SourceError, match="dtype"):
            list(Dataset.from_source([path]).flat_map(inner).ignore_errors())


@pytest.mark.parametrize(
    ("kind", "decimal", "cell", "grouped", "fractional"),
    [
        (float, ".", "12,500", 12500, 12.5),
        (float, ",", "-12.500", -12500, -12.5),
        (int, ".", "1,234", 1234, 1.234),
        (np.int32, ".", "1.000", 1000, 1),
        (float, ".", "1,234,567", 1234567, None),
        (float, ",", "12,34,567", 1234567, None),
        (float, ".", "1.234,5", 1234.5, None),
        (Decimal, ".", "1,234.5", 1234.5, None),
        (float, ",", "1\xa0234,5", 1234.5, None),
        (int, ".", "1'234", 1234, None),
        (float, ".", "0,234", None, 0.234),
        (float, ".", "1234,567", None, 1234.567),
    ],
)
def test_each_reading_of_a_number_gets_advice_that_works(
    file, kind, decimal, cell, grouped, fractional
):
    path = file(f"a;p\nx;{cell}\n")
    with pytest.raises(SourceError) as caught:
        list(table(path, {"p": kind}, decimal=decimal))
    function = re.search("thousands.*`(.*)`", str(caught.value))
    mark = re.search('decimal="(.)"', str(caught.value))
    assert (function and table(path, {"p": eval(function[1])})[0]["p"]) == grouped
    assert (mark and floats(path, decimal=mark[1])[0]["p"]) == fractional
