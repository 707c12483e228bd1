"""The `filters` of `from_parquet`: the files, row groups and rows that they leave."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import combinations, islice, product
from typing import Any

from mploader.checkpoint.envelope import short_hash
from mploader.data.columns.arrow import bits_of, numbers_of
from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.sources.formats.parquet.schemas import parsed, plain_type

_MOST_FLOAT_COLUMNS = 4
"""Statistics are consulted once for each subset of them."""
_MOST_TRIED_TYPES = 256


def filter_settings(filters: Any) -> str:
    if filters is None:
        return ""
    return f"filters #{short_hash(json.dumps(filters, default=_spelled))[:8]}"


def with_letters_joined(filters: Any) -> Any:
    """Up to format 2, a string after "in" stood for the list of its letters."""
    match filters:
        case [name, "in" | "not in" as operator, list() | tuple() as values]:
            are_letters = all(isinstance(each, str) and len(each) == 1 for each in values)
            return name, operator, "".join(values) if are_letters else values
        case [*items] if all(isinstance(item, (list, tuple)) for item in items):
            return list(map(with_letters_joined, items))
    return filters


def check_filters(filters: Any) -> None:
    from pyarrow.parquet import filters_to_expression

    try:
        expression = filters_to_expression(filters)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            'filters must be a list such as [("age", ">", 3)], or an expression of pyarrow.compute; '
            f"{filters!r} is not ({error})"
        ) from None
    if re.search(r"= null\b", str(expression)):
        raise ValueError(
            "nothing is equal or unequal to None; "
            "use pyarrow.compute.field(name).is_null() or .is_valid() as filters"
        )
    for name, operator, value in _conditions(filters):
        if operator in ("in", "not in") and isinstance(value, (str, bytes)):
            raise ValueError(
                f"{operator!r} would compare {name!r} with each letter of {value!r}; "
                f"give a list, such as [{value!r}]"
            )


def _conditions(filters: Any) -> Iterator[Any]:
    """The triples in a list of them, or in a list of such lists. An expression has none."""
    for item in filters if isinstance(filters, (list, tuple)) else ():
        is_triple = len(item) == 3 and isinstance(item[1], str)
        yield from [item] if is_triple else _conditions(item)


def _spelled(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, (set, frozenset)) else str(value)


class RowFilter:
    """For the columns of one schema. Raises `Damage` if the filters do not fit those."""

    def __init__(self, filters: Any, schema: Any, partitions: Any) -> None:
        self._evaluator = _Evaluator()
        self.expression, self.names = _bound(filters, schema, partitions)

    def mask(self, arrays: Mapping[str, Any]) -> Array:
        """A row for which the filters give null is dropped."""
        import pyarrow

        table = pyarrow.Table.from_arrays([arrays[name] for name in self.names], self.names)
        verdicts = pyarrow.concat_arrays(self._evaluator(self.expression, table).chunks)
        mask = numbers_of(verdicts)
        return mask & bits_of(verdicts, 0) if verdicts.null_count else mask


class Pruning:
    """Rules out files and row groups of one stored schema unread. Raises `Damage` as `RowFilter` does.

    `partitions` has a row for each file that was found, and a `file` is the number of its row.
    """

    def __init__(self, filters: Any, stored: Any, partitions: Any) -> None:
        import pyarrow

        extra = [field for field in partitions.schema if field.name not in stored.names]
        self._partitions = {field.name: partitions.column(field.name) for field in extra}
        plain = [field.with_type(plain_type(field.type, dictionaries=True)) for field in stored]
        self._schema = pyarrow.schema([*plain, *extra])
        self._expression, names = _bound(filters, self._schema, partitions)
        tested = [field for field in stored if field.name in names]
        self._floats = [path for field in tested for path in _float_paths(field, ())]
        self.uses_statistics = (
            0 < len(tested) == sum(field in plain for field in tested)
            and len(self._floats) <= _MOST_FLOAT_COLUMNS
            and None not in self._floats
        )
        """pyarrow cannot compare those of views."""

    def may_have_rows(self, file: int) -> bool:
        """Judged by the file's partition alone, so that this never depends on pyarrow's version."""
        import pyarrow.dataset

        fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(
            pyarrow.py_buffer(b""), partition_expression=self._guarantee(file)
        )
        files = pyarrow.dataset.FileSystemDataset([fragment], self._schema, fragment.format)
        return bool(list(files.get_fragments(self._expression)))

    def _guarantee(self, file: int) -> Any:
        from pyarrow import compute

        result = compute.scalar(True)
        for name, column in self._partitions.items():
            value = column[file]
            result &= (
                compute.field(name) == value if value.is_valid else compute.field(name).is_null()
            )
        return result

    def groups_with_rows(self, stream: Any, file: int) -> tuple[set[int], set[int]]:
        """The row groups whose statistics allow a match, and those where a row with a NaN could be one.

        The least and greatest values of a row group leave out NaN, and nothing says whether it has any.
        """
        import pyarrow.dataset
        from pyarrow import compute

        def matching(nans: tuple[Any, ...]) -> set[int]:
            guarantee = self._guarantee(file)
            for path, kind in nans:
                guarantee &= compute.field(*path) == pyarrow.scalar(float("nan")).cast(kind)
            fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(
                stream, partition_expression=guarantee
            )
            return {
                group.id for group in fragment.subset(self._expression, self._schema).row_groups
            }

        counts = range(1, len(self._floats) + 1)
        subsets = (nans for count in counts for nans in combinations(self._floats, count))
        return matching(()), set[int]().union(*map(matching, subsets))


def _float_paths(field: Any, above: tuple[str, ...]) -> Iterator[Any]:
    """The path and type of each float in a column; None for one that no expression can name."""
    from pyarrow import types

    kind, path = field.type, (*above, field.name)
    if types.is_struct(kind):
        for child in kind:
            yield from _float_paths(child, path)
    elif types.is_floating(kind):
        yield path, kind
    elif re.search("float|double", str(kind)):
        yield None


class _Evaluator:
    """It holds pyarrow's classes, so that workers get them without the pandas that `acero` imports."""

    def __init__(self) -> None:
        from pyarrow import acero

        self._classes = acero.Declaration, acero.TableSourceNodeOptions, acero.ProjectNodeOptions

    def __call__(self, expression: Any, table: Any) -> Any:
        step, source, projection = self._classes
        steps = [step("table_source", source(table)), step("project", projection([expression]))]
        return step.from_sequence(steps).to_table(use_threads=False).column(0)


