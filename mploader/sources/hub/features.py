"""The columns of a dataset on the Hub, and giving them to rows from files that have no schema."""

import datetime
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.graph.failure import preview
from mploader.io.damage import Refusal

Feature = Any
"""One of `datasets`' as JSON data: the name of a dtype, `["label", names]`, `["list", feature]`,
`["struct", features by name]`, or None for a value that stays as it is stored."""
Convert = Callable[[Any], Any]

_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def described(feature: Any) -> Feature:
    from datasets import ClassLabel, Value

    if isinstance(feature, dict):
        return ["struct", {name: described(each) for name, each in feature.items()}]
    if isinstance(feature, ClassLabel):
        return ["label", list(feature.names)]
    if isinstance(feature, Value):
        return feature.dtype
    return ["list", described(feature.feature)] if hasattr(feature, "feature") else None


def inferred(rows: Iterable[dict[str, Any]]) -> dict[str, Feature]:
    """Every key is a column. One that has floats makes floats of its integers."""
    kinds: dict[str, set[type]] = {}
    for row in rows:
        for name, value in row.items():
            kinds.setdefault(name, set()).add(type(value))
    numbers = {int, float, type(None)}
    return {
        name: "float64" if float in own and own <= numbers else None for name, own in kinds.items()
    }


def _integer(value: Any) -> int:
    try:
        number = int(value)
    except ValueError:  # As for "3.0".
        number = int(value := float(value))
    if type(value) is float and number != value:
        raise ValueError
    return number


def _text(value: Any) -> str:
    return value if type(value) is str else json.dumps(value, separators=(",", ":"))


def _label(numbers: dict[str, int], value: Any) -> int:
    return numbers[value] if type(value) is str else _integer(value)


def _time(value: str) -> datetime.datetime:
    time = datetime.datetime.fromisoformat(value.replace("Z", "+00:00"))
    return time.astimezone(datetime.timezone.utc).replace(tzinfo=None) if time.tzinfo else time


def _each(convert: Convert, values: Any) -> list[Any]:
    if type(values) is not list:
        raise TypeError
    return [None if value is None else convert(value) for value in values]


def _struct(converters: dict[str, Convert | None], value: dict[str, Any]) -> dict[str, Any]:
    fields = dict.fromkeys(converters) | value
    return {
        name: own if own is None or (convert := converters.get(name)) is None else convert(own)
        for name, own in fields.items()
    }


def converter(feature: Feature) -> Convert | None:
    """For a value of JSON or the text of a cell, which is not null."""
    match feature:
        case None | "null":
            return None
        case ["struct", features]:
            return partial(_struct, {name: converter(each) for name, each in features.items()})
        case ["list", item]:
            return None if (convert := converter(item)) is None else partial(_each, convert)
        case ["label", names]:
            return partial(_label, {name: number for number, name in enumerate(names)})
        case "string" | "large_string" | "string_view":
            return _text
        case "bool":
            return lambda value: _TRUTH[str(value).lower()]
        case "float64":
            return float
        case "float32" | "float16":
            kind = np.dtype(feature).type
            return lambda value: float(kind(float(value)))
        case "date32" | "date64":
            return lambda value: _time(value).date()
        case str() if feature.startswith(("int", "uint")):
            return _integer
        case str() if feature.startswith("timestamp") and "tz" not in feature:
            return _time
    raise Refusal(
        f"it declares a column of {feature}, which from_hub cannot make of text. Leave that out with "
        "columns=, or give the files to their own source, such as from_jsonl"
    )


class Columns(NamedTuple):
    """Those that each row is to have."""

    keys: tuple[str, ...]
    """As the user spells them."""
    names: tuple[str, ...]
    features: tuple[Feature, ...]
    keeps_others: bool
    """Whether a row keeps a field that is none of these, so that nothing is lost unasked."""
    nulls: tuple[str, ...] = ()
    """The texts that stand for a null."""

    def shaper(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """It gives a row these columns, with None for those that it lacks."""
        pairs, known = list(zip(self.keys, self.names, strict=True)), frozenset(self.names)
        converters = [
            (key, feature, convert)
            for key, feature in zip(self.keys, self.features, strict=True)
            if (convert := converter(feature)) is not None
        ]
        nulls, keeps_others = frozenset(self.nulls), self.keeps_others

        def shaped(stored: dict[str, Any]) -> dict[str, Any]:
            if type(stored) is not dict:
                raise Refusal(
                    f"{preview(stored)} is not an object; read such lines with from_jsonl"
                )
            row = {key: stored.get(name) for key, name in pairs}
            for key, feature, convert in converters:
                if (value := row[key]) is None:
                    continue
                try:
                    row[key] = None if nulls and value in nulls else convert(value)
                except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                    raise Refusal(
                        f"column {key!r} has {preview(value)}, but the dataset's README or its first "
                        f"rows make it {preview(feature)}. Leave it out with columns=, or give the "
                        "files to their own source, such as from_jsonl or from_csv"
                    ) from None
            if keeps_others and not known.issuperset(stored):
                row |= {name: value for name, value in stored.items() if name not in known}
            return row

        return shaped
