"""CSV that is sound, and yet not what its writer meant; and tables that only look so."""

import csv
import io
import math
import tracemalloc

import pandas as pd
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.sources.formats.csv.plain_types import PlainParser


@pytest.fixture
def table(tmp_path):
    def write(text, *columns, **options):
        (tmp_path / "a.csv").write_text(text)
        return Dataset.from_csv(tmp_path / "a.csv", *columns, **options)

    return write


def refused(dataset, words):
    """Skipping it would lose sound rows."""
    for each in (dataset, dataset.shuffle()):
        with pytest.raises(SourceError, match=words):
            list(each.ignore_errors())


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5,setosa\n4.9,3.0,setosa\n",
        "0.1,0.5,0.9\n0.2,0.1,0.4\n",
        "1,2,3\n4,5,6\n",
        "0,1\n0,2\n1,2\n",
        "5.1,,1.4\n4.9,3.0,1.4\n",
        "a.jpg,0\nb.jpg,1\n",
        "a.jpg,cat\nb.jpg,dog\n",
        "Alien,1979\nJaws,1975\n",
        "2024-01-01;rain\n2024-01-02;sun\n",
        "ham\tsee you\nspam\twin now\nham\tok\n",
        "0.5\n0.7\n",
        "5.1,3.5\n",
        "cat,x\ndog,y\nbird,z\ncat,w\n",
        "Al,1,2,3\nBo,2,5,1\nCy,3,3,4\nDi,5,1,2\nEd,4,4,5\nFa,1,3,2\n",
        "all,600,710,900\na,1,4,2\nb,2,3,9\nc,3,1,1\nd,5,2,7\ne,4,9,3\n",
        "0,0.5,1\n" + "".join(f"0.{n}1234,0.{n}4321,0.{9 - n}111\n" for n in range(9)),
    ],
)
def test_a_missing_header(table, text):
    refused(table(text), "column_names=.*check_header=False")
    first = text.split("\n")[0].replace(";", ",").replace("\t", ",").split(",")
    rows = list(table(text, column_names=list("abcd"[: len(first)])))
    assert len(rows) == text.count("\n") and list(rows[0].values()) == first
    assert len(table(text, check_header=False)) == len(rows) - 1


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n5,0,0\n",
        "0,1\n0.5,0.1\n",
        ",0\n0,7\n1,9\n",
        "id,1,2\n7,5,0\n",
        "land,2019,2020\na,1,2\n",
        "land,1/22/20\na,1\n",
        "image.path,label\na.jpg,cat\n",
        "name,city\nAda,London\nBob,Paris\nCy,Rome\n",
        "name,age\nAda,NA\nBob,3\nCy,4\n",
        "name,age\nAda,unknown\nBob,3\nCy,unknown\nDi,4\n",
        "name,age\nAda,1\nBob,many\nCy,3\nDi,4\n",
        "word,count\nword,3\nthe,9\n",
        "word,pos\ncat,noun\nword,noun\nrun,verb\n",
        "word,german\nword,Wort\n" + "".join(f"{c}x,{c}y\n" for c in "abcdefghij"),
        "land,2019,2020\na,1950,700\nb,3000,2001\n",
        "name,0.25,0.5,0.75\n" + "".join(f"s,{n + 10},{n + 31},{n + 50}\n" for n in range(9)),
        "name,0.25,0.5,0.75\n" + "".join(f"s,{n}.12345,0.{n}4321,{n}.11111\n" for n in range(9)),
        "400.5,401,401.5\n" + "".join(f"0.{n},0.1,0.95\n" for n in range(9)),
    ],
)
def test_an_unusual_header_or_first_row(table, text):
    rows = list(table(text))
    assert rows == list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize(
    "title", ["Price list,March 2024\n", "Report,2024\n\n", "Prices,draft\nBy,Ada\n"]
)
def test_a_title_as_wide_as_the_table(table, title):
    text, count = title + "item,price\ntea,1.5\ncake,3\n", len(title.strip().splitlines())
    refused(table(text), f"title.*skip_rows={count} or columns=")
    expected = [{"item": "tea", "price": "1.5"}, {"item": "cake", "price": "3"}]
    assert list(table(text, skip_rows=count)) == list(table(text, ["item", "price"])) == expected
    assert len(table(text, check_header=False)) > 2


def test_a_row_of_units(table):
    text = "item,price\n,EUR\ntea,1.5\ncake,3\n"
    refused(table(text), "units.*skip_rows=2 and column_names=")
    refused(table(text, ["price"]), "units.*skip_rows=2 and column_names=")
    refused(table("Price list\n" + text, {"price": float}), "units.*skip_rows=3 and column_names=")
    assert len(table(text, ["price"], check_header=False)) == 3
    assert [row["b"] for row in table(text, skip_rows=2, column_names=["a", "b"])] == ["1.5", "3"]


