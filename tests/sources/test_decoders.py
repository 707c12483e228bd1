"""The fast decoders of lines, JSON and gzip give what the standard library gives."""

import gzip
import io
import json
import math
import random
import struct
import zlib
from decimal import Context, Decimal

import pytest

from mploader import Dataset, SourceError
from mploader.io.compression import decompressed
from mploader.io.gzip_stream import _Members
from mploader.sources.formats import text as text_format

ESCAPES = [
    r"\n",
    r"\"",
    r"\\",
    r"\/",
    r"\b",
    r"\u0000",
    r"\u00e9",
    r"\uFFFF",
    r"\ud83d\ude00",
    r"a",
    r"é",
    r"😀",
    r"}",
    r"{",
    r",",
    r":",
]
ONLY_FOR_JSON = [
    r"NaN",
    r"Infinity",
    r"-Infinity",
    r"1e999",
    r"-1E400",
    r'"\ud800"',
    r'"\udc00\ud800"',
    r'"\ud800\u0041"',
]
EDGES = [
    "-0",
    "-0.0",
    "0e0",
    "1E+2",
    "1e-999",
    "5e-324",
    "2.4703282292062328e-324",
    "1.7976931348623158e308",
]
STRAY = [b"", *(bytes([byte]) for byte in b'{}[]",:\\ \t\0\f\x7f\xff\xc3-+.e0u'), b"\xed\xa0\x80"]


def number(rng):
    kind, sign = rng.randrange(5), rng.choice(["", "-"])
    if kind == 0:
        return sign + str(2 ** rng.choice([31, 53, 63, 64, 65]) + rng.randint(-2, 2))
    if kind == 1:
        return sign + str(rng.randrange(10 ** rng.choice([1, 18, 19, 20, 20, 21, 400])))
    if kind == 2:
        digits = [rng.randrange(10 ** rng.randint(1, 25)) for _ in range(2)]
        return f"{sign}{digits[0]}{rng.choice(['', f'.{digits[1]}'])}e{rng.randint(-350, 280)}"
    value = rng.random() * 10.0 ** rng.choice([0, 15, 22, rng.randint(-323, 307)])
    if kind == 3:
        return sign + repr(value)
    exact = Context(2000)  # Halfway between two floats, or a hair to either side.
    half = exact.divide(exact.add(Decimal(value), Decimal(math.nextafter(value, math.inf))), 2)
    return sign + f"{rng.choice([half, exact.next_plus(half), exact.next_minus(half)]):e}"


def text(rng):
    return '"' + "".join(rng.choices(ESCAPES, k=rng.randrange(4))) + '"'


def value(rng, rare, depth=0):
    kind = rng.randrange(2 if depth == 0 else 7) if depth < 4 else rng.randrange(2, 7)
    items = (value(rng, rare, depth + 1) for _ in range(rng.randrange(5)))
    if kind == 0 or (depth == 0 and not rare):
        return "{" + ", ".join(f"{text(rng)}:{item}" for item in items) + "}"  # Keys repeat.
    if kind == 1:
        return "[" + ",\t".join(items) + "]"
    if kind == 2:
        return rng.choice([*EDGES, "true", "false", "null", *rare])
    return text(rng) if kind == 3 else number(rng)


def by_json(line):
    try:
        return ascii(json.loads(line.decode()))
    except json.JSONDecodeError as error:
        return f"bad JSON at column {error.colno}: {error.msg}"
    except UnicodeDecodeError as error:
        return f"it is not valid utf-8 at byte {error.start + 1} of the line"
    except ValueError as error:
        return f"ValueError: {error}"


def check(path, lines, ending=b"\n"):
    path.write_bytes(b"".join(line + ending for line in lines))
    dataset = Dataset.from_jsonl(path, check_document=False, check_encoding=False)
    elements = iter(dataset)
    for row, line in enumerate(lines, 1):
        try:
            assert ascii(next(elements)) == by_json(line)
        except SourceError as error:
            assert f"line {row}: {by_json(line)}" in str(error)
    assert list(elements) == []
    return dataset


@pytest.mark.parametrize("rare", [[], ONLY_FOR_JSON])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_values_are_those_of_json(tmp_path, rare, ending):
    rng = random.Random(len(rare) + len(ending))
    lines = [value(rng, rare).encode() for _ in range(3000)]
    dataset = check(tmp_path / "a", lines, ending)
    assert sorted(map(ascii, dataset.shuffle())) == sorted(map(by_json, lines))


