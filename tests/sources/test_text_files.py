"""Text, JSONL and CSV files as people save them."""

import csv
import gzip
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mploader import Dataset, Loader, SourceError
from mploader.sources.formats import jsonl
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


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("first", ["a", "a\rb", "a" * 999 + "\rb"], ids=len)
def test_a_cr_inside_a_line_is_no_line_end_for_any_reader(
    file, tmp_path, monkeypatch, ending, first
):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 70)
    lines = [first, *(f"{n}\r{n}" if n % 3 else f"\r{n}" if n % 2 else f"{n}" for n in range(60))]
    path = file(ending.join(lines) + ending)
    (tmp_path / "a.gz").write_bytes(gzip.compress(path.read_bytes()))
    dataset = Dataset.from_text(path)
    assert list(dataset) == list(Dataset.from_text(tmp_path / "a.gz")) == lines
    for other in [dataset.shuffle(), dataset.shuffle_blocks(), dataset.lanes(7)]:
        assert sorted(other) == sorted(lines)
    loader, resumed = Loader(dataset, 0), Loader(dataset, 0)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [*iter(resumed)] == lines[1:]
    assert list(Dataset.from_text(file(ending.join(lines), "utf-16"), encoding="utf-16")) == lines


def test_a_cr_inside_a_row_or_a_value(file):
    assert list(Dataset.from_jsonl(file('{"a":\r1}\n2\n'))) == [{"a": 1}, 2]
    rows = Dataset.from_csv(file('a,b\nx\ry,"1"\n\rz,2\nv\r,3\n'), {"a": str, "b": int})
    assert [tuple(row.values()) for row in rows] == [("x\ry", 1), ("\rz", 2), ("v\r", 3)]
    rows = Dataset.from_csv(file('a,b\r"w\nx\ny\nz",1\r'))
    assert list(rows) == [{"a": "w\nx\ny\nz", "b": "1"}]


def test_line_ends_that_are_in_doubt_ask_for_newline(file):
    path = file("a\rb\rc\n")
    with pytest.raises(SourceError, match="newline="):
        list(Dataset.from_text(path).ignore_errors())
    assert list(Dataset.from_text(path, newline="\r")) == ["a", "b", "c"]
    assert list(Dataset.from_text(path, newline="\n")) == ["a\rb\rc"]
    with pytest.raises(ValueError, match="newline"):
        Dataset.from_text(path, newline="")


def test_one_json_document_is_refused_however_it_is_laid_out(file):
    rows = [{"a": [1]}, {"a": [2]}]
    whole = [json.dumps(each) for each in (rows, [[1], [2]], [])] + [
        f"\ufeff{json.dumps(rows)}\n\n"
    ]
    for text in [*whole, json.dumps(rows, indent=1), json.dumps(rows[0], indent=0)]:
        with pytest.raises(SourceError, match=r"one JSON document.*json\.load"):
            list(Dataset.from_jsonl(file(text)).ignore_errors())
    for text, limit in [('[{"a": 1},\n{"a": 2}]', 99), (json.dumps(rows), 9)]:
        with pytest.raises(SourceError, match="one JSON document"):
            list(Dataset.from_jsonl(file(text), max_record_bytes=limit))
    assert list(Dataset.from_jsonl(file(json.dumps(rows)), check_document=False)) == [rows]
    assert list(Dataset.from_jsonl(file(f"{json.dumps(rows)}\n" * 2))) == [rows, rows]
    assert list(Dataset.from_jsonl(file("[1, 2]\n"))) == [[1, 2]]


def test_the_advice_for_a_null_works_for_jsonl(file):
    rows = Dataset.from_jsonl(file('{"p": 1.5}\n{"p": null}\n'))
    with pytest.raises(ValueError, match=r"earlier map.*filter \(if it comes from Parquet"):
        list(rows.batch(2))
    (filled,) = rows.map(lambda row: row["p"] or 0.0).batch(2)
    (kept,) = rows.filter(lambda row: row["p"] is not None).batch(2)
    assert filled.tolist() == [1.5, 0] and kept["p"].tolist() == [1.5]


def test_lone_surrogates_are_stored_and_batched(file, tmp_path):
    rows = [{"text": text, "\ud83d": [text, None]} for text in ["é", "cut \ud83d", "\udcff"]]
    dataset = Dataset.from_jsonl(file("\n".join(map(json.dumps, rows))))
    dataset.save(tmp_path / "store", workers=0)
    stored, cached = Dataset.load(tmp_path / "store"), dataset.cache(tmp_path / "cache")
    assert (
        list(stored) == [stored[n] for n in range(3)] == [*iter(cached)] == [*iter(cached)] == rows
    )
    texts = stored.concatenate(dataset).map(lambda run: {"text": run["text"]}, batched=True)
    (batch,) = read(texts.batch(6), 1)
    assert list(batch["text"]) == [row["text"] for row in rows] * 2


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
    monkeypatch.setattr(jsonl, "islice", lambda *_: {}["a bug"])
    with pytest.raises(SourceError, match="a bug"):
        list(Dataset.from_jsonl(tmp_path / "a"))