def _partitioning_advice(columns: dict[str, Any], fits: Callable[[dict[str, Any]], bool]) -> str:
    """The fewest changes of type that the values of these partition columns allow, and that `fits`."""
    import pyarrow

    kinds = {
        "int": pyarrow.int64(),
        "float": pyarrow.float64(),
        "str": pyarrow.string(),
        "pyarrow.date32()": pyarrow.date32(),
        'pyarrow.timestamp("us")': pyarrow.timestamp("us"),
        'pyarrow.timestamp("us", "UTC")': pyarrow.timestamp("us", "UTC"),
        "bool": pyarrow.bool_(),
    }
    possible: dict[str, list[tuple[str, str]]] = {name: [] for name in columns}
    for name, spelling in product(columns, kinds):
        with suppress(pyarrow.ArrowException):
            parsed(columns[name].cast("string"), kinds[spelling])
            possible[name].append((name, spelling))
    subsets = (each for n in range(len(columns)) for each in combinations(possible.values(), n + 1))
    choices = islice((each for subset in subsets for each in product(*subset)), _MOST_TRIED_TYPES)
    found = dict(next((c for c in choices if fits({name: kinds[kind] for name, kind in c})), ()))
    held = "".join(
        f". The partition column {name!r} holds {columns[name].type}" for name in found or columns
    )
    argument = ", ".join(f"{name!r}: {spelling}" for name, spelling in found.items())
    return f"{held}; partitioning={{{argument}}} changes that" if found else held


def _bound(filters: Any, schema: Any, partitions: Any) -> tuple[Any, list[str]]:
    """The filters as an expression, and the columns that it needs, which pyarrow does not tell."""
    import pyarrow
    from pyarrow.parquet import filters_to_expression

    def trouble(names: list[str], types: Mapping[str, Any] = {}) -> Exception | None:
        try:
            fields = [(n, types[n]) if n in types else schema.field(n) for n in names]
            # Time zones are compared only where there is a row.
            own = pyarrow.schema(fields)
            row = pyarrow.table([pyarrow.nulls(1, kind) for kind in own.types], schema=own)
            kind = _Evaluator()(expression, row).type
        except (pyarrow.ArrowException, KeyError) as error:
            return error
        return (
            None
            if pyarrow.types.is_boolean(kind)
            else TypeError(f"they give {kind}, not a truth value")
        )

    expression = filters_to_expression(filters)
    text = str(expression)
    mentioned = [name for name in schema.names if name in text]
    names = mentioned if trouble(mentioned) is None else schema.names
    if (error := trouble(names)) is not None:
        tested = {n: partitions.column(n) for n in partitions.schema.names if n in mentioned}
        advice = _partitioning_advice(tested, lambda types: trouble(mentioned, types) is None)
        cause = str(error).splitlines()[0]
        raise Damage(f"filters do not fit the columns {schema.names}: {cause}{advice}")
    for name in list(names):
        if len(names) > 1 and trouble(fewer := [other for other in names if other != name]) is None:
            names = fewer
    return expression, names or schema.names[:1]