def test_a_header_that_is_only_in_the_first_file_or_is_named_again(table, tmp_path):
    refused(table("Name,City\nAda,London\n", column_names=["name", "city"]), "skip_rows=1")
    (tmp_path / "b.csv").write_text("Bob,Paris\nCy,Rome\n")
    refused(Dataset.from_csv(tmp_path / "*.csv"), r"b\.csv.*none of the names")


def test_a_resume_inside_a_refused_file_is_refused_too(table):
    loader = Loader(table("1,2\n3,4\n5,6\n", check_header=False), 0)
    next(iter(loader))
    state = loader.state_dict()
    resumed = Loader(table("1,2\n3,4\n5,6\n"), 0)
    resumed.load_state_dict(state)
    with pytest.raises(SourceError, match="check_header=False"):
        next(iter(resumed))


def test_one_column_of_lists(table):
    text = "tags\na|b\nc|d|e\nf|g\n"
    refused(table(text), 'delimiter=","')
    assert [row["tags"] for row in table(text, delimiter=",")] == text.split()[1:]


@pytest.mark.parametrize("before", [0, 300])
@pytest.mark.parametrize(
    "lines",
    [
        ['0\t"so it begins', "1\tplain", '1\tso it ends"'],
        ['0\t"so it begins', "", "NA\tplain", "1\ta\ttab", '1\t12"'],
        ['no\t"so it begins', 'yes\tso it ends"'],
    ],
)
def test_quotes_that_swallow_rows(table, lines, before):
    text = "\n".join(["label\ttext", *[lines[-1].strip('"')] * before, *lines, ""])
    for columns in [None, {"text": lambda text: text}]:
        refused(
            table(text, columns), f"line {before + 2}: a quote joins.*check_quotes.*quoted=False"
        )
    assert len(list(table(text, check_quotes=False))) == before + 1
    assert [*table(text, quoted=False).ignore_errors()][before]["text"] == '"so it begins'


@pytest.mark.parametrize(
    "text",
    [
        'id,text\n1,"Hello\nBye, you"\n',
        'id,text\n1,"Hello\n, you"\n',
        'text,id\n"Hello, you\nBye",1\n',
        'question,answer\nwho,"Ada, I think"\nhow,"Well\nor, not"\n',
    ],
)
def test_values_of_several_lines_that_only_look_like_rows(table, text):
    assert list(table(text)) == list(csv.DictReader(text.splitlines(keepends=True)))


@pytest.mark.parametrize(
    "review",
    [
        "Good, works\nBad, though\nOk",
        "Hi,\nit broke",
        "Hi, Bo\nThanks, Al",
        "Pros:\n1, a\n2, b",
        "a\n1,2\n3,4",
    ],
)
@pytest.mark.parametrize("names", [["text", "label"], ["label", "text"]])
@pytest.mark.parametrize(("before", "label"), [(0, "pos"), (200, "pos"), (200, "1")])
def test_prose_that_a_csv_writer_has_quoted(table, review, names, before, label):
    if review.startswith("a\n") and names[0] == "label":
        review += "\nb"  # Or each of its lines would be a row.
    rows = [{"text": text, "label": label} for text in ["fine"] * before + [review, "fine"]]
    writer = csv.DictWriter(written := io.StringIO(), names)
    writer.writeheader()
    writer.writerows(rows)
    assert list(table(written.getvalue())) == rows


@pytest.mark.parametrize(
    "text",
    [
        'n,text\n0,"so it begins\n1,plain\n0,so it ends"\n',
        'n,text\n0, a\n0,b\n0,c\n0,"so it begins\n1, plain\n0,so it ends"\n',
        'text,note\nplain,\n"so it begins,\nso it ends",\n',
    ],
)
def test_stray_quotes_among_commas(table, text):
    refused(table(text), "a quote joins")


def test_tabs_win_over_commas_unless_they_only_pad_them(table):
    assert list(table("id\tname, full\n1\tDoe, J\n")) == [{"id": "1", "name, full": "Doe, J"}]
    refused(table("id,\tname\n1,\tDoe\n"), "delimiter=")


def test_a_row_of_missing_values_is_kept_only_if_it_is_not_empty(table):
    frame = pd.DataFrame({"x": [1, math.nan, 3], "y": [2, math.nan, 4]})
    columns = dict.fromkeys("xy", lambda text: float(text or "nan"))
    for options, count in [({}, 2), ({"na_rep": "nan"}, 3), ({"quoting": csv.QUOTE_ALL}, 3)]:
        assert len(list(table(frame.to_csv(index=False, **options), columns))) == count


def test_a_wide_table_takes_little_memory_or_is_refused(table, monkeypatch):
    monkeypatch.delattr(PlainParser, "__call__")
    width = 10_000
    text = ",".join(f"c{n}" for n in range(width)) + "\n" + (",".join("1" * width) + "\n") * 3
    tracemalloc.start()
    try:
        assert [len(row) for row in table(text)] == [width] * 3
        assert tracemalloc.get_traced_memory()[1] < 2000 * width
    finally:
        tracemalloc.stop()
    with pytest.raises(SourceError, match="over 1,000,000 columns"):
        list(table("a," * 1_000_001))