def test_a_line_with_a_stray_byte_gives_the_value_or_the_error_of_json(tmp_path, monkeypatch):
    monkeypatch.setattr(text_format, "_MOST_LINES", 1)  # Or one bad line would send all to json.
    rng, lines = random.Random(0), []
    for _ in range(1500):
        line = value(rng, []).encode()
        at = rng.randrange(1, len(line))
        lines.append(line[:at] + rng.choice(STRAY) + line[at + rng.randrange(2) :])
    check(tmp_path / "a", [b"{}", *lines])


@pytest.mark.parametrize(
    "lines",
    [
        [b"{} {}"],
        [b"{}{}", b'{"a":', b"{}}"],
        [b"{}{}", b'{"a":{}', b"}"],
        [b"{}{}", b'{"a":[{}', b",{}]}"],
        [b"1 2", b"[1,", b"2]"],
        [b'{"a":"}', b'{"}'],
        [b'{"a":' + b"1" * 5000 + b"}"],
        [b'{"a":' * 500 + b"1" + b"}" * 500],
    ],
)
def test_each_line_stands_alone(tmp_path, lines):
    check(tmp_path / "a", [b"{}", *lines, b"{}"])


@pytest.mark.parametrize("newline", "\n\r")
def test_lines_that_are_decoded_together_are_those_of_the_standard_library(tmp_path, newline):
    rng = random.Random(0)
    for rare in ["", "\r", "\r\r\n", "\ufeff"] * 4:
        parts = ["a", "é", "😀", "\x85", "\u2028", "\v", " ", "\n", "\n", "\r\n", rare]
        content = "a" + "".join(rng.choices(parts, k=60)) + "a" * (rare == "\ufeff")
        (tmp_path / "a").write_bytes(content.encode())
        lines = io.StringIO(content, newline="" if newline == "\r" else newline)
        expected = [line.removeprefix("\ufeff").rstrip("\r\n") for line in lines]
        assert list(Dataset.from_text(tmp_path / "a", newline=newline)) == expected


def member(data, flags=0):
    fields = {4: b"\3\0a\0b", 8: b"name" * 9000 + b"\0", 16: b"comment\0", 2: b"\0\0"}
    header = b"\x1f\x8b\x08" + bytes([flags]) + bytes(6)
    header += b"".join(field for flag, field in fields.items() if flags & flag)
    return header + zlib.compress(data)[2:-4] + struct.pack("<II", zlib.crc32(data), len(data))


def outcome(stream, size=1 << 17):
    pieces = []
    try:
        while piece := stream.read1(size):
            pieces.append(piece)
    except (EOFError, OSError) as error:
        return b"".join(pieces), repr(error)
    return b"".join(pieces), None


def inflated(data):
    return decompressed(io.BytesIO(data), "gzip")


def test_gzip_gives_the_bytes_and_errors_of_the_standard_library():
    rng = random.Random(0)
    words = [rng.randbytes(rng.randrange(9)) for _ in range(300)]
    small, large = (b"".join(rng.choices(words, k=count)) for count in (150, 80_000))
    several = member(small, 22) + member(b"") + bytes(5) + member(b"a" * 999) + member(b"b")
    long = (
        member(large, 30) + bytes(70_000) + member(bytes(300_000)) + member(rng.randbytes(99_999))
    )
    files = [several[:cut] for cut in range(len(several) + 1)]
    files += [long[: rng.randrange(len(long))] for _ in range(60)]
    files += [long, long + b"\0", long + b"x", long + b"junk" * 9, b"\0" + long, b"\x1f\x8b" * 9]
    files += [member(large)[:at] + b"?" + member(large)[at:][1:] + several for at in (-2, -6)]
    for data in files:
        assert outcome(inflated(data)) == outcome(gzip.GzipFile(fileobj=io.BytesIO(data)))
    assert b"".join(_Members(io.BytesIO(long + several)).pieces()) == gzip.decompress(
        long + several
    )
    stream = inflated(long)
    for offset in (200_000, 7, 0):
        assert (stream.seek(offset), stream.read(99)) == (offset, large[offset : offset + 99])


def test_what_comes_before_damage_in_gzip_does_not_depend_on_the_size_of_reads():
    codec, data = zlib.compressobj(wbits=31), random.Random(0).randbytes(999) * 500
    damaged = codec.compress(data) + codec.flush(zlib.Z_FULL_FLUSH) + b"\xff" * 99
    given = []
    for size in (999, 1 << 20):
        stream, pieces = inflated(damaged), []
        with pytest.raises(zlib.error, match="invalid block type"):
            while True:
                pieces.append(stream.read1(size))
        given.append(b"".join(pieces))
    assert given[0] == given[1] == data[: len(given[0])]
    assert len(given[0]) >= len(data) - (1 << 16)
