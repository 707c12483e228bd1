"""Converting the text of a cell, and saying what to do about a number in another notation."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from mploader.functions.awaiting import UNAWAITED, awaited
from mploader.graph.failure import preview
from mploader.io.damage import Damage
from mploader.sources.formats.csv.plain_types import TRUTH, Field
from mploader.sources.records.habits import Tally

_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<separator>[,.' \xa0\u202f\u2019])(?P<more>\d{2,3}(?P=separator))*\d{3}"
    r"(?P<fraction>(?!(?P=separator))[.,]\d+)?"
)
_FRACTIONS = {mark: re.compile(rf"[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?") for mark in ".,"}
_INTEGER, _WHOLE_FLOAT = re.compile(r"[-+]?\d+"), re.compile(r"[-+]?\d+\.0+")

ColumnTally = Callable[[int, re.Pattern[str], re.Pattern[str]], Tally]
"""How many of a column's first values match one pattern, and how many another."""


def converter(
    field: Field, decimal: str, misreading: type[Damage], tally: ColumnTally
) -> Callable[[str], Any]:
    name, column, kind = field
    is_float = isinstance(kind, type) and issubclass(kind, (float, np.floating, Decimal))
    is_integer = kind is int or (isinstance(kind, type) and issubclass(kind, np.integer))
    other = "," if decimal == "." else "."
    # The notation that is likeliest in place of the expected one, and what reads it.
    if is_float:
        foreign, expected = _FRACTIONS[other], _FRACTIONS[decimal]
        remedy = f'for decimal {"commas" if other == "," else "points"}, pass decimal="{other}"'
    else:
        foreign, expected = _WHOLE_FLOAT, _INTEGER
        remedy = "pandas writes integers so if some are missing, so read them as float"

    def diagnose(text: str) -> tuple[type[Damage], str]:
        if not text:
            return Damage, "; to allow empty values, give the column a function of your own"
        if not (is_float or is_integer):
            return Damage, ""
        if grouped := _GROUPED.fullmatch(text):
            return misreading, _thousands_advice(grouped, kind, is_float)
        if not foreign.fullmatch(text):
            return Damage, ""
        having, lacking = tally(column, foreign, expected)
        return misreading if having >= lacking else Damage, f"; {remedy}"

    def convert(text: str) -> Any:
        try:
            if kind in (bool, np.bool_):  # bool("false") is True.
                return kind(TRUTH[text.strip().lower()])
            if is_float and decimal == ",":
                # A point there separates thousands, or else the file is not what the user thinks.
                return kind(text.replace(".", "?").replace(",", "."))
            value = kind(text)
        except Exception as error:
            error_type, advice = diagnose(text.strip())
            what = getattr(kind, "__name__", "its function")
            reason = "" if isinstance(kind, type) else f" ({error})"
            raise error_type(
                f"column {name!r} has {preview(text)}, which {what} cannot read{reason}{advice}"
            ) from error
        return awaited(value) if type(value) in UNAWAITED else value

    return str if kind is str else convert


def _thousands_advice(number: re.Match[str], kind: Any, is_float: bool) -> str:
    separator, has_fractions = number["separator"], is_float or number["fraction"]
    call = "Decimal" if kind is Decimal else "float" if has_fractions else "int"
    text = f"text.replace({separator!a}, '')"
    if has_fractions and separator != ",":
        text += ".replace(',', '.')"
    advice = f"give the column the function `lambda text: {call}({text})`"
    if separator not in ",." or number["more"] or number["fraction"]:
        return f"; {separator!r} separates thousands there, so {advice}"
    return (
        f"; {separator!r} may separate thousands, or be the decimal mark. If the value is "
        f"{number[0].replace(separator, '')}, {advice}. If it is {number[0].replace(',', '.')}, "
        f'{"" if is_float else "read the column as float, and "}pass decimal="{separator}"'
    )
