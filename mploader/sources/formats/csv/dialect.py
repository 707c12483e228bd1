"""How a CSV file separates and quotes its cells, and cutting rows into those."""

import csv
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from mploader.io.damage import Damage

_HIDDEN_CR = "\udc0d"
"""No decoded text has a lone surrogate. The parser would take a CR outside quotes for a row's end."""
_INNER_CR = re.compile(r"\r(?!\r*\n?\Z)")


def _private_parser() -> Any:
    """A second instance of the module behind `csv`, whose limit on fields is ours to lift.

    `csv.field_size_limit` would change it for the whole process. Our limit is max_record_bytes.
    """
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_parser = _private_parser()


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool = False
    """Whether the spaces after a delimiter belong to it."""


def split_row(row: str, dialect: Dialect) -> list[str]:
    """`row` is without its line ending."""
    delimiter, quoted, spaced = dialect
    if not quoted or '"' not in row:
        values = row.split(delimiter)
        return [value.lstrip(" ") for value in values] if spaced else values
    hidden = row.replace("\r", _HIDDEN_CR)
    try:
        values = next(
            _parser.reader([hidden], delimiter=delimiter, skipinitialspace=spaced, strict=True)
        )
    except _parser.Error as error:
        raise Damage(
            f"bad quoting ({error}); if quotes mean nothing here, pass quoted=False"
        ) from None
    return [value.replace(_HIDDEN_CR, "\r") for value in values] if "\r" in row else values


def sampled_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[list[str], int]]:
    """The cells of each row, and how many lines have been read, for as long as they can be parsed."""
    reader = _parser.reader(
        (_INNER_CR.sub(_HIDDEN_CR, line) for line in lines),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
    )
    with suppress(_parser.Error):
        for row in reader:
            yield [cell.replace(_HIDDEN_CR, "\r") for cell in row], reader.line_num
