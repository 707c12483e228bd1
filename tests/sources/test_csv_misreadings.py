"""CSV that is sound, and yet not what its writer meant; and tables that only look so."""

import csv
import tracemalloc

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
    ],
)
def test_a_missing_header(table, text):
    refused(table(text), "column_names=.*check_header=False")
    first = text.split("\n")[0].replace(";", ",").replace("\t", ",").split(",")
    rows = list(table(text, column_names=list("abc"[: len(first)])))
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
            table(text, columns), f"line {before + 2}: a quote joins.*quoted=False.*check_quotes"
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
