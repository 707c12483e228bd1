"""CSV through pyarrow is CSV row by row; and rows are cut as Python's own reader cuts them."""

import csv
import io
import random
import tracemalloc

import numpy as np
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.dataset import constructors as file_sources
from mploader.io.byte_stream import ByteStream
from mploader.sources.formats.csv import format as csv_format
from mploader.sources.formats.csv.plain_types import PlainParser
from mploader.sources.records import stream
from mploader.sources.records.format import NO_STOP
from support import exact

USUAL = {
    int: ["0", "-7", "007", "9223372036854775807", " 3 ", '"4"'],
    float: [
        "1",
        "0.1",
        "-2.5e-320",
        "1e400",
        "inf",
        "NaN",
        "-nan",
        ".5",
        "5.",
        "1.00000005960464477539062501",
    ],
    bool: ["true", "No", "1", "FALSE"],
    str: ["", "a b", " é ", "NA", '"a,b"', '"say ""x""\r\nagain"', "0x", "null"],
}
USUAL |= {np.float32: USUAL[float], np.uint8: ["0", "255"]}
ODD = [
    "",
    "0x1F",
    "1_0",
    "+1",
    "1e3",
    "nan(1)",
    "٣",
    "256",
    "9" * 20,
    "tRuE",
    'a"b',
    '"a"b',
    "\0",
    "\ufeff1",
    "1,2",
    "c0",
    "1d5",
    "\udcff",
    "\r1",
    "1\r2",
]


def outcomes(dataset):
    """Each element or message, with the position after it."""
    loader, result = Loader(dataset, 0), []
    elements = iter(loader)
    while True:
        try:
            outcome = exact(next(elements))
        except StopIteration:
            return result
        except SourceError as error:
            outcome = str(error)
        result.append((outcome, loader.state_dict()["position"]))


@pytest.mark.seeds(150)
def test_pyarrow_gives_the_same_values_positions_and_messages(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    columns = {f"c{n}": rng.choice(list(USUAL)) for n in range(rng.randint(1, 3))}
    rows = [[rng.choice(USUAL[kind]) for kind in columns.values()] for _ in range(30)]
    rng.choice(rows)[rng.randrange(len(columns))] = ODD[seed % len(ODD)]
    rows.insert(rng.randrange(30), rng.choice([[], list(columns), rows[0]]))
    ending = rng.choice(["\n", "\r\n", "\r"])
    text = ending.join(map(",".join, [list(columns), *rows]))
    (tmp_path / "a.csv").write_bytes(text.encode(errors="surrogateescape"))
    monkeypatch.setattr(ByteStream, "bytes_at_once", rng.choice([40, 90, 9999]))
    wanted = dict(rng.sample(list(columns.items()), rng.randint(1, len(columns))))
    options = {"delimiter": ",", "newline": "\r" if ending == "\r" else "\n"}
    fast = Dataset.from_csv(tmp_path / "a.csv", wanted, **options)
    monkeypatch.setattr(file_sources, "arrow_reader", lambda columns: None)
    assert outcomes(fast) == outcomes(Dataset.from_csv(tmp_path / "a.csv", wanted, **options))


@pytest.mark.parametrize("decimal", [".", ","])
def test_a_usual_file_never_goes_row_by_row(tmp_path, monkeypatch, decimal):
    results, parse = [], PlainParser.__call__
    monkeypatch.setattr(
        PlainParser, "__call__", lambda *given: results.append(parse(*given)) or results[-1]
    )
    (tmp_path / "a.csv").write_text("id;x;text\n" + f'1;2{decimal}5;"0x;\né"\n' * 99, "cp1252")
    rows = Dataset.from_csv(
        tmp_path / "a.csv", {"id": int, "x": float, "text": str}, decimal=decimal, encoding="cp1252"
    )
    assert list(rows) == list(rows.shuffle()) == [{"id": 1, "x": 2.5, "text": "0x;\né"}] * 99
    assert len(results) > 1 and None not in results


@pytest.mark.seeds(60)
def test_rows_with_stray_quotes_are_cut_as_python_cuts_them(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    cells = ["a", '5" disk', '"x\ny"', '"""\r\n,"""', 'a""', '""', '"\n\n\n"']
    text = "n,a,b\n" + "".join(f"{n},{rng.choice(cells)},{rng.choice(cells)}\n" for n in range(40))
    (tmp_path / "a.csv").write_bytes(text.encode())
    monkeypatch.setattr(ByteStream, "bytes_at_once", rng.choice([3, 30, 9999]))
    monkeypatch.setattr(stream, "BLOCK_BYTES", rng.choice([7, 100, 9999]))
    assert list(Dataset.from_csv(tmp_path / "a.csv")) == list(
        csv.DictReader(io.StringIO(text, newline=""))
    )


@pytest.mark.seeds(40)
def test_a_block_far_into_a_file_has_the_rows_and_lines_of_a_walk(seed, tmp_path, monkeypatch):
    rng, ending = random.Random(seed), ["\n", "\r\n", "\r"][seed % 3]
    cells = ["a"] * 60 + [f'"x{ending}y,"', "x" * 90, "b" + ending]
    text = ending.join(["n,a", *(f"{n},{rng.choice(cells)}" for n in range(150))])
    (tmp_path / "a.csv").write_bytes(text.encode())
    monkeypatch.setattr(csv_format, "_PASSED_BYTES", rng.choice([9, 40, 200]))
    source = Dataset.from_csv(tmp_path / "a.csv")._node

    def records(start):
        raws = (raw for raw in source.file_reader(0).read(start, NO_STOP) if raw.records)
        return [each for raw in raws for each in zip(raw.starts, raw.numbers, raw.records)]

    walked = records(0)
    assert len(walked) == 150
    for start in rng.sample(range(len(text)), 8):
        assert records(start) == [each for each in walked if each[0] >= start]


@pytest.fixture
def rows_of(tmp_path):
    def read(text, *columns, **options):
        (tmp_path / "a.csv").write_text(text)
        return list(Dataset.from_csv(tmp_path / "a.csv", *columns, **options))

    return read


def test_a_space_after_each_separator_is_part_of_it(rows_of):
    expected = [{"id": "1", "note": "a, b\nc"}, {"id": "2", "note": "d"}]
    assert rows_of('"id", "note"\n1, "a, b\nc"\n2, d\n') == expected
    assert rows_of("1; 2\n3; 4\n", {"b": int}, column_names=["a", "b"]) == [{"b": 2}, {"b": 4}]
    assert [row["b"] for row in rows_of('a, b\n1, x\n2,"y"\n3, z\n')] == ["x", "y", "z"]
    assert rows_of("id,token\n1, the\n2, cat\n")[0]["token"] == " the"


def test_files_that_cannot_be_read_for_sure_say_what_to_pass(rows_of):
    with pytest.raises(SourceError, match="column_names="):
        rows_of("5,0,0\n4,0,255\n")
    with pytest.raises(SourceError, match=r'skip_rows=1.*single column, delimiter=","'):
        rows_of("tags\na|b\nc|d\n")


def test_a_long_row_takes_a_few_times_its_size(rows_of):
    text = "a,b\n" + "1,2\n" * 200 + '1,"' + 'x"",' * 250_000 + '"\n3,5" disk\n'
    tracemalloc.start()
    try:
        assert len(rows_of(text)) == 202
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
