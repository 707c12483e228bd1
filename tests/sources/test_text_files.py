"""Text, JSONL and CSV files as people save them."""

import csv
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mploader import Dataset, SourceError
from mploader.sources.formats import text as text_format
from mploader.sources.records import stream
from support import read

COLUMNS = {"item name": str, "price": float}
CLEAN = [{"item name": "NA", "price": 1.5}, {"item name": "007", "price": 20.0}]
AS_TEXT = [{"item name": "NA", "price": "1.5"}, {"item name": "007", "price": "20"}]


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return tmp_path / "file"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_line_endings_and_encodings(file, ending, encoding):
    given = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    path = file(ending.join(['"é"', "", " 2", ""]), encoding)
    assert list(Dataset.from_text(path, **given)) == ['"é"', "", " 2"]
    assert list(Dataset.from_jsonl(path, **given)) == ["é", 2]
    assert list(Dataset.from_csv(path, **given)) == [{"é": " 2"}]
    if given:
        with pytest.raises(SourceError, match="encoding="):
            list(Dataset.from_text(path))


@pytest.mark.parametrize(
    "text",
    [
        "item name,price\nNA,1.5\n007,20",
        "item name;price\r\nNA;1.5\r\n007;20\r\n",
        "\ufeffitem name\tprice\nNA\t1.5\n007\t20\n",
        '\ufeff"item name","price"\n"NA","1.5"\n"007","20"\n',
        "\n\nitem name,price\n\nNA,1.5\n,\n  \n007,20\n\n",
        " item name , price \nNA,1.5\n007,20\n",
        "item name,price,\nNA,1.5,\n007,20,\n",
        "sep=;\nitem name;price\nNA;1.5\n007;20\n",
    ],
)
def test_csv_variants_give_the_clean_result(file, text):
    assert list(Dataset.from_csv(file(text))) == AS_TEXT
    assert list(Dataset.from_csv(file(text), COLUMNS)) == CLEAN


@pytest.mark.parametrize("title", ["Prices\n", "Prices,\n\n", "Prices, by item, 2024\nprice\n"])
def test_a_title_is_passed_over_if_columns_are_named_and_else_reported(file, title):
    path = file(title + "Price,Item_Name\n1.5,NA\n20,007\n")
    assert list(Dataset.from_csv(path, COLUMNS)) == CLEAN
    with pytest.raises(SourceError, match=r"skip_rows|fields"):
        list(Dataset.from_csv(path))
    assert len(Dataset.from_csv(path, skip_rows=title.count("\n"))) == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("item name;price\nNA;1,5\n", {}, "line 2: column 'price' has '1,5'.*decimal=\",\""),
        ("item name;price\nNA;1.500\n", {"decimal": ","}, "line 2: column 'price' has '1.500'"),
        ("item name,price\nNA,1,5\n", {}, "line 2: it has 3 fields.*decimal commas"),
        ('item name,price\n"a\nb",1\nNA,\n', {}, "line 4: .*empty values"),
        ("item name,price\nNA\n", {}, "line 2: it has 1 fields"),
        ('item name,price\n"NA,1\n007,2\n', {}, "line 2: a quote is never closed"),
        ("item name,cost\nNA,1\n", {}, "no column 'price'.*'cost'"),
        ("item name,price,price\nNA,1,2\n", {}, "2 columns called 'price'"),
        ("item name,price\nNA,1\nitem name,price\n", {}, "line 3: the header comes again"),
        ("", {}, "no header"),
    ],
)
def test_csv_that_cannot_be_read_for_sure_says_why(file, text, options, message):
    with pytest.raises(SourceError, match=message):
        list(Dataset.from_csv(file(text), COLUMNS, **options))


def test_csv_options(file, tmp_path):
    assert (
        list(Dataset.from_csv(file("item name;price\nNA;1,5\n007;20"), COLUMNS, decimal=","))
        == CLEAN
    )
    assert (
        list(Dataset.from_csv(file("NA;1.5\n007;20"), COLUMNS, column_names=list(COLUMNS))) == CLEAN
    )
    assert list(Dataset.from_csv(file("ok\nFalse\nTRUE"), {"ok": bool})) == [
        {"ok": False},
        {"ok": True},
    ]
    assert list(Dataset.from_csv(file('a\tb\n"x\ty'), quoted=False)) == [{"a": '"x', "b": "y"}]
    with pytest.raises(SourceError, match="could be ',' or ';'"):
        list(Dataset.from_csv(file("a;b,c\n1;2,3")))
    with pytest.raises(SourceError, match="could be ',' or ';'"):
        list(Dataset.from_csv(file("1,5;2\n3,5;4"), column_names=["x", "y"]))
    with pytest.raises(SourceError, match="could be ',' or ';'"):
        list(Dataset.from_csv(file("x,y;x\n1,5;2"), {"x": str}))
    (tmp_path / "other").write_text("B;A\n4;3")
    assert list(Dataset.from_csv([file("a,b\n1,2"), tmp_path / "other"]))[1] == {"a": "3", "b": "4"}


def test_text_that_grows_when_recoded(file):
    lines = [f"{'漢字' * 50}{number}" for number in range(3000)]
    assert list(Dataset.from_text(file("\n".join(lines), "utf-16"), encoding="utf-16")) == lines


@pytest.mark.parametrize("source", [Dataset.from_csv, Dataset.from_text])
def test_a_line_past_the_limit_costs_one_element_even_across_parts(file, source, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 100_000)
    rows = [f"{number},x" for number in range(30_000)]
    expected = list(source(file("\n".join(["a,b", *rows]))))
    path = file("\n".join(["a,b", *rows[:9], "y" * 450_000, *rows[9:]]))
    assert [*source(path, max_record_bytes=1000).ignore_errors(1, too_large=True)] == expected


def test_zip_archives(tmp_path):
    path = tmp_path / "data.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("folder/", "")
        archive.writestr("__MACOSX/folder/._a.txt", "junk")
        archive.writestr("folder/a.txt", "1\n2")
    assert list(Dataset.from_text(path)) == ["1", "2"]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("folder/b.txt", "3")
    with pytest.raises(SourceError, match="holds 2 files"):
        list(Dataset.from_text(path))
    chosen = Dataset.from_text(f"zip://folder/*.txt::{path}")
    assert read(chosen, 2) == sorted(chosen.shuffle()) == ["1", "2", "3"]


def test_a_file_that_cannot_be_read_at_all_keeps_its_reason_in_workers(file):
    with pytest.raises(SourceError, match="pass encoding="):
        read(Dataset.from_text(file("a\nb", "utf-16")).shuffle(), 1)


cell = st.text('a ,;\t"\r\n', max_size=5)


@given(st.lists(st.tuples(cell, cell), max_size=8), st.sampled_from(",;\t"), st.integers(3, 40))
def test_csv_round_trip_in_any_parts(tmp_path_factory, rows, delimiter, part):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("n", "x", "y"), *((1, *row) for row in rows)])
    path = tmp_path_factory.getbasetemp() / "table"
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "BLOCK_BYTES", part)
        dataset = Dataset.from_csv(path)
        assert [(row["x"], row["y"]) for row in dataset] == rows
        assert len(dataset) == len(rows)


def test_a_bug_in_looking_at_a_file_is_reported(tmp_path, monkeypatch):
    (tmp_path / "a").write_text('[{"a": 1}]')
    monkeypatch.setattr(text_format, "islice", lambda *_: {}["a bug"])
    with pytest.raises(SourceError, match="a bug"):
        list(Dataset.from_jsonl(tmp_path / "a"))
